"""Who is next (rule 8).

Workloads are ordered by priority, then by their tenant's fair share, then by age. Those of one
tenant that would fit or fail alike stand in one *line*, and only its head is tried. Lines that
differ only in size form a *lane*: they may use the same nodes and evict the same work. A line
remembers when it last failed, and is tried again only if room has opened for it since.
"""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Hashable
from dataclasses import dataclass, field
from math import inf
from typing import TYPE_CHECKING, NamedTuple

from tidecell.engine.state.requests import sharer_of
from tidecell.engine.state.tenants import Account, Tenant

if TYPE_CHECKING:
    from tidecell.engine.state.capacity import Cards, Demand
    from tidecell.engine.state.cells import Cell, Commons
    from tidecell.engine.state.domains import Domain
    from tidecell.engine.state.node_types import Model
    from tidecell.engine.state.nodes import Node, Pool
    from tidecell.engine.state.requests import Shape
    from tidecell.engine.state.workloads import Band, Workload

Order = tuple["Band", tuple[float, ...], float, int]  # Priority, fair share, age and id.

Hardware = tuple["Commons | Pool", "Model"]  # The cells of a commons, or nodes, of one type.

AFTER_MINIMUMS = 10  # Added to a band, for elastic replicas.
UNTRIED = -1  # In place of the stamp of a failure, when none is known that still holds.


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
    lane: Lane | None = None  # Borrowers have none.
    gpu: int = 0  # The least that one of its replicas needs, in thousandths.
    cpu: int = 0  # The same of CPU and of memory, as far as it states them.
    memory: int = 0
    shortest: float = inf  # No entry has less of its time limit left.
    # The pool's count of openings when it last failed to get loans, and to get seats.
    failed: list[int] = field(default_factory=lambda: [UNTRIED, UNTRIED])

    @property
    def head(self) -> Workload:
        return self.entries[0].workload

    def behind(self, workload: Workload) -> int:
        """The position of the first entry after the workload's."""
        return bisect_left(self.entries, (workload.age, workload.id + 1))


@dataclass(slots=True, eq=False, repr=False)
class Lane:
    """One tenant's waiting lines that differ only in size, with the oldest head first."""

    key: Hashable
    gpu: int  # The least of its lines'.
    selector: tuple[tuple[str, str], ...]
    may_borrow: bool
    shuns_seats: bool
    sharer: int  # The class of those with whom its fractions could share a card.
    lines: list[Line] = field(default_factory=list)
    sizes: dict[int, int] = field(default_factory=dict)  # How many lines have each `gpu`.
    firsts: dict[Workload, None] = field(default_factory=dict)  # Those that lead it, or have.
    # Whether a line may be untried for loans, and for seats.
    has_untried: list[bool] = field(default_factory=lambda: [True, True])
    on_hardware: bool = False  # If so, a change to other tenants' cells may give it seats.
    retry_at: float = inf  # When time alone allows an eviction that was refused.
    hardware: list[Hardware] | None = None  # A cache for holds.

    @property
    def head(self) -> Workload:
        return self.lines[0].entries[0].workload

    def count(self, line: Line, step: int) -> None:
        """A line has joined it (1) or left it (-1)."""
        sizes = self.sizes
        sizes[line.gpu] = sizes.get(line.gpu, 0) + step
        if not sizes[line.gpu]:
            del sizes[line.gpu]
        self.gpu = min(sizes, default=0)

    def forget_failures(self) -> None:
        self.has_untried, self.on_hardware, self.retry_at = [True, True], False, inf
        for line in self.lines:
            line.failed = [UNTRIED, UNTRIED]


class Place(NamedTuple):
    """Where one replica of a blocked workload is to go, once others have left."""

    demand: Demand
    cards: Cards


class Rest(NamedTuple):
    """A pause after a search for a defragmentation that found none, with what that search knew."""

    until: float = -inf
    releases: int = 0
    retry_at: float = inf


