"""One scheduling cycle. It always runs the first of these phases that has work, until none has.

Upkeep comes first, so that nothing is placed from an outdated picture:

1. *Reconcile a service.* That adds members to the queues, and frees the hardware of others.
2. *Settle a harvest.* A node stops lending the idle CPU and memory of services that have left.
3. *Charge damage.* That decides which cells are usable, and may bind or unbind some.
4. *Queue borrowers* on the nodes where cells changed, since they may now have seats where they run.

Then placing, from the strongest claim to the weakest:

5. *Give seats,* one family of tenants at a time. They come first because they can call loans back.
6. *Give loans,* from what no guarantee is using.
7. *Grow* elastic workloads, into what all minimums have left (rule 7).

A phase can make work for an earlier one, as when a victim goes back in line. Placing is suspended
while the platform has yet to tell some workload's node constraints, so that none overtakes it.
"""

from collections.abc import Callable, Iterable, Sized

from tidecell.engine.lifecycle import services
from tidecell.engine.lifecycle.context import Context
from tidecell.engine.lifecycle.damage import recharge
from tidecell.engine.placement import holds, inplace
from tidecell.engine.placement.filter import NodeFilter
from tidecell.engine.preemption.victims import Shortlist
from tidecell.engine.scheduling import disruption_budgets
from tidecell.engine.scheduling.allocation import Allocation
from tidecell.engine.scheduling.defragment import Defragmenter
from tidecell.engine.scheduling.growth import grow
from tidecell.engine.scheduling.settlement import seat_in_place, settle
from tidecell.engine.state import harvest, occupancy
from tidecell.engine.state.cells import Hold
from tidecell.engine.state.dirty import take_all
from tidecell.engine.state.plan import Plan
from tidecell.engine.state.queues import Line, Queue, Turns
from tidecell.engine.state.workloads import Workload

_BACKFILL_DEPTH = 100  # Workloads of one line that are looked at for a short enough time limit.

_Phases = tuple[tuple[Sized, Callable[[], None]], ...]


