"""Kubernetes' ways of selecting nodes and pods."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tidecell.backends.kubernetes.client import objects
from tidecell.backends.kubernetes.vocabulary import DEDICATED

Selector = tuple[objects.Requirement, ...] | None  # None selects nothing.


@dataclass(slots=True, frozen=True)
class Term:
    """The pods to be near or away from, where near means the same value of a node's label."""

    selector: Selector
    namespaces: tuple[str, ...]
    namespace_selector: Selector
    key: str
    also: tuple["Term", ...] = ()  # These must select the pod too.
    skips_terminating: bool = False

    @property
    def reads_namespace_labels(self) -> bool:
        return any(each.namespace_selector for each in (self, *self.also))

    def selects(self, pod: objects.Pod, namespace_labels: Mapping[str, str]) -> bool:
        metadata = pod.metadata
        is_in_namespace = metadata.namespace in self.namespaces or matches(
            self.namespace_selector, namespace_labels
        )
        return (
            is_in_namespace
            and matches(self.selector, metadata.labels)
            and not (self.skips_terminating and metadata.deletion_timestamp)
            and all(each.selects(pod, namespace_labels) for each in self.also)
        )


@dataclass(slots=True, frozen=True)
class WeightedTerm:
    """A preferred term. That of an anti-affinity has a negative weight."""

    term: Term
    weight: int


def met_together(terms: Sequence[Term]) -> tuple[Term, ...]:
    """A pod counts for a required affinity only if it matches all of its terms."""
    return tuple(replace(term, also=tuple(t for t in terms if t != term)) for term in terms)


def term_of(stated: objects.PodTerm, pod: objects.Pod) -> Term:
    selector, labels = selector_of(stated.label_selector), pod.metadata.labels
    keys = {"In": stated.match_label_keys, "NotIn": stated.mismatch_label_keys}
    if selector is not None:
        own = ((key, operator) for operator in keys for key in keys[operator] if key in labels)
        # The API server has added these to a stored pod's selector, with the values of that time.
        added = {(each.key, each.operator) for each in selector if pod.uid}
        more = (
            objects.Requirement(k, how, (labels[k],)) for k, how in own if (k, how) not in added
        )
        selector = tuple(dict.fromkeys((*selector, *more)))
    at_home = not stated.namespaces and stated.namespace_selector is None
    namespaces = (pod.metadata.namespace,) if at_home else stated.namespaces
    return Term(selector, namespaces, selector_of(stated.namespace_selector), stated.topology_key)


def selector_of(stated: objects.LabelSelector | None) -> Selector:
    return None if stated is None else (*equal_to(stated.match_labels), *stated.match_expressions)


def equal_to(labels: Mapping[str, str]) -> tuple[objects.Requirement, ...]:
    return tuple(objects.Requirement(key, "In", (value,)) for key, value in sorted(labels.items()))


def matches(selector: Selector, labels: Mapping[str, str]) -> bool:
    return selector is not None and all(_meets(each, labels.get(each.key)) for each in selector)


def selects_node(selector: objects.NodeSelector | None, node: objects.Node) -> bool:
    """With no selector any node will do."""
    return selector is None or any(meets(term, node) for term in selector.node_selector_terms)


def meets(term: objects.NodeTerm, node: objects.Node) -> bool:
    """No node meets an empty term."""
    return (
        bool(term.match_expressions or term.match_fields)
        and matches(term.match_expressions, node.metadata.labels)
        and matches(term.match_fields, {"metadata.name": node.metadata.name})
    )


def untolerated(
    node: objects.Node,
    tolerations: Sequence[objects.Toleration],
    effects: Sequence[str] = ("NoSchedule", "NoExecute"),
) -> list[objects.Taint]:
    """A node that is dedicated to Tidecell takes its pods, unless the kubelet would evict them."""
    return [
        taint
        for taint in node.spec.taints
        if taint.effect in effects
        and (taint.key != DEDICATED or taint.effect == "NoExecute")
        and not any(tolerates(each, taint) for each in tolerations)
    ]


def tolerates(toleration: objects.Toleration, taint: objects.Taint) -> bool:
    if toleration.effect not in ("", taint.effect) or toleration.key not in ("", taint.key):
        return False
    is_equal = toleration.operator in ("", "Equal") and toleration.value == taint.value
    return is_equal or toleration.operator == "Exists"


def _meets(requirement: objects.Requirement, value: str | None) -> bool:
    match requirement.operator:
        case "In":
            return value in requirement.values
        case "NotIn":
            return value not in requirement.values
        case "Exists":
            return value is not None
        case "DoesNotExist":
            return value is None
        case "Gt" | "Lt":
            try:
                has, bound = int(value or ""), int("".join(requirement.values))
            except ValueError:
                return False
            return has > bound if requirement.operator == "Gt" else has < bound
    return False
