"""The virtual layer: the cells that a tenant owns, and their binding to hardware."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from operator import sub
from typing import TYPE_CHECKING, NamedTuple

from tidecell.engine.state.capacity import CLOSED, Cards, CellKind, Demand, Room, shared_demand
from tidecell.engine.state.index import Index, Occupants
from tidecell.engine.state.requests import WHOLE
from tidecell.engine.state.scoring import Mix

if TYPE_CHECKING:
    from tidecell.engine.state.nodes import Node, Pool
    from tidecell.engine.state.queues import Hardware, Queue
    from tidecell.engine.state.tenants import Tenant
    from tidecell.engine.state.workloads import Replica, Workload


@dataclass(slots=True, eq=False, repr=False)
class Cell:
    """A virtual piece of hardware that a tenant owns. `room` counts seats and holds, never loans.

    A cell is bound to a node while it has seats, is `fixed` (pinned, or part of a domain), or is
    charged with damaged hardware. The index lists it as `filed`: its room, less what other
    schedulers must have taken from it.
    """

    commons: Commons
    kind: CellKind
    ordinal: int
    number: int  # Among those of its kind.
    room: Room = field(init=False)
    filed: Room = field(init=False)
    _lack: tuple[int, ...] = ()
    seats: dict[Replica, None] = field(default_factory=dict)
    node: Node | None = None
    offset: int = 0
    fixed: bool = False
    home: Node | None = None  # Where a fixed cell is, unless another node replaces that one.
    members: tuple[Cell, ...] = field(init=False)  # The commons' cells that a seat here is in.

    def __post_init__(self) -> None:
        self.room = self.filed = self.kind.empty
        self.members = (self,)

    def set_room(self, room: Room) -> None:
        index = self.commons.index
        filed = room.at_most(map(sub, room.free, self._lack)) if self._lack else room
        index.remove(self.filed, self.ordinal)
        index.add(filed, self.ordinal)
        self.room, self.filed = room, filed

    @property
    def hardware(self) -> Hardware:
        return self.commons, self.kind.model

    def add(self, replica: Replica) -> None:
        cards = self.own_cards(replica.cards) if self.offset else replica.cards
        self.set_room(self.room.take(replica.demand, cards))
        self.seats[replica] = None

    def remove(self, replica: Replica) -> None:
        cards = self.own_cards(replica.cards) if self.offset else replica.cards
        self.set_room(self.room.give(replica.demand, cards))
        del self.seats[replica]

    def use_of(self, replica: Replica) -> tuple[Demand, Cards]:
        """What a replica that is seated here takes of this cell."""
        if (seat := replica.cell) is self:
            return replica.demand, self.own_cards(replica.cards)
        assert isinstance(seat, Span)
        return seat.part_in(self)

    def own_cards(self, cards: Cards) -> Cards:
        """A node's cards, counted from the start of this cell."""
        return tuple(card - self.offset for card in cards) if self.offset else cards

    def node_cards(self, own: Cards) -> Cards:
        """The reverse of `own_cards`."""
        return tuple([card + self.offset for card in own]) if self.offset else own

    def bind(self, node: Node, offset: int) -> None:
        self.node, self.offset = node, offset
        node.cells.append(self)
        node.stock.set_taken(node, node.taken | self.kind.mask << offset)
        node.stock.unbound[self.kind.level] -= 1
        del self.commons.unbound[self.kind][self]
        if node.room.blocked:
            self.mirror_damage()
        if node.outside:
            self.mirror_outsiders()

    def fix_to(self, node: Node) -> None:
        self.fixed, self.home, node.fixed_cell = True, node, self
        self.bind(node, 0)

    def move_to(self, node: Node) -> None:
        """Move a fixed cell that has no seats. The cell that is fixed there takes its place."""
        old, others = self.node, list(node.cells)
        assert old
        self.unbind()
        for other in others:
            other.unbind()
            other.bind(old, 0)
        self.bind(node, 0)

    def unbind(self) -> None:
        node = self.node
        assert node
        node.cells.remove(self)
        node.stock.set_taken(node, node.taken & ~(self.kind.mask << self.offset))
        node.stock.unbound[self.kind.level] += 1
        self.commons.unbound[self.kind][self] = None
        self.node, self.offset = None, 0
        if self.room.blocked:
            self.mirror_damage()
        if self._lack:
            self.mirror_outsiders()

    def mirror_outsiders(self) -> None:
        """Take out of the cell what other schedulers use beyond the rest of its node."""
        rest = map(sub, self.kind.model.whole.capacity, self.kind.capacity)
        self._lack = tuple(map(sub, self.node.outside, rest)) if self.node else ()
        self.set_room(self.room)

    def mirror_damage(self) -> None:
        blocked = self.node.room.blocked if self.node else 0
        if blocked != CLOSED:
            blocked = blocked >> self.offset & self.kind.mask
        self.set_room(self.room.blocking(blocked))


