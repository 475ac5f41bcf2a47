"""What the next decision must look at, so that it looks at nothing else (rule 2).

Each attribute is a work queue, kept as a dict so that it is ordered and has no duplicates. Only the
methods here and `lifecycle.transitions` add to them. Whoever does the work takes it off.
"""

from collections import Counter
from collections.abc import Iterable
from enum import Enum, auto
from heapq import heappop, heappush
from itertools import count
from math import inf
from typing import TypeVar

from tidecell.engine.state.buddy import Stock
from tidecell.engine.state.cells import Cell, Commons, Hold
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
    TIME_LIMIT = auto()
    EXIT = auto()
    READINESS = auto()
    KEPT_OFF = auto()
    BACK_OFF = auto()  # It only causes a decision, which launches whatever is ready.


_T = TypeVar("_T")
Subject = Queue | Workload | Replica
_Alarm = tuple[float, tuple[int, ...], int, Timer, Subject]  # The first three order the heap.


class Dirty:
    """The work that is pending, and the timers that will bring more."""

    def __init__(self) -> None:
        self.families: dict[Commons, None] = {}  # Top commons whose queues may get seats.
        self.pools: dict[Pool, None] = {}  # Pools whose queues may get loans.
        self.rebound: dict[Node, None] = {}  # Nodes whose borrowers may get seats where they run.
        self.harvests: dict[Node, None] = {}  # Nodes that may be lending more than is idle.
        self.shared: dict[Node, None] = {}  # Nodes where foreign pods' use must be set aside anew.
        self.squeezed: dict[Stock, None] = {}  # Stocks where that use may cut into guarantees.
        self.stocks: dict[Stock, None] = {}  # Stocks whose damage must be charged anew.
        # Stocks that node reports have changed, each with the guarantees' shortfalls before that.
        self.damaged: dict[Stock, Counter[Tenant]] = {}
        self.reviews: dict[Queue, None] = {}  # Queues whose first job may have changed.
        self.fleets: dict[Fleet, None] = {}  # Services that may have too many members or too few.
        self.launches: dict[Workload, None] = {}  # Workloads with replicas that have yet to launch.
        self.urgent: dict[Workload, None] = {}  # P0 jobs, which raise an alert if they must wait.
        self._timers: list[_Alarm] = []
        self._ticket = count()

    def queued(self, workload: Workload) -> None:
        if workload.priority == P0 and not (workload.fleet or workload.goes_by_class):
            self.urgent[workload] = None
        self.wake(workload.queue)
        self.reviews[workload.queue] = None

    def review(self, queue: Queue) -> None:
        self.reviews[queue] = None

    def wake(self, queue: Queue) -> None:
        """Try its workloads again, for seats and for loans."""
        if queue.chain:
            self.families[queue.top] = None
        self.pools[queue.pool] = None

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

    def wake_borrowers(self, pool: Pool) -> None:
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
        self.families |= {cell.commons.top: None for cell in node.cells}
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
            self.families |= {cell.commons.top: None for cell in node.cells}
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
        if pool.waiting_on_hardware:
            self.families |= pool.waiting_on_hardware
            pool.waiting_on_hardware.clear()
        if cell:
            cell.commons.top.releases += 1
            if cell.commons.top.queues:
                self.families[cell.commons.top] = None
            if node.loans:
                self.rebound[node] = None
            stock = node.stock
            if stock.damaged and not cell.seats and not cell.fixed:
                earlier = cell.commons in stock.owners[: stock.last_charged]
                if earlier or cell.room.blocked:
                    self.stocks[stock] = None

    def no_longer_held(self, holds: Iterable[Hold]) -> None:
        """Some holds were dropped, so the borrowers on that hardware may now be given seats."""
        for hold in holds:
            if hold.cell.node and hold.cell.node.loans:
                self.rebound[hold.cell.node] = None

    def gained(self, workload: Workload) -> None:
        """A workload has more hardware or seats than it had, so others may now evict from it."""
        queue = workload.queue
        for rival in list(queue.pool.waiting_on_fair_share):
            if rival is not queue and rival.chain[-1:] == queue.chain[-1:]:
                del queue.pool.waiting_on_fair_share[rival]
                self.wake(rival)
        # It now has replicas beyond its minimum, which a waiting workload may take.
        spares = len(workload.replicas) > len(workload.shape.minimum)
        if spares and any(each.waiting for each in queue.pool.queues):
            self.wake(queue)

    def became_evictable(self, workload: Workload) -> None:
        """Running work may now be stopped on more grounds, so whoever it holds up tries again."""
        queue = workload.queue
        if queue.chain:
            queue.top.releases += 1  # A search for moves that found nothing is worth repeating.
        self.wake(queue)
        for cap in workload.caps:
            self.relieve(cap)

    def retry(self, queue: Queue, time: float) -> None:
        """Wake it at that time, unless it is to be woken sooner."""
        if time < (inf if queue.wake_at is None else queue.wake_at):
            queue.wake_at = time
            self.set(time, Timer.RETRY, queue)

    def set(self, time: float, timer: Timer, subject: Subject) -> None:
        # Timers of one instant fire by subject, since a restart sets them again in another order.
        order: tuple[int, ...] = ()
        if not isinstance(subject, Queue):
            order = subject.position if isinstance(subject, Replica) else (subject.id,)
        heappush(self._timers, (time, order, next(self._ticket), timer, subject))

    def next_time(self) -> float | None:
        return self._timers[0][0] if self._timers else None

    def due(self, now: float) -> list[tuple[Timer, Subject]]:
        timers, found = self._timers, []
        while timers and timers[0][0] <= now:
            _, _, _, timer, subject = heappop(timers)
            found.append((timer, subject))
        return found


def take_all(pending: dict[_T, None]) -> list[_T]:
    """Empty one of `Dirty`'s work queues, oldest first."""
    taken = list(pending)
    pending.clear()
    return taken
