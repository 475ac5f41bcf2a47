"""Disruption budgets: taking back an eviction that one refused, and telling whom one holds up."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tidecell.engine import occupancy
from tidecell.engine.claims import Claim
from tidecell.engine.cluster import Cluster
from tidecell.engine.nodes import Node
from tidecell.engine.plan import Plan
from tidecell.engine.rooms import Room
from tidecell.engine.workloads import Replica, Workload
from tidecell.messages.events import StayChanged
from tidecell.messages.inputs import Spared
from tidecell.messages.reasons import Reason
from tidecell.messages.states import Outcome, Phase

if TYPE_CHECKING:
    from tidecell.engine.engine import Engine


def holding_up(cluster: Cluster, workload: Workload, now: float) -> Reason | None:
    """Why it has no seats, if it would have them but for budgets."""
    if not (cluster.fences.budgeted and workload.queue.chain):
        return None
    claim = Claim(cluster, workload, workload.shape.minimum, Plan(now), seats=True)
    workload.queue.pool.heeds_budgets = False
    try:
        victims = [victim.workload for victim in claim.plan.victims] if claim.make() else []
    finally:
        workload.queue.pool.heeds_budgets = True
        claim.plan.roll_back()
    if not (kept := next((victim for victim in victims if victim.budget), None)):
        return None
    message = f"the disruption budget {kept.budget} does not let {kept} be evicted for it"
    return Reason("held_by_budget", message, {"budget": kept.budget, "victim": kept.public_id})


def reprieve(engine: Engine, spared: Spared) -> None:
    """The replicas keep their places. Whoever was waiting for those plans again."""
    found = (engine.cluster.attempts.get(attempt) for attempt in spared.attempts)
    replicas = [replica for replica in found if replica and replica.phase is Phase.STOPPING]
    if not (replicas and _may_go_on(replicas)):
        return
    workload, journal, departures = replicas[0].workload, engine.journal, engine.departures
    message = f"the disruption budget {spared.budget} refused the eviction of {workload}"
    reason = Reason("budget", message, {"budget": spared.budget})
    nodes = {replica.node: None for replica in replicas}
    for replica in [*workload.replicas, *(each for node in nodes for each in node.replicas())]:
        in_the_way = replica.workload is workload or not _fit(replicas, replica.node)
        if replica.phase is Phase.PLACED and replica in replica.workload.replicas and in_the_way:
            departures.lose(replica, reason)
    if not all(_fit(replicas, node) for node in nodes):
        return
    _revive(engine, workload)
    for replica in replicas:
        departures.forget_leaver(replica)
        replica.phase, replica.outcome, replica.kill_at = Phase.RUNNING, None, None
        occupancy.occupy(replica, journal.now)
        engine.agenda.rebound[replica.node] = None
        journal.events.append(StayChanged(journal.now, workload.public_id, replica.attempt, True))
    engine.cluster.fences.protect(workload, spared.budget)
    departures.offer_growth(workload)
    engine.waiting.set_state(workload)
    journal.tell(workload, "spared", reason, replicas=replicas)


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


def _fit(replicas: list[Replica], node: Node) -> bool:
    room: Room = node.room.blocking(0)
    for replica in (replica for replica in replicas if replica.node is node):
        if not room.can_take(replica.demand, replica.cards):
            return False
        room = room.take(replica.demand, replica.cards)
    return not node.clashes(replicas[0].workload, node.seats | node.loans)


def _revive(engine: Engine, workload: Workload) -> None:
    record = workload.record
    if record.running_since is not None:
        return
    if record.outcome is None:
        record.evictions = max(0, record.evictions - 1)
    elif fleet := workload.fleet:
        fleet.members[workload] = fleet.leaving.pop(workload)
        fleet.ended[:] = [each for each in fleet.ended if each is not workload]
        engine.agenda.fleets[fleet] = None
    present = {(replica.role, replica.index) for replica in workload.leaving}
    record.done = tuple((r.name, i) for r, i in workload.shape.minimum if (r, i) not in present)
    record.outcome, record.reason, record.running_since = None, None, engine.journal.now
    engine.waiting.dequeue(workload)
    engine.arrivals.start_clock(workload)
