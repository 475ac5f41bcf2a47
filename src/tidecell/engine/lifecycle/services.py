"""Keeping each revision of a service at the number of replicas wanted of it."""

from collections import Counter
from collections.abc import Iterator
from itertools import count, islice

from tidecell.engine.lifecycle.departures import Departures
from tidecell.engine.lifecycle.waiting import Waiting
from tidecell.engine.state.cluster import Cluster
from tidecell.engine.state.dirty import Dirty, Timer
from tidecell.engine.state.outbox import Outbox
from tidecell.engine.state.requests import P0, shape_of
from tidecell.engine.state.services import Fleet
from tidecell.engine.state.workloads import Workload
from tidecell.messages.events import Notice
from tidecell.messages.reasons import Reason
from tidecell.messages.records import WorkloadRecord
from tidecell.messages.services import Member, Revision
from tidecell.messages.states import Outcome
from tidecell.specs.quantities import format_seconds

_SERIAL_BITS = 32  # A member's id is its service's, followed by these bits of its own.
_HEALTHY_AFTER = 60.0  # A replica that has served this long ends a run of crashes.
_CRASHES_TO_ALERT = 5
_LONGEST_BACK_OFF, _LONGEST_FOR_GOLD = 300.0, 30.0


class ServiceController:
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

    def tend(self) -> None:
        """Retire and recruit for the next service on the agenda."""
        fleet = next(iter(self._dirty.fleets))
        delays = self._note_ended(fleet)
        replaced = self._settle_moves(fleet)
        own: dict[int, list[Workload]] = {
            revision.number: [] for revision in fleet.record.revisions
        }
        for workload, member in fleet.members.items():
            if workload.id not in replaced:
                own[member.revision].append(workload)
        # An adopted Deployment makes its own replicas.
        for revision in () if fleet.service.deployment else fleet.record.revisions:
            surplus = len(own[revision.number]) - revision.wanted
            if surplus > 0:
                self._retire(fleet, own[revision.number], surplus)
            elif surplus < 0:
                self._recruit(fleet, revision, -surplus, delays.get(revision.number, []))
        # Retiring a replacement leaves the member that it was for to be counted again.
        if not (replaced and fleet.ended):
            del self._dirty.fleets[fleet]
        fleet.ended.clear()
        self._rank(fleet)
        self._outbox.stir(fleet)
        if fleet.record.deleted and not (fleet.members or fleet.leaving):
            fleet.record.finished_at = self._outbox.now
            del self._cluster.fleets[fleet.record.id]
            self._outbox.tell_of(fleet, "finished", fleet.record.reason, Outcome.CANCELLED)

    def replacement_for(self, old: Workload) -> Workload:
        """A member to take over once it is ready. It is not in the books until it is enrolled."""
        fleet, member = old.fleet, old.record.member
        assert fleet
        assert member
        new = next(self._new_members(fleet, fleet.record.revision(member.revision)))
        assert new.record.member
        new.record.member.replaces, new.rank, new.constraints = old.id, old.rank, old.constraints
        return new

    def new_member(self, fleet: Fleet) -> Workload:
        return next(self._new_members(fleet, fleet.record.revision(fleet.record.stable)))

    def enrol(self, workload: Workload, reason: Reason) -> None:
        fleet = workload.fleet
        assert fleet
        self._waiting.register(workload)
        self._waiting.enqueue(workload)
        self._outbox.changed[workload] = self._dirty.fleets[fleet] = None
        self._outbox.tell_of(fleet, "moving", reason)

    def _new_members(self, fleet: Fleet, revision: Revision) -> Iterator[Workload]:
        record, now, job = fleet.record, self._outbox.now, revision.service.replica()
        shape = shape_of(job, online=True)
        taken = {member.index for member in (fleet.members | fleet.leaving).values()}
        for index in (index for index in count() if index not in taken):
            record.serial += 1
            id_ = record.id << _SERIAL_BITS | record.serial
            own = WorkloadRecord(id_, job, record.pool, now, online=True, waiting_since=now)
            # So that its attempt is numbered among all the service's.
            own.attempts, own.member = record.serial - 1, Member(record.id, revision.number, index)
            yield Workload(own, shape, fleet.queue, fleet)

    def _recruit(self, fleet: Fleet, revision: Revision, number: int, delays: list[float]) -> None:
        for workload in islice(self._new_members(fleet, revision), number):
            assert workload.record.member
            if delays and (delay := delays.pop()):
                workload.record.member.not_before = self._outbox.now + delay
                self._dirty.set(self._outbox.now + delay, Timer.READINESS, workload)
            self._waiting.register(workload)
            self._waiting.enqueue(workload)
            self._outbox.changed[workload] = None
        fleet.queue.observe(workload.shape, number)

    def _retire(self, fleet: Fleet, members: list[Workload], number: int) -> None:
        """Those that serve least go first, and then those whose going frees the most."""
        beside = Counter(replica.node for each in members for replica in each.replicas)
        sign = 1 if fleet.service.strategy == "pack" else -1

        def worth(workload: Workload) -> tuple[bool, bool, bool, int, int]:
            crowd = sum(beside[replica.node] for replica in workload.replicas)
            ready = fleet.members[workload].ready
            return ready, bool(workload.replicas), workload.has_seats, sign * crowd, -workload.id

        halted = self._cluster.paused and not fleet.record.deleted
        for workload in sorted(members, key=worth)[:number]:
            if not (halted and workload.record.running_since is not None):
                self._departures.end(workload, Outcome.CANCELLED)

    def _settle_moves(self, fleet: Fleet) -> set[int]:
        """Returns the members that are still waiting for their replacements."""
        replaced: set[int] = set()
        for new, member in [each for each in fleet.members.items() if each[1].replaces]:
            old = self._cluster.workloads.get(member.replaces or 0)
            if not old or old.record.outcome:
                member.replaces = self._outbox.changed[new] = None
            elif member.ready and not self._cluster.paused:
                member.replaces = self._outbox.changed[new] = None
                self._departures.end(old, Outcome.CANCELLED)
            elif new.replicas or any(replica.node.condition.draining for replica in old.replicas):
                replaced.add(old.id)
            else:
                self._departures.end(new, Outcome.CANCELLED)
        return replaced

    def _note_ended(self, fleet: Fleet) -> dict[int, list[float]]:
        """Tell of the members that were not retired. Returns the back-offs, by revision."""
        delays: dict[int, list[float]] = {}
        for workload in fleet.ended:
            record, member = workload.record, workload.record.member
            assert member
            if record.outcome is Outcome.CANCELLED or record.started_at is None:
                continue
            cause = record.reason or Reason("failed", "it exited with code 0", {"exit_code": 0})
            reason = Reason(cause.code, f"{cause}", cause.facts | {"replica": member.index})
            if record.outcome in (Outcome.FAILED, Outcome.SUCCEEDED):
                delay = self._back_off(fleet.record.revision(member.revision), workload)
                delays.setdefault(member.revision, []).append(delay)
                if delay and not record.guest:
                    reason.reword(f"{reason}; the next starts in {format_seconds(delay)}")
                fleet.record.last_fault = reason
                self._alert_if_looping(fleet, fleet.record.revision(member.revision), cause)
            outcome = Outcome.FAILED if record.outcome is Outcome.SUCCEEDED else record.outcome
            self._outbox.tell_of(fleet, "replica_lost", reason, outcome)
        fleet.ended.clear()
        return delays

    def _alert_if_looping(self, fleet: Fleet, revision: Revision, cause: Reason) -> None:
        if revision.crashes == _CRASHES_TO_ALERT and revision.crashed_at == self._outbox.now:
            message = f"{fleet} has crashed {revision.crashes} times in a row: {cause}"
            reason = Reason("crash_loop", message, {"service": fleet.record.id})
            if Notice(self._outbox.now, reason, True) not in self._outbox.events:
                self._outbox.notice(reason, alert=True)

    def _back_off(self, revision: Revision, crashed: Workload) -> float:
        record, member = crashed.record, crashed.record.member
        assert member
        if member.was_ready and record.run_time >= revision.service.warmup + _HEALTHY_AFTER:
            revision.crashes = 0
        # Replicas that fall together are one crash.
        if not revision.crashes or (record.started_at or 0.0) >= revision.crashed_at:
            revision.crashes, revision.crashed_at = revision.crashes + 1, self._outbox.now
        longest = _LONGEST_FOR_GOLD if crashed.priority == P0 else _LONGEST_BACK_OFF
        return min(longest, 2.0 ** min(revision.crashes - 2, 10)) if revision.crashes > 1 else 0.0

    def _rank(self, fleet: Fleet) -> None:
        for rank, workload in enumerate(fleet.members):
            if workload.rank != rank:
                workload.rank = rank
                if workload.line:
                    self._dirty.wake(workload.queue)
