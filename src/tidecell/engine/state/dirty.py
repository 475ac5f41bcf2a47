"""What the next decision must look at, so that it looks at nothing else (rule 2)."""

from collections.abc import Iterable
from enum import Enum, auto
from heapq import heappop, heappush
from itertools import count
from math import inf

from tidecell.engine.state.buddy import Stock
from tidecell.engine.state.cells import Cell, Commons, Hold
from tidecell.engine.state.nodes import Node, Pool
from tidecell.engine.state.queues import Queue
from tidecell.engine.state.services import Fleet
from tidecell.engine.state.workloads import Replica, Workload


class Timer(Enum):
    RETRY = auto()
    PROMOTION = auto()
    MAX_WAIT = auto()
    TIME_LIMIT = auto()
    EXIT = auto()
    READINESS = auto()
    KEPT_OFF = auto()
    BACK_OFF = auto()  # It only causes a decision, which launches whatever is ready.


Subject = Queue | Workload | Replica


class Dirty:
    """A timer is never cancelled: whoever it wakes checks that it still applies."""

    def __init__(self) -> None:
        self.families: dict[Commons, None] = {}  # By their top commons.
        self.pools: dict[Pool, None] = {}
        self.rebound: dict[Node, None] = {}  # Their borrowers may now be able to take seats.
        self.harvests: dict[Node, None] = {}  # Their allowance may be out of date.
        self.shared: dict[Node, None] = {}  # What is left to outsiders may be out of date.
        self.stocks: dict[Stock, None] = {}  # Their damage is to be charged anew.
        self.reviews: dict[Queue, None] = {}  # Who is first may have changed.
        self.fleets: dict[Fleet, None] = {}  # Their members, or the numbers wanted, have changed.
        self.launches: dict[Workload, None] = {}
        self._timers: list[tuple[float, tuple[int, ...], int, Timer, Subject]] = []
        self._ticket = count()

    def wake(self, queue: Queue) -> None:
        if queue.chain:
            self.families[queue.top] = None
        self.pools[queue.pool] = None

    def wake_pool(self, pool: Pool) -> None:
        for queue in pool.queues:
            self.wake(queue)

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
        """Whoever borrows that hardware may now take a seat on it."""
        for hold in holds:
            if hold.cell.node and hold.cell.node.loans:
                self.rebound[hold.cell.node] = None

    def gained(self, workload: Workload) -> None:
        """A workload has more hardware or seats than it had, which can give others a right."""
        queue = workload.queue
        for rival in list(queue.pool.waiting_on_fair_share):
            if rival is not queue and rival.chain[-1:] == queue.chain[-1:]:
                del queue.pool.waiting_on_fair_share[rival]
                self.wake(rival)
        # Its older replicas can be spared now, and one may be what a minimum needs.
        spares = len(workload.replicas) > len(workload.shape.minimum)
        if spares and any(each.waiting for each in queue.pool.queues):
            self.wake(queue)

    def retry(self, queue: Queue, time: float) -> None:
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
            found.append(heappop(timers)[-2:])
        return found
