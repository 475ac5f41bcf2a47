"""One decision: seats, then loans, then growth, until nothing more can start."""

from collections.abc import Iterable

from tidecell.engine import budgets, harvest, holds, inplace, occupancy
from tidecell.engine.agenda import Agenda
from tidecell.engine.arrivals import Arrivals
from tidecell.engine.bookings import guard_for
from tidecell.engine.claims import Claim
from tidecell.engine.cluster import Cluster
from tidecell.engine.commons import Commons, Hold
from tidecell.engine.damage import recharge
from tidecell.engine.defragment import Defragmenter
from tidecell.engine.eviction import Shortlist
from tidecell.engine.fetching import fetch_for
from tidecell.engine.growth import Growth
from tidecell.engine.journal import Journal
from tidecell.engine.nodes import Pool
from tidecell.engine.plan import Plan
from tidecell.engine.queues import Line, Queue, Turns, order_of
from tidecell.engine.sieve import Sieve
from tidecell.engine.staffing import Staffing
from tidecell.engine.waiting import Waiting
from tidecell.engine.workloads import Workload

_BACKFILL_DEPTH = 100  # Workloads of one line that are looked at for a short enough time limit.


class Scheduler:
    def __init__(
        self,
        cluster: Cluster,
        agenda: Agenda,
        journal: Journal,
        waiting: Waiting,
        arrivals: Arrivals,
        staffing: Staffing,
    ) -> None:
        self._cluster = cluster
        self._agenda = agenda
        self._journal = journal
        self._waiting = waiting
        self._arrivals = arrivals
        self._staffing = staffing
        self._defragmenter = Defragmenter(cluster, agenda, journal, staffing, self._settle)
        self._growth = Growth(cluster, agenda, self._settle)
        self._shortlists: dict[tuple[Line, bool], Shortlist] = {}  # For one decision.

    def run(self) -> None:
        agenda, lending = self._agenda, self._cluster.settings.lending
        growing: dict[Queue, None] = {}
        self._shortlists.clear()
        while True:
            if agenda.fleets:
                self._staffing.tend()
            elif agenda.harvests:
                self._journal.conditions_changed |= harvest.settle(agenda.harvests.popitem()[0])
            elif agenda.stocks:
                recharge(agenda.stocks.popitem()[0], agenda)
            elif agenda.rebound:
                self._nudge_borrowers()
            elif self._cluster.fences.are_stale:
                for queue in growing:
                    agenda.wake(queue)
                return
            elif agenda.families:
                top = next(iter(agenda.families))
                del agenda.families[top]
                self._give_seats(top, growing)
            elif agenda.pools:
                pool = agenda.pools.popitem()[0]
                if lending and pool.queues:
                    self._give_loans(pool, growing)
            elif growing:
                self._growth.run(growing, self._journal.now)
                growing = {}
            else:
                return

    def _give_seats(self, top: Commons, growing: dict[Queue, None]) -> None:
        now = self._journal.now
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
                if top in self._agenda.families:
                    # Its victims, or what they leave, may change who is first.
                    break
        else:
            _sort_out(top.queues, growing)
        held = {(hold.cell, hold.cards, hold.demand) for each in holders for hold in each.holds}
        self._agenda.no_longer_held(h for h in were_held if (h.cell, h.cards, h.demand) not in held)

    def _seat(
        self,
        workload: Workload,
        line: Line,
        holders: list[Workload],
        spoken_for: set[holds.Hardware],
    ) -> bool:
        """Whether it, or one behind it, got seats. If not, cells may be held for it."""
        claim = self._claim(workload, seats=True)
        made = claim.make()
        spots = claim.spots
        if self._settle(claim, made):
            return True
        if claim.capped or claim.booking:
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
            queue.pool.hindered[queue.chain[-1]] = None
            return False
        elif not defragmenter.spots_being_cleared(workload) and defragmenter.start(workload):
            return True
        elif clearing := defragmenter.spots_being_cleared(workload):
            holds.hold_spots(workload, clearing, spoken_for, None)
        else:
            holds.hold_for(Sieve(workload, self._cluster.caches, seats=True), spoken_for)
        holders.append(workload)
        held = [(hold.cell.commons, hold.cell.kind.model) for hold in workload.holds]
        choosy = (held and workload.shape.choosy) or workload.is_fenced
        spoken_for.update(held if choosy else hardware)
        return False

    def _report_budget(self, workload: Workload) -> None:
        if not workload.queue.chain[0].owner.parent or workload.held_by:
            return
        if reason := budgets.holding_up(self._cluster, workload, self._journal.now):
            workload.held_by = str(reason.facts["budget"])
            owner = workload.queue.chain[0].owner
            reason.reword(f"{workload} waits for the guarantee of {owner}: {reason}")
            reason.facts |= {"job": workload.public_id, "tenant": owner.name}
            self._journal.notice(reason, alert=True)

    def _backfill(self, line: Line, head: Workload, holders: list[Workload]) -> bool:
        """Seat the first of the line that will be gone before the held cells are needed."""
        now, tried = self._journal.now, set()
        timed = [hold for holder in holders for hold in holder.holds if hold.until is not None]
        if not timed:
            return False
        first = line.behind(head) - 1
        for _, _, workload in line.entries[first : first + _BACKFILL_DEPTH]:
            end = now + (workload.time_left(now) or 0.0)
            usable = [hold for hold in timed if hold.until is not None and end <= hold.until]
            if usable and len(usable) not in tried:
                tried.add(len(usable))
                claim = self._claim(workload, seats=True)
                for hold in usable:
                    claim.plan.lift_hold(hold)
                if self._settle(claim, claim.make(evicting=False)):
                    self._agenda.wake(workload.queue)
                    return True
        return False

    def _give_loans(self, pool: Pool, growing: dict[Queue, None]) -> None:
        every = (line for queue in pool.queues for line in queue.waiting.values())
        lines = [line for line in every if line.entries[0][2].may_borrow]
        turns = Turns(lines, self._journal.now)
        while turn := turns.take():
            line, workload = turn
            claim = self._claim(workload, seats=False)
            if self._settle(claim, claim.make()):
                turns.another(line, workload)
                agenda = self._agenda
                urgent = agenda.families or agenda.rebound or agenda.fleets or agenda.harvests
                if urgent or self._cluster.fences.are_stale:
                    # Seats come first, and it may have given up cells that were held for it.
                    self._agenda.pools[pool] = None
                    return
        _sort_out(pool.queues, growing)

    def _claim(self, workload: Workload, seats: bool) -> Claim:
        wanted, line = workload.shape.minimum, workload.line
        claim = Claim(self._cluster, workload, wanted, Plan(self._journal.now), seats)
        if line and len(line.entries) > 1 and len(wanted) == 1 and not workload.shape.choosy:
            claim.shortlist = self._shortlists.setdefault((line, seats), Shortlist())
        return claim

    def _settle(self, claim: Claim, made: bool) -> bool:
        """Commit a claim that was made, or arrange to try it again when that could help."""
        workload, plan = claim.workload, claim.plan
        queue = workload.queue
        fetches = (
            made and workload.shape.datasets and fetch_for(claim, self._cluster, self._journal)
        )
        if made and not fetches:
            starts = len(workload.replicas) == len(plan.placed)
            if starts and claim.seats and not plan.is_for_fairness():
                queue.served_at = workload.record.served_at = plan.now
            self._arrivals.commit(plan, workload)
            if workload.is_tied:
                self._cluster.fences.note_tied(workload)
                self._agenda.wake(queue)
            if not (claim.seats or workload.shuns_seats) and queue.chain and workload.replicas:
                self._seat_in_place(workload)
            return True
        plan.roll_back()
        self._agenda.retry(queue, claim.retry_at)
        if claim.hindered and claim.seats:
            queue.pool.hindered[queue.chain[-1]] = None
        if claim.compared_shares and claim.seats and not workload.replicas:
            queue.pool.envious[queue] = None
        if workload.caps:
            self._note_caps(claim)
        return False

    def _note_caps(self, claim: Claim) -> None:
        workload, capped, now = claim.workload, claim.capped, self._journal.now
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
                and (claim.seats or not workload.queue.chain)
                and not cap.excess(claim.least_usage())
            ):
                self._waiting.put_first(cap, None)

    def _seat_in_place(self, workload: Workload) -> bool:
        """Returns False if a booking keeps it on loan, as it will those behind it."""
        plan, queue = Plan(self._journal.now), workload.queue
        guard = guard_for(self._cluster, workload, plan.now)
        cells = inplace.take_seats(plan, workload)
        if guard and plan.reseated and guard.broken():
            plan.roll_back()
            queue.add_borrower(workload)
            return False
        if plan.reseated:
            self._arrivals.commit(plan, workload)
            if workload in queue.growing:
                self._agenda.wake(queue)
        if cells is None:
            queue.remove(workload)
        elif not workload.line or workload.line.cells != cells or plan.reseated:
            queue.add_borrower(workload, cells)
        return True

    def _nudge_borrowers(self) -> None:
        """Where bindings have changed, put the borrowers back in line for seats in place."""
        agenda = self._agenda
        for node in agenda.rebound:
            for replica in node.loans:
                workload = replica.workload
                tried_next = workload.line and not workload.line.cells
                if workload.queue.chain and not (tried_next or workload.shuns_seats):
                    workload.queue.add_borrower(workload)
                    agenda.families[workload.queue.chain[-1]] = None
        agenda.rebound.clear()


def _sort_out(queues: Iterable[Queue], growing: dict[Queue, None]) -> None:
    """After a pass: note the queues that may grow, and stop looking at those that want nothing."""
    for queue in list(queues):
        if queue.growing:
            growing[queue] = None
        else:
            queue.retire_if_idle()