class Scheduler:
    """Runs the phases of a cycle."""

    def __init__(self, ctx: Context) -> None:
        self._ctx, dirty = ctx, ctx.dirty
        self._defragmenter = Defragmenter(ctx)
        self._growing: dict[Queue, None] = {}  # Queues with elastic workloads that want more.
        self._shortlists: dict[tuple[Line, bool], Shortlist] = {}  # Kept for one cycle.
        # Each phase, with the work queue that it takes from.
        self._upkeep: _Phases = (
            (dirty.fleets, self._reconcile_service),
            (dirty.harvests, self._settle_harvest),
            (dirty.stocks, self._charge_damage),
            (dirty.rebound, self._queue_borrowers),
        )
        self._all: _Phases = (
            *self._upkeep,
            (dirty.families, self._give_seats),
            (dirty.pools, self._give_loans),
            (self._growing, self._grow),
        )

    def run(self) -> None:
        self._shortlists.clear()
        constraints = self._ctx.cluster.constraints
        while True:
            for pending, phase in self._upkeep if constraints.are_stale else self._all:
                if pending:
                    phase()
                    break
            else:
                break
        if self._growing:
            # Placing was suspended before they could grow, so the next cycle must look again.
            for queue in take_all(self._growing):
                self._ctx.dirty.wake(queue)

    def _reconcile_service(self) -> None:
        services.reconcile(self._ctx, next(iter(self._ctx.dirty.fleets)))

    def _settle_harvest(self) -> None:
        if harvest.settle(self._ctx.dirty.harvests.popitem()[0]):
            self._ctx.outbox.store_conditions()

    def _charge_damage(self) -> None:
        recharge(self._ctx.dirty.stocks.popitem()[0], self._ctx.dirty)

    def _queue_borrowers(self) -> None:
        """Where cells were bound or freed, put the borrowers back in line for seats in place."""
        for node in take_all(self._ctx.dirty.rebound):
            for replica in node.loans:
                workload = replica.workload
                tried_next = workload.line and not workload.line.cells
                if workload.queue.chain and not (tried_next or workload.shuns_seats):
                    workload.queue.add_borrower(workload)
                    self._ctx.dirty.wake_family(workload.queue.top)

    def _grow(self) -> None:
        grow(self._ctx, take_all(self._growing))

    def _give_seats(self) -> None:
        """Try one family's lines in turn. The cells held for those that wait are chosen anew."""
        ctx, top = self._ctx, self._ctx.dirty.next_family()
        lines: list[Line] = []
        were_held: list[Hold] = []
        for queue in top.queues:
            lines += queue.waiting.values()
            lines += queue.borrowers.values()
            for holder in list(queue.holders):
                were_held += holder.holds
                occupancy.drop_holds(holder)
        turns = Turns(lines, ctx.now)
        holders: list[Workload] = []
        spoken_for: set[holds.Hardware] = set()
        while turn := turns.take():
            line, workload = turn
            if workload.shuns_seats and ctx.cluster.settings.lending:
                continue
            if workload.replicas:
                spare = line.cells <= inplace.spare_cells(workload.queue.chain)
                if spare and seat_in_place(ctx, workload):
                    turns.another(line, workload)
            elif self._seat(workload, line, holders, spoken_for):
                turns.another(line, workload)
                if top in ctx.dirty.families:
                    # Its victims, or what they leave, may change who is first.
                    break
        else:
            self._end_pass(top.queues)
        if were_held:
            held = {(h.cell, h.cards, h.demand) for each in holders for h in each.holds}
            ctx.dirty.no_longer_held(
                h for h in were_held if (h.cell, h.cards, h.demand) not in held
            )

    def _seat(
        self,
        workload: Workload,
        line: Line,
        holders: list[Workload],
        spoken_for: set[holds.Hardware],
    ) -> bool:
        """Seat the workload, or backfill one behind it. Else hold cells for it and return False."""
        ctx, allocation = self._ctx, self._allocation(workload, seats=True)
        made = allocation.make()
        spots = allocation.spots
        if settle(ctx, allocation, made):
            return True
        if allocation.capped or allocation.booking:
            return False
        _report_budget(ctx, workload)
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
            holds.hold_for(NodeFilter(workload, ctx.cluster.caches, seats=True), spoken_for)
        holders.append(workload)
        held = [(hold.cell.commons, hold.cell.kind.model) for hold in workload.holds]
        choosy = (held and workload.shape.choosy) or workload.is_constrained
        spoken_for.update(held if choosy else hardware)
        return False

    def _backfill(self, line: Line, head: Workload, holders: list[Workload]) -> bool:
        """Seat the first of the line that will be gone before the held cells are needed."""
        ctx, now, tried = self._ctx, self._ctx.now, set()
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
                if settle(ctx, allocation, allocation.make(evicting=False)):
                    ctx.dirty.wake(workload.queue)
                    return True
        return False

    def _give_loans(self) -> None:
        ctx, dirty = self._ctx, self._ctx.dirty
        pool, _ = dirty.pools.popitem()
        if not (ctx.cluster.settings.lending and pool.queues):
            return
        every = (line for queue in pool.queues for line in queue.waiting.values())
        lines = [line for line in every if line.head.may_borrow]
        turns = Turns(lines, ctx.now)
        while turn := turns.take():
            line, workload = turn
            allocation = self._allocation(workload, seats=False)
            if settle(ctx, allocation, allocation.make()):
                turns.another(line, workload)
                urgent = dirty.families or dirty.rebound or dirty.fleets or dirty.harvests
                if urgent or ctx.cluster.constraints.are_stale:
                    # An earlier phase has work, perhaps because this one gave up its held cells.
                    dirty.wake_borrowers(pool)
                    return
        self._end_pass(pool.queues)

    def _end_pass(self, queues: Iterable[Queue]) -> None:
        """Note the queues that may grow, and stop looking at those that want nothing."""
        for queue in list(queues):
            if queue.growing:
                self._growing[queue] = None
            else:
                queue.retire_if_idle()

    def _allocation(self, workload: Workload, seats: bool) -> Allocation:
        ctx, wanted, line = self._ctx, workload.shape.minimum, workload.line
        allocation = Allocation(ctx.cluster, workload, wanted, Plan(ctx.now), seats)
        if line and len(line.entries) > 1 and len(wanted) == 1 and not workload.shape.choosy:
            allocation.shortlist = self._shortlists.setdefault((line, seats), Shortlist())
        return allocation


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
