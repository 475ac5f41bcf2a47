"""What the next decision must look at, so that it looks at nothing else (rule 2).

Each attribute is a work queue, kept as a dict so that it is ordered and has no duplicates. Only the
methods here and `lifecycle.transitions` add to them. Whoever does the work takes it off.

A queue is *nudged* when room has opened, or one of its lines is new. Only the lines that this could
help are then tried. It is *woken* for any other cause, and then forgets all of its failures.
"""

from collections import Counter
from enum import Enum, auto
from heapq import heappop, heappush
from itertools import count
from math import inf
from typing import TypeVar

from tidecell.engine.state.array_turns import ArrayName
from tidecell.engine.state.buddy import Stock
from tidecell.engine.state.cells import Cell, Commons
from tidecell.engine.state.limits import Cap
from tidecell.engine.state.nodes import Node, Pool
from tidecell.engine.state.queues import Queue
from tidecell.engine.state.requests import P0
from tidecell.engine.state.services import Fleet
from tidecell.engine.state.tenants import Tenant
from tidecell.engine.state.workloads import Replica, Workload


class Timer(Enum):
    """What a timer is for. None is ever cancelled, so its handler checks that it still applies."""

    RETRY = auto()
    PROMOTION = auto()
    MAX_WAIT = auto()
    DEFERRAL = auto()
    TIME_LIMIT = auto()
    EXIT = auto()
    READINESS = auto()
    KEPT_OFF = auto()
    SESSION = auto()
    NEWCOMERS = auto()
    BACK_OFF = auto()  # It only causes a decision, which launches whatever is ready.


_T = TypeVar("_T")
Subject = Queue | Workload | Replica
_Alarm = tuple[float, tuple[int, ...], int, Timer, Subject]  # The first three order the heap.


