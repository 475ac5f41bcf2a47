"""What operators and back ends say of nodes: faults, cordons, and use by foreign processes.

Each input edits the node's condition, and `damage.node_changed` draws the consequences (rule 12).
"""

from tidecell.engine.lifecycle import checks, damage, exits, stopping
from tidecell.engine.lifecycle.context import Context
from tidecell.engine.lifecycle.damage import about
from tidecell.engine.state import foreign_usage
from tidecell.engine.state.capacity import mask_of
from tidecell.engine.state.cluster import Cluster
from tidecell.engine.state.nodes import Node
from tidecell.engine.state.workloads import in_order
from tidecell.messages.inputs import NodeReport, SetHealth
from tidecell.messages.reasons import Reason, RefusedError
from tidecell.messages.states import Phase
from tidecell.specs.quantities import plural


def set_health(ctx: Context, change: SetHealth, cause: str = "", kill: bool = True) -> None:
    """Without `kill`, what runs on broken hardware goes on."""
    node = ctx.cluster.node(change.node)
    condition, gpus = node.condition, set(change.gpus)
    if unknown := gpus - node.model.card_of.keys():
        message = f"{node.name} has {plural(node.model.gpus, 'GPU')}, so no GPU {min(unknown)}"
        raise RefusedError(about(node, "unknown_gpu", message))
    before = condition.broken, condition.broken_gpus
    if gpus:
        broken = set(condition.broken_gpus)
        condition.broken_gpus = tuple(sorted(broken | gpus if change.broken else broken - gpus))
    else:
        condition.broken = change.broken
        condition.broken_gpus = condition.broken_gpus if change.broken else ()
    what = f"GPU {', '.join(map(str, sorted(gpus)))} of {node.name}" if gpus else node.name
    state = "broken" if change.broken else "mended"
    message = f"{what} is {state} ({cause})" if cause else f"{what} is {state}"
    reason = about(node, state, message)
    if change.broken and kill:
        _lose_work(ctx, node, reason)
    if not change.broken and before != (condition.broken, condition.broken_gpus):
        checks.await_check(ctx, node)
    damage.node_changed(ctx, node, reason, alert=change.broken)


def gpus_set_aside(cluster: Cluster) -> dict[str, list[int]]:
    found = {}
    for stock in (stock for pool in cluster.pools.values() for stock in pool.stocks.values()):
        for node in stock.damaged:
            condition = node.condition
            is_closed = condition.cordoned or condition.check == "failed"
            is_out = condition.broken or (is_closed and not (node.seats or node.loans))
            if gpus := node.model.card_of if is_out else condition.broken_gpus:
                found[node.name] = sorted(gpus)
    return found


def report(ctx: Context, report: NodeReport) -> None:
    """Reports come by the thousand, so what they cost the guarantees is left for `review`."""
    node = ctx.cluster.node(report.node)
    condition, name = node.condition, node.name
    used = {key: n for key, n in (report.amounts | {"gpu": report.gpus}).items() if n > 0}
    if report.state != condition.reported:
        if condition.reported in ("lost", "cordoned"):
            checks.await_check(ctx, node)
        condition.reported, lost = report.state, report.state == "lost"
        reason = about(node, report.state, f"{name} is {report.state}")
        is_planned = report.removed and not (node.seats or node.loans)
        if lost:
            _lose_work(ctx, node, reason)
        damage.node_changed(ctx, node, reason, alert=lost and not is_planned, later=True)
    no_gpus = ctx.cluster.caches.images.no_gpus
    if report.image_gpus_fault != no_gpus.get(name, ""):
        no_gpus[name] = report.image_gpus_fault
        if not report.image_gpus_fault:
            del no_gpus[name]
        ctx.outbox.store_conditions()
        ctx.dirty.wake_pool(node.pool)
    if report.which_gpus:
        cede_gpus(ctx, node, report.which_gpus, later=True)
    if used != condition.outside:
        had_gpus, condition.outside = "gpu" in condition.outside, used
        ctx.outbox.store_conditions()
        if had_gpus and not report.gpus:
            cede_gpus(ctx, node, (), later=True)
        _share(ctx, node)


def review(ctx: Context) -> None:
    """Work out, once for all reports since the last call, what they cost the guarantees."""
    while ctx.dirty.shared:
        _share(ctx, ctx.dirty.shared.popitem()[0])
    while ctx.dirty.damaged:
        damage.charge(ctx, *ctx.dirty.damaged.popitem())
    _report_squeezes(ctx)


