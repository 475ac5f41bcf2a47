"""Whose a guest is, how it ranks, and whether it may be lent hardware."""

from collections.abc import Sequence
from typing import NamedTuple

from tidecell.backends.kubernetes import vocabulary as words
from tidecell.backends.kubernetes.client.objects import Pod
from tidecell.backends.kubernetes.cluster.cache import ClusterCache
from tidecell.backends.kubernetes.external.disruption import why_unrecallable
from tidecell.backends.kubernetes.external.priorities import class_of, is_true, labelled
from tidecell.backends.kubernetes.external.queue_labels import tenant_by_queue
from tidecell.backends.kubernetes.placement.constraints import unsupported
from tidecell.backends.kubernetes.placement.disruption_budgets import Budgets
from tidecell.messages.guests import PriorityClass
from tidecell.messages.reasons import RefusedError
from tidecell.messages.records import WorkloadRecord
from tidecell.specs.base import Priority


class Standing(NamedTuple):
    """What a guest is given by its pods' namespace, class, keys and budgets."""

    tenant: str
    priority: Priority
    online: bool
    priority_class: PriorityClass | None
    unrecallable: str

    @classmethod
    def stored_in(cls, record: WorkloadRecord) -> "Standing":
        job = record.job
        return cls(
            job.tenant, job.priority, record.online, record.priority_class, record.unrecallable
        )


def standing_of(pods: Sequence[Pod], cache: ClusterCache, budgets: Budgets) -> Standing:
    """Of a pod, or of a gang. Raises RefusedError if they cannot be scheduled as they are."""
    tenancy, namespace = cache.tenancy, pods[0].metadata.namespace
    queue = tenant_by_queue(pods, namespace, cache)
    each = {
        (tenancy.tenant_for(namespace, p.says(words.TENANT) or queue), _is_online(p)) for p in pods
    }
    if len(each) > 1:
        raise unsupported("the pods of its gang differ in tenant or in being online")
    tenant, online = each.pop()
    # A gang is broken by the loss of any pod, so it is no safer than its lowest.
    own = max(map(class_of, pods), key=lambda c: (c.priority, -c.rank, not c.preempts, c.is_plain))
    whys = (why_unrecallable(pod, list(budgets.covering(pod)), cache) for pod in pods)
    priority = max(own.priority, tenancy.ceiling_of(namespace, tenant)[0])
    return Standing(tenant, priority, online, own, next(filter(None, whys), ""))


def was_guessed(record: WorkloadRecord, pod: Pod) -> bool:
    """Whether a guest was stored with no class, and a standing that its pod never asked for."""
    if record.priority_class or record.member:
        return False
    try:
        own = class_of(pod)
        if record.online != _is_online(pod) or (pod.spec.priority and not own.is_plain):
            return True
        return record.job.priority < (labelled(pod) or own.priority)
    except RefusedError:
        return False


def _is_online(pod: Pod) -> bool:
    return is_true(pod, words.ONLINE)
