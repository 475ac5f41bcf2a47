"""Choosing victims for a claimant that would span several smaller cells (rules 1 and 5).

What a victim is worth depends on which cells could then be bound together, so no cell can bid
alone. The mildest victims that are enough are found by bisection. All who can stay are put back.
"""

from bisect import bisect_left
from collections.abc import Iterable

from tidecell.engine.placement import spanning
from tidecell.engine.placement.filter import NodeFilter
from tidecell.engine.placement.shortfall import LEAVE, RETURN, Shortfall
from tidecell.engine.preemption.policy import PreemptionPolicy
from tidecell.engine.preemption.selector import select_victims
from tidecell.engine.state.eviction_cost import Victim
from tidecell.engine.state.workloads import Replica, Wanted


class SpanShortfall(Shortfall):
    """Too little room in the cells that could be bound on one node."""

    def __init__(self, node_filter: NodeFilter, wanted: Wanted) -> None:
        super().__init__()
        self._node_filter, self._wanted = node_filter, wanted
        self._chain = node_filter.workload.queue.chain
        self._gpu = spanning.gpu_lacking(wanted, self._chain)

    def is_met(self) -> bool:
        if self._gpu > 0:
            return False
        return not spanning.search(
            self._node_filter, self._wanted, self._chain, gone=self.gone
        ).stuck

    def move(self, replicas: Iterable[Replica], step: int) -> None:
        for replica in replicas:
            if self._turns(replica, step) and replica.cell and replica.cell.commons in self._chain:
                self._gpu -= step * replica.demand.gpu


def choose_span_victims(
    node_filter: NodeFilter, wanted: Wanted, policy: PreemptionPolicy
) -> list[Victim] | None:
    """Victims whose going lets the replicas fit, such that none of them could stay."""
    seats = [commons.seats for commons in node_filter.workload.queue.chain]
    reached = policy.victims(list(policy.candidates(seats, True)))
    options = [victim for victim in reached if policy.allows([victim])]
    shortfall = SpanShortfall(node_filter, wanted)

    def are_enough(count: int) -> bool:
        replicas = [replica for victim in options[:count] for replica in victim.replicas]
        shortfall.move(replicas, LEAVE)
        is_met = shortfall.is_met()
        shortfall.move(replicas, RETURN)
        return is_met

    if not options or not are_enough(len(options)):
        return None
    count = bisect_left(range(len(options)), True, key=are_enough)
    victims = select_victims(shortfall, [options[:count]])
    return victims if victims and policy.allows(victims) else None
