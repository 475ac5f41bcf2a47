"""The engine for one configuration: inputs change the books, and `decide` acts on them."""

from collections.abc import Collection, Iterable
from math import inf, nextafter

from tidecell.engine.lifecycle.arrivals import Arrivals, peers_of
from tidecell.engine.lifecycle.colocation import Colocator
from tidecell.engine.lifecycle.departures import Departures, stop_of
from tidecell.engine.lifecycle.nodes import Health
from tidecell.engine.lifecycle.readiness import Readiness
from tidecell.engine.lifecycle.services import ServiceController
from tidecell.engine.lifecycle.waiting import Waiting
from tidecell.engine.lifecycle.windows import trim
from tidecell.engine.placement.admission import admit
from tidecell.engine.scheduling.cycle import Scheduler
from tidecell.engine.state.bookings import Booking, moments_of
from tidecell.engine.state.cluster import Cluster
from tidecell.engine.state.dirty import Dirty, Subject, Timer
from tidecell.engine.state.outbox import Outbox
from tidecell.engine.state.queues import Queue
from tidecell.engine.state.services import Fleet
from tidecell.engine.state.workloads import Replica, Workload
from tidecell.messages.actions import Action, Fetch
from tidecell.messages.inputs import Cause, Exited, Fetched, Submission
from tidecell.messages.reasons import Facts, Reason, RefusedError
from tidecell.messages.states import Outcome, Phase
from tidecell.specs.quantities import format_seconds


