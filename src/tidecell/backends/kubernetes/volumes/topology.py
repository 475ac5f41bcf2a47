"""Which nodes can reach a volume, or have one provisioned."""

from collections.abc import Callable, Hashable, Iterable

from tidecell.backends.kubernetes.client.objects import Node, NodeSelector, NodeTerm, Requirement
from tidecell.backends.kubernetes.client.selectors import selector_of, selects_node
from tidecell.backends.kubernetes.cluster.cache import ClusterCache
from tidecell.backends.kubernetes.volumes.objects import StorageCapacity, StorageClass, Volume

Nodes = frozenset[str]

_MOST_REMEMBERED = 2**14
# Older volumes give their zones only as labels. Each is given with the label that replaced it.
_ZONE_LABELS = {
    f"{prefix}/{level}": f"topology.kubernetes.io/{level}"
    for prefix in ("topology.kubernetes.io", "failure-domain.beta.kubernetes.io")
    for level in ("zone", "region")
}


class VolumeTopology:
    """Nodes are looked up by label, since a cluster may have a local volume for each node."""

    def __init__(self, cache: ClusterCache) -> None:
        self.on_change: Callable[[], None] = lambda: None
        self._cache = cache
        self._found: dict[Hashable, Nodes] = {}
        self._labelled: dict[str, dict[str | None, list[Node]]] = {}  # By key, and then by value.
        cache.nodes.listeners.append(self._node_changed)

    @property
    def everywhere(self) -> Nodes:
        return self._selected(None)

    def of_volume(self, volume: Volume) -> Nodes:
        labels, nodes = volume.metadata.labels, self._selected(volume.spec.node_affinity.required)
        zones = tuple((key, labels[key]) for key in _ZONE_LABELS if labels.get(key))
        if not zones:
            return nodes
        every = self._cache.nodes.items.values()
        return self._remember(
            (nodes, zones),
            lambda: nodes.intersection(n.metadata.name for n in every if _is_in(zones, n)),
        )

    def of_class(self, storage_class: StorageClass) -> Nodes:
        terms = tuple(
            NodeTerm(tuple(Requirement(e.key, "In", e.values) for e in t.match_label_expressions))
            for t in storage_class.allowed_topologies
        )
        return self._selected(NodeSelector(terms) if terms else None)

    def of_capacity(self, capacity: StorageCapacity) -> Nodes:
        if (selector := selector_of(capacity.node_topology)) is None:
            return frozenset()
        return self._selected(NodeSelector((NodeTerm(selector),)) if selector else None)

    def _selected(self, selector: NodeSelector | None) -> Nodes:
        def find() -> Iterable[str]:
            terms = selector.node_selector_terms if selector else (NodeTerm(),)
            nodes = (node for term in terms for node in self._candidates(term))
            return (node.metadata.name for node in nodes if selects_node(selector, node))

        return self._remember(selector, find)

    def _candidates(self, term: NodeTerm) -> Iterable[Node]:
        every = self._cache.nodes.items.values()
        if not (first := next((e for e in term.match_expressions if e.operator == "In"), None)):
            return every
        if first.key not in self._labelled:
            by_value = self._labelled[first.key] = {}
            for node in every:
                by_value.setdefault(node.metadata.labels.get(first.key), []).append(node)
        return (node for value in first.values for node in self._labelled[first.key].get(value, ()))

    def _remember(self, key: Hashable, find: Callable[[], Iterable[str]]) -> Nodes:
        if (found := self._found.get(key)) is None:
            if len(self._found) >= _MOST_REMEMBERED:
                self._found.clear()
            found = self._found[key] = frozenset(find())
        return found

    def _node_changed(self, old: Node | None, new: Node | None) -> None:
        if not (old and new and old.metadata.labels == new.metadata.labels):
            self._found.clear()
            self._labelled.clear()
            self.on_change()


def _is_in(zones: Iterable[tuple[str, str]], node: Node) -> bool:
    """A node with no such label at all is taken to be in a cluster of one zone."""
    own = node.metadata.labels
    return own.keys().isdisjoint(_ZONE_LABELS) or all(
        own.get(key, own.get(_ZONE_LABELS[key])) in values.split("__") for key, values in zones
    )
