"""Which nodes cache which datasets, and how far each node is from a copy."""

from collections.abc import Iterable

from tidecell.engine.state.domains import Domain
from tidecell.engine.state.nodes import Node
from tidecell.messages.actions import CancelFetch, Fetch
from tidecell.messages.reasons import Reason, RefusedError
from tidecell.messages.records import Conditions
from tidecell.specs import Configuration, Dataset
from tidecell.specs.errors import suggest
from tidecell.specs.hostlists import expand_hosts

_FETCHING, _NEXT_DOOR, _NEAR, _FAR = 1, 2, 3, 4


class Caches:
    """The nodes that have each dataset, that are fetching it, or that have failed to."""

    def __init__(
        self, specs: dict[str, Dataset], nodes: dict[str, Node], conditions: Conditions
    ) -> None:
        self.specs = specs
        self.images = conditions.images.copy(nodes)
        self.holders: dict[str, set[Node]] = {name: set() for name in specs}
        self.fetched: dict[str, list[str]] = {}
        # Where a fetch has failed, work runs without the cache.
        self.fetching, self.failed = (
            {(nodes[node], name): None for node, name in each if node in nodes and name in specs}
            for each in (conditions.fetches, conditions.failed_fetches)
        )
        self._domains: dict[str, set[Domain]] = {name: set() for name in specs}  # With a copy.
        for name, spec in specs.items():
            for host in expand_hosts(spec.nodes) if spec.nodes else ():
                if host not in nodes:
                    message = f"dataset {name}: there is no node {host!r}{suggest(host, nodes)}"
                    raise RefusedError(Reason("unknown_node", message), ("Dataset", name))
                self._add(nodes[host], name)
            for host in conditions.caches.get(name, ()):
                if host in nodes:
                    self.fill(nodes[host], name)

    def fill(self, node: Node, name: str) -> None:
        if node not in self.holders[name]:
            self.fetched.setdefault(name, []).append(node.name)
            self._add(node, name)

    def remove(self, node: Node, name: str) -> bool:
        """Whether it had fetched it. A copy that the dataset declares stays."""
        if node.name not in self.fetched.get(name, ()):
            return False
        self.fetched[name].remove(node.name)
        self.holders[name].remove(node)
        self._domains[name] = {d for each in self.holders[name] for d in each.domains.values()}
        return True

    def fetch_of(self, node: Node, name: str, wanted: Iterable[str] = ()) -> Fetch:
        """The node keeps what is wanted with it, what work there reads, and what is declared."""
        keep = {*wanted, *(n for each in node.replicas() for n in each.workload.shape.datasets)}
        for other, spec in self.specs.items():
            is_declared = node in self.holders[other] and node.name not in self.fetched.get(
                other, ()
            )
            if is_declared or not spec.fetch:
                keep.add(other)
        return Fetch(node.name, self.specs[name], tuple(sorted(keep - {name})))

    def forget_failures(self, node: Node) -> None:
        self.failed = {each: None for each in self.failed if each[0] is not node}

    def distance(self, node: Node, names: Iterable[str]) -> int:
        """Bytes to be read from elsewhere, weighted by how far away they are."""
        total = 0
        for name in names:
            if node not in self.holders[name]:
                has = [
                    node.domains.get(at) in self._domains[name] for at in node.pool.domains.levels
                ]
                hops = _FAR if not any(has) else _NEXT_DOOR if has[-1] else _NEAR
                hops = _FETCHING if (node, name) in self.fetching else hops
                total += hops * max(1, self.specs[name].size)
        return total

    def to_fetch(self, nodes: Iterable[Node], names: Iterable[str]) -> list[tuple[Node, str]]:
        fetchable = [name for name in names if self.specs[name].fetch]
        cold = ((n, name) for n in nodes for name in fetchable if n not in self.holders[name])
        return [each for each in dict.fromkeys(cold) if each not in self.failed]

    def _add(self, node: Node, name: str) -> None:
        self.holders[name].add(node)
        self._domains[name].update(node.domains.values())


def forget_outdated(
    conditions: Conditions, old: Configuration, new: Configuration
) -> list[CancelFetch]:
    """Drop what was fetched, or is being, for datasets that are gone or have another `fetch`."""
    fetches = {name: spec.fetch for name, spec in new.datasets.items()}
    outdated = {n for n, spec in old.datasets.items() if fetches.get(n) != spec.fetch}
    cancelled = [CancelFetch(*each) for each in conditions.fetches if each[1] in outdated]
    conditions.fetches = [each for each in conditions.fetches if each[1] not in outdated]
    failed = conditions.failed_fetches
    conditions.failed_fetches = [each for each in failed if each[1] not in outdated]
    conditions.caches = {n: nodes for n, nodes in conditions.caches.items() if n not in outdated}
    return cancelled
