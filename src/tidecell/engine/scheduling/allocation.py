"""One claim: a complete plan to place some replicas of one workload, or no change (rule 5).

The claim first searches the free room. If that fails it learns whether a limit blocks it too, and
then evicts the victims that its policy allows and searches again. A gang that must stay in one
domain tries those that a census finds cheapest, and keeps the least harmful. A claim that succeeds
leaves its changes in the plan, for the caller to commit or roll back.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from tidecell.engine.placement import gangs
from tidecell.engine.placement.census import Census
from tidecell.engine.placement.search import Space
from tidecell.engine.placement.segment_layout import SegmentLayout
from tidecell.engine.preemption.limits import Capped
from tidecell.engine.preemption.policy import PreemptionPolicy
from tidecell.engine.preemption.victims import Prospects
from tidecell.engine.scheduling import oversized
from tidecell.engine.scheduling.placing import Placing
from tidecell.engine.scheduling.segments import Segments
from tidecell.engine.state.bookings import Booking, guard_for
from tidecell.engine.state.cluster import Cluster
from tidecell.engine.state.domains import Domain
from tidecell.engine.state.eviction_cost import Harm, harm_of
from tidecell.engine.state.nodes import Node
from tidecell.engine.state.plan import Plan
from tidecell.engine.state.queues import Holder
from tidecell.engine.state.workloads import Workload, segments_in

_DOMAINS_COMPARED = 4  # Of those in which it fits.
_MOST_COMPARED = 256  # Replicas. A larger gang takes the census's word for the cheapest domain.
_CROWDS_TRIED = 3


@dataclass(slots=True, eq=False)
class Allocation(Placing):
    """One attempt to get seats, or else loans, for the `wanted` replicas of a workload."""

    booking: Booking | None = None  # The booking that it would have broken.
    lifted: tuple[Holder, ...] = ()
    kept_for: tuple[Workload, ...] = ()  # The oversized gangs whose nodes it would have taken.

    def make(self, evicting: bool = True, policy: PreemptionPolicy | None = None) -> bool:
        """Without `evicting`, only loans in the way of a free seat are touched."""
        self._policy = policy
        plan, mark = self.plan, self.plan.mark()
        if not self._make_within_bookings(evicting):
            return False
        is_contested = self.seats and (plan.victims or self.workload.queue.pool.loan_holders)
        if not (is_contested and (wronged := oversized.wronged_by(plan, self.workload))):
            return True
        plan.roll_back(mark)
        return self._make_clear_of(wronged, evicting)

    def _make_clear_of(self, wronged: dict[Workload, Collection[Node]], evicting: bool) -> bool:
        """Try other victims, then other nodes, and then the cells that are not open to them."""
        plan, node_filter, chain = self.plan, self.node_filter, self.workload.queue.chain
        mark, shunned = plan.mark(), node_filter.shunned

        def is_made() -> bool:
            node_filter.excluded.clear()
            if not self._make_within_bookings(evicting):
                return False
            more = oversized.wronged_by(plan, self.workload)
            if more:
                wronged.update(more)
                plan.roll_back(mark)
            return not more

        node_filter.spared = {gang for gang in wronged if gang.replicas}
        if node_filter.spared and is_made():
            return True
        known = 0
        while known < len(wronged):
            known = len(wronged)
            node_filter.shunned = set(shunned).union(*wronged.values())
            if is_made():
                return True
        node_filter.shunned = shunned
        shared = [each for each in chain if any(each in gang.queue.chain for gang in wronged)]
        if len(shared) < len(chain):
            self.bar(cell for commons in shared for cell in commons.cells)
            if is_made():
                return True
        self.kept_for, self.waiting_on_hardware = tuple(wronged), True
        return False

    def _make_within_bookings(self, evicting: bool) -> bool:
        plan = self.plan
        guard = guard_for(self.cluster, self.workload, plan.now) if self.seats else None
        if not guard:
            return self._make(evicting)
        mark = plan.mark()
        # If the best seats break a booking, it tries once more away from the booking's cells.
        for _ in range(2):
            if not self._make(evicting):
                break
            self.booking = guard.broken()
            if not self.booking:
                return True
            plan.roll_back(mark)
            self.bar(guard.cells())
        return False

    def bar(self, spaces: Iterable[Space]) -> None:
        self.node_filter.barred.update(spaces)

    def lift(self, holder: Holder) -> None:
        """Let it have the cells that are held for another, or for itself."""
        self.lifted += (holder,)
        for hold in list(holder.workload.holds):
            self.plan.lift_hold(hold)

    def shun(self, nodes: Collection[Node]) -> None:
        self.node_filter.shunned = nodes

    def _make(self, evicting: bool) -> bool:
        node_filter, workload = self.node_filter, self.workload
        if self._attempt():
            return True
        self.waiting_on_hardware |= node_filter.is_choosy
        if workload.caps and not self.capped and self.place_after_reclaiming(self._attempt):
            return True
        if not (evicting and workload.preempts) or self.capped or not self.may_evict():
            return False
        node_filter.excluded.clear()
        prospects = Prospects(node_filter, self.policy())
        if len(self.wanted) > 1 and not prospects.could_hold(self.wanted):
            return False
        if not (workload.shape.domain or workload.shape.segment):
            return self.evict_and_place(prospects)
        if not prospects.gpu:
            return False
        # A cell that is not fixed can be cleared anywhere, and then be bound in the right domain.
        return self._attempt(prospects) or (
            self._has_movable_cells() and self.evict_and_place(prospects, self._attempt)
        )

    def _attempt(self, prospects: Prospects | None = None) -> bool:
        """With `prospects` it may evict."""
        shape, fleet = self.workload.shape, self.workload.fleet
        if not (shape.domain or shape.segment):
            level = fleet and fleet.service.spread_over
            return bool(level and self._spread_over(level)) or self.place()
        segments = Segments(self, prospects) if segments_in(self.wanted, shape.segment) else None
        attempt = partial(self.evict_and_place, prospects) if prospects else self.place
        if not shape.domain or self.node_filter.is_growing:
            return segments.place() if segments else attempt()
        self.node_filter.domain = None
        if segments:
            return self._best_of(segments.enclosing(shape.domain), segments.place)
        return self._best_of(self._domains(shape.domain, prospects), attempt)

    def _domains(self, level: str, prospects: Prospects | None) -> list[Domain]:
        """Those that may have room for the role that is hardest to fit, the cheapest first."""
        role = self.wanted[0][0]
        census = Census(self.node_filter, role, prospects.gpu if prospects else None)
        if not prospects and census.free < role.fewest:
            return []
        slots = SegmentLayout(census, level, role.fewest, 1).all_slots(None)
        domains = [slot.domain for slot in slots]
        return domains if prospects else gangs.best_first(self.node_filter, domains)

    def _best_of(self, domains: Sequence[Domain], attempt: Callable[[], bool]) -> bool:
        """Try the domains in turn, and keep the attempt that does the least harm."""
        plan, node_filter = self.plan, self.node_filter
        mark, harms = plan.mark(), dict[Domain, tuple[Harm, Harm]]()
        for domain in domains:
            node_filter.domain = domain
            node_filter.excluded.clear()
            if attempt():
                is_only = domain is domains[-1] and not harms
                if (
                    is_only
                    or len(self.wanted) > _MOST_COMPARED
                    or not (plan.unseated or plan.victims)
                ):
                    return True
                harms[domain] = harm_of(each for each, _ in plan.unseated), harm_of(plan.victims)
                plan.roll_back(mark)
                if len(harms) == _DOMAINS_COMPARED:
                    break
        node_filter.excluded.clear()
        node_filter.domain = min(harms, key=harms.__getitem__, default=None)
        return bool(harms) and attempt()

    def _has_movable_cells(self) -> bool:
        queue = self.workload.queue
        owners = (commons for stock in queue.pool.stocks.values() for commons in stock.owners)
        return self.seats and any(commons in queue.chain for commons in owners)

    def _spread_over(self, level: str) -> bool:
        """Seek the domains with the fewest of its service's replicas. That is worth a call-back."""
        workload, node_filter = self.workload, self.node_filter
        assert workload.fleet
        counts = Counter[Domain | None](dict.fromkeys(workload.queue.pool.domains.at(level), 0))
        peers = workload.fleet.peers_of(workload)
        counts.update(r.node.domains.get(level) for peer in peers for r in peer.replicas)
        crowds = sorted(set(counts.values()))[:-1]
        shunned, before = node_filter.shunned, (self.capped, self.waiting_on_hardware)
        try:
            for most in dict.fromkeys(crowds[:_CROWDS_TRIED] + crowds[-1:]):
                nodes = workload.queue.pool.nodes
                crowded = (node for node in nodes if counts[node.domains.get(level)] > most)
                node_filter.shunned = {*crowded, *shunned}
                if self.place():
                    return True
                node_filter.excluded.clear()
                self.capped, self.waiting_on_hardware = before
        finally:
            node_filter.shunned = shunned
        return False


def try_minimum(
    cluster: Cluster, workload: Workload, now: float, heeds_pause: bool = True
) -> tuple[bool, Capped | Booking | None]:
    """Whether it would start now, and any limit or booking that stops it. Nothing is changed."""
    borrows = workload.may_borrow and cluster.settings.lending
    ways = [True] if workload.queue.chain and not (borrows and workload.shuns_seats) else []
    if borrows:
        ways.append(False)
    plan, wanted, obstacle = Plan(now), workload.shape.minimum, None
    for seats in ways:
        allocation = Allocation(cluster, workload, wanted, plan, seats, heeds_pause=heeds_pause)
        made = allocation.make()
        plan.roll_back()
        if made:
            return True, None
        obstacle = obstacle or allocation.capped or allocation.booking
    return False, obstacle
