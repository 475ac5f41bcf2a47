"""Gathering several cells of one commons on one node, for replicas that no single one holds.

Nothing here changes the state. A `Draft` lays planned seats and bindings over it, and a `Gathering`
tries one node on top of that.
"""

from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field
from heapq import merge

from tidecell.engine.state.binding import Site, left_for_seats
from tidecell.engine.state.buddy import Counts, Stock
from tidecell.engine.state.capacity import CLOSED, Cards, CellKind, Demand, Room, mask_of
from tidecell.engine.state.cells import Cell, Commons, Part, share_out
from tidecell.engine.state.eviction_cost import NO_HARM, Harm, harm_of_binding
from tidecell.engine.state.nodes import Node
from tidecell.engine.state.workloads import Replica


class Draft:
    """Cells and their binding as they would be. A `bare` draft begins from an empty cluster."""

    def __init__(
        self, bare: bool = False, barred: Container[object] = (), heeds_budgets: bool | None = None
    ) -> None:
        self.bare = bare
        self.barred = barred
        # With None, nothing that runs on a node is looked at but its seats.
        self.heeds_budgets = heeds_budgets
        self._rooms: dict[Cell, Room] = {}
        self._sites: dict[Cell, Site | None] = {}
        self._cells: dict[Node, dict[Cell, int]] = {}
        self._counts: dict[Stock, Counts] = {}
        self._spares: dict[tuple[Commons, CellKind], dict[Cell, None]] = {}

    def room(self, cell: Cell) -> Room:
        return self._rooms.get(cell) or (cell.kind.empty if self.bare else cell.filed)

    def node_of(self, cell: Cell) -> Node | None:
        if cell in self._sites:
            return site[0] if (site := self._sites[cell]) else None
        return cell.node if cell.fixed or not self.bare else None

    def cells_on(self, node: Node) -> dict[Cell, int]:
        """The cells that are bound there, with their offsets."""
        if node in self._cells:
            return self._cells[node]
        return {cell: cell.offset for cell in node.cells if cell.fixed or not self.bare}

    def taken(self, node: Node) -> int:
        return sum(cell.kind.mask << offset for cell, offset in self.cells_on(node).items())

    def counts(self, stock: Stock) -> Counts:
        if stock not in self._counts:
            self._counts[stock] = stock.when_bare() if self.bare else stock.copy()
        return self._counts[stock]

    def spares(self, commons: Commons, kind: CellKind) -> dict[Cell, None]:
        """The unbound cells of a kind, those with the least held in them first."""
        if (commons, kind) not in self._spares:
            every = (commons.cells[ordinal] for ordinal in commons.kinds.get(kind, ()))
            found = [c for c in every if not self.node_of(c) and c not in self.barred]
            found.sort(key=lambda cell: (-self.room(cell).gpu, -self.room(cell).cpu))
            self._spares[commons, kind] = dict.fromkeys(found)
        return self._spares[commons, kind]

    def release(self, replicas: Container[Replica], cells: Iterable[Cell]) -> None:
        """Take some replicas out of these cells, which are then unbound if they are empty."""
        for cell in cells:
            room, node = self.room(cell), cell.node
            assert node
            leaving = [replica for replica in cell.seats if replica in replicas]
            for replica in leaving:
                room = room.give(*cell.use_of(replica))
            self._rooms[cell] = room
            if len(leaving) == len(cell.seats) and not (cell.fixed or room.blocked):
                cells_left = self._cells[node] = self.cells_on(node)
                self.counts(node.stock).count_unbinding(self.taken(node), cell.offset, cell.kind)
                del cells_left[cell]
                self._sites[cell] = None

    def take(self, node: Node, parts: Iterable[Part]) -> None:
        for cell, offset, demand, cards in parts:
            if not self.node_of(cell):
                self.counts(node.stock).count_binding(self.taken(node), offset, cell.kind)
                self._cells[node] = self.cells_on(node) | {cell: offset}
                self._sites[cell] = node, offset
                del self.spares(cell.commons, cell.kind)[cell]
            self._rooms[cell] = self.room(cell).take(demand, cards)

    def nodes_with_room(self, commons: Commons, stock: Stock, gpu: bool) -> list[Node]:
        """Where the commons has bound cells that are not full, the fullest first."""
        free: dict[Node, int] = {}
        for kind in stock.model.kinds:
            for cell in (commons.cells[ordinal] for ordinal in commons.kinds.get(kind, ())):
                if (node := self.node_of(cell)) and (self.room(cell).gpu or not gpu):
                    free[node] = free.get(node, 0) + self.room(cell).gpu
        return sorted(free, key=lambda node: (free[node], node.ordinal))

    def nodes_to_bind(self, commons: Commons, stock: Stock, tightest: bool) -> Iterator[Node]:
        """Where its unbound cells may go: the least borrowed first, or else in buddy order."""
        levels = [kind.level for kind in stock.model.kinds if self.spares(commons, kind)]
        if not levels:
            return
        yield from sorted((n for n in self._cells if n.stock is stock), key=lambda n: n.ordinal)
        if self.bare:
            yield from (stock.nodes[ordinal] for ordinal in stock.ordinals)
            return
        counts = self.counts(stock)
        lists = [
            entries
            for source, entries in enumerate(stock.ranked())
            if any(level <= source and counts.can_split(source, level) for level in levels)
        ]
        for entries in lists if tightest else [merge(*lists, key=lambda entry: entry.harm)]:
            yield from (stock.nodes[entry.ordinal] for entry in entries)


