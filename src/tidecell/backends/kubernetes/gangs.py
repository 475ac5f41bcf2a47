"""Which pods make a gang, and how many it takes."""

from typing import NamedTuple

from tidecell.backends.kubernetes.objects import Pod
from tidecell.backends.kubernetes.view import COSCHEDULING, VOLCANO, View
from tidecell.backends.kubernetes.vocabulary import MIN_AVAILABLE, POD_GROUP
from tidecell.messages.reasons import Reason, RefusedError
from tidecell.specs.quantities import parse_count

ALONE, JOB = "", "Job"

# The key that names a gang, and the key or the kind of PodGroup that gives its size.
_CONVENTIONS = {
    POD_GROUP: MIN_AVAILABLE,
    "scheduling.x-k8s.io/pod-group": COSCHEDULING,
    "scheduling.k8s.io/group-name": VOLCANO,
    "pod-group.scheduling.sigs.k8s.io/name": "pod-group.scheduling.sigs.k8s.io/min-available",
    "kueue.x-k8s.io/pod-group-name": "kueue.x-k8s.io/pod-group-total-count",
}


class GangKey(NamedTuple):
    namespace: str
    convention: str
    name: str


def gang_of(pod: Pod) -> GangKey:
    namespace, owner = pod.metadata.namespace, pod.controller
    if pod.says(MIN_AVAILABLE) != "1":
        for key in _CONVENTIONS:
            if name := pod.says(key):
                return GangKey(namespace, key, name)
        if owner and (owner.api_version, owner.kind) == ("batch/v1", JOB):
            return GangKey(namespace, JOB, owner.name)
    return GangKey(namespace, ALONE, pod.metadata.name)


def keys_for_group(group: str, namespace: str, name: str) -> list[GangKey]:
    return [GangKey(namespace, key, name) for key, size in _CONVENTIONS.items() if size == group]


def size_of(key: GangKey, pod: Pod, succeeded: int, runs: bool, view: View) -> int:
    """How many of its pods must run together, now that so many have succeeded."""
    source = MIN_AVAILABLE if pod.says(MIN_AVAILABLE) else _CONVENTIONS.get(key.convention)
    if key.convention == JOB:
        if not (job := view.jobs.items.get((key.namespace, key.name))):
            raise _unsized(f"its Job {key.name} has not been seen")
        spec, succeeded = job.spec, max(succeeded, job.status.succeeded)
        if spec.completions is None and succeeded:
            return 1  # No pod that goes is replaced any more.
        left = spec.parallelism if spec.completions is None else spec.completions - succeeded
        if source:
            return min(left, _count(pod, source) - succeeded)
        is_gang = (spec.completions or 0) <= spec.parallelism
        return left if is_gang and spec.backoff_limit_per_index is None else 1
    if not source or key.convention == ALONE:
        return 1
    # With none running, those that succeeded were of an earlier run under the same name.
    done = succeeded if runs else 0
    if source not in view.groups:
        return _count(pod, source) - done
    if not (group := view.groups[source].items.get((key.namespace, key.name))):
        raise _unsized(f"there is no PodGroup {key.name} of {source}, and no {MIN_AVAILABLE}")
    return group.spec.min_member - done


def _count(pod: Pod, key: str) -> int:
    try:
        return parse_count(pod.says(key))
    except ValueError as error:
        raise _unsized(f"{key}: {error}" if pod.says(key) else f"its gang needs {key}") from None


def _unsized(message: str) -> RefusedError:
    return RefusedError(Reason("unsized_gang", message))
