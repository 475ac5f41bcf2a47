"""Keeping a job out of the queue until somebody releases it, or sending it back there."""

from tidecell.engine.lifecycle import arrays, queueing, stopping, transitions
from tidecell.engine.lifecycle.context import Context
from tidecell.engine.state.workloads import Workload
from tidecell.messages.reasons import Reason
from tidecell.messages.records import Held
from tidecell.messages.states import Outcome


def hold(ctx: Context, workload: Workload, held: Held) -> None:
    """A job that runs is first stopped with its grace. That is no eviction, and uses no retry."""
    record = workload.record
    if record.outcome or record.held == held:
        return
    record.held = held
    record.reason = reason_for(held)
    if workload.replicas:
        stopping.stop(ctx, workload, Outcome.INTERRUPTED, record.reason, resumable=True)
    else:
        ctx.outbox.tell(workload, "put_on_hold", record.reason)
    queueing.forfeit_place(ctx, workload)
    if record.job.array_limit and not workload.leaving:
        arrays.leave(ctx, workload)


def release(ctx: Context, workload: Workload) -> None:
    record = workload.record
    if record.held and not record.outcome:
        record.held = record.reason = None
        transitions.begin_waiting(ctx, workload)
        ctx.outbox.tell(workload, "released")
        queueing.enqueue(ctx, workload)


def requeue(ctx: Context, workload: Workload) -> None:
    """Stop a job that runs with its grace. That is no eviction, and uses no retry."""
    if workload.record.running_since is not None:
        reason = Reason("requeued", "it was sent back to the queue")
        stopping.stop(ctx, workload, Outcome.INTERRUPTED, reason, resumable=True)


def was_requeued(workload: Workload) -> bool:
    reason = workload.record.reason
    return reason is not None and reason.code == "requeued"


def reason_for(held: Held) -> Reason:
    by = f" by {held.by}" if held.by else ""
    return Reason("on_hold", f"it is held{by} until it is released")
