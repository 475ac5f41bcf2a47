"""Launching replicas that have a place, once those that were there before have exited.

All the PLACED replicas of a workload launch together or not at all, but for replacements that are
backing off.
"""

from operator import attrgetter

from tidecell.engine.lifecycle import queueing, services, setbacks, transitions
from tidecell.engine.lifecycle.context import Context
from tidecell.engine.state import occupancy
from tidecell.engine.state.dirty import Timer
from tidecell.engine.state.nodes import Node
from tidecell.engine.state.occupancy import room_with
from tidecell.engine.state.requests import P3
from tidecell.engine.state.workloads import Replica, Workload, in_order
from tidecell.messages.actions import Launch, Limit
from tidecell.messages.events import DecisionKind, Loss, StayBegan
from tidecell.messages.reasons import Reason, capped_grace
from tidecell.messages.states import Phase
from tidecell.specs.quantities import plural

_BY_PRIORITY, _BY_INDEX = attrgetter("priority", "id"), attrgetter("index")


def placed(ctx: Context, workload: Workload) -> None:
    """It has new replicas, which `launch_ready` launches at the end of a decision."""
    is_first = workload.record.running_since is None and workload not in ctx.dirty.launches
    if is_first:
        queueing.dequeue(ctx, workload)
        if workload.shape.elastic:
            queueing.offer_growth(ctx, workload)
    if not is_first:
        occupancy.reprice_loans(workload)
    transitions.place(ctx, workload, is_first)


def launch_ready(ctx: Context) -> None:
    launches, unknown = ctx.dirty.launches, ctx.cluster.constraints.unknown
    for workload in sorted(launches, key=_BY_PRIORITY) if len(launches) > 1 else (*launches,):
        if workload.not_before > ctx.now or workload in unknown:
            continue
        replicas = [*workload.replicas]
        # Before its run has begun, none of them has been launched.
        if workload.record.running_since is not None:
            replicas = [replica for replica in replicas if replica.phase is Phase.PLACED]
        due = setbacks.due_among(ctx, workload, replicas) if workload.record.setbacks else replicas
        if not in_the_way(ctx, workload, due):
            _launch(ctx, workload, due)
            if len(due) < len(replicas):
                transitions.put_off_launch(ctx, workload)


def found_running(ctx: Context, workload: Workload) -> None:
    """Count it as launched at once, or a plan could take its place without stopping it."""
    placed(ctx, workload)
    _launch(ctx, workload, list(workload.replicas))


def started(ctx: Context, attempt: str, address: str | None) -> None:
    """The back end says that an attempt runs, which also shows that its node can launch."""
    replica = ctx.cluster.attempts.get(attempt)
    if replica and replica.phase is Phase.LAUNCHED:
        transitions.start(ctx, replica, address)
        if replica.node.condition.launch_failures:
            replica.node.condition.launch_failures = 0
            ctx.outbox.store_conditions()


def in_the_way(ctx: Context, workload: Workload, placed: list[Replica]) -> list[Replica]:
    """Some replicas that must exit before these launch; none if the way is clear."""
    if workload.leaving:
        return list(workload.leaving)
    if workload.record.awaits:
        attempts = ctx.cluster.attempts
        awaited = [attempts[name] for name in workload.record.awaits if name in attempts]
        if awaited := [replica for replica in awaited if replica.phase is Phase.STOPPING]:
            return awaited
    clear: dict[Node, None] = {}
    for replica in placed:
        if (node := replica.node).leaving and node not in clear:
            if not _has_room_now(node, workload):
                return list(node.leaving)
            clear[node] = None
    return []


