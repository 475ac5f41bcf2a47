"""Filling cold nodes' caches before work takes its GPUs there."""

from tidecell.engine.lifecycle.context import Context
from tidecell.engine.scheduling.allocation import Allocation
from tidecell.engine.scheduling.pulling import pull_for
from tidecell.engine.state.workloads import Workload
from tidecell.messages.inputs import Fetched, Uncached
from tidecell.messages.reasons import Facts, Reason

_LOOK_AHEAD = 64  # Workloads behind it in its line, whose nodes fetch at the same time.


def fetch_for(ctx: Context, allocation: Allocation) -> bool:
    """Whether an allocation must wait for its data. If so, the caller rolls it back."""
    workload, plan, line = allocation.workload, allocation.plan, allocation.workload.line
    if not _fetch(ctx, workload):
        return False
    if line and line.lines is workload.queue.waiting:
        first = line.behind(workload)
        for _, _, follower in line.entries[first : first + _LOOK_AHEAD]:
            trial = Allocation(
                ctx.cluster, follower, follower.shape.minimum, plan, allocation.seats
            )
            if not trial.make(evicting=False):
                break
            _fetch(ctx, follower)
    return True


def fetched(ctx: Context, result: Fetched) -> None:
    caches, node, dataset = ctx.cluster.caches, ctx.cluster.nodes.get(result.node), result.dataset
    spec = caches.specs.get(dataset)
    is_replaced = result.succeeded and spec and spec.fetch and spec.fetch == result.replaced
    if node and (is_replaced or (node, dataset) in caches.fetching):
        caches.fetching.pop((node, dataset), None)
        facts: Facts = {"node": node.name, "dataset": dataset}
        if result.succeeded:
            caches.fill(node, dataset)
            ctx.outbox.notice(Reason("fetched", f"{node.name} caches {dataset}", facts))
        else:
            caches.failed[node, dataset] = None
            message = f"fetching {dataset} failed on {node.name}; jobs run there without it"
            ctx.outbox.notice(Reason("fetch_failed", message, facts), alert=True)
        ctx.dirty.wake_pool(node.pool)


def uncached(ctx: Context, news: Uncached) -> None:
    node, dataset = ctx.cluster.nodes.get(news.node), news.dataset
    if node and ctx.cluster.caches.remove(node, dataset):
        facts: Facts = {"node": node.name, "dataset": dataset}
        if news.is_damaged:
            message = f"the copy of {dataset} on {node.name} is damaged, and will not be used"
            ctx.outbox.notice(Reason("cache_damaged", message, facts), alert=True)
        else:
            message = f"{node.name} no longer caches {dataset}"
            ctx.outbox.notice(Reason("cache_evicted", message, facts))
        ctx.dirty.wake_pool(node.pool)


def _fetch(ctx: Context, workload: Workload) -> bool:
    caches, outbox = ctx.cluster.caches, ctx.outbox
    nodes = (replica.node for replica in workload.replicas if replica.launched_at is None)
    cold = caches.to_fetch(nodes, workload.shape.datasets)
    for node, name in cold:
        if (node, name) not in caches.fetching:
            caches.fetching[node, name] = None
            outbox.actions.append(caches.fetch_of(node, name, workload.shape.datasets))
            message = f"fetching {name} to {node.name}"
            reason = Reason("fetching", message, {"dataset": name, "node": node.name})
            outbox.tell(workload, "fetching", reason)
            outbox.store_conditions()
    lacks_image = bool(workload.shape.images) and pull_for(ctx, workload)
    return bool(cold) or lacks_image
