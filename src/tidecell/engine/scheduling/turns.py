"""Merging lines into one queue order: by priority, then fair share, then age (rule 8)."""

from collections.abc import Iterator
from heapq import heappop, heappush
from itertools import count

from tidecell.engine.state.queues import Line, Queue
from tidecell.engine.state.workloads import Band, Workload

_Standing = tuple[float, ...]
_Turn = tuple[Band, _Standing, float, int, int, Line, Workload, Iterator[Line] | None]


class Turns:
    """Some waiting workloads in queue order. A line is dropped unless it is given `another`."""

    __slots__ = ("_heap", "_now", "_one_queue", "_rest", "_standings", "_ticket")

    def __init__(self, now: float, one_queue: bool) -> None:
        self._now = now
        self._one_queue = one_queue  # Fair share cannot order its lines, so is not worked out.
        self._standings: dict[Queue, _Standing] = {}
        self._ticket = count()
        self._heap: list[_Turn] = []
        self._rest: Iterator[Line] | None = None  # Of the lane whose turn was last taken.

    def add(self, line: Line, workload: Workload, rest: Iterator[Line] | None = None) -> None:
        order = line.band, self._standing(line.queue), workload.age, workload.id
        heappush(self._heap, (*order, next(self._ticket), line, workload, rest))

    def add_lane(self, lines: Iterator[Line]) -> None:
        """Each line is drawn only once the one before it has had its turn."""
        for line in lines:
            if line.entries:
                self.add(line, line.entries[0].workload, lines)
                return

    def take(self) -> tuple[Line, Workload] | None:
        if self._rest:
            self.add_lane(self._rest)
        while self._heap:
            _, standing, _, _, _, line, workload, self._rest = heappop(self._heap)
            if workload.line is not line:
                self.another(line, workload)
                if self._rest:
                    self.add_lane(self._rest)
            elif standing < self._standing(line.queue):
                self.add(line, workload, self._rest)
            else:
                return line, workload
        self._rest = None
        return None

    def another(self, line: Line, after: Workload) -> None:
        """Keep the line in this pass, from the entry behind `after`. Shares may have changed."""
        self._standings.clear()
        if line.entries and (position := line.behind(after)) < len(line.entries):
            self.add(line, line.entries[position].workload)

    def _standing(self, queue: Queue) -> _Standing:
        if self._one_queue:
            return ()
        standing = self._standings.get(queue)
        if standing is None:
            standing = self._standings[queue] = queue.standing(self._now)
        return standing
