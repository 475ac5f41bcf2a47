"""What a replica's exit means for its workload. Only failure uses up retries."""

from tidecell.engine.lifecycle.departures import Departures
from tidecell.engine.lifecycle.waiting import Waiting
from tidecell.engine.state.cluster import Cluster
from tidecell.engine.state.dirty import Dirty, Timer
from tidecell.engine.state.outbox import Outbox
from tidecell.engine.state.workloads import Replica
from tidecell.messages.events import StayEnded
from tidecell.messages.inputs import Cause, Exited
from tidecell.messages.reasons import Facts, Reason
from tidecell.messages.states import Outcome, Phase
from tidecell.specs.quantities import format_seconds, format_size

_LOSSES = {
    Cause.NODE_FAULT: "could not be launched",
    Cause.REFUSED: "could not be bound",
    Cause.OUT_OF_MEMORY: "was killed as memory ran out",
}
MAX_LOSSES = 6  # In a row, each within `_STEADY_AFTER` of its start.
_STEADY_AFTER = 600.0
_PROMPT = 1.0  # News of an exit that is no older than this is taken to be of now.


class Exits:
    def __init__(
        self,
        cluster: Cluster,
        dirty: Dirty,
        outbox: Outbox,
        waiting: Waiting,
        departures: Departures,
    ) -> None:
        self._cluster = cluster
        self._dirty = dirty
        self._outbox = outbox
        self._waiting = waiting
        self._departures = departures

    def exited(self, replica: Replica, news: Exited) -> None:
        workload, now = replica.workload, self._outbox.now
        del self._cluster.attempts[replica.attempt]
        # A time before its launch is from a clock that cannot be trusted.
        at = now if news.at is None else news.at
        at = at if (replica.launched_at or 0.0) <= at < now - _PROMPT else now
        workload.exited_at, workload.last_exit = at, max(at, workload.last_exit)
        if news.killed:
            self._tell_of_kill(replica)
        if replica.outcome:
            self._left_as_told(replica, news, at)
        else:
            self._left_by_itself(replica, news.cause, news.code, at)
        workload.exited_at = None

    def _left_by_itself(self, replica: Replica, cause: Cause, code: int | None, at: float) -> None:
        workload = replica.workload
        succeeded = cause is Cause.EXITED and code == 0
        if succeeded:
            outcome = Outcome.SUCCEEDED
        elif cause is Cause.TIMED_OUT:
            outcome = Outcome.TIMED_OUT
        elif cause in (Cause.EXITED, Cause.OVER_MEMORY):
            outcome = Outcome.FAILED
        elif cause is Cause.REMOVED and workload.record.guest:
            outcome = Outcome.CANCELLED
        else:
            outcome = Outcome.LOST
        event = StayEnded(at, workload.public_id, replica.attempt, outcome, code)
        self._outbox.events.append(event)
        if outcome is Outcome.LOST:
            self._lost(replica, cause, at)
            return
        self._departures.release(replica)
        if outcome is Outcome.TIMED_OUT:
            self._departures.time_out(workload)
        elif workload.record.guest:
            self._guest_left(replica, outcome, code)
        elif succeeded:
            self._succeeded(replica, at)
        else:
            self._failed(replica, cause, code)

    def _lost(self, replica: Replica, cause: Cause, at: float) -> None:
        """A loss uses no retry. So a job that is lost again and again backs off, and then fails."""
        workload, record = replica.workload, replica.workload.record
        who = "it" if workload.fleet else f"replica {replica.index}"
        message = f"{who} {_LOSSES.get(cause, 'was lost')} on {replica.node.name}"
        reason = Reason(cause.value, message, {"node": replica.node.name})
        never_ran = cause in (Cause.NODE_FAULT, Cause.REFUSED)
        is_steady = at - (record.running_since or 0.0) >= _STEADY_AFTER
        losses = 1 if is_steady else record.losses + 1
        self._departures.lose(replica, reason, resumable=never_ran)
        began, grew_at = record.running_since, replica.launched_at
        if not never_ran and began is not None and grew_at is not None and grew_at > began:
            record.resized_at = grew_at  # It regrows only once that growth's cooldown is over.
        if never_ran or workload.replicas or record.outcome or workload.fleet or record.guest:
            return
        record.losses = losses
        if losses >= MAX_LOSSES:
            message = f"it was lost soon after each of {losses} starts; the last time, {reason}"
            facts: Facts = reason.facts | {"losses": losses}
            self._departures.end(workload, Outcome.LOST, Reason("lost_too_often", message, facts))
        elif losses > 1:
            record.not_before = self._outbox.now + 2.0 ** (losses - 2)
            self._dirty.set(record.not_before, Timer.BACK_OFF, workload)

    def _tell_of_kill(self, replica: Replica) -> None:
        workload = replica.workload
        grace = replica.grace if replica.outcome else workload.record.job.grace
        if not grace:
            return
        who = f"{replica.role.name} replica {replica.index}" if workload.shape.most > 1 else "it"
        message = f"{who} still had a process running after {format_seconds(grace)}"
        if grace < workload.record.job.grace:
            message += ", the most that a borrower gets"
        reason = Reason("grace_ended", message, {"grace": grace, "node": replica.node.name})
        if workload.fleet:
            self._outbox.tell_of(workload.fleet, "killed", reason)
        else:
            self._outbox.tell(workload, "killed", reason, replicas=[replica])

    def _guest_left(self, replica: Replica, outcome: Outcome, code: int | None) -> None:
        """The rest go on: whether a gang can do without it is for its own controller to say."""
        workload, record = replica.workload, replica.workload.record
        record.done += ((replica.role.name, replica.index),)
        if outcome is Outcome.FAILED:
            record.failures, record.exit_code = record.failures + 1, code
        if workload.replicas:
            self._waiting.set_state(workload)
        elif record.failures:
            message = f"a pod exited with code {record.exit_code}"
            facts: Facts = {"exit_code": record.exit_code or 0}
            self._departures.end(workload, Outcome.FAILED, Reason("failed", message, facts))
        elif outcome is Outcome.CANCELLED:
            self._departures.end(workload, outcome, Reason("removed", "its pod was deleted"))
        else:
            record.exit_code = 0
            self._departures.end(workload, outcome)

    def _succeeded(self, replica: Replica, at: float) -> None:
        workload, role = replica.workload, replica.role
        record = workload.record
        # The news is late, and it had finished too early to take over from one that has left.
        record.cut_short |= at < dict(record.shrank_at).get(role.name, at)
        running = [r for r in workload.replicas if r.launched_at is not None]
        is_last = not running or (role.leader and not any(r.role is role for r in running))
        if is_last and record.cut_short:
            message = "a replica was stopped after another had finished, so its work is undone"
            reason = Reason("unfinished", message)
            self._departures.stop(workload, Outcome.PREEMPTED, reason, [replica])
        elif is_last:
            record.exit_code = 0
            self._departures.end(workload, Outcome.SUCCEEDED)
        else:
            record.done += ((role.name, replica.index),)
            self._waiting.set_state(workload)

    def _failed(self, replica: Replica, cause: Cause, code: int | None) -> None:
        workload = replica.workload
        record = workload.record
        record.failures += 1
        who = f"{replica.role.name} replica {replica.index}" if workload.shape.most > 1 else "it"
        message = f"{who} exited with code {code}"
        if cause is Cause.OVER_MEMORY:
            message = f"{who} was killed for memory: {_memory_fault_of(replica)}"
        facts: Facts = {"failures": record.failures, "exit_code": code or 0}
        if record.failures > record.job.retries:
            record.exit_code = code
            self._departures.end(workload, Outcome.FAILED, Reason("failed", message, facts))
        else:
            message += f"; retry {record.failures} of {record.job.retries}"
            self._departures.stop(
                workload, Outcome.FAILED, Reason("retry", message, facts), [replica], resumable=True
            )

    def _left_as_told(self, replica: Replica, news: Exited, at: float) -> None:
        workload, outcome = replica.workload, replica.outcome
        assert outcome
        record = workload.record
        self._departures.forget_leaver(replica)
        # It finished its work before the request to stop reached it, so it must not run again.
        succeeded = news.cause is Cause.EXITED and news.code == 0 and not workload.fleet
        stops = outcome in (Outcome.PREEMPTED, Outcome.TIMED_OUT)
        finished = succeeded and stops and self._was_last_to_finish(replica)
        ending = Outcome.SUCCEEDED if finished else outcome
        event = StayEnded(at, workload.public_id, replica.attempt, ending, news.code)
        self._outbox.events.append(event)
        if not workload.leaving and workload.last_exit < workload.halted_at:
            record.run_time -= workload.halted_at - workload.last_exit
            workload.halted_at = workload.last_exit
        if finished and record.outcome in (None, outcome):
            record.exit_code, record.outcome = 0, None
            self._departures.end(workload, Outcome.SUCCEEDED)
        elif record.outcome:
            self._departures.finish_if_gone(workload)
        else:
            if replica.phase is Phase.QUARANTINED:
                if workload.replicas:
                    self._departures.offer_growth(workload)
                else:
                    self._waiting.enqueue(workload)
            self._waiting.set_state(workload)

    def _was_last_to_finish(self, replica: Replica) -> bool:
        """Note that a stopped replica had succeeded. Returns whether its whole job has."""
        workload, record = replica.workload, replica.workload.record
        if replica.attempt in record.unfinished:
            record.unfinished = tuple(a for a in record.unfinished if a != replica.attempt)
            return not record.unfinished
        return workload.shape.most == 1


def _memory_fault_of(replica: Replica) -> str:
    if limit := replica.role.request.memory:
        return f"it used more than its {format_size(limit)}"
    booked = replica.demand.memory >> 20 << 20
    amount = f"only {format_size(booked)}" if booked else "none"
    return f"{replica.node.name} ran out, and {amount} was booked for it; state its `memory`"
