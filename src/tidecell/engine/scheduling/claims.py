"""A waiting workload's turn: it is given seats or loans, or else hardware is held for it."""

from collections.abc import Iterable
from math import inf

from tidecell.engine.lifecycle import holding
from tidecell.engine.lifecycle.context import Context
from tidecell.engine.placement.search import Spot
from tidecell.engine.preemption.limits import holds_hardware
from tidecell.engine.preemption.victims import Shortlist
from tidecell.engine.scheduling import disruption_budgets
from tidecell.engine.scheduling.allocation import Allocation
from tidecell.engine.scheduling.defragment import Defragmenter
from tidecell.engine.scheduling.hold_review import HoldReview, hold_spots
from tidecell.engine.scheduling.holders import elect, holders_around, yields
from tidecell.engine.scheduling.oversized import is_oversized
from tidecell.engine.scheduling.settlement import give_up_turns, settle
from tidecell.engine.scheduling.sieve import Sieve
from tidecell.engine.state.plan import Plan
from tidecell.engine.state.queues import Holder, Line
from tidecell.engine.state.workloads import Workload

_BACKFILL_DEPTH = 100  # Workloads of one line that are looked at for a short enough time limit.


class Claims:
    """Takes the turns of one scheduler's passes."""

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._defragmenter = Defragmenter(ctx)
        self.shortlists: dict[tuple[Line, bool], Shortlist] = {}  # Kept for one cycle.

    def take_turn(self, sieve: Sieve, line: Line, workload: Workload, seats: bool) -> bool:
        """Returns whether it, or one behind it in its line, was placed."""
        ctx, queue = self._ctx, workload.queue
        holder = (queue.holders if seats else queue.pool.loan_holders).get(workload)
        is_tried = sieve.is_hopeful(line, workload, holder) or bool(holder and workload.caps)
        is_capped, is_final, spots = False, True, None
        if is_tried and (failure := sieve.ruled_out(workload)):
            is_capped = failure.is_capped
        elif is_tried:
            allocation, made = self._attempt(workload, seats)
            spots = allocation.spots if made else None
            if settle(ctx, allocation, made):
                return True
            is_capped = bool(allocation.capped or allocation.booking)
            is_final = not made and workload.may_evict(ctx.now)
            if not made:
                sieve.note_failure(allocation)
            if seats and not is_capped:
                _report_budget(ctx, workload)
        if is_capped:
            sieve.keep_trying(line)
            if holder:
                holding.release(ctx, holder)
            return False
        if seats and sieve.may_backfill(line):
            if self._backfill(line, workload):
                return True
            is_tried = True
        if not is_final:
            sieve.keep_trying(line)
        elif is_tried and workload is line.head:
            line.failed[seats] = queue.pool.openings.count
        if seats and self._must_close_nodes(workload):
            self._hold(workload, False, None)
        may_be_first = seats and (is_tried or queue.may_lack_holders)
        if holder or may_be_first or workload.has_long_been_first(ctx.now):
            if workload.record.first_at_limits:
                return self._hold_with_its_turns(workload, seats, spots)
            return self._hold(workload, seats, spots)
        return False

    def _must_close_nodes(self, workload: Workload) -> bool:
        """Seats are given before loans, so after a restart they would take what had been held.

        Only its attempt at a loan can tell whether a limit blocks it, so it then waits for that.
        """
        ctx = self._ctx
        if not workload.has_long_been_first(ctx.now) or workload.caps:
            return False
        borrows = workload.may_borrow and ctx.cluster.settings.lending
        is_holder = workload in workload.queue.pool.loan_holders
        return borrows and not is_holder and is_oversized(workload)

    def _attempt(self, workload: Workload, seats: bool) -> tuple[Allocation, bool]:
        """Nodes that another owner needs are left to it, if that delays nothing (rule 1)."""
        allocation = self._allocation(workload, seats)
        made, needed = allocation.make(), workload.queue.pool.needed
        if not made and allocation.booking and allocation.lifted:
            # Held cells can draw the search onto a booking that it would otherwise have missed.
            allocation.plan.roll_back()
            plan = Plan(self._ctx.now)
            beside = Allocation(self._ctx.cluster, workload, allocation.wanted, plan, seats)
            if beside.make():
                return beside, True
            plan.roll_back()
        if not (made and seats and needed):
            return allocation, made
        others = {node for node, holder in needed.items() if holder.workload is not workload}
        if not any(replica.node in others for replica in allocation.plan.placed):
            return allocation, made
        victims = len(allocation.plan.victims)
        allocation.plan.roll_back()
        borrows = workload.may_borrow and self._ctx.cluster.settings.lending and not workload.online
        for way in (True, False) if borrows else (True,):
            elsewhere = self._allocation(workload, way)
            elsewhere.shun(others)
            if elsewhere.make(evicting=False) and len(elsewhere.plan.victims) <= victims:
                return elsewhere, True
            elsewhere.plan.roll_back()
        allocation = self._allocation(workload, seats)
        return allocation, allocation.make()

    def _backfill(self, line: Line, head: Workload) -> bool:
        """Seat the first of the line that will be gone before the held cells are needed."""
        ctx, now, tried = self._ctx, self._ctx.now, set()
        timed = [
            holder
            for holder in self._holders_in_reach(head)
            if holder.until is not None and not yields(holder.workload, head, now)
        ]
        first = line.behind(head) - 1
        for _, _, workload in line.entries[first : first + _BACKFILL_DEPTH] if timed else ():
            end = now + (workload.time_left(now) or 0.0)
            usable = [each for each in timed if each.until is not None and end <= each.until]
            if usable and len(usable) not in tried:
                tried.add(len(usable))
                allocation = self._allocation(workload, True, usable)
                if settle(ctx, allocation, allocation.make(evicting=False)):
                    ctx.dirty.nudge(workload.queue)
                    return True
        return False

    def _hold_with_its_turns(
        self, workload: Workload, seats: bool, spots: list[Spot] | None
    ) -> bool:
        """It stays first at its limits while room is held for it, or it would never have both."""
        had_hold = holds_hardware(workload)
        if self._hold(workload, seats, spots):
            return True
        if not holds_hardware(workload):
            give_up_turns(self._ctx, workload, seats)
        elif not had_hold:
            for cap in workload.caps:
                self._ctx.dirty.relieve(cap)  # Those that want other nodes need wait no longer.
        return False

    def _hold(self, workload: Workload, seats: bool, spots: list[Spot] | None) -> bool:
        """Returns whether defragmentation has placed it."""
        ctx, defragmenter = self._ctx, self._defragmenter
        if not (holder := elect(ctx, workload, seats)):
            return False
        if seats and not spots:
            # A time that has passed would wake the queue again and again in one instant.
            holder.retry_at = inf
            if not defragmenter.spots_being_cleared(workload) and defragmenter.start(holder):
                return True
            ctx.dirty.retry(workload.queue, holder.retry_at)
            spots = defragmenter.spots_being_cleared(workload)
        if seats and spots:
            # It waits only for its data to be fetched, or for service replicas to move.
            hold_spots(ctx, holder, spots)
        else:
            HoldReview(ctx, holder).run()
        return False

    def _allocation(
        self, workload: Workload, seats: bool, backfilled: Iterable[Holder] = ()
    ) -> Allocation:
        ctx, wanted, line = self._ctx, workload.shape.minimum, workload.line
        allocation = Allocation(ctx.cluster, workload, wanted, Plan(ctx.now), seats)
        if line and len(line.entries) > 1 and len(wanted) == 1 and not workload.shape.choosy:
            allocation.shortlist = self.shortlists.setdefault((line, seats), Shortlist())
        if seats and workload.queue.pool.held:
            for holder in self._holders_in_reach(workload):
                if holder in backfilled or yields(holder.workload, workload, ctx.now):
                    allocation.lift(holder)
        return allocation

    def _holders_in_reach(self, workload: Workload) -> list[Holder]:
        chain = workload.queue.chain
        return [
            holder
            for holder in holders_around(workload, seats=True)
            if holder.workload.holds and any(owner in chain for owner, _ in holder.hardware)
        ]


def _report_budget(ctx: Context, workload: Workload) -> None:
    """Alert, once, if only a disruption budget keeps it from its guarantee."""
    if not workload.queue.chain[0].owner.parent or workload.held_by:
        return
    if reason := disruption_budgets.holding_up(ctx.cluster, workload, ctx.now):
        workload.held_by = str(reason.facts["budget"])
        owner = workload.queue.chain[0].owner
        reason.reword(f"{workload} waits for the guarantee of {owner}: {reason}")
        reason.facts |= {"job": workload.public_id, "tenant": owner.name}
        ctx.outbox.notice(reason, alert=True)
