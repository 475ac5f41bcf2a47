"""Which lines of one lane are worth an attempt, so that a pass costs what has changed.

A line is tried if it never has been, if one of its replicas fits under the ceiling of a space that
has opened since it failed, or if its tenant could stop another's work for a fair share. Within a
pass, one failure also rules out the larger requests behind it. None of this changes a decision: it
only skips attempts that would fail.
"""

from collections.abc import Callable, Iterator
from math import inf
from typing import NamedTuple

from tidecell.engine.placement import spanning
from tidecell.engine.placement.filter import cards_of, must_heed
from tidecell.engine.placement.search import Space
from tidecell.engine.preemption.bounds import Reach
from tidecell.engine.preemption.policy import fair_from
from tidecell.engine.scheduling.allocation import Allocation
from tidecell.engine.scheduling.ceilings import Ceiling, Ceilings, ceiling_of
from tidecell.engine.scheduling.holders import yields
from tidecell.engine.state.queues import UNTRIED, Holder, Lane, Line, Queue
from tidecell.engine.state.requests import Shape, is_no_larger
from tidecell.engine.state.workloads import Workload
from tidecell.specs import Settings

News = list[tuple[Space, int]]  # Spaces that have opened, with their stamps.

_ANY_GPU = 2**31


class View(NamedTuple):
    """What all the sieves of one pass share."""

    seats: bool
    now: float
    settings: Settings
    ceilings: Ceilings
    standing: Callable[[Queue], tuple[float, ...]]


class _Bounds(NamedTuple):
    gpu: int  # The most that one replica could have in the spaces that have opened.
    backfill_gpu: int  # The same, with the cells that are held until a known time.
    backfill_time: float  # The longest that a job could run in those.
    cpu: float  # The most in any of these that has the GPU for the lane's smallest replica.
    memory: float


class _Failure(NamedTuple):
    shape: Shape
    fair_from: float
    is_capped: bool


