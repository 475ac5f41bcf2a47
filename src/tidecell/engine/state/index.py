"""Cells or nodes grouped by what is left in them, so that no decision scans the cluster.

For each request the index keeps a heap of the scores of its groups. A new group joins a heap when
that is next read, and an emptied one is dropped when it comes to the top.
"""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from heapq import heappop, heappush, merge
from typing import TYPE_CHECKING

from tidecell.engine.state.capacity import Room
from tidecell.engine.state.requests import Request, Role
from tidecell.engine.state.scoring import Mix, Rank

if TYPE_CHECKING:
    from tidecell.engine.state.cells import Cell
    from tidecell.engine.state.nodes import Node
    from tidecell.engine.state.queues import Queue
    from tidecell.engine.state.workloads import ClassOrder, Replica, Workload

_MAX_FORMED = 20_000


class Index:
    """The cells of a commons, or some nodes of a pool, in groups of equal room.

    Ties go to the lowest ordinal, so a choice depends on the state and not on its history.
    """

    __slots__ = ("_formed", "_rankings", "groups", "mix", "spaces")

    def __init__(self, spaces: Sequence[Cell] | Sequence[Node], mix: Mix) -> None:
        self.spaces = spaces
        self.mix = mix
        self.groups: dict[Room, list[int]] = {}
        self._formed: list[Room] = []  # Each time that a group appeared, for rankings to catch up.
        self._rankings: dict[Request, _Ranking] = {}

    def add(self, room: Room, ordinal: int) -> None:
        members = self.groups.get(room)
        if members is not None:
            insort(members, ordinal)
            return
        self.groups[room] = [ordinal]
        if len(self._formed) > _MAX_FORMED:
            self._formed, self._rankings = [], {}
        elif self._rankings:
            self._formed.append(room)

    def remove(self, room: Room, ordinal: int) -> None:
        members = self.groups[room]
        if len(members) == 1:
            del self.groups[room]
        else:
            del members[bisect_left(members, ordinal)]

    def clear(self) -> None:
        self.groups, self._formed, self._rankings = {}, [], {}

    def best(self, request: Request) -> Cell | Node | None:
        groups, ranking = self.groups, self._ranking(request)
        heap, rooms = ranking.heap, ranking.rooms
        while heap:
            first = None
            for room in rooms[heap[0]]:
                if room in groups and (first is None or groups[room][0] < first):
                    first = groups[room][0]
            if first is not None:
                return self.spaces[first]
            del rooms[heappop(heap)]
        return None

    def ranked(self, request: Request) -> Iterator[Cell | Node]:
        """All that fit, best first. The index must not change meanwhile."""
        groups, ranking = self.groups, self._ranking(request)
        heap = ranking.heap.copy()
        while heap:
            members = [groups[room] for room in ranking.rooms[heappop(heap)] if room in groups]
            for ordinal in members[0] if len(members) == 1 else merge(*members):
                yield self.spaces[ordinal]

    def ranked_groups(self, request: Request) -> Iterator[tuple[Room, list[int]]]:
        """Each room that fits and its members, best first. The index must not change meanwhile."""
        groups, ranking = self.groups, self._ranking(request)
        heap = ranking.heap.copy()
        while heap:
            found = [
                (room, groups[room]) for room in ranking.rooms[heappop(heap)] if room in groups
            ]
            yield from sorted(found, key=lambda each: each[1][0])

    def _ranking(self, request: Request) -> _Ranking:
        groups, formed, mix = self.groups, self._formed, self.mix
        known, ranking = mix.ranks(request), self._rankings.get(request)
        news: Iterable[Room] = groups
        if ranking and ranking.known is known and len(formed) - ranking.seen < len(groups):
            news = formed[ranking.seen :]
        else:
            ranking = self._rankings[request] = _Ranking(known)
        ranking.seen, rooms, gpu = len(formed), ranking.rooms, request.gpu
        for room in news:
            if room.gpu < gpu or room not in groups:
                continue
            if rank := known.get(room) or mix.rank(room, request):
                if alike := rooms.get(rank):
                    alike.add(room)
                else:
                    rooms[rank] = {room}
                    heappush(ranking.heap, rank)
        return ranking


@dataclass(slots=True)
class _Ranking:
    """The rooms that fit one request, by rank. Those that have gone are dropped when met."""

    known: dict[Room, Rank | None]  # The mix's table, which is replaced when the mix relearns.
    seen: int = 0
    heap: list[Rank] = field(default_factory=list)
    rooms: dict[Rank, set[Room]] = field(default_factory=dict)


class Openings:
    """The cells and nodes of a pool in which room has opened, each with a stamp of when."""

    __slots__ = ("_stamps", "count")

    def __init__(self) -> None:
        self.count = 0
        self._stamps: dict[Cell | Node, int] = {}  # Oldest first.

    def note(self, space: Cell | Node) -> None:
        self.count += 1
        self._stamps.pop(space, None)
        self._stamps[space] = self.count

    def since(self, stamp: int) -> list[tuple[Cell | Node, int]]:
        """Those that have opened after that, the latest first."""
        found = []
        for each in reversed(self._stamps.items()):
            if each[1] <= stamp:
                break
            found.append(each)
        return found


class Occupants:
    """The replicas in one commons, or on loan in one pool, grouped by who could evict them."""

    __slots__ = ("elastic", "groups")

    def __init__(self) -> None:
        self.groups: dict[tuple[int, bool, Queue, ClassOrder | None], dict[Replica, None]] = {}
        self.elastic: dict[tuple[Workload, Role], dict[Replica, None]] = {}

    def add(self, replica: Replica) -> None:
        workload = replica.workload
        group = self.groups.get(workload.group)
        if group is None:
            group = self.groups[workload.group] = {}
        group[replica] = None
        if replica.role.most > replica.role.fewest:
            self.elastic.setdefault((workload, replica.role), {})[replica] = None

    def remove(self, replica: Replica) -> None:
        key = replica.workload.group
        group = self.groups[key]
        del group[replica]
        if not group:
            del self.groups[key]
        if self.elastic and (own := self.elastic.get((replica.workload, replica.role))):
            del own[replica]
            if not own:
                del self.elastic[replica.workload, replica.role]
