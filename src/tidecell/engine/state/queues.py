"""Who is next (rule 8).

Workloads are ordered by priority, then by their tenant's fair share, then by age. Those of one
tenant that would fit or fail alike stand in one line, and only its head is tried. A pass merges the
lines' heads in a heap, so its cost depends on the number of different requests and not on the
length of the queue.
"""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Hashable
from dataclasses import dataclass, field
from heapq import heapify, heappop, heappush
from itertools import count
from typing import TYPE_CHECKING, NamedTuple

from tidecell.engine.state.tenants import Account, Tenant

if TYPE_CHECKING:
    from tidecell.engine.state.cells import Commons
    from tidecell.engine.state.node_types import Model
    from tidecell.engine.state.nodes import Pool
    from tidecell.engine.state.requests import Shape
    from tidecell.engine.state.workloads import Band, Workload

Order = tuple["Band", tuple[float, ...], float, int]  # Priority, fair share, age and id.

AFTER_MINIMUMS = 10  # Added to a band, for elastic replicas.


class InLine(NamedTuple):
    """A workload's entry in a line, which is sorted by age and then by id."""

    age: float
    id: int
    workload: Workload


@dataclass(slots=True, eq=False, repr=False)
class Line:
    """One tenant's waiting workloads with equal requests, oldest first. Only the head is tried."""

    queue: Queue
    lines: dict[Hashable, Line]
    key: Hashable
    band: Band
    cells: int  # For borrowers: each needs at least this many unbound cells.
    entries: list[InLine] = field(default_factory=list)

    @property
    def head(self) -> Workload:
        return self.entries[0].workload

    def behind(self, workload: Workload) -> int:
        """The position of the first entry after the workload's."""
        return bisect_left(self.entries, (workload.age, workload.id + 1))


class Queue:
    """One tenant's workloads in one pool."""

    def __init__(self, tenant: Tenant, pool: Pool, half_life: float) -> None:
        self.tenant = tenant
        self.pool = pool
        self.chain = tuple(t.commons[pool] for t in tenant.lineage if pool in t.commons)
        self.indexes = tuple(commons.index for commons in self.chain)
        self.caps = tuple(t.cap for t in tenant.lineage if t.cap)
        for each in tenant.lineage:
            if each.parent and pool not in each.accounts:
                each.accounts[pool] = Account(each.weight, each.parent.scale(pool), half_life)
        # From the top of the tree down. Its own workloads compete with its children as one more.
        ancestors = (each.accounts[pool] for each in reversed(tenant.lineage[:-1]))
        self.accounts = (*ancestors, Account(1.0, tenant.scale(pool), half_life))
        self.waiting: dict[Hashable, Line] = {}
        self.borrowers: dict[Hashable, Line] = {}  # Lines of loans that may become seats.
        self.growing: dict[Workload, None] = {}
        self.holders: dict[Workload, None] = {}
        self.first: dict[int, Workload] = {}  # The oldest waiting job of each priority.
        self.served_at = float("-inf")  # When it last got seats without evicting for fairness.
        self.wake_at: float | None = None
        self.hardware: dict[Shape, list[tuple[Commons, Model]]] = {}  # A cache for holds.
        self.admitted: set[tuple[Shape, int, bool, bool]] = set()  # What is known to fit.

    @property
    def top(self) -> Commons:
        """The highest commons that is open to it. All queues under one are scheduled together."""
        return self.chain[-1]

    def drop(self) -> None:
        """Undo the making of a queue that was never used."""
        del self.tenant.queues[self.pool]
        for tenant in self.tenant.lineage[:-1]:
            if not any(self.pool in each.queues for each in tenant.subtree()):
                del tenant.accounts[self.pool]

    def rescale(self) -> None:
        """The pool has grown, so shares are of more, and more may fit."""
        for tenant, account in zip(reversed(self.tenant.lineage), self.accounts, strict=True):
            account.scale = tenant.scale(self.pool)
        self.hardware.clear()
        self.admitted.clear()

    def standing(self, now: float) -> tuple[float, ...]:
        accounts = self.accounts if self.tenant.children else self.accounts[:-1]
        shares = [account.standing(now) for account in accounts]
        # Trailing zeros would put a deeper tenant behind an equal, shallower one.
        while shares and not shares[-1]:
            shares.pop()
        return tuple(shares)

    def note_served(self, time: float | None) -> None:
        if time is not None:
            self.served_at = max(self.served_at, time)

    def observe(self, shape: Shape, count: int = 1) -> None:
        """Add so many workloads to the request mixes that place them."""
        for role in shape.roles:
            self.pool.mix.observe(role.request, count * role.fewest)
            for commons in self.chain:
                commons.mix.observe(role.request, count * role.fewest)

    def add_waiting(self, workload: Workload) -> None:
        record = workload.record
        key = (workload.group, record.promoted, workload.shape, workload.may_borrow, workload.fleet)
        timed = record.job.time_limit is not None
        where = (workload.heavy, record.kept_off, workload.constraints, not record.guest)
        own = record.priority_class
        self._join(self.waiting, (key, timed, where, own), workload, workload.band, 0)

    def add_borrower(self, workload: Workload, cells: int = 0) -> None:
        priority, rank = workload.class_order or (workload.priority, 0)
        band = priority + AFTER_MINIMUMS * workload.has_seats, rank, True
        model = next(iter(workload.replicas)).node.model
        key = (band, model, workload.shape, workload.fleet, cells)
        self._join(self.borrowers, key, workload, band, cells)

    def remove(self, workload: Workload) -> None:
        line = workload.line
        if line:
            del line.entries[line.behind(workload) - 1]
            workload.line = None
            if not line.entries:
                del line.lines[line.key]

    def announce(self) -> None:
        """Have passes over its commons and pool look at this queue."""
        if self not in self.pool.queues:
            self.pool.queues[self] = None
            for commons in self.chain:
                commons.queues[self] = None

    def retire_if_idle(self) -> None:
        if not (self.waiting or self.borrowers or self.growing) and self in self.pool.queues:
            del self.pool.queues[self]
            for commons in self.chain:
                del commons.queues[self]

    def _join(
        self, lines: dict[Hashable, Line], key: Hashable, workload: Workload, band: Band, cells: int
    ) -> None:
        if workload.line:
            self.remove(workload)
        line = lines.get(key)
        if line is None:
            line = lines[key] = Line(self, lines, key, band, cells)
        insort(line.entries, InLine(workload.age, workload.id, workload))
        workload.line = line
        self.announce()


