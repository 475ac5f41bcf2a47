"""Taking back an eviction that a disruption budget refused."""

from collections import Counter

from tidecell.engine.engine import Engine
from tidecell.engine.lifecycle import queueing, stopping, transitions
from tidecell.engine.placement.inplace import has_mixed_segment
from tidecell.engine.scheduling.disruption_budgets import name_budget
from tidecell.engine.state import occupancy
from tidecell.engine.state.workloads import Replica, Workload
from tidecell.messages.inputs import Spared
from tidecell.messages.reasons import Reason, RefusedError
from tidecell.messages.states import Outcome, Phase


def undo_eviction(engine: Engine, spared: Spared) -> None:
    """The replicas keep their places. Whoever was waiting for those plans again."""
    found = (engine.cluster.attempts.get(attempt) for attempt in dict.fromkeys(spared.attempts))
    replicas = [replica for replica in found if replica and replica.phase is Phase.STOPPING]
    if len({replica.workload for replica in replicas}) > 1:
        raise RefusedError(Reason("bad_spared", "the replicas are of more than one workload"))
    if not (replicas and _may_go_on(replicas)):
        return
    workload = replicas[0].workload
    message = f"{name_budget(spared.budget, workload)} refused the eviction of {workload}"
    reason = Reason("budget", message, {"budget": spared.budget})
    nodes = {replica.node: None for replica in replicas}
    if not all(occupancy.fit(replicas, node, launched_only=True) for node in nodes):
        return
    for planner in [w for w in engine.dirty.launches if _counts_on(w, replicas)]:
        for replica in [r for r in planner.replicas if r.phase is Phase.PLACED]:
            if replica in planner.replicas:
                stopping.lose(engine, replica, reason)
    stopping.make_way(engine, replicas, reason)
    if not _may_go_on(replicas):
        return
    if workload.record.running_since is None:
        queueing.dequeue(engine, workload)
    transitions.reprieve(engine, workload, replicas)
    is_short = any(workload.spare(role, seats=True) < 0 for role in workload.shape.roles)
    if workload.has_seats and (is_short or has_mixed_segment(workload)):
        stopping.unseat_all(engine, workload, reason)
    engine.cluster.constraints.protect(workload, spared.budget)
    queueing.offer_growth(engine, workload)
    transitions.update_state(engine, workload)
    engine.outbox.tell(workload, "spared", reason, replicas=replicas)


def _may_go_on(replicas: list[Replica]) -> bool:
    """Whether eviction alone stopped them, and they are enough for their workload to run."""
    workload = replicas[0].workload
    evicted = (Outcome.PREEMPTED, Outcome.SHRUNK)
    if any(replica.outcome not in evicted for replica in replicas):
        return False
    if workload.record.outcome not in (None, Outcome.PREEMPTED) or workload.record.held:
        return False
    counts = Counter(replica.role for replica in {*replicas, *workload.replicas} if replica.attempt)
    if any(count > role.most for role, count in counts.items()):
        return False  # It has been made smaller since.
    places = {(replica.role, replica.index) for replica in replicas}
    is_whole = workload.record.guest or places.issuperset(workload.shape.minimum)
    return bool(is_whole) or workload.record.running_since is not None


def _counts_on(planner: Workload, replicas: list[Replica]) -> bool:
    """Whether it is to replace them, or to take their share of a limit."""
    awaits = planner.record.awaits
    return planner is replicas[0].workload or any(r.attempt in awaits for r in replicas)
