"""The engine for one configuration: inputs change its state, and `decide` acts on them."""

from collections.abc import Collection, Iterable

from tidecell.engine.lifecycle import (
    arrays,
    colocation,
    deferrals,
    draining,
    exits,
    holding,
    launching,
    nodes,
    queueing,
    readiness,
    sessions,
    stopping,
    transitions,
    windows,
)
from tidecell.engine.lifecycle.context import Context
from tidecell.engine.placement.admission import admit
from tidecell.engine.scheduling import arrivals
from tidecell.engine.scheduling.cycle import Scheduler
from tidecell.engine.state.bookings import Booking, moments_of
from tidecell.engine.state.cluster import Cluster
from tidecell.engine.state.dirty import Subject, Timer
from tidecell.engine.state.queues import Queue
from tidecell.engine.state.services import Fleet
from tidecell.engine.state.workloads import Replica, Workload
from tidecell.messages.actions import Action
from tidecell.messages.inputs import Submission
from tidecell.messages.reasons import Reason, RefusedError
from tidecell.messages.states import Outcome, Phase


class Engine(Context):
    """A context with a scheduler and timers, and the inputs that concern no single module."""

    def __init__(self, cluster: Cluster, now: float) -> None:
        super().__init__(cluster, now)
        self._scheduler = Scheduler(self)
        self._must_trim = False  # Use may be above a cap that a window no longer raises.

    def workload(self, id_: int) -> Workload:
        if id_ not in self.cluster.workloads:
            raise RefusedError(Reason("unknown_job", f"there is no unfinished job {id_}"))
        return self.cluster.workloads[id_]

    def submit(self, submissions: Iterable[Submission]) -> None:
        for workload in admit(self.cluster, submissions, self.now):
            workload.queue.observe(workload.shape)
            transitions.enter(self, workload)
            self.outbox.tell(workload, "submitted")
            arrivals.receive(self, workload)

    def cancel(self, id_: int, reason: Reason | None = None) -> None:
        reason = reason or Reason("cancelled", "it was cancelled")
        stopping.end(self, self.workload(id_), Outcome.CANCELLED, reason)

    def note_checkpoint(self, id_: int) -> None:
        workload = self.cluster.workloads.get(id_)
        if not workload or workload.record.checkpointed_at is not None:
            return
        was_resumable = workload.is_resumable
        workload.record.checkpointed_at = self.now
        self.outbox.store(workload)
        if workload.replicas and workload.is_resumable and not was_resumable:
            self.dirty.became_evictable(workload)

    def service_changed(self, fleet: Fleet) -> None:
        """Its members may now be owed seats, or be ready at another time."""
        self.dirty.reconcile(fleet)
        for member in fleet.members:
            self.dirty.set(self.now, Timer.READINESS, member)
            for replica in member.replicas:
                if not replica.cell:
                    self.dirty.offer_seats(replica.node)

    def book(self, bookings: list[Booking]) -> None:
        """Replace all bookings. Call it again whenever one begins or ends."""
        cluster, now = self.cluster, self.now
        cluster.moments = moments_of(cluster, bookings, now)
        present = next((m.bookings for m in cluster.moments if m.time <= now), {})
        for fleet in cluster.fleets.values():
            fleet.booked = present[fleet].replicas if fleet in present else 0
        self.wake_all()

    def open_windows(self, names: Collection[str]) -> None:
        for cap in self.cluster.timed_caps:
            cap.amounts = cap.amounts_in(names)
        self.wake_all()

    def reconcile(self, alive: frozenset[str]) -> None:
        """Give up on the attempts that the back end does not have."""
        for attempt in [attempt for attempt in self.cluster.attempts if attempt not in alive]:
            exits.give_up(self, attempt)

    def set_paused(self, paused: bool) -> None:
        if paused != self.cluster.paused:
            self.cluster.paused = paused
            state = "paused" if paused else "resumed"
            self.outbox.notice(Reason(state, f"evictions are {state}"))
            for fleet in self.cluster.fleets.values():
                self.dirty.reconcile(fleet)
            self.wake_all()

    def hold_back(self, tenants: frozenset[str]) -> None:
        """Keep the new batch jobs of tenants that have spent their budgets out of the queues."""
        if tenants != self.cluster.over_budget:
            self.cluster.over_budget = tenants
            self.outbox.store_conditions()
            for workload in self.cluster.workloads.values():
                if workload.is_batch and not workload.replicas:
                    queueing.enqueue(self, workload)

    def decide(self) -> None:
        """Fire timers, free what must be freed and schedule, until all is settled. Then launch."""
        dirty = self.dirty
        while True:
            due = self._fire_timers() if dirty.next_time <= self.now else ()
            if dirty.shared or dirty.damaged or dirty.squeezed:
                nodes.review(self)
            if self.draining or self._must_trim:
                self._clear_out()
            if dirty.arrays:
                self._give_turns()
            self._scheduler.run()
            expired = due and self._expire(due)
            while dirty.reviews:
                queueing.review(self, dirty.reviews.popitem()[0])
            if not (expired or dirty.shared or dirty.arrays or dirty.next_time <= self.now):
                break
        if dirty.urgent and not self.cluster.constraints.are_stale:
            queueing.alert_of_urgent(self)
        if dirty.launches:
            launching.launch_ready(self)

    def pending_actions(self) -> list[Action]:
        """The actions that nothing has answered yet."""
        actions: list[Action] = []
        for workload in self.cluster.workloads.values():
            launched = [r for r in workload.replicas if r.phase is Phase.LAUNCHED]
            peers = launching.peers_of(workload) if launched else {}
            actions += [launching.launch_of(self, replica, peers) for replica in launched]
            if workload.record.limit_changed:
                actions += launching.limits_of(workload, self.now)
            for replica in workload.leaving:
                if workload.has_sessions and stopping.waits_for_sessions(replica.outcome):
                    continue
                left = max(0.0, (replica.kill_at or 0.0) - self.now)
                # A job may never have been told, if the server died just then. If it was told,
                # its node keeps to the earlier deadline.
                grace = left if workload.fleet else replica.grace or left
                actions.append(stopping.stop_of(replica, grace))
        caches = self.cluster.caches
        return actions + [caches.fetch_of(node, name) for node, name in caches.fetching]

    def wake_all(self) -> None:
        """Have the next decision try every queue, and check every limit that has a window."""
        self._must_trim = True
        for workload in self.dirty.launches:
            transitions.arm_time_limit(self, workload)
        for pool in self.cluster.pools.values():
            holding.release_all(self, pool)
            self.dirty.start_afresh(pool)

    def _fire_timers(self) -> list[tuple[Timer, Subject]]:
        due = self.dirty.due(self.now)
        for timer, subject in due:
            self._fire(timer, subject)
        return due

    def _give_turns(self) -> None:
        for workload in arrays.give_turns(self):
            transitions.begin_waiting(self, workload)
            queueing.enqueue(self, workload)

    def _clear_out(self) -> None:
        """Evict from draining nodes, and what is above a cap that a window no longer raises."""
        if self.cluster.paused or self.cluster.constraints.are_stale:
            return
        if self.draining:
            draining.drain(self)
        if self._must_trim:
            self._must_trim = False
            for cap in self.cluster.timed_caps:
                windows.trim(self, cap)

    def _expire(self, due: Iterable[tuple[Timer, Subject]]) -> bool:
        """Jobs expire after the cycle, so that a job with `max_wait: 0` gets its one chance."""
        expired = False
        for timer, subject in due:
            if timer is Timer.MAX_WAIT and isinstance(subject, Workload):
                expired |= stopping.expire(self, subject)
        return expired

    def _fire(self, timer: Timer, subject: Subject) -> None:
        """MAX_WAIT is handled after the cycle, and BACK_OFF has only to cause a decision."""
        now = self.now
        if isinstance(subject, Queue):
            if subject.wake_at is not None and subject.wake_at <= now:
                subject.wake_at = None
                self.dirty.nudge(subject)
        elif isinstance(subject, Replica):
            # An eviction that was refused leaves its timer behind.
            overdue = (subject.kill_at or 0.0) + self.cluster.settings.exit_timeout <= now
            if overdue and subject in subject.node.leaving:
                exits.quarantine(self, subject)
        elif timer is Timer.READINESS:
            readiness.check(self, subject)
        elif timer is Timer.SESSION:
            sessions.expire(self, subject)
        elif timer is Timer.KEPT_OFF:
            colocation.let_back(self, subject)
        elif timer is Timer.NEWCOMERS:
            transitions.note_newcomers(self, subject)
            self.dirty.became_evictable(subject)
        elif timer is Timer.DEFERRAL:
            deferrals.review(self, subject)
        elif timer is Timer.PROMOTION:
            queueing.promote_if_due(self, subject)
        elif timer is Timer.TIME_LIMIT:
            runs, limit = subject.record.running_since is not None, subject.record.job.time_limit
            if runs and limit and subject.ends_at is not None and subject.ends_at <= now:
                stopping.time_out(self, subject)
