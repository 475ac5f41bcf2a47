"""The best place for the next replica of a workload that spreads, or that prefers some nodes."""

from collections import Counter
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import repeat

from tidecell.engine.placement.filter import NodeFilter
from tidecell.engine.placement.search import Space, demands_on, holds_together, node_of
from tidecell.engine.placement.spread_costs import Costs, SkewCheck
from tidecell.engine.state.binding import Site, free_sites, left_for_seats
from tidecell.engine.state.capacity import ANYWHERE, Demand, Room
from tidecell.engine.state.eviction_cost import NO_HARM, Harm, harm_of_binding
from tidecell.engine.state.nodes import Node
from tidecell.engine.state.occupancy import room_with
from tidecell.engine.state.requests import Role
from tidecell.engine.state.workloads import Replica, Wanted

# Until its siblings are on so many nodes, a replica spreads by default whatever that strands.
_NODES_FOR_AVAILABILITY = 3
_HARMLESS = (False, NO_HARM)

# The least goes first: what it disturbs, what it asked for, its own strategy, the levels that it
# spans, its distance from its data, whether it strands GPUs, and what default spreading costs.
_Key = tuple[tuple[bool, Harm], int, int, int, int, bool, int]


@dataclass(slots=True)
class Place:
    """A space that a spread search has chosen, with the replicas that it has put there."""

    space: Space
    site: Site
    room: Room  # Before any of its `replicas`.
    tier: int
    replicas: list[tuple[Role, int]] = field(default_factory=list)


@dataclass(slots=True)
class Draft:
    """What one search has placed so far."""

    rooms: dict[Space, Room]  # These overrule the spaces' own.
    gone: Container[Replica]  # They count as having left.
    places: dict[Space, Place] = field(default_factory=dict)
    on: dict[Node, list[Role]] = field(default_factory=dict)


