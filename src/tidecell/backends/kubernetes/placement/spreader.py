"""A pod's spread constraints and preferences, as the tallies and costs that the core places by."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import count
from math import log

from tidecell.backends.kubernetes.client.objects import Node, NodePreference, Toleration
from tidecell.backends.kubernetes.client.selectors import Term, WeightedTerm, meets, untolerated
from tidecell.backends.kubernetes.cluster.cache import ClusterCache
from tidecell.backends.kubernetes.cluster.census import TermIndex, Where
from tidecell.backends.kubernetes.placement.constraints import Candidate, Constraints
from tidecell.backends.kubernetes.placement.spread_constraints import spreading_owner_of
from tidecell.backends.kubernetes.placement.topologies import Scope, Topologies, scope_of
from tidecell.backends.kubernetes.vocabulary import HOSTNAME, STRATEGY, ZONE
from tidecell.messages.records import WorkloadRecord
from tidecell.messages.spreading import Preference, SpreadConstraint, Spreading, Topology

# Each cost outweighs any sum of those below it.
_UNTOLERATED_TAINT, _AFFINITY_WEIGHT, _MISSING_LABEL, _SPREAD = 10**20, 10**10, 10**9, 100
_SOFT = ("PreferNoSchedule",)
_MOST_REMEMBERED = 256

# The pods that a term selects, those that have a preferred term, or those of a controller's uid.
Group = Term | WeightedTerm | str


@dataclass(slots=True, frozen=True)
class Standing:
    """What bears on a pod's spreading, beside its own constraints."""

    pool: str
    owner: str  # If it spreads by default.
    selected_by: frozenset[Term | WeightedTerm]