class Part(NamedTuple):
    """What a replica takes of one cell, which is bound at `offset` on its node."""

    cell: Cell
    offset: int
    demand: Demand
    cards: Cards  # Counted from the start of the cell.


class Span(Cell):
    """One replica's seat in several cells of one commons, which are bound on its node (rule 1).

    It is in no index and has no room of its own. Each member cell counts the replica's part, and
    lists the replica among its seats.
    """

    __slots__ = ("parts",)

    def __init__(self, node: Node, parts: tuple[Part, ...]) -> None:
        first = parts[0].cell
        super().__init__(first.commons, node.model.whole, first.ordinal, first.number, node=node)
        self.parts, self.members = parts, tuple(part.cell for part in parts)

    def part_in(self, cell: Cell) -> tuple[Demand, Cards]:
        return next((part.demand, part.cards) for part in self.parts if part.cell is cell)

    def add(self, replica: Replica) -> None:
        for cell, _, demand, cards in self.parts:
            cell.set_room(cell.room.take(demand, cards))
            cell.seats[replica] = None
        self.seats[replica] = None

    def remove(self, replica: Replica) -> None:
        for cell, _, demand, cards in self.parts:
            cell.set_room(cell.room.give(demand, cards))
            del cell.seats[replica]
        del self.seats[replica]

    def bind(self, node: Node, offset: int) -> None:
        """Undo `unbind`."""
        for part in self.parts:
            if not part.cell.node:
                part.cell.bind(node, part.offset)

    def unbind(self) -> None:
        """Give back the hardware of the members that nothing else keeps bound."""
        for cell in self.members:
            if not (cell.seats or cell.fixed or cell.room.blocked):
                cell.unbind()


def share_out(
    demand: Demand, cards: Cards, rooms: Mapping[Cell, Room], offsets: Mapping[Cell, int]
) -> tuple[Part, ...] | None:
    """Divide a demand for some free cards of a node among cells, or None if they have too little.

    The cells that it leaves the least GPU in give their CPU and memory first, since no other seat
    could use those.
    """
    own = {
        cell: tuple(card - at for card in cards if at <= card < at + cell.kind.size)
        for cell, at in offsets.items()
    }
    left, parts = _charged(demand, own.items()), []
    for cell in sorted(own, key=lambda c: (not own[c], rooms[c].gpu - len(own[c]) * demand.share)):
        amounts = tuple(map(min, left, rooms[cell].free))
        left = tuple(map(sub, left, amounts))
        if own[cell] or any(amounts):
            parts.append(part_of(demand, cell, offsets[cell], own[cell], amounts))
    return None if any(left) else tuple(sorted(parts, key=lambda part: part.offset))


def part_of(demand: Demand, cell: Cell, offset: int, own: Cards, amounts: tuple[int, ...]) -> Part:
    part = shared_demand(len(own), demand.share, demand.card_memory, demand.sharer, amounts)
    return Part(cell, offset, part, own)


def add_up_to(demand: Demand, parts: tuple[Part, ...]) -> bool:
    totals = tuple(map(sum, zip(*(part.demand.amounts for part in parts), strict=True)))
    charged = _charged(demand, ((part.cell, part.cards) for part in parts))
    return totals == charged and sum(len(part.cards) for part in parts) == demand.cards


