"""Seats that are booked for services, and what may not be admitted beside them (rule 11).

A booking holds no particular cells. It holds while its replicas would fit beside the *firm*
seats: those that nothing may take.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from math import inf
from typing import TYPE_CHECKING

from tidecell.engine.state.capacity import CLOSED, Demand, Room
from tidecell.engine.state.cells import Cell, Commons, share_out
from tidecell.engine.state.node_types import Model
from tidecell.engine.state.nodes import Node
from tidecell.engine.state.requests import P0, P1, Shape, shape_of
from tidecell.engine.state.services import Fleet
from tidecell.engine.state.workloads import Replica, Workload

if TYPE_CHECKING:
    from tidecell.engine.state.cluster import Cluster


@dataclass(slots=True, frozen=True)
class Booking:
    """Seats for so many replicas of a service between two times, for an event or a reserve."""

    service: int
    replicas: int
    title: str
    start: float = -inf
    end: float = inf


@dataclass(slots=True)
class Moment:
    """The largest booking of each service at one time."""

    time: float
    bookings: dict[Fleet, Booking]


@dataclass(slots=True)
class Fit:
    """How one moment's bookings would be laid out beside the firm seats."""

    short: dict[Booking, int] = field(default_factory=dict)  # The replicas with no seat.
    cells: set[Cell] = field(default_factory=set)  # Where the others would be.


def moments_of(cluster: Cluster, bookings: list[Booking], now: float) -> list[Moment]:
    """Each distinct set of bookings at its earliest time, when the least has been freed."""
    found: dict[frozenset[tuple[Fleet, int]], Moment] = {}
    for time in sorted({max(now, booking.start) for booking in bookings}):
        active = sorted((b for b in bookings if b.start <= time < b.end), key=lambda b: b.replicas)
        largest = {cluster.fleets[booking.service]: booking for booking in active}
        key = frozenset((fleet, booking.replicas) for fleet, booking in largest.items())
        found.setdefault(key, Moment(time, largest))
    return list(found.values())


def fit(moment: Moment, now: float, top: Commons | None = None) -> Fit:
    """Lay the bookings out: those with the fewest cells to choose from, and the largest, first."""
    fleets = [f for f in moment.bookings if top is None or f.queue.chain[-1:] == (top,)]
    shapes = {fleet: shape_of(fleet.service.replica(), online=True) for fleet in fleets}
    rooms: dict[Cell, Room] = {}
    seated, offline = Counter[Fleet | None](), set[Node]()
    every = dict.fromkeys(commons for fleet in fleets for commons in fleet.queue.chain)
    for replica in _firm_seats(every, moment.time, now):
        workload = replica.workload
        assert replica.cell
        for cell in replica.cell.members:
            rooms[cell] = (rooms.get(cell) or cell.room.bare()).take(*cell.use_of(replica))
        seated[workload.fleet] += 1
        if not workload.online and not replica.node.allows_colocation:
            offline.add(replica.node)
    result, firm = Fit(), set(rooms)
    for fleet in sorted(fleets, key=lambda f: (len(f.queue.chain), -shapes[f].gpu, f.record.id)):
        booking = moment.bookings[fleet]
        left = booking.replicas - seated[fleet]
        for commons in fleet.queue.chain:
            cells = [cell for cell in commons.cells if cell.node not in offline]
            left = _fill(cells, rooms, shapes[fleet], left, result.cells)
            if left > 0 and commons.pool.has_small_cells:
                left = _span(cells, rooms, shapes[fleet], left, result.cells, firm)
        if left > 0:
            result.short[booking] = left
    return result


class Guard:
    """Watches over one claim for firm seats. Build it before the claim is made."""

    def __init__(self, cluster: Cluster, claimant: Workload, now: float) -> None:
        self._now, self._top = now, claimant.queue.top
        end = now + (claimant.time_left(now) or inf)
        moments = (moment for moment in cluster.moments if moment.time < end)
        self._before = [(moment, fit(moment, now, self._top)) for moment in moments]

    def broken(self) -> Booking | None:
        """A booking that the claim has left shorter than it was."""
        for moment, before in self._before:
            after = fit(moment, self._now, self._top).short
            if sum(after.values()) > sum(before.short.values()):
                return next(each for each in after if after[each] > before.short.get(each, 0))
        return None

    def cells(self) -> set[Cell]:
        """Some cells that are enough for the bookings."""
        return {cell for _, before in self._before for cell in before.cells}