class Choice:
    """The best place for one replica, or for all of those that must share a node."""

    def __init__(self, node_filter: NodeFilter, draft: Draft, unit: Wanted, prefers: bool) -> None:
        workload, roles = node_filter.workload, [role for role, _ in unit]
        constraint = workload.constraints[roles[0].position]
        spreading, tallies = constraint.spreading, constraint.tallies
        self._filter, self._draft, self._unit = node_filter, draft, unit
        self._hosts = Counter(node_filter.hosts)
        self._role, self._barred = roles[0], constraint.barred
        self._skew = SkewCheck(workload, roles)
        self._asked = self._default = Costs(tallies, (), {})
        self._is_thrifty = False
        if prefers:
            self._asked = Costs(tallies, spreading.preferences, spreading.costs)
            self._default = Costs(tallies, spreading.defaults, {})
            hosts = (len(tallies.by_node(each.tally)) for each in spreading.defaults)
            self._is_thrifty = max(hosts, default=0) >= _NODES_FOR_AVAILABILITY
        self._best: tuple[_Key, Place] | None = None

    def best(self) -> Place | None:
        """Its own cells come before its ancestors', and safer loans before others."""
        node_filter, rooms = self._filter, self._draft.rooms
        for tier, index in enumerate(node_filter.fresh_indexes()):
            for space, room in rooms.items():
                for site in self._sites_of(space) if node_filter.tier_of(space) == tier else ():
                    if self._skew.allows(site[0].name):
                        self._consider(space, site, tier, room)
            for room, members in index.ranked_groups(self._role.request):
                self._look_through(room, (index.spaces[each] for each in members), tier)
            if self._best:
                return self._best[1]
        return None

    def emptiest(self) -> Place | None:
        """The cell nearest to being free, of those that would do with none of their work."""
        node_filter, places = self._filter, self._draft.places
        tried: set[Room] = set()  # Of unbound cells, which are all alike.
        for tier, index in enumerate(node_filter.indexes):
            for room in sorted(index.groups, key=lambda room: (-room.gpu, -room.cpu)):
                for ordinal in index.groups[room]:
                    space: Space = index.spaces[ordinal]
                    if node := node_of(space):
                        if not self._skew.allows(node.name):
                            continue
                    elif room in tried:
                        continue
                    else:
                        tried.add(room)
                    bare = room.bare()
                    taken = places[space].replicas if space in places else []
                    demands = demands_on(room.kind.model, (*taken, *self._unit))
                    if not (demands and bare.holds(demands)):
                        continue
                    left = bare
                    for demand in demands[: len(taken)]:
                        left = left.take(demand, left.tightest(demand))
                    for site in self._sites_of(space):
                        if self._skew.allows(site[0].name):
                            self._consider(space, site, tier, left)
                        if self._best:
                            if taken:
                                places[space].room = bare
                            return self._best[1]
        return None

    def _look_through(self, room: Room, spaces: Iterable[Space], tier: int) -> None:
        """Consider spaces that have equal rooms, and stop once one has the best possible score."""
        span, strands = self._merits_of(room, tier)
        ideal: _Key = (_HARMLESS, self._asked.least, 0, span, 0, strands, self._default.least)
        if self._best and self._best[0] <= ideal:
            return
        allows, asked, default = self._skew.allows, self._asked.of, self._default.of
        for space, site in self._sites_among(spaces):
            name = site[0].name
            if name in self._barred or not allows(name):
                continue
            wastes = strands or self._would_close(site[0])
            hope = (_HARMLESS, asked(name), 0, span, 0, wastes, default(name))
            if not self._best or hope < self._best[0]:
                self._consider(space, site, tier)
                if self._best and self._best[0] <= ideal:
                    return

    def _sites_among(self, spaces: Iterable[Space]) -> Iterator[tuple[Space, Site]]:
        """Unbound cells with equal rooms differ only in their sites, so one stands for all."""
        node_filter, rooms, has_tried_unbound = self._filter, self._draft.rooms, False
        for space in spaces:
            if space in rooms:
                continue
            if isinstance(space, Node):
                yield space, (space, 0)
            elif space.node:
                yield space, (space.node, space.offset)
            elif not (
                has_tried_unbound or space in node_filter.barred or space in node_filter.excluded
            ):
                has_tried_unbound = True
                yield from zip(repeat(space), self._sites_of(space))

    def _sites_of(self, space: Space) -> Iterable[Site]:
        if isinstance(space, Node):
            return ((space, 0),)
        if space.node:
            return ((space.node, space.offset),)
        return free_sites(space.commons.pool, space.kind) if self._filter.zone == ANYWHERE else ()

    def _consider(self, space: Space, site: Site, tier: int, room: Room | None = None) -> None:
        node_filter, (node, offset) = self._filter, site
        shape, beside = node_filter.workload.shape, self._draft.on.get(node, [])
        crowd = self._hosts[node] + len(beside)
        if space in node_filter.barred or not node_filter.excluded.isdisjoint((node, space)):
            return
        if not node_filter.admits(node, self._draft.gone) or node_filter.bars(node, self._role):
            return
        if crowd and shape.strategy == "strict_spread":
            return
        if limited := node_filter.workload.roles_with_quotas:
            roles = (*beside, *(role for role, _ in self._unit))
            quota = node_filter.workload.quota_on(node)
            if sum(limited >> role.position & 1 for role in roles) > quota:
                return
        room = room or node_filter.trim(space)
        if not node_of(space):
            room = left_for_seats(room, node, offset, node_filter.heeds_budgets)
        room = node_filter.picked_at(node, offset, room)
        demands = demands_on(node.model, self._unit)
        if not demands or not room.holds(demands):
            return
        if shape.together and not holds_together(room, shape, demands):
            return
        span, strands = self._merits_of(room, tier)
        key: _Key = (
            self._disturbance(room, demands, site),
            self._asked.of(node.name),
            crowd if shape.strategy == "spread" else -bool(crowd),
            span,
            node_filter.distance(node),
            strands or self._would_close(node),
            self._default.of(node.name),
        )
        if not self._best or key < self._best[0]:
            self._best = key, Place(space, site, room, tier)

    def _merits_of(self, room: Room, tier: int) -> tuple[int, bool]:
        """The levels that it would span there, and whether default spreading should keep off."""
        request = self._role.request
        rank = self._filter.indexes[tier].mix.rank(room, request)
        if not (rank and self._is_thrifty):
            return rank.span if rank else 0, False
        return rank.span, room.idle == room.kind.mask if request.gpu else rank.stranded > 0

    def _would_close(self, node: Node) -> bool:
        """Whether it would close an unused node's GPUs to the other class of work (rule 9)."""
        if not (self._is_thrifty and node.pool.online and node.model.gpus):
            return False
        return not (node.seats or node.loans or node.allows_colocation)

    def _disturbance(
        self, room: Room, demands: tuple[Demand, ...], site: Site
    ) -> tuple[bool, Harm]:
        """Whether it would call back a loan there or wait for an exit, and the harm of that."""
        (node, offset), workload = site, self._filter.workload
        loans = node.loans if self._filter.seats else {}
        if not (loans or node.leaving):
            return _HARMLESS
        free = room_with(node.room, node.leaving)
        if free and not node.clashes(workload, loans | node.leaving):
            free = free.only(room.kind.mask << offset)
            fits = free.holds(demands * (1 + len(self._draft.on.get(node, ()))))
            if fits and free.span(demands) <= room.span(demands):
                return _HARMLESS
        return True, harm_of_binding(node, room.kind, offset)
