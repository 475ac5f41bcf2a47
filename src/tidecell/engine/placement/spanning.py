"""Seating a replica, or a gang that must share a node, in several smaller cells (rule 1).

The cells are of one commons, and are bound on one node without breaking another guarantee. So this
search, unlike the usual one, chooses the hardware together with the cells. It is greedy: each
replica takes the node and the level where it calls back the least. If a gang does not fit so, it is
packed as tightly as the buddy allocator allows. Nothing here changes the state.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from tidecell.engine.placement.filter import NodeFilter
from tidecell.engine.placement.gathering import Draft, Gathering
from tidecell.engine.placement.search import Spot, demands_on
from tidecell.engine.placement.spread_costs import SkewCheck
from tidecell.engine.state.buddy import Stock
from tidecell.engine.state.capacity import ANYWHERE, Cards, CellKind, Demand
from tidecell.engine.state.cells import Commons, Part
from tidecell.engine.state.eviction_cost import NO_HARM, Harm
from tidecell.engine.state.nodes import Node
from tidecell.engine.state.requests import WHOLE, Role, Shape, shared_request
from tidecell.engine.state.workloads import Replica, Wanted, Workload

_NODES_COMPARED = 24


class Spanned(NamedTuple):
    """The place that the search has chosen for one replica. It may have only one part."""

    role: Role
    number: int  # The replica's index.
    node: Node
    demand: Demand
    parts: tuple[Part, ...]

    @property
    def cards(self) -> Cards:
        return tuple(sorted(part.offset + card for part in self.parts for card in part.cards))

    def spots(self) -> list[Spot]:
        return [Spot(self.role, self.number, p.cell, p.demand, p.cards) for p in self.parts]


# What calling back the loans in the way of some replicas on one node costs. None if they stay.
Pricing = Callable[[list[Spanned]], Harm | None]


def parts(workload: Workload) -> Shape | None:
    """The gang of whole cells that would seat its minimum, or None if it never needs to span.

    It may well fit larger cells too. The gang has a role for each kind of cell, and says nothing
    of their being on one node.
    """
    queue, known = workload.queue, workload.queue.pool.spans
    if not (queue.pool.has_small_cells and queue.chain):
        return None
    key = queue.chain[0], workload.shape
    if key not in known:
        known[key] = _whole_cells(workload) if _outgrows_a_cell(workload) else None
    return known[key]


def search_bare(workload: Workload, nodes: Iterable[Node] | None = None) -> "SpanSearch":
    """The search for its minimum on an empty, healthy cluster, or on some `nodes` of that."""
    allowed = None if nodes is None else set(nodes)
    search = SpanSearch(workload, Draft(bare=True), lambda n: allowed is None or n in allowed)
    search.run(workload.shape.minimum, workload.queue.chain)
    return search


def search(
    node_filter: NodeFilter,
    wanted: Wanted,
    among: Sequence[Commons],
    pricing: Pricing | None = None,
    gone: Collection[Replica] = (),
) -> "SpanSearch":
    """The search in some commons as they are, or as they would be without the `gone` replicas."""
    cells = dict.fromkeys(cell for r in gone if r.cell for cell in r.cell.members)
    for tightest in (False, True) if pricing and len(wanted) > 1 else (not pricing,):
        draft = Draft(barred=node_filter.barred, heeds_budgets=node_filter.heeds_budgets)
        draft.release(gone, cells)
        found = SpanSearch(node_filter.workload, draft, lambda node: node_filter.admits(node, gone))
        found.zone, found.pricing, found.tightest = node_filter.zone, pricing, tightest
        found.crowd.update(node_filter.hosts)
        if found.run(wanted, among):
            break
    return found


def gpu_lacking(wanted: Wanted, among: Sequence[Commons]) -> int:
    """How much more GPU must be free in some commons, before a search is worth making."""
    groups = (group for commons in among for group in commons.index.groups.items())
    free = sum(room.gpu * len(members) for room, members in groups)
    return sum(role.request.gpu for role, _ in wanted) - free


class SpanSearch:
    """One try at seating some replicas. If it is `tightest`, it takes the first place that fits."""

    def __init__(self, workload: Workload, draft: Draft, admits: Callable[[Node], bool]) -> None:
        self.places: list[Spanned] = []
        self.stuck: Wanted = ()  # The replicas that found no place.
        self.zone = ANYWHERE
        self.pricing: Pricing | None = None
        self.tightest = True
        self.crowd = Counter[Node]()  # The workload's replicas on each node.
        self._workload, self._draft, self._admits = workload, draft, admits
        self._on: dict[Node, list[Spanned]] = {}
        self._bound: dict[tuple[Commons, Stock, Role], list[Node]] = {}
        self._full: set[tuple[Commons, Node, Role]] = set()

    def run(self, wanted: Wanted, among: Sequence[Commons]) -> bool:
        workload = self._workload
        units = [wanted] if workload.shape.together else [(each,) for each in wanted]
        counts = bool(workload.constraints) and not self._draft.bare
        for unit in units:
            if not (found := next(filter(None, (self._best(unit, c) for c in among)), None)):
                self.stuck = wanted[len(self.places) :]
                break
            for place in found:
                self._draft.take(place.node, place.parts)
                self.places.append(place)
                self._on.setdefault(place.node, []).append(place)
                self.crowd[place.node] += 1
                if counts:
                    workload.count_on(place.node, place.role, 1)
        for place in self.places if counts else ():
            workload.count_on(place.node, place.role, -1)
        return not self.stuck

    def _best(self, unit: Wanted, commons: Commons) -> list[Spanned] | None:
        spreads = self._workload.shape.strategy == "spread"
        found: list[tuple[tuple[int, Harm, int], list[Spanned]]] = []
        for node, demands in self._nodes(unit, commons):
            crowd = self.crowd[node] * spreads
            if not (best := self._best_on(node, unit, demands, commons)):
                self._full.add((commons, node, unit[0][0]))
                continue
            harm, width, places = best
            found.append(((crowd, harm, width), places))
            is_ideal = not (crowd or harm.step or width > self._widths(node, demands)[0])
            if self.tightest or is_ideal or len(found) == _NODES_COMPARED:
                break
        return min(found, key=lambda each: each[0])[1] if found else None

    def _nodes(self, unit: Wanted, commons: Commons) -> Iterator[tuple[Node, tuple[Demand, ...]]]:
        """Those that it has used already, those with cells to fill, and those with free sites."""
        workload, draft, role = self._workload, self._draft, unit[0][0]
        roles = [each for each, _ in unit]
        skew = SkewCheck(workload, roles) if workload.must_spread and not draft.bare else None
        for model in sorted({kind.model for kind in commons.kinds}, key=lambda each: each.name):
            if not (demands := demands_on(model, unit)):
                continue
            stock = commons.pool.stocks[model]
            if (commons, stock, role) not in self._bound:
                needs_gpu = any(demand.cards for demand in demands)
                self._bound[commons, stock, role] = draft.nodes_with_room(commons, stock, needs_gpu)
            seen: set[Node] = set()
            used = (node for node in reversed(self._on) if node.stock is stock)
            free = draft.nodes_to_bind(commons, stock, self.tightest)
            for node in chain(used, self._bound[commons, stock, role], free):
                if node in seen or (commons, node, role) in self._full:
                    continue
                seen.add(node)
                if self._lets_in(node, roles) and (not skew or skew.allows(node.name)):
                    yield node, demands

    def _lets_in(self, node: Node, roles: list[Role]) -> bool:
        workload = self._workload
        if workload.shape.strategy == "strict_spread" and self.crowd[node] + len(roles) > 1:
            return False
        if workload.constraints and not self._draft.bare:
            there = (*(place.role for place in self._on.get(node, ())), *roles)
            limited, barred = workload.roles_with_quotas, workload.roles_barred_from(node)
            if sum(limited >> role.position & 1 for role in there) > workload.quota_on(node):
                return False
            if any(barred >> role.position & 1 for role in roles):
                return False
        return self._admits(node)

    def _widths(self, node: Node, demands: tuple[Demand, ...]) -> list[int]:
        """The levels that could hold the demands, within the one that the workload asks."""
        model, shape = node.model, self._workload.shape
        most = model.level_sizes.get(shape.within if shape.together and shape.within else "node")
        gpu = sum(demand.gpu for demand in demands)
        fitting = (k for k in model.kinds if most is not None and gpu <= k.size * WHOLE)
        return [kind.width for kind in fitting if kind.size <= (most or 0)]

    def _best_on(
        self, node: Node, unit: Wanted, demands: tuple[Demand, ...], commons: Commons
    ) -> tuple[Harm, int, list[Spanned]] | None:
        """The least harmful place on one node, and of those the one in the smallest level."""
        best: tuple[Harm, int, list[Spanned]] | None = None
        for width in self._widths(node, demands):
            for first in range(0, node.model.whole.width, width):
                zone = ((1 << width) - 1 << first) & self.zone & self._workload.cards_on(node)
                if not zone or not (places := self._gather(node, zone, unit, demands, commons)):
                    continue
                there = [*self._on.get(node, ()), *places]
                harm = self.pricing(there) if self.pricing else NO_HARM
                if harm is not None and (not best or harm < best[0]):
                    best = harm, width, places
                    if self.tightest or harm == NO_HARM:
                        return best
        return best

    def _gather(
        self, node: Node, zone: int, unit: Wanted, demands: tuple[Demand, ...], commons: Commons
    ) -> list[Spanned] | None:
        for thrifty in (True, False):
            gathering, places = Gathering(self._draft, commons, node, zone, thrifty), []
            for (role, index), demand in zip(unit, demands, strict=True):
                if not (found := gathering.seat(demand)):
                    break
                places.append(Spanned(role, index, node, demand, found))
            else:
                return places
        return None


def _outgrows_a_cell(workload: Workload) -> bool:
    """Whether some commons has small cells that can hold together what one of them cannot."""
    shape = workload.shape
    alone = [((role, 0),) for role in shape.roles]
    for commons in workload.queue.chain:
        small = {k: len(cells) for k, cells in commons.kinds.items() if k is not k.model.whole}
        for kind in small:
            kin = {each: count for each, count in small.items() if each.model is kind.model}
            cards = sum(each.size * count for each, count in kin.items())
            for unit in [shape.minimum, *alone] if shape.together else alone:
                demands = demands_on(kind.model, unit)
                outgrows = demands and not kind.empty.holds(demands) and sum(kin.values()) > 1
                if outgrows and sum(role.request.gpu for role, _ in unit) <= cards * WHOLE:
                    return True
    return False


def _whole_cells(workload: Workload) -> Shape | None:
    shape, nodes = workload.shape, workload.queue.pool.nodes
    found = search_bare(workload, (node for node in nodes if node.matches(shape.selector)))
    if found.stuck:
        return None
    cells = {part.cell for place in found.places for part in place.parts}
    counts = Counter[CellKind](cell.kind for cell in cells)
    roles: list[Role] = []
    for kind in sorted(counts, key=lambda each: (-each.size, each.model.name)):
        models = (kind.model.gpu_model,) if kind.model.gpu_model else ()
        request = shared_request(kind.size * WHOLE, None, *kind.capacity[:2], models, (), 0)
        roles.append(Role(len(roles), kind.name, request, counts[kind], counts[kind], False))
    return replace(
        shape,
        roles=tuple(roles),
        strategy="pack",
        within=shape.domain,
        segment=0,
        minimum=tuple((role, index) for role in roles for index in range(role.fewest)),
        most=len(cells),
        together=False,
        elastic=False,
        gpu=sum(role.fewest * role.request.gpu for role in roles),
    )