@dataclass(slots=True, eq=False, repr=False)
class Holder:
    """A blocked workload for which cells are held against seats, or nodes against loans."""

    workload: Workload
    seats: bool
    claimed: set[Hardware] = field(default_factory=set)  # It is first in line for this.
    hardware: set[Hardware] = field(default_factory=set)  # The same, or none if waiting is futile.
    is_partial: bool = False  # Whether others are first for more that it could use.
    is_senior: bool = False  # Whether it had long been first, when it last claimed hardware.
    places: dict[Cell | Node, list[Place]] = field(default_factory=dict)
    wait: float = inf  # How long the last of those was expected to take, from `chosen_at`.
    until: float | None = None  # When time limits will have cleared all of those.
    nodes: list[Node] = field(default_factory=list)  # Other owners keep off these (rule 1).
    # Of an oversized gang: its nodes, on which the commons that are open to it seat nobody.
    closed: frozenset[Node] = frozenset()
    domain: Domain | None = None  # The one that a workload with `within` waits for.
    segment_domains: tuple[Domain, ...] = ()
    chosen_at: float | None = None  # When it last looked beyond its places and the openings.
    review_at: float = inf  # The hold has stalled if it is not met by then.
    retry_at: float = inf  # When time alone may allow a defragmentation.
    rest: Rest = field(default_factory=Rest)
    seen: int = UNTRIED  # The pool's count of openings at its last turn.
    let_in: set[Workload] = field(default_factory=set)  # Lower priorities, seated in its places.