def guard_for(cluster: Cluster, claimant: Workload, now: float) -> Guard | None:
    """A guard, if seats of the claimant could break a booking."""
    if not cluster.moments or not claimant.queue.chain or claimant.is_booked:
        return None
    firm = claimant.is_firm if claimant.fleet else claimant.priority <= P1
    grows = claimant.priority == P1 and claimant.has_seats
    return Guard(cluster, claimant, now) if firm and not grows else None


def _firm_seats(every: Iterable[Commons], time: float, now: float) -> Iterator[Replica]:
    minimums = Counter[object]()
    for commons in every:
        for (priority, online, *_), replicas in commons.seats.groups.items():
            if not online and priority > P1:
                continue
            for replica in replicas:
                workload = replica.workload
                if fleet := workload.fleet:
                    # What it runs only for an event of today will have gone by a later one.
                    lasts = workload.rank < fleet.record.size or time <= now
                    firm = workload.is_firm and lasts
                elif time > now and workload.ends_at is not None and workload.ends_at <= time:
                    firm = False
                else:
                    minimums[workload, replica.role] += 1
                    within = minimums[workload, replica.role] <= replica.role.fewest
                    firm = priority == P0 or (priority == P1 and within)
                if firm:
                    yield replica


def _fill(
    cells: Iterable[Cell], rooms: dict[Cell, Room], shape: Shape, left: int, used: set[Cell]
) -> int:
    """The fullest cells first, which leaves the emptiest for others. Returns how many are left."""
    request = shape.roles[0].request
    for cell in sorted(cells, key=lambda cell: (cell not in rooms, cell.room.gpu)):
        if left <= 0:
            break
        demand, room = cell.kind.model.demand(request), rooms.get(cell) or cell.room.bare()
        if demand and (not cell.node or cell.node.matches(shape.selector)):
            most = 1 if shape.strategy == "strict_spread" else left
            for _ in range(min(most, room.count(demand))):
                room = rooms[cell] = room.take(demand, room.tightest(demand))
                used.add(cell)
                left -= 1
    return left


def _span(
    cells: list[Cell],
    rooms: dict[Cell, Room],
    shape: Shape,
    left: int,
    used: set[Cell],
    firm: set[Cell],
) -> int:
    """As `_fill`, for replicas that span cells. A cell with a `firm` seat stays on its node."""
    groups: dict[Node | Model, list[Cell]] = {}
    for cell in sorted(cells, key=lambda cell: -cell.kind.size):
        node, model = cell.node, cell.kind.model
        is_usable = cell.room.blocked != CLOSED and (not node or node.matches(shape.selector))
        if is_usable and cell.kind is not model.whole:
            groups.setdefault(node if node and cell in firm else model, []).append(cell)
    # Cells that may be bound anywhere go beside those that stay, and then fill nodes of their own.
    for place in sorted(groups, key=lambda each: isinstance(each, Model)):
        model = place if isinstance(place, Model) else place.model
        loose = groups.get(model, [])
        staying = [] if place is model else groups[place]
        demand = model.demand(shape.roles[0].request)
        while demand and left > 0 and (staying or loose):
            offsets, width = {}, 0
            for cell in (*staying, *loose):
                if width + cell.kind.width <= model.whole.width:
                    offsets[cell], width = width, width + cell.kind.width
            most = 1 if shape.strategy == "strict_spread" else left
            spans = [*islice(_spans_in(offsets, rooms, demand), most)]
            left -= len(spans)
            used.update(*spans)
            loose[:] = [cell for cell in loose if not any(cell in span for span in spans)]
            if staying or not spans:
                break
    return left


def _spans_in(
    offsets: dict[Cell, int], rooms: dict[Cell, Room], demand: Demand
) -> Iterator[list[Cell]]:
    """Take room for one replica after another from cells that lie side by side."""
    while True:
        free = {cell: rooms.get(cell) or cell.room.bare() for cell in offsets}
        cards = [
            offsets[cell] + card
            for cell, room in free.items()
            for card in range(cell.kind.size if demand.cards else 0)
            if room.count_on(card, demand)
        ][: demand.cards]
        parts = len(cards) == demand.cards and share_out(demand, tuple(cards), free, offsets)
        if not parts:
            return
        for cell, _, part, own in parts:
            rooms[cell] = free[cell].take(part, own)
        yield [part.cell for part in parts]
