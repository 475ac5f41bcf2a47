"""Building an engine from stored records, after a restart or for a new configuration."""

from collections.abc import Iterator
from dataclasses import replace

from tidecell.engine.engine import Engine
from tidecell.engine.lifecycle import damage, queueing, setbacks, transitions
from tidecell.engine.lifecycle.recalling import recall_histories
from tidecell.engine.placement import inplace
from tidecell.engine.state import foreign_usage, harvest, occupancy
from tidecell.engine.state.cells import Commons
from tidecell.engine.state.cluster import Cluster
from tidecell.engine.state.dirty import Timer
from tidecell.engine.state.nodes import Node
from tidecell.engine.state.plan import Plan
from tidecell.engine.state.requests import P1, SHARER_CLASSES, Request, shape_of, shared_request
from tidecell.engine.state.scoring import Mix, Seen
from tidecell.engine.state.services import Fleet
from tidecell.engine.state.traffic import Traffic
from tidecell.engine.state.workloads import Replica, Workload
from tidecell.messages import records
from tidecell.messages.mentions import mention
from tidecell.messages.reasons import Reason, RefusedError
from tidecell.messages.services import ServiceRecord


def restore(snapshot: records.Snapshot, now: float) -> Engine:
    """Raises RefusedError if the configuration takes away something that work is using."""
    engine = Engine(Cluster(snapshot.configuration, snapshot.conditions), now)
    for _ in fill(engine, snapshot):
        pass
    return engine


def fill(engine: Engine, snapshot: records.Snapshot) -> Iterator[None]:
    """Put the records into a new engine. It yields often, so that its caller can pause."""
    cluster, now = engine.cluster, engine.now
    for service in snapshot.services:
        _add_fleet(engine, service)
    cluster.traffic = Traffic(snapshot.learned.traffic, cluster.settings.heavy_traffic)
    # Before the replicas, since loans may need the harvest to fit.
    for name, stored_condition in snapshot.conditions.nodes.items():
        if name in cluster.nodes and any(stored_condition.harvest):
            harvest.grant(cluster.nodes[name], stored_condition.harvest)
            engine.dirty.recheck_harvest(cluster.nodes[name])
    seats: dict[Replica, records.Seat | None] = {}
    for record in sorted(snapshot.workloads, key=lambda record: record.id):
        _add_workload(engine, record, seats)
        yield
    yield from _seat_again(seats, now)
    _recall(cluster, snapshot.learned)
    for node in cluster.nodes.values():
        if condition := snapshot.conditions.nodes.get(node.name):
            _set_condition(node, condition)
        if node.unusable():
            damage.reassess(engine, node)
        if node.outside:
            engine.dirty.recheck_squeeze(node.stock)
    recall_histories(engine, snapshot.histories)
    for workload in list(cluster.workloads.values()):
        _resume(engine, workload, seats)
        yield


def add_waiting(engine: Engine, record: records.WorkloadRecord) -> None:
    """Add a job that was submitted after the snapshot was taken."""
    _add_workload(engine, record, {})
    workload = engine.cluster.workloads[record.id]
    workload.queue.observe(workload.shape)
    _resume(engine, workload, {})


def _add_fleet(engine: Engine, service: ServiceRecord) -> None:
    cluster = engine.cluster
    if service.pool not in cluster.pools:
        raise _in_use("Pool", service.pool, _service_title(service))
    for name in {name for each in service.revisions for name in each.service.datasets}:
        if name not in cluster.caches.specs:
            raise _in_use("Dataset", name, _service_title(service))
    fleet = Fleet(service.copy(), cluster.queue(service.document.tenant, service.pool))
    cluster.fleets[service.id] = fleet
    engine.dirty.reconcile(fleet)


def _add_workload(
    engine: Engine, record: records.WorkloadRecord, seats: dict[Replica, records.Seat | None]
) -> None:
    """Its replicas are all loans for now. The seats that they had are added to `seats`."""
    cluster, now = engine.cluster, engine.now
    workload = _workload(cluster, record)
    transitions.enter(engine, workload)
    for stored in record.replicas:
        replica = _replica(cluster, workload, stored)
        transitions.recall(engine, replica, stored)
        if replica not in workload.leaving:
            if not replica.node.room.can_take(replica.demand, replica.cards):
                raise _in_use("Nodes", stored.node, _title(record))
            occupancy.occupy(replica, now)
            seats[replica] = stored.seat


def _set_condition(node: Node, condition: records.NodeCondition) -> None:
    # A broken GPU may since have been taken out of the machine.
    present = tuple(gpu for gpu in condition.broken_gpus if gpu in node.model.card_of)
    outside = tuple(gpu for gpu in condition.outside_gpus if gpu in node.model.card_of)
    node.condition = replace(condition, broken_gpus=present, outside_gpus=outside)
    if condition.outside:
        foreign_usage.settle(node)


def _workload(cluster: Cluster, record: records.WorkloadRecord) -> Workload:
    job = record.job
    if record.pool not in cluster.pools:
        raise _in_use("Pool", record.pool, _title(record))
    for name in job.datasets:
        if name not in cluster.caches.specs:
            raise _in_use("Dataset", name, _title(record))
    queue = cluster.queue(job.tenant, record.pool)
    # What is learned is stored only now and then, so after a crash the records know more.
    queue.note_served(record.served_at)
    member = record.member
    fleet = cluster.fleets[member.service] if member else None
    shape = shape_of(job, record.online, cluster.inner_levels, record.segment_level)
    workload = Workload(record.copy(replicas=()), shape, queue, fleet)
    workload.heavy = cluster.traffic.heavy_in(job)
    workload.age = queueing.age_of(workload, cluster.settings)
    return workload


