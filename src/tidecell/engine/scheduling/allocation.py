"""A complete plan for some replicas of one workload, or none (rule 5).

A claim that succeeds leaves its changes in the books, for the caller to commit or roll back.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from math import inf

from tidecell.engine.placement.filter import NodeFilter
from tidecell.engine.placement.inplace import seat_again
from tidecell.engine.placement.search import Space, Spot, node_of
from tidecell.engine.placement.spreading import (
    SpreadSearch,
    goes_one_by_one,
    must_wait_on,
    nodes_to_shun,
)
from tidecell.engine.preemption.bind import Binder
from tidecell.engine.preemption.limits import Capped, reclaim
from tidecell.engine.preemption.policy import LoanPolicy, PreemptionPolicy, SeatPolicy
from tidecell.engine.preemption.victims import Shortlist, choose_victims
from tidecell.engine.state.bookings import Booking, guard_for
from tidecell.engine.state.capacity import Room
from tidecell.engine.state.cells import Cell
from tidecell.engine.state.cluster import Cluster
from tidecell.engine.state.eviction_cost import NO_HARM, Harm, Victim, harm_of
from tidecell.engine.state.nodes import Node
from tidecell.engine.state.plan import Plan
from tidecell.engine.state.tenants import Totals
from tidecell.engine.state.workloads import Replica, Wanted, Workload, least_usage, usage_of

_MAX_CELLS_REFUSED = 8
_MAX_RACKS_TRIED = 4
_MAX_PLANS_COMPARED = 8

_Search = Callable[[], list[Spot] | None]


class Allocation:
    __slots__ = (
        "_cluster",
        "_node_filter",
        "_policy",
        "booking",
        "capped",
        "plan",
        "seats",
        "shortlist",
        "spots",
        "waiting_on_hardware",
        "wanted",
        "workload",
    )

    def __init__(
        self, cluster: Cluster, workload: Workload, wanted: Wanted, plan: Plan, seats: bool
    ) -> None:
        self.workload = workload
        self.wanted = wanted
        self.plan = plan
        self.seats = seats
        self.spots: list[Spot] = []
        self.shortlist: Shortlist | None = None
        self.capped: Capped | None = None
        self.booking: Booking | None = None  # That it would have broken.
        self.waiting_on_hardware = False  # By hardware, so that others' cells matter to it too.
        self._cluster = cluster
        self._node_filter = NodeFilter(workload, cluster.caches, seats)
        self._policy: PreemptionPolicy | None = None

    @property
    def retry_at(self) -> float:
        return self._policy.retry_at if self._policy else inf

    @property
    def compared_shares(self) -> bool:
        return self._policy is not None and self._policy.compared_shares

    def make(self, evicting: bool = True, policy: PreemptionPolicy | None = None) -> bool:
        """Without `evicting`, only loans in the way of a free seat are touched."""
        self._policy = policy
        plan = self.plan
        guard = guard_for(self._cluster, self.workload, plan.now) if self.seats else None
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
        self._node_filter.barred.update(spaces)

    def _make(self, evicting: bool) -> bool:
        node_filter, workload = self._node_filter, self.workload
        by_rack = workload.shape.within == "rack" and not workload.replicas
        placed = self._best_of(node_filter.roomy_racks(), self._place) if by_rack else self._place()
        if placed:
            return True
        self.waiting_on_hardware |= node_filter.is_choosy
        if workload.caps and not self.capped and self._place_after_reclaiming(by_rack):
            return True
        if not (evicting and workload.preempts) or self.capped or not self._may_evict():
            return False
        node_filter.excluded.clear()
        racks = list(workload.queue.pool.racks)
        return self._best_of(racks, self._evict_and_place) if by_rack else self._evict_and_place()

    def least_usage(self) -> Counter[str]:
        return least_usage(self.workload, self.wanted)

    def policy(self) -> PreemptionPolicy:
        if self._policy is None:
            kind = SeatPolicy if self._node_filter.seats else LoanPolicy
            usage = self.least_usage()
            wants: Totals = (usage["gpu"], usage["cpu"], usage["memory"])
            self._policy = kind(self.workload, self._cluster.settings, self.plan.now, wants)
        return self._policy

    def _may_evict(self) -> bool:
        return not self._cluster.paused and self.workload.may_evict(self.plan.now)

    def _best_of(self, racks: Sequence[str], attempt: Callable[[], bool]) -> bool:
        """Try each rack, and keep the attempt that does the least harm."""
        plan, node_filter = self.plan, self._node_filter
        mark, best = plan.mark(), None
        for rack in racks:
            node_filter.rack = rack
            node_filter.excluded.clear()
            if attempt():
                harm = self._harm()
                if harm == (NO_HARM, NO_HARM):
                    return True
                plan.roll_back(mark)
                best = min(best, (harm, rack)) if best else (harm, rack)
        node_filter.excluded.clear()
        node_filter.rack = best[1] if best else None
        return best is not None and attempt()

    def _harm(self) -> tuple[Harm, Harm]:
        return harm_of(victim for victim, _ in self.plan.unseated), harm_of(self.plan.victims)

    def _evict_and_place(self) -> bool:
        plan, policy, node_filter = self.plan, self.policy(), self._node_filter
        victims = choose_victims(node_filter, self.wanted, policy, self.shortlist)
        if not victims:
            return False
        mark = plan.mark()
        for victim in sorted(victims, key=lambda victim: victim.stops):
            cause = policy.cause(victim)
            if node_filter.seats and self._may_run_on_loan(victim) and cause != "defragment":
                plan.unseat(victim, cause)
            else:
                plan.evict(victim, cause)
        if self._place():
            return True
        plan.roll_back(mark)
        return False

    def _place(self) -> bool:
        workload = self.workload
        if not workload.constraints:
            return self._place_by(self._search)
        if workload.has_preferences and self._place_as_preferred():
            return True
        return self._place_by(self._spread if workload.must_spread else self._search)

    def _place_as_preferred(self) -> bool:
        node_filter = self._node_filter
        if goes_one_by_one(self.workload):
            return self._place_harmlessly(partial(self._spread, prefers=True))
        if not (usual := node_filter.search(self.wanted)):
            return False
        tier = self._tier_of(usual)

        def search() -> list[Spot] | None:
            spots = self._search()
            return spots if spots and self._tier_of(spots) <= tier else None

        try:
            for node_filter.shunned in nodes_to_shun(self.workload):
                if self._place_harmlessly(search):
                    return True
        finally:
            node_filter.shunned = ()
        return False

    def _place_harmlessly(self, search: _Search) -> bool:
        """A preference is worth no eviction and no wait, so it is dropped where it costs one."""
        plan, node_filter = self.plan, self._node_filter
        mark, victims, excluded = plan.mark(), set(plan.victims), set(node_filter.excluded)
        before = self.capped, self.waiting_on_hardware
        if self._place_by(search) and victims.issuperset(plan.victims):
            nodes = {replica.node for replica in plan.placed if replica.workload is self.workload}
            if not any(must_wait_on(node, self.workload) for node in nodes):
                return True
        plan.roll_back(mark)
        node_filter.excluded, (self.capped, self.waiting_on_hardware) = excluded, before
        return False

    def _tier_of(self, spots: list[Spot]) -> int:
        return max(self._node_filter.tier_of(spot.space) or 0 for spot in spots)

    def _search(self) -> list[Spot] | None:
        spots = self._node_filter.search(self.wanted)
        return self._in_one_rack(spots) if spots and len(spots) > 1 else spots

    def _spread(self, prefers: bool = False) -> list[Spot] | None:
        return SpreadSearch(self._node_filter, prefers).run(self.wanted)

    def _place_by(self, search: _Search) -> bool:
        plan, node_filter = self.plan, self._node_filter
        for _ in range(_MAX_CELLS_REFUSED):
            if not (spots := search()):
                return False
            self.spots = spots
            mark = plan.mark()
            if self.workload.caps and not self._get_under_caps(spots):
                plan.roll_back(mark)
                return False
            if not node_filter.seats:
                for s in spots:
                    assert isinstance(s.space, Node)
                    plan.place(Replica(self.workload, s.role, s.index, s.space, s.demand, s.cards))
            seating, evicted = plan.mark(), len(plan.victims)
            refused = self._seat(spots) if node_filter.seats else None
            if not refused:
                if len(plan.victims) - evicted > 1:
                    self._evict_less(seating, spots)
                if plan.victims:
                    self._put_back()
                return True
            plan.roll_back(mark)
            self.waiting_on_hardware = True
            # Any other unbound cell would be given the same site.
            site = next(spot.site for spot in spots if spot.space is refused)
            node_filter.excluded.add(site[0] if site else refused)
        return False

    def _seat(self, spots: list[Spot]) -> Cell | None:
        return Binder(self.plan, self._node_filter, self._cluster.paused).seat(spots)

    def _in_one_rack(self, spots: list[Spot]) -> list[Spot]:
        """Prefer a rack to the whole cluster, among spaces that cannot move."""
        node_filter, workload = self._node_filter, self.workload
        if (
            len(workload.queue.pool.racks) < 2
            or workload.shape.strategy != "pack"
            or node_filter.rack
        ):
            return spots
        if workload.replicas or not all(_is_fixed(spot) for spot in spots):
            return spots
        if len({node.rack for spot in spots if (node := node_of(spot.space))}) == 1:
            return spots
        tier = self._tier_of(spots) if node_filter.seats else 1
        try:
            for rack in node_filter.roomy_racks(fixed_only=True)[:_MAX_RACKS_TRIED]:
                node_filter.rack = rack
                found = node_filter.search(self.wanted)
                if found and all(
                    _is_fixed(s) and (node_filter.tier_of(s.space) or 0) <= tier for s in found
                ):
                    return found
        finally:
            node_filter.rack = None
        return spots

    def _evict_less(self, mark: int, spots: list[Spot]) -> None:
        """Cells are cleared one by one, so a gang stopped for one may also have cleared others."""
        plan = self.plan
        trials = _stops_to_try(plan)
        if not trials:
            return

        def retry(stopped: list[Workload]) -> bool:
            plan.roll_back(mark)
            for gang in stopped:
                plan.evict(Victim(gang, tuple(gang.replicas), stops=True), "call_back")
            seated = not self._seat(spots)
            self._put_back()
            return seated

        self._put_back()
        harm, best = harm_of(plan.victims), list[Workload]()
        for _ in range(_MAX_PLANS_COMPARED):
            if trials and retry(trial := trials.pop()) and harm_of(plan.victims) < harm:
                harm, best, trials = harm_of(plan.victims), trial, _stops_to_try(plan)
        retry(best)

    def _put_back(self) -> None:
        """Victims are chosen in steps, so a later one may make an earlier one needless."""
        plan = self.plan
        seats = {replica: cell for replica, cell in plan.reseated if cell}
        for victim in sorted(plan.victims, key=lambda victim: victim.harm, reverse=True):
            if _could_stay(victim):
                mark = plan.mark()
                plan.spare(victim)
                # One that was called back had lost any seat before that.
                owed = () if plan.causes[victim] == "call_back" else victim.replicas
                if not all(seat_again(plan, r, seats[r]) for r in owed if r in seats):
                    plan.roll_back(mark)
                    if plan.causes[victim] == "limit" and self._may_run_on_loan(victim):
                        plan.spare(victim)
                        plan.unseat(victim, "limit")

    def _may_run_on_loan(self, victim: Victim) -> bool:
        workload = victim.workload
        allowed = workload.may_borrow if victim.stops else workload.may_grow_on_loan
        return allowed and self._cluster.settings.lending

    def _get_under_caps(self, spots: list[Spot]) -> bool:
        usage = Counter[str]()
        demands = Counter((spot.space.room.kind.model, spot.demand) for spot in spots)
        for (model, demand), count in demands.items():
            usage.update({name: count * amount for name, amount in model.usage(demand).items()})
        owners = {spot.space.commons.owner for spot in spots if isinstance(spot.space, Cell)}
        self.capped = reclaim(self.plan, self.policy(), usage, owners, self._may_evict())
        return self.capped is None

    def _place_after_reclaiming(self, by_rack: bool) -> bool:
        """Learn whether a limit blocks it too. The limit's victims may also leave it room."""
        plan, node_filter, workload = self.plan, self._node_filter, self.workload
        usage, mark = self.least_usage(), plan.mark()
        owners = {commons.owner for commons in workload.queue.chain[:1] if node_filter.seats}
        self.capped = reclaim(plan, self.policy(), usage, owners, self._may_evict())
        if not self.capped and plan.mark() > mark and not by_rack and self._place():
            seats = (spot.space for spot in self.spots if isinstance(spot.space, Cell))
            if {cell.commons.owner for cell in seats} == owners:
                return True
        plan.roll_back(mark)
        return False


