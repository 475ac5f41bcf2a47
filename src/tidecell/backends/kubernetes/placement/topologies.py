"""The domains that a pod spreads over, and whether a binding would skew them."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from tidecell.backends.kubernetes.client.objects import Node, NodeSelector, Requirement, Toleration
from tidecell.backends.kubernetes.client.selectors import matches, selects_node, untolerated
from tidecell.backends.kubernetes.cluster.cache import ClusterCache, Resident
from tidecell.backends.kubernetes.placement.constraints import Constraints, Siting
from tidecell.backends.kubernetes.placement.spread_constraints import Spread
from tidecell.messages.spreading import Topology

_MOST_REMEMBERED = 256


@dataclass(slots=True, frozen=True)
class Scope:
    """The nodes whose pods count. A field that is left out rules out none."""

    keys: frozenset[str] = frozenset()  # The labels that a node must have.
    selector: tuple[Requirement, ...] = ()
    affinity: NodeSelector | None = None
    tolerations: tuple[Toleration, ...] | None = None
    pool: str | None = None


class Topologies:
    """The domain of each node for each topology key, cached until the nodes change."""

    def __init__(self, cache: ClusterCache) -> None:
        self._cache = cache
        self._known: dict[tuple[str, Scope], Topology] = {}

    def forget(self) -> None:
        self._known.clear()

    def over(self, key: str, scope: Scope) -> Topology:
        if (key, scope) not in self._known:
            if len(self._known) >= _MOST_REMEMBERED:
                self._known.clear()
            labels = ((node.metadata.name, node.metadata.labels) for node in self.nodes_in(scope))
            domain_of = {name: own[key] for name, own in labels if key in own}
            self._known[key, scope] = Topology(domain_of, len(set(domain_of.values())))
        return self._known[key, scope]

    def of(self, spread: Spread, constraints: Constraints, pool: str | None) -> Topology:
        alike = (each for each in constraints.spreads if each.is_hard == spread.is_hard)
        keys = frozenset(each.key for each in alike)
        scope = scope_of(
            constraints.siting, pool, keys, spread.honours_affinity, spread.honours_taints
        )
        return self.over(spread.key, scope)

    def nodes_in(self, scope: Scope) -> Iterator[Node]:
        known = self._cache.configuration.nodes
        for node in self._cache.nodes.items.values():
            name, labels = node.metadata.name, node.metadata.labels
            if (
                scope.keys <= labels.keys()
                and matches(scope.selector, labels)
                and selects_node(scope.affinity, node)
                and (scope.tolerations is None or not untolerated(node, scope.tolerations))
                and (scope.pool is None or name not in known or known[name].pool == scope.pool)
            ):
                yield node

    def is_skewed_by(self, resident: Resident) -> bool:
        """Whether a pod that is on its way, and counted already, breaks one of its constraints."""
        cache, constraints = self._cache, resident.constraints
        known = cache.configuration.nodes.get(resident.node)
        for spread in (each for each in constraints.spreads if each.is_hard):
            topology = self.of(spread, constraints, known.pool if known else None)
            counts = Counter[str | None]()
            for node, count in cache.selected_by(spread.pods).items():
                counts[topology.domain_of.get(node)] += count
            del counts[None]
            is_full = len(counts) == topology.domains >= spread.min_domains
            least = min(counts.values()) if is_full else 0
            excess = counts[topology.domain_of.get(resident.node)] - least - spread.max_skew
            if excess > 0 and excess > self._followers_of(resident, spread, topology):
                return True
        return False

    def _followers_of(self, resident: Resident, spread: Spread, topology: Topology) -> int:
        """The pods of other kinds on their way to its domain. They may have been placed later."""
        cache, domain = self._cache, topology.domain_of.get(resident.node)
        nodes = (n for n in cache.selected_by(spread.pods) if topology.domain_of.get(n) == domain)
        return sum(
            not each.amounts
            and each.constraints != resident.constraints
            and cache.selects(spread.pods, each.pod)
            for node in nodes
            for each in cache.on[node].values()
        )


def scope_of(
    siting: Siting,
    pool: str | None,
    keys: frozenset[str] = frozenset(),
    honours_affinity: bool = True,
    honours_taints: bool = False,
) -> Scope:
    """A pod does not leave its pool, so that counts as a part of its node affinity."""
    tolerations = siting.tolerations if honours_taints else None
    if honours_affinity:
        return Scope(keys, siting.selector, siting.affinity, tolerations, pool)
    return Scope(keys, tolerations=tolerations)