def _replica(cluster: Cluster, workload: Workload, stored: records.ReplicaRecord) -> Replica:
    node = cluster.nodes.get(stored.node)
    role = next(role for role in workload.shape.roles if role.name == stored.role)
    demand = node.model.demand(role.request) if node and node.pool is workload.queue.pool else None
    if not node or not demand or not node.model.card_of.keys() >= set(stored.gpus):
        raise _in_use("Nodes", stored.node, _title(workload.record))
    cards = tuple(node.model.card_of[gpu] for gpu in stored.gpus)
    if demand.sharer and (sharer := node.room.cards[cards[0]].sharer) not in (0, demand.sharer):
        # What version 0.1 stored may have several accounts on one card.
        demand = (
            replace(demand, sharer=sharer)
            if not (sharer - demand.sharer) % SHARER_CLASSES
            else demand
        )
    return Replica(workload, role, stored.index, node, demand, cards)


def _seat_again(seats: dict[Replica, records.Seat | None], now: float) -> Iterator[None]:
    """Where a guarantee has shrunk, the highest priority and then the oldest keep their seats."""
    seated = dict.fromkeys(replica.workload for replica, seat in seats.items() if seat)
    ordered = sorted(seated, key=lambda workload: (workload.priority, workload.age, workload.id))
    for workload in ordered:
        plan = Plan(now)
        for replica in workload.replicas:
            seat = seats[replica]
            if seat and (commons := _commons_of(workload, seat)):
                inplace.seat_exactly(plan, replica, commons, seat)
        is_short = any(workload.spare(role, seats=True) < 0 for role in workload.shape.roles)
        if is_short or inplace.has_mixed_segment(workload):
            plan.roll_back()
        if any(seats[replica] and not replica.cell for replica in workload.replicas):
            inplace.take_seats(plan, workload)
        yield


def _commons_of(workload: Workload, seat: records.Seat) -> Commons | None:
    return next((c for c in workload.queue.chain if c.owner.name == seat.commons), None)


def _resume(engine: Engine, workload: Workload, seats: dict[Replica, records.Seat | None]) -> None:
    """Set its timers again, and put it back in line or tell it of seats that it has lost."""
    outbox, member = engine.outbox, workload.record.member
    if member:
        engine.dirty.set(max(outbox.now, member.not_before), Timer.READINESS, workload)
    elif workload.not_before > outbox.now:
        engine.dirty.set(workload.not_before, Timer.BACK_OFF, workload)
    if workload.record.first_since is not None:
        queueing.note_first(engine, workload)
    if not workload.replicas:
        for cap in workload.caps:
            if cap.tenant.name in workload.record.first_at_limits and not cap.first:
                cap.first = workload
        queueing.enqueue(engine, workload)
        return
    transitions.arm_time_limit(engine, workload)
    transitions.note_newcomers(engine, workload)
    if workload.record.setbacks:
        setbacks.resume(engine, workload)
    queueing.offer_growth(engine, workload)
    unseated = False
    for replica in workload.replicas:
        if not replica.cell:
            engine.dirty.offer_seats(replica.node)
        if bool(seats[replica]) != bool(replica.cell):
            unseated |= not replica.cell
            outbox.stay_changed(replica)
    if unseated:
        message = "the guarantee that it ran in has shrunk, so it is on loan"
        reason = Reason("guarantee_shrank", message, {"loans": workload.loans})
        outbox.tell(workload, "unseated", reason)
        if workload.priority <= P1 and not member:
            message = f"{workload} lost its seats when a guarantee shrank, and can be called back"
            outbox.notice(Reason("guarantee_shrank", message, {"job": workload.id}), alert=True)


def _recall(cluster: Cluster, learned: records.Learned) -> None:
    for usage in learned.usage:
        # Even a tenant that has used nothing makes its parent's cells shared ones.
        if usage.pool in cluster.pools:
            queue = cluster.queue(usage.tenant, usage.pool)
            account = queue.accounts[-1 if usage.direct else -2]
            account.past, account.time = usage.share, usage.time
            queue.note_served(usage.served_at)
    mixes: dict[tuple[str, str | None], Mix] = {(n, None): p.mix for n, p in cluster.pools.items()}
    mixes |= {(c.pool.name, c.owner.name): c.mix for c in cluster.all_commons()}
    known: dict[tuple[str, str | None], dict[Request, Seen]] = {key: {} for key in mixes}
    for each in learned.requests:
        request = shared_request(
            each.gpu, each.gpu_memory, each.cpu, each.memory, each.models, (), 0
        )
        seen = Seen(each.weight, each.share, each.fresh)
        known.setdefault((each.pool, each.commons), {})[request] = seen
    for key, mix in mixes.items():
        mix.restore(known[key])


def _title(record: records.WorkloadRecord) -> str:
    job = record.job
    name = f"service {job.tenant}/{job.name}" if record.member else f"job {job.name} ({record.id})"
    return mention(name, job.tenant)


def _service_title(record: ServiceRecord) -> str:
    return mention(f"service {record.document.key}", record.document.tenant)


def _in_use(kind: str, name: str, user: str) -> RefusedError:
    message = f"{user} still needs {'node' if kind == 'Nodes' else kind} {name} as it is"
    message += "; drain the node first" if kind == "Nodes" else ""
    return RefusedError(Reason("in_use", message), (kind, name))
