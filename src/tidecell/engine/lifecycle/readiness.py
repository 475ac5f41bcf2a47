"""When a service's replica may be given requests: once it is warm, and while it answers."""

from tidecell.engine.lifecycle.departures import Departures
from tidecell.engine.state.dirty import Dirty, Timer
from tidecell.engine.state.outbox import Outbox
from tidecell.engine.state.workloads import Workload
from tidecell.messages.reasons import Reason
from tidecell.messages.states import Outcome
from tidecell.specs.quantities import format_seconds

_LONGEST_SILENCE = 20.0


class Readiness:
    def __init__(self, dirty: Dirty, outbox: Outbox, departures: Departures) -> None:
        self._dirty = dirty
        self._outbox = outbox
        self._departures = departures

    def probed(self, workload: Workload, answers: bool) -> None:
        member = workload.record.member
        if member and member.answers != answers:
            member.answers = answers
            member.silent_since = None if answers else self._outbox.now
            self._outbox.changed[workload] = None
            # Until it is warm, the timer that was set at its launch does the rest.
            if self._outbox.now >= self._warm_at(workload):
                self.check(workload)

    def check(self, workload: Workload) -> None:
        """Bring its readiness up to date, and arrange the next check if there must be one."""
        fleet, record, now = workload.fleet, workload.record, self._outbox.now
        member = record.member
        assert fleet
        assert member
        if record.running_since is None:
            return
        warm_at = self._warm_at(workload)
        ready = member.answers and now >= warm_at
        if ready != member.ready:
            if not member.was_ready:
                fleet.record.start_time = now - record.running_since
            member.ready, member.was_ready = ready, True
            self._outbox.changed[workload] = self._dirty.fleets[fleet] = None
        if now < warm_at:
            self._dirty.set(warm_at, Timer.READINESS, workload)
        elif not ready and not fleet.service.adopt:
            self._await_answer(workload, warm_at)

    def _await_answer(self, workload: Workload, warm_at: float) -> None:
        fleet, member = workload.fleet, workload.record.member
        assert fleet
        assert member
        service = fleet.record.revision(member.revision).service
        since, patience = warm_at, service.start_timeout
        if member.was_ready and member.silent_since is not None:
            since, patience = member.silent_since, _LONGEST_SILENCE
        if self._outbox.now < since + patience:
            self._dirty.set(since + patience, Timer.READINESS, workload)
            return
        target = "on $PORT" if service.probe == "tcp" else service.probe
        message = f"it did not answer {target} for {format_seconds(patience)}"
        reason = Reason("unanswered", message, {"seconds": patience})
        self._departures.end(workload, Outcome.FAILED, reason)

    @staticmethod
    def _warm_at(workload: Workload) -> float:
        fleet, record = workload.fleet, workload.record
        assert fleet
        assert record.member
        service = fleet.record.revision(record.member.revision).service
        return (record.running_since or 0.0) + service.warmup
