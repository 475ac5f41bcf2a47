"""Taking back an eviction that a disruption budget refused."""

from tidecell.engine.engine import Engine
from tidecell.engine.scheduling.disruption_budgets import name_budget
from tidecell.engine.state import occupancy
from tidecell.engine.state.workloads import Replica, Workload
from tidecell.messages.events import StayChanged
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
    workload, outbox, departures = replicas[0].workload, engine.outbox, engine.departures
    message = f"{name_budget(spared.budget, workload)} refused the eviction of {workload}"
    reason = Reason("budget", message, {"budget": spared.budget})
    nodes = {replica.node: None for replica in replicas}
    if not all(occupancy.fit(replicas, node, launched_only=True) for node in nodes):
        return
    for planner in [w for w in engine.dirty.launches if _counts_on(w, replicas)]:
        for replica in [r for r in planner.replicas if r.phase is Phase.PLACED]:
            if replica in planner.replicas:
                departures.lose(replica, reason)
    departures.make_way(replicas, reason)
    if not _may_go_on(replicas):
        return
    _revive(engine, workload, replicas)
    for replica in replicas:
        departures.forget_leaver(replica)
        replica.phase, replica.outcome, replica.kill_at = Phase.RUNNING, None, None
        occupancy.occupy(replica, outbox.now)
        engine.dirty.rebound[replica.node] = engine.dirty.shared[replica.node] = None
        outbox.events.append(StayChanged(outbox.now, workload.public_id, replica.attempt, True))
    if workload.has_seats and any(workload.spare(r, seats=True) < 0 for r in workload.shape.roles):
        departures.unseat_all(workload, reason)
    engine.cluster.constraints.protect(workload, spared.budget)
    departures.offer_growth(workload)
    engine.waiting.set_state(workload)
    outbox.tell(workload, "spared", reason, replicas=replicas)


def _may_go_on(replicas: list[Replica]) -> bool:
    workload = replicas[0].workload
    evicted = (Outcome.PREEMPTED, Outcome.SHRUNK)
    if any(replica.outcome not in evicted for replica in replicas):
        return False
    if workload.record.outcome not in (None, Outcome.PREEMPTED):
        return False
    places = {(replica.role, replica.index) for replica in replicas}
    is_whole = workload.record.guest or places.issuperset(workload.shape.minimum)
    return bool(is_whole) or workload.record.running_since is not None


def _counts_on(planner: Workload, replicas: list[Replica]) -> bool:
    """Whether it is to replace them, or to take their share of a limit."""
    awaits = planner.record.awaits
    return planner is replicas[0].workload or any(r.attempt in awaits for r in replicas)


def _revive(engine: Engine, workload: Workload, replicas: list[Replica]) -> None:
    record, now = workload.record, engine.outbox.now
    spared = {(replica.role.name, replica.index) for replica in replicas}
    if record.running_since is not None:
        record.done = tuple(place for place in record.done if place not in spared)
        return
    if record.outcome is None:
        record.evictions = max(0, record.evictions - 1)
    elif fleet := workload.fleet:
        fleet.members[workload] = fleet.leaving.pop(workload)
        fleet.ended[:] = [each for each in fleet.ended if each is not workload]
        engine.dirty.fleets[fleet] = None
    # A guest goes on without the pods that were evicted.
    minimum = ((role.name, index) for role, index in workload.shape.minimum)
    record.done = tuple(place for place in minimum if place not in spared)
    # It never stopped, so it need not warm up again.
    began = min(now if r.launched_at is None else r.launched_at for r in replicas)
    record.running_since, record.run_time = began, max(0.0, record.run_time - (now - began))
    if record.started_at is None:
        record.started_at, record.starts = began, 1
    record.outcome = record.reason = None
    engine.waiting.dequeue(workload)
    engine.arrivals.start_clock(workload)