class Sieve:
    """One lane's part in one pass.

    `fair_gpu` is the most that its tenant could claim by stops for fairness, or negative.
    """

    __slots__ = ("_failures", "_fair_gpu", "_lane", "_news", "_reach", "_view")

    def __init__(self, view: View, lane: Lane, news: News, fair_gpu: float) -> None:
        self._view, self._lane, self._fair_gpu = view, lane, fair_gpu
        self._failures: list[_Failure] = []
        self._news, self._reach = news, Reach.of(lane.head, view.seats)

    def lines(self, lacks_holder: Callable[[Lane, Workload, float], bool] | None) -> Iterator[Line]:
        """In order: those that may be first for some hardware, and those that may fit."""
        lane, way = self._lane, self._view.seats
        rest = lane.lines[::-1]
        while rest and lacks_holder:
            if rest[-1].entries and not lacks_holder(lane, rest[-1].head, self._view.now):
                break
            yield rest.pop()
        # What is held for the first is no room for the others, so it is kept out of their bounds.
        if rest and rest[-1].entries and self._is_holder(rest[-1].head):
            yield from filter(self._is_worth_a_turn, [rest.pop()])
        bounds = None
        while rest and lane.lines:
            # Each start leaves less, and most often too little for any of the others.
            if (now := self._bounds(rest[-1])) != bounds:
                gpu, backfill_gpu, backfill_time, cpu, memory = bounds = now
                fair_gpu = self._fair_gpu
                if max(gpu, fair_gpu, backfill_gpu) < lane.gpu and not lane.has_untried[way]:
                    return
                rest = [
                    line
                    for line in rest
                    if (
                        line.memory <= memory
                        and line.cpu <= cpu
                        and line.gpu <= (gpu if line.shortest > backfill_time else backfill_gpu)
                    )
                    or line.gpu <= fair_gpu
                    or line.failed[way] == UNTRIED
                ]
            while rest:
                if (line := rest.pop()).entries and self._is_worth_a_turn(line):
                    yield line
                    break

    def _is_worth_a_turn(self, line: Line) -> bool:
        """One that has long been first has its turn in any case, since it may become a holder."""
        view, head = self._view, line.entries[0].workload
        if self.is_hopeful(line, head, None) or (view.seats and self.may_backfill(line)):
            return True
        return head.has_long_been_first(view.now) and not self._is_holder(head)

    def _is_holder(self, workload: Workload) -> bool:
        queue = workload.queue
        return workload in (queue.holders if self._view.seats else queue.pool.loan_holders)

    def is_hopeful(self, line: Line, workload: Workload, holder: Holder | None) -> bool:
        view = self._view
        failed = line.failed[view.seats]
        if holder and workload is not line.head:
            # The line's failure is its head's, which could not use what is held for this one.
            failed = min(failed, holder.seen)
        if failed == UNTRIED:
            return True
        if line.gpu <= self._fair_gpu and fair_from(workload, view.settings) <= view.now:
            return True
        for space, stamp in self._news:
            if stamp > failed and self._fits(workload, self._ceiling(space, workload)):
                return True
        return False

    def may_backfill(self, line: Line) -> bool:
        if line.shortest == inf:
            return False
        if (failed := line.failed[True]) == UNTRIED:
            return True
        pool, view, head = line.queue.pool, self._view, line.head
        held, end = pool.held, view.now + line.shortest
        # A gang may take some held cells and some that have just come free.
        is_split = len(head.shape.minimum) > 1 or pool.has_small_cells
        if is_split and not any(_is_needed_after(holder, end) for holder in held.values()):
            return False
        for space, stamp in self._news:
            holder = held.get(space)
            may_use = stamp > failed and (is_split or (holder and _is_needed_after(holder, end)))
            if may_use and self._fits(head, view.ceilings.of(space, self._reach, holder)):
                return True
        return False

    def ruled_out(self, workload: Workload) -> _Failure | None:
        """The failure of a request ahead of it that was no larger, and had no less right."""
        if not self._failures or workload.has_long_been_first(self._view.now):
            return None
        if workload in workload.queue.holders or workload in workload.queue.pool.loan_holders:
            return None
        waited = max(self._view.now, fair_from(workload, self._view.settings))
        for failure in self._failures:
            if failure.fair_from <= waited and is_no_larger(failure.shape, workload.shape):
                return failure
        return None

    def note_failure(self, allocation: Allocation) -> None:
        lane, workload, view = self._lane, allocation.workload, self._view
        if allocation.waiting_on_hardware and view.seats:
            lane.on_hardware = workload.queue.on_hardware = True
        lane.retry_at = min(lane.retry_at, allocation.retry_at)
        if not allocation.booking and workload.may_evict(view.now):
            since = fair_from(workload, view.settings)
            if allocation.fair_at < inf:
                since = max(since, allocation.fair_at)
            self._failures.append(_Failure(workload.shape, since, bool(allocation.capped)))

    def keep_trying(self, line: Line) -> None:
        """Something other than room holds it up, so no opening will tell when that is over."""
        line.failed[self._view.seats], self._lane.has_untried[self._view.seats] = UNTRIED, True

    def _fits(self, workload: Workload, ceiling: Ceiling) -> bool:
        """Any part of a small cell may complete a seat that spans several."""
        for role in workload.shape.roles:
            if role.fewest and ceiling.fits(role.request):
                return True
        return self._view.seats and spanning.parts(workload) is not None

    def _bounds(self, first: Line) -> _Bounds:
        """For this line and those behind it. Only one that has led the lane could have more."""
        lane, view = self._lane, self._view
        sharer, pool = lane.sharer, first.queue.pool
        is_foremost = first.entries and len(lane.firsts) <= (lane.head in lane.firsts)
        head = first.head if is_foremost else lane.head
        if self._news and view.seats and pool.has_small_cells:
            return _Bounds(_ANY_GPU, _ANY_GPU, inf, inf, inf)
        gpu = backfill_gpu = cpu = memory = -1
        latest = -inf
        for space, _ in self._news:
            ceiling = self._ceiling(space, head)
            gpu = max(gpu, most := ceiling.gpu_for(sharer))
            if view.seats and (holder := pool.held.get(space)) and holder.until is not None:
                ceiling = view.ceilings.of(space, self._reach, holder)
                most, latest = ceiling.gpu_for(sharer), max(latest, holder.until)
            if most >= lane.gpu:
                backfill_gpu = max(backfill_gpu, most)
                cpu, memory = max(cpu, ceiling.room.cpu), max(memory, ceiling.room.memory)
        return _Bounds(gpu, backfill_gpu, latest - view.now, cpu, memory)

    def _ceiling(self, space: Space, workload: Workload) -> Ceiling:
        view = self._view
        if not (holder := workload.queue.pool.held.get(space)):
            return view.ceilings.of(space, self._reach)
        if view.seats:
            lifted = holder if yields(holder.workload, workload, view.now, view.standing) else None
            return view.ceilings.of(space, self._reach, lifted)
        ceiling = view.ceilings.of(space, self._reach)
        if must_heed(workload, holder.workload):
            return ceiling_of(ceiling.room.only(~cards_of(holder.places[space])))
        return ceiling


def _is_needed_after(holder: Holder, time: float) -> bool:
    return holder.until is not None and time <= holder.until
