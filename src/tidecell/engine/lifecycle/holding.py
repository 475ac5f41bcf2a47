"""Keeping the places that were chosen for a blocked workload, and giving them up (rule 8).

What is free of a held cell is taken out of its room, so it keeps out seats and not loans. A held
node keeps its room, and `placement.filter` hides the places there from other borrowers.
"""

from collections.abc import Iterable

from tidecell.engine.lifecycle.context import Context
from tidecell.engine.state import occupancy
from tidecell.engine.state.capacity import shared_demand
from tidecell.engine.state.cells import Cell, Commons, Hold
from tidecell.engine.state.nodes import Node, Pool
from tidecell.engine.state.queues import Hardware, Holder, Place
from tidecell.engine.state.requests import WHOLE


def move(
    ctx: Context, holder: Holder, places: dict[Cell | Node, list[Place]], until: float | None
) -> None:
    """Give it these places in exchange for those that it had."""
    held, had = holder.workload.queue.pool.held, holder.places
    # Shorter jobs may backfill what is needed later than it was.
    is_later = until is not None and (holder.until is None or until > holder.until)
    for space, own in had.items():
        if held.get(space) is holder:
            del held[space]
            # One that has given up its hardware holds nothing, though its places may be the same.
            if own != places.get(space) or not holder.hardware:
                ctx.dirty.no_longer_held(space)
    holder.places, holder.until = places, until
    if holder.hardware:
        held.update(dict.fromkeys(places, holder))
        for space in places if is_later and holder.seats else ():
            ctx.dirty.opened(space)
    fill(holder)


def fill(holder: Holder) -> None:
    """Hold as much of its places as is free now."""
    if holder.seats:
        occupancy.drop_holds(holder.workload)
        for cell, places in holder.places.items() if holder.hardware else ():
            assert isinstance(cell, Cell)
            for place in places:
                _hold(holder, cell, place)


def refill(cell: Cell) -> None:
    """Hold what has come free in a cell, before anybody's turn. Its holder's may come last."""
    if holder := cell.commons.pool.held.get(cell):
        for hold in [each for each in holder.workload.holds if each.cell is cell]:
            occupancy.drop_hold(hold)
        for place in holder.places[cell]:
            _hold(holder, cell, place)


def need(ctx: Context, holder: Holder, nodes: Iterable[Node]) -> None:
    """Have other owners keep off these nodes, and no longer off the others that it needed."""
    needed, had = holder.workload.queue.pool.needed, holder.nodes
    for node in had:
        del needed[node]
    holder.nodes = [node for node in dict.fromkeys(nodes) if node not in needed]
    needed.update(dict.fromkeys(holder.nodes, holder))
    for node in had:
        if node not in needed:
            ctx.dirty.freed(node, None)
            ctx.dirty.offer_seats(node)


def close(ctx: Context, holder: Holder, nodes: Iterable[Node]) -> None:
    """Keep the seats that an oversized gang competes with off these nodes, and off no others."""
    had, holder.closed = holder.closed, frozenset(nodes)
    if not had <= holder.closed:
        ctx.dirty.wake_family(holder.workload.queue.top)


def note_newcomer(ctx: Context, node: Node) -> None:
    """What is let onto a closed node may never leave, so its holder must look at it again."""
    if (holder := node.pool.held.get(node)) and holder.closed:
        ctx.dirty.opened(node)


def release(ctx: Context, holder: Holder) -> None:
    """It is first no longer, so another may be."""
    workload, queue = holder.workload, holder.workload.queue
    move(ctx, holder, {}, None)
    need(ctx, holder, ())
    close(ctx, holder, ())
    del (queue.holders if holder.seats else queue.pool.loan_holders)[workload]
    give_up(ctx, holder, set(holder.hardware))
    queue.may_lack_holders = True
    ctx.dirty.nudge(queue)


def give_up(ctx: Context, holder: Holder, hardware: set[Hardware]) -> None:
    """It is no longer first for that hardware."""
    holder.hardware -= hardware
    for owner, _ in hardware:
        if isinstance(owner, Commons):
            ctx.dirty.nudge_family(owner.top)
            for queue in owner.queues:
                queue.may_lack_holders = True
        else:
            ctx.dirty.nudge_borrowers(owner)
            for queue in owner.queues:
                queue.is_nudged[False] = True


def release_all(ctx: Context, pool: Pool) -> None:
    of_cells = [holder for queue in pool.queues for holder in queue.holders.values()]
    for holder in (*of_cells, *pool.loan_holders.values()):
        release(ctx, holder)


def _hold(holder: Holder, cell: Cell, place: Place) -> None:
    (demand, cards), room = place, cell.room
    amounts = tuple(map(min, demand.amounts, room.free))
    fitting = tuple(card for card in cards if room.count_on(card, demand))
    memory, sharer = demand.card_memory, demand.sharer
    parts = [(shared_demand(len(fitting), demand.share, memory, sharer, amounts), fitting)]
    for card in cards:
        # Hold all the rest of a shared GPU, since any new sharer could keep the workload off it.
        if card not in fitting and (share := WHOLE - room.cards[card].share):
            parts.append((shared_demand(1, share, 0, sharer, (0,) * len(amounts)), (card,)))
    for part, own in parts:
        if own or any(part.amounts):
            occupancy.add_hold(Hold(holder.workload, cell, part, own))