class Engine:
    def __init__(self, cluster: Cluster, now: float) -> None:
        self.cluster = cluster
        self.outbox = outbox = Outbox(now)
        self.dirty = dirty = Dirty()
        self.waiting = waiting = Waiting(cluster, dirty, outbox)
        self.departures = departures = Departures(cluster, dirty, outbox, waiting)
        self.arrivals = Arrivals(cluster, dirty, outbox, waiting, departures)
        self.readiness = Readiness(dirty, outbox, departures)
        self.services = services = ServiceController(cluster, dirty, outbox, waiting, departures)
        self.health = Health(cluster, dirty, outbox, waiting, departures, services)
        self.colocator = Colocator(cluster, dirty, outbox, waiting, departures)
        self._scheduler = Scheduler(cluster, dirty, outbox, waiting, self.arrivals, services)
        self._must_trim = False  # Use may be above a cap that a window no longer raises.

    def workload(self, id_: int) -> Workload:
        if id_ not in self.cluster.workloads:
            raise RefusedError(Reason("unknown_job", f"there is no unfinished job {id_}"))
        return self.cluster.workloads[id_]

    def submit(self, submissions: Iterable[Submission]) -> None:
        for workload in admit(self.cluster, submissions, self.outbox.now):
            workload.queue.observe(workload.shape)
            self.waiting.register(workload)
            self.outbox.tell(workload, "submitted")
            self.waiting.enqueue(workload)

    def cancel(self, id_: int) -> None:
        reason = Reason("cancelled", "it was cancelled")
        self.departures.end(self.workload(id_), Outcome.CANCELLED, reason)

    def started(self, attempt: str, address: str | None) -> None:
        replica = self.cluster.attempts.get(attempt)
        if replica and replica.phase is Phase.LAUNCHED:
            replica.phase, replica.address = Phase.RUNNING, address
            self.health.started(replica)
            self.waiting.set_state(replica.workload)

    def probed(self, attempt: str, answers: bool) -> None:
        replica = self.cluster.attempts.get(attempt)
        if replica and replica.phase is Phase.RUNNING:
            self.readiness.probed(replica.workload, answers)

    def service_changed(self, fleet: Fleet) -> None:
        """Its members may now be owed seats, or be ready at another time."""
        self.dirty.fleets[fleet] = None
        for member in fleet.members:
            self.dirty.set(self.outbox.now, Timer.READINESS, member)
            self.dirty.rebound |= {each.node: None for each in member.replicas if not each.cell}

    def book(self, bookings: list[Booking]) -> None:
        """Replace all bookings. Call it again whenever one begins or ends."""
        cluster, now = self.cluster, self.outbox.now
        cluster.moments = moments_of(cluster, bookings, now)
        present = next((m.bookings for m in cluster.moments if m.time <= now), {})
        for fleet in cluster.fleets.values():
            fleet.booked = present[fleet].replicas if fleet in present else 0
        self.wake_all()

    def open_windows(self, names: Collection[str]) -> None:
        for cap in self.cluster.timed_caps:
            cap.amounts = cap.amounts_in(names)
        self.wake_all()

    def exited(self, news: Exited) -> None:
        """A notice that comes twice, or for an attempt given up on, changes nothing."""
        if replica := self.cluster.attempts.get(news.attempt):
            self.health.exited(replica, news)

    def reconcile(self, alive: frozenset[str]) -> None:
        for attempt in [attempt for attempt in self.cluster.attempts if attempt not in alive]:
            self.exited(Exited(attempt, Cause.LOST, None))

    def set_paused(self, paused: bool) -> None:
        if paused != self.cluster.paused:
            self.cluster.paused = paused
            state = "paused" if paused else "resumed"
            self.outbox.notice(Reason(state, f"evictions are {state}"))
            self.dirty.fleets |= dict.fromkeys(self.cluster.fleets.values())
            self.wake_all()

    def hold_back(self, tenants: frozenset[str]) -> None:
        if tenants != self.cluster.over_budget:
            self.cluster.over_budget, self.outbox.conditions_changed = tenants, True
            for workload in self.cluster.workloads.values():
                if workload.is_batch and not workload.replicas:
                    self.waiting.enqueue(workload)

    def fetched(self, result: Fetched) -> None:
        caches, node = self.cluster.caches, self.cluster.nodes.get(result.node)
        if node and (node, result.dataset) in caches.fetching:
            del caches.fetching[node, result.dataset]
            facts: Facts = {"node": node.name, "dataset": result.dataset}
            if result.succeeded:
                caches.fill(node, result.dataset)
                self.outbox.notice(Reason("fetched", f"{node.name} caches {result.dataset}", facts))
            else:
                caches.failed[node, result.dataset] = None
                message = (
                    f"fetching {result.dataset} failed on {node.name}; jobs run there without it"
                )
                self.outbox.notice(Reason("fetch_failed", message, facts), alert=True)
            self.dirty.wake_pool(node.pool)

    def decide(self) -> None:
        dirty = self.dirty
        due = dirty.due(self.outbox.now)
        while True:
            for timer, subject in due:
                self._fire(timer, subject)
            self.health.review()
            may_evict = not (self.cluster.paused or self.cluster.constraints.are_stale)
            if self.health.draining and may_evict:
                self.health.drain()
            if self._must_trim and may_evict:
                self._must_trim = False
                for cap in self.cluster.timed_caps:
                    trim(cap, self.departures)
            self._scheduler.run()
            # After the decision, so that a job with `max_wait: 0` gets its one chance.
            expired = [self._expire(subject) for timer, subject in due if timer is Timer.MAX_WAIT]
            while dirty.reviews:
                self.waiting.review(dirty.reviews.popitem()[0])
            due = dirty.due(self.outbox.now)
            if not (due or any(expired) or dirty.shared):
                break
        if not self.cluster.constraints.are_stale:
            self.waiting.alert_of_urgent()
        if dirty.launches:
            self.arrivals.launch_ready()

    def pending_actions(self) -> list[Action]:
        """The actions that nothing has answered yet."""
        actions: list[Action] = []
        for workload in self.cluster.workloads.values():
            launched = [r for r in workload.replicas if r.phase is Phase.LAUNCHED]
            peers = peers_of(workload) if launched else {}
            actions += [self.arrivals.launch_of(replica, peers) for replica in launched]
            for replica in workload.leaving:
                grace = max(0.0, (replica.kill_at or 0.0) - self.outbox.now)
                # A job may never have been told, if the server died just then. If it was told,
                # its node keeps to the earlier deadline.
                actions.append(
                    stop_of(replica, grace if workload.fleet else replica.grace or grace)
                )
        caches = self.cluster.caches
        return actions + [Fetch(node.name, caches.specs[name]) for node, name in caches.fetching]

    def wake_all(self) -> None:
        self._must_trim = True
        for pool in self.cluster.pools.values():
            self.dirty.wake_pool(pool)

    def _fire(self, timer: Timer, subject: Subject) -> None:
        now = self.outbox.now
        if isinstance(subject, Queue):
            if subject.wake_at is not None and subject.wake_at <= now:
                subject.wake_at = None
                self.dirty.wake(subject)
        elif isinstance(subject, Replica):
            # An eviction that was refused leaves its timer behind.
            overdue = (subject.kill_at or 0.0) + self.cluster.settings.exit_timeout <= now
            if overdue and subject in subject.node.leaving:
                self.health.quarantine(subject)
        elif timer is Timer.READINESS:
            self.readiness.check(subject)
        elif timer is Timer.KEPT_OFF:
            self.colocator.let_back(subject)
        elif timer is Timer.PROMOTION:
            self.waiting.promote_if_due(subject)
        elif timer is Timer.TIME_LIMIT:
            runs, limit = subject.record.running_since is not None, subject.record.job.time_limit
            if runs and limit and subject.ends_at is not None and subject.ends_at <= now:
                self.departures.time_out(subject)

    def _expire(self, workload: Subject) -> bool:
        assert isinstance(workload, Workload)
        record = workload.record
        if record.outcome or record.started_at is not None or workload.replicas:
            return False
        if self.cluster.constraints.are_stale:
            # It has not had its chance yet.
            self.dirty.set(nextafter(self.outbox.now, inf), Timer.MAX_WAIT, workload)
            return False
        most = record.job.max_wait or 0.0
        message = f"it did not start within its max_wait of {format_seconds(most)}"
        self.departures.end(
            workload, Outcome.EXPIRED, Reason("max_wait", message, {"seconds": most})
        )
        return True
