"""The ranks that controllers give to pods, and the segments that follow from them."""

from collections.abc import Iterable
from math import inf
from typing import NamedTuple

from tidecell.backends.kubernetes.client.objects import Pod
from tidecell.backends.kubernetes.cluster.cache import ClusterCache
from tidecell.backends.kubernetes.external import owners
from tidecell.backends.kubernetes.external.layout_keys import KAI, KUEUE, kai_says, pod_set_of
from tidecell.backends.kubernetes.vocabulary import STAND_IN

_RAY_HOST, _RAY_REPLICA = "ray.io/replica-host-index", "ray.io/worker-group-replica-index"
_INDEXES = (
    KUEUE + "pod-group-pod-index",
    owners.LWS + "worker-index",
    "batch.kubernetes.io/job-completion-index",
    "training.kubeflow.org/replica-index",
    _RAY_HOST,
    _RAY_REPLICA,
    "volcano.sh/task-index",
    "apps.kubernetes.io/pod-index",
)


class SegmentKey(NamedTuple):
    """It is equal for the pods of one segment."""

    series: str  # Ranks start from 0 in each.
    number: int


def series_of(pod: Pod) -> str:
    """The hosts of each replica of a Ray worker group are numbered on their own."""
    return pod_set_of(pod) + (f"/{pod.says(_RAY_REPLICA)}" if pod.says(_RAY_HOST) else "")


def rank_of(pod: Pod, cache: ClusterCache) -> int | None:
    """The Jobs of a JobSet's replicated job are numbered through."""
    named = pod.says(KUEUE + "pod-group-pod-index-label")
    if pod.uid.startswith(STAND_IN):
        rank = _number(pod.uid.rpartition("/")[2])
    elif label := named or kai_says(pod, KAI + "pod-index-label", cache):
        return _number(pod.says(label))
    else:
        rank = _number(next(filter(None, map(pod.says, _INDEXES)), ""))
    job = cache.jobs.items.get((pod.metadata.namespace, owners.job_of(pod)))
    if rank is None or not job:
        return rank
    earlier = _number(pod.says(owners.JOB_SET + "job-index")) or 0
    return rank + earlier * (job.spec.completions or job.spec.parallelism)


def by_rank(pods: Iterable[Pod], cache: ClusterCache) -> list[Pod]:
    """Those that have none come last, oldest first."""

    def order(pod: Pod) -> tuple[object, ...]:
        rank = rank_of(pod, cache)
        return series_of(pod), inf if rank is None else rank, pod.created_at, pod.key

    return sorted(pods, key=order)


def segment_of(pod: Pod, size: int, cache: ClusterCache) -> SegmentKey | None:
    """None if it has no rank."""
    if (rank := rank_of(pod, cache)) is None:
        return None
    offset = _number(pod.says(KUEUE + "pod-index-offset"))
    if offset is None:
        # Where a LeaderWorkerSet's workers alone make whole segments, their leader is in none.
        group = _number(pod.says(owners.LWS + "size"))
        offset = int(bool(group and size > 1 and group % size == 1))
    return SegmentKey(series_of(pod), (rank - offset) // size)


def _number(text: str) -> int | None:
    return int(text) if text.isdecimal() and len(text) < 10 else None
