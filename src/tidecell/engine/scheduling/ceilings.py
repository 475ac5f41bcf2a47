"""The most that a claimant could have of one cell or node, were all that it might evict gone.

A request that has failed can succeed only where it fits under such a ceiling in a space that has
opened since. That is far cheaper to see than an attempt is to make.
"""

from typing import NamedTuple

from tidecell.engine.placement.search import Space
from tidecell.engine.placement.shortfall import LEAVE, room_after
from tidecell.engine.preemption.policy import Reach
from tidecell.engine.state.capacity import CLOSED, Room
from tidecell.engine.state.cells import Cell
from tidecell.engine.state.queues import Holder
from tidecell.engine.state.requests import SHARER_CLASSES, WHOLE, Request


class Ceiling(NamedTuple):
    """A room, with the most GPU that one replica could have of it."""

    room: Room
    idle: int  # In whole cards.
    shares: dict[int, int]  # The most of one card that is shared already, by its sharer's class.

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


def ceiling_of(room: Room) -> Ceiling:
    shares: dict[int, int] = {}
    if room.gpu and not room.idle:
        for card, (share, _, sharer) in enumerate(room.cards):
            sharer %= SHARER_CLASSES
            if WHOLE - share > shares.get(sharer, 0) and not room.blocked >> card & 1:
                shares[sharer] = WHOLE - share
    return Ceiling(room, room.idle.bit_count() * WHOLE, shares)
