"""Trying changes on an undo log.

A plan changes the live state as it goes, so each step sees the effect of those before it, and logs
how to undo each change. It is then committed or rolled back. Until it is committed, no replica is
launched or told to stop, and no record changes.
"""

from collections.abc import Callable
from enum import StrEnum, auto
from typing import Any

from tidecell.engine.state import occupancy
from tidecell.engine.state.cells import Cell, Hold
from tidecell.engine.state.eviction_cost import Victim
from tidecell.engine.state.nodes import Node
from tidecell.engine.state.workloads import Replica


class EvictionCause(StrEnum):
    """Why a claimant evicts. Each value is the code of the reason that the victim is given."""

    PRIORITY = auto()  # The claimant ranks higher.
    ELASTIC = auto()  # The claimant's minimum comes before replicas beyond a minimum.
    FAIR_SHARE = auto()  # The victim's tenant has more than its share.
    CALL_BACK = auto()  # The victim has borrowed the hardware of the claimant's seat.
    LIMIT = auto()  # The two share a limit that is used up.
    DEFRAGMENT = auto()  # The victim is moved, to clear room in one piece.


class Plan:
    """Placements and evictions that are being tried, and that can still be undone."""

    __slots__ = ("_undo", "causes", "now", "placed", "reseated", "unseated", "victims")

    def __init__(self, now: float) -> None:
        self.now = now
        self.placed: list[Replica] = []
        self.reseated: list[tuple[Replica, Cell | None]] = []  # With the seat that each had.
        self.victims: list[Victim] = []
        self.unseated: list[tuple[Victim, EvictionCause]] = []  # Those made loans, with the cause.
        self.causes: dict[Victim, EvictionCause] = {}
        self._undo: list[tuple[Callable[..., object], tuple[Any, ...]]] = []

    def mark(self) -> int:
        return len(self._undo)

    def roll_back(self, mark: int = 0) -> None:
        while len(self._undo) > mark:
            undo, arguments = self._undo.pop()
            undo(*arguments)

    def keep(self) -> None:
        """Drop the log. It refers to the plan, and only the garbage collector frees a cycle."""
        self._undo.clear()

    def is_for_fairness(self) -> bool:
        if not (self.victims or self.unseated):
            return False
        causes = [self.causes[victim] for victim in self.victims]
        return EvictionCause.FAIR_SHARE in causes + [cause for _, cause in self.unseated]

    def place(self, replica: Replica) -> None:
        occupancy.occupy(replica, self.now)
        self.placed.append(replica)
        self._undo.append((self._unplace, ()))
        if (workload := replica.workload).constraints:
            workload.count_on(replica.node, replica.role, 1)
            self._undo.append((workload.count_on, (replica.node, replica.role, -1)))

    def bind(self, cell: Cell, node: Node, offset: int) -> None:
        cell.bind(node, offset)
        self._undo.append((cell.unbind, ()))

    def reseat(self, replica: Replica, cell: Cell | None) -> None:
        old = replica.cell
        occupancy.reseat(replica, cell, self.now)
        self.reseated.append((replica, old))
        self._undo.append((self._seat_again, ()))
        if old and occupancy.is_releasable(old):
            self._undo.append((old.bind, (old.node, old.offset)))
            old.unbind()

    def unseat(self, victim: Victim, cause: EvictionCause) -> None:
        """Make the victim a loan. It stops only if its hardware is needed too."""
        for replica in victim.replicas:
            if replica.cell:
                self.reseat(replica, None)
        self.unseated.append((victim, cause))
        self._undo.append((self.unseated.pop, ()))

    def evict(self, victim: Victim, cause: EvictionCause) -> None:
        """Take the victim off its hardware."""
        workload = victim.workload
        if victim.stops:
            # Stopping a gang makes shrinking it moot, so the two become one victim.
            shrinkable = workload.shape.elastic
            earlier = [v for v in self.victims if v.workload is workload] if shrinkable else []
            for each in earlier:
                self._strike(each)
            taken = (replica for each in earlier for replica in each.replicas)
            if (replicas := (*workload.replicas, *taken)) != victim.replicas:
                victim = Victim(workload, replicas, stops=True)
        for replica in victim.replicas:
            if replica in workload.replicas:
                if replica.cell:
                    self.reseat(replica, None)
                occupancy.vacate(replica, self.now)
                self._undo.append((occupancy.occupy, (replica, self.now)))
        self.victims.append(victim)
        self.causes[victim] = cause
        self._undo.append((self.victims.remove, (victim,)))

    def spare(self, victim: Victim) -> None:
        """Put a victim back, on loan, where it was."""
        for replica in victim.replicas:
            occupancy.occupy(replica, self.now)
            self._undo.append((occupancy.vacate, (replica, self.now)))
        self._strike(victim)

    def lift_hold(self, hold: Hold) -> None:
        occupancy.drop_hold(hold)
        self._undo.append((occupancy.add_hold, (hold,)))

    def _strike(self, victim: Victim) -> None:
        self._undo.append((self.victims.insert, (self.victims.index(victim), victim)))
        self.victims.remove(victim)

    def _unplace(self) -> None:
        occupancy.vacate(self.placed.pop(), self.now)

    def _seat_again(self) -> None:
        replica, cell = self.reseated.pop()
        occupancy.reseat(replica, cell, self.now)
