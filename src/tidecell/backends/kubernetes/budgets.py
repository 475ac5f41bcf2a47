"""Which workloads a disruption budget forbids evicting just now."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from math import inf

from tidecell.backends.kubernetes.objects import Budget, Key, Pod
from tidecell.backends.kubernetes.selectors import matches, selector_of
from tidecell.backends.kubernetes.view import View

_REFUSAL_STANDS = 30.0


class Budgets:
    def __init__(self, view: View, running: Callable[[str], Iterable[tuple[int, Pod]]]) -> None:
        """`running` gives a namespace's pods that are in the books, each with its workload."""
        self._view = view
        self._running = running
        self._in: dict[str, dict[Key, Budget]] = {}  # By namespace.
        self._dirty: set[Key] = set()
        self._protects: dict[Key, set[int]] = {}
        self._protectors: dict[int, set[Key]] = {}
        self._refusals: dict[int, tuple[float, str]] = {}
        self._changed: set[int] = set()
        view.budgets.listeners.append(self._budget_changed)
        view.pods.listeners.append(self._pod_changed)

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
        if not (budget := self._view.budgets.items.get(key)):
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

    def _pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        if old and new and _standing_of(old) == _standing_of(new):
            return
        for pod in (old, new):
            if pod and pod.is_ready:
                self.reconsider(pod)


def _standing_of(pod: Pod) -> object:
    return pod.is_ready, pod.metadata.labels
