"""The queues of Kueue, Volcano and KAI, which can name a tenant."""

from collections.abc import Iterable, Iterator

from tidecell.backends.kubernetes.client.objects import Object, Pod
from tidecell.backends.kubernetes.cluster.cache import VOLCANO, ClusterCache
from tidecell.backends.kubernetes.external.owners import owners_of
from tidecell.backends.kubernetes.vocabulary import VOLCANO_GROUP

_KEYS = (
    "kueue.x-k8s.io/queue-name",
    "kueue.x-k8s.io/local-queue-name",  # Kueue writes this on the pods of what it has admitted.
    "kai.scheduler/queue",
    "scheduling.volcano.sh/queue-name",
    "volcano.sh/queue-name",  # Volcano writes this on the pods of its own Jobs.
)


def tenant_by_queue(pods: Iterable[Pod], namespace: str, cache: ClusterCache) -> str:
    """The first that their queues name among those that the namespace may use, or none."""
    if not (tenants := cache.tenancy.by_queue_name(namespace)):
        return ""
    queues = (queue for pod in pods for queue in _queues_of(pod, cache))
    return next((tenants[queue] for queue in queues if queue in tenants), "")


def _queues_of(pod: Pod, cache: ClusterCache) -> Iterator[str]:
    # Kueue and KAI read the label on the topmost owner, which does not hand it down.
    holders: list[Object] = [*owners_of(pod, cache), pod]
    if group := cache.groups[VOLCANO].items.get((pod.metadata.namespace, pod.says(VOLCANO_GROUP))):
        yield group.spec.queue
    for metadata in (each.metadata for each in holders):
        for key in _KEYS:
            yield metadata.labels.get(key) or metadata.annotations.get(key, "")