def _charged(demand: Demand, cards: Iterable[tuple[Cell, Cards]]) -> tuple[int, ...]:
    """A cell's share of its node is rounded down. What that cut off comes with each whole card."""
    kinds = [cell.kind for cell, own in cards for _ in own] if demand.share == WHOLE else []
    if not kinds:
        return demand.amounts
    whole = kinds[0].model.whole
    cut_off = (
        sum(has * kind.width % whole.width * (whole.width // kind.width) for kind in kinds)
        for has in whole.capacity
    )
    return tuple(
        max(0, amount - cut // whole.width**2)
        for amount, cut in zip(demand.amounts, cut_off, strict=True)
    )


@dataclass(slots=True, eq=False)
class Hold:
    """The free part of what a waiting workload needs in one cell."""

    workload: Workload
    cell: Cell
    demand: Demand
    cards: Cards


class Commons:
    """One tenant's cells in one pool that it has not handed down."""

    def __init__(self, owner: Tenant, pool: Pool) -> None:
        self.owner = owner
        self.pool = pool
        self.cells: list[Cell] = []
        self.mix = Mix()
        self.index = Index(self.cells, self.mix)
        self.unbound: dict[CellKind, dict[Cell, None]] = {}
        self.seats = Occupants()
        self.top = self  # The highest commons above it. All beneath one are scheduled together.
        self.releases = 0  # Seats given up in it and beneath it, if it is the top.
        self.kinds: dict[CellKind, list[int]] = {}  # Its cells' ordinals.
        self.queues: dict[Queue, None] = {}  # The queues that may use it and have work to place.

    def add_cell(self, kind: CellKind) -> Cell:
        cell = Cell(self, kind, len(self.cells), len(self.kinds.get(kind, ())))
        self.cells.append(cell)
        self.index.add(cell.room, cell.ordinal)
        self.mix.supply[kind] += 1
        self.pool.has_small_cells |= kind is not kind.model.whole
        self.kinds.setdefault(kind, []).append(cell.ordinal)
        self.unbound.setdefault(kind, {})[cell] = None
        self.pool.stocks[kind.model].unbound[kind.level] += 1
        return cell

    def add_node(self, node: Node) -> None:
        """Give the root a node that has joined. It stays bound if no other tenant could use it."""
        cell, owners = self.add_cell(node.model.whole), node.stock.owners
        if not owners:
            cell.fix_to(node)
        elif self not in owners:
            owners.insert(0, self)

    def renumber(self) -> None:
        """Order the cells as a new `Cluster` would, so that a restart breaks no tie differently."""

        def position(cell: Cell) -> tuple[int, str, int]:
            if cell.home:
                return 0, "", cell.home.ordinal
            return 1, cell.kind.model.name, cell.kind.level

        self.cells.sort(key=position)
        self.index.clear()
        self.mix.forget_scores()
        self.kinds = {}
        for ordinal, cell in enumerate(self.cells):
            cell.ordinal = ordinal
            self.index.add(cell.filed, ordinal)
            self.kinds.setdefault(cell.kind, []).append(ordinal)

    def last_spare(self, kind: CellKind) -> Cell | None:
        """The unbound cell that placement would reach last."""
        return max(self.unbound.get(kind, ()), key=lambda cell: cell.ordinal, default=None)

    def spare(self, kind: CellKind) -> Cell | None:
        """The last unbound cell that has no hold on it, or else the last of all."""
        if not self.unbound.get(kind):
            return None
        clean = (self.cells[ordinal] for ordinal in reversed(self.index.groups.get(kind.empty, ())))
        return next((cell for cell in clean if not cell.node), None) or self.last_spare(kind)

    def numbered(self, kind: CellKind, number: int | None) -> Cell | None:
        ordinals = self.kinds.get(kind, ())
        return (
            self.cells[ordinals[number]] if number is not None and number < len(ordinals) else None
        )
