"""Which nodes a role's spread constraints allow just now, and what each node costs it."""

from collections.abc import Iterable, Mapping, Sequence

from tidecell.engine.state.requests import Role
from tidecell.engine.state.tallies import Tallies
from tidecell.engine.state.workloads import Workload
from tidecell.messages.spreading import Preference


class SkewCheck:
    """Whether some replicas may join a node together. It keeps the counts that it was made with."""

    __slots__ = ("_limits",)

    def __init__(self, workload: Workload, roles: Sequence[Role]) -> None:
        constraints = [workload.constraints[role.position] for role in roles]
        self._limits: list[tuple[Mapping[str, str], Mapping[str, int], int]] = []
        for constraint in dict.fromkeys(constraints):
            for each in constraint.spreading.constraints:
                tally, topology = each.tally, each.topology
                has_enough = topology.domains >= each.min_domains
                least = constraint.tallies.least(tally, topology) if has_enough else 0
                added = sum(tally in other.spreading.counted_in for other in constraints)
                counts = dict(constraint.tallies.by_domain(tally, topology))
                most = least + each.max_skew - added
                if most < least and has_enough:
                    # The emptiest domain grows with them, so it is measured against the next.
                    empty = [0] * min(2, topology.domains - len(counts))
                    others = sorted([*empty, *counts.values()])[1:]
                    if not others or least + added - others[0] <= each.max_skew:
                        most = least
                self._limits.append((topology.domain_of, counts, most))

    def allows(self, node: str) -> bool:
        for domain_of, counts, most in self._limits:
            domain = domain_of.get(node)
            if domain is None or counts.get(domain, 0) > most:
                return False
        return True


class Costs:
    """No node that has all the topologies costs less than `least`."""

    __slots__ = ("_fixed", "_parts", "least")

    def __init__(
        self, tallies: Tallies, preferences: Iterable[Preference], fixed: Mapping[str, int]
    ) -> None:
        self._fixed = fixed
        self._parts: list[tuple[Mapping[str, str], Mapping[str, int], int]] = []
        self.least = 0
        for each in preferences:
            if counts := tallies.by_domain(each.tally, each.topology):
                self._parts.append((each.topology.domain_of, counts, each.cost))
                attracts = each.cost < 0
                best = (
                    max(counts.values()) if attracts else tallies.least(each.tally, each.topology)
                )
                self.least += best * each.cost

    def of(self, node: str) -> int:
        total = self._fixed.get(node, 0)
        for domain_of, counts, cost in self._parts:
            if (domain := domain_of.get(node)) is not None:
                total += counts.get(domain, 0) * cost
        return total
