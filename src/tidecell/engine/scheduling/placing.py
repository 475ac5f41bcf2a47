"""Placing some replicas of one workload in a plan, with or without evictions (rule 5).

Each placement that a search finds must get under the workload's limits and, for seats, be bound to
hardware. Either step can evict more, so at the end every victim is offered its place again.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence, Set
from dataclasses import dataclass, field
from functools import partial
from math import inf

from tidecell.engine.placement import gangs, spanning, spreading
from tidecell.engine.placement.census import Census
from tidecell.engine.placement.filter import NodeFilter
from tidecell.engine.placement.inplace import seat_again
from tidecell.engine.placement.search import Spot, node_of
from tidecell.engine.placement.segment_layout import SegmentLayout
from tidecell.engine.preemption.bind import Binder
from tidecell.engine.preemption.limits import Capped, reclaim
from tidecell.engine.preemption.policy import LoanPolicy, PreemptionPolicy, SeatPolicy
from tidecell.engine.preemption.selector import put_back
from tidecell.engine.preemption.span_victims import choose_span_victims
from tidecell.engine.preemption.victims import Prospects, Shortlist, choose_victims
from tidecell.engine.state import occupancy
from tidecell.engine.state.cells import Cell, Commons, Span
from tidecell.engine.state.cluster import Cluster
from tidecell.engine.state.eviction_cost import Victim, harm_of
from tidecell.engine.state.nodes import Node
from tidecell.engine.state.plan import EvictionCause, Plan
from tidecell.engine.state.workloads import Replica, Wanted, Workload, least_usage, usage_of

_MAX_CELLS_REFUSED = 8
_MAX_CHOICES = 4  # Of victims, for one claim.
_DOMAINS_TRIED = 4
_MAX_PLANS_COMPARED = 8

_Search = Callable[[], list[Spot] | None]


@dataclass(slots=True, eq=False)
class Placing:
    """Attempts to get seats, or else loans, for the `wanted` replicas, where the filter allows."""

    cluster: Cluster
    workload: Workload
    wanted: Wanted
    plan: Plan
    seats: bool
    # These two are False only to ask what would happen without budgets, or without a pause.
    heeds_budgets: bool = True
    heeds_pause: bool = True
    shortlist: Shortlist | None = None
    is_partial: bool = False  # Whether more segments follow, so that no victim is put back yet.
    spots: list[Spot] = field(default_factory=list)
    capped: Capped | None = None  # The limit that blocked it.
    waiting_on_hardware: bool = False  # If so, a change to other tenants' cells may help it.
    _policy: PreemptionPolicy | None = None
    node_filter: NodeFilter = field(init=False)

    def __post_init__(self) -> None:
        caches = self.cluster.caches
        self.node_filter = NodeFilter(self.workload, caches, self.seats, self.heeds_budgets)

    @property
    def retry_at(self) -> float:
        return self._policy.retry_at if self._policy else inf

    @property
    def fair_at(self) -> float:
        return self._policy.fair_at if self._policy else inf

    @property
    def compared_shares(self) -> bool:
        return self._policy is not None and self._policy.compared_shares

    def least_usage(self) -> Counter[str]:
        return least_usage(self.workload, self.wanted)

    def policy(self) -> PreemptionPolicy:
        if self._policy is None:
            kind, usage = SeatPolicy if self.seats else LoanPolicy, self.least_usage()
            wants = usage["gpu"], usage["cpu"], usage["memory"]
            self._policy = kind(self.workload, self.cluster.settings, self.plan.now, wants)
            self._policy.heeds_budgets = self.heeds_budgets
        return self._policy

    def ask_for(self, wanted: Wanted) -> None:
        """Tell the policy what is still to be placed, since the rest is in the tenant's share."""
        usage = least_usage(self.workload, wanted)
        if isinstance(self._policy, SeatPolicy | LoanPolicy):
            self._policy.wants = usage["gpu"], usage["cpu"], usage["memory"]

    @property
    def _paused(self) -> bool:
        return self.cluster.paused and self.heeds_pause

    def may_evict(self) -> bool:
        return not self._paused and self.workload.may_evict(self.plan.now)

    def evict_and_place(
        self, prospects: Prospects, place: Callable[[], bool] | None = None
    ) -> bool:
        """If a cell that it counted on cannot get hardware, victims are chosen anew without it."""
        for _ in range(_MAX_CHOICES):
            refused = len(self.node_filter.excluded)
            if self._evict_and_place_once(prospects, place or self.place):
                return True
            if len(self.node_filter.excluded) <= refused:
                break
        return False

    def _evict_and_place_once(self, prospects: Prospects, place: Callable[[], bool]) -> bool:
        """A victim that loses its seat becomes a loan, which the claimant may then call back."""
        plan, policy = self.plan, self.policy()
        victims = choose_victims(self.node_filter, self.wanted, policy, self.shortlist, prospects)
        if self._may_span():
            others = choose_span_victims(self.node_filter, self.wanted, policy)
            victims = min(filter(None, (victims, others)), key=harm_of, default=None)
        if not victims:
            # It may seem to need none. Only binding tells which cells would be on one node.
            is_strict = self.seats and self.workload.shape.strategy == "strict_spread"
            return is_strict and self.workload.queue.pool.has_small_cells and place()
        mark = plan.mark()
        for victim in sorted(victims, key=lambda victim: victim.stops):
            cause = policy.cause(victim)
            moves = cause is EvictionCause.DEFRAGMENT
            if self.seats and self._may_run_on_loan(victim) and not moves:
                plan.unseat(victim, cause)
            else:
                plan.evict(victim, cause)
        if place():
            return True
        plan.roll_back(mark)
        return False

    def _may_span(self) -> bool:
        return self.seats and spanning.parts(self.workload) is not None

    def place(self) -> bool:
        """It spans cells only for want of a single one, but prefers its own to an ancestor's."""
        if not self._may_span():
            return self._place_whole()
        chain, usual = self.workload.queue.chain, self.node_filter.search(self.wanted)
        nearer = chain[: self._tier_of(usual)] if usual else ()
        return self._span(nearer) or self._place_whole() or self._span(chain)

    def _span(self, among: Sequence[Commons]) -> bool:
        plan, wanted = self.plan, self.wanted
        if not among or spanning.gpu_lacking(wanted, among) > 0:
            return False
        binder, mark = Binder(plan, self.node_filter, self._paused), plan.mark()
        found = spanning.search(self.node_filter, wanted, among, binder.price)
        if found.stuck:
            self.waiting_on_hardware = True
            return False
        self.spots = [spot for place in found.places for spot in place.spots()]
        whole = [Spot(*p[:2], Span(p.node, p.parts), p.demand, p.cards) for p in found.places]
        is_capped = self.workload.caps and not self._get_under_caps(whole)
        if is_capped or not binder.seat_spanning(found.places):
            plan.roll_back(mark)
            return False
        self.put_back()
        return True

    def _place_whole(self) -> bool:
        workload = self.workload
        is_free = workload.record.failed_on and not (
            workload.has_preferences or workload.must_spread
        )
        if is_free and self._place_shunning(self._failed_on()):
            return True
        if not workload.constraints:
            return self._place_by(self._search)
        if workload.has_preferences and self._place_as_preferred():
            return True
        return self._place_by(self._spread if workload.must_spread else self._search)

    def _place_as_preferred(self) -> bool:
        if spreading.goes_one_by_one(self.workload):
            return self._place_harmlessly(partial(self._spread, prefers=True))
        return self._place_shunning(spreading.nodes_to_shun(self.workload))

    def _failed_on(self) -> list[set[Node]]:
        """A retry avoids every node that it has failed on, or else the latest."""
        known = self.cluster.nodes
        nodes = [known[name] for name in self.workload.record.failed_on if name in known]
        return [set(nodes), set(nodes[-1:])][: len(nodes)]

    def _place_shunning(self, choices: Iterable[Set[Node]]) -> bool:
        """Keep off the first of these sets of nodes that it can do without."""
        node_filter = self.node_filter
        if not (usual := node_filter.search(self.wanted)):
            return False
        tier = self._tier_of(usual)

        def search() -> list[Spot] | None:
            spots = self._search()
            return spots if spots and self._tier_of(spots) <= tier else None

        shunned = node_filter.shunned
        try:
            for dearer in choices:
                node_filter.shunned = {*dearer, *shunned}
                if self._place_harmlessly(search):
                    return True
        finally:
            node_filter.shunned = shunned
        return False

    def _place_harmlessly(self, search: _Search) -> bool:
        """A preference is worth no eviction and no wait, so it is dropped where it costs one."""
        plan, node_filter = self.plan, self.node_filter
        mark, victims, excluded = plan.mark(), set(plan.victims), set(node_filter.excluded)
        before = self.capped, self.waiting_on_hardware
        if self._place_by(search) and victims.issuperset(plan.victims):
            nodes = {replica.node for replica in plan.placed if replica.workload is self.workload}
            if not any(spreading.must_wait_on(node, self.workload) for node in nodes):
                return True
        plan.roll_back(mark)
        node_filter.excluded, (self.capped, self.waiting_on_hardware) = excluded, before
        return False

    def _tier_of(self, spots: list[Spot]) -> int:
        return max(self.node_filter.tier_of(spot.space) or 0 for spot in spots)

    def _search(self) -> list[Spot] | None:
        spots = gangs.search(self.node_filter, self.wanted)
        return self._in_smallest_domain(spots) if spots and len(spots) > 1 else spots

    def _spread(self, prefers: bool = False) -> list[Spot] | None:
        return spreading.SpreadSearch(self.node_filter, prefers).run(self.wanted)

    def _place_by(self, search: _Search) -> bool:
        """Take what the search finds. If a cell cannot get hardware, search again without it."""
        plan, node_filter = self.plan, self.node_filter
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
                if len(plan.victims) - evicted > 1 and not self.is_partial:
                    self._evict_less(seating, spots)
                if plan.victims:
                    self.put_back()
                return True
            plan.roll_back(mark)
            self.waiting_on_hardware = True
            # Any other unbound cell would be given the same site.
            site = next(spot.site for spot in spots if spot.space is refused)
            node_filter.excluded.add(site[0] if site else refused)
        return False

    def _seat(self, spots: list[Spot]) -> Cell | None:
        return Binder(self.plan, self.node_filter, self._paused).seat(spots)

    def _in_smallest_domain(self, spots: list[Spot]) -> list[Spot]:
        """Prefer a rack to a block, and so on, among spaces that cannot move."""
        node_filter, workload, outer = self.node_filter, self.workload, self.node_filter.domain
        levels = workload.queue.pool.domains.levels_in(outer)
        if not levels or workload.shape.strategy != "pack" or node_filter.hosts:
            return spots
        nodes = {node for spot in spots if (node := node_of(spot.space))}
        if len(nodes) < 2 or not all(map(_is_fixed, spots)):
            return spots
        role, tier = self.wanted[0][0], self._tier_of(spots) if self.seats else 1
        size = sum(each is role for each, _ in self.wanted)
        census = Census(node_filter, role, fixed_only=True)
        try:
            for level in levels:
                for slot in SegmentLayout(census, level, size, 1).all_slots(outer)[:_DOMAINS_TRIED]:
                    node_filter.domain = slot.domain
                    found = gangs.search(node_filter, self.wanted)
                    is_near = found and all(map(_is_fixed, found)) and self._tier_of(found) <= tier
                    if found and is_near and gangs.is_as_good(found, spots):
                        return found
                    node_filter.domain = outer
                first, *others = {node.domains.get(level) for node in nodes}
                if first and not others:
                    break
        finally:
            node_filter.domain = outer
        return spots

    def _evict_less(self, mark: int, spots: list[Spot]) -> None:
        """Bind again with some gangs stopped first, and keep the least harmful result.

        Cells are cleared one by one, so a gang that is stopped for a late one may free hardware
        that an earlier one could have used.
        """
        plan = self.plan
        if not (trials := _stops_to_try(plan)):
            return

        def retry(stopped: list[Workload]) -> bool:
            plan.roll_back(mark)
            # One that an earlier claim of the same plan has stopped has no replicas left.
            for gang in filter(lambda each: each.replicas, stopped):
                plan.evict(Victim(gang, tuple(gang.replicas), stops=True), EvictionCause.CALL_BACK)
            seated = not self._seat(spots)
            self.put_back()
            return seated

        self.put_back()
        harm, best = harm_of(plan.victims), list[Workload]()
        for _ in range(_MAX_PLANS_COMPARED):
            if trials and retry(trial := trials.pop()) and harm_of(plan.victims) < harm:
                harm, best, trials = harm_of(plan.victims), trial, _stops_to_try(plan)
        retry(best)

    def put_back(self) -> None:
        """Victims are chosen in steps, so a later one may make an earlier one needless."""
        if self.is_partial:
            return
        seats = {replica: cell for replica, cell in self.plan.reseated if cell}
        put_back(self.plan.victims, partial(self._spare, seats))

    def _spare(self, seats: dict[Replica, Cell], victim: Victim) -> bool:
        """Leave a victim where it was, with the seats that it had, if the plan still holds then."""
        plan, mark, cause = self.plan, self.plan.mark(), self.plan.causes[victim]
        if not _could_stay(victim):
            return False
        plan.spare(victim)
        # A victim that was called back had lost its seats before, so it is owed none.
        owed = () if cause is EvictionCause.CALL_BACK else victim.replicas
        if all(seat_again(plan, r, seats[r]) for r in owed if r in seats):
            return True
        plan.roll_back(mark)
        if stays := cause is EvictionCause.LIMIT and self._may_run_on_loan(victim):
            plan.spare(victim)
            plan.unseat(victim, cause)
        return stays

    def _may_run_on_loan(self, victim: Victim) -> bool:
        workload = victim.workload
        allowed = workload.may_borrow if victim.stops else workload.may_grow_on_loan
        return allowed and self.cluster.settings.lending

    def _get_under_caps(self, spots: list[Spot]) -> bool:
        usage = Counter[str]()
        demands = Counter((spot.space.room.kind.model, spot.demand) for spot in spots)
        for (model, demand), count in demands.items():
            usage.update({name: count * amount for name, amount in model.usage(demand).items()})
        owners = {spot.space.commons.owner for spot in spots if isinstance(spot.space, Cell)}
        self.capped = reclaim(self.plan, self.policy(), usage, owners, self.may_evict())
        return self.capped is None

    def place_after_reclaiming(self, place: Callable[[], bool]) -> bool:
        """Learn whether a limit blocks it too. The limit's victims may also leave it room."""
        plan, node_filter, workload = self.plan, self.node_filter, self.workload
        usage, mark = self.least_usage(), plan.mark()
        owners = {commons.owner for commons in workload.queue.chain[:1] if node_filter.seats}
        self.capped = reclaim(plan, self.policy(), usage, owners, self.may_evict())
        if not self.capped and plan.mark() > mark and place():
            seats = (spot.space for spot in self.spots if isinstance(spot.space, Cell))
            if {cell.commons.owner for cell in seats} == owners:
                return True
        plan.roll_back(mark)
        return False


def _is_fixed(spot: Spot) -> bool:
    return not isinstance(spot.space, Cell) or spot.space.fixed


def _stops_to_try(plan: Plan) -> list[list[Workload]]:
    """Sets of gangs to stop before choosing anew: each with one left out, and last all of them."""
    stopped = (v for v in plan.victims if v.stops and plan.causes[v] is EvictionCause.CALL_BACK)
    gangs = [victim for victim in stopped if len(victim.replicas) > 1]
    used = {replica.node for replica in plan.placed}
    if all(replica.node in used for gang in gangs for replica in gang.replicas):
        return []
    return [
        [gang.workload for gang in gangs if gang is not kept]
        for kept in (*gangs[:_MAX_PLANS_COMPARED], None)
    ]


def _could_stay(victim: Victim) -> bool:
    """Whether its limits and its nodes still have room for a victim that has been taken off."""
    caps, replicas = victim.workload.caps, victim.replicas
    if caps and any(cap.excess(usage_of(replicas)) for cap in caps):
        return False
    # A victim's GPUs are most often taken, which is quick to see.
    first = replicas[0]
    if not first.node.room.blocking(0).can_take(first.demand, first.cards):
        return False
    return all(occupancy.fit(replicas, node) for node in {replica.node for replica in replicas})
