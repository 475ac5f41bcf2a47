"""Whether some replicas would fit if others left, worked out without changing the state.

The places that each role has are counted once, and then only the spaces that a victim leaves are
counted again. While a role has too few, the answer is no and needs no search. A real search runs
only where enough places may still not do: for several roles, quotas or spread constraints.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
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
from tidecell.engine.placement.shortfall import Shortfall, room_after
from tidecell.engine.placement.spreading import SpreadSearch
from tidecell.engine.state.capacity import Demand, Room
from tidecell.engine.state.node_types import Model
from tidecell.engine.state.requests import Role
from tidecell.engine.state.workloads import Replica, Wanted


class WhatIf(Shortfall):
    """Too few places for a claimant's replicas, in all the cells or nodes that it may use.

    Replicas that must be on one node count as a single one, under their first role.
    """

    def __init__(self, node_filter: NodeFilter, wanted: Wanted) -> None:
        super().__init__()
        self.node_filter = node_filter
        # What `is_met` last found: a role that does not fit, and by how many replicas.
        self.lack: tuple[Role, int] | None = None
        self._wanted = wanted
        self._shape = node_filter.workload.shape
        self._offers = node_filter.offers()
        self._demands: dict[Model, tuple[Demand, ...] | None] = {}
        self._rooms: dict[Space, Room] = {}
        self._spread: SpreadSearch | None = None  # The search by which it found that, if any.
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
        return self._rooms.get(space) or self.node_filter.open_room(space)

    def places(self, space: Space, role: Role) -> int:
        node_filter = self.node_filter
        count = self.count(node_filter.picked(space, self.room(space)), role)
        is_open = count and node_filter.passes(space, self.gone)
        return count if is_open and not node_filter.bars(space, role) else 0

    def spaces_of(self, replica: Replica) -> tuple[Space, ...]:
        if not self.node_filter.seats:
            return () if replica.cell else (replica.node,)
        cell, chain = replica.cell, self.node_filter.workload.queue.chain
        return cell.members if cell and cell.commons in chain else ()

    def is_met(self) -> bool:
        workload, self._spread = self.node_filter.workload, None
        for role, short in self._short.items():
            if short > 0:
                self.lack = role, short
                return False
        self.lack = None
        # Roles compete for the same room, and cells for the same node.
        is_limited = self._shape.strategy == "strict_spread" or workload.roles_with_quotas
        if len(self._short) > 1 or is_limited or workload.must_spread:
            search = self.search()
            self.lack = search.stuck
            self._spread = search if isinstance(search, SpreadSearch) else None
        return not self.lack

    def move(self, replicas: Iterable[Replica], step: int) -> list[Space]:
        """Returns the spaces whose room has changed."""
        touched: dict[Space, None] = {}
        for replica in replicas:
            spaces = self.spaces_of(replica)
            for space in spaces:
                if space not in self._counted:
                    self._counted[space] = {role: self.places(space, role) for role in self._short}
            for space in spaces if spaces and self._turns(replica, step) else ():
                self._rooms[space] = room_after(self.room(space), space, replica, step)
                touched[space] = None
        for space in touched:
            counted = self._counted[space]
            for role, before in counted.items():
                counted[role] = self.places(space, role)
                self._short[role] -= counted[role] - before
        return list(touched)

    @property
    def is_skewed(self) -> bool:
        """Whether it last had room enough, but not in the domains where it needs that."""
        return bool(self._spread and self.lack)

    def could_use(self, space: Space) -> bool:
        """Whether spread constraints let the role that last lacked room into the space."""
        return not self._spread or self._spread.could_use(space)

    def search(self) -> Search | SpreadSearch:
        """Run the real placement search on the rooms as they would be."""
        node_filter = self.node_filter
        search: Search | SpreadSearch
        if node_filter.workload.must_spread:
            search = SpreadSearch(node_filter, rooms=self._rooms, gone=self.gone)
        else:
            search = node_filter.new_search(list(self._offers_now()), 0)
        search.run(self._wanted)
        return search

    def _offers_now(self) -> Iterator[Offer]:
        node_filter = self.node_filter
        for offer in self._offers:
            if members := [m for m in offer.members if offer.index.spaces[m] not in self._rooms]:
                yield replace(offer, members=members)
        for space, room in self._rooms.items():
            tier = node_filter.tier_of(space)
            if tier is not None and node_filter.passes(space, self.gone):
                index, barred = node_filter.indexes[tier], node_filter.roles_barred_from(space)
                quota = node_filter.workload.quota_on(node_of(space))
                left = node_filter.picked(space, room.at_most(room.free))
                yield Offer(left, [space.ordinal], index, tier, barred=barred, quota=quota)