class Dirty:
    """The work that is pending, and the timers that will bring more."""

    def __init__(self) -> None:
        self.arrival: Workload | None = None  # A new job that is not in line yet.
        self.families: dict[Commons, None] = {}  # Top commons whose queues may get seats.
        self.pools: dict[Pool, None] = {}  # Pools whose queues may get loans.
        self.rebound: dict[Node, None] = {}  # Nodes whose borrowers may get seats where they run.
        self.draining: dict[Cell, None] = {}  # Held cells in which more has come free.
        self.harvests: dict[Node, None] = {}  # Nodes that may be lending more than is idle.
        self.shared: dict[Node, None] = {}  # Nodes where foreign pods' use must be set aside anew.
        self.squeezed: dict[Stock, None] = {}  # Stocks where that use may cut into guarantees.
        self.stocks: dict[Stock, None] = {}  # Stocks whose damage must be charged anew.
        # Stocks that node reports have changed, each with the guarantees' shortfalls before that.
        self.damaged: dict[Stock, Counter[Tenant]] = {}
        self.reviews: dict[Queue, None] = {}  # Queues whose first job may have changed.
        self.fleets: dict[Fleet, None] = {}  # Services that may have too many members or too few.
        self.arrays: dict[ArrayName, None] = {}  # Arrays in which a turn may have come.
        self.vacancies: dict[Workload, None] = {}  # Gangs with replicas that need a new place.
        self.launches: dict[Workload, None] = {}  # Workloads with replicas that have yet to launch.
        self.urgent: dict[Workload, None] = {}  # P0 jobs, which raise an alert if they must wait.
        self.next_time = inf  # Of the first timer.
        self._timers: list[_Alarm] = []
        self._ticket = count()

    def set_arrival(self, workload: Workload | None) -> None:
        self.arrival = workload

    def queued(self, workload: Workload) -> None:
        if workload.priority == P0 and not (workload.fleet or workload.goes_by_class):
            self.urgent[workload] = None
        self.nudge(workload.queue)
        self.reviews[workload.queue] = None

    def review(self, queue: Queue) -> None:
        self.reviews[queue] = None

    def refill(self, workload: Workload) -> None:
        self.vacancies[workload] = None

    def refilled(self, workload: Workload) -> None:
        del self.vacancies[workload]

    def review_array(self, name: ArrayName) -> None:
        self.arrays[name] = None

    def nudge(self, queue: Queue) -> None:
        """Have a pass look at it, for seats and for loans."""
        queue.is_nudged = [True, True]
        if queue.chain:
            self.families[queue.chain[-1]] = None
        self.pools[queue.pool] = None

    def wake(self, queue: Queue) -> None:
        """Try all of its workloads again."""
        queue.is_doubted = True
        self.nudge(queue)

    def wake_pool(self, pool: Pool) -> None:
        for queue in pool.queues:
            self.wake(queue)

    def start_afresh(self, pool: Pool) -> None:
        """Wake every queue, and forget its retries. The pass sets those that it still needs."""
        pool.waiting_on_fair_share.clear()
        pool.waiting_on_hardware.clear()
        for queue in pool.queues:
            queue.wake_at = None
        self.wake_pool(pool)

    def wake_family(self, top: Commons) -> None:
        self.families[top] = None
        for queue in top.queues:
            queue.is_doubted = True

    def nudge_family(self, top: Commons) -> None:
        self.families[top] = None

    def nudge_borrowers(self, pool: Pool) -> None:
        self.pools[pool] = None

    def next_family(self) -> Commons:
        """Take the one that has waited longest."""
        top = next(iter(self.families))
        del self.families[top]
        return top

    def relieve(self, cap: Cap) -> None:
        """There may be room under a limit, so wake the queues that it held up."""
        for queue in cap.stalled:
            self.wake(queue)
        cap.stalled.clear()

    def offer_seats(self, node: Node) -> None:
        self.rebound[node] = None

    def recheck_harvest(self, node: Node) -> None:
        self.harvests[node] = None

    def reconcile(self, fleet: Fleet) -> None:
        self.fleets[fleet] = None

    def reconciled(self, fleet: Fleet) -> None:
        del self.fleets[fleet]

    def condition_changed(self, node: Node) -> None:
        """More or less of the node is usable."""
        for top in (*(cell.commons.top for cell in node.cells), *node.pool.waiting_on_hardware):
            self.wake_family(top)
        self.stocks[node.stock] = self.rebound[node] = None
        self.freed(node, None)
        if node.condition.outside:
            self.shared[node] = None

    def charge_later(self, stock: Stock, shortfalls: Counter[Tenant]) -> None:
        self.damaged[stock] = shortfalls

    def charged(self, stock: Stock) -> None:
        self.damaged.pop(stock, None)

    def foreign_usage_settled(self, node: Node, has_changed: bool) -> None:
        if has_changed:
            self.freed(node, None)
            for cell in node.cells:
                self.opened(cell)
            self.recheck_squeeze(node.stock)
        self.shared.pop(node, None)

    def recheck_squeeze(self, stock: Stock) -> None:
        self.squeezed[stock] = None

    def stock_grew(self, stock: Stock) -> None:
        """The root has more cells, which are the first to bear damage and may seat borrowers."""
        self.stocks[stock] = self.squeezed[stock] = None
        self.rebound |= {node: None for node in stock.nodes if node.loans}

    def freed(self, node: Node, cell: Cell | None) -> None:
        """Hardware was given up on the node, and a seat too if there is a `cell`."""
        pool = node.pool
        if node.has_harvested:
            self.harvests[node] = None
        if node.overdrawn:
            self.shared[node] = None
        if pool.queues:
            self.pools[pool] = None
            pool.openings.note(node)
        if pool.waiting_on_hardware:
            self.families |= pool.waiting_on_hardware
            pool.waiting_on_hardware.clear()
        if cell:
            cell.commons.top.releases += 1
            if pool.held and cell in pool.held:
                self.draining[cell] = None
            if cell.commons.queues:
                self.families[cell.commons.top] = None
                pool.openings.note(cell)
            if node.loans:
                self.rebound[node] = None
            stock = node.stock
            if stock.damaged and not cell.seats and not cell.fixed:
                earlier = cell.commons in stock.owners[: stock.last_charged]
                if earlier or cell.room.blocked:
                    self.stocks[stock] = None
            if stock.awaits_swap and not cell.seats:
                is_roots = not cell.commons.owner.parent
                if is_roots or cell.room.blocked:
                    self.stocks[stock] = None

    def opened(self, space: Cell | Node) -> None:
        """More of a cell's room, or of a node's, can be had than before."""
        if isinstance(space, Node):
            if space.pool.queues:
                self.pools[space.pool] = None
                space.pool.openings.note(space)
        elif space.commons.queues:
            self.families[space.commons.top] = None
            space.commons.pool.openings.note(space)

    def no_longer_held(self, space: Cell | Node) -> None:
        """Others may now use it, and the borrowers on a cell's hardware may be given seats."""
        self.opened(space)
        if isinstance(space, Cell) and space.node and space.node.loans:
            self.rebound[space.node] = None

    def await_shares(self, queue: Queue, anywhere: bool) -> None:
        """Nudge it when a share changes in its family, or `anywhere` in its pool."""
        waiting = queue.pool.waiting_on_fair_share
        waiting[queue] = anywhere or waiting.get(queue, False)

    def share_changed(self, queue: Queue) -> None:
        """Its share, or a rival's, may now be small enough for a stop for fairness."""
        waiting = queue.pool.waiting_on_fair_share
        for other in [each for each in waiting if waiting[each] or each.top in queue.chain]:
            del waiting[other]
            self.nudge(other)

    def asks_anew(self, workload: Workload) -> None:
        """A waiting job has changed, so searches that failed for it may now succeed."""
        if workload.queue.chain:
            workload.queue.top.releases += 1
        self.wake(workload.queue)

    def became_evictable(self, workload: Workload) -> None:
        """Running work may now be shrunk or stopped on more grounds."""
        queue = workload.queue
        if queue.chain:
            queue.top.releases += 1  # A search for moves that found nothing is worth repeating.
        for space in dict.fromkeys(space for each in workload.replicas for space in each.spaces):
            self.opened(space)
        for cap in workload.caps:
            self.relieve(cap)

    def retry(self, queue: Queue, time: float) -> None:
        """Nudge it at that time, unless it is to be nudged sooner."""
        if time < (inf if queue.wake_at is None else queue.wake_at):
            queue.wake_at = time
            self.set(time, Timer.RETRY, queue)

    def set(self, time: float, timer: Timer, subject: Subject) -> None:
        # Timers of one instant fire by subject, since a restart sets them again in another order.
        order: tuple[int, ...] = ()
        if not isinstance(subject, Queue):
            order = subject.position if isinstance(subject, Replica) else (subject.id,)
        heappush(self._timers, (time, order, next(self._ticket), timer, subject))
        self.next_time = self._timers[0][0]

    def due(self, now: float) -> list[tuple[Timer, Subject]]:
        timers, found = self._timers, []
        while timers and timers[0][0] <= now:
            _, _, _, timer, subject = heappop(timers)
            found.append((timer, subject))
        self.next_time = timers[0][0] if timers else inf
        return found


def take_all(pending: dict[_T, None]) -> list[_T]:
    """Empty one of `Dirty`'s work queues, oldest first."""
    taken = list(pending)
    pending.clear()
    return taken
