"""Turning chosen seats into hardware: bind each cell, and call back the loans in the way."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice

from tidecell.engine.placement.filter import NodeFilter
from tidecell.engine.placement.search import Spot, lay_out
from tidecell.engine.state.binding import Site, sites_in, sources
from tidecell.engine.state.capacity import Cards, Demand, Room
from tidecell.engine.state.cells import Cell
from tidecell.engine.state.eviction_cost import (
    NO_HARM,
    PROTECTED,
    Harm,
    Victim,
    cheapest_clearing,
    harm_of,
    harm_of_binding,
    victims_among,
)
from tidecell.engine.state.nodes import Node
from tidecell.engine.state.plan import Plan
from tidecell.engine.state.requests import WHOLE
from tidecell.engine.state.workloads import Replica, Workload

_SITES_COMPARED = 24
_SITES_SEEN_FOR_A_RACK = 256

_Layout = Callable[[Room], list[Cards] | None]  # Where the demands go on a node, if they fit.


@dataclass(slots=True)
class _Clearing:
    victims: list[Victim]
    layout: _Layout


class Binder:
    __slots__ = ("_node_filter", "_paused", "_plan", "_rack", "_taken", "_was_running", "_workload")

    def __init__(self, plan: Plan, node_filter: NodeFilter, paused: bool) -> None:
        self._plan = plan
        self._node_filter = node_filter
        self._workload = node_filter.workload
        self._paused = paused
        self._was_running = bool(node_filter.workload.replicas)
        self._rack: str | None = None  # Preferred, where that disturbs nobody.
        self._taken: set[Node] = set()  # By a workload that needs distinct nodes.

    def seat(self, spots: list[Spot]) -> Cell | None:
        """Place the replicas. Returns the cell whose hardware could not be had, if any."""
        if len(spots) == 1 and isinstance(only := spots[0].space, Cell):
            return None if self._seat_in(only, spots) else only
        by_cell: dict[Cell, list[Spot]] = {}
        for spot in spots:
            assert isinstance(spot.space, Cell)
            by_cell.setdefault(spot.space, []).append(spot)
        if len(by_cell) > 1:
            self._rack = self._rack_for(by_cell)
            by_cell = dict(sorted(by_cell.items(), key=lambda item: self._turn(*item)))
        for cell, group in by_cell.items():
            if not self._seat_in(cell, group):
                return cell
        return None

    def _turn(self, cell: Cell, spots: list[Spot]) -> tuple[bool, int]:
        """Bound cells first, and then those that fences leave the fewest nodes."""
        constraints = self._workload.constraints
        barred = (
            max(len(constraints[spot.role.position].barred) for spot in spots) if constraints else 0
        )
        return cell.node is None, -barred

    def _seat_in(self, cell: Cell, spots: list[Spot]) -> bool:
        plan, workload = self._plan, self._workload
        if not cell.node:
            site = self._choose_site(cell, spots)
            if not site:
                return False
            plan.bind(cell, *site)
        node = cell.node
        assert node
        if workload.constraints and not self._lets_in(node, spots):
            return False
        if workload.shape.strategy == "strict_spread":
            if node in self._taken:
                return False
            self._taken.add(node)
        while node.pool.online and (clashing := node.clashes(workload, node.loans)):
            if not (victims := self._victims(cell, clashing)):
                return False
            plan.evict(victims[0], "call_back")
        cards: list[Cards] | None = _shifted(spots, cell.offset)
        if node.loans or node.outside:
            clearing = self._clear(cell, spots, node, cell.offset)
            if not clearing:
                return False
            for victim in clearing.victims:
                plan.evict(victim, "call_back")
            cards = clearing.layout(node.room)
        assert cards
        for spot, own in zip(spots, cards, strict=True):
            plan.place(Replica(workload, spot.role, spot.index, node, spot.demand, own, cell))
        return True

    def _choose_site(self, cell: Cell, spots: list[Spot]) -> Site | None:
        pool, kind, node_filter = cell.commons.pool, cell.kind, self._node_filter
        if site := spots[0].site:
            return site if site[0].stock.can_bind(*site, kind) else None
        choosy = node_filter.is_choosy
        # Where the claim fills the cell, the stock's order is already the order of harm.
        fills = sum(spot.demand.gpu for spot in spots) == kind.size * WHOLE
        for source, entries in sources(pool, kind):
            harmless = entries[0][0] == NO_HARM
            exact = fills and source is kind and not (self._paused or self._was_running)
            exact = exact and entries[0][0] != PROTECTED
            if not (choosy or self._rack) and (harmless or exact):
                return pool.nodes[entries[0][1]], entries[0][2]
            sites: Iterator[Site]
            sites = (site for entry in entries for site in sites_in(pool, entry, source, kind))
            if choosy:
                sites = (s for s in sites if node_filter.admits(s[0]) and s[0] not in self._taken)
                sites = (site for site in sites if self._lets_in(site[0], spots))
                if len({constraint.barred for constraint in self._workload.constraints}) > 1:
                    sites = iter(sorted(sites, key=self._roles_let_in))
            if site := self._least_harmful(cell, spots, sites):
                return site
        return None

    def _lets_in(self, node: Node, spots: list[Spot]) -> bool:
        workload = self._workload
        if limited := workload.roles_with_quotas:
            there = (each for each in self._plan.placed if each.node is node)
            roles = (*(each.role for each in there), *(spot.role for spot in spots))
            if sum(limited >> role.position & 1 for role in roles) > workload.quota_on(node):
                return False
        barred = workload.roles_barred_from(node)
        return not (barred and any(barred >> spot.role.position & 1 for spot in spots))

    def _roles_let_in(self, site: Site) -> int:
        return (
            len(self._workload.constraints) - self._workload.roles_barred_from(site[0]).bit_count()
        )

    def _least_harmful(self, cell: Cell, spots: list[Spot], sites: Iterator[Site]) -> Site | None:
        best: tuple[tuple[Harm, bool, Harm, int, bool], Site] | None = None
        prefers = self._rack or self._workload.shape.datasets or self._workload.heavy
        compared = 0
        for node, offset in sites:
            later = harm_of_binding(node, cell.kind, offset)
            contested = node.loans or node.outside
            clearing = self._clear(cell, spots, node, offset) if contested else None
            if contested and not clearing:
                continue
            now = harm_of(clearing.victims) if clearing else NO_HARM
            astray = bool(self._rack) and node.rack != self._rack
            distance = self._node_filter.distance(node)
            key = (now, bool(node.outside), later, distance, astray)
            if best is None or key < best[0]:
                best = key, (node, offset)
            compared += bool(later[0]) or not prefers
            # Sites that harm nobody come in the order of what outsiders leave of them.
            ideal = now == NO_HARM and not (later[0] or distance or astray)
            if ideal or compared >= _SITES_COMPARED:
                break
        return best[1] if best else None

    def _clear(self, cell: Cell, spots: list[Spot], node: Node, offset: int) -> _Clearing | None:
        layouts = self._layouts(cell, spots, offset)
        for layout in layouts:
            if layout(node.room):
                return _Clearing([], layout)
        options = self._victims(cell, list(node.loans))
        found = []
        for layout in layouts:
            victims = cheapest_clearing(node.room, node.loans, None, options, layout)
            if victims:
                found.append(_Clearing(victims, layout))
        return min(found, key=lambda clearing: harm_of(clearing.victims), default=None)

    def _layouts(self, cell: Cell, spots: list[Spot], offset: int) -> list[_Layout]:
        """The chosen cards, and then others in the cell that span no more levels."""
        demands = tuple(spot.demand for spot in spots)
        chosen: _Layout = partial(_on_cards, demands, _shifted(spots, offset))
        room = self._node_filter.trim(cell)
        if not any(d.cards for d in demands) or sum(d.gpu for d in demands) == room.gpu:
            return [chosen]
        if all(demand.share == WHOLE or not demand.cards for demand in demands):
            zones = ((zone & room.idle) << offset for zone in room.zones(demands)[1])
            return [chosen, *(partial(_in_zone, demands, zone, cell) for zone in zones)]
        if len(demands) > 1:
            return [chosen]
        others = (card for card in range(cell.kind.size) if room.count_on(card, demands[0]))
        return [chosen, *(partial(_on_cards, demands, [(card + offset,)]) for card in others)]

    def _victims(self, cell: Cell, loans: list[Replica]) -> list[Victim]:
        if self._paused:
            return []

        claimant = self._workload

        def may_shrink(borrower: Workload) -> bool:
            shares = cell.commons in borrower.queue.chain
            return borrower is not claimant and (claimant.preempts or not shares)

        def may_stop(borrower: Workload) -> bool:
            if cell.commons not in borrower.queue.chain:
                return True  # Between tenants the guarantee decides (rule 4).
            # An elastic replica comes after the minimums of all who share the commons (rule 7).
            if self._was_running or not claimant.preempts:
                return False
            if borrower.resists_disruption and not borrower.record.job.borrow:
                return claimant.is_booked
            return claimant.lead(0, borrower.class_order) >= 0

        return victims_among(loans, seats=False, may_shrink=may_shrink, may_stop=may_stop)

    def _rack_for(self, cells: dict[Cell, list[Spot]]) -> str | None:
        """That of the bound cells, or else the tightest with enough sites that harm nobody."""
        pool, shape = self._workload.queue.pool, self._workload.shape
        unbound = [cell for cell in cells if not cell.node]
        if len(pool.racks) < 2 or not unbound or shape.strategy != "pack" or self._node_filter.rack:
            return None
        racks = {cell.node.rack for cell in cells if cell.node}
        if racks:
            return racks.pop() if len(racks) == 1 else None
        free = Counter[str | None]()
        for source, entries in islice(sources(pool, unbound[0].kind), 1):
            for harm, ordinal, _ in entries[:_SITES_SEEN_FOR_A_RACK]:
                if not harm[0]:
                    free[pool.nodes[ordinal].rack] += source.width // unbound[0].kind.width
        return min((r for r in free if free[r] >= len(unbound)), key=free.__getitem__, default=None)


def _shifted(spots: list[Spot], offset: int) -> list[Cards]:
    return [tuple([card + offset for card in s.cards]) if offset else s.cards for s in spots]


def _on_cards(demands: tuple[Demand, ...], cards: list[Cards], room: Room) -> list[Cards] | None:
    for demand, own in zip(demands, cards, strict=True):
        if not room.can_take(demand, own):
            return None
        room = room.take(demand, own)
    return cards


def _in_zone(demands: tuple[Demand, ...], zone: int, cell: Cell, room: Room) -> list[Cards] | None:
    room = room.only(zone)
    return lay_out(room, demands, cell.commons.index) if room.holds(demands) else None
