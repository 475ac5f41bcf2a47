"""Taking in pods that something else made, and letting them go again."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tidecell.engine import harvest, occupancy
from tidecell.engine.admission import admit
from tidecell.engine.shapes import shape_of
from tidecell.engine.waiting import age_of
from tidecell.engine.workloads import Replica, Workload
from tidecell.messages.events import StayEnded
from tidecell.messages.inputs import Submission, Welcome
from tidecell.messages.reasons import Reason, RefusedError
from tidecell.messages.states import Outcome

if TYPE_CHECKING:
    from tidecell.engine.engine import Engine


def welcome(engine: Engine, message: Welcome) -> None:
    cluster, settings = engine.cluster, engine.cluster.settings
    if message.service is None:
        submission = Submission(message.id, message.job, online=message.online, guest=message.guest)
        (workload,) = admit(cluster, [submission], engine.journal.now)
    else:
        fleet = cluster.fleets[message.service]
        record = engine.staffing.new_member(fleet).record
        record.job, record.guest = message.job, message.guest
        workload = Workload(record, shape_of(message.job, online=True), fleet.queue, fleet)
        engine.agenda.fleets[fleet] = None
    workload.record.submitted_at = min(message.since, engine.journal.now)
    workload.age = age_of(workload, settings.eviction_credit, settings.deadline_credit)
    running = _as_it_runs(engine, workload, message) if message.node else None
    workload.queue.observe(workload.shape)
    engine.waiting.register(workload)
    engine.journal.tell(workload, "submitted")
    if running:
        occupancy.occupy(running, engine.journal.now)
        engine.agenda.rebound[running.node] = None
        engine.arrivals.placed(workload)
    else:
        engine.waiting.enqueue(workload)


def disown(engine: Engine, workload: Workload, reason: Reason) -> None:
    for replica in list(workload.replicas):
        engine.departures.release(replica)
        if engine.cluster.attempts.pop(replica.attempt, None):
            now, id_ = engine.journal.now, workload.public_id
            engine.journal.events.append(
                StayEnded(now, id_, replica.attempt, Outcome.CANCELLED, None)
            )
    engine.departures.end(workload, Outcome.CANCELLED, reason)


def _as_it_runs(engine: Engine, workload: Workload, message: Welcome) -> Replica:
    """On loan, until it takes a seat in place."""
    node, (role,) = engine.cluster.node(message.node or ""), workload.shape.roles
    room = harvest.room_for(workload, node, node.room)
    # It is there already, so a cordon does not keep it out.
    room = room.blocking(max(0, room.blocked))
    demand = node.model.demand(role.request)
    suits = node.pool is workload.queue.pool and not node.condition.is_dead
    if demand and suits and room.count(demand):
        known = tuple(node.model.card_of[gpu] for gpu in message.gpus if gpu in node.model.card_of)
        cards = known if len(known) == demand.cards else room.choices(demand)[0]
        if room.can_take(demand, cards) and not node.clashes(workload, node.seats | node.loans):
            return Replica(workload, role, 0, node, demand, cards)
    raise RefusedError(Reason("no_room", f"the books of {node.name} have no place for it"))
