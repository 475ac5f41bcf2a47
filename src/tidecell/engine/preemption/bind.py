"""Turning chosen seats into hardware: bind each cell, and call back the loans in the way.

Seats are chosen among a tenant's virtual cells, with no regard to loans. A cell that is not yet
bound then takes the free physical cell, or *site*, where that does the least harm: first by the
loans that must go now, and then by those that would go if the cell filled up. Sites come from the
buddy allocator least borrowed first, so only the first few are compared. Within the cell, the
replicas may move to other cards that are as close together, if that calls back less.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice

from tidecell.engine.placement.filter import NodeFilter
from tidecell.engine.placement.inplace import seat_of
from tidecell.engine.placement.reliability import first_site
from tidecell.engine.placement.search import Spot, lay_out
from tidecell.engine.placement.shortfall import LEAVE, RoomShortfall
from tidecell.engine.placement.spanning import Spanned
from tidecell.engine.preemption.policy import CallBackPolicy
from tidecell.engine.preemption.selector import cheapest_of
from tidecell.engine.state.binding import Site, sites_in, sources
from tidecell.engine.state.capacity import Cards, Demand, Room, mask_of
from tidecell.engine.state.cells import Cell
from tidecell.engine.state.domains import Domain
from tidecell.engine.state.eviction_cost import (
    NO_HARM,
    PROTECTED,
    Harm,
    Victim,
    harm_of,
    harm_of_binding,
)
from tidecell.engine.state.nodes import Node
from tidecell.engine.state.plan import EvictionCause, Plan
from tidecell.engine.state.requests import WHOLE
from tidecell.engine.state.workloads import Replica, Workload

_SITES_COMPARED = 24
_SITES_SEEN_FOR_A_DOMAIN = 256  # Beyond twice those that are needed.

_Layout = Callable[[Room], list[Cards] | None]  # Where the demands go on a node, if they fit.
_Clearing = tuple[list[Victim], _Layout]  # The loans to call back, and the layout that then fits.


class Binder:
    """It gives one claim's seats their hardware. While evictions are `paused`, loans stay."""

    def __init__(self, plan: Plan, node_filter: NodeFilter, paused: bool) -> None:
        self._plan = plan
        self._node_filter = node_filter
        self._workload = node_filter.workload
        self._paused = paused
        self._growing = node_filter.is_growing
        self._near: Domain | None = None  # It is preferred among sites of equal harm.
        self._taken: set[Node] = set()  # The nodes used so far, if each replica needs its own.

    def seat(self, spots: list[Spot]) -> Cell | None:
        """Place the replicas. Returns the cell whose hardware could not be had, if any."""
        if len(spots) == 1 and isinstance(only := spots[0].space, Cell):
            return None if self._seat_in(only, spots) else only
        by_cell: dict[Cell, list[Spot]] = {}
        for spot in spots:
            assert isinstance(spot.space, Cell)
            by_cell.setdefault(spot.space, []).append(spot)
        if len(by_cell) > 1:
            self._near = self._domain_for(by_cell)
            by_cell = dict(sorted(by_cell.items(), key=lambda item: self._turn(*item)))
        for cell, group in by_cell.items():
            if not self._seat_in(cell, group):
                return cell
        return None

    def seat_spanning(self, places: list[Spanned]) -> bool:
        """Place replicas whose sites and cards are chosen already."""
        plan, by_node = self._plan, dict[Node, list[Spanned]]()
        for place in places:
            by_node.setdefault(place.node, []).append(place)
        for here in by_node.values():
            if (victims := self._in_the_way(here)) is None:
                return False
            for victim in victims:
                plan.evict(victim, EvictionCause.CALL_BACK)
        for place in places:
            role, index, node, demand, parts = place
            seat = seat_of(plan, node, parts, demand)
            plan.place(Replica(self._workload, role, index, node, demand, place.cards, seat))
        return True

    def price(self, places: list[Spanned]) -> Harm | None:
        """The harm of clearing some places on one node, or None if they cannot be cleared."""
        victims = self._in_the_way(places)
        return None if victims is None else harm_of(victims)

    def _in_the_way(self, places: list[Spanned]) -> list[Victim] | None:
        node = places[0].node
        layout = partial(_on_cards, tuple(p.demand for p in places), [p.cards for p in places])
        by_commons = {place.parts[0].cell.commons: place.parts[0].cell for place in places}
        options, *others = (self._victims(cell, node.loans) for cell in by_commons.values())
        for allowed in others:
            reached = {victim.replicas for victim in allowed}
            options = [victim for victim in options if victim.replicas in reached]
        # Loans that may not share a node with the claimant go whatever the room (rule 9).
        clashing = set(node.clashes(self._workload, node.loans) if node.pool.online else ())
        forced = [victim for victim in options if not clashing.isdisjoint(victim.replicas)]
        shortfall = RoomShortfall(node.room, node.loans, layout)
        shortfall.move([replica for victim in forced for replica in victim.replicas], LEAVE)
        if not clashing <= shortfall.gone.keys():
            return None
        more = cheapest_of(shortfall, [victim for victim in options if victim not in forced])
        return None if more is None else sorted(forced + more, key=lambda victim: victim.stops)

    def _turn(self, cell: Cell, spots: list[Spot]) -> tuple[bool, int]:
        """Bound cells first, and then those whose constraints leave them the fewest nodes."""
        constraints = self._workload.constraints
        barred = max(len(constraints[s.role.position].barred) for s in spots) if constraints else 0
        return cell.node is None, -barred

    def _seat_in(self, cell: Cell, spots: list[Spot]) -> bool:
        plan, workload = self._plan, self._workload
        if not cell.node:
            if not (site := self._choose_site(cell, spots)):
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
            plan.evict(victims[0], EvictionCause.CALL_BACK)
        if not (node.loans or node.outside):
            for spot in spots:
                own = cell.node_cards(spot.cards)
                plan.place(Replica(workload, spot.role, spot.index, node, spot.demand, own, cell))
            return True
        if not (clearing := self._clear(cell, spots, node, cell.offset)):
            return False
        victims, layout = clearing
        for victim in victims:
            plan.evict(victim, EvictionCause.CALL_BACK)
        cards = layout(node.room)
        assert cards
        for spot, own in zip(spots, cards, strict=True):
            plan.place(Replica(workload, spot.role, spot.index, node, spot.demand, own, cell))
        return True

    def _choose_site(self, cell: Cell, spots: list[Spot]) -> Site | None:
        pool, kind, node_filter = cell.commons.pool, cell.kind, self._node_filter
        if site := spots[0].site:
            return site if pool.stocks[kind.model].can_bind(*site, kind) else None
        choosy, near = node_filter.is_picky, self._near
        # Where the claim fills the cell, the stock's order is already the order of harm.
        fills = sum(spot.demand.gpu for spot in spots) == kind.size * WHOLE
        for source, entries in sources(pool, kind, node_filter.domain):
            closest = pool.stocks[kind.model].ranked(near)[source.level][:1] if near else ()
            if closest and closest[0].harm == NO_HARM and not choosy:
                return pool.nodes[closest[0].ordinal], closest[0].offset
            first = first_site(entries, self._workload)
            exact = fills and source is kind and not (self._paused or self._growing)
            is_best = first.harm == NO_HARM or (exact and first.harm != PROTECTED)
            if is_best and not (choosy or near):
                return pool.nodes[first.ordinal], first.offset
            sites: Iterator[Site]
            sites = (site for entry in entries for site in sites_in(pool, entry, source, kind))
            if choosy:
                sites = ((node, at) for node, at in sites if self._may_use(node, spots))
                if len({constraint.barred for constraint in self._workload.constraints}) > 1:
                    sites = iter(sorted(sites, key=self._roles_let_in))
            if self._workload.picks_gpus:
                sites = (site for site in sites if self._has_its_gpus(*site, spots))
            if site := self._least_harmful(cell, spots, sites):
                return site
        return None

    def _may_use(self, node: Node, spots: list[Spot]) -> bool:
        admitted = self._node_filter.admits(node) and node not in self._taken
        return admitted and self._lets_in(node, spots)

    def _has_its_gpus(self, node: Node, offset: int, spots: list[Spot]) -> bool:
        """Whether the chosen cards are ones that the platform lets it use, at this site."""
        cards = mask_of(card for spot in spots for card in spot.cards) << offset
        return not cards & ~self._workload.cards_on(node, cards)

    def _lets_in(self, node: Node, spots: list[Spot]) -> bool:
        """Whether the platform's constraints and quotas let these replicas onto the node."""
        workload = self._workload
        if limited := workload.roles_with_quotas:
            there = (each for each in self._plan.placed if each.node is node)
            roles = (*(each.role for each in there), *(spot.role for spot in spots))
            if sum(limited >> role.position & 1 for role in roles) > workload.quota_on(node):
                return False
        barred = workload.roles_barred_from(node)
        return not (barred and any(barred >> spot.role.position & 1 for spot in spots))

    def _roles_let_in(self, site: Site) -> int:
        """Sites that few roles may use are taken first, to leave the others for the rest."""
        node, _ = site
        return -self._workload.roles_barred_from(node).bit_count()

    def _least_harmful(self, cell: Cell, spots: list[Spot], sites: Iterator[Site]) -> Site | None:
        keys: dict[Site, tuple[Harm, bool, Harm, int, bool]] = {}
        shape = self._workload.shape
        prefers = self._near or shape.datasets or shape.images or self._workload.heavy
        compared = 0
        for node, offset in sites:
            victims: list[Victim] = []
            if node.loans or node.outside:
                if not (clearing := self._clear(cell, spots, node, offset)):
                    continue
                victims, _ = clearing
            later = harm_of_binding(node, cell.kind, offset)
            astray = bool(self._near and not self._near.has(node))
            distance = self._node_filter.distance(node)
            keys[node, offset] = harm_of(victims), bool(node.outside), later, distance, astray
            compared += bool(later.step) or not prefers
            # Sites that harm nobody come in the order of what other schedulers leave of them.
            if not (victims or later.step or distance or astray) or compared >= _SITES_COMPARED:
                break
        return min(keys, key=keys.__getitem__, default=None)

    def _clear(self, cell: Cell, spots: list[Spot], node: Node, offset: int) -> _Clearing | None:
        """The least harmful way to fit the replicas into the cell, were it bound at this site."""
        layouts = self._layouts(cell, spots, offset)
        for layout in layouts:
            if layout(node.room):
                return [], layout
        options, found = self._victims(cell, node.loans), dict[Harm, _Clearing]()
        for layout in layouts:
            if victims := cheapest_of(RoomShortfall(node.room, node.loans, layout), options):
                found.setdefault(harm_of(victims), (victims, layout))
        return found[min(found)] if found else None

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

    def _victims(self, cell: Cell, loans: Iterable[Replica]) -> list[Victim]:
        heeds = self._node_filter.heeds_budgets
        policy = CallBackPolicy(self._workload, cell.commons, self._growing, heeds_budgets=heeds)
        if spared := self._node_filter.spared:
            loans = [each for each in loans if each.workload not in spared]
        return [] if self._paused else policy.victims(loans)

    def _domain_for(self, cells: dict[Cell, list[Spot]]) -> Domain | None:
        """The smallest that has the bound cells, and enough sites that harm nobody for the rest."""
        pool, outer = self._workload.queue.pool, self._node_filter.domain
        unbound = [cell for cell in cells if not cell.node]
        levels = pool.domains.levels_in(outer)
        if not (levels and unbound and self._workload.shape.strategy == "pack"):
            return None
        kind, sites = unbound[0].kind, Counter[Node]()
        for source, entries in islice(sources(pool, kind, outer), 1):
            for entry in entries[: 2 * len(unbound) + _SITES_SEEN_FOR_A_DOMAIN]:
                if not entry.harm.step:
                    sites[pool.nodes[entry.ordinal]] += source.width // kind.width
        for level in levels:
            free, used = Counter[Domain](), {c.node.domains.get(level) for c in cells if c.node}
            for node, count in sites.items():
                if (domain := node.domains.get(level)) and used <= {domain}:
                    free[domain] += count
            if enough := [domain for domain, count in free.items() if count >= len(unbound)]:
                return min(enough, key=free.__getitem__)
        return None


def harmless_site(cell: Cell, workload: Workload) -> Site | None:
    """A `Binder`'s choice for work that is not choosy, if it splits nothing and harms nobody."""
    pool, kind = cell.commons.pool, cell.kind
    if entries := pool.stocks[kind.model].ranked()[kind.level]:
        harm, _, ordinal, offset = first_site(entries, workload)
        if harm == NO_HARM:
            return pool.nodes[ordinal], offset
    return None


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
