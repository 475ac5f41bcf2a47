"""Putting workloads in line and taking them out, and promoting those that starve there.

A workload is in line for its minimum while it has no replicas, no outcome and no job to wait for,
unless a user, its delay, its array or its budget keeps it out.
The first P2 and the first P3 job of each queue are timed. One that stays first for `promote_after`
is promoted by one priority until its next start (rule 8).
"""

from tidecell.engine.lifecycle import arrays, holding
from tidecell.engine.lifecycle.context import Context
from tidecell.engine.state.dirty import Timer, take_all
from tidecell.engine.state.limits import Cap
from tidecell.engine.state.queues import UNTRIED, InLine, Queue
from tidecell.engine.state.requests import P2
from tidecell.engine.state.workloads import Workload
from tidecell.messages.reasons import Facts, Reason
from tidecell.specs import Settings
from tidecell.specs.quantities import format_seconds


def enqueue(ctx: Context, workload: Workload) -> None:
    """Put it in line for its minimum, unless something other than hardware holds it up."""
    if clear_for_queue(ctx, workload):
        workload.queue.remove(workload)
        appraise(ctx, workload)
        workload.queue.add_waiting(workload, ctx.now)
        ctx.dirty.queued(workload)


def clear_for_queue(ctx: Context, workload: Workload) -> bool:
    """Whether only hardware can hold it up. If not, it is left to wait for what does."""
    record = workload.record
    if record.after or record.outcome or record.held or record.delayed_until:
        return False
    if workload.leaving and workload.is_stuck:
        return False
    if record.job.array_limit and not record.has_turn:
        arrays.await_turn(ctx, workload)
        return False
    if ctx.cluster.over_budget and ctx.cluster.holding_back(workload):
        dequeue(ctx, workload)
        return False
    return True


def appraise(ctx: Context, workload: Workload) -> None:
    """Work out how long it counts as having waited, and whether it loads network or disk."""
    workload.age = age_of(workload, ctx.cluster.settings)
    workload.heavy = ctx.cluster.traffic.heavy_in(workload.record.job)


def offer_growth(ctx: Context, workload: Workload) -> None:
    """Put an elastic workload in line for more replicas, if it can use any."""
    if workload.shape.elastic and workload.can_grow:
        workload.queue.growing[workload] = UNTRIED
        workload.queue.announce()
        ctx.dirty.nudge(workload.queue)


def retry(ctx: Context, workload: Workload) -> None:
    """Something that kept it from starting or growing has changed."""
    if workload.replicas:
        offer_growth(ctx, workload)
    else:
        enqueue(ctx, workload)


def alert_of_urgent(ctx: Context) -> None:
    """Raise one alert for each P0 job that a decision has left waiting."""
    for workload in take_all(ctx.dirty.urgent):
        record = workload.record
        if workload.line and not workload.replicas and record.alerted_for != record.waiting_since:
            record.alerted_for = record.waiting_since
            ctx.outbox.store(workload)
            facts: Facts = {"job": workload.id, "tenant": record.job.tenant}
            ctx.outbox.notice(Reason("p0_waits", f"{workload} has to wait", facts), alert=True)


def dequeue(ctx: Context, workload: Workload) -> None:
    """Take it out of any line, and give up what was held for it."""
    queue = workload.queue
    if workload.line:
        queue.remove(workload)
    if queue.holders and (holder := queue.holders.get(workload)):
        holding.release(ctx, holder)
    if queue.pool.loan_holders and (holder := queue.pool.loan_holders.get(workload)):
        holding.release(ctx, holder)
    for cap in workload.caps:
        if cap.first is workload:
            put_first(ctx, cap, None)
    if queue.first or queue.lanes:
        ctx.dirty.review(queue)


def forfeit_place(ctx: Context, workload: Workload) -> None:
    """As `dequeue`, and it also loses what it has earned by being first. It keeps its age."""
    record, first = workload.record, workload.queue.first
    dequeue(ctx, workload)
    if first.get(workload.priority) is workload:
        del first[workload.priority]
    record.first_since = record.blocked_since = None
    record.promoted = False
    ctx.outbox.store(workload)


def put_first(ctx: Context, cap: Cap, first: Workload | None) -> None:
    """Note who is first in line at a limit."""
    was, cap.first = cap.first, first
    for workload in filter(None, (was, first)):
        own = (each.tenant.name for each in workload.caps if each.first is workload)
        workload.record.first_at_limits = tuple(own)
        ctx.outbox.store(workload)
    if was:
        ctx.dirty.relieve(cap)


def review(ctx: Context, queue: Queue) -> None:
    """Note who is first in each lane, and of each priority that can be promoted."""
    heads: dict[int, InLine] = {}
    for lane in queue.lanes.values():
        entry = lane.lines[0].entries[0]
        if entry.workload.record.blocked_since is None:
            entry.workload.record.blocked_since = ctx.now
            lane.firsts[entry.workload] = None
            ctx.outbox.store(entry.workload)
            ctx.dirty.retry(queue, ctx.now + queue.pool.promote_after)
        if (priority := entry.workload.priority) >= P2 and not entry.workload.fleet:
            heads[priority] = min(heads.get(priority, entry), entry)
    firsts = {priority: entry.workload for priority, entry in heads.items()}
    for priority, old in queue.first.items():
        if firsts.get(priority) is not old:
            old.record.first_since = None
            ctx.outbox.store(old)
    for priority, first in firsts.items():
        if queue.first.get(priority) is not first:
            note_first(ctx, first)
    queue.first = firsts


def note_first(ctx: Context, workload: Workload) -> None:
    """Start the timer for its promotion."""
    record, queue = workload.record, workload.queue
    if record.first_since is None:
        record.first_since = ctx.now
        ctx.outbox.store(workload)
    queue.first[workload.priority] = workload
    due = record.first_since + ctx.cluster.settings.promote_after
    ctx.dirty.set(due, Timer.PROMOTION, workload)


def promote_if_due(ctx: Context, workload: Workload) -> None:
    record, after = workload.record, ctx.cluster.settings.promote_after
    since = record.first_since
    waits = workload.line and not workload.replicas
    if waits and not record.promoted and since is not None and since + after <= ctx.now:
        record.promoted = True
        enqueue(ctx, workload)
        message = f"it has been first in its queue for {format_seconds(after)}"
        ctx.outbox.tell(workload, "promoted", Reason("aged", message, {"seconds": after}))


def age_of(workload: Workload, settings: Settings) -> float:
    """The time from which it counts as having waited. A nearer deadline is more credit."""
    record = workload.record
    # A replica is as old as its service, or any job would take the seat of one that crashed.
    since = workload.fleet.record.submitted_at if workload.fleet else record.submitted_at
    age = since - record.evictions * settings.eviction_credit
    if record.job.deadline is not None and (credit := settings.deadline_credit):
        age -= credit**2 / (credit + record.job.deadline)
    return age
