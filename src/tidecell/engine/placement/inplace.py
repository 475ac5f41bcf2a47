"""Giving a borrower a seat where it already runs, so that it need not restart (rule 3).

A replica is seated in a cell of its tenant that is bound around its GPUs, or in a spare cell that
can be bound there, or else in several smaller ones. A gang's minimum is seated whole or not at all,
and so is each segment.
"""

from collections import Counter
from collections.abc import Iterable
from enum import Enum, auto

from tidecell.engine.placement import spanning
from tidecell.engine.placement.gathering import Draft, Gathering
from tidecell.engine.state.capacity import ANYWHERE, CellKind, Demand, Room, mask_of
from tidecell.engine.state.cells import Cell, Commons, Part, Span, add_up_to, part_of
from tidecell.engine.state.nodes import Node
from tidecell.engine.state.plan import Plan
from tidecell.engine.state.requests import Role
from tidecell.engine.state.workloads import Replica, Workload
from tidecell.messages.records import Seat, SeatPart


class Chance(Enum):
    """What came of trying to seat one replica in place."""

    SEATED = auto()
    NEEDS_CELL = auto()  # It would be, if its tenant had a cell to bind there.
    NONE = auto()  # Not until something changes on its node.


def take_seats(plan: Plan, workload: Workload) -> int | None:
    """Seat all of its minimum or none of it, and then any other replica.

    Returns how many unbound cells it needs to get further, or None if no number would do.
    """
    loans = sorted(
        (r for r in workload.replicas if not r.cell), key=lambda r: (r.index, r.role.position)
    )
    segments = _by_segment(loans, workload.shape.segment)
    if not workload.has_seats:
        mark, lacking = plan.mark(), set[Node]()
        short = Counter(
            {
                role: workload.placed[role.position] - max(0, workload.spare(role, False))
                for role in workload.shape.roles
            }
        )
        hoped = short.copy()  # What it would still lack, were there cells enough.
        for segment in segments:
            if short[role := segment[0].role] > 0:
                chance = _seat_together(plan, segment)
                short[role] -= len(segment) * (chance is Chance.SEATED)
                if chance is not Chance.NONE and hoped[role] > 0:
                    hoped[role] -= len(segment)
                    if chance is Chance.NEEDS_CELL:
                        lacking.add(segment[0].node)
        if +short:
            used = {cell for replica in loans if replica.cell for cell in replica.cell.members}
            plan.roll_back(mark)
            return None if +hoped else len(lacking) + sum(not cell.node for cell in used)
    chances = [_seat_together(plan, segment) for segment in segments if not segment[0].cell]
    return 1 if Chance.NEEDS_CELL in chances else None


def has_mixed_segment(workload: Workload) -> bool:
    """A segment leaves whole, so one loan in it would let a call-back take its seats."""
    size = workload.shape.segment
    segments = _by_segment(workload.replicas, size) if size else ()
    return any(len({replica.cell is None for replica in each}) > 1 for each in segments)


