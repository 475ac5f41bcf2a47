"""Turning the engine's state into records, from which `restore` can rebuild it."""

from dataclasses import replace

from tidecell.engine.state.cells import Cell, Span
from tidecell.engine.state.cluster import Cluster
from tidecell.engine.state.scoring import Mix
from tidecell.engine.state.workloads import Replica, Workload
from tidecell.messages.records import (
    Conditions,
    Learned,
    NodeCondition,
    PastUsage,
    ReplicaRecord,
    Seat,
    SeatPart,
    SeenRequest,
    Snapshot,
    WorkloadRecord,
)


def snapshot_of(cluster: Cluster) -> Snapshot:
    workloads = [record_of(workload) for workload in cluster.workloads.values()]
    services = [fleet.record.copy() for fleet in cluster.fleets.values()]
    conditions, learned = conditions_of(cluster), learned_by(cluster)
    return Snapshot(cluster.configuration, conditions, learned, workloads, services)


def record_of(workload: Workload) -> WorkloadRecord:
    """A copy, which later decisions leave alone."""
    return workload.record.copy(replica_records(workload))


def replica_records(workload: Workload) -> tuple[ReplicaRecord, ...]:
    found = map(_replica_record, (*workload.replicas, *workload.leaving))
    return tuple(sorted(found, key=lambda replica: (replica.role, replica.index, replica.attempt)))


def conditions_of(cluster: Cluster) -> Conditions:
    healthy, caches = NodeCondition(), cluster.caches
    return Conditions(
        paused=cluster.paused,
        over_budget=sorted(cluster.over_budget),
        nodes={
            n.name: replace(n.condition) for n in cluster.nodes.values() if n.condition != healthy
        },
        guaranteed={
            tenant: {wish: sorted(node.name for node in nodes) for wish, nodes in wishes.items()}
            for tenant, wishes in cluster.allotment.given.items()
        },
        replacements={
            home.name: node.name
            for pool in cluster.pools.values()
            for stock in pool.stocks.values()
            for home, node in stock.replaced.items()
        },
        caches={name: list(nodes) for name, nodes in caches.fetched.items()},
        fetches=[(node.name, name) for node, name in caches.fetching],
        failed_fetches=[(node.name, name) for node, name in caches.failed],
        images=caches.images.copy(cluster.nodes),
    )


def learned_by(cluster: Cluster) -> Learned:
    learned = Learned(traffic=[replace(each) for each in cluster.traffic.seen.values()])
    for tenant in cluster.tenants.values():
        for pool, whole in tenant.accounts.items():
            learned.usage.append(PastUsage(pool.name, tenant.name, False, whole.past, whole.time))
        for pool, queue in tenant.queues.items():
            own, served_at = queue.accounts[-1], None if queue.served_at < 0 else queue.served_at
            learned.usage.append(
                PastUsage(pool.name, tenant.name, True, own.past, own.time, served_at)
            )
    for pool in cluster.pools.values():
        learned.requests += _seen(pool.name, None, pool.mix)
    for commons in cluster.all_commons():
        learned.requests += _seen(commons.pool.name, commons.owner.name, commons.mix)
    return learned


def _seen(pool: str, commons: str | None, mix: Mix) -> list[SeenRequest]:
    return [
        SeenRequest(pool, commons, r.gpu, r.gpu_memory, r.cpu, r.memory, r.models, *seen)
        for r, seen in mix.export().items()
    ]


def _seat(cell: Cell) -> Seat:
    owner = cell.commons.owner.name
    if not isinstance(cell, Span):
        return Seat(owner, cell.kind.size, cell.offset, cell.number)
    parts = (SeatPart(c.kind.size, at, c.number, part.amounts) for c, at, part, _ in cell.parts)
    return Seat(owner, 0, 0, parts=tuple(parts))


def _replica_record(replica: Replica) -> ReplicaRecord:
    return ReplicaRecord(
        attempt=replica.attempt,
        role=replica.role.name,
        index=replica.index,
        node=replica.node.name,
        gpus=replica.gpus(),
        phase=replica.phase,
        seat=_seat(replica.cell) if replica.cell else None,
        launched_at=replica.launched_at,
        kill_at=replica.kill_at,
        outcome=replica.outcome,
        address=replica.address,
        grace=replica.grace,
    )