class Spreader:
    """Keeps the counts of pods that spreading needs, and tells the core as they change."""

    def __init__(self, cache: ClusterCache, topologies: Topologies) -> None:
        self._cache = cache
        self._topologies = topologies
        self._tickets = count(1)
        self._numbers: dict[Group, int] = {}
        self._users = Counter[Group]()
        self._untold: set[Group] = set()
        self._known: set[Term | WeightedTerm] = set()
        self._watched: dict[Term, set[Term | WeightedTerm]] = {}  # The same, by their terms.
        self._index = TermIndex()
        self._costs: dict[object, Mapping[str, int]] = {}
        self._has_soft_taints: bool | None = None

    @property
    def terms(self) -> set[Term]:
        """Those whose pods the cache must go on counting."""
        return set(self._watched).union(g for g in self._users if isinstance(g, Term))

    def nodes_changed(self) -> None:
        self._costs.clear()
        self._has_soft_taints = None

    def is_news(self, candidates: Iterable[Candidate]) -> bool:
        """Whether they, or pods that have come to a node, have terms that it does not watch."""
        own = (group for each in candidates for group in _terms_of(each.constraints))
        return not (self._known.issuperset(self._cache.preferrers) and self._known.issuperset(own))

    def watch(self, candidates: Iterable[Candidate]) -> TermIndex:
        """These are all that may yet be placed. Returns the terms that have become of interest."""
        groups = {g for each in candidates for g in _terms_of(each.constraints)}
        before, self._known, self._watched = self._known, groups.union(self._cache.preferrers), {}
        for group in self._known:
            self._watched.setdefault(_term_in(group), set()).add(group)
        self._index = TermIndex(self._watched)
        return TermIndex({_term_in(group) for group in self._known - before})

    def standing_of(self, candidate: Candidate, record: WorkloadRecord) -> Standing:
        pod = candidate.pod
        terms = (term for term in self._index.near(pod) if self._cache.selects(term, pod))
        is_alone = record.guest and sum(map(len, record.guest.values())) == 1
        has_said = candidate.constraints.spreads or pod.says(STRATEGY)
        owner = spreading_owner_of(pod) if is_alone and not has_said else ""
        return Standing(record.pool, owner, frozenset(g for t in terms for g in self._watched[t]))

    def use(self, own: Constraints, standing: Standing, change: int) -> None:
        """A node constraint with such a spreading has come or gone."""
        for group in {*_terms_of(own), *standing.selected_by, *filter(None, [standing.owner])}:
            self._users[group] += change
            if group not in self._numbers:
                self._numbers[group] = next(self._tickets)
                self._untold.add(group)
            elif not self._users[group]:
                self._untold.add(group)

    def spreading_of(self, own: Constraints, standing: Standing) -> Spreading:
        numbers, topologies, pool = self._numbers, self._topologies, standing.pool
        constraints, preferences = [], []
        for spread in own.spreads:
            tally, topology = numbers[spread.pods], topologies.of(spread, own, pool)
            if spread.is_hard:
                limits = spread.max_skew, spread.min_domains
                constraints.append(SpreadConstraint(tally, topology, *limits))
            else:
                preferences.append(_evenly(tally, topology))
        # Its own terms weigh the pods that they select, and others' terms the pods that have them.
        weighed: list[tuple[Group, WeightedTerm]] = [(each.term, each) for each in own.prefers]
        weighed += [(g, g) for g in standing.selected_by if isinstance(g, WeightedTerm)]
        for group, each in sorted(weighed, key=lambda pair: numbers[pair[0]]):
            topology = topologies.over(each.term.key, Scope())
            weight = -each.weight * _AFFINITY_WEIGHT
            preferences.append(Preference(numbers[group], topology, weight))
        counted: set[Group] = {g for g in standing.selected_by if isinstance(g, Term)}
        counted.update(own.prefers, filter(None, [standing.owner]))
        # A domain that it can never use would only make the core look further for a better node.
        usable = scope_of(own.siting, pool, honours_taints=True)
        defaults = (
            _evenly(numbers[standing.owner], topologies.over(key, usable))
            for key in ((HOSTNAME, ZONE) if standing.owner else ())
        )
        return Spreading(
            tuple(sorted(numbers[group] for group in counted)),
            tuple(constraints),
            self._costs_of(own, pool),
            tuple(preferences),
            tuple(defaults),
        )

    def changed_tallies(self, touched: set[object]) -> dict[int, Mapping[str, int] | None]:
        changed: dict[int, Mapping[str, int] | None] = {}
        for group in self._untold.union(self._numbers.keys() & touched):
            if self._users[group]:
                changed[self._numbers[group]] = dict(self._where(group))
            else:
                changed[self._numbers.pop(group)] = None
                del self._users[group]
        self._untold.clear()
        return changed

    def _where(self, group: Group) -> Where:
        if isinstance(group, Term):
            return self._cache.selected_by(group)
        if isinstance(group, WeightedTerm):
            return self._cache.preferrers.get(group, Counter())
        return self._cache.siblings.get(group, Counter())

    def _costs_of(self, own: Constraints, pool: str) -> Mapping[str, int]:
        """What a node costs whatever runs there, beyond the cheapest that suits the pod."""
        if self._has_soft_taints is None:
            nodes = self._cache.nodes.items.values()
            self._has_soft_taints = any(untolerated(node, (), _SOFT) for node in nodes)
        keys = frozenset(each.key for each in own.spreads if not each.is_hard)
        if not (keys or own.prefers_nodes or self._has_soft_taints):
            return {}
        scope = scope_of(own.siting, pool, honours_taints=True)
        if (known := (scope, keys, own.prefers_nodes)) not in self._costs:
            if len(self._costs) >= _MOST_REMEMBERED:
                self._costs.clear()
            costs = {
                node.metadata.name: _cost_of(node, own.siting.tolerations, own.prefers_nodes, keys)
                for node in self._topologies.nodes_in(scope)
            }
            least = min(costs.values(), default=0)
            self._costs[known] = {name: c - least for name, c in costs.items() if c > least}
        return self._costs[known]


def _cost_of(
    node: Node,
    tolerations: tuple[Toleration, ...],
    preferences: tuple[NodePreference, ...],
    keys: frozenset[str],
) -> int:
    return (
        _UNTOLERATED_TAINT * len(untolerated(node, tolerations, _SOFT))
        - _AFFINITY_WEIGHT
        * sum(each.weight for each in preferences if meets(each.preference, node))
        + _MISSING_LABEL * (not keys <= node.metadata.labels.keys())
    )


def _evenly(tally: int, topology: Topology) -> Preference:
    """As under kube-scheduler, a pod weighs more where there are more domains."""
    return Preference(tally, topology, round(_SPREAD * log(topology.domains + 2)))


def _terms_of(own: Constraints) -> list[Term | WeightedTerm]:
    selecting = (*(each.pods for each in own.spreads), *(each.term for each in own.prefers))
    return [*selecting, *own.prefers]


def _term_in(group: Term | WeightedTerm) -> Term:
    return group.term if isinstance(group, WeightedTerm) else group
