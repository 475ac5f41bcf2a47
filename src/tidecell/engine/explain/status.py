"""The status of each node and tenant, and the order of the queue."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from heapq import merge
from itertools import islice

from tidecell.engine.lifecycle import history
from tidecell.engine.lifecycle.context import Context
from tidecell.engine.lifecycle.damage import shortfalls
from tidecell.engine.state.capacity import CellKind, Demand
from tidecell.engine.state.cells import Hold
from tidecell.engine.state.cluster import Cluster
from tidecell.engine.state.nodes import Node
from tidecell.engine.state.queues import Line, Order
from tidecell.engine.state.requests import WHOLE
from tidecell.engine.state.tenants import Tenant
from tidecell.engine.state.workloads import Replica, Workload
from tidecell.messages.health import NodeHealth
from tidecell.messages.status import NodeStatus, Occupant, Place, TenantStatus, Waiter
from tidecell.specs.levels import RACK
from tidecell.specs.tenants import is_within

_KINDS: tuple[Place, ...] = ("seat", "loan", "leaving")


def node_statuses(cluster: Cluster) -> list[NodeStatus]:
    holds = _holds(cluster)
    return [_node_status(cluster, node, holds.get(node, [])) for node in cluster.nodes.values()]


def layout(cluster: Cluster) -> Iterator[tuple[NodeStatus, list[Occupant]]]:
    """Each node with what is on it. The state may change between one node and the next."""
    holds = _holds(cluster)
    for node in cluster.nodes.values():
        held = [hold for hold in holds.get(node, ()) if hold.cell.node is node]
        found = [
            _occupant(r.workload, kind, node, r.gpus(), r.demand)
            for kind, replicas in zip(_KINDS, (node.seats, node.loans, node.leaving), strict=True)
            for r in replicas
        ]
        for hold in held:
            gpus = tuple(node.model.gpu_at[hold.cell.offset + card] for card in hold.cards)
            found.append(_occupant(hold.workload, "held", node, gpus, hold.demand))
        yield _node_status(cluster, node, held), found


def tenant_statuses(cluster: Cluster) -> list[TenantStatus]:
    """The root comes first.

    A loan is on no owner's cells in particular, so owners lend in proportion to their idle GPUs.
    """
    seated, borrowed, running, short = (Counter[Tenant]() for _ in range(4))
    lent: dict[Tenant, float] = defaultdict(float)
    for pool in cluster.pools.values():
        idle, loans = Counter[Tenant](), 0
        for commons in (each for each in cluster.all_commons() if each.pool is pool):
            idle[commons.owner] = sum(_size(k) * len(cells) for k, cells in commons.kinds.items())
            for (_, _, queue, _), replicas in commons.seats.groups.items():
                gpu = sum([replica.demand.counted for replica in replicas])
                idle[commons.owner] -= gpu
                seated.update(dict.fromkeys(queue.tenant.lineage, gpu))
        for (_, _, queue, _), replicas in pool.loans.groups.items():
            gpu = sum([replica.demand.counted for replica in replicas])
            loans += gpu
            borrowed.update(dict.fromkeys(queue.tenant.lineage, gpu))
        for owner, gpu in idle.items():
            for tenant in owner.lineage:
                lent[tenant] += gpu * loans / (idle.total() or 1)
    placed = {r.workload for node in cluster.nodes.values() for r in (*node.seats, *node.loans)}
    for queue, count in Counter(w.queue for w in placed if not w.fleet).items():
        running.update(dict.fromkeys(queue.tenant.lineage, count))
    for pool in cluster.pools.values():
        for stock in pool.stocks.values():
            for owner, gpus in shortfalls(cluster, stock).items():
                short.update(dict.fromkeys(owner.lineage, gpus))
    return [
        TenantStatus(
            name=name,
            declared=tenant.spec is not None,
            weight=tenant.spec.weight if tenant.spec else 1.0,
            gpu_guaranteed=round(sum(totals[0] for totals in tenant.owned.values()) / WHOLE),
            gpu_shortfall=short[tenant],
            gpu_limit=tenant.spec.limit.gpu if tenant.spec else None,
            gpu_seated=seated[tenant] / WHOLE,
            gpu_borrowed=borrowed[tenant] / WHOLE,
            gpu_lent=round(lent[tenant] / WHOLE, 3),
            running=running[tenant],
            waiting=tenant.waiting,
        )
        for name, tenant in [("", cluster.root), *sorted(cluster.tenants.items())]
    ]


def state_of(node: Node) -> str:
    condition = node.condition
    flags = {
        "broken": condition.broken,
        condition.reported: condition.reported in ("lost", "unready"),
        "draining": condition.is_draining,
        "cordoned": condition.cordoned or condition.reported == "cordoned",
        "checking": condition.check == "awaited",
    }
    return next((state for state, holds in flags.items() if holds), "ready")


def health_of(ctx: Context, node: Node) -> NodeHealth:
    known = history.of(ctx, node)
    counts = bool(known.to_prove), known.faults, known.failures
    lines = list(known.incidents), list(known.failed_jobs)
    return NodeHealth(node.name, state_of(node), *counts, known.last_check, *lines)


def unwell_nodes(cluster: Cluster) -> list[str]:
    """Those that are out of service, have a broken GPU, or are on probation."""
    found = set()
    for pool in cluster.pools.values():
        damaged = (node for stock in pool.stocks.values() for node in stock.damaged)
        found |= {n.name for n in damaged if n.condition.is_closed or n.condition.broken_gpus}
        found |= {node.name for node in pool.on_probation}
    return sorted(found)


def _size(kind: CellKind) -> int:
    """Its physical cards, in thousandths."""
    return kind.size * kind.model.card_size + kind.model.gpu_in_slices(kind.capacity)


def _holds(cluster: Cluster) -> dict[Node | None, list[Hold]]:
    found = defaultdict(list)
    for commons in cluster.all_commons():
        if commons.top is commons:
            for hold in (h for queue in commons.queues for w in queue.holders for h in w.holds):
                found[hold.cell.node].append(hold)
    return found


def _occupant(
    workload: Workload, kind: Place, node: Node, gpus: tuple[int, ...], demand: Demand
) -> Occupant:
    job = workload.record.job
    name = workload.fleet.service.name if workload.fleet else job.name
    who = workload.public_id, name, job.tenant, job.priority, workload.online
    cards = node.model.physical(gpus)
    share = demand.gpu * node.model.card_size // len(cards) // WHOLE if cards else demand.share
    return Occupant(*who, kind, cards, share / WHOLE)


def _leaving(node: Node) -> float:
    def by_card(replicas: Iterable[Replica]) -> dict[int, float]:
        shares = defaultdict[int, float](float)
        for each in (_occupant(r.workload, "seat", node, r.gpus(), r.demand) for r in replicas):
            for card in each.gpus:
                shares[card] += each.share
        return shares

    taken, leaving = by_card((*node.seats, *node.loans)), by_card(node.leaving)
    return round(sum(max(0, min(share, 1 - taken[card])) for card, share in leaving.items()), 3)


def _node_status(cluster: Cluster, node: Node, holds: list[Hold]) -> NodeStatus:
    condition, model = node.condition, node.model
    capacity, quarantined = model.capacity, (g for r in node.quarantined for g in r.gpus())
    slices = model.gpu_in_slices(model.whole.capacity)
    domains = {level: name for level, name in zip(cluster.levels, node.path, strict=True) if name}
    return NodeStatus(
        name=node.name,
        type=node.model.name,
        pool=node.pool.name,
        rack=domains.get(RACK),
        domains=domains,
        labels=dict(node.labels),
        state=state_of(node),
        gpu=len(model.physical(range(model.gpus))) + round(slices / WHOLE),
        gpu_seated=sum(model.gpu_in(replica.demand) for replica in node.seats) / WHOLE,
        gpu_lent=sum(model.gpu_in(replica.demand) for replica in node.loans) / WHOLE,
        gpu_held=sum(model.gpu_in(hold.demand) for hold in holds) / WHOLE,
        gpu_leaving=_leaving(node) if node.leaving else 0.0,
        broken_gpus=list(model.physical(condition.broken_gpus)),
        quarantined_gpus=sorted(model.physical(quarantined)),
        outside_gpus=list(model.physical(condition.outside_gpus)),
        cpu=capacity["cpu"] / WHOLE,
        cpu_used=(capacity["cpu"] + condition.harvest[0] - node.room.cpu) / WHOLE,
        memory=capacity["memory"],
        memory_used=capacity["memory"] + condition.harvest[1] - node.room.memory,
        cpu_harvested=condition.harvest[0] / WHOLE,
        memory_harvested=condition.harvest[1],
        owners=sorted({cell.commons.owner.name for cell in node.cells}),
        datasets=[name for name, nodes in cluster.caches.holders.items() if node in nodes],
    )


def waiters(cluster: Cluster, now: float, scope: str, skip: int) -> Iterator[Waiter]:
    """In the order in which they would be served, were nothing else to change."""

    def in_order(line: Line, standing: tuple[float, ...]) -> Iterator[tuple[Order, Workload]]:
        for age, id_, workload in line.entries:
            if workload.fleet:
                return
            if not workload.replicas:
                yield (line.band, standing, age, id_), workload

    queues = (q for pool in cluster.pools.values() for q in pool.queues)
    standings = {q: q.standing(now) for q in queues if is_within(q.tenant.name, scope)}
    lines = (in_order(line, s) for q, s in standings.items() for line in q.waiting.values())
    for _, workload in islice(merge(*lines), skip, None):
        record, job = workload.record, workload.record.job
        who = workload.id, job.name, job.tenant, record.pool, job.priority
        yield Waiter(*who, workload.shape.gpu / WHOLE, record.waiting_since)


def waiting_since(cluster: Cluster) -> dict[str, list[float]]:
    found: dict[str, list[float]] = defaultdict(list)
    for queue in (queue for pool in cluster.pools.values() for queue in pool.queues):
        for line in queue.waiting.values():
            times = [
                w.record.waiting_since for *_, w in line.entries if not (w.replicas or w.fleet)
            ]
            found[line.head.record.job.priority] += times
    return found
