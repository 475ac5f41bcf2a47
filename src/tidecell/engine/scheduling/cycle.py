"""One decision: seats, then loans, then growth, until nothing more can start."""

from collections.abc import Iterable

from tidecell.engine.lifecycle.arrivals import Arrivals
from tidecell.engine.lifecycle.damage import recharge
from tidecell.engine.lifecycle.services import ServiceController
from tidecell.engine.lifecycle.waiting import Waiting
from tidecell.engine.placement import holds, inplace
from tidecell.engine.placement.filter import NodeFilter
from tidecell.engine.preemption.victims import Shortlist
from tidecell.engine.scheduling import disruption_budgets
from tidecell.engine.scheduling.allocation import Allocation
from tidecell.engine.scheduling.defragment import Defragmenter
from tidecell.engine.scheduling.fetching import fetch_for
from tidecell.engine.scheduling.growth import Growth
from tidecell.engine.state import harvest, occupancy
from tidecell.engine.state.bookings import guard_for
from tidecell.engine.state.cells import Commons, Hold
from tidecell.engine.state.cluster import Cluster
from tidecell.engine.state.dirty import Dirty
from tidecell.engine.state.nodes import Pool
from tidecell.engine.state.outbox import Outbox
from tidecell.engine.state.plan import Plan
from tidecell.engine.state.queues import Line, Queue, Turns, order_of
from tidecell.engine.state.workloads import Workload

_BACKFILL_DEPTH = 100  # Workloads of one line that are looked at for a short enough time limit.


