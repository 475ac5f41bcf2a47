"""Keeping the core told of each workload's node constraints and budget."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import count

from tidecell.backends.kubernetes.claims.usage import DEVICES
from tidecell.backends.kubernetes.client.selectors import Term
from tidecell.backends.kubernetes.cluster.cache import ClusterCache
from tidecell.backends.kubernetes.external.agones import Allocations
from tidecell.backends.kubernetes.external.disruption import DoNotDisrupt
from tidecell.backends.kubernetes.placement.constraints import Candidate, Constraints, with_mounts
from tidecell.backends.kubernetes.placement.disruption_budgets import Budgets
from tidecell.backends.kubernetes.placement.predicates import Predicates
from tidecell.backends.kubernetes.placement.spreader import Spreader, Standing
from tidecell.backends.protocol import CoreHandle
from tidecell.messages.inputs import NodeConstraint, SetTerms, Terms
from tidecell.messages.records import WorkloadRecord
from tidecell.messages.states import FINISHED

_Rule = tuple[Constraints, frozenset[Term]]  # With the terms that select such a pod.


@dataclass(slots=True, eq=False)
class _Shared:
    """The node constraint of all the roles that have one rule and one standing."""

    number: int
    rule: _Rule
    standing: Standing
    rests_on: frozenset[object] = frozenset()  # Of what the cache may say is touched.
    told: NodeConstraint | None = None


@dataclass(eq=False, repr=False)
class TermsKeeper:
    """Works out the terms that have changed before each decision, and tells the core."""

    _cache: ClusterCache
    _predicates: Predicates
    _budgets: Budgets
    _undisturbed: DoNotDisrupt
    _allocations: Allocations
    _candidates_of: Callable[[WorkloadRecord], list[Candidate]]

    def __post_init__(self) -> None:
        self._numbers = count(1)
        self.reset()
        self._cache.namespaces.listeners.append(self._namespace_changed)

    def reset(self) -> None:
        self._open: dict[int, tuple[WorkloadRecord, list[Candidate]]] = {}  # It may yet be placed.
        self._shared_by: dict[int, list[_Shared]] = {}
        self._shared: dict[tuple[_Rule, Standing], _Shared] = {}
        self._spreader = Spreader(self._cache, self._predicates.topologies)
        self._users = Counter[_Shared]()
        self._terms: set[Term] = set()
        self._seen = -1
        self._outdated: set[int] = set()

    def outdate(self, workloads: list[int]) -> None:
        self._outdated.update(workloads)

    def outdate_own(self) -> None:
        """Tidecell's own pods would now be made differently."""
        self._outdated |= {id_ for id_, (record, _) in self._open.items() if not record.guest}

    def candidates(self, record: WorkloadRecord) -> list[Candidate]:
        known = self._open.get(record.id)
        return known[1] if known else self._candidates_of(record)

    def node_constraints_of(self, workload: int) -> list[NodeConstraint]:
        return [each.told for each in self._shared_by.get(workload, ()) if each.told]

    def stored(self, record: WorkloadRecord) -> None:
        if record.state in FINISHED or (record.guest and record.starts):
            self._open.pop(record.id, None)
            self._users.subtract(self._shared_by.pop(record.id, ()))

    def sync(self, core: CoreHandle) -> None:
        records = [self._open[id_][0] for id_ in self._outdated if id_ in self._open]
        self._outdated.clear()
        lacking = core.lacking_terms()
        due = self._budgets.changed(core.steady) | self._undisturbed.changed(lacking)
        due |= self._allocations.changed(lacking)
        terms, opened = set(self._cache.repellers), list[Candidate]()
        for record in (*records, *lacking):
            due.add(record.id)
            if not (record.guest and record.starts):
                self._open[record.id] = record, (found := self._candidates_of(record))
                opened += found
                terms.update(*((*c.constraints.near, *c.constraints.away) for c in found))
        if new := terms - self._terms:
            every = (each.constraints for _, found in self._open.values() for each in found)
            self._terms = terms.union(*((*each.near, *each.away) for each in every))
            due.update(self._selected_by(new))
        if is_news := self._spreader.is_news(opened):
            watched = self._spreader.watch(c for _, found in self._open.values() for c in found)
            for id_, (_, found) in self._open.items():
                if any(self._cache.selects(t, c.pod) for c in found for t in watched.near(c.pod)):
                    due.add(id_)
        if new or is_news:
            self._cache.keep_terms(self._terms | self._spreader.terms)
        workloads = {id_: Terms(self._assign(id_), self._protector_of(id_)) for id_ in due}
        for id_ in self._undisturbed.workloads.intersection(workloads):
            workloads[id_].do_not_disrupt = True
        touched, self._cache.touched = self._cache.touched, set()
        constraints = self._changed_constraints(touched)
        core.accept(SetTerms(constraints, workloads, self._spreader.changed_tallies(touched)))

    def _protector_of(self, workload: int) -> str:
        return self._allocations.of(workload) or self._budgets.of(workload)

    def _namespace_changed(self, *_: object) -> None:
        if any(term.reads_namespace_labels for term in self._spreader.terms):
            self._outdated.update(self._open)
        elif terms := {term for term in self._terms if term.reads_namespace_labels}:
            held = {each for each in self._users if not terms.isdisjoint(each.rule[1])}
            were = {id_ for id_, own in self._shared_by.items() if held.intersection(own)}
            self._outdated |= were.union(self._selected_by(terms))

    def _selected_by(self, terms: set[Term]) -> Iterator[int]:
        for id_, (_, found) in self._open.items():
            if any(self._cache.selects(term, each.pod) for each in found for term in terms):
                yield id_

    def _assign(self, workload: int) -> tuple[int, ...]:
        constraints = []
        for each in self._open[workload][1] if workload in self._open else ():
            selected_by = frozenset(t for t in self._terms if self._cache.selects(t, each.pod))
            rule = _in_gang(each.constraints, self._open[workload][0]), selected_by
            standing = self._spreader.standing_of(each, self._open[workload][0])
            if not (shared := self._shared.get((rule, standing))):
                shared = _Shared(next(self._numbers), rule, standing)
                self._shared[rule, standing] = shared
                self._spreader.use(each.constraints, standing, 1)
            constraints.append(shared)
        self._users.subtract(self._shared_by.pop(workload, ()))
        if constraints:
            self._users.update(constraints)
            self._shared_by[workload] = constraints
        return tuple(each.number for each in constraints)

    def _changed_constraints(self, touched: set[object]) -> dict[int, NodeConstraint | None]:
        is_same, self._seen = self._seen == self._predicates.changes, self._predicates.changes
        if not is_same:
            self._spreader.nodes_changed()
        changed: dict[int, NodeConstraint | None] = {}
        for shared, users in list(self._users.items()):
            told = shared.told
            if not users:
                del self._users[shared], self._shared[shared.rule, shared.standing]
                self._spreader.use(shared.rule[0], shared.standing, -1)
                changed[shared.number] = None
            elif not (told and is_same and shared.rests_on.isdisjoint(touched)):
                spreading = self._spreader.spreading_of(shared.rule[0], shared.standing)
                shared.told = replace(
                    self._predicates.node_constraint(*shared.rule), spreading=spreading
                )
                shared.rests_on = self._basis_of(*shared.rule)
                if shared.told != told:
                    changed[shared.number] = shared.told
        return changed

    def _basis_of(self, own: Constraints, selected_by: frozenset[Term]) -> frozenset[object]:
        ports = (port[:2] for port in own.ports)
        volumes = self._predicates.volumes.basis_of(own.siting.mounts)
        devices = (DEVICES, *own.siting.devices.shared) if own.siting.devices else ()
        return frozenset((*own.near, *own.away, *selected_by, *volumes, *devices, *ports))


def _in_gang(own: Constraints, record: WorkloadRecord) -> Constraints:
    """Tidecell's own pods share all their claims, so they need no more for being many."""
    mounts = own.siting.mounts
    if mounts.disks or (mounts.claims and record.guest):
        return with_mounts(own, mounts._replace(gang_size=record.job.most_replicas))
    return own
