"""Leaving others the CPU, memory and GPUs that they use on a shared node (rule 1)."""

from operator import sub

from tidecell.engine.nodes import Node
from tidecell.engine.rooms import Room, cards_in, mask_of
from tidecell.engine.stock import Stock
from tidecell.engine.tenants import Tenant
from tidecell.messages.states import Phase


def settle(node: Node) -> None:
    """Take what outsiders use out of the node's room, as far as that is free."""
    room, used = node.room, node.condition.outside
    before = node.outside or (0,) * len(room.free)
    had = [free + taken for free, taken in zip(room.free, before, strict=True)]
    taken = tuple(map(min, had, (used.get(name, 0) for name in node.model.capacity)))
    node.set_room(room.kind.room(room.cards, tuple(map(sub, had, taken)), room.blocked))
    node.outside = taken if any(taken) else ()
    (node.pool.shared.add if node.outside else node.pool.shared.discard)(node)


def left_for_seats(node: Node, room: Room) -> Room:
    """A cell's room, less what its node lacks even once the loans there are called back."""
    most = list(map(sub, node.model.whole.capacity, node.outside))
    for replica in node.seats:
        most = list(map(sub, most, replica.demand.amounts))
    free = tuple(max(0, min(pair)) for pair in zip(room.free, most, strict=True))
    return room.kind.room(room.cards, free, room.blocked)


def gpus_for(node: Node, count: int) -> tuple[int, ...]:
    """Which GPUs stand for so many: idle ones, and first those that no cell is bound to."""
    model, kept = node.model, node.condition.outside_gpus[:count]
    alive = [r for r in node.replicas() if r.phase is not Phase.PLACED] + list(node.quarantined)
    taken = {card for replica in alive for card in replica.cards}
    taken |= {model.card_of[gpu] for gpu in (*kept, *node.condition.broken_gpus)}
    leaving = {card for replica in node.leaving for card in replica.cards}
    cards = sorted(
        cards_in((1 << model.gpus) - 1 & ~mask_of(taken)),
        key=lambda card: (card in leaving, node.room.cards[card][0], node.taken >> card & 1, -card),
    )
    return tuple(sorted((*kept, *(model.gpu_at[card] for card in cards[: count - len(kept)]))))


def squeezed(stock: Stock) -> set[Tenant]:
    """The owners whose cells cannot all have their CPU and memory."""
    owners = [commons for commons in stock.owners if commons.owner.parent]
    nodes = [stock.nodes[ordinal] for ordinal in stock.ordinals]
    found: set[Tenant] = set()
    for node in (node for node in nodes if node.outside):
        cells = [cell for cell in node.cells if cell.commons.owner.parent]
        owed = map(sum, zip(node.outside, *(cell.kind.capacity for cell in cells), strict=True))
        if any(need > has for need, has in zip(owed, node.model.whole.capacity, strict=True)):
            found.update(cell.commons.owner for cell in cells)
    spare = sum(_clear_cards(node) for node in nodes)
    for commons in reversed(owners):
        kinds = [kind for kind in commons.unbound if kind.model is stock.model]
        unbound = sum(kind.width * len(commons.unbound[kind]) for kind in kinds)
        spare -= unbound
        if unbound and spare < 0:
            found.add(commons.owner)
    return found


def _clear_cards(node: Node) -> int:
    """Its unbound cards, less those whose share of the rest outsiders have taken."""
    width, capacity = node.model.whole.width, node.model.whole.capacity
    lost = (
        -(-used * width // has) for used, has in zip(node.outside, capacity, strict=False) if has
    )
    return max(0, width - node.taken.bit_count() - max(lost, default=0))