class Queue:
    """One tenant's workloads in one pool."""

    def __init__(self, tenant: Tenant, pool: Pool, half_life: float) -> None:
        self.tenant = tenant
        self.pool = pool
        self.chain = tuple(t.commons[pool] for t in tenant.lineage if pool in t.commons)
        self.indexes = tuple(commons.index for commons in self.chain)
        self._mixes = (pool.mix, *(commons.mix for commons in self.chain))
        self.caps = tuple(t.cap for t in tenant.lineage if t.cap)
        for each in tenant.lineage:
            if each.parent and pool not in each.accounts:
                scale, siblings = each.parent.scale(pool), each.parent.children
                each.accounts[pool] = Account(each.weight, scale, half_life, siblings)
        # From the top of the tree down. Its own workloads compete with its children as one more.
        ancestors = (each.accounts[pool] for each in reversed(tenant.lineage[:-1]))
        self.accounts = (*ancestors, Account(1.0, tenant.scale(pool), half_life, tenant.children))
        self.waiting: dict[Hashable, Line] = {}
        self.lanes: dict[Hashable, Lane] = {}
        self.borrowers: dict[Hashable, Line] = {}  # Lines of loans that may become seats.
        self.growing: dict[Workload, int] = {}  # Each with the stamp of its last failure.
        self.holders: dict[Workload, Holder] = {}  # Of cells.
        self.seen = [0, 0]  # The pool's count of openings at its last pass for loans, and seats.
        self.is_nudged = [False, False]  # Whether those passes must look at it even with none.
        self.is_doubted = False  # If so, its failures must be forgotten before the next pass.
        self.on_hardware = False  # Whether any of its lanes is.
        self.may_lack_holders = False  # If so, cells may be open to it that nobody is first for.
        self.first: dict[int, Workload] = {}  # The oldest waiting job of each priority.
        self.served_at = -inf  # When it last got shared hardware without a fair-share stop.
        self.compared_at: float | None = None  # When it last looked for work to take for fairness.
        self.wake_at: float | None = None
        self.hardware: dict[Shape, list[Hardware]] = {}  # A cache for holds.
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
        for lane in self.lanes.values():
            lane.hardware = None
        self.admitted.clear()

    def standing(self, now: float) -> tuple[float, ...]:
        accounts = self.accounts if self.tenant.children else self.accounts[:-1]
        shares = [account.standing(now) for account in accounts]
        # Trailing zeros would put a deeper tenant behind an equal, shallower one.
        while shares and not shares[-1]:
            shares.pop()
        return tuple(shares)

    def against(self, other: Queue) -> tuple[Account, Account]:
        """Its account and the other's that compete where the two tenants' paths part."""
        for mine, theirs in zip(self.accounts, other.accounts, strict=False):
            if mine is not theirs:
                break
        return mine, theirs

    def note_served(self, time: float | None) -> None:
        if time is not None:
            self.served_at = max(self.served_at, time)

    def observe(self, shape: Shape, count: int = 1) -> None:
        """Add so many workloads to the request mixes that place them."""
        for request, weight in shape.mixed if count else ():
            for mix in self._mixes:
                mix.observe(request, count * weight)

    def forget_failures(self) -> None:
        self.is_doubted, self.is_nudged, self.may_lack_holders = False, [True, True], True
        self.on_hardware, self.compared_at = False, None
        for lane in self.lanes.values():
            lane.forget_failures()
        self.growing = dict.fromkeys(self.growing, UNTRIED)
        for holder in self.holders.values():
            holder.seen = UNTRIED

    def add_waiting(self, workload: Workload, now: float) -> None:
        if workload.line:
            self.remove(workload)
        record, shape = workload.record, workload.shape
        hardest, least = shape.minimum[0][0].request, shape.minimum[-1][0].request
        borrows = workload.may_borrow
        who = (workload.group, record.promoted, borrows, workload.fleet, workload.shuns_seats)
        where = (shape.selector, hardest.models, not hardest.gpu, workload.heavy, record.kept_off)
        lane_key = (who, where, workload.constraints, not record.guest, record.priority_class)
        lane = self.lanes.get(lane_key)
        if lane is None:
            shuns, sharer = workload.shuns_seats, sharer_of(workload.priority, workload.online)
            lane = Lane(lane_key, least.gpu, shape.selector, borrows, shuns, sharer)
            self.lanes[lane_key] = lane
        left = workload.time_left(now)
        key = (lane, shape, left is None)
        entry, line = InLine(workload.age, workload.id, workload), self.waiting.get(key)
        if line is None:
            line = Line(self, self.waiting, key, workload.band, 0, [entry], lane, least.gpu)
            line.cpu = min([role.request.cpu or 0 for role in shape.roles])
            line.memory = min([role.request.memory or 0 for role in shape.roles])
            self.waiting[key] = line
            lane.count(line, 1)
            insort(lane.lines, line, key=_head_of)
        elif entry < line.entries[0]:
            _leave_lane(line, lane)
            line.entries.insert(0, entry)
            insort(lane.lines, line, key=_head_of)
        else:
            insort(line.entries, entry)
        if left is not None and left < line.shortest:
            line.shortest = left
        line.failed, lane.has_untried = [UNTRIED, UNTRIED], [True, True]
        if record.blocked_since is not None:
            lane.firsts[workload] = None
        workload.line = line
        self.announce()

    def add_borrower(self, workload: Workload, cells: int = 0) -> None:
        priority, rank = workload.class_order or (workload.priority, 0)
        band = priority + AFTER_MINIMUMS * workload.has_seats, rank, True
        model = next(iter(workload.replicas)).node.model
        key = (band, model, workload.shape, workload.fleet, cells)
        self.remove(workload)
        line = self.borrowers.get(key)
        if line is None:
            line = self.borrowers[key] = Line(self, self.borrowers, key, band, cells)
        insort(line.entries, InLine(workload.age, workload.id, workload))
        workload.line = line
        self.announce()

    def remove(self, workload: Workload) -> None:
        if not (line := workload.line):
            return
        workload.line, lane, entries = None, line.lane, line.entries
        if lane:
            lane.firsts.pop(workload, None)
        if lane and entries[0].workload is workload:
            _leave_lane(line, lane)
            del entries[0]
            if entries:
                # Its failures were those of the head that has gone.
                line.failed, lane.has_untried = [UNTRIED, UNTRIED], [True, True]
                insort(lane.lines, line, key=_head_of)
            elif not lane.lines:
                del self.lanes[lane.key]
                if lane.on_hardware:
                    self.on_hardware = any(each.on_hardware for each in self.lanes.values())
        else:
            del entries[line.behind(workload) - 1]
        if not entries:
            del line.lines[line.key]
            if lane:
                lane.count(line, -1)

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


def _head_of(line: Line) -> InLine:
    return line.entries[0]


def _leave_lane(line: Line, lane: Lane) -> None:
    lines = lane.lines
    del lines[0 if lines[0] is line else bisect_left(lines, line.entries[0], key=_head_of)]


def order_of(workload: Workload, now: float) -> Order:
    return workload.band, workload.queue.standing(now), workload.age, workload.id


def rank_of(workload: Workload, now: float) -> tuple[Band, float]:
    """Those that have long been first take turns, or a tenant with a large share would get none."""
    since = workload.record.blocked_since
    return workload.band, since if since is not None and workload.has_long_been_first(now) else inf
