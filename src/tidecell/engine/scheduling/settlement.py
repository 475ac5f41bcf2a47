"""What follows an attempt to allocate: its plan is committed, or rolled back and retried later."""

from collections.abc import Sequence

from tidecell.engine.lifecycle import evicting, holding, launching, queueing
from tidecell.engine.lifecycle.context import Context
from tidecell.engine.placement import inplace
from tidecell.engine.placement.holds import usable_hardware
from tidecell.engine.preemption.limits import goes_before
from tidecell.engine.scheduling import oversized
from tidecell.engine.scheduling.allocation import Allocation
from tidecell.engine.scheduling.fetching import fetch_for
from tidecell.engine.state.bookings import guard_for
from tidecell.engine.state.limits import Cap
from tidecell.engine.state.plan import Plan
from tidecell.engine.state.workloads import Replica, Workload, is_shared, least_usage


def settle(ctx: Context, allocation: Allocation, made: bool) -> bool:
    """Returns whether it was committed. If not, its queue is woken when a retry could help."""
    workload, plan = allocation.workload, allocation.plan
    queue = workload.queue
    needs_caches = workload.shape.datasets or workload.shape.images
    if made and not (needs_caches and fetch_for(ctx, allocation)):
        if len(workload.replicas) == len(plan.placed):
            oversized.note_start(workload, plan.now)
            if not plan.is_for_fairness():
                note_served(workload, plan.placed, plan.now)
        commit(ctx, plan, workload)
        for holder in allocation.lifted:
            holding.fill(holder)
            if workload.priority > holder.workload.priority:
                holder.let_in = {each for each in holder.let_in if each.replicas} | {workload}
        if workload.is_tied:
            ctx.cluster.constraints.note_tied(workload)
            ctx.dirty.wake(queue)
        if not (allocation.seats or workload.shuns_seats) and queue.chain and workload.replicas:
            seat_in_place(ctx, workload)
        return True
    plan.roll_back()
    ctx.dirty.retry(queue, min(allocation.retry_at, allocation.fair_at))
    if allocation.waiting_on_hardware and allocation.seats:
        queue.pool.waiting_on_hardware[queue.top] = None
    if allocation.compared_shares and not workload.replicas:
        ctx.dirty.await_shares(queue, anywhere=not allocation.seats)
    if workload.caps:
        _note_caps(ctx, allocation)
    return False


def note_served(claimant: Workload, placed: Sequence[Replica], now: float) -> None:
    """A tenant that gets shared hardware in its turn has no cause to stop others for a while."""
    if _has_shared(claimant, placed):
        claimant.queue.served_at = claimant.record.served_at = now


def announce(ctx: Context, claimant: Workload, placed: Sequence[Replica]) -> None:
    """New replicas concern the borrowers beside them, their nodes' holders, and rivals."""
    pool = claimant.queue.pool
    for replica in placed:
        if replica.node.loans and replica.cell:
            ctx.dirty.offer_seats(replica.node)
        if pool.loan_holders:
            holding.note_newcomer(ctx, replica.node)
    if pool.waiting_on_fair_share and _has_shared(claimant, placed):
        ctx.dirty.share_changed(claimant.queue)


def commit(ctx: Context, plan: Plan, claimant: Workload) -> None:
    """Make a plan final. Its victims are told to stop, and its replicas launch once they exit."""
    plan.keep()
    if plan.reseated:
        evicting.note_seats(ctx, plan, claimant)
    if plan.victims:
        evicting.stop_victims(ctx, plan, claimant)
    announce(ctx, claimant, plan.placed)
    for replica, _ in plan.reseated:
        holding.note_newcomer(ctx, replica.node)
    if plan.victims or plan.reseated:
        ctx.dirty.share_changed(claimant.queue)
    if claimant.shape.elastic and len(claimant.replicas) > len(claimant.shape.minimum):
        ctx.dirty.became_evictable(claimant)
    if plan.placed:
        launching.placed(ctx, claimant)


def seat_in_place(ctx: Context, workload: Workload) -> bool:
    """Turn its loans into seats without moving it, if cells can be bound where it runs.

    Returns False if a booking keeps it on loan, as it will those behind it.
    """
    plan, queue = Plan(ctx.now), workload.queue
    needed = queue.pool.needed
    if needed and any(replica.node in needed and not replica.cell for replica in workload.replicas):
        # A seat would keep another owner off a node that it needs, and a loan does not.
        queue.remove(workload)
        return True
    guard = guard_for(ctx.cluster, workload, plan.now)
    cells = inplace.take_seats(plan, workload)
    if guard and plan.reseated and guard.broken():
        plan.roll_back()
        queue.add_borrower(workload)
        return False
    if plan.reseated:
        commit(ctx, plan, workload)
        queueing.offer_growth(ctx, workload)
    if cells is None:
        queue.remove(workload)
    elif not workload.line or workload.line.cells != cells or plan.reseated:
        queue.add_borrower(workload, cells)
    return True


def _has_shared(claimant: Workload, placed: Sequence[Replica]) -> bool:
    if len(placed) == 1:
        return is_shared(claimant, placed[0].cell)
    return any(is_shared(claimant, replica.cell) for replica in placed)


def _note_caps(ctx: Context, allocation: Allocation) -> None:
    """Keep the order of those that wait at a limit, so that small jobs cannot starve a large."""
    workload, capped, now = allocation.workload, allocation.capped, ctx.now
    for cap in workload.caps:
        first = cap.first
        if capped and capped.cap is cap:
            cap.stalled[workload.queue] = None
        if capped and (capped.cap is cap or first is workload) and _is_too_large(allocation):
            if first is workload:
                queueing.put_first(ctx, cap, None)
        elif capped and capped.cap is cap:
            waits = not (capped.behind or workload.replicas or workload.record.job.max_wait == 0)
            if waits and (not first or goes_before(workload, first, now)):
                queueing.put_first(ctx, cap, workload)
    if capped or allocation.booking or not workload.has_long_been_first(now):
        give_up_turns(ctx, workload, allocation.seats, capped.cap if capped else None)


def give_up_turns(ctx: Context, workload: Workload, seats: bool, but: Cap | None = None) -> None:
    """Let others use the limits that no longer block it. Only the way that it needs decides."""
    if not workload.record.first_at_limits:
        return
    borrows = workload.may_borrow and ctx.cluster.settings.lending
    if seats == (borrows and (workload.shuns_seats or not usable_hardware(workload))):
        return
    needs = least_usage(workload, workload.shape.minimum)
    for cap in workload.caps:
        if cap.first is workload and cap is not but and not cap.excess(needs):
            queueing.put_first(ctx, cap, None)


def _is_too_large(allocation: Allocation) -> bool:
    """Whether it would break a limit all alone, so that waiting for it would be in vain."""
    usage, caps = allocation.least_usage(), allocation.workload.caps
    return not all(cap.could_allow(usage) for cap in caps)
