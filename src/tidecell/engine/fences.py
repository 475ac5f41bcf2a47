"""What a platform forbids: nodes that a role may not use, and workloads that may not be evicted.

Only the back end can work these out. They are not stored, since it tells them to each new engine.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from tidecell.messages import inputs

if TYPE_CHECKING:
    from tidecell.engine.engine import Engine
    from tidecell.engine.workloads import Workload


class Fence:
    """Workloads share one, so that a change to it reaches them all and keeps their line whole."""

    __slots__ = ("barred", "tied", "why")

    def set(self, told: inputs.Fence) -> None:
        self.barred, self.why, self.tied = told.barred, told.why, told.tied


class Fences:
    def __init__(self) -> None:
        self.in_force = False
        self.unknown: dict[Workload, None] = {}  # Those that have yet to be given their terms.
        self.shifted = False  # A tied replica was placed since they were told.
        self.budgeted: set[Workload] = set()
        self._numbered: dict[int, Fence] = {}

    @property
    def are_stale(self) -> bool:
        """Then placing waits, so that nobody overtakes one whose fence is not known."""
        return self.shifted or bool(self.unknown)

    def enforce(self, engine: Engine) -> None:
        if not self.in_force:
            self.in_force, self.unknown = True, dict.fromkeys(engine.cluster.workloads.values())

    def succeed(self, old: Fences, engine: Engine) -> None:
        if old.in_force:
            self.enforce(engine)
            self._numbered = old._numbered

    def forget(self, workload: Workload) -> None:
        self.unknown.pop(workload, None)
        self.budgeted.discard(workload)

    def take(self, engine: Engine, told: inputs.SetTerms) -> None:
        self.enforce(engine)
        self.shifted = changed = False
        for number, fence in told.fences.items():
            if fence is None:
                self._numbered.pop(number, None)
            else:
                changed |= number in self._numbered
                self._numbered.setdefault(number, Fence()).set(fence)
        for id_, terms in told.workloads.items():
            if workload := engine.cluster.workloads.get(id_):
                self.unknown.pop(workload, None)
                changed |= bool(workload.budget) and not terms.budget
                self.protect(workload, terms.budget)
                self._assign(engine, workload, terms.fences)
        for pool in engine.cluster.pools.values() if changed else ():
            engine.agenda.wake_pool(pool)

    def protect(self, workload: Workload, budget: str) -> None:
        if budget != workload.budget:
            workload.budget = budget
            (self.budgeted.add if budget else self.budgeted.discard)(workload)
            for replica in workload.replicas:
                replica.node.stock.stale[replica.node] = None

    def _assign(self, engine: Engine, workload: Workload, numbers: tuple[int, ...]) -> None:
        fences = tuple(self._numbered[number] for number in numbers)
        if fences != workload.fences:
            workload.fences = fences
            if not workload.replicas:
                engine.waiting.enqueue(workload)
            else:
                engine.departures.offer_growth(workload)
