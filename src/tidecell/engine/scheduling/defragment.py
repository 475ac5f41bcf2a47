"""Moving scattered work to clear a cell for a workload that has waited, though enough is free.

The workload is allocated as if it could evict movable P2 jobs and service replicas. The plan stands
only if each of those then fits elsewhere; one that does not is ruled out, and the search repeats.
Jobs are stopped and placed again at once. A service replica is first replaced, and the cleared
cells are held for the workload meanwhile.
"""

from dataclasses import dataclass

from tidecell.engine.lifecycle import services
from tidecell.engine.lifecycle.context import Context
from tidecell.engine.placement.search import Spot
from tidecell.engine.preemption.policy import DefragmentPolicy
from tidecell.engine.scheduling.allocation import Allocation
from tidecell.engine.scheduling.settlement import settle
from tidecell.engine.state.plan import EvictionCause, Plan
from tidecell.engine.state.queues import Holder, Rest
from tidecell.engine.state.requests import P2
from tidecell.engine.state.workloads import Workload
from tidecell.messages.reasons import Reason
from tidecell.specs.quantities import plural

_MAX_TRIES = 4
_REST = 0.1  # A search scans every seat, so a futile one pauses for this part of the wait so far.


@dataclass(slots=True)
class _Clearing:
    """Space that a workload will have once some service replicas have moved."""

    spots: list[Spot]
    leavers: list[Workload]  # Service replicas, which stay until their replacements are ready.


class Defragmenter:
    """Plans and starts moves, and remembers those that are under way."""

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._clearings: dict[Workload, _Clearing] = {}

    def spots_being_cleared(self, workload: Workload) -> list[Spot] | None:
        for claimant, clearing in list(self._clearings.items()):
            if not claimant.line or not any(each.is_being_replaced for each in clearing.leavers):
                del self._clearings[claimant]
        return self._clearings[workload].spots if workload in self._clearings else None

    def start(self, holder: Holder) -> bool:
        """Whether it has seats now. If service replicas are in the way, it gets them later."""
        workload = holder.workload
        cluster, record = self._ctx.cluster, workload.record
        if not _may_defragment(self._ctx, workload):
            return False
        policy = DefragmentPolicy(workload, cluster.settings, self._ctx.now)
        has_waited = policy.has_passed(record.waiting_since + cluster.settings.min_run_time)
        found = self._plan_moves_unless_resting(holder, policy) if has_waited else None
        holder.retry_at = policy.retry_at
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
        elif settle(self._ctx, allocation, True):
            for mover in movers:
                if mover.line:
                    again = self._allocation(mover, Plan(policy.now))
                    settle(self._ctx, again, again.make(evicting=False))
            return True
        return False

    def _allocation(self, workload: Workload, plan: Plan) -> Allocation:
        cluster, wanted = self._ctx.cluster, workload.shape.minimum
        allocation = Allocation(cluster, workload, wanted, plan, seats=True)
        if holder := workload.queue.holders.get(workload):
            allocation.lift(holder)
        return allocation

    def _plan_moves_unless_resting(
        self, holder: Holder, policy: DefragmentPolicy
    ) -> tuple[Allocation, list[Workload]] | None:
        claimant, now = policy.claimant, policy.now
        top, rest = claimant.queue.top, holder.rest
        if now < rest.until:
            # If no seat has been freed since, a new search would find nothing until `retry_at`.
            has_news = top.releases != rest.releases
            policy.retry_by(rest.until if has_news else max(rest.until, rest.retry_at))
            return None
        if not (found := self._plan_moves(policy)):
            waited = now - claimant.record.waiting_since
            until = now + min(_REST * waited, self._ctx.cluster.settings.min_run_time)
            holder.rest = Rest(until, top.releases, policy.retry_at)
        return found

    def _plan_moves(self, policy: DefragmentPolicy) -> tuple[Allocation, list[Workload]] | None:
        """An allocation that seats the claimant, and those that it stops, who all fit elsewhere.

        Its plan is left applied, but without their new places, which they then get as usual.
        """
        for _ in range(_MAX_TRIES):
            plan = Plan(policy.now)
            allocation = self._allocation(policy.claimant, plan)
            if not allocation.make(policy=policy):
                plan.roll_back()
                return None
            moved = (v for v in plan.victims if plan.causes[v] is EvictionCause.DEFRAGMENT)
            movers = [victim.workload for victim in moved]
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

        trial = Plan(self._ctx.now)
        fits = all(
            place(services.replacement_for(self._ctx, old), trial) for old in clearing.leavers
        )
        trial.roll_back()
        if not fits:
            return
        message = f"a replica is moved to clear room in one piece for {claimant}"
        reason = Reason("defragment", message, {"claimant": claimant.public_id})
        for old in clearing.leavers:
            new = services.replacement_for(self._ctx, old)
            services.enrol(self._ctx, new, reason)
            if allocation := place(new, Plan(self._ctx.now)):
                settle(self._ctx, allocation, True)
        self._clearings[claimant] = clearing

    def _observe(self, workload: Workload, movers: list[Workload]) -> None:
        names = ", ".join(mover.mention(mover.record.job.name) for mover in movers)
        message = f"defragmentation would start it by moving {plural(len(movers), 'job')}: {names}"
        reason = Reason("would_defragment", message, {"jobs": len(movers)})
        if workload.record.observed != reason:
            workload.record.observed = reason
            self._ctx.outbox.tell(workload, "observed", reason)


def is_worth_a_search(ctx: Context, holder: Holder) -> bool:
    """Seats have been freed. If it is too early to search, the holder gets a turn later."""
    workload = holder.workload
    due = max(holder.rest.until, workload.record.waiting_since + ctx.cluster.settings.min_run_time)
    if holder.retry_at <= due or not _may_defragment(ctx, workload):
        return False
    if due > ctx.now:
        holder.retry_at = due
        ctx.dirty.retry(workload.queue, due)
    return due <= ctx.now


def _may_defragment(ctx: Context, workload: Workload) -> bool:
    may_move = workload.priority <= P2 and workload.preempts and not ctx.cluster.paused
    return may_move and _is_scattered(workload)


def _is_scattered(workload: Workload) -> bool:
    """Whether there is enough free GPU in its commons, if only it were together."""
    free = sum([hold.demand.gpu for hold in workload.holds])
    for index in workload.queue.indexes:
        free += sum([room.gpu * len(each) for room, each in index.groups.items()])
    return 0 < workload.shape.gpu <= free
