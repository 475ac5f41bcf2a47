"""The one core that the server and the simulator both drive. It has no clock, I/O or threads."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from math import inf
from typing import assert_never

from tidecell.control import deployments, job_changes, sessions
from tidecell.control.applying import apply, needs_rebuild
from tidecell.control.calendar import Calendar
from tidecell.control.colocation import Colocation
from tidecell.control.naming import check_listed, members_of
from tidecell.control.rebuilding import Rebuild
from tidecell.control.rehearsals import foresee_start, play
from tidecell.control.starvation import add_shortage
from tidecell.control.steering import Steering
from tidecell.engine import external_pods, platform_terms, refused_evictions
from tidecell.engine.engine import Engine
from tidecell.engine.explain import allowances, status
from tidecell.engine.explain.cautions import cautions_of
from tidecell.engine.explain.why import explain, explain_service
from tidecell.engine.lifecycle import checks, exits, launching, nodes, readiness, silence
from tidecell.engine.restore import restore
from tidecell.engine.scheduling import arrivals, fetching, pulling
from tidecell.engine.snapshot import conditions_of, learned_by, record_of, snapshot_of
from tidecell.engine.state.cluster import Cluster
from tidecell.engine.validation import validate
from tidecell.messages import inputs
from tidecell.messages.actions import Action
from tidecell.messages.events import Event, Gauge, Notice
from tidecell.messages.health import CheckedNode, NodeHealth
from tidecell.messages.reasons import Explanation, Reason, RefusedError
from tidecell.messages.records import Changes, Learned, Snapshot, WorkloadRecord
from tidecell.messages.services import EventRecord, ServiceRecord, Step
from tidecell.messages.signals import NodeReading, NodeSignals
from tidecell.messages.status import (
    NodeStatus,
    Occupant,
    Proposal,
    RunningJob,
    ServiceStatus,
    SessionStatus,
    TenantStatus,
    Waiter,
)
from tidecell.specs import Configuration, Job

# Playing the future through on a copy is slow, so a large cluster gets only a rough estimate.
_MAX_WORKLOADS_FORESEEN = 2_000


class Core:
    """Give it any number of inputs with `accept`, and then call `decide`.

    Call `decide` also once it is built, and when `next_timer` comes. Time never goes back: an
    earlier `now` counts as the latest seen.
    """

    def __init__(
        self, snapshot: Snapshot | None = None, now: float = 0.0, epoch: float = 0.0
    ) -> None:
        """`epoch` is the Unix time of time 0, by which dates in the calendar are placed."""
        snapshot = snapshot or Snapshot()
        self._engine = restore(snapshot, now)
        self._calendar = Calendar(snapshot.calendar, epoch)
        forecasts = snapshot.learned.forecasts
        self._steering = Steering(
            {i: forecasts[i] for i in self._engine.cluster.fleets if i in forecasts}, epoch
        )
        self._colocation = Colocation(snapshot.learned.baselines, now)
        self._damaged = False  # A report has changed what is usable, since the last decision.
        self._rebuild: Rebuild | None = None

    @property
    def size(self) -> int:
        """Its unfinished workloads."""
        return len(self._engine.cluster.workloads)

    @property
    def configuration(self) -> Configuration:
        return self._engine.cluster.configuration

    @property
    def paused(self) -> bool:
        return self._engine.cluster.paused

    def accept(self, message: inputs.Input, now: float) -> None:
        """Raises RefusedError, having changed nothing, if the input cannot be taken."""
        engine = self._at(now)
        match message:
            case inputs.Exited():
                exits.exited(engine, message)
            case inputs.Apply() | inputs.Welcome():
                self._admit(engine, message)
            case inputs.Started():
                launching.started(engine, message.attempt, message.address)
            case inputs.Checkpointed():
                engine.note_checkpoint(message.workload)
            case inputs.Probed():
                readiness.probed(engine, message.attempt, message.answers)
            case inputs.Sampled():
                self._steering.sampled(engine, message)
            case NodeSignals():
                self._colocation.sampled(engine, message, self._steering.latest(engine))
            case inputs.Cancel():
                engine.cancel(message.workload, message.reason)
            case (
                inputs.Update()
                | inputs.Hold()
                | inputs.Release()
                | inputs.Requeue()
                | inputs.Rerun()
            ):
                job_changes.take(engine, message)
            case inputs.Reconcile():
                engine.reconcile(message.attempts)
            case inputs.SetHealth():
                nodes.set_health(engine, message)
                self._calendar.check_bookings(engine)
            case inputs.Cordon():
                nodes.cordon(engine, message.node, message.drain)
                self._calendar.check_bookings(engine)
            case inputs.Uncordon():
                nodes.uncordon(engine, message.node)
            case inputs.Checked():
                checks.checked(engine, message)
                self._damaged |= message.verdict.result != "passed"
            case inputs.Hung():
                silence.hung(engine, message)
            case inputs.SetPaused():
                engine.set_paused(message.paused)
            case inputs.HoldBack():
                engine.hold_back(message.tenants)
            case inputs.Fetched():
                fetching.fetched(engine, message)
            case inputs.Uncached():
                fetching.uncached(engine, message)
            case inputs.Pulled():
                pulling.pulled(engine, message)
            case inputs.Trained():
                self._steering.train(deployments.fleet_of(engine, message.service), message.state)
            case inputs.Scale():
                deployments.scale(engine, message)
            case inputs.StartSession() | inputs.EndSession():
                sessions.take(engine, message)
            case inputs.DeleteService():
                deployments.delete(engine, message.service)
                self._calendar.next_edge = -inf
            case inputs.Approve():
                self._calendar.approve(engine, message.event, message.replicas)
            case inputs.DeleteEvent():
                self._calendar.remove(message.event)
            case inputs.Substitute():
                external_pods.substitute(engine, message)
            case inputs.Disown():
                external_pods.disown(engine, engine.workload(message.workload), message.reason)
            case inputs.NodeReport():
                was = engine.cluster.node(message.node).room.blocked
                nodes.report(engine, message)
                self._damaged |= was != engine.cluster.node(message.node).room.blocked
            case inputs.SetTerms():
                platform_terms.take(engine, message)
            case inputs.Spared():
                refused_evictions.undo_eviction(engine, message)
            case _:
                assert_never(message)

    def decide(self, now: float) -> tuple[list[Action], list[Event]]:
        """The actions and events of every input since the last call, and of what they allow."""
        engine = self._at(now)
        outbox, calendar, steering = engine.outbox, self._calendar, self._steering
        now = engine.now
        if self._rebuild:
            arrivals.put_in_line(engine)
            return outbox.take()
        if self._damaged:
            self._damaged = False
            nodes.review(engine)
            calendar.check_bookings(engine)
        if (pull_at := engine.cluster.caches.images.wake_at) is not None and pull_at <= now:
            pulling.tend(engine)
        if calendar.next_edge <= now:
            calendar.refresh(engine)
        if outbox.unsteered or steering.wake_at <= now:
            steering.steer(engine, calendar.floors)
        engine.decide()
        while outbox.unsteered:
            steering.steer(engine, calendar.floors)
            if engine.dirty.fleets:
                engine.decide()
        return outbox.take()

    def foresee(self, message: inputs.Update | inputs.Rerun, now: float) -> list[Reason]:
        """Raises RefusedError if `accept` would, and else gives what its sender should know."""
        return job_changes.foresee(self._at(now), message)

    def needs_rebuild(self, message: inputs.Input) -> bool:
        """Whether taking the input would cost in proportion to `size`."""
        return isinstance(message, inputs.Apply) and needs_rebuild(self._engine, message)

    def begin_rebuild(self, configuration: Configuration) -> Callable[[], bool]:
        """Returns a short step of the work that applying it needs, which says if there is more.

        Until it is applied, or `drop_rebuild` is called, nothing is decided, and the core must be
        given only what `takes_now` allows.
        """
        self._rebuild = Rebuild(self._engine, configuration)
        return self._rebuild.step

    def drop_rebuild(self) -> None:
        self._rebuild = None

    def takes_now(self, message: inputs.Input) -> bool:
        if not self._rebuild or isinstance(message, inputs.Cancel):
            return True
        return isinstance(message, inputs.Apply) and message == inputs.Apply(message.submissions)

    def check_fit(self, configuration: Configuration) -> None:
        """Raises RefusedError if its guarantees and limits cannot hold. It looks at no work."""
        Cluster(configuration, conditions_of(self._engine.cluster))

    def alerts(self) -> list[Reason]:
        """The alerts that inputs have raised since the last decision."""
        events = self._engine.outbox.events
        return [event.reason for event in events if isinstance(event, Notice) and event.alert]

    def next_timer(self) -> float | None:
        if self._engine.cluster.constraints.are_stale:
            return self._engine.outbox.now
        timer = self._engine.dirty.next_time
        images = self._engine.cluster.caches.images.wake_at or inf
        soonest = min(self._steering.wake_at, self._calendar.next_edge, timer, images)
        return None if soonest == inf else max(soonest, self._engine.outbox.now)

    def take_changes(self) -> Changes:
        """What a store must write, since the last call, to keep a snapshot up to date."""
        cluster, outbox = self._engine.cluster, self._engine.outbox
        changes = Changes([record_of(workload) for workload in outbox.changed])
        for member in outbox.sessions:
            if member not in outbox.changed:
                changes.workloads.append(record_of(member))
                changes.only_sessions.add(member.id)
        if outbox.configuration_changed:
            changes.configuration = cluster.configuration
        if outbox.configuration_changed or outbox.conditions_changed:
            changes.conditions = conditions_of(cluster)
        changes.services = [fleet.record.copy() for fleet in outbox.fleets]
        changes.histories = {name: self._engine.histories.get(name) for name in outbox.histories}
        if self._calendar.changed:
            changes.calendar = self.calendar()
        self.forget_changes()
        return changes

    def forget_changes(self) -> None:
        """For a driver that stores nothing."""
        self._engine.outbox.stored()
        self._calendar.changed = False

    def pending_actions(self) -> list[Action]:
        """The actions that nothing has answered yet, to send again after a restart."""
        return [*self._engine.pending_actions(), *pulling.pending_pulls(self._engine.cluster)]

    def snapshot(self) -> Snapshot:
        """Without the services' forecasts and baselines, which only `learned` has."""
        snapshot, histories = snapshot_of(self._engine.cluster), dict(self._engine.histories)
        return replace(snapshot, calendar=self.calendar(), histories=histories)

    def learned(self) -> Learned:
        return replace(
            learned_by(self._engine.cluster),
            forecasts=self._steering.forecasts(),
            baselines=self._colocation.baselines(self._engine),
        )

    def record(self, workload: int) -> WorkloadRecord | None:
        """An unfinished workload's record."""
        found = self._engine.cluster.workloads.get(workload)
        return record_of(found) if found else None

    def unfinished_among(self, ids: Iterable[int]) -> list[int]:
        return list(filter(self._engine.cluster.workloads.__contains__, ids))

    def dependents_of(self, ids: Iterable[int]) -> list[int]:
        """In order, the jobs that need any of those to succeed, directly or through others."""
        found, left = set[int](), list(ids)
        while left:
            for each in self._engine.dependents.get(id_ := left.pop(), ()):
                record = each.record
                is_doomed = not record.expects or id_ not in record.expects.may_fail
                if is_doomed and each.id not in found and not record.outcome:
                    found.add(each.id)
                    left.append(each.id)
        return sorted(found)

    def explain(
        self,
        workload: int,
        now: float,
        has_time: Callable[[], bool] = lambda: True,
        in_a_fork: bool = False,
    ) -> Explanation:
        """The search for a remedy and an estimate is given up once `has_time` says no.

        With `in_a_fork` the estimate is exact, but this core is of no use afterwards.
        """
        engine = self._at(now)
        if fleet := engine.cluster.fleets.get(workload):
            return explain_service(engine, fleet)
        found = engine.workload(workload)
        explanation = explain(engine, found, has_time)
        if explanation.reason.code == "running":
            add_shortage(explanation.reason, found, self._colocation.watches)
        # A copy would compare shares at once, so it would put that start too early.
        is_known = found.replicas or explanation.reason.code == "share_review"
        if not is_known and self.size <= _MAX_WORKLOADS_FORESEEN and has_time():
            now = engine.outbox.now
            core = self._to_play_on(now) if in_a_fork else self._copy(now)
            explanation.estimated_start = foresee_start(core, workload, now, has_time)
        return explanation

    def reason(self, workload: int, now: float) -> Reason:
        """The part of `explain` that is quick to work out."""
        engine = self._at(now)
        return explain(engine, engine.workload(workload), has_time=lambda: False).reason

    def left_under_limits(self) -> dict[str, dict[str, int]]:
        """By tenant and resource, in the core's units."""
        return allowances.left_under_limits(self._engine.cluster)

    def usage_of(self, job: Job) -> dict[str, int]:
        """The least that it would count against a limit, even if no node can hold it."""
        return allowances.usage_of_minimum(self._engine.cluster, job)

    def lacking_checkpoints(self) -> list[RunningJob]:
        """The running jobs that do not say whether they are resumable, and have yet to show it."""
        found: dict[int, RunningJob] = {}
        for replica in self._engine.cluster.attempts.values():
            record = replica.workload.record
            job = record.job
            is_known = job.resumable is not None or record.checkpointed_at is not None
            if not (is_known or record.online or record.guest or job.driver):
                if record.id not in found:
                    found[record.id] = RunningJob(record.id, job, record.submitted_at, set())
                found[record.id].nodes.add(replica.node.name)
        return list(found.values())

    def limited_in_silence(self) -> list[RunningJob]:
        """The running jobs that have a `max_silence`."""
        return silence.watched(self._engine)

    def lacking_terms(self) -> list[WorkloadRecord]:
        """The workloads that `SetTerms` has yet to name. Read the records, and keep none."""
        constraints = self._engine.cluster.constraints
        constraints.enforce(self._engine.cluster.workloads.values())
        return [workload.record for workload in constraints.unknown]

    def rehearse(self, message: inputs.Input, now: float) -> "tuple[Core, list[Event]]":
        """A core that has taken the input, and what it did, its victims exiting at once.

        Call it only in a fork, since that is most often this very core.
        """
        core = self._to_play_on(now)
        core.decide(now)
        core.accept(message, now)
        return core, play(core, now)

    def nodes(self) -> list[NodeStatus]:
        return status.node_statuses(self._engine.cluster)

    def health(self, node: str) -> NodeHealth:
        return status.health_of(self._engine, self._engine.cluster.node(node))

    def unwell_nodes(self) -> list[str]:
        return status.unwell_nodes(self._engine.cluster)

    def checked_nodes(self) -> list[CheckedNode]:
        return checks.checked_nodes(self._engine.cluster)

    def gpus_on(self, node: str) -> dict[str, tuple[int, ...]]:
        """The GPUs of each attempt on a node."""
        replicas = self._engine.cluster.node(node).replicas()
        return {replica.attempt: replica.gpus() for replica in replicas if replica.attempt}

    def gpus_set_aside(self) -> dict[str, list[int]]:
        """By node, the GPUs that are out of service and that an admin may want to reset."""
        return nodes.gpus_set_aside(self._engine.cluster)

    def reading(self, node: str) -> NodeReading | None:
        """The node's latest signals."""
        watch = self._colocation.watches.get(self._engine.cluster.node(node).name)
        return watch.reading if watch else None

    def tenants(self, with_root: bool = False) -> list[TenantStatus]:
        root, *others = status.tenant_statuses(self._engine.cluster)
        return [root, *others] if with_root else others

    def layout(self) -> Iterator[tuple[NodeStatus, list[Occupant]]]:
        """Who is on each node. The core may take inputs between one node and the next."""
        return status.layout(self._engine.cluster)

    def waiters(self, scope: str = "", most: int | None = None, skip: int = 0) -> list[Waiter]:
        waiters = status.waiters(self._engine.cluster, self._engine.outbox.now, scope, skip)
        return list(islice(waiters, most))

    def waiting_since(self) -> dict[str, list[float]]:
        """When each waiting job began to wait, by priority. It is far quicker than `waiters`."""
        return status.waiting_since(self._engine.cluster)

    def cautions(self) -> list[Reason]:
        """What the configuration allows, but its author may not have meant."""
        return cautions_of(self._engine.cluster)

    def services(self) -> list[ServiceRecord]:
        """Those that have not finished. Read the records, and keep none."""
        return [fleet.record for fleet in self._engine.cluster.fleets.values()]

    def service(self, id_: int) -> ServiceStatus | None:
        engine = self._engine
        if not (fleet := engine.cluster.fleets.get(id_)):
            return None
        watch = self._steering.watches.get(id_)
        members = members_of(fleet, watch.quotas if watch else {})
        gauge = self._steering.gauge(engine, fleet, fleet.census()[0])
        return ServiceStatus(fleet.record.copy(), fleet.service, members, gauge)

    def sessions(self, service: int, only: str | None = None) -> list[SessionStatus]:
        """All of a service's, or the one of that id."""
        fleet = self._engine.cluster.fleets.get(service)
        return sessions.sessions_of(fleet, only) if fleet else []

    def calendar(self) -> list[EventRecord]:
        return list(self._calendar.records.values())

    def event(self, name: str) -> EventRecord:
        return self._calendar.named(name)

    def propose(
        self, event: str, history: Callable[[int, float, float], Sequence[Gauge]], now: float
    ) -> list[Proposal]:
        """An event's next occurrence. `history` gives a service's gauges between two times."""
        return self._calendar.propose(self._at(now), event, history)

    def coming(self, event: str, now: float, until: float) -> list[tuple[int, Step]]:
        """Each service's part in an event's occurrences that are not over, and grow by then."""
        return self._calendar.coming(self._at(now), event, until)

    def begun(self, event: str, now: float) -> list[tuple[int, Step]]:
        """Each service's part in the occurrences of an event that have begun, oldest first."""
        return self._calendar.begun(self._at(now), event)

    def validate(self) -> None:
        """Recompute every index and check the rules. It holds after each `decide`."""
        validate(self._engine.cluster)
        for fleet in self._engine.cluster.fleets.values():
            check_listed(fleet)

    def _admit(self, engine: Engine, message: inputs.Apply | inputs.Welcome) -> None:
        mark = engine.cluster.mark()
        try:
            if isinstance(message, inputs.Apply):
                begun = self._rebuild if message.configuration else None
                self._rebuild = None if begun else self._rebuild
                self._engine, self._calendar = apply(engine, self._calendar, message, begun)
            else:
                external_pods.welcome(engine, message)
        except RefusedError:
            engine.cluster.roll_back(mark)
            raise

    def _at(self, now: float) -> Engine:
        """The engine, with its time moved up to `now`."""
        engine = self._engine
        if now > engine.now:
            engine.advance(now)
        return engine

    def _to_play_on(self, now: float) -> "Core":
        """A copy may hold other hardware, so it is used only where this one would wait for news."""
        is_waiting = self._rebuild or self._engine.cluster.constraints.in_force
        return self._copy(now) if is_waiting else self

    def _copy(self, now: float) -> "Core":
        """No back end tells a copy any node constraints, so it keeps the present ones."""
        copy = Core(self.snapshot(), now, self._calendar.epoch)
        platform_terms.carry_over(self._engine.cluster, copy._engine)
        nodes.recall_squeezes(copy._engine, self._engine.cluster)
        return copy
