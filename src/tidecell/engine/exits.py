"""What a replica's exit means for its workload. Only failure uses up retries."""

from tidecell.engine.cluster import Cluster
from tidecell.engine.departures import Departures
from tidecell.engine.journal import Journal
from tidecell.engine.waiting import Waiting
from tidecell.engine.workloads import Replica
from tidecell.messages.events import StayEnded
from tidecell.messages.inputs import Cause
from tidecell.messages.reasons import Facts, Reason
from tidecell.messages.states import Outcome, Phase
from tidecell.specs.quantities import format_size

_LOSSES = {
    Cause.NODE_FAULT: "could not be launched",
    Cause.REFUSED: "could not be bound",
    Cause.OUT_OF_MEMORY: "was killed as memory ran out",
}


class Exits:
    def __init__(
        self, cluster: Cluster, journal: Journal, waiting: Waiting, departures: Departures
    ) -> None:
        self._cluster = cluster
        self._journal = journal
        self._waiting = waiting
        self._departures = departures

    def exited(self, replica: Replica, cause: Cause, code: int | None) -> None:
        workload = replica.workload
        del self._cluster.attempts[replica.attempt]
        succeeded = cause is Cause.EXITED and code == 0
        if replica.outcome:
            self._left_as_told(replica, succeeded, code)
            return
        if succeeded:
            outcome = Outcome.SUCCEEDED
        elif cause in (Cause.EXITED, Cause.OVER_MEMORY):
            outcome = Outcome.FAILED
        elif cause is Cause.REMOVED and workload.record.guest:
            outcome = Outcome.CANCELLED
        else:
            outcome = Outcome.LOST
        event = StayEnded(self._journal.now, workload.public_id, replica.attempt, outcome, code)
        self._journal.events.append(event)
        if outcome is Outcome.LOST:
            what = _LOSSES.get(cause, "was lost")
            who = "it" if workload.fleet else f"replica {replica.index}"
            message = f"{who} {what} on {replica.node.name}"
            facts: Facts = {"node": replica.node.name}
            never_ran = cause in (Cause.NODE_FAULT, Cause.REFUSED)
            self._departures.lose(replica, Reason(cause.value, message, facts), resumable=never_ran)
            return
        self._departures.release(replica)
        if workload.record.guest:
            self._guest_left(replica, outcome, code)
        elif succeeded:
            self._succeeded(replica)
        else:
            self._failed(replica, cause, code)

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

    def _succeeded(self, replica: Replica) -> None:
        workload, role = replica.workload, replica.role
        record = workload.record
        running = [r for r in workload.replicas if r.launched_at is not None]
        if not running or (role.leader and not any(r.role is role for r in running)):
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

    def _left_as_told(self, replica: Replica, succeeded: bool, code: int | None) -> None:
        workload, outcome = replica.workload, replica.outcome
        assert outcome
        self._departures.forget_leaver(replica)
        # It finished its work just before it was told to stop, so it must not run again.
        finished = succeeded and outcome is Outcome.PREEMPTED and workload.shape.most == 1
        finished &= not workload.fleet
        outcome = Outcome.SUCCEEDED if finished else outcome
        event = StayEnded(self._journal.now, workload.public_id, replica.attempt, outcome, code)
        self._journal.events.append(event)
        record = workload.record
        if finished and record.outcome in (None, Outcome.PREEMPTED):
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


def _memory_fault_of(replica: Replica) -> str:
    if limit := replica.role.request.memory:
        return f"it used more than its {format_size(limit)}"
    booked = replica.demand.amounts[1] >> 20 << 20
    amount = f"only {format_size(booked)}" if booked else "none"
    return f"{replica.node.name} ran out, and {amount} was booked for it; state its `memory`"
