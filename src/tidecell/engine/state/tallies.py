"""How many pods of each tally are in each domain, with what was placed since they were told."""

from collections.abc import Iterable, Mapping

from tidecell.messages.spreading import Topology


class Tallies:
    """No count is zero: such an entry is left out."""

    def __init__(self) -> None:
        self._told: dict[int, Mapping[str, int]] = {}
        self._added_to: dict[int, dict[str, int]] = {}  # Copies of those that have since changed.
        self._by_domain: dict[int, dict[Topology, dict[str, int]]] = {}

    def copy(self) -> "Tallies":
        copy = Tallies()
        copy._told = dict(self._told)
        copy._added_to = {number: dict(each) for number, each in self._added_to.items()}
        return copy

    def take(self, told: Mapping[int, Mapping[str, int] | None]) -> set[int]:
        """The back end now counts all that was placed. Returns the tallies that have changed."""
        changed = {*told, *self._added_to}
        self._added_to = {}
        for number in changed:
            self._by_domain.pop(number, None)
        for number, counts in told.items():
            if counts is None:
                self._told.pop(number, None)
            else:
                self._told[number] = counts
        return changed

    def by_node(self, number: int) -> Mapping[str, int]:
        return self._added_to[number] if number in self._added_to else self._told.get(number, {})

    def by_domain(self, number: int, topology: Topology) -> Mapping[str, int]:
        known = self._by_domain.setdefault(number, {})
        if topology not in known:
            counts = known[topology] = {}
            for node, count in self.by_node(number).items():
                if (domain := topology.domain_of.get(node)) is not None:
                    counts[domain] = counts.get(domain, 0) + count
        return known[topology]

    def least(self, number: int, topology: Topology) -> int:
        """The count of the emptiest domain."""
        counts = self.by_domain(number, topology)
        return min(counts.values(), default=0) if len(counts) == topology.domains else 0

    def add(self, numbers: Iterable[int], node: str, step: int) -> None:
        for number in numbers:
            if number not in self._added_to:
                self._added_to[number] = dict(self._told.get(number, {}))
            _add(self._added_to[number], node, step)
            for topology, counts in self._by_domain.get(number, {}).items():
                if (domain := topology.domain_of.get(node)) is not None:
                    _add(counts, domain, step)


def _add(counts: dict[str, int], key: str, step: int) -> None:
    if count := counts.get(key, 0) + step:
        counts[key] = count
    else:
        del counts[key]
