"""Stand-ins for pods that JobSet or LeaderWorkerSet make only once their leader is bound or ready.

A stand-in is scheduled with its gang, and holds its place until the real pod comes.
"""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from tidecell.backends.kubernetes.client.objects import Pod
from tidecell.backends.kubernetes.cluster.cache import ClusterCache
from tidecell.backends.kubernetes.external import gangs, owners
from tidecell.backends.kubernetes.external.gangs import GangKey
from tidecell.backends.kubernetes.vocabulary import STAND_IN
from tidecell.specs.jobs import MAX_REPLICAS

_COMPLETION_INDEX = "batch.kubernetes.io/job-completion-index"
_WORKER_INDEX, _SIZE = owners.LWS + "worker-index", owners.LWS + "size"


def place_of(pod: Pod) -> str:
    """The uid of the stand-in that it would replace."""
    return _place(pod, _index_of(pod))


def stand_ins_for(
    key: GangKey, pods: Sequence[Pod], size: int, cache: ClusterCache
) -> Iterator[Pod]:
    """For those that a gang lacks because their leader has no node yet."""
    if key.convention not in (gangs.JOB, gangs.JOB_SET, gangs.LWS) or len(pods) >= size:
        return
    present = set(map(place_of, pods))
    for leader in (pod for pod in pods if pod.is_pending and _index_of(pod) == "0"):
        like, count = (
            _worker(key, leader, size, cache)
            if key.convention == gangs.LWS
            else _follower(leader, cache)
        )
        # A claim of the pod's own is made only with the pod.
        volumes = tuple(each for each in like.spec.volumes if each.ephemeral is None)
        for index in range(1, min(count, MAX_REPLICAS + 1)):
            if (uid := _place(leader, str(index))) not in present:
                metadata = replace(like.metadata, name=uid, uid=uid)
                yield Pod(metadata, replace(like.spec, volumes=volumes))


def is_warming_up(key: GangKey, running: Sequence[Pod]) -> bool:
    """Whether only a leader runs, whose workers may be made only once it is ready."""
    return key.convention == gangs.LWS and [(_index_of(p), p.is_ready) for p in running] == [
        ("0", False)
    ]


def _follower(leader: Pod, cache: ClusterCache) -> tuple[Pod, int]:
    job = cache.jobs.items.get((leader.metadata.namespace, owners.job_of(leader)))
    if not (job and gangs.follows_a_leader(leader)) or job.status.succeeded:
        return leader, 0
    return leader, job.spec.completions or job.spec.parallelism


def _worker(key: GangKey, leader: Pod, size: int, cache: ClusterCache) -> tuple[Pod, int]:
    owner = cache.leader_worker_sets.items.get((key.namespace, key.name))
    if not (owner and (template := owner.spec.leader_worker_template.worker_template)):
        return replace(leader, spec=replace(leader.spec, volumes=())), size
    if owner.spec.startup_policy != "LeaderReady" and not leader.says(
        owners.LWS + "exclusive-topology"
    ):
        return leader, 0  # They are on their way.
    own = {k: v for k, v in leader.metadata.labels.items() if k.startswith(owners.LWS)}
    labels = template.metadata.labels | own | {_WORKER_INDEX: "1"}
    notes = template.metadata.annotations | {_SIZE: leader.says(_SIZE)}
    metadata = replace(leader.metadata, labels=labels, annotations=notes)
    return Pod(metadata, template.spec), size


def _index_of(pod: Pod) -> str:
    return pod.says(_WORKER_INDEX) or pod.says(_COMPLETION_INDEX)


def _place(pod: Pod, index: str) -> str:
    if pod.controller and owners.job_of(pod):
        return f"{STAND_IN}{pod.controller.uid}/{index}"
    group = (
        pod.says(owners.LWS + key) for key in ("name", "group-index", "template-revision-hash")
    )
    return STAND_IN + "/".join((pod.metadata.namespace, *group, index))
