"""A workload's place in the books from submission until it first runs, and between runs."""

from tidecell.engine.state import occupancy
from tidecell.engine.state.cluster import Cluster
from tidecell.engine.state.dirty import Dirty, Timer
from tidecell.engine.state.limits import Cap
from tidecell.engine.state.outbox import Outbox
from tidecell.engine.state.queues import Queue
from tidecell.engine.state.requests import P0, P2
from tidecell.engine.state.workloads import Workload
from tidecell.messages.reasons import Facts, Reason
from tidecell.messages.states import Phase, State
from tidecell.specs import Settings
from tidecell.specs.quantities import format_seconds


class Waiting:
    def __init__(self, cluster: Cluster, dirty: Dirty, outbox: Outbox) -> None:
        self._cluster = cluster
        self._dirty = dirty
        self._outbox = outbox
        self._urgent: dict[Workload, None] = {}
        self.dependents: dict[int, list[Workload]] = {}

    def register(self, workload: Workload) -> None:
        cluster, record = self._cluster, workload.record
        cluster.workloads[workload.id] = workload
        if fleet := workload.fleet:
            assert record.member
            (fleet.leaving if record.outcome else fleet.members)[workload] = record.member
        elif not record.guest:
            cluster.names[record.job.tenant, record.job.name] = workload
        if cluster.constraints.in_force:
            cluster.constraints.unknown[workload] = None
        workload.queue.pool.online += workload.online
        if record.state is State.WAITING:
            self._count(workload, 1)
        for other in record.after:
            self.dependents.setdefault(other, []).append(workload)
        for _, until in record.kept_off:
            self._dirty.set(until, Timer.KEPT_OFF, workload)
        if record.job.max_wait is not None and record.started_at is None:
            self._dirty.set(record.submitted_at + record.job.max_wait, Timer.MAX_WAIT, workload)

    def unregister(self, workload: Workload) -> None:
        cluster, job = self._cluster, workload.record.job
        del cluster.workloads[workload.id]
        if fleet := workload.fleet:
            del fleet.leaving[workload]
            self._dirty.fleets[fleet] = None
        elif not workload.record.guest:
            del cluster.names[job.tenant, job.name]
        cluster.constraints.forget(workload)
        workload.queue.pool.online -= workload.online

    def enqueue(self, workload: Workload) -> None:
        record = workload.record
        if record.after or record.outcome or (workload.leaving and workload.is_stuck):
            return
        if self._cluster.holding_back(workload):
            self.dequeue(workload)
            return
        if workload.priority == P0 and not (workload.fleet or workload.goes_by_class):
            self._urgent[workload] = None
        workload.queue.remove(workload)
        workload.age = age_of(workload, self._cluster.settings)
        workload.heavy = self._cluster.traffic.heavy_in(record.job)
        workload.queue.add_waiting(workload)
        self._dirty.wake(workload.queue)
        self._dirty.reviews[workload.queue] = None

    def alert_of_urgent(self) -> None:
        """After a decision. No P0 job should ever wait."""
        urgent, self._urgent = self._urgent, {}
        for workload in urgent:
            record = workload.record
            waits = workload.line and not workload.replicas
            if waits and record.alerted_for != record.waiting_since:
                record.alerted_for, self._outbox.changed[workload] = record.waiting_since, None
                facts: Facts = {
                    "job": workload.id,
                    "tenant": record.job.tenant,
                }
                self._outbox.notice(
                    Reason("p0_waits", f"{workload} has to wait", facts), alert=True
                )

    def dequeue(self, workload: Workload) -> None:
        """Take it out of any line, and give up what was held for it."""
        queue = workload.queue
        queue.remove(workload)
        if workload.holds:
            self._dirty.wake(queue)
            self._dirty.no_longer_held(workload.holds)
            occupancy.drop_holds(workload)
        for cap in workload.caps:
            if cap.first and cap.first[0] is workload:
                self.put_first(cap, None)
        if queue.first:
            self._dirty.reviews[queue] = None

    def put_first(self, cap: Cap, first: tuple[Workload, str] | None) -> None:
        """Note who is first in line at a limit, and for which resource."""
        was, cap.first = cap.first, first
        for workload, _ in filter(None, (was, first)):
            own = (each for each in workload.caps if each.first and each.first[0] is workload)
            workload.record.first_at_limits = tuple(
                (each.tenant.name, each.first[1]) for each in own if each.first
            )
            self._outbox.changed[workload] = None
        if not first:
            self.relieve(cap.stalled)

    def relieve(self, stalled: dict[Queue, None]) -> None:
        for queue in stalled:
            self._dirty.wake(queue)
        stalled.clear()

    def set_state(self, workload: Workload, state: State | None = None) -> None:
        """Record the state given, or else the one that its replicas imply."""
        record = workload.record
        state = state or _state_of(workload)
        if state is not record.state:
            if State.WAITING in (state, record.state):
                self._count(workload, 1 if state is State.WAITING else -1)
            record.state = state
        self._outbox.changed[workload] = None

    def review(self, queue: Queue) -> None:
        """Note who is first of each priority, and promote those that long have been (rule 8)."""
        heads: dict[int, tuple[float, int, Workload]] = {}
        for line in queue.waiting.values():
            entry = line.entries[0]
            if (priority := entry[2].priority) >= P2 and not entry[2].fleet:
                heads[priority] = min(heads.get(priority, entry), entry)
        firsts = {priority: entry[2] for priority, entry in heads.items()}
        for priority, old in queue.first.items():
            if firsts.get(priority) is not old:
                old.record.first_since = None
                self._outbox.changed[old] = None
        for priority, first in firsts.items():
            if queue.first.get(priority) is not first:
                self.note_first(first)
        queue.first = firsts

    def note_first(self, workload: Workload) -> None:
        record, queue = workload.record, workload.queue
        if record.first_since is None:
            record.first_since, self._outbox.changed[workload] = self._outbox.now, None
        queue.first[workload.priority] = workload
        due = record.first_since + self._cluster.settings.promote_after
        self._dirty.set(due, Timer.PROMOTION, workload)

    def promote_if_due(self, workload: Workload) -> None:
        record, after = workload.record, self._cluster.settings.promote_after
        since = record.first_since
        waits = workload.line and not workload.replicas
        if (
            waits
            and not record.promoted
            and since is not None
            and since + after <= self._outbox.now
        ):
            record.promoted = True
            self.enqueue(workload)
            message = f"it has been first in its queue for {format_seconds(after)}"
            self._outbox.tell(workload, "promoted", Reason("aged", message, {"seconds": after}))

    def _count(self, workload: Workload, step: int) -> None:
        if not workload.fleet:
            for tenant in workload.queue.tenant.lineage:
                tenant.waiting += step


def age_of(workload: Workload, settings: Settings) -> float:
    """The time from which it counts as having waited. A nearer deadline is more credit."""
    record = workload.record
    # A replica is as old as its service, or any job would take the seat of one that crashed.
    since = workload.fleet.record.submitted_at if workload.fleet else record.submitted_at
    age = since - record.evictions * settings.eviction_credit
    if record.job.deadline is not None and (credit := settings.deadline_credit):
        age -= credit**2 / (credit + record.job.deadline)
    return age


def _state_of(workload: Workload) -> State:
    record = workload.record
    if record.running_since is None:
        if workload.leaving:
            return State.STOPPING
        return State.STARTING if workload.replicas else State.WAITING
    if record.state is State.RUNNING:
        return State.RUNNING
    starting = any(replica.phase is Phase.LAUNCHED for replica in workload.replicas)
    return State.STARTING if starting else State.RUNNING
