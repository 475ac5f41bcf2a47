"""The inputs by which users change jobs that they have submitted."""

from tidecell.engine import reruns
from tidecell.engine.engine import Engine
from tidecell.engine.lifecycle import user_holds
from tidecell.engine.scheduling import arrivals
from tidecell.engine.updates import applying, checks
from tidecell.messages.inputs import Hold, Release, Requeue, Rerun, Update
from tidecell.messages.reasons import Reason, RefusedError


def take(engine: Engine, message: Update | Hold | Release | Requeue | Rerun) -> None:
    arrivals.put_in_line(engine)
    mark = engine.cluster.mark()
    try:
        match message:
            case Update():
                applying.update(engine, message)
            case Hold():
                user_holds.hold(engine, engine.workload(message.workload), message.held)
            case Release():
                user_holds.release(engine, engine.workload(message.workload))
            case Requeue():
                user_holds.requeue(engine, engine.workload(message.workload))
            case Rerun():
                reruns.rerun(engine, message)
    except RefusedError:
        engine.cluster.roll_back(mark)
        raise


def foresee(engine: Engine, message: Update | Rerun) -> list[Reason]:
    mark = engine.cluster.mark()
    try:
        if isinstance(message, Rerun):
            reruns.check(engine, message)
            return []
        return [*filter(None, (change.warning() for change in checks.check(engine, message)))]
    finally:
        engine.cluster.roll_back(mark)
