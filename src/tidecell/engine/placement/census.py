"""How many replicas of one role each domain has room for, and at what cost (rule 10).

A count is never too low, so a domain without enough places needs no search. The costs are rough:
they only decide the order in which domains are tried. The search and the binder have the last word.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cached_property
from operator import itemgetter
from typing import NamedTuple

from tidecell.engine.placement import spanning
from tidecell.engine.placement.filter import NodeFilter
from tidecell.engine.placement.search import Space, node_of, offers_in
from tidecell.engine.state.capacity import Demand, Room
from tidecell.engine.state.domains import Domain
from tidecell.engine.state.eviction_cost import NO_HARM, Harm, Victim, harm_of_evicting, total_of
from tidecell.engine.state.node_types import Model
from tidecell.engine.state.nodes import Node
from tidecell.engine.state.requests import WHOLE, Role
from tidecell.engine.state.workloads import Replica, Workload
from tidecell.specs.levels import Path

# The harm of clearing some places, by who suffers it, so that each counts once in a slot.
_Costs = dict[Victim | Space, Harm]


class _Places(NamedTuple):
    """Some places on one node that are equally good. The best sort first."""

    evicts: bool  # Whether they take more than a call-back.
    tier: int
    harm: Harm
    is_unproven: bool
    floats: bool  # Whether they need a cell that is not bound yet.
    ordinal: int
    number: int
    costs: _Costs


_ALL_BUT_COSTS = itemgetter(slice(-1))  # Costs have no order.


class Slot(NamedTuple):
    """Room for some replicas in one domain. The best sort first."""

    evicts: bool
    tier: int  # Of the farthest commons.
    harm: Harm
    unproven: int  # Its places on nodes that are on probation.
    floating: int  # Its places in cells that are not bound yet.
    spare: int  # The domain's free places beyond these and those before them.
    path: Path
    turn: int  # Among the slots of its domain.
    domain: Domain


class Census:
    """The places for one role on the nodes that a filter admits.

    `evictable` are the spaces in which the workload may evict, with the most GPU that it could win.
    With `fixed_only`, cells that could be bound elsewhere are left out, and so are loans (rule 2).
    """

    def __init__(
        self,
        node_filter: NodeFilter,
        role: Role,
        evictable: Mapping[Space, int] | None = None,
        fixed_only: bool = False,
    ) -> None:
        self._filter, self._workload, self._role = node_filter, node_filter.workload, role
        self._evictable, self._fixed_only = evictable or {}, fixed_only
        self._spans = node_filter.seats and spanning.parts(self._workload) is not None
        self._victims: dict[Workload, Victim] = {}
        self._floating: dict[Model, tuple[int, int]] = {}  # The nearest tier, and the places.
        self._places: dict[Node, list[_Places]] = {}
        self._nodes = dict.fromkeys(filter(None, map(node_of, self._evictable)))
        self.free = 0  # The places in all domains that take no eviction, at most.
        self._find_nodes()

    @property
    def floating(self) -> int:
        """The places in cells that are not bound yet. Every domain counts on the same ones."""
        return sum(number for _, number in self._floating.values())

    @cached_property
    def gpu_models(self) -> list[str]:
        return sorted({node.model.gpu_model for node in self._nodes})

    def domains(self, level: str, outer: Domain | None = None) -> list[Domain]:
        """Those of a level that may have a place, in `outer` if that is given."""
        known = self._workload.queue.pool.domains
        if outer:
            return list(dict.fromkeys(known.inside(outer, level)))
        known.at(level)
        return list(filter(None, dict.fromkeys(node.domains.get(level) for node in self._nodes)))

    def slots(self, domain: Domain, size: int, gpu_model: str | None = None) -> Iterator[Slot]:
        """Cut the domain's places, best first, into runs of so many."""
        places = sorted(self._places_in(domain, gpu_model), key=_ALL_BUT_COSTS)
        spare = sum(each.number for each in places if not each.evicts)
        floating, turn = self.floating, 0
        run: list[tuple[_Places, int]] = []
        lacking = size
        for each in places:
            left = min(each.number, floating) if each.floats else each.number
            floating -= left if each.floats else 0
            while left:
                run.append((each, taken := min(left, lacking)))
                left, lacking = left - taken, lacking - taken
                if not lacking:
                    spare -= size
                    yield _slot(run, max(0, spare), turn, domain)
                    run, lacking, turn = [], size, turn + 1

    def count(self, domain: Domain) -> int:
        places = list(self._places_in(domain, None))
        floating = sum(each.number for each in places if each.floats)
        return sum(each.number for each in places) - max(0, floating - self.floating)

    def recount(self, nodes: Iterable[Node]) -> None:
        """A plan has placed replicas on these nodes, or taken some off them."""
        for node in nodes:
            self._nodes[node] = None
            self._places.pop(node, None)

    def _find_nodes(self) -> None:
        node_filter, request = self._filter, self._role.request
        for offer in offers_in(node_filter.fresh_indexes()):
            model = offer.room.kind.model
            if not (demand := model.demand(request)):
                continue
            if not (each := self._count(offer.room, demand)):
                continue
            self.free += each * len(offer.members)
            nodes = [node_of(offer.index.spaces[ordinal]) for ordinal in offer.members]
            self._nodes.update(dict.fromkeys(filter(None, nodes)))
            if not self._fixed_only and (unbound := nodes.count(None)):
                tier, number = self._floating.get(model, (offer.tier, 0))
                self._floating[model] = tier, number + each * unbound
        pool = self._workload.queue.pool
        for model in self._floating:
            for entries in pool.stocks[model].ranked():
                self._nodes.update(dict.fromkeys([pool.nodes[each.ordinal] for each in entries]))

    def _count(self, room: Room, demand: Demand) -> int:
        """Where replicas span cells, any cell with something free may complete a place."""
        return room.count(demand) + (self._spans and bool(room.gpu or not demand.gpu))

    def _places_in(self, domain: Domain, gpu_model: str | None) -> Iterator[_Places]:
        known, counted = self._nodes, self._places
        for node in domain.nodes:
            if node in known and gpu_model in (None, node.model.gpu_model):
                if (places := counted.get(node)) is None:
                    places = counted[node] = self._places_on(node)
                yield from places

    def _places_on(self, node: Node) -> list[_Places]:
        node_filter, workload = self._filter, self._workload
        demand = node.model.demand(self._role.request)
        if not demand or node_filter.bars(node, self._role):
            return []
        is_open = node_filter.allows(node)
        if not (is_open or (self._evictable and node_filter.allows(node, {*node.replicas()}))):
            return []
        most = node.model.whole.empty.count(demand)
        most = min(most, 1) if workload.shape.strategy == "strict_spread" else most
        # On loan, every place is idle. A seat may have loans on its hardware.
        idle = node.room.count(demand) if node_filter.seats and not self._fixed_only else most
        is_unproven = node in node.pool.on_probation
        found = []
        for evicts, tier, floats, number, space in sorted(
            self._offers_on(node, demand, is_open), key=itemgetter(0, 1, 2)
        ):
            number = min(number, most)
            harmless = 0 if evicts else min(number, idle)
            most, idle = most - number, idle - harmless
            rest = is_unproven, floats, node.ordinal
            if harmless:
                found.append(_Places(False, tier, NO_HARM, *rest, harmless, {}))
            if number > harmless:
                costs = self._costs_in(space if _occupants_of(space) else node)
                harm = total_of(costs.values())
                found.append(_Places(evicts, tier, harm, *rest, number - harmless, costs))
        return found

    def _offers_on(
        self, node: Node, demand: Demand, is_open: bool
    ) -> Iterator[tuple[bool, int, bool, int, Space]]:
        """Whether they evict, their tier, whether they float, their number, and what to clear."""
        node_filter = self._filter
        spaces: Iterable[Space] = node.cells if node_filter.seats else (node,)
        for space in spaces:
            tier = node_filter.tier_of(space) if node_filter.seats else 0
            if tier is None or space in node_filter.barred:
                continue
            if self._fixed_only and not (isinstance(space, Node) or space.fixed):
                continue
            room = node_filter.trim(space)
            if free := self._count(room, demand) if is_open else 0:
                yield False, tier, False, free, node
            if space in self._evictable:
                most = self._count(space.room.bare(), demand)
                if demand.share == WHOLE and demand.gpu and not self._spans:
                    most = min(most, (space.room.gpu + self._evictable[space]) // demand.gpu)
                if most > free:
                    yield True, tier, False, most - free, space
        if node.model in self._floating and node.taken != node.model.whole.mask:
            room = node.model.whole.empty
            tier, _ = self._floating[node.model]
            if number := self._count(room.only(~node.taken) if node.taken else room, demand):
                yield not is_open, tier, True, number, node

    def _costs_in(self, space: Space) -> _Costs:
        """Workloads that have nothing elsewhere are priced as one, since there may be very many."""
        costs: _Costs = {}
        loners = []
        for replica in _occupants_of(space):
            workload, seat = replica.workload, replica.cell
            if workload.shape.most == 1 and (seat is space or not seat):
                loners.append((workload, workload.replicas))
            else:
                victim = self._victim(replica)
                costs[victim] = victim.harm
        if loners:
            costs[space] = harm_of_evicting(loners, stops=True)
        return costs

    def _victim(self, replica: Replica) -> Victim:
        """One for each workload, so that a gang's stop counts once in a slot."""
        workload = replica.workload
        if not (victim := self._victims.get(workload)):
            if workload.shape.elastic and workload.spare(replica.role, bool(replica.cell)) > 0:
                return Victim(workload, (replica,), stops=False)
            victim = self._victims[workload] = Victim(workload, tuple(workload.replicas), True)
        return victim


def roomiest(node_filter: NodeFilter, level: str, gpu: int, outer: Domain | None) -> list[Domain]:
    """Every domain of a level. Those where its cells or nodes have `gpu` in all come first."""
    pool = node_filter.workload.queue.pool
    domains = dict.fromkeys(pool.domains.inside(outer, level))
    size, free, floats = Counter[Domain | None](), Counter[Domain | None](), set[Model]()
    for offer in offers_in(node_filter.fresh_indexes()):
        most = offer.room.bare().gpu
        for ordinal in offer.members:
            if node := node_of(offer.index.spaces[ordinal]):
                size[node.domains.get(level)] += most
                free[node.domains.get(level)] += offer.room.gpu
            else:
                floats.add(offer.room.kind.model)
    for model in floats:
        for kind, entries in zip(model.kinds, pool.stocks[model].ranked(), strict=True):
            for entry in entries:
                for counts in (size, free):
                    counts[pool.nodes[entry.ordinal].domains.get(level)] += kind.size * WHOLE
    return sorted(domains, key=lambda each: (size[each] < gpu, -free[each], each.path))


def _occupants_of(space: Space) -> Collection[Replica]:
    return space.loans if isinstance(space, Node) else space.seats


def _slot(run: list[tuple[_Places, int]], spare: int, turn: int, domain: Domain) -> Slot:
    costs = {who: harm for each, _ in run for who, harm in each.costs.items()}
    return Slot(
        run[-1][0].evicts,
        max([each.tier for each, _ in run]),
        total_of(costs.values()),
        sum([number for each, number in run if each.is_unproven]),
        sum([number for each, number in run if each.floats]),
        spare,
        domain.path,
        turn,
        domain,
    )
