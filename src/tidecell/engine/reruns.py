"""Queueing finished jobs again under their own ids."""

from tidecell.engine.engine import Engine
from tidecell.engine.lifecycle import queueing, transitions
from tidecell.engine.placement.admission import admit
from tidecell.engine.state.workloads import Workload
from tidecell.messages.inputs import Rerun


def check(engine: Engine, message: Rerun) -> list[Workload]:
    """They pass the checks of a submission, or it raises RefusedError."""
    return admit(engine.cluster, message.submissions, engine.now)


def rerun(engine: Engine, message: Rerun) -> None:
    """Its wait, its time limit and its retries begin anew."""
    for workload, earlier in zip(check(engine, message), message.earlier, strict=True):
        record = workload.record
        record.checkpointed_at, record.failed_on = earlier.checkpointed_at, earlier.failed_on
        record.changed = earlier.changed_with(record.job)
        workload.queue.observe(workload.shape)
        transitions.enter_again(engine, workload, earlier)
        engine.outbox.tell(workload, "rerun", message.reason)
        queueing.enqueue(engine, workload)
