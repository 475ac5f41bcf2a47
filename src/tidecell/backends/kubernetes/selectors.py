"""Kubernetes' ways of selecting nodes and pods."""

from collections.abc import Mapping
from dataclasses import dataclass

from tidecell.backends.kubernetes.objects import (
    LabelSelector,
    Node,
    NodeSelector,
    Pod,
    PodTerm,
    Requirement,
    Taint,
    Toleration,
)

Selector = tuple[Requirement, ...] | None  # None selects nothing.


@dataclass(slots=True, frozen=True)
class Term:
    """The pods to be near or away from, where near means the same value of a node's label."""

    selector: Selector
    namespaces: tuple[str, ...]
    namespace_selector: Selector
    key: str

    def selects(self, pod: Pod, namespace_labels: Mapping[str, str]) -> bool:
        return (
            pod.metadata.namespace in self.namespaces
            or matches(self.namespace_selector, namespace_labels)
        ) and matches(self.selector, pod.metadata.labels)


def term_of(stated: PodTerm, pod: Pod) -> Term:
    selector, labels = selector_of(stated.label_selector), pod.metadata.labels
    keys = {"In": stated.match_label_keys, "NotIn": stated.mismatch_label_keys}
    if selector is not None:
        own = ((key, operator) for operator in keys for key in keys[operator] if key in labels)
        more = (Requirement(key, operator, (labels[key],)) for key, operator in own)
        selector = tuple(dict.fromkeys((*selector, *more)))
    at_home = not stated.namespaces and stated.namespace_selector is None
    namespaces = (pod.metadata.namespace,) if at_home else stated.namespaces
    return Term(selector, namespaces, selector_of(stated.namespace_selector), stated.topology_key)


def selector_of(stated: LabelSelector | None) -> Selector:
    return None if stated is None else (*equal_to(stated.match_labels), *stated.match_expressions)


def equal_to(labels: Mapping[str, str]) -> tuple[Requirement, ...]:
    return tuple(Requirement(key, "In", (value,)) for key, value in sorted(labels.items()))


def matches(selector: Selector, labels: Mapping[str, str]) -> bool:
    return selector is not None and all(_meets(each, labels.get(each.key)) for each in selector)


def selects_node(selector: NodeSelector | None, node: Node) -> bool:
    """With no selector any node will do, but an empty term selects none."""
    return selector is None or any(
        (term.match_expressions or term.match_fields)
        and matches(term.match_expressions, node.metadata.labels)
        and matches(term.match_fields, {"metadata.name": node.metadata.name})
        for term in selector.node_selector_terms
    )


def tolerates(toleration: Toleration, taint: Taint) -> bool:
    if toleration.effect not in ("", taint.effect) or toleration.key not in ("", taint.key):
        return False
    is_equal = toleration.operator in ("", "Equal") and toleration.value == taint.value
    return is_equal or toleration.operator == "Exists"


def _meets(requirement: Requirement, value: str | None) -> bool:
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
