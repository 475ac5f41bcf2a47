"""Whether some replicas would fit if others left, worked out without touching the books."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from tidecell.engine.placement.filter import NodeFilter
from tidecell.engine.placement.search import (
    Offer,
    Search,
    Space,
    demands_on,
    holds_together,
    node_of,
)
from tidecell.engine.placement.spreading import SpreadSearch
from tidecell.engine.state.capacity import Demand, Room
from tidecell.engine.state.cells import Cell
from tidecell.engine.state.node_types import Model
from tidecell.engine.state.requests import Role
from tidecell.engine.state.workloads import Replica, Wanted


class WhatIf:
    """It counts places for each role, so that most questions need no search.

    Replicas that must be on one node count as a single one, under their first role.
    """

    def __init__(self, node_filter: NodeFilter, wanted: Wanted) -> None:
        self.node_filter = node_filter
        self.gone: Counter[Replica] = Counter()
        self._wanted = wanted
        self._shape = node_filter.workload.shape
        self._offers = node_filter.offers()
        self._demands: dict[Model, tuple[Demand, ...] | None] = {}
        self._rooms: dict[Space, Room] = {}
        self._stuck: SpreadSearch | None = None  # The last, if it found room in the wrong domains.
        self._counted: dict[Space, dict[Role, int]] = {}
        units = wanted[:1] if self._shape.together else wanted
        self._short = Counter(role for role, _ in units)
        for role in self._short:
            self._short[role] -= sum(
                self.count(o.room, role) * len(o.members) for o in self._offers if not o.bars(role)
            )

    def count(self, room: Room, role: Role) -> int:
        model = room.kind.model
        if self._shape.together:
            if model not in self._demands:
                self._demands[model] = demands_on(model, self._wanted)
            return holds_together(room, self._shape, self._demands[model])
        demand = model.demand(role.request)
        count = room.count(demand) if demand else 0
        return min(count, 1) if self._shape.strategy == "strict_spread" else count

    def room(self, space: Space) -> Room:
        return self._rooms.get(space) or self.node_filter.trim(space)

    def places(self, space: Space, role: Role) -> int:
        passes = self.node_filter.passes(space, self.gone) and not self.node_filter.bars(
            space, role
        )
        return self.count(self.room(space), role) if passes else 0

    def space_of(self, replica: Replica) -> Space | None:
        if not self.node_filter.seats:
            return None if replica.cell else replica.node
        cell = replica.cell
        return cell if cell and cell.commons in self.node_filter.workload.queue.chain else None

    def lift(self, replicas: Iterable[Replica]) -> list[Space]:
        return self._move(replicas, 1)

    def put_back(self, replicas: Iterable[Replica]) -> None:
        self._move(replicas, -1)

    def lacking(self) -> tuple[Role, int] | None:
        """A role that does not fit, and by how many replicas."""
        self._stuck = None
        for role, short in self._short.items():
            if short > 0:
                return role, short
        if self.node_filter.workload.must_spread:
            self._stuck = self._spread_search()
            return self._stuck.stuck
        # Roles compete for the same room, and cells for the same node.
        is_limited = (
            self._shape.strategy == "strict_spread" or self.node_filter.workload.roles_with_quotas
        )
        if len(self._short) > 1 or is_limited:
            return self.search().stuck
        return None

    @property
    def is_skewed(self) -> bool:
        """Whether it last had room enough, but not in the domains where it needs that."""
        return bool(self._stuck and self._stuck.stuck)

    def could_use(self, space: Space) -> bool:
        """Whether spread constraints let the role that last lacked room into the space."""
        return not self._stuck or self._stuck.could_use(space)

    def search(self) -> Search | SpreadSearch:
        if self.node_filter.workload.must_spread:
            return self._spread_search()
        offers = []
        for offer in self._offers:
            spaces = offer.index.spaces
            if members := [m for m in offer.members if spaces[m] not in self._rooms]:
                offers.append(replace(offer, members=members))
        for space, room in self._rooms.items():
            tier = self.node_filter.tier_of(space)
            if tier is not None and self.node_filter.passes(space, self.gone):
                index, barred = (
                    self.node_filter.indexes[tier],
                    self.node_filter.roles_barred_from(space),
                )
                quota = self.node_filter.workload.quota_on(node_of(space))
                offers.append(Offer(room, [space.ordinal], index, tier, barred=barred, quota=quota))
        search = self.node_filter.new_search(offers, 0)
        search.run(self._wanted)
        return search

    def _spread_search(self) -> SpreadSearch:
        search = SpreadSearch(self.node_filter, rooms=self._rooms, gone=self.gone)
        search.run(self._wanted)
        return search

    def _move(self, replicas: Iterable[Replica], step: int) -> list[Space]:
        touched: dict[Space, None] = {}
        for replica in replicas:
            if not (space := self.space_of(replica)):
                continue
            if space not in self._counted:
                self._counted[space] = {role: self.places(space, role) for role in self._short}
            before = self.gone[replica]
            self.gone[replica] += step
            if not self.gone[replica]:
                del self.gone[replica]
            # A gang's victim overlaps those of its elastic replicas.
            if not before or replica not in self.gone:
                room = self.room(space)
                cards = space.own_cards(replica.cards) if isinstance(space, Cell) else replica.cards
                self._rooms[space] = (room.give if step > 0 else room.take)(replica.demand, cards)
                touched[space] = None
        for space in touched:
            counted = self._counted[space]
            for role, before in counted.items():
                counted[role] = self.places(space, role)
                self._short[role] -= counted[role] - before
        return list(touched)
