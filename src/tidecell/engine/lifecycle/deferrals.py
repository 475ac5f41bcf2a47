"""Letting a job into the queue once its `delay` is over, and its `after_start` jobs have begun."""

from math import inf, nextafter

from tidecell.engine.lifecycle import queueing, transitions
from tidecell.engine.lifecycle.context import Context
from tidecell.engine.state.dirty import Timer
from tidecell.engine.state.workloads import Workload


def review(ctx: Context, workload: Workload) -> None:
    record, others = workload.record, ctx.cluster.workloads
    if record.outcome:
        return
    watched = record.expects.need_only_start if record.expects else ()
    starts = {id_: at for id_ in watched if (at := others[id_].record.started_at) is not None}
    # A start counts from the next instant, so that an engine rebuilt at its own instant agrees.
    started = [id_ for id_, at in starts.items() if at < ctx.now]
    if len(started) < len(starts):
        ctx.dirty.set(nextafter(ctx.now, inf), Timer.DEFERRAL, workload)
    is_due = record.delayed_until is not None and record.delayed_until <= ctx.now
    if not (started or is_due):
        return
    if is_due:
        record.delayed_until = None
    for id_ in started:
        ctx.dependents[id_].remove(workload)
    transitions.unblock(ctx, workload, record.awaited.without(dict.fromkeys(started, True)))
    queueing.enqueue(ctx, workload)
