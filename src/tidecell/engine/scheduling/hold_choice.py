"""Choosing the places that are held for a blocked workload: those that will be free soonest.

Each space bids its next place at the wait that `outlook` expects, and the earliest bids win. A cell
on a node that the workload may not use bids only as a whole, since it can be bound anew once it is
empty. It then needs a *vacancy* too: a node that the workload may use, and that other owners will
have left.
"""

from collections import Counter
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field
from heapq import heapify, heappop, heappush
from itertools import chain, repeat
from math import inf

from tidecell.engine.placement.filter import NodeFilter
from tidecell.engine.placement.search import Space, demands_on, holds_together, lay_out, node_of
from tidecell.engine.scheduling.outlook import SHORTEST_STAY, Outlook, Stage
from tidecell.engine.scheduling.oversized import leavers
from tidecell.engine.state.binding import free_sites
from tidecell.engine.state.capacity import CLOSED, CellKind, Room, cards_in, shared_demand
from tidecell.engine.state.domains import Domain
from tidecell.engine.state.nodes import Node
from tidecell.engine.state.queues import Place
from tidecell.engine.state.requests import WHOLE, Shape
from tidecell.engine.state.workloads import Wanted


@dataclass(slots=True)
class Choice:
    """The places that were found, and how long the last of them will take."""

    places: dict[Space, list[Place]] = field(default_factory=dict)
    short: int = 0  # The replicas that have none.
    wait: float = 0.0
    is_sure: bool = True  # Whether time limits alone will clear them.
    nodes: list[Node] = field(default_factory=list)  # The vacancies that it counts on.
    domain: Domain | None = None
    segment_domains: tuple[Domain, ...] = ()


@dataclass(slots=True, eq=False)
class _Bidder:
    space: Space
    stage: Stage
    tier: int
    left: int  # How many more replicas it may take.
    is_whole: bool  # All its work must leave, and all of it is held.
    needs_vacancy: bool
    next: Stage | None = None  # The stage at which its next place is free, once that is known.