def launch_of(ctx: Context, replica: Replica, peers: dict[str, list[str]]) -> Launch:
    workload, demand = replica.workload, replica.demand
    record = workload.record
    # Arguments are positional here and in `StayBegan`, since so many keywords slow every launch.
    launch = Launch(
        replica.attempt,
        workload.public_id,
        record.job,
        replica.role.name,
        replica.index,
        replica.node.name,
        replica.gpus(),
        demand.cpu,
        demand.memory,
        record.starts - 1,
        record.array_index,
        peers,
    )
    launch.gpu_share, launch.gpu_memory = demand.share, demand.card_memory
    launch.time_left = workload.time_left(ctx.now)
    if workload.shape.images:
        images = ctx.cluster.caches.images
        launch.image = images.pin_of(record.job.image_of(launch.role), workload.images_since)
    if record.guest:
        launch.pod = record.guest[replica.role.name][replica.index]
    if workload.fleet:
        _, member, service = services.membership(workload)
        launch.replica, launch.revision = member.index, member.revision
        launch.whole_cores, launch.adopt = service.whole_cores, service.adopt
        launch.is_called_directly = service.is_called_directly
    return launch


def _launch(ctx: Context, workload: Workload, replicas: list[Replica]) -> None:
    outbox, record, now = ctx.outbox, workload.record, ctx.now
    kind: DecisionKind = "started"
    if record.running_since is not None:
        kind = "replaced" if all(replica.is_replacement for replica in replicas) else "grew"
    ordered = in_order(replicas) if len(replicas) > 1 else replicas
    transitions.launch(ctx, workload, ordered)
    if not replicas:
        return
    peers, job, names = peers_of(workload), record.job, workload.shape.datasets
    datasets = sum(ctx.cluster.caches.specs[n].size for n in names) if names else 0
    loses, (tenant, name), borrows = loss_of(workload), workload.name, False
    for replica in ordered:
        launch, model = launch_of(ctx, replica, peers), replica.node.model
        gpu = model.gpu_in(replica.demand)
        began = StayBegan(
            now,
            launch.workload,
            launch.attempt,
            launch.role,
            launch.replica,
            launch.node,
            launch.gpus,
            gpu,
            model.gpu_memory_in(replica.demand),
            launch.cpu,
            launch.memory,
            replica.cell is None,
            tenant,
            name,
            job.priority,
            model.gpu_model if gpu else "",
            job.has_image or bool(record.guest),
            datasets,
            loses,
        )
        outbox.actions.append(launch)
        outbox.events.append(began)
        borrows |= began.on_loan
    if workload.fleet:
        ctx.dirty.set(now + services.membership(workload).service.warmup, Timer.READINESS, workload)
    capped = loan_cap(workload) if borrows else None
    reason = _replacing(ordered, capped) if kind == "replaced" else capped
    outbox.tell(workload, kind, reason, None, replicas)


def _replacing(replicas: list[Replica], warning: Reason | None) -> Reason:
    first, others = replicas[0], len(replicas) - 1
    message = f"{first.role.name} replica {first.index} runs again, on {first.node.name}"
    message += f", with {plural(others, 'other')}" if others else ""
    message += f"; {warning}" if warning else ""
    return Reason("replaced", message, {"replica": first.index, "node": first.node.name})


def loss_of(workload: Workload) -> Loss:
    return "nothing" if workload.online else "all" if workload.priority == P3 else "some"


def limits_of(workload: Workload, now: float) -> list[Limit]:
    """What tells its nodes of a time limit that has changed."""
    launched = (replica for replica in workload.replicas if replica.phase is not Phase.PLACED)
    return [Limit(each.attempt, each.node.name, workload.time_left(now)) for each in launched]


def loan_cap(workload: Workload) -> Reason | None:
    """A warning, if a call-back would give it less grace than it asked for."""
    grace = workload.loan_grace
    return None if grace is None else capped_grace(workload.record.job.grace, grace)


def peers_of(workload: Workload) -> dict[str, list[str]]:
    peers: dict[str, list[str]] = {}
    for role in workload.shape.roles:
        peers[role.name] = []
    replicas = workload.replicas
    for replica in sorted(replicas, key=_BY_INDEX) if len(replicas) > 1 else replicas:
        peers[replica.role.name].append(replica.node.name)
    return peers


def _has_room_now(node: Node, workload: Workload) -> bool:
    """Whether its new replicas fit beside those that have yet to exit."""
    if node.pool.online and node.clashes(workload, node.leaving):
        return False
    room = node.room.blocking(0)
    for replica in node.replicas():
        if replica.phase is Phase.PLACED and replica.workload is not workload:
            room = room.give(replica.demand, replica.cards)
    return room_with(room, node.leaving) is not None