def order_of(workload: Workload, now: float) -> Order:
    return workload.band, workload.queue.standing(now), workload.age, workload.id


class Turns:
    """One pass over some lines in queue order. A line is dropped unless it is given `another`."""

    __slots__ = ("_heap", "_now", "_one_queue", "_standings", "_ticket")

    def __init__(self, lines: list[Line], now: float) -> None:
        self._now = now
        self._standings: dict[Queue, tuple[float, ...]] = {}
        self._ticket = count()
        # Fair share cannot order one tenant's lines, so it is not worked out for them.
        self._one_queue = len(lines) < 2 or all(line.queue is lines[0].queue for line in lines)
        self._heap = [self._turn(line, 0) for line in lines]
        heapify(self._heap)

    def take(self) -> tuple[Line, Workload] | None:
        while self._heap:
            _, standing, _, _, _, line, workload = heappop(self._heap)
            if workload.line is not line:
                self.another(line, workload)
            elif standing < self._standing(line.queue):
                heappush(self._heap, self._turn(line, line.behind(workload) - 1))
            else:
                return line, workload
        return None

    def another(self, line: Line, after: Workload) -> None:
        """Keep the line in this pass, from the entry behind `after`. Shares may have changed."""
        self._standings.clear()
        if line.entries and (position := line.behind(after)) < len(line.entries):
            heappush(self._heap, self._turn(line, position))

    def _standing(self, queue: Queue) -> tuple[float, ...]:
        if self._one_queue:
            return ()
        standing = self._standings.get(queue)
        if standing is None:
            standing = self._standings[queue] = queue.standing(self._now)
        return standing

    def _turn(
        self, line: Line, position: int
    ) -> tuple[Band, tuple[float, ...], float, int, int, Line, Workload]:
        age, id_, workload = line.entries[position]
        return line.band, self._standing(line.queue), age, id_, next(self._ticket), line, workload
