"""Which workloads a disruption budget forbids evicting just now."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from math import inf

from tidecell.backends.kubernetes.client.objects import Budget, Key, Pod
from tidecell.backends.kubernetes.client.selectors import matches, selector_of
from tidecell.backends.kubernetes.cluster.cache import ClusterCache

_REFUSAL_STANDS = 30.0
_TRY_IS_REMEMBERED = 3600.0


class Budgets:
    """The PodDisruptionBudgets, and the workloads that each protects."""

    def __init__(
        self, cache: ClusterCache, running: Callable[[str], Iterable[tuple[int, Pod]]]
    ) -> None:
        """`running` gives a namespace's pods that the core knows, each with its workload."""
        self._cache = cache
        self._running = running
        self._in: dict[str, dict[Key, Budget]] = {}  # By namespace.
        self._dirty: set[Key] = set()
        self._protects: dict[Key, set[int]] = {}
        self._protectors: dict[int, set[Key]] = {}
        self._refusals: dict[int, tuple[float, str]] = {}
        self._changed: set[int] = set()
        # By claimant and budget: the fewest of its pods that have been in the way, and when last.
        self._tries: dict[tuple[object, Key], tuple[int, float]] = {}
        cache.budgets.listeners.append(self._budget_changed)
        cache.pods.listeners.append(self._pod_changed)

    @property
    def due(self) -> float:
        soonest = min((until for until, _ in self._refusals.values()), default=inf)
        return 0.0 if self._dirty else soonest

    def of(self, workload: int) -> str:
        if keys := self._protectors.get(workload):
            return "/".join(min(keys))
        return self._refusals.get(workload, (0.0, ""))[1]

    def refused(self, workload: int, pod: Pod, now: float) -> str:
        """Returns the name of the budget that refused, if one can be told."""
        name = next((each.title for each in self.covering(pod)), f"of {pod.title}")
        self._refusals[workload] = now + _REFUSAL_STANDS, name
        self._changed.add(workload)
        return name

    def futile(self, claimant: object, victims: dict[int, list[Pod]], now: float) -> str:
        """The budget, if any, for whose sake none of a plan's victims is to be evicted.

        A plan that needs more pods than a budget can spare gets them a few at a time, as a drain
        does. That never ends if their replacements come to the same place, so it goes on only
        while fewer are in the way each time.
        """
        self._tries = {k: v for k, v in self._tries.items() if now < v[1] + _TRY_IS_REMEMBERED}
        covered: dict[Key, list[tuple[int, Pod]]] = {}
        for workload, pods in victims.items():
            for pod in (pod for pod in pods if pod.is_ready):
                for budget in self.covering(pod):
                    covered.setdefault(budget.key, []).append((workload, pod))
        name = ""
        for key, each in covered.items():
            allowed = self._cache.budgets.items[key].status.disruptions_allowed
            if len(each) > allowed:
                fewest, _ = self._tries.get((claimant, key), (len(each) + 1, now))
                self._tries[claimant, key] = min(fewest, len(each)), now
                for workload, pod in each[allowed:] if len(each) >= fewest else ():
                    name = self.refused(workload, pod, now)
        if name:
            self._changed.update(victims)  # The core takes all that it spares to be protected.
        return name

    def reconsider(self, pod: Pod) -> None:
        self._dirty.update(each.key for each in self.covering(pod))

    def changed(self, now: float) -> set[int]:
        """The workloads whose budget may be another since the last call."""
        changed, self._changed = self._changed, set()
        for workload in [id_ for id_, (until, _) in self._refusals.items() if until <= now]:
            del self._refusals[workload]
            changed.add(workload)
        while self._dirty:
            key = self._dirty.pop()
            before, after = self._protects.pop(key, set()), self._protected_by(key)
            if after:
                self._protects[key] = after
            for workload in before ^ after:
                if keys := self._protectors.pop(workload, set()) ^ {key}:
                    self._protectors[workload] = keys
                changed.add(workload)
        return changed

    def _protected_by(self, key: Key) -> set[int]:
        if not (budget := self._cache.budgets.items.get(key)):
            return set()
        selector = selector_of(budget.spec.selector)
        covered = Counter(
            workload
            for workload, pod in self._running(key[0])
            if pod.is_ready and matches(selector, pod.metadata.labels)
        )
        return {id_ for id_, pods in covered.items() if pods > budget.status.disruptions_allowed}

    def covering(self, pod: Pod) -> Iterator[Budget]:
        for budget in self._in.get(pod.metadata.namespace, {}).values():
            if matches(selector_of(budget.spec.selector), pod.metadata.labels):
                yield budget

    def _budget_changed(self, old: Budget | None, new: Budget | None) -> None:
        if old:
            del self._in[old.metadata.namespace][old.key]
        if new:
            self._in.setdefault(new.metadata.namespace, {})[new.key] = new
        self._dirty.update(each.key for each in (old, new) if each)
        if old and not (new and new.status.disruptions_allowed <= old.status.disruptions_allowed):
            for workload, (_, name) in self._refusals.items():
                if name == old.title:
                    self._refusals[workload] = 0.0, name

    def _pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        if old and new and _standing_of(old) == _standing_of(new):
            return
        for pod in (old, new):
            if pod and pod.is_ready:
                self.reconsider(pod)


def _standing_of(pod: Pod) -> object:
    return pod.is_ready, pod.metadata.labels
