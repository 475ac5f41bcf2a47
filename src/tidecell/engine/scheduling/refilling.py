"""Finding new places for the replicas that a running gang needs for its minimum (rule 7).

That comes before any queue's turn, and may evict only what growth may. If there is no room, the
gang is stopped and waits for all of its minimum, unless the role can be done without.
"""

from tidecell.engine.lifecycle import queueing, setbacks, stopping
from tidecell.engine.lifecycle.context import Context
from tidecell.engine.scheduling.allocation import Allocation
from tidecell.engine.scheduling.settlement import settle
from tidecell.engine.state.cluster import Cluster
from tidecell.engine.state.plan import Plan
from tidecell.engine.state.requests import Role
from tidecell.engine.state.workloads import Wanted, Workload
from tidecell.messages.reasons import Reason
from tidecell.messages.states import Outcome
from tidecell.specs.quantities import plural


def refill_next(ctx: Context) -> None:
    """One role of the gang that ranks highest."""
    workload = min(ctx.dirty.vacancies, key=lambda each: (each.priority, each.id))
    if not (workload.record.setbacks and (vacant := workload.record.setbacks.vacant)):
        ctx.dirty.refilled(workload)
        return
    role = next(role for role in workload.shape.roles if role.name == vacant[0][0])
    indexes = setbacks.take_vacancies(workload, role)
    ctx.outbox.store(workload)
    if not _place(ctx, workload, tuple((role, index) for index in indexes)):
        _do_without(ctx, workload, role, indexes)
    queueing.offer_growth(ctx, workload)


def has_room(cluster: Cluster, workload: Workload, wanted: Wanted, now: float) -> bool:
    """Whether those could be placed now. Nothing is changed."""
    for seats in _ways(cluster, workload):
        made = Allocation(cluster, workload, wanted, plan := Plan(now), seats).make()
        plan.roll_back()
        if made:
            return True
    return False


def _ways(cluster: Cluster, workload: Workload) -> list[bool]:
    """Whether to ask for seats, in each attempt."""
    if workload.is_stuck:
        return []
    return [True] * workload.has_seats + [False] * (
        cluster.settings.lending and workload.may_borrow
    )


def _place(ctx: Context, workload: Workload, wanted: Wanted) -> bool:
    for seats in _ways(ctx.cluster, workload):
        allocation = Allocation(ctx.cluster, workload, wanted, Plan(ctx.now), seats)
        if settle(ctx, allocation, allocation.make()):
            if workload.has_seats and workload.spare(wanted[0][0], seats=True) < 0:
                reason = Reason("on_loan", "a replacement is on loan, so all of its minimum is")
                stopping.unseat_all(ctx, workload, reason)
            return True
    return False


def _do_without(ctx: Context, workload: Workload, role: Role, indexes: list[int]) -> None:
    message = f"there is no room for {plural(len(indexes), f'{role.name} replica')} of its minimum"
    reason = Reason("no_room", message, {"replicas": len(indexes)})
    others = (r for r in workload.replicas if setbacks.must_succeed(workload, r.role))
    if setbacks.policy_of(workload, role) == "ignore" and any(others):
        setbacks.give_up(workload, role, indexes)
        reason = Reason("ignored", f"{message}, so the job goes on without", reason.facts)
        ctx.outbox.tell(workload, "replica_lost", reason)
    else:
        stopping.stop(ctx, workload, Outcome.LOST, reason)
