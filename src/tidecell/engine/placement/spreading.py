"""Placing replicas one by one, where spread constraints allow and preferences cost least."""

from collections.abc import Container, Iterator, Mapping
from itertools import groupby

from tidecell.engine.placement.filter import NodeFilter
from tidecell.engine.placement.search import Space, Spot, demands_on, lay_out, node_of
from tidecell.engine.placement.spread_choice import Choice, Draft
from tidecell.engine.placement.spread_costs import Costs, SkewCheck
from tidecell.engine.state.capacity import Room
from tidecell.engine.state.cells import Cell
from tidecell.engine.state.nodes import Node
from tidecell.engine.state.occupancy import room_with
from tidecell.engine.state.requests import Role
from tidecell.engine.state.workloads import Replica, Wanted, Workload

_COSTS_TRIED = 3


class SpreadSearch:
    """One try at placing some replicas. It leaves the state as it found them.

    `rooms` overrule those of some spaces, as they would be once the replicas in `gone` had left.
    """

    def __init__(
        self,
        node_filter: NodeFilter,
        prefers: bool = False,
        rooms: Mapping[Space, Room] | None = None,
        gone: Container[Replica] = (),
    ) -> None:
        self.spots: list[Spot] = []
        self.stuck: tuple[Role, int] | None = None  # The role that did not fit, and how many.
        self._filter = node_filter
        self._workload = node_filter.workload
        self._prefers = prefers
        self._draft = Draft(dict(rooms or {}), gone)
        self._bound: list[Cell] = []  # Only while it runs.
        self._skew: SkewCheck | None = None  # Of the role that is stuck.

    def run(self, wanted: Wanted, clearing: bool = False) -> list[Spot] | None:
        """With `clearing`, a replica that has no room takes a cell as if its work had left."""
        queues: list[list[Wanted]] = [[wanted]]
        if not self._workload.shape.together:
            by_role = groupby(wanted, key=lambda each: each[0])
            queues = [[(each,) for each in reversed(list(replicas))] for _, replicas in by_role]
        try:
            while queues := [queue for queue in queues if queue]:
                # A role that is stuck may fit once another has filled the emptiest domains.
                if not any(self._place_next(queue, clearing) for queue in queues):
                    unit = queues[0][-1]
                    self.stuck = unit[0][0], len(unit) * len(queues[0])
                    self._skew = SkewCheck(self._workload, [role for role, _ in unit])
                    return None
        finally:
            self._undo()
        self._lay_out()
        return self.spots

    def could_use(self, space: Space) -> bool:
        """Whether more room there would help the role that is stuck."""
        node = node_of(space)
        return self._skew.allows(node.name) if self._skew and node else True

    def _place_next(self, queue: list[Wanted], clearing: bool) -> bool:
        draft, unit = self._draft, queue[-1]
        choice = Choice(self._filter, draft, unit, self._prefers)
        place = choice.best() or (choice.emptiest() if clearing else None)
        if not place:
            return False
        queue.pop()
        space, (node, offset), room = place.space, place.site, place.room
        if isinstance(space, Cell) and not space.node:
            space.bind(node, offset)
            self._bound.append(space)
        for demand in demands_on(room.kind.model, unit) or ():
            room = room.take(demand, room.tightest(demand))
        draft.rooms[space] = room
        draft.places.setdefault(space, place).replicas.extend(unit)
        for role, _ in unit:
            draft.on.setdefault(node, []).append(role)
            self._workload.count_on(node, role, 1)
        return True

    def _undo(self) -> None:
        for node, roles in self._draft.on.items():
            for role in roles:
                self._workload.count_on(node, role, -1)
        for cell in reversed(self._bound):
            cell.unbind()

    def _lay_out(self) -> None:
        for space, place in self._draft.places.items():
            demands = demands_on(place.room.kind.model, tuple(place.replicas))
            assert demands
            cards = lay_out(place.room, demands, self._filter.indexes[place.tier])
            site = None if node_of(space) else place.site
            for (role, index), demand, own in zip(place.replicas, demands, cards, strict=True):
                self.spots.append(Spot(role, index, space, demand, own, site))


def goes_one_by_one(workload: Workload) -> bool:
    """A gang that only prefers some nodes to others stays as compact as any other."""
    if workload.must_spread or workload.shape.most == 1:
        return True
    rules = [constraint.spreading for constraint in workload.constraints]
    own = {tally for rule in rules for tally in rule.counted_in}
    return any(each.tally in own for rule in rules for each in rule.preferences)


def nodes_to_shun(workload: Workload) -> Iterator[set[Node]]:
    """All nodes but the cheapest, then all but a few more, and last only the dearest."""
    costs = [
        Costs(constraint.tallies, constraint.spreading.preferences, constraint.spreading.costs)
        for constraint in dict.fromkeys(workload.constraints)
    ]
    nodes, constraints = workload.queue.pool.nodes, workload.constraints
    usable = (node for node in nodes if not all(node.name in each.barred for each in constraints))
    cost_of = {node: sum(each.of(node.name) for each in costs) for node in usable}
    limits = sorted(set(cost_of.values()))[:-1]
    for most in dict.fromkeys(limits[:_COSTS_TRIED] + limits[-1:]):
        yield {node for node, cost in cost_of.items() if cost > most}


def must_wait_on(node: Node, workload: Workload) -> bool:
    """Whether what was placed there fits only once others have exited."""
    if not node.leaving:
        return False
    return not room_with(node.room, node.leaving) or bool(node.clashes(workload, node.leaving))
