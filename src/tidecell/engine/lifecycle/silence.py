"""Restarting a job that has written nothing for its `max_silence`."""

from tidecell.engine.lifecycle import blame, stopping
from tidecell.engine.lifecycle.context import Context
from tidecell.messages.inputs import Hung
from tidecell.messages.reasons import Facts, Reason
from tidecell.messages.states import Outcome, State
from tidecell.messages.status import RunningJob
from tidecell.specs.quantities import format_seconds

FREE_RESTARTS = 3  # Each later one uses a retry, so a job that always hangs does end.


def watched(ctx: Context) -> list[RunningJob]:
    return [
        RunningJob(r.id, r.job, r.submitted_at, {each.node.name for each in w.replicas}, r.starts)
        for w in ctx.limited_in_silence
        if (r := w.record).state is State.RUNNING
    ]


def hung(ctx: Context, news: Hung) -> None:
    """News of a run that has ended since changes nothing."""
    workload = ctx.cluster.workloads.get(news.workload)
    if not workload or workload not in ctx.limited_in_silence:
        return
    if workload.record.state is not State.RUNNING or workload.record.starts != news.start:
        return
    record, silence = workload.record, workload.record.job.max_silence or 0.0
    what = f"wrote nothing for {format_seconds(silence)}"
    if len({replica.node for replica in workload.replicas}) == 1:
        blame.note_failure(ctx, next(iter(workload.replicas)), what)
    record.hangs += 1
    record.failures += record.hangs > FREE_RESTARTS
    record.lost_time += silence
    facts: Facts = {"seconds": silence, "failures": record.failures}
    if record.failures > record.job.retries:
        message = f"it {what}, and has hung {record.hangs} times"
        stopping.end(ctx, workload, Outcome.FAILED, Reason("hung", message, facts))
    else:
        reason = Reason("hung", f"it {what}, so it is restarted", facts)
        stopping.stop(ctx, workload, Outcome.FAILED, reason, resumable=True)
