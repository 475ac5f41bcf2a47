"""Letting a job into the queue once its `delay` is over, and its `after_start` jobs have begun."""

from tidecell.engine.lifecycle import queueing, transitions
from tidecell.engine.lifecycle.context import Context
from tidecell.engine.state.workloads import Workload


def review(ctx: Context, workload: Workload) -> None:
    record, others = workload.record, ctx.cluster.workloads
    if record.outcome:
        return
    watched = record.expects.need_only_start if record.expects else ()
    started = [id_ for id_ in watched if others[id_].record.started_at is not None]
    is_due = record.delayed_until is not None and record.delayed_until <= ctx.now
    if not (started or is_due):
        return
    if is_due:
        record.delayed_until = None
    for id_ in started:
        ctx.dependents[id_].remove(workload)
    transitions.unblock(ctx, workload, record.awaited.without(dict.fromkeys(started, True)))
    queueing.enqueue(ctx, workload)
