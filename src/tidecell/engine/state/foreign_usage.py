"""Leaving other schedulers, or *outsiders*, what they use on a shared node (rule 1).

A node on which they use more than is free is *overdrawn*, and closed until enough has left.
"""

from collections import Counter
from operator import add, le, sub

from tidecell.engine.state.buddy import Stock
from tidecell.engine.state.nodes import Node
from tidecell.engine.state.tenants import Tenant
from tidecell.messages.states import Phase


def settle(node: Node) -> None:
    """Take what outsiders use out of the node's room, as far as that is free."""
    room, had = node.room, _without_outsiders(node)
    taken = tuple(map(min, had, _amounts(node)))
    node.overdrawn = not fit(node)
    if (outside := taken if any(taken) else ()) != node.outside:
        node.set_room(room.kind.room(room.cards, tuple(map(sub, had, taken)), room.blocked))
        node.outside, node.stock.stale[node] = outside, None
        if outside:
            node.pool.shared.add(node)
        else:
            node.pool.shared.discard(node)
        for cell in node.cells:
            cell.mirror_outsiders()


def fit(node: Node) -> bool:
    """Whether what Tidecell has placed leaves others all that they use."""
    if not node.condition.outside:
        return True
    has_amounts = all(map(le, _amounts(node), _without_outsiders(node)))
    return has_amounts and _gpu_count(node) <= len(_idle_cards(node))


def gpus_for(node: Node) -> tuple[int, ...]:
    """Which idle GPUs stand for theirs: those that did, and then those that no cell is bound to."""
    model, condition = node.model, node.condition
    leaving = {card for replica in node.leaving for card in replica.cards}
    placed = {card for r in node.replicas() if r.phase is Phase.PLACED for card in r.cards}

    def cost(card: int) -> tuple[int, ...]:
        gpu = model.gpu_at[card]
        fresh, broken = gpu not in condition.outside_gpus, gpu in condition.broken_gpus
        return fresh, broken, card in leaving, card in placed, node.taken >> card & 1, -card

    cards = sorted(_idle_cards(node), key=cost)[: _gpu_count(node)]
    return tuple(sorted(model.gpu_at[card] for card in cards))


def squeezed(stock: Stock) -> set[Tenant]:
    """The owners whose cells cannot all have their CPU and memory."""
    owners = [commons for commons in stock.owners if commons.owner.parent]
    nodes = [stock.nodes[ordinal] for ordinal in stock.ordinals]
    found: set[Tenant] = set()
    for node in (node for node in nodes if node.outside):
        owned = (cell for cell in node.cells if cell.commons.owner.parent)
        cells = [cell for cell in owned if ~cell.room.blocked & cell.kind.mask]
        owed = map(sum, zip(node.outside, *(cell.kind.assured for cell in cells), strict=True))
        if any(need > has for need, has in zip(owed, node.model.whole.capacity, strict=True)):
            found.update(cell.commons.owner for cell in cells)
    clear = Counter(map(_clear_cards, nodes))
    kinds = stock.model.kinds
    # For each level, the cards in its whole cells that no older guarantee needs.
    spare = [sum(n * (cards - cards % k.width) for cards, n in clear.items()) for k in kinds]
    for commons in reversed(owners):
        for kind in kinds:
            cards = kind.width * len(commons.unbound.get(kind, ()))
            for level in range(kind.level + 1) if cards else ():
                spare[level] -= cards
                if spare[level] < 0:
                    found.add(commons.owner)
    return found


def _amounts(node: Node) -> list[int]:
    used = node.condition.outside
    return [min(used.get(name, 0), most) for name, most in node.model.capacity.items()]


def _gpu_count(node: Node) -> int:
    return min(node.condition.outside.get("gpu", 0), node.model.gpus)


def _without_outsiders(node: Node) -> tuple[int, ...]:
    return tuple(map(add, node.room.free, node.outside)) if node.outside else node.room.free


def _idle_cards(node: Node) -> set[int]:
    """Those on which nothing has been launched, or all of that is on its way out."""
    alive = [r for r in node.replicas() if r.phase is not Phase.PLACED] + list(node.quarantined)
    return set(range(node.model.gpus)).difference(*(replica.cards for replica in alive))


def _clear_cards(node: Node) -> int:
    """Its unbound cards, less those whose share of the rest outsiders have taken."""
    whole = node.model.whole
    width, beyond = whole.width, map(sub, node.outside, map(sub, whole.capacity, whole.assured))
    lost = (
        -(-used * width // has) for used, has in zip(beyond, whole.assured, strict=False) if has
    )
    # Each of their GPUs is charged to a cell already, with its share.
    cards = max(lost, default=0) - len(node.condition.outside_gpus)
    return max(0, width - node.taken.bit_count() - max(0, cards))
