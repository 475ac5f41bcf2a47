"""Taking unusable hardware out of service, and deciding whose guarantee bears the loss (rule 12).

Each damaged card is charged to a cell that is bound over it. Spare cells are used for that: the
root's first, and then those of the newest guarantee. So a cell that is still unbound can always be
bound to healthy hardware.
"""

from collections import Counter

from tidecell.engine.lifecycle import history, replacements, stopping
from tidecell.engine.lifecycle.context import Context
from tidecell.engine.state.buddy import Stock
from tidecell.engine.state.capacity import CLOSED, cards_in, mask_of
from tidecell.engine.state.cells import Cell, Commons
from tidecell.engine.state.cluster import Cluster
from tidecell.engine.state.dirty import Dirty
from tidecell.engine.state.nodes import Node
from tidecell.engine.state.tenants import Tenant
from tidecell.messages.reasons import Facts, Reason
from tidecell.specs.quantities import plural


def about(node: Node, code: str, message: str, **facts: int) -> Reason:
    """A reason that has the node among its facts."""
    return Reason(code, message, {"node": node.name, **facts})


def node_changed(
    ctx: Context, node: Node, reason: Reason, *, alert: bool = False, later: bool = False
) -> None:
    """Act on a node's new condition, which is a fault if it raises an `alert`.

    With `later`, `nodes.review` charges the guarantees.
    """
    if alert:
        history.note_fault(ctx, node, reason)
    else:
        history.note_repair(ctx, node)
    stock, pending = node.stock, ctx.dirty.damaged
    before = pending[stock] if stock in pending else shortfalls(ctx.cluster, stock)
    reassess(ctx, node)
    blocked = node.room.blocked
    hit = (r for r in node.replicas() if blocked == CLOSED or blocked & mask_of(r.cards))
    stopping.withdraw(ctx, hit, reason)
    ctx.outbox.notice(reason, alert)
    if later:
        ctx.dirty.charge_later(stock, before)
    else:
        charge(ctx, stock, before)


def reassess(ctx: Context, node: Node) -> None:
    """Block on the node, and in the cells bound to it, what its condition makes unusable."""
    node.set_room(node.room.blocking(node.unusable()))
    for cell in node.cells:
        cell.mirror_damage()
    ctx.dirty.condition_changed(node)
    if node.room.blocked:
        node.stock.damaged[node] = None
    else:
        node.stock.damaged.pop(node, None)
        _discharge(node)
    if node.condition.is_draining:
        ctx.draining[node] = None
    elif node in ctx.draining:
        del ctx.draining[node]
        # Its service replicas may stay, so their services give up the moves that still wait.
        for fleet in filter(None, (replica.workload.fleet for replica in node.replicas())):
            ctx.dirty.reconcile(fleet)


def charge(ctx: Context, stock: Stock, before: Counter[Tenant]) -> None:
    """Charge a stock's damage anew, and alert of each guarantee that is shorter than `before`."""
    ctx.dirty.charged(stock)
    make_good(ctx, stock)
    for tenant, short in shortfalls(ctx.cluster, stock).items():
        if short > before.get(tenant, 0):
            message = f"the guarantee of {tenant} is {plural(short, 'GPU')} short"
            facts: Facts = {"tenant": tenant.name, "gpu": short}
            ctx.outbox.notice(Reason("guarantee_short", message, facts), alert=True)


def make_good(ctx: Context, stock: Stock) -> None:
    """Charge the damage anew, and replace the nodes that are out of guaranteed domains."""
    replacements.send_home(ctx, stock)
    _recharge(stock, ctx.dirty)
    while stock.replaceable and replacements.replace_one(ctx, stock):
        _recharge(stock, ctx.dirty)


def _recharge(stock: Stock, dirty: Dirty) -> None:
    """Unbind the cells that only cover damage, and cover it again from the start."""
    before = _charges(stock)
    for node in stock.damaged:
        _discharge(node)
    # Dead nodes first: they cost the most.
    nodes = sorted(stock.damaged, key=lambda node: (node.room.blocked != CLOSED, node.ordinal))
    stock.last_charged = -1
    for position, commons in enumerate(stock.owners):
        for node in nodes:
            if _cover(node, commons):
                stock.last_charged = position
    after = _charges(stock)
    for binding in before | after:
        if binding not in before or binding not in after:
            cell, node, _ = binding
            dirty.wake_family(cell.commons.top)
            dirty.offer_seats(node)


def _charges(stock: Stock) -> dict[tuple[Cell, Node, int], None]:
    return {(cell, node, cell.offset): None for node in stock.damaged for cell in node.cells}


def _discharge(node: Node) -> None:
    for cell in [cell for cell in node.cells if not cell.seats and not cell.fixed]:
        cell.unbind()


def _cover(node: Node, commons: Commons) -> bool:
    model, charged = node.model, False
    kinds = model.kinds[::-1] if node.room.blocked == CLOSED else model.kinds
    for kind in kinds:
        for card in cards_in(node.room.blocked & model.whole.mask & ~node.taken):
            offset = card - card % kind.width
            if (cell := commons.last_spare(kind)) and node.stock.can_bind(node, offset, kind):
                cell.bind(node, offset)
                charged = True
    return charged


def shortfalls(cluster: Cluster, stock: Stock) -> Counter[Tenant]:
    """The unusable GPUs in each guarantee. The root guarantees nobody anything."""
    short = Counter[Tenant]()
    for node in stock.damaged:
        for cell in node.cells:
            if cell.commons.owner is not cluster.root:
                short[cell.commons.owner] += _unusable(cell)
    return +short


def _unusable(cell: Cell) -> int:
    cards = cards_in(cell.room.blocked & ((1 << cell.kind.size) - 1))
    return len(cell.kind.model.physical(cards))
