"""The most that a claimant could have of one cell or node, were all that it might evict gone.

A request that has failed can succeed only where it fits under such a ceiling in a space that has
opened since. That is far cheaper to see than an attempt is to make.
"""

from functools import lru_cache

from tidecell.engine.placement.search import Space
from tidecell.engine.placement.shortfall import LEAVE, room_after
from tidecell.engine.preemption.bounds import Reach
from tidecell.engine.state.capacity import CLOSED, Room
from tidecell.engine.state.cells import Cell
from tidecell.engine.state.queues import Holder
from tidecell.engine.state.requests import SHARER_CLASSES, WHOLE, Request


class Ceiling:
    """A room, with the most GPU that one replica could have of it."""

    __slots__ = ("idle", "most", "room", "shares")

    def __init__(self, room: Room) -> None:
        self.room, self.idle = room, room.idle.bit_count() * WHOLE  # That is in whole cards.
        self.shares: dict[int, int] = {}  # The most of one shared card, by its sharer's class.
        self.most = self.idle  # For a sharer of any class.
        for card, (share, _, sharer) in enumerate(room.cards if room.gpu and not self.idle else ()):
            left, sharer = WHOLE - share, sharer % SHARER_CLASSES
            if left > self.shares.get(sharer, 0) and not room.blocked >> card & 1:
                self.shares[sharer], self.most = left, max(left, self.most)

    def gpu_for(self, sharer: int) -> int:
        return self.idle or self.shares.get(sharer % SHARER_CLASSES, -(self.room.blocked == CLOSED))

    def fits(self, request: Request) -> bool:
        if request.gpu > self.gpu_for(request.sharer):
            return False
        demand = self.room.kind.model.demand(request)
        return bool(demand and self.room.count(demand))


class Ceilings:
    """Those that one pass has worked out. Each holds until its space's room changes."""

    def __init__(self) -> None:
        self._known: dict[tuple[Space, Room, Reach, Holder | None], Ceiling] = {}

    def of(self, space: Space, reach: Reach, lifted: Holder | None = None) -> Ceiling:
        """What is held in a cell for `lifted` counts as free."""
        key = space, space.room, reach, lifted
        found = self._known.get(key)
        if found is None:
            room = space.room
            for hold in lifted.workload.holds if lifted else ():
                if hold.cell is space:
                    room = room.give(hold.demand, hold.cards)
            for replica in space.seats if isinstance(space, Cell) else space.loans:
                if reach.covers(replica):
                    room = room_after(room, space, replica, LEAVE)
            found = self._known[key] = ceiling_of(room)
        return found


ceiling_of = lru_cache(maxsize=2**12)(Ceiling)