class Chooser:
    """One search for a shape's places. `held` are the spaces that the workload holds now."""

    def __init__(
        self, shape: Shape, node_filter: NodeFilter, outlook: Outlook, held: Container[Space]
    ) -> None:
        self._shape = shape
        self._filter, self._outlook, self._held = node_filter, outlook, held
        self._workload = node_filter.workload
        self._choice = Choice(domain=node_filter.domain)
        self._vacancies: dict[CellKind, Iterator[tuple[float, Node]]] = {}
        self._needs_nodes = False

    def among(self, spaces: Iterable[Space], wanted: Wanted) -> Choice:
        shape, choice = self._shape, self._choice
        bidders = [bidder for space in spaces if (bidder := self._bidder(space))]
        units: dict[Wanted, int] = {wanted: 1}
        if not shape.together:
            counts = Counter(role for role, _ in wanted)
            units = {((role, 0),): count for role, count in counts.items()}
        for unit, count in units.items():
            choice.short += len(unit) * self._place(unit, count, bidders)
        if not self._needs_nodes:
            choice.nodes = []
        return choice

    def _bidder(self, space: Space) -> _Bidder | None:
        node_filter, node = self._filter, node_of(space)
        tier, workload = node_filter.tier_of(space), self._workload
        if tier is None or space.room.blocked == CLOSED:
            return None
        there = leavers(workload, space)
        is_whole = bool(node and not node_filter.admits(node))
        needs_vacancy = not node and node_filter.is_choosy
        if node and is_whole and not node_filter.admits(node, gone=there):
            if isinstance(space, Node) or space.fixed or space.room.blocked:
                return None
            needs_vacancy = True
        room = space.room if needs_vacancy else node_filter.trim(space)
        stage = Stage(space, room, self._outlook.stays(there, space in self._held))
        if is_whole and len(stage.stays) < len(there):
            return None
        spreads = self._shape.strategy == "strict_spread"
        left = 1 if spreads else workload.quota_on(None if needs_vacancy else node)
        return _Bidder(space, stage, tier, left, is_whole, needs_vacancy)

    def _place(self, unit: Wanted, count: int, bidders: list[_Bidder]) -> int:
        """Returns how many found no place. A bid is a lower bound until it comes to the top."""
        gpu = sum(role.request.gpu for role, _ in unit)
        heap = []
        for number, bidder in enumerate(bidders):
            space, bidder.next = bidder.space, None
            barred = any(self._filter.bars(space, role) for role, _ in unit)
            if bidder.left > 0 and (bidder.needs_vacancy or not barred):
                tie = (bidder.needs_vacancy, space not in self._held, bidder.tier, space.ordinal)
                wait = bidder.stage.least_wait(gpu)
                if bidder.is_whole and bidder.stage.stays:
                    wait = max(wait, bidder.stage.stays[-1].seconds)
                if wait < inf:
                    heap.append((wait, tie, number))
        heapify(heap)
        while heap and count:
            bid, tie, number = heappop(heap)
            bidder = bidders[number]
            if not (stage := bidder.next or self._next_stage(bidder, unit)):
                continue
            bidder.next, wait = stage, max(bid, stage.wait)
            if wait == bid and bidder.needs_vacancy:
                wait = max(wait, self._vacancy(bidder, bid))
            if wait == bid:
                self._take(bidder, stage, unit)
                count -= 1
                self._choice.wait = max(self._choice.wait, wait)
            if bidder.left > 0 and wait < inf:
                heappush(heap, (wait, tie, number))
        return count

    def _next_stage(self, bidder: _Bidder, unit: Wanted) -> Stage | None:
        shape = self._shape
        if not (demands := demands_on(bidder.stage.room.kind.model, unit)):
            return None

        def fits(room: Room) -> bool:
            if shape.together:
                return holds_together(room, shape, demands)
            return bool(room.count(demands[0]))

        return (bidder.stage.emptied() if bidder.is_whole else bidder.stage).until(demands, fits)

    def _take(self, bidder: _Bidder, stage: Stage, unit: Wanted) -> None:
        room, choice = stage.room, self._choice
        demands = demands_on(room.kind.model, unit) or ()
        places = choice.places.setdefault(bidder.space, [])
        if len(demands) > 1:
            layout = lay_out(room, demands, self._filter.indexes[bidder.tier])
        else:
            layout = [room.tightest(demands[0])]
        for demand, cards in zip(demands, layout, strict=True):
            room = room.take(demand, cards)
            if not bidder.is_whole:
                places.append(Place(demand, cards))
        if bidder.is_whole and not places:
            places.append(whole_of(room.kind))
        choice.is_sure &= not stage.guessed
        bidder.stage, bidder.next = stage._replace(room=room), None
        bidder.left -= len(demands)

    def _vacancy(self, bidder: _Bidder, bid: float) -> float:
        """When the cell could be bound. It takes that vacancy if it is no later than its bid."""
        kind = bidder.stage.room.kind
        if kind not in self._vacancies:
            self._vacancies[kind] = self._find_vacancies(kind)
        if not (first := next(self._vacancies[kind], None)):
            return inf
        wait, node = first
        if wait > bid:
            self._vacancies[kind] = chain([first], self._vacancies[kind])
        else:
            bidder.needs_vacancy = False
            self._choice.nodes.append(node)
            # Even a free site must be kept, if no other would do in its place.
            self._needs_nodes |= wait > 0 or bool(self._filter.domain)
            self._choice.is_sure &= not wait
        return wait

    def _find_vacancies(self, kind: CellKind) -> Iterator[tuple[float, Node]]:
        """The sites that are free, and then those that will be, the soonest first."""
        node_filter, queue = self._filter, self._workload.queue
        free = set()
        for node, _ in free_sites(queue.pool, kind, node_filter.domain):
            if node_filter.admits(node):
                free.add(node)
                yield 0.0, node
        found: list[tuple[float, int]] = []
        for node in (node_filter.domain or queue.pool).nodes:
            if node.model is not kind.model or node in free or node.room.blocked == CLOSED:
                continue
            if not node_filter.admits(node, gone=node.seats):
                continue
            wait, cards = SHORTEST_STAY, 0
            for cell in node.cells:
                stays = self._outlook.stays(cell.seats, is_held=True, evicting=False)
                unbinds = len(stays) == len(cell.seats) and not cell.fixed
                if unbinds and cell.commons not in queue.chain:
                    wait = max(wait, Stage(cell, cell.room, stays).emptied().wait)
                    cards += cell.kind.width
            found += repeat((wait, node.ordinal), cards // kind.width)
        for wait, ordinal in sorted(found):
            yield wait, queue.pool.nodes[ordinal]


def whole_of(kind: CellKind) -> Place:
    demand = shared_demand(kind.size, WHOLE, 0, 0, kind.capacity)
    return Place(demand, cards_in((1 << kind.size) - 1))
