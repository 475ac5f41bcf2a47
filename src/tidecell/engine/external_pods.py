"""Taking in pods that something else made, and letting them go again."""

from dataclasses import replace

from tidecell.engine.engine import Engine
from tidecell.engine.lifecycle import launching, queueing, services, stopping, transitions
from tidecell.engine.placement.admission import admit
from tidecell.engine.state import harvest, occupancy
from tidecell.engine.state.capacity import Room
from tidecell.engine.state.nodes import Node
from tidecell.engine.state.requests import shape_of
from tidecell.engine.state.workloads import Replica, Workload
from tidecell.messages.inputs import Submission, Substitute, Welcome
from tidecell.messages.reasons import Reason, RefusedError
from tidecell.messages.states import Outcome, Phase
from tidecell.specs.hardware import CO_LOCATE_LABEL


def welcome(engine: Engine, message: Welcome) -> None:
    """Queue pods that are pending, or count one that is bound already where it runs."""
    cluster = engine.cluster
    _check_pods(message)
    if message.node and (message.job.within or message.job.segment):
        # It is bound already, so it is too late to keep it within any level.
        anywhere = dict.fromkeys(("within", "segment", "segment_within"))
        message = replace(message, job=message.job.model_copy(update=anywhere))
    if message.service is None:
        submission = Submission(message.id, message.job, online=message.online, guest=message.guest)
        submission.priority_class = message.priority_class
        submission.unrecallable = message.unrecallable
        (workload,) = admit(cluster, [submission], engine.now)
    else:
        workload = _member(engine, message, message.service)
    running = _as_it_runs(engine, workload, message) if message.node else None
    # It has waited since the pod was made, which may be long before the engine hears of it.
    workload.record.submitted_at = min(message.since, engine.now)
    workload.age = queueing.age_of(workload, cluster.settings)
    workload.queue.observe(workload.shape)
    transitions.enter(engine, workload)
    engine.outbox.tell(workload, "submitted")
    if workload.fleet:
        engine.dirty.reconcile(workload.fleet)
    if running:
        node = running.node
        reason = Reason("place_taken", f"{workload} runs on {node.name}", {"node": node.name})
        stopping.make_way(engine, [running], reason)
        occupancy.occupy(running, engine.now)
        engine.dirty.offer_seats(node)
        launching.found_running(engine, workload)
    else:
        queueing.enqueue(engine, workload)


def substitute(engine: Engine, message: Substitute) -> None:
    """The replica is launched again, now with a pod to bind."""
    replica = engine.cluster.attempts.get(message.attempt)
    guest = replica.workload.record.guest if replica else None
    if not (replica and guest and replica.phase is Phase.LAUNCHED):
        raise RefusedError(Reason("not_held", f"no place is held as {message.attempt}"))
    workload, pods = replica.workload, list(guest[replica.role.name])
    pods[replica.index] = message.pod
    workload.record.guest = guest | {replica.role.name: tuple(pods)}
    engine.outbox.store(workload)
    peers = launching.peers_of(workload)
    engine.outbox.actions.append(launching.launch_of(engine, replica, peers))


def disown(engine: Engine, workload: Workload, reason: Reason) -> None:
    """Forget its pods without stopping them."""
    if not workload.record.guest:
        raise RefusedError(Reason("not_a_guest", f"{workload} is Tidecell's own"))
    for replica in list(workload.replicas):
        stopping.release(engine, replica)
        if replica.attempt:
            transitions.exit(engine, replica)
            engine.outbox.stay_ended(replica, engine.now, Outcome.CANCELLED, None)
    stopping.end(engine, workload, Outcome.CANCELLED, reason)


def _check_pods(message: Welcome) -> None:
    pods = {role: (len(each), len(each)) for role, each in message.guest.items()}
    alone = message.node or message.service is not None
    if pods != message.job.replicas_by_role() or (alone and list(pods.values()) != [(1, 1)]):
        text = "one pod and one replica" if alone else "one pod for each replica"
        raise RefusedError(Reason("bad_guest", f"{message.job.name} must have {text}"))


def _member(engine: Engine, message: Welcome, service: int) -> Workload:
    fleet = engine.cluster.fleets.get(service)
    if not fleet or fleet.record.deleted or not fleet.service.deployment:
        raise RefusedError(Reason("not_found", f"no service {service} adopts a Deployment"))
    record = services.new_member(engine, fleet).record
    record.job, record.guest = message.job, message.guest
    record.priority_class = message.priority_class
    return Workload(record, shape_of(message.job, online=True), fleet.queue, fleet)


def _as_it_runs(engine: Engine, workload: Workload, message: Welcome) -> Replica:
    """The replica for a bound pod. It is on loan until it takes a seat in place."""
    node, (role,) = engine.cluster.node(message.node or ""), workload.shape.roles
    demand, room = node.model.demand(role.request), _left_on(node, workload)
    suits = node.pool is workload.queue.pool and not node.condition.is_dead
    if demand and suits and room and room.count(demand):
        known = {node.model.card_of[gpu] for gpu in message.gpus if gpu in node.model.card_of}
        unplanned = node.room.blocking(room.blocked)
        guesses = unplanned.choices(demand) if unplanned.count(demand) else []
        choices = [tuple(sorted(known))] if len(known) == demand.cards else []
        for cards in choices or [*guesses, *room.choices(demand)]:
            if room.can_take(demand, cards):
                return Replica(workload, role, 0, node, demand, cards)
    cause = f"{node.name} has no room left for it"
    if node.clashes(workload, dict.fromkeys(node.replicas())):
        cause = f"online and offline work may not share {node.name}, which has no {CO_LOCATE_LABEL}"
    raise RefusedError(Reason("no_room", cause))


def _left_on(node: Node, workload: Workload) -> Room | None:
    """The room beside what really runs there. A cordon does not count against a bound pod."""
    room, running = node.room.blocking(0), dict(node.leaving)
    for replica in node.replicas():
        if replica.phase is Phase.PLACED:
            room = room.give(replica.demand, replica.cards)
        else:
            running[replica] = None
    left = occupancy.room_with(room, node.leaving)
    if left is None or node.clashes(workload, running):
        return None
    return harvest.room_for(workload, node, left).blocking(node.unusable_cards())
