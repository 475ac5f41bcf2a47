"""What keeps a pod off a node. Node constraints come from these, which also check each binding."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from tidecell.backends.kubernetes.claims.rules import ClaimRules
from tidecell.backends.kubernetes.claims.usage import Usage
from tidecell.backends.kubernetes.client.amounts import offered, requests_of
from tidecell.backends.kubernetes.client.objects import Node
from tidecell.backends.kubernetes.client.selectors import Term, matches, selects_node, untolerated
from tidecell.backends.kubernetes.cluster.cache import ClusterCache, Resident
from tidecell.backends.kubernetes.cluster.census import Where
from tidecell.backends.kubernetes.placement.anchors import anchors_of
from tidecell.backends.kubernetes.placement.constraints import (
    Constraints,
    Siting,
    clash,
    constraints_of,
)
from tidecell.backends.kubernetes.placement.topologies import Topologies
from tidecell.backends.kubernetes.vocabulary import DEDICATED, GPU, NVIDIA_GPU
from tidecell.backends.kubernetes.volumes.mounts import NO_MOUNTS, Mounts
from tidecell.backends.kubernetes.volumes.rules import VolumeRules
from tidecell.messages.inputs import NodeConstraint
from tidecell.specs.quantities import plural

_MOST_NAMED = 4
_MOST_REMEMBERED = 1024

_Test = tuple[str, Callable[[Node], bool]]  # An obstacle, and whether it is on a node.
_Counts = Callable[[Resident], bool]


class Predicates:
    """The checks that kube-scheduler's filters make, over the cached cluster."""

    def __init__(self, cache: ClusterCache, identity: str = "") -> None:
        self.changes = 0  # It rises whenever what is fixed may have changed.
        self.topologies = Topologies(cache)
        self.volumes = VolumeRules(cache)
        self.claims = ClaimRules(cache, Usage(cache, identity))
        self._cache = cache
        self._fixed: dict[Siting, dict[str, str]] = {}
        self._pools: dict[Siting, set[str]] = {}
        cache.nodes.listeners.append(self._node_changed)
        cache.devices.listeners.append(lambda _: self.forget())

    def forget(self) -> None:
        self.topologies.forget()
        self._fixed.clear()
        self._pools.clear()
        self.changes += 1

    def pools(self, siting: Siting) -> set[str]:
        """Those with a node that suits it."""
        if siting.mounts:
            barred = self.volumes.barred(siting.mounts) | self.fixed(siting)
            return self._pools_beyond(barred, siting)
        if siting not in self._pools:
            self._pools[siting] = self._pools_beyond(self.fixed(siting), siting)
        return self._pools[siting]

    def fixed(self, siting: Siting) -> dict[str, str]:
        """For each node that does not suit it whatever runs or is stored there, why not."""
        siting = replace(siting, mounts=NO_MOUNTS) if siting.mounts else siting
        if siting not in self._fixed:
            if len(self._fixed) >= _MOST_REMEMBERED:
                self._fixed.clear()
                self._pools.clear()
            nodes = self._cache.nodes.items.values()
            found = ((node.metadata.name, self._fixed_on(node, siting)) for node in nodes)
            self._fixed[siting] = {name: why for name, why in found if why}
        return self._fixed[siting]

    def node_constraint(
        self, constraints: Constraints, selected_by: frozenset[Term]
    ) -> NodeConstraint:
        barred, quotas = dict(self.fixed(constraints.siting)), dict[str, int]()
        if mounts := constraints.siting.mounts:
            barred, quotas = self.volumes.barred(mounts) | barred, self.volumes.quotas(mounts)
        gpu_sets = {}
        if wish := constraints.siting.devices:
            limits = self.claims.limits(wish)
            barred, gpu_sets = limits.barred | barred, limits.gpu_sets
            quotas |= {node: min(n, quotas.get(node, n)) for node, n in limits.quotas.items()}
        for why, is_on in self._tests(constraints, selected_by, None):
            for node in self._cache.nodes.items.values():
                if node.metadata.name not in barred and is_on(node):
                    barred[node.metadata.name] = why
        if mounts:
            self._bar_for_sharers(mounts, barred)
        counts = Counter(barred.values()).most_common(_MOST_NAMED)
        why = "; ".join(f"{why} rules out {plural(count, 'node')}" for why, count in counts)
        tied, spared = self.is_tied(constraints, selected_by), anchors_of(constraints, self._cache)
        return NodeConstraint(
            frozenset(barred), why, tied, quotas, spared=spared, gpu_sets=gpu_sets
        )

    def is_tied(self, constraints: Constraints, selected_by: frozenset[Term]) -> bool:
        mounts = constraints.siting.mounts
        if selected_by or constraints.ports or constraints.near or constraints.away:
            return True
        if constraints.siting.devices and constraints.siting.devices.shared:
            return True
        return bool(mounts) and self.volumes.is_tied(mounts)

    def before(self, resident: Resident) -> str | None:
        """What keeps a pod that is on its way from its node."""
        cache, constraints = self._cache, resident.constraints
        if not (node := cache.node(resident.node)):
            return "its deletion"
        repelled = (term for term in cache.repellers if cache.selects(term, resident.pod))
        found = (why for why, is_on in self._tests(constraints, repelled, resident) if is_on(node))
        if obstacle := self._fixed_on(node, constraints.siting) or next(found, None):
            return obstacle
        if self.topologies.is_skewed_by(resident):
            return "its topology spread"
        return self.volumes.before(resident) if constraints.siting.mounts else None

    def _pools_beyond(self, barred: dict[str, str], siting: Siting) -> set[str]:
        known = self._cache.configuration
        return {
            node.pool
            for name, node in known.nodes.items()
            if name not in barred
            and (known.node_types[node.type].gpu or siting.gpus in (None, "parts"))
        }

    def _bar_for_sharers(self, mounts: Mounts, barred: dict[str, str]) -> None:
        """A claim's first pod settles where the rest can run, so it goes where they can too."""
        sharers = self.volumes.sharers(mounts)
        kinds = {(constraints_of(p).siting, tuple(requests_of(p.spec).items())): p for p in sharers}
        for (siting, _), pod in kinds.items():
            unfit, needs = self.fixed(siting), requests_of(pod.spec)
            left = [n for n in self._cache.nodes.items.values() if n.metadata.name not in barred]
            useless = [
                node.metadata.name
                for node in left
                if node.metadata.name in unfit or needs - offered(node.status.allocatable)
            ]
            if len(useless) < len(left):
                barred |= dict.fromkeys(useless, "what another pod of its volume claim needs")

    def _tests(
        self, constraints: Constraints, selected_by: Iterable[Term], itself: Resident | None
    ) -> Iterator[_Test]:
        cache = self._cache

        def others(where: Where, counts_itself: _Counts) -> Where:
            return where - Counter([itself.node]) if itself and counts_itself(itself) else where

        def selected(term: Term) -> Where:
            return others(cache.selected_by(term), lambda own: cache.selects(term, own.pod))

        def has_port(node: str) -> bool:
            beside = (r for r in cache.on[node].values() if r is not itself)
            return any(clash(constraints.ports, each.constraints.ports) for each in beside)

        for claim in filter(cache.is_sole, constraints.siting.mounts.claims):
            if others(cache.users.get(claim, Counter()), lambda _: True):
                yield f"another pod's use of the ReadWriteOncePod claim {claim[1]}", lambda _: True
        if constraints.ports:
            used = {node for port in constraints.ports for node in cache.ports.get(port[:2], ())}
            yield (
                "a host port that is in use",
                lambda node: node.metadata.name in used and has_port(node.metadata.name),
            )
        for key in (each.key for each in constraints.spreads if each.is_hard):
            why = f"the lack of the label {key}, which its topology spread needs,"
            yield why, _away_from(key, None, cache)
        keys = {term.key for term in constraints.near}
        for term in constraints.near:
            where = selected(term)
            # A pod on a node that has none of the keys is in no domain, so it sets no precedent.
            hosts = filter(None, map(cache.node, where))
            is_first = term in constraints.mutual and all(
                keys.isdisjoint(node.metadata.labels) for node in hosts
            )
            yield "its pod affinity", _away_from(term.key, None if is_first else where, cache)
        for term in constraints.away:
            yield "its pod anti-affinity", _beside(term.key, selected(term), cache)
        for term in selected_by:
            # Its own terms were tested above, and against more pods.
            if where := others(cache.repellers.get(term, Counter()), _holding(term)):
                yield "another pod's anti-affinity", _beside(term.key, where, cache)

    def _fixed_on(self, node: Node, siting: Siting) -> str | None:
        if not matches(siting.selector, node.metadata.labels):
            return "its node selector"
        if not selects_node(siting.affinity, node):
            return "its node affinity"
        if lacking := [key for key in siting.labels if key not in node.metadata.labels]:
            return f"the lack of the label {lacking[0]}, which its topology annotation names,"
        if not matches(siting.beside, node.metadata.labels):
            return "its need of the domain where the rest of its gang or segment runs"
        if not matches(siting.domains, node.metadata.labels):
            return f"its gang's need of a whole {siting.domains[-1].key} with room"
        if taints := untolerated(node, siting.tolerations):
            return f"the taint {taints[0].key}"
        if siting.devices and (obstacle := self.claims.unsuited(node, siting.devices)):
            return obstacle
        return self._gpus_on(node.metadata.name, siting)

    def _gpus_on(self, node: str, siting: Siting) -> str | None:
        if not siting.gpus:
            return None
        if siting.gpus in ("plugin", "parts") and self._cache.devices.on(node).card:
            return "asking for GPUs as a resource, where they take a resource claim,"
        if siting.gpus == "parts":
            return None
        if not self._cache.is_exact(node):
            return "its need of a pool with gpus: exact" if siting.gpus == "exact" else None
        if siting.gpus == "plugin":
            return f"asking for {NVIDIA_GPU}, where a pool with exact GPUs takes {GPU},"
        if not self._cache.is_dedicated(node):
            return f"the lack of the taint {DEDICATED}, which exact GPUs need,"
        return None

    def _node_changed(self, old: Node | None, new: Node | None) -> None:
        if not (old and new and (old.metadata.labels, old.spec) == (new.metadata.labels, new.spec)):
            self.forget()


def _holding(term: Term) -> _Counts:
    return lambda resident: term in resident.constraints.away


def _beside(key: str, where: Where, cache: ClusterCache) -> Callable[[Node], bool]:
    nodes = filter(None, map(cache.node, where))
    domains = {node.metadata.labels.get(key) for node in nodes} - {None}
    return lambda node: node.metadata.labels.get(key) in domains


def _away_from(key: str, where: Where | None, cache: ClusterCache) -> Callable[[Node], bool]:
    if where is None:
        return lambda node: key not in node.metadata.labels
    is_beside = _beside(key, where, cache)
    return lambda node: not is_beside(node)
