"""A pod's topology spread constraints, read as kube-scheduler's PodTopologySpread reads them."""

from dataclasses import dataclass

from tidecell.backends.kubernetes.client import objects
from tidecell.backends.kubernetes.client.objects import Pod
from tidecell.backends.kubernetes.client.selectors import Term, equal_to, selector_of

_SPREADING_OWNERS = ("ReplicaSet", "StatefulSet", "ReplicationController")


@dataclass(slots=True, frozen=True)
class Spread:
    """One topology spread constraint."""

    pods: Term  # Those that it counts.
    key: str
    is_hard: bool
    max_skew: int
    min_domains: int
    honours_affinity: bool
    honours_taints: bool


def spread_of(stated: objects.Spread, pod: Pod) -> Spread:
    selector, labels = selector_of(stated.label_selector), pod.metadata.labels
    if selector is not None:
        own = equal_to({key: labels[key] for key in stated.match_label_keys if key in labels})
        # Unlike any other selector, an empty one counts no pod.
        selector = tuple(dict.fromkeys((*selector, *own))) or None
    return Spread(
        Term(selector, (pod.metadata.namespace,), None, "", skips_terminating=True),
        stated.topology_key,
        stated.when_unsatisfiable != "ScheduleAnyway",
        stated.max_skew,
        stated.min_domains or 1,
        stated.node_affinity_policy != "Ignore",
        stated.node_taints_policy == "Honor",
    )


def spreading_owner_of(pod: Pod) -> str:
    """The uid of its controller, if that is one whose replicas spread by default."""
    owner = pod.controller
    is_counted = owner and owner.kind in _SPREADING_OWNERS and not pod.metadata.deletion_timestamp
    return owner.uid if owner and is_counted else ""
