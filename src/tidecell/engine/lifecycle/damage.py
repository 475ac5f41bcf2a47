"""Charging unusable hardware to unbound cells: the root's, then the newest guarantee's (rule 12).

Every damaged card is thus bound to some cell, so the free cells are always healthy.
"""

from collections import Counter

from tidecell.engine.state.buddy import Stock
from tidecell.engine.state.capacity import CLOSED, cards_in
from tidecell.engine.state.cells import Cell, Commons
from tidecell.engine.state.cluster import Cluster
from tidecell.engine.state.dirty import Dirty
from tidecell.engine.state.nodes import Node
from tidecell.engine.state.tenants import Tenant


def reassess(node: Node, dirty: Dirty) -> None:
    """Bring the books in line with the node's condition."""
    node.set_room(node.room.blocking(node.unusable()))
    for cell in node.cells:
        cell.mirror_damage()
        dirty.families[cell.commons.top] = None
    if node.room.blocked:
        node.stock.damaged[node] = None
    else:
        node.stock.damaged.pop(node, None)
        _discharge(node)
    dirty.stocks[node.stock] = dirty.rebound[node] = None
    dirty.freed(node, None)


def recharge(stock: Stock, dirty: Dirty) -> None:
    before = _charges(stock)
    for node in stock.damaged:
        _discharge(node)
    # Dead nodes first: they cost the most.
    nodes = sorted(stock.damaged, key=lambda node: (node.room.blocked != CLOSED, node.ordinal))
    stock.last_charged = -1
    for position, commons in enumerate(stock.owners):
        for node in nodes:
            if _charge(node, commons):
                stock.last_charged = position
    after = _charges(stock)
    for charge in before | after:
        if charge not in before or charge not in after:
            cell, node, _ = charge
            dirty.families[cell.commons.top] = dirty.rebound[node] = None


def _charges(stock: Stock) -> dict[tuple[Cell, Node, int], None]:
    return {(cell, node, cell.offset): None for node in stock.damaged for cell in node.cells}


def _discharge(node: Node) -> None:
    for cell in [cell for cell in node.cells if not cell.seats and not cell.fixed]:
        cell.unbind()


def _charge(node: Node, commons: Commons) -> bool:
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