@dataclass(slots=True)
class Gathering:
    """The cells of one commons that are in one zone of a node, and more that are added as needed.

    A `thrifty` one adds the cells that leave the least over. The other kind adds the largest, which
    reaches further where few sites are free.
    """

    draft: Draft
    commons: Commons
    node: Node
    zone: int
    thrifty: bool
    _rooms: dict[Cell, Room] = field(default_factory=dict)
    _offsets: dict[Cell, int] = field(default_factory=dict)
    _taken: int = 0
    _counts: Counts = field(init=False)

    def __post_init__(self) -> None:
        draft, node = self.draft, self.node
        self._taken, self._counts = draft.taken(node), draft.counts(node.stock).copy()
        for cell, offset in sorted(draft.cells_on(node).items(), key=lambda each: each[1]):
            is_open = cell.commons is self.commons and cell not in draft.barred
            if is_open and self.zone & cell.kind.mask << offset:
                self._add(cell, offset)

    def seat(self, demand: Demand, cards: Cards | None = None) -> tuple[Part, ...] | None:
        """One replica's parts. A replica that runs already states its `cards`."""
        while True:
            free = self._free_cards(demand)
            chosen = tuple(sorted(free[: demand.cards])) if cards is None else cards
            missing = mask_of(chosen) & ~mask_of(free)
            lacking = demand.cards - len(chosen) + missing.bit_count()
            if not lacking and (parts := self._parts(demand, chosen, cards is None)):
                for part in parts:
                    self._rooms[part.cell] = self._rooms[part.cell].take(part.demand, part.cards)
                return parts
            if not self._grow(demand, lacking, missing):
                return None

    def _add(self, cell: Cell, offset: int) -> None:
        room, heeds_budgets = self.draft.room(cell), self.draft.heeds_budgets
        if heeds_budgets is not None:
            room = left_for_seats(room, self.node, offset, heeds_budgets)
        if room.blocked != CLOSED:
            self._rooms[cell], self._offsets[cell] = room.only(self.zone >> offset), offset

    def _free_cards(self, demand: Demand) -> list[int]:
        """The node's cards that the demand could have, those with no loan on them first."""
        found = [
            card + self._offsets[cell]
            for cell, room in self._rooms.items()
            for card in range(cell.kind.size if demand.cards else 0)
            if room.count_on(card, demand)
        ]
        lent = () if self.draft.bare else {card for r in self.node.loans for card in r.cards}
        return sorted(found, key=lent.__contains__)

    def _parts(self, demand: Demand, cards: Cards, may_move: bool) -> tuple[Part, ...] | None:
        for cell, room in self._rooms.items() if may_move else ():
            if room.count(demand):
                return (Part(cell, self._offsets[cell], demand, room.tightest(demand)),)
        return share_out(demand, cards, self._rooms, self._offsets)

    def _grow(self, demand: Demand, lacking: int, missing: int) -> bool:
        """Add one cell, for so many `lacking` cards. `missing` are those that it must cover."""
        kinds = self.node.model.kinds[::-1]
        if self.thrifty:
            kinds = tuple(sorted(kinds, key=lambda k: (k.size > lacking, abs(k.size - lacking))))
        for kind in kinds:
            spares = (c for c in self.draft.spares(self.commons, kind) if c not in self._rooms)
            cell = next(spares, None)
            if not cell or (lacking and self.draft.room(cell).gpu < demand.share):
                continue
            sites = [
                offset
                for offset in range(0, kind.model.whole.width, kind.width)
                if (missing or self.zone) & kind.mask << offset
                and self._counts.can_take(self._taken, offset, kind)
            ]
            if sites:
                offset = min(sites, key=lambda at: self._cost(kind, at, missing))
                self._counts.count_binding(self._taken, offset, kind)
                self._taken |= kind.mask << offset
                self._add(cell, offset)
                return True
        return False

    def _cost(self, kind: CellKind, offset: int, missing: int) -> tuple[int, Harm, int]:
        covered = (missing & kind.mask << offset).bit_count()
        harm = NO_HARM if self.draft.bare else harm_of_binding(self.node, kind, offset)
        return -covered, harm, self._counts.source_of(self._taken, offset)
