"""What a platform forbids: nodes that a role may not use, and workloads that may not be evicted.

Only the back end can work these out. They are not stored, since it tells them to each new engine.
"""

from __future__ import annotations

from copy import copy
from functools import cache
from typing import TYPE_CHECKING

from tidecell.engine.tallies import Tallies
from tidecell.messages import inputs
from tidecell.messages.reasons import Reason, RefusedError
from tidecell.messages.states import Phase

if TYPE_CHECKING:
    from tidecell.engine.cluster import Cluster
    from tidecell.engine.engine import Engine
    from tidecell.engine.workloads import Replica, Workload


class Fence:
    """Workloads share one, so that a change to it reaches them all and keeps their line whole."""

    __slots__ = ("barred", "quotas", "spared", "spreading", "tallies", "tied", "why")

    def __init__(self, tallies: Tallies) -> None:
        self.tallies = tallies

    def set(self, told: inputs.Fence) -> None:
        self.barred, self.why, self.tied = told.barred, told.why, told.tied
        self.quotas, self.spreading, self.spared = told.quotas, told.spreading, told.spared

    def spares(self, workload: Workload) -> bool:
        """Whether replicas with this fence need that workload beside them."""
        if not self.spared:
            return False
        pods = (pod.uid for role in (workload.record.guest or {}).values() for pod in role)
        return workload.record.whole in self.spared or not self.spared.isdisjoint(pods)


class Fences:
    def __init__(self) -> None:
        self.in_force = False
        self.unknown: dict[Workload, None] = {}  # Those that have yet to be given their terms.
        self._shifted: set[Workload] = set()  # Tied, and placed since terms were last told.
        self._numbered: dict[int, Fence] = {}
        self._tallies = Tallies()

    @property
    def are_stale(self) -> bool:
        """Then placing waits, so that nobody overtakes one whose fence is not known."""
        return bool(self._shifted or self.unknown)

    def enforce(self, engine: Engine) -> None:
        if not self.in_force:
            self.in_force, self.unknown = True, dict.fromkeys(engine.cluster.workloads.values())

    def copy_from(self, old: Cluster, engine: Engine) -> None:
        """Give new books the terms of those that they were made from."""
        workloads = engine.cluster.workloads
        self._tallies = old.fences._tallies.copy()

        @cache
        def own(fence: Fence) -> Fence:
            """What the new books place must not count in the old ones."""
            fence = copy(fence)
            fence.tallies = self._tallies
            return fence

        self._numbered = {number: own(fence) for number, fence in old.fences._numbered.items()}
        if self.in_force:
            self._shifted = {workloads[w.id] for w in old.fences._shifted if w.id in workloads}
        for id_, was in old.workloads.items():
            if was.fences or was.budget or was.held_by or was.do_not_disrupt:
                workloads[id_].held_by = was.held_by
                workloads[id_].do_not_disrupt = was.do_not_disrupt
                self.protect(workloads[id_], was.budget)
                _assign(engine, workloads[id_], tuple(map(own, was.fences)))

    def note_tied(self, workload: Workload) -> None:
        if self.in_force:
            self._shifted.add(workload)

    def forget(self, workload: Workload) -> None:
        self.unknown.pop(workload, None)
        workload.queue.pool.budgeted.discard(workload)

    def take(self, engine: Engine, told: inputs.SetTerms) -> None:
        self._check(engine.cluster, told)
        self.enforce(engine)
        placed, changed = self._placed_within_fences(engine), False
        self._shifted = set()
        for number, fence in told.fences.items():
            if fence is None:
                self._numbered.pop(number, None)
            else:
                changed |= number in self._numbered
                self._numbered.setdefault(number, Fence(self._tallies)).set(fence)
        if recounted := self._tallies.take(told.tallies):
            constraints = (
                c for each in self._numbered.values() for c in each.spreading.constraints
            )
            changed |= any(each.tally in recounted for each in constraints)
        for id_, terms in told.workloads.items():
            if workload := engine.cluster.workloads.get(id_):
                self.unknown.pop(workload, None)
                changed |= bool(workload.budget) and not terms.budget
                changed |= workload.do_not_disrupt and not terms.do_not_disrupt
                workload.do_not_disrupt = terms.do_not_disrupt
                self.protect(workload, terms.budget)
                _assign(engine, workload, tuple([self._numbered[n] for n in terms.fences]))
        for replica in placed:
            if (barring := _barring(replica)) and replica in replica.workload.replicas:
                message = f"it may no longer use {replica.node.name}: {barring.why}"
                reason = Reason("fenced_off", message, {"node": replica.node.name})
                engine.departures.lose(replica, reason)
        if changed:
            for pool in engine.cluster.pools.values():
                engine.agenda.wake_pool(pool)

    def protect(self, workload: Workload, budget: str) -> None:
        if budget or workload.do_not_disrupt:
            workload.queue.pool.budgeted.add(workload)
        else:
            workload.queue.pool.budgeted.discard(workload)
        if budget != workload.budget:
            workload.budget = budget
            for replica in workload.replicas:
                replica.node.stock.stale[replica.node] = None

    def _check(self, cluster: Cluster, told: inputs.SetTerms) -> None:
        for id_, terms in told.workloads.items():
            workload = cluster.workloads.get(id_)
            if workload and terms.fences:
                known = all(told.fences.get(n, n in self._numbered) for n in terms.fences)
                if not known or len(terms.fences) != len(workload.shape.roles):
                    message = f"{workload} needs a known fence for each role, not {terms.fences}"
                    raise RefusedError(Reason("bad_terms", message))

    def _placed_within_fences(self, engine: Engine) -> list[Replica]:
        """Those yet to launch. A tied one may bar its own node, which is no reason to leave it."""
        workloads = (w for w in engine.agenda.launches if w not in self._shifted)
        replicas = (replica for workload in workloads for replica in workload.replicas)
        return [r for r in replicas if r.phase is Phase.PLACED and not _barring(r)]


def _barring(replica: Replica) -> Fence | None:
    fences = replica.workload.fences
    fence = fences[replica.role.position] if fences else None
    return fence if fence and replica.node.name in fence.barred else None


def _assign(engine: Engine, workload: Workload, fences: tuple[Fence, ...]) -> None:
    if fences != workload.fences:
        workload.fences = fences
        if not workload.replicas:
            engine.waiting.enqueue(workload)
        else:
            engine.departures.offer_growth(workload)