class Scheduler:
    def __init__(
        self,
        cluster: Cluster,
        dirty: Dirty,
        outbox: Outbox,
        waiting: Waiting,
        arrivals: Arrivals,
        services: ServiceController,
    ) -> None:
        self._cluster = cluster
        self._dirty = dirty
        self._outbox = outbox
        self._waiting = waiting
        self._arrivals = arrivals
        self._services = services
        self._defragmenter = Defragmenter(cluster, dirty, outbox, services, self._settle)
        self._growth = Growth(cluster, dirty, self._settle)
        self._shortlists: dict[tuple[Line, bool], Shortlist] = {}  # For one decision.

    def run(self) -> None:
        dirty, lending = self._dirty, self._cluster.settings.lending
        growing: dict[Queue, None] = {}
        self._shortlists.clear()
        while True:
            if dirty.fleets:
                self._services.tend()
            elif dirty.harvests:
                self._outbox.conditions_changed |= harvest.settle(dirty.harvests.popitem()[0])
            elif dirty.stocks:
                recharge(dirty.stocks.popitem()[0], dirty)
            elif dirty.rebound:
                self._nudge_borrowers()
            elif self._cluster.constraints.are_stale:
                for queue in growing:
                    dirty.wake(queue)
                return
            elif dirty.families:
                top = next(iter(dirty.families))
                del dirty.families[top]
                self._give_seats(top, growing)
            elif dirty.pools:
                pool = dirty.pools.popitem()[0]
                if lending and pool.queues:
                    self._give_loans(pool, growing)
            elif growing:
                self._growth.run(growing, self._outbox.now)
                growing = {}
            else:
                return

    def _give_seats(self, top: Commons, growing: dict[Queue, None]) -> None:
        now = self._outbox.now
        lines: list[Line] = []
        were_held: list[Hold] = []
        for queue in top.queues:
            lines += queue.waiting.values()
            lines += queue.borrowers.values()
            for holder in list(queue.holders):
                were_held += holder.holds
                occupancy.drop_holds(holder)
        turns = Turns(lines, now)
        holders: list[Workload] = []
        spoken_for: set[holds.Hardware] = set()
        while turn := turns.take():
            line, workload = turn
            if workload.shuns_seats and self._cluster.settings.lending:
                continue
            if workload.replicas:
                spare = line.cells <= inplace.spare_cells(workload.queue.chain)
                if spare and self._seat_in_place(workload):
                    turns.another(line, workload)
            elif self._seat(workload, line, holders, spoken_for):
                turns.another(line, workload)
                if top in self._dirty.families:
                    # Its victims, or what they leave, may change who is first.
                    break
        else:
            _sort_out(top.queues, growing)
        held = {(hold.cell, hold.cards, hold.demand) for each in holders for hold in each.holds}
        self._dirty.no_longer_held(h for h in were_held if (h.cell, h.cards, h.demand) not in held)

    def _seat(
        self,
        workload: Workload,
        line: Line,
        holders: list[Workload],
        spoken_for: set[holds.Hardware],
    ) -> bool:
        """Whether it, or one behind it, got seats. If not, cells may be held for it."""
        allocation = self._allocation(workload, seats=True)
        made = allocation.make()
        spots = allocation.spots
        if self._settle(allocation, made):
            return True
        if allocation.capped or allocation.booking:
            return False
        self._report_budget(workload)
        timed = workload.record.job.time_limit is not None
        if holders and timed and self._backfill(line, workload, holders):
            return True
        hardware = holds.usable_hardware(workload)
        record, defragmenter = workload.record, self._defragmenter
        if record.job.max_wait == 0 or record.kept_off or spoken_for.issuperset(hardware):
            return False
        if made:
            # It fits, and waits only for its data to be fetched.
            holds.hold_spots(workload, spots, spoken_for, None)
        elif holds.waits_for_repairs(workload):
            queue = workload.queue
            queue.pool.waiting_on_hardware[queue.top] = None
            return False
        elif not defragmenter.spots_being_cleared(workload) and defragmenter.start(workload):
            return True
        elif clearing := defragmenter.spots_being_cleared(workload):
            holds.hold_spots(workload, clearing, spoken_for, None)
        else:
            holds.hold_for(NodeFilter(workload, self._cluster.caches, seats=True), spoken_for)
        holders.append(workload)
        held = [(hold.cell.commons, hold.cell.kind.model) for hold in workload.holds]
        choosy = (held and workload.shape.choosy) or workload.is_constrained
        spoken_for.update(held if choosy else hardware)
        return False

    def _report_budget(self, workload: Workload) -> None:
        if not workload.queue.chain[0].owner.parent or workload.held_by:
            return
        if reason := disruption_budgets.holding_up(self._cluster, workload, self._outbox.now):
            workload.held_by = str(reason.facts["budget"])
            owner = workload.queue.chain[0].owner
            reason.reword(f"{workload} waits for the guarantee of {owner}: {reason}")
            reason.facts |= {"job": workload.public_id, "tenant": owner.name}
            self._outbox.notice(reason, alert=True)

    def _backfill(self, line: Line, head: Workload, holders: list[Workload]) -> bool:
        """Seat the first of the line that will be gone before the held cells are needed."""
        now, tried = self._outbox.now, set()
        timed = [hold for holder in holders for hold in holder.holds if hold.until is not None]
        if not timed:
            return False
        first = line.behind(head) - 1
        for _, _, workload in line.entries[first : first + _BACKFILL_DEPTH]:
            end = now + (workload.time_left(now) or 0.0)
            usable = [hold for hold in timed if hold.until is not None and end <= hold.until]
            if usable and len(usable) not in tried:
                tried.add(len(usable))
                allocation = self._allocation(workload, seats=True)
                for hold in usable:
                    allocation.plan.lift_hold(hold)
                if self._settle(allocation, allocation.make(evicting=False)):
                    self._dirty.wake(workload.queue)
                    return True
        return False

    def _give_loans(self, pool: Pool, growing: dict[Queue, None]) -> None:
        every = (line for queue in pool.queues for line in queue.waiting.values())
        lines = [line for line in every if line.head.may_borrow]
        turns = Turns(lines, self._outbox.now)
        while turn := turns.take():
            line, workload = turn
            allocation = self._allocation(workload, seats=False)
            if self._settle(allocation, allocation.make()):
                turns.another(line, workload)
                dirty = self._dirty
                urgent = dirty.families or dirty.rebound or dirty.fleets or dirty.harvests
                if urgent or self._cluster.constraints.are_stale:
                    # Seats come first, and it may have given up cells that were held for it.
                    self._dirty.pools[pool] = None
                    return
        _sort_out(pool.queues, growing)

    def _allocation(self, workload: Workload, seats: bool) -> Allocation:
        wanted, line = workload.shape.minimum, workload.line
        allocation = Allocation(self._cluster, workload, wanted, Plan(self._outbox.now), seats)
        if line and len(line.entries) > 1 and len(wanted) == 1 and not workload.shape.choosy:
            allocation.shortlist = self._shortlists.setdefault((line, seats), Shortlist())
        return allocation

    def _settle(self, allocation: Allocation, made: bool) -> bool:
        """Commit a claim that was made, or arrange to try it again when that could help."""
        workload, plan = allocation.workload, allocation.plan
        queue = workload.queue
        fetches = (
            made and workload.shape.datasets and fetch_for(allocation, self._cluster, self._outbox)
        )
        if made and not fetches:
            starts = len(workload.replicas) == len(plan.placed)
            if starts and allocation.seats and not plan.is_for_fairness():
                queue.served_at = workload.record.served_at = plan.now
            self._arrivals.commit(plan, workload)
            if workload.is_tied:
                self._cluster.constraints.note_tied(workload)
                self._dirty.wake(queue)
            if not (allocation.seats or workload.shuns_seats) and queue.chain and workload.replicas:
                self._seat_in_place(workload)
            return True
        plan.roll_back()
        self._dirty.retry(queue, allocation.retry_at)
        if allocation.waiting_on_hardware and allocation.seats:
            queue.pool.waiting_on_hardware[queue.top] = None
        if allocation.compared_shares and allocation.seats and not workload.replicas:
            queue.pool.waiting_on_fair_share[queue] = None
        if workload.caps:
            self._note_caps(allocation)
        return False

    def _note_caps(self, allocation: Allocation) -> None:
        workload, capped, now = allocation.workload, allocation.capped, self._outbox.now
        for cap in workload.caps:
            first = cap.first[0] if cap.first else None
            if capped and capped.cap is cap:
                cap.stalled[workload.queue] = None
                waits = not (
                    capped.behind or workload.replicas or workload.record.job.max_wait == 0
                )
                if waits and (not first or order_of(workload, now) < order_of(first, now)):
                    self._waiting.put_first(cap, (workload, capped.resource))
            elif (
                first is workload
                and (allocation.seats or not workload.queue.chain)
                and not cap.excess(allocation.least_usage())
            ):
                self._waiting.put_first(cap, None)

    def _seat_in_place(self, workload: Workload) -> bool:
        """Returns False if a booking keeps it on loan, as it will those behind it."""
        plan, queue = Plan(self._outbox.now), workload.queue
        guard = guard_for(self._cluster, workload, plan.now)
        cells = inplace.take_seats(plan, workload)
        if guard and plan.reseated and guard.broken():
            plan.roll_back()
            queue.add_borrower(workload)
            return False
        if plan.reseated:
            self._arrivals.commit(plan, workload)
            if workload in queue.growing:
                self._dirty.wake(queue)
        if cells is None:
            queue.remove(workload)
        elif not workload.line or workload.line.cells != cells or plan.reseated:
            queue.add_borrower(workload, cells)
        return True

    def _nudge_borrowers(self) -> None:
        """Where bindings have changed, put the borrowers back in line for seats in place."""
        dirty = self._dirty
        for node in dirty.rebound:
            for replica in node.loans:
                workload = replica.workload
                tried_next = workload.line and not workload.line.cells
                if workload.queue.chain and not (tried_next or workload.shuns_seats):
                    workload.queue.add_borrower(workload)
                    dirty.families[workload.queue.top] = None
        dirty.rebound.clear()


def _sort_out(queues: Iterable[Queue], growing: dict[Queue, None]) -> None:
    """After a pass: note the queues that may grow, and stop looking at those that want nothing."""
    for queue in list(queues):
        if queue.growing:
            growing[queue] = None
        else:
            queue.retire_if_idle()