def try_minimum(
    cluster: Cluster, workload: Workload, now: float
) -> tuple[bool, Capped | Booking | None]:
    """Whether it would start now, and any limit or booking that stops it. Nothing is changed."""
    borrows = workload.may_borrow and cluster.settings.lending
    ways = [True] if workload.queue.chain and not (borrows and workload.shuns_seats) else []
    if borrows:
        ways.append(False)
    obstacle: Capped | Booking | None = None
    for seats in ways:
        allocation = Allocation(cluster, workload, workload.shape.minimum, Plan(now), seats)
        made = allocation.make()
        allocation.plan.roll_back()
        if made:
            return True, None
        obstacle = obstacle or allocation.capped or allocation.booking
    return False, obstacle


def _is_fixed(spot: Spot) -> bool:
    return not isinstance(spot.space, Cell) or spot.space.fixed


def _stops_to_try(plan: Plan) -> list[list[Workload]]:
    """Sets of gangs to stop before choosing anew: each with one left out, and last all of them."""
    stopped = (v for v in plan.victims if v.stops and plan.causes[v] == "call_back")
    gangs = [victim for victim in stopped if len(victim.replicas) > 1]
    used = {replica.node for replica in plan.placed}
    if all(replica.node in used for gang in gangs for replica in gang.replicas):
        return []
    return [
        [gang.workload for gang in gangs if gang is not kept]
        for kept in (*gangs[:_MAX_PLANS_COMPARED], None)
    ]


def _could_stay(victim: Victim) -> bool:
    workload = victim.workload
    usage = usage_of(victim.replicas) if workload.caps else {}
    if any(cap.excess(usage) for cap in workload.caps):
        return False
    rooms: dict[Node, Room] = {}
    for replica in victim.replicas:
        node = replica.node
        room = rooms.get(node) or node.room.blocking(0)
        if not room.can_take(replica.demand, replica.cards):
            return False
        if node.pool.online and node.clashes(workload, node.seats | node.loans):
            return False
        rooms[node] = room.take(replica.demand, replica.cards)
    return True
