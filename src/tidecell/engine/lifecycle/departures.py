"""Taking replicas out of the books, and stopping, shrinking or ending their workloads."""

from bisect import bisect_left
from collections.abc import Sequence

from tidecell.engine.lifecycle.waiting import Waiting
from tidecell.engine.state import occupancy
from tidecell.engine.state.cluster import Cluster
from tidecell.engine.state.dirty import Dirty, Timer
from tidecell.engine.state.eviction_cost import Victim
from tidecell.engine.state.outbox import Outbox
from tidecell.engine.state.requests import P3, Role
from tidecell.engine.state.workloads import MAX_BOUNCES, Replica, Workload
from tidecell.messages.actions import Stop
from tidecell.messages.events import StayChanged
from tidecell.messages.reasons import Reason
from tidecell.messages.states import FINAL_STATE, Outcome, Phase
from tidecell.specs.quantities import format_seconds


class Departures:
    def __init__(self, cluster: Cluster, dirty: Dirty, outbox: Outbox, waiting: Waiting) -> None:
        self._cluster = cluster
        self._dirty = dirty
        self._outbox = outbox
        self._waiting = waiting

    def release(self, replica: Replica) -> None:
        """Take a replica out of the books."""
        cell = replica.cell
        occupancy.vacate(replica, self._outbox.now)
        replica.cell = None
        self._dirty.freed(replica.node, cell)
        if cell and occupancy.is_releasable(cell):
            cell.unbind()
        self.relieve_caps(replica.workload)

    def relieve_caps(self, workload: Workload) -> None:
        for cap in workload.caps:
            self._waiting.relieve(cap.stalled)

    def dismiss(self, replica: Replica, outcome: Outcome, grace: float) -> None:
        """Have a released replica exit. Its hardware is not free until it has."""
        if replica.phase is Phase.PLACED:
            return
        replica.phase, replica.outcome = Phase.STOPPING, outcome
        replica.kill_at, replica.grace = self._outbox.now + grace, grace
        self.await_exit(replica)
        self._outbox.actions.append(stop_of(replica, grace))

    def await_exit(self, replica: Replica) -> None:
        assert replica.kill_at is not None
        node = replica.node
        node.leaving[replica] = replica.workload.leaving[replica] = node.stock.stale[node] = None
        self._dirty.set(replica.kill_at + self._cluster.settings.exit_timeout, Timer.EXIT, replica)

    def shrunk(
        self,
        workload: Workload,
        replicas: Sequence[Replica],
        reason: Reason,
        outcome: Outcome = Outcome.SHRUNK,
    ) -> None:
        """Note that a gang goes on without some released replicas."""
        launched = [replica for replica in replicas if replica.launched_at is not None]
        if not workload.replicas:
            if launched and not workload.record.guest:
                # The others have finished, but the work of these is undone.
                why = Outcome.PREEMPTED if outcome is Outcome.SHRUNK else outcome
                self.stop(workload, why, reason, launched)
            else:
                self.end(workload, Outcome.SUCCEEDED)
            return
        if launched:
            workload.record.cut_short |= any(_is_irreplaceable(replica) for replica in launched)
            at = self._outbox.now if workload.exited_at is None else workload.exited_at
            times = dict(workload.record.shrank_at)
            for name in {replica.role.name for replica in launched if _must_succeed(replica)}:
                times[name] = max(at, times.get(name, at))
            workload.record.shrank_at = tuple(sorted(times.items()))
            workload.record.resized_at, workload.record.reason = self._outbox.now, reason
            self._outbox.tell(workload, "shrank", reason, outcome, launched)
        if not workload.loans:
            workload.queue.remove(workload)
        self.offer_growth(workload)
        self._waiting.set_state(workload)

    def offer_growth(self, workload: Workload) -> None:
        if workload.shape.elastic and workload.can_grow:
            workload.queue.growing[workload] = None
            workload.queue.announce()
            self._dirty.wake(workload.queue)

    def stop(
        self,
        workload: Workload,
        outcome: Outcome,
        reason: Reason,
        gone: Sequence[Replica] = (),
        grace: float | None = None,
        resumable: bool = False,
    ) -> None:
        """Stop a whole gang, and queue it again. P3 is not resumed, if it really ran.

        `gone` are replicas of it that were already released.
        """
        record, now = workload.record, self._outbox.now
        # A start that is withdrawn in the same instant never happened.
        withdrawn = record.running_since == now and outcome is Outcome.PREEMPTED
        ran = record.running_since is not None and not withdrawn
        # A guest's pod cannot move. A service's new member need not wait for this one to exit.
        for_good = (record.running_since is not None) if record.guest else bool(workload.fleet)
        if for_good or (workload.priority == P3 and ran and not resumable):
            self.end(workload, outcome, reason, grace)
            return
        if withdrawn:
            record.starts -= 1
            record.started_at = record.started_at if record.starts else None
        workload.bounces = workload.bounces + 1 if workload.bounced_at == now else 1
        workload.bounced_at = now
        if workload.bounces == MAX_BOUNCES:
            message = f"{workload} lost its place {MAX_BOUNCES} times at once: {reason}"
            self._outbox.notice(Reason("unsettled", message, {"job": workload.id}), alert=True)
        replicas = [*gone, *workload.replicas]
        self._halt(workload, outcome, grace)
        record.evictions += ran and outcome is not Outcome.FAILED
        record.reason, record.waiting_since = reason, now
        self._outbox.tell(workload, "stopped", reason, outcome, replicas)
        self._waiting.enqueue(workload)
        self._waiting.set_state(workload)
        if record.started_at is None and record.job.max_wait is not None:
            self._dirty.set(record.submitted_at + record.job.max_wait, Timer.MAX_WAIT, workload)

    def end(
        self,
        workload: Workload,
        outcome: Outcome,
        reason: Reason | None = None,
        grace: float | None = None,
    ) -> None:
        """End a workload for good. It finishes once its last replica has exited."""
        record = workload.record
        if record.outcome is None:
            record.outcome, record.reason = outcome, reason
            self._halt(workload, outcome, grace)
            if fleet := workload.fleet:
                fleet.leaving[workload] = fleet.members.pop(workload)
                fleet.ended.append(workload)
                self._dirty.fleets[fleet] = None
            self.finish_if_gone(workload)

    def time_out(self, workload: Workload) -> None:
        limit = workload.record.job.time_limit or 0.0
        message = f"it reached its time limit of {format_seconds(limit)}"
        self.end(workload, Outcome.TIMED_OUT, Reason("time_limit", message, {"seconds": limit}))

    def remove(self, victim: Victim, reason: Reason) -> None:
        """Stop or shrink someone for no claimant's sake, unless it has already gone."""
        workload = victim.workload
        if not any(replica in workload.replicas for replica in victim.replicas):
            return
        if victim.stops:
            self.stop(workload, Outcome.PREEMPTED, reason)
        else:
            self.release(victim.replicas[0])
            self.dismiss(victim.replicas[0], Outcome.SHRUNK, workload.record.job.grace)
            self.shrunk(workload, victim.replicas, reason)

    def lose(
        self, replica: Replica, reason: Reason, resumable: bool = False, kill: bool = False
    ) -> None:
        """A replica is lost through no fault of its own. The gang keeps its minimum or nothing."""
        workload, role = replica.workload, replica.role
        seated = replica.cell is not None
        spare = workload.spare(role, seated) > 0
        # A replica on loan can stand in for a lost seat, but the minimum is then all loans.
        stands_in = not spare and seated and workload.may_borrow and workload.spare(role, False) > 0
        self.release(replica)
        if kill:
            self.dismiss(replica, Outcome.LOST, 0.0)
        # Replicas that have yet to launch keep no gang alive.
        runs = workload.record.running_since is None or _runs_enough(workload, role)
        if not ((spare or stands_in) and runs):
            self.stop(workload, Outcome.LOST, reason, [replica], resumable=resumable)
            return
        if stands_in:
            self.unseat_all(workload, reason)
        self.shrunk(workload, [replica], reason, Outcome.LOST)

    def make_way(self, replicas: Sequence[Replica], reason: Reason) -> None:
        """For replicas that run whatever the books say, withdraw those placed where they are."""
        for node in dict.fromkeys(replica.node for replica in replicas):
            for other in reversed([r for r in node.replicas() if r.phase is Phase.PLACED]):
                if other in other.workload.replicas and not occupancy.fit(replicas, node):
                    self.lose(other, reason)

    def forget_leaver(self, replica: Replica) -> None:
        node, workload = replica.node, replica.workload
        node.leaving.pop(replica, None)
        node.stock.stale[node] = None
        del workload.leaving[replica]

    def unseat_all(self, workload: Workload, reason: Reason) -> None:
        now = self._outbox.now
        for replica in [replica for replica in workload.replicas if replica.cell]:
            cell = replica.cell
            assert cell
            occupancy.reseat(replica, None, now)
            self._dirty.freed(replica.node, cell)
            if occupancy.is_releasable(cell):
                cell.unbind()
            if replica.launched_at is not None:
                self._outbox.events.append(
                    StayChanged(now, workload.public_id, replica.attempt, True)
                )
        self._outbox.tell(workload, "unseated", reason)

    def finish_if_gone(self, first: Workload) -> None:
        # A list, not recursion, since a chain of dependencies can be long.
        ending = [first]
        for workload in ending:
            record = workload.record
            assert record.outcome
            if workload.leaving:
                self._waiting.set_state(workload)
                continue
            record.finished_at = (
                self._outbox.now if workload.exited_at is None else workload.last_exit
            )
            self._waiting.set_state(workload, FINAL_STATE[record.outcome])
            self._waiting.unregister(workload)
            self._outbox.tell(workload, "finished", record.reason, record.outcome)
            for dependent in self._waiting.dependents.pop(workload.id, ()):
                if not dependent.record.outcome and not self._unblock(dependent, workload):
                    ending.append(dependent)

    def _halt(self, workload: Workload, outcome: Outcome, grace: float | None) -> None:
        record, queue = workload.record, workload.queue
        fleet, member = workload.fleet, record.member
        if fleet and member and member.was_ready and outcome is Outcome.CANCELLED:
            # Nobody is evicting it, so its requests have all the time that they are allowed.
            service = fleet.service
            grace = record.job.grace + service.drain + (service.timeout if service.gateway else 0)
        for replica in list(workload.replicas):
            self.release(replica)
            self.dismiss(replica, outcome, record.job.grace if grace is None else grace)
        if workload.shape.most > 1 and record.running_since is not None:
            stopped = (r for r in workload.leaving if r.outcome is outcome and _must_succeed(r))
            record.unfinished = (
                () if record.cut_short else tuple(sorted(r.attempt for r in stopped))
            )
        if record.running_since is not None:
            end = self._outbox.now if workload.exited_at is None else workload.last_exit
            if outcome is Outcome.TIMED_OUT and workload.ends_at is not None:
                end = min(end, workload.ends_at)
            workload.halted_at = max(end, record.running_since)
            record.run_time += workload.halted_at - record.running_since
        record.running_since = record.resized_at = None
        record.done = record.awaits = ()
        record.cut_short = False
        if workload.ends_at is not None:
            ends = queue.pool.ends
            del ends[bisect_left(ends, (workload.ends_at, workload.id))]
            workload.ends_at = None
        self._waiting.dequeue(workload)
        queue.growing.pop(workload, None)
        self._dirty.launches.pop(workload, None)

    def _unblock(self, dependent: Workload, finished: Workload) -> bool:
        """Returns False if it can never run now, and so must finish too."""
        record = dependent.record
        if finished.record.outcome is Outcome.SUCCEEDED:
            record.after = tuple(other for other in record.after if other != finished.id)
            record.waiting_since = self._outbox.now
            self._waiting.enqueue(dependent)
            self._outbox.changed[dependent] = None
            return True
        message = (
            f"it runs after {finished.mention(finished.record.job.name)}, which did not succeed"
        )
        record.outcome = Outcome.CANCELLED
        record.reason = Reason("dependency_failed", message, {"job": finished.id})
        return False


def stop_of(replica: Replica, grace: float) -> Stop:
    fleet, member = replica.workload.fleet, replica.workload.record.member
    drain = fleet.service.drain if fleet and member and member.was_ready else None
    return Stop(replica.attempt, replica.node.name, grace, drain, replica.workload.record.job.grace)


def _is_irreplaceable(replica: Replica) -> bool:
    """Once a replica of its role has finished, the rest can no longer share its work out anew."""
    done = replica.workload.record.done
    return _must_succeed(replica) and any(name == replica.role.name for name, _ in done)


def _must_succeed(replica: Replica) -> bool:
    return replica.role.leader or not any(role.leader for role in replica.workload.shape.roles)


def _runs_enough(workload: Workload, role: Role) -> bool:
    running = sum(r.role is role and r.launched_at is not None for r in workload.replicas)
    return running + sum(name == role.name for name, _ in workload.record.done) >= role.fewest
