"""Making good a node that is out of service in a guaranteed domain (rule 12).

Its cell changes places with the nearest empty one of the root, which guarantees nobody anything. It
goes home as soon as the node is back, since the guarantee's shape is whole only then. The work in
it stays where it is, in the root's cell.
"""

from collections.abc import Iterator

from tidecell.engine.lifecycle import holding, stopping
from tidecell.engine.lifecycle.context import Context
from tidecell.engine.state import occupancy
from tidecell.engine.state.buddy import Stock
from tidecell.engine.state.cells import Cell, Commons
from tidecell.engine.state.domains import distance
from tidecell.engine.state.nodes import Node
from tidecell.engine.state.workloads import in_order
from tidecell.messages.reasons import Facts, Reason


def send_home(ctx: Context, stock: Stock) -> None:
    """End the replacements of nodes that are back, and those that are out of service too."""
    for home, node in sorted(stock.replaced.items(), key=lambda pair: pair[0].ordinal):
        cell = home.fixed_cell
        assert cell
        if not home.condition.is_closed or (node.condition.is_closed and not cell.seats):
            del stock.replaced[home]
            _send_home(ctx, cell, home, node)


def replace_one(ctx: Context, stock: Stock) -> bool:
    """Returns whether it has, after which the stock's damage must be charged anew."""
    stock.awaits_swap = False
    spare = ctx.cluster.root.commons.get(stock.nodes[0].pool)
    out = (node for node in stock.damaged if node.condition.is_closed)
    if not (spare and stock.model.whole in spare.kinds):
        return False
    for home in sorted(out, key=lambda node: node.ordinal):
        cell = home.fixed_cell
        if not cell or home not in stock.replaceable:
            stock.awaits_swap |= home in stock.replaced.values()
            continue
        if home in stock.replaced:
            continue
        choices = () if cell.seats else _vacant(stock, spare)
        order = {n: (distance(home, n), bool(n.loans), n.risk, n.ordinal) for n in choices}
        if not order:
            stock.awaits_swap = True
            continue
        node = stock.replaced[home] = min(order, key=order.__getitem__)
        _move(ctx, cell, node)
        message = f"{node.name} takes the place of {home.name} in the guarantee of "
        _tell(ctx, "node_replaced", f"{message}{cell.commons.owner}", cell, node)
        return True
    return False


def _vacant(stock: Stock, spare: Commons) -> Iterator[Node]:
    """The healthy nodes that the root could give up without unseating anybody."""
    whole = stock.model.whole
    for ordinal in spare.kinds[whole]:
        cell = spare.cells[ordinal]
        if cell.home and cell.node is cell.home and not (cell.seats or cell.room.blocked):
            yield cell.home
    if spare.unbound[whole]:
        free = (stock.nodes[entry.ordinal] for entry in stock.ranked()[whole.level])
        yield from (node for node in free if not node.room.blocked)


def _send_home(ctx: Context, cell: Cell, home: Node, node: Node) -> None:
    seats, owner = in_order(cell.seats), cell.commons.owner
    spare = ctx.cluster.root.commons[home.pool]
    message = f"{home.name} is in the guarantee of {owner} again, in place of {node.name}"
    if not (home.cells or spare.unbound[cell.kind]):
        for workload in dict.fromkeys(replica.workload for replica in seats):
            stopping.unseat_all(ctx, workload, Reason("node_returned", message))
        seats = []
    for replica in seats:
        occupancy.reseat(replica, None, ctx.now)
    _move(ctx, cell, home)
    if seats:
        other = node.cells[0] if node.cells else spare.spare(cell.kind)
        assert other
        _release_holder(ctx, other)
        if not other.node:
            other.bind(node, 0)
        for replica in seats:
            occupancy.reseat(replica, other, ctx.now)
            ctx.outbox.store(replica.workload)
    _tell(ctx, "node_returned", message, cell, home)


def _move(ctx: Context, cell: Cell, node: Node) -> None:
    old = cell.node
    assert old
    for each in (cell, *node.cells):
        _release_holder(ctx, each)
    cell.move_to(node)
    ctx.dirty.condition_changed(old)
    ctx.dirty.condition_changed(node)
    ctx.outbox.store_conditions()


def _release_holder(ctx: Context, cell: Cell) -> None:
    if holder := cell.commons.pool.held.get(cell):
        holding.release(ctx, holder)


def _tell(ctx: Context, code: str, message: str, cell: Cell, node: Node) -> None:
    facts: Facts = {"tenant": cell.commons.owner.name, "node": node.name}
    ctx.outbox.notice(Reason(code, message, facts))