def _share(ctx: Context, node: Node) -> None:
    """Set aside what foreign pods use on the node. Replicas that have yet to launch give way."""
    before, was_overdrawn = node.outside, node.overdrawn
    for replica in reversed([r for r in node.replicas() if r.phase is Phase.PLACED]):
        if not foreign_usage.fit(node):
            message = f"others have taken its place on {node.name}"
            stopping.withdraw(ctx, [replica], about(node, "outside_use", message))
    foreign_usage.settle(node)
    if node.overdrawn != was_overdrawn:
        state = "more than is free" if node.overdrawn else "no more than is free again"
        reason = about(node, "outside_use", f"on {node.name} others use {state}")
        damage.node_changed(ctx, node, reason, later=True)
    if "gpu" in node.condition.outside:
        cede_gpus(ctx, node, foreign_usage.gpus_for(node), later=True)
    ctx.dirty.foreign_usage_settled(node, has_changed=node.outside != before)


def recall_squeezes(ctx: Context, old: Cluster) -> None:
    """Copy which guarantees were short already, so that a rebuild does not repeat the alerts."""
    for pool in old.pools.values():
        for was in (stock for stock in pool.stocks.values() if stock.squeezed):
            names = {tenant.name for tenant in was.squeezed}
            for stock in ctx.dirty.squeezed:
                if (stock.nodes[0].pool.name, stock.model.name) == (pool.name, was.model.name):
                    stock.squeezed = {c.owner for c in stock.owners if c.owner.name in names}


def _report_squeezes(ctx: Context) -> None:
    """Alert of the guarantees whose CPU or memory foreign pods have newly taken."""
    while ctx.dirty.squeezed:
        stock = ctx.dirty.squeezed.popitem()[0]
        before, stock.squeezed = stock.squeezed, foreign_usage.squeezed(stock)
        for tenant in sorted(stock.squeezed - before, key=str):
            message = (
                f"the guarantee of {tenant} is short of CPU or memory that others use "
                f"on nodes of type {stock.model.name}"
            )
            reason = Reason("guarantee_short", message, {"tenant": tenant.name})
            ctx.outbox.notice(reason, alert=True)


def cede_gpus(ctx: Context, node: Node, gpus: tuple[int, ...], later: bool = False) -> None:
    """Foreign processes use these GPUs, so start nothing new there. What runs there goes on."""
    if gpus != node.condition.outside_gpus:
        node.condition.outside_gpus = gpus
        which = f"GPU {', '.join(map(str, gpus))}" if gpus else "no GPU"
        message = f"{which} of {node.name} is left to processes that Tidecell did not start"
        reason = about(node, "outside_use", message, gpus=len(gpus))
        damage.node_changed(ctx, node, reason, later=later)


def cordon(ctx: Context, name: str, drain: bool) -> None:
    node = ctx.cluster.node(name)
    node.condition.cordoned = True
    node.condition.draining |= drain
    state = "draining" if node.condition.draining else "cordoned"
    damage.node_changed(ctx, node, about(node, state, f"{name} is {state}"))


def uncordon(ctx: Context, name: str) -> None:
    """By this the operator also says that the node's quarantined replicas are gone."""
    node = ctx.cluster.node(name)
    if node.condition.cordoned or node.condition.check or node.quarantined:
        checks.await_check(ctx, node)
    node.condition.cordoned = node.condition.draining = node.condition.is_blamed = False
    node.condition.launch_failures = 0
    ctx.cluster.caches.forget_failures(node)
    for replica in list(node.quarantined):
        exits.give_up(ctx, replica.attempt)
    damage.node_changed(ctx, node, about(node, "uncordoned", f"{name} is uncordoned"))


def _lose_work(ctx: Context, node: Node, reason: Reason) -> None:
    cards = mask_of(node.model.card_of[gpu] for gpu in node.condition.broken_gpus)
    for replica in in_order(node.replicas()):
        hit = node.condition.is_dead or cards & mask_of(replica.cards)
        if hit and replica in replica.workload.replicas:
            stopping.lose(ctx, replica, reason, kill=True)
    if node.condition.is_dead:
        # A dead node will confirm no exit.
        for replica in [*node.leaving, *node.quarantined]:
            node.quarantined.pop(replica, None)
            exits.give_up(ctx, replica.attempt)
