"""What the books say about each node and tenant."""

from collections import Counter

from tidecell.engine.cluster import Cluster
from tidecell.engine.commons import Cell
from tidecell.engine.nodes import Node
from tidecell.engine.queues import order_of
from tidecell.engine.shapes import WHOLE
from tidecell.engine.stock import Stock
from tidecell.engine.tenants import Tenant
from tidecell.messages.status import NodeStatus, TenantStatus, Waiter


def node_statuses(cluster: Cluster) -> list[NodeStatus]:
    held = Counter[Node | None]()
    for commons in cluster.all_commons():
        if commons.top is commons:
            for hold in (h for queue in commons.queues for w in queue.holders for h in w.holds):
                held[hold.cell.node] += hold.demand.gpu
    return [_node_status(cluster, node, held[node]) for node in cluster.nodes.values()]


def tenant_statuses(cluster: Cluster) -> list[TenantStatus]:
    seated, borrowed, running, short = (Counter[Tenant]() for _ in range(4))
    for workload in cluster.workloads.values():
        for tenant in workload.queue.tenant.lineage if workload.replicas else ():
            running[tenant] += not workload.fleet
            for replica in workload.replicas:
                (seated if replica.cell else borrowed)[tenant] += replica.demand.gpu
    for pool in cluster.pools.values():
        for stock in pool.stocks.values():
            for owner, gpus in shortfalls(cluster, stock).items():
                short.update(dict.fromkeys(owner.lineage, gpus))
    return [
        TenantStatus(
            name=name,
            declared=tenant.spec is not None,
            weight=tenant.spec.weight if tenant.spec else 1.0,
            gpu_guaranteed=sum(totals[0] for totals in tenant.owned.values()) // WHOLE,
            gpu_shortfall=short[tenant],
            gpu_limit=tenant.spec.limit.gpu if tenant.spec else None,
            gpu_seated=seated[tenant] / WHOLE,
            gpu_borrowed=borrowed[tenant] / WHOLE,
            running=running[tenant],
            waiting=tenant.waiting,
        )
        for name, tenant in sorted(cluster.tenants.items())
    ]


def shortfalls(cluster: Cluster, stock: Stock) -> Counter[Tenant]:
    """The unusable GPUs in each guarantee. The root guarantees nobody anything."""
    short = Counter[Tenant]()
    for node in stock.damaged:
        for cell in node.cells:
            if cell.commons.owner is not cluster.root:
                short[cell.commons.owner] += _unusable(cell)
    return +short


def state_of(node: Node) -> str:
    condition = node.condition
    flags = {
        "broken": condition.broken,
        condition.reported: condition.reported in ("lost", "unready"),
        "draining": condition.draining,
        "cordoned": condition.cordoned or condition.reported == "cordoned",
    }
    return next((state for state, holds in flags.items() if holds), "ready")


def _unusable(cell: Cell) -> int:
    return (cell.room.blocked & (1 << cell.kind.size) - 1).bit_count()


def _node_status(cluster: Cluster, node: Node, held: int) -> NodeStatus:
    condition, capacity = node.condition, node.model.capacity
    return NodeStatus(
        name=node.name,
        type=node.model.name,
        pool=node.pool.name,
        rack=node.rack,
        labels=dict(node.labels),
        state=state_of(node),
        gpu=node.model.gpus,
        gpu_seated=sum(replica.demand.gpu for replica in node.seats) / WHOLE,
        gpu_lent=sum(replica.demand.gpu for replica in node.loans) / WHOLE,
        gpu_held=held / WHOLE,
        broken_gpus=list(condition.broken_gpus),
        quarantined_gpus=sorted({gpu for replica in node.quarantined for gpu in replica.gpus()}),
        outside_gpus=list(condition.outside_gpus),
        cpu=capacity["cpu"] / WHOLE,
        cpu_used=(capacity["cpu"] + condition.harvest[0] - node.room.free[0]) / WHOLE,
        memory=capacity["memory"],
        memory_used=capacity["memory"] + condition.harvest[1] - node.room.free[1],
        cpu_harvested=condition.harvest[0] / WHOLE,
        memory_harvested=condition.harvest[1],
        owners=sorted({cell.commons.owner.name for cell in node.cells}),
        datasets=[name for name, nodes in cluster.caches.holders.items() if node in nodes],
    )


def waiters(cluster: Cluster, now: float) -> list[Waiter]:
    """In the order in which they would be served, were nothing else to change."""
    queued = (w for w in cluster.workloads.values() if w.line and not (w.replicas or w.fleet))
    ordered = sorted(queued, key=lambda workload: order_of(workload, now))
    return [
        Waiter(
            w.id,
            job.name,
            job.tenant,
            w.record.pool,
            job.priority,
            w.shape.gpu / WHOLE,
            w.record.waiting_since,
        )
        for w in ordered
        for job in (w.record.job,)
    ]
