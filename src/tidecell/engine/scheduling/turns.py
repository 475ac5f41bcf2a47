"""Merging lines into one queue order: by priority, then fair share, then age (rule 8)."""

from collections.abc import Iterator
from heapq import heappop, heappush
from itertools import count

from tidecell.engine.state.queues import Lane, Line, Queue
from tidecell.engine.state.workloads import Band, Workload

_Standing = tuple[float, ...]
_Turn = tuple[Band, _Standing, float, int, int, Line, Workload | None, Iterator[Line] | None]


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
        order = line.band, self.standing(line.queue), workload.age, workload.id
        heappush(self._heap, (*order, next(self._ticket), line, workload, rest))

    def add_lane(self, lane: Lane, lines: Iterator[Line]) -> None:
        """Each line is drawn only once those before it, in any lane, have had their turns."""
        line = lane.lines[0]
        order = line.band, self.standing(line.queue), *line.entries[0][:2]
        heappush(self._heap, (*order, next(self._ticket), line, None, lines))

    def take(self) -> tuple[Line, Workload] | None:
        while True:
            if self._rest:
                self._draw(self._rest)
            if not self._heap:
                return None
            _, standing, _, _, _, line, workload, self._rest = heappop(self._heap)
            if not workload:
                continue
            if workload.line is not line:
                self.another(line, workload)
            elif standing < self.standing(line.queue):
                self.add(line, workload, self._rest)
                self._rest = None
            else:
                return line, workload

    def another(self, line: Line, after: Workload) -> None:
        """Keep the line in this pass, from the entry behind `after`. Shares may have changed."""
        self._standings.clear()
        if line.entries and (position := line.behind(after)) < len(line.entries):
            self.add(line, line.entries[position].workload)

    def _draw(self, lines: Iterator[Line]) -> None:
        for line in lines:
            if line.entries:
                self.add(line, line.entries[0].workload, lines)
                return

    def standing(self, queue: Queue) -> _Standing:
        if self._one_queue:
            return ()
        standing = self._standings.get(queue)
        if standing is None:
            standing = self._standings[queue] = queue.standing(self._now)
        return standing
