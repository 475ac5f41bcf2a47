"""What a claimant lacks, worked out as victims leave and come back. No live state is changed."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable

from tidecell.engine.state.capacity import Room
from tidecell.engine.state.cells import Cell
from tidecell.engine.state.limits import Cap
from tidecell.engine.state.nodes import Node
from tidecell.engine.state.workloads import Replica

LEAVE, RETURN = 1, -1


class Shortfall(ABC):
    """What stands between a claimant and its place. It is all that the victim selector sees."""

    def __init__(self) -> None:
        self.gone: dict[Replica, int] = {}  # With the number of victims that each is part of.

    @abstractmethod
    def is_met(self) -> bool:
        """Whether the claimant would fit if the replicas in `gone` had left."""

    @abstractmethod
    def move(self, replicas: Iterable[Replica], step: int) -> object:
        """Count a victim's replicas as gone (LEAVE), or as present again (RETURN)."""

    def _turns(self, replica: Replica, step: int) -> bool:
        """Count one move, and tell whether the replica's room changes hands by it.

        Victims overlap, since stopping a gang also takes its elastic replicas. A replica leaves
        with the first victim that it is part of, and returns with the last.
        """
        before = self.gone.pop(replica, 0)
        if after := before + step:
            self.gone[replica] = after
        return not (before and after)


class RoomShortfall(Shortfall):
    """Too little room in one cell or on one node, where the replicas in `present` are."""

    def __init__(
        self,
        room: Room,
        present: Container[Replica],
        fits: Callable[[Room], object],
        space: Cell | Node | None = None,
    ) -> None:
        super().__init__()
        self._space = space
        self.room, self._present, self._fits = room, present, fits

    def is_met(self) -> bool:
        return bool(self._fits(self.room))

    def move(self, replicas: Iterable[Replica], step: int) -> None:
        for replica in replicas:
            if replica in self._present and self._turns(replica, step):
                self.room = room_after(self.room, self._space, replica, step)


class LimitShortfall(Shortfall):
    """Too little left under a limit. `excess` is by how much, for each resource."""

    def __init__(self, cap: Cap, excess: dict[str, int]) -> None:
        super().__init__()
        self._cap, self._excess = cap, excess

    def is_met(self) -> bool:
        return max(self._excess.values()) <= 0

    def move(self, replicas: Iterable[Replica], step: int) -> None:
        for replica in replicas:
            if replica in self._cap.members and self._turns(replica, step):
                freed = replica.usage()
                self._excess = {k: n - step * freed.get(k, 0) for k, n in self._excess.items()}


def room_after(room: Room, space: Cell | Node | None, replica: Replica, step: int) -> Room:
    """The room of a seat's cell, or of a loan's node, once the replica has left or returned."""
    if isinstance(space, Cell):
        key = *space.use_of(replica), -step
    else:
        key = replica.demand, replica.cards, -step
    return room.answers.get(key) or room.change(*key)
