"""What Tidecell's, Kueue's and KAI's keys on a pod ask of the layout of its gang."""

from typing import NamedTuple

import msgspec

from tidecell.backends.kubernetes import vocabulary as words
from tidecell.backends.kubernetes.client.objects import Pod
from tidecell.backends.kubernetes.cluster.cache import ClusterCache
from tidecell.backends.kubernetes.external import owners
from tidecell.backends.kubernetes.placement.constraints import Togetherness, unsupported
from tidecell.messages.reasons import Reason, RefusedError
from tidecell.specs.errors import quote
from tidecell.specs.quantities import parse_count

KUEUE, KAI = "kueue.x-k8s.io/", "kai.scheduler/"

_KUEUE_WITHIN, _KAI_WITHIN = KUEUE + "podset-required-topology", KAI + "topology-required-placement"
_KUEUE_SLICE, _KUEUE_SIZE = KUEUE + "podset-slice-required-topology", KUEUE + "podset-slice-size"
_KUEUE_LAYERS = KUEUE + "podset-slice-required-topology-constraints"
_KAI_SEGMENT, _KAI_SIZE = KAI + "segment-topology-required-placement", KAI + "segment-size"
_OWN = (words.SEGMENT, words.SEGMENT_WITHIN)
_REQUIRED = (*_OWN, _KUEUE_WITHIN, _KUEUE_SLICE, _KUEUE_LAYERS)
# The labels by which controllers tell the templates of one workload apart.
_POD_SETS = (
    owners.JOB_SET + "replicatedjob-name",
    "training.kubeflow.org/replica-type",
    "training.kubeflow.org/job-role",
    "ray.io/group",
    "volcano.sh/task-spec",
)


class Segmenting(NamedTuple):
    """So many pods of consecutive ranks share a domain."""

    size: int
    level: str  # By default it is empty.


class _Layer(msgspec.Struct):
    topology: str
    size: int


def requires_a_layout(pod: Pod, cache: ClusterCache) -> bool:
    """Whether it asks for what only a gang can be given."""
    return any(map(pod.says, _REQUIRED)) or any(
        kai_says(pod, key, cache) for key in (_KAI_WITHIN, _KAI_SEGMENT)
    )


def kai_says(pod: Pod, key: str, cache: ClusterCache) -> str:
    """KAI's keys may be on the workload instead of its pods."""
    stated = (each.metadata.annotations.get(key, "") for each in owners.owners_of(pod, cache))
    return pod.says(key) or next(filter(None, stated), "").strip()


def pod_set_of(pod: Pod) -> str:
    """It is equal for the pods of one template."""
    return "/".join(filter(None, map(pod.says, _POD_SETS))) or owners.job_of(pod)


def togetherness_of(pod: Pod, cache: ClusterCache) -> tuple[Togetherness, ...]:
    """Kueue's requirement is for a pod set or a named group of those, and KAI's for them all."""
    found = []
    if word := pod.says(_KUEUE_WITHIN):
        group = pod.says(KUEUE + "podset-group-name") or pod_set_of(pod)
        found.append(Togetherness(cache.levels.label_for(word), group))
    if word := kai_says(pod, _KAI_WITHIN, cache):
        found.append(Togetherness(cache.levels.label_for(word), ""))
    return tuple(found)


def segmenting_of(pod: Pod, cache: ClusterCache) -> Segmenting | None:
    """Raises RefusedError if its keys are wrong, or ask for what cannot be done."""
    if any(map(pod.says, _OWN)):
        size = _size(pod.says(words.SEGMENT), words.SEGMENT, words.SEGMENT_WITHIN)
        return Segmenting(size, pod.says(words.SEGMENT_WITHIN))
    if pod.says(_KUEUE_LAYERS):
        layer = _only_layer_in(pod.says(_KUEUE_LAYERS))
        size = _size(str(layer.size), _KUEUE_LAYERS, "")
        return Segmenting(size, _level_of(layer.topology, cache))
    if word := pod.says(_KUEUE_SLICE):
        job = cache.jobs.items.get((pod.metadata.namespace, owners.job_of(pod)))
        usual = str(job.spec.parallelism) if job and pod.says(_POD_SETS[0]) else ""
        size = _size(pod.says(_KUEUE_SIZE) or usual, _KUEUE_SIZE, _KUEUE_SLICE)
        return Segmenting(size, _level_of(word, cache))
    if word := kai_says(pod, _KAI_SEGMENT, cache):
        size = _size(kai_says(pod, _KAI_SIZE, cache), _KAI_SIZE, _KAI_SEGMENT)
        return Segmenting(size, _level_of(word, cache))
    return None


def _only_layer_in(text: str) -> _Layer:
    try:
        layers = msgspec.json.decode(text, type=list[_Layer], strict=False)
    except msgspec.DecodeError as error:
        raise _bad(f"{_KUEUE_LAYERS}: {error}") from None
    if len(layers) != 1:
        raise unsupported(f"{_KUEUE_LAYERS} can have one layer, and not {len(layers)}")
    return layers[0]


def _level_of(word: str, cache: ClusterCache) -> str:
    if level := cache.levels.by_label.get(cache.levels.label_for(word)):
        return level
    raise unsupported(
        f"its segments are to follow the label {quote(word)}, which is that of no level. "
        "An admin can list it in the cluster's Topology"
    )


def _size(text: str, key: str, needed_by: str) -> int:
    if not text:
        raise _bad(f"{needed_by} needs {key}")
    try:
        size = parse_count(text)
    except ValueError as error:
        raise _bad(f"{key}: {error}") from None
    if not size:
        raise _bad(f"{key}: a segment has at least 1 pod")
    return size


def _bad(message: str) -> RefusedError:
    return RefusedError(Reason("bad_input", message))
