"""Moving the fewest scattered P2 jobs or service replicas that clear a cell for a claimant."""

from collections.abc import Callable
from dataclasses import dataclass

from tidecell.engine.lifecycle.services import ServiceController
from tidecell.engine.placement.search import Spot
from tidecell.engine.preemption.policy import DefragmentPolicy
from tidecell.engine.scheduling.allocation import Allocation
from tidecell.engine.state.cluster import Cluster
from tidecell.engine.state.dirty import Dirty
from tidecell.engine.state.outbox import Outbox
from tidecell.engine.state.plan import Plan
from tidecell.engine.state.requests import P2
from tidecell.engine.state.workloads import Workload
from tidecell.messages.reasons import Reason
from tidecell.specs.quantities import plural

_MAX_TRIES = 4
_REST = 0.1  # Of `min_run_time`, after a search that found nothing: it looks at every seat.


@dataclass(slots=True)
class _Clearing:
    spots: list[Spot]
    leavers: list[Workload]  # Service replicas, which stay until their replacements are ready.


@dataclass(slots=True)
class _Rest:
    """A pause after a search that found nothing, with what that search knew."""

    until: float
    releases: int
    retry_at: float


class Defragmenter:
    def __init__(
        self,
        cluster: Cluster,
        dirty: Dirty,
        outbox: Outbox,
        services: ServiceController,
        settle: Callable[[Allocation, bool], bool],
    ) -> None:
        self._cluster = cluster
        self._dirty = dirty
        self._outbox = outbox
        self._services = services
        self._settle = settle
        self._clearings: dict[Workload, _Clearing] = {}
        self._rests: dict[Workload, _Rest] = {}

    def spots_being_cleared(self, workload: Workload) -> list[Spot] | None:
        for claimant, clearing in list(self._clearings.items()):
            if not claimant.line or not any(each.is_being_replaced for each in clearing.leavers):
                del self._clearings[claimant]
        return self._clearings[workload].spots if workload in self._clearings else None

    def start(self, workload: Workload) -> bool:
        """Whether it has seats now. If service replicas are in the way, it gets them later."""
        cluster, record = self._cluster, workload.record
        may_move = workload.priority <= P2 and workload.preempts and not cluster.paused
        if not (may_move and _is_scattered(workload)):
            return False
        policy = DefragmentPolicy(workload, cluster.settings, self._outbox.now)
        has_waited = policy.has_passed(record.waiting_since + cluster.settings.min_run_time)
        found = self._plan_moves_unless_resting(policy) if has_waited else None
        self._dirty.retry(workload.queue, policy.retry_at)
        if not found:
            return False
        allocation, movers = found
        leavers = [mover for mover in movers if mover.fleet]
        if workload.queue.pool.spec.mode == "observe":
            allocation.plan.roll_back()
            self._observe(workload, movers)
        elif leavers:
            allocation.plan.roll_back()
            self._replace(workload, _Clearing(allocation.spots, leavers))
        elif self._settle(allocation, True):
            for mover in movers:
                if mover.line:
                    again = self._allocation(mover, Plan(policy.now))
                    self._settle(again, again.make(evicting=False))
            return True
        return False

    def _allocation(self, workload: Workload, plan: Plan) -> Allocation:
        return Allocation(self._cluster, workload, workload.shape.minimum, plan, seats=True)

    def _plan_moves_unless_resting(
        self, policy: DefragmentPolicy
    ) -> tuple[Allocation, list[Workload]] | None:
        claimant, now = policy.claimant, policy.now
        top, rest = claimant.queue.top, self._rests.get(claimant)
        if rest and now < rest.until:
            # With nothing new to see, it asks for no second look.
            has_news = top.releases != rest.releases
            policy.retry_by(rest.until if has_news else max(rest.until, rest.retry_at))
            return None
        self._rests = {other: each for other, each in self._rests.items() if now < each.until}
        if not (found := self._plan_moves(policy)):
            until = now + _REST * self._cluster.settings.min_run_time
            self._rests[claimant] = _Rest(until, top.releases, policy.retry_at)
        return found

    def _plan_moves(self, policy: DefragmentPolicy) -> tuple[Allocation, list[Workload]] | None:
        """A claim that seats the claimant, and those it stops. Each has room to start again.

        It is left in the books without their new places, which they then claim as usual.
        """
        for _ in range(_MAX_TRIES):
            plan = Plan(policy.now)
            allocation = self._allocation(policy.claimant, plan)
            if not allocation.make(policy=policy):
                return None
            movers = [v.workload for v in plan.victims if plan.causes[v] == "defragment"]
            movers.sort(key=lambda mover: -mover.shape.gpu)
            mark = plan.mark()
            lost = (m for m in movers if not self._allocation(m, plan).make(evicting=False))
            stranded = next(lost, None)
            plan.roll_back(mark if stranded is None else 0)
            if stranded is None:
                return allocation, movers
            policy.immovable.add(stranded)
        return None

    def _replace(self, claimant: Workload, clearing: _Clearing) -> None:
        """Start every replacement, away from the cells to be cleared, or none."""

        def place(new: Workload, plan: Plan) -> Allocation | None:
            allocation = self._allocation(new, plan)
            allocation.bar(spot.space for spot in clearing.spots)
            return allocation if allocation.make(evicting=False) else None

        trial = Plan(self._outbox.now)
        fits = all(place(self._services.replacement_for(old), trial) for old in clearing.leavers)
        trial.roll_back()
        if not fits:
            return
        message = f"a replica is moved to clear room in one piece for {claimant}"
        reason = Reason("defragment", message, {"claimant": claimant.public_id})
        for old in clearing.leavers:
            new = self._services.replacement_for(old)
            self._services.enrol(new, reason)
            if allocation := place(new, Plan(self._outbox.now)):
                self._settle(allocation, True)
        self._clearings[claimant] = clearing

    def _observe(self, workload: Workload, movers: list[Workload]) -> None:
        names = ", ".join(mover.mention(mover.record.job.name) for mover in movers)
        message = f"defragmentation would start it by moving {plural(len(movers), 'job')}: {names}"
        reason = Reason("would_defragment", message, {"jobs": len(movers)})
        if workload.record.observed != reason:
            workload.record.observed = reason
            self._outbox.tell(workload, "observed", reason)


def _is_scattered(workload: Workload) -> bool:
    """Whether there is enough free GPU in its commons, if only it were together."""
    groups = (group for index in workload.queue.indexes for group in index.groups.items())
    return 0 < workload.shape.gpu <= sum(room.gpu * len(members) for room, members in groups)