def _by_segment(replicas: Iterable[Replica], size: int) -> list[list[Replica]]:
    segments: dict[tuple[Role, int], list[Replica]] = {}
    for replica in replicas:
        segments.setdefault((replica.role, replica.index // (size or 1)), []).append(replica)
    return list(segments.values())


def _seat_together(plan: Plan, segment: list[Replica]) -> Chance:
    mark = plan.mark()
    chances = {seat(plan, replica) for replica in segment}
    if chances == {Chance.SEATED}:
        return Chance.SEATED
    plan.roll_back(mark)
    return Chance.NONE if Chance.NONE in chances else Chance.NEEDS_CELL


def seat(plan: Plan, replica: Replica) -> Chance:
    node, chance = replica.node, Chance.NONE
    for commons in replica.workload.queue.chain:
        for cell in node.cells:
            if cell.commons is commons and _fits(replica, cell):
                plan.reseat(replica, cell)
                return Chance.SEATED
        for kind in node.model.kinds:
            if kind in commons.kinds and (offset := _free_offset(replica, kind)) is not None:
                if _bind_around(plan, replica, commons.spare(kind), offset):
                    return Chance.SEATED
                chance = Chance.NEEDS_CELL
        if node.pool.has_small_cells and spanning.parts(replica.workload):
            if _span_around(plan, replica, commons):
                return Chance.SEATED
            if _could_span(replica, commons):
                chance = Chance.NEEDS_CELL
    return chance


def seat_of(plan: Plan, node: Node, parts: tuple[Part, ...], demand: Demand) -> Cell:
    """Bind the cells of one replica's parts, and return its seat in them."""
    for part in parts:
        if not part.cell.node:
            plan.bind(part.cell, node, part.offset)
    is_plain = len(parts) == 1 and parts[0].demand.amounts == demand.amounts
    return parts[0].cell if is_plain else Span(node, parts)


def seat_again(plan: Plan, replica: Replica, old: Cell) -> bool:
    """Seat a victim that was spared. Its old seat will do even on a cordoned node."""
    if isinstance(old, Span):
        if _span_again(plan, replica, old.parts):
            return True
    elif old.node is replica.node and _fits(replica, old, old.room.blocking(0)):
        plan.reseat(replica, old)
        return True
    return seat(plan, replica) is Chance.SEATED


def seat_exactly(plan: Plan, replica: Replica, commons: Commons, stored: Seat) -> None:
    """Give a replica the very seat that it had, if there still is one."""
    if stored.parts:
        _span_exactly(plan, replica, commons, stored.parts)
        return
    node, offset = replica.node, stored.cell_offset
    kind = next((kind for kind in node.model.kinds if kind.size == stored.cell_gpus), None)
    for cell in node.cells:
        is_same = (cell.commons, cell.kind, cell.offset) == (commons, kind, offset)
        if is_same and _fits(replica, cell):
            plan.reseat(replica, cell)
            return
    inside = kind and not mask_of(replica.cards) & ~(kind.mask << offset)
    if kind and inside and node.stock.can_bind(node, offset, kind):
        same = commons.numbered(kind, stored.cell_number)
        _bind_around(plan, replica, same if same and not same.node else commons.spare(kind), offset)


def spare_cells(chain: tuple[Commons, ...]) -> int:
    """How many cells are neither bound nor held."""
    return sum(
        min(len(cells), len(commons.index.groups.get(kind.empty, ())))
        for commons in chain
        for kind, cells in commons.unbound.items()
    )


def _bind_around(plan: Plan, replica: Replica, cell: Cell | None, offset: int) -> bool:
    own = tuple(card - offset for card in replica.cards)
    if not cell or not cell.room.can_take(replica.demand, own):
        return False
    plan.bind(cell, replica.node, offset)
    plan.reseat(replica, cell)
    return True


def _fits(replica: Replica, cell: Cell, room: Room | None = None) -> bool:
    inside = not mask_of(replica.cards) & ~(cell.kind.mask << cell.offset)
    return inside and (room or cell.room).can_take(replica.demand, cell.own_cards(replica.cards))


def _free_offset(replica: Replica, kind: CellKind) -> int | None:
    """Where a cell of this kind could be bound around the replica."""
    node, cards = replica.node, mask_of(replica.cards)
    if kind.empty.count(replica.demand):
        for offset in range(0, node.model.whole.width, kind.width):
            if not cards & ~(kind.mask << offset) and node.stock.can_bind(node, offset, kind):
                return offset
    return None


def _span_around(plan: Plan, replica: Replica, commons: Commons) -> bool:
    node, demand, draft = replica.node, replica.demand, Draft()
    for thrifty in (True, False):
        if parts := Gathering(draft, commons, node, ANYWHERE, thrifty).seat(demand, replica.cards):
            plan.reseat(replica, seat_of(plan, node, parts, demand))
            return True
    return False


def _could_span(replica: Replica, commons: Commons) -> bool:
    """Whether the commons has small cells, and its node has a site for one but none in the way."""
    node = replica.node
    others = (cell for cell in node.cells if cell.commons is not commons)
    if any(mask_of(replica.cards) & cell.kind.mask << cell.offset for cell in others):
        return False
    has_sites = node.taken != node.model.whole.mask
    return has_sites and any(kind in commons.kinds for kind in node.model.kinds[:-1])


def _span_again(plan: Plan, replica: Replica, parts: tuple[Part, ...]) -> bool:
    """Seat it in these very parts, if they are free and their cells can be where they were."""
    node, mark = replica.node, plan.mark()
    for cell, offset, demand, cards in parts:
        if not cell.node and node.stock.can_bind(node, offset, cell.kind):
            plan.bind(cell, node, offset)
        is_there = cell.node is node and cell.offset == offset
        if not (is_there and cell.room.blocking(0).can_take(demand, cards)):
            plan.roll_back(mark)
            return False
    plan.reseat(replica, Span(node, parts))
    return True


def _span_exactly(
    plan: Plan, replica: Replica, commons: Commons, stored: tuple[SeatPart, ...]
) -> None:
    demand, kinds = replica.demand, {kind.size: kind for kind in replica.node.model.kinds}
    parts = []
    for each in stored:
        kind, offset = kinds.get(each.cell_gpus), each.cell_offset
        cell = commons.numbered(kind, each.cell_number) if kind else None
        if not cell or len(each.amounts) != len(demand.amounts):
            return
        own = tuple(card - offset for card in replica.cards if 0 <= card - offset < each.cell_gpus)
        parts.append(part_of(demand, cell, offset, own, each.amounts))
    fits_the_node = max(part.offset for part in parts) < replica.node.model.gpus
    if fits_the_node and add_up_to(demand, tuple(parts)):
        _span_again(plan, replica, tuple(parts))
