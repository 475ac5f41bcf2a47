"""Pods that ask not to be disrupted, and pods that no owner could call back."""

import time
from collections.abc import Iterable
from math import ceil, inf

from tidecell.backends.kubernetes.client.objects import BatchJob, Budget, Pod
from tidecell.backends.kubernetes.cluster.cache import ClusterCache
from tidecell.backends.kubernetes.external.agones import is_game_server
from tidecell.backends.kubernetes.external.owners import maker_of
from tidecell.backends.kubernetes.external.register import Register
from tidecell.messages.records import WorkloadRecord
from tidecell.specs.quantities import parse_seconds

DO_NOT_DISRUPT = "karpenter.sh/do-not-disrupt"


def undisturbed_until(pod: Pod) -> float:
    """By the wall clock. The annotation is `true`, or a duration from the pod's start."""
    if not (said := pod.metadata.annotations.get(DO_NOT_DISRUPT)):
        return 0.0
    try:
        seconds = inf if said == "true" else parse_seconds(said)
    except ValueError:
        return 0.0  # So `false` asks for nothing.
    started = pod.status.start_time
    return started.timestamp() + seconds if started else seconds and inf


def why_unrecallable(pod: Pod, budgets: list[Budget], cache: ClusterCache) -> str:
    """`budgets` are those that cover it."""
    if undisturbed_until(pod):
        return f"it has {DO_NOT_DISRUPT}"
    if is_game_server(pod):
        return "it is a game server, which is not evicted during a match"
    if len(budgets) > 1:
        return "it has several disruption budgets, and Kubernetes evicts no such pod"
    if budgets and _never_allows(budgets[0], pod, cache):
        return "its disruption budget can never allow an eviction"
    return ""


def _never_allows(budget: Budget, pod: Pod, cache: ClusterCache) -> bool:
    least, most = budget.spec.min_available, budget.spec.max_unavailable
    if most is not None:
        return most in (0, "0%")
    if least == "100%":
        return True
    maker = maker_of(pod, cache)
    if least is None or (pod.controller and not maker):
        return False  # It may be the first of many.
    size = max(1, budget.status.expected_pods)
    if maker:
        stated = maker.spec.parallelism if isinstance(maker, BatchJob) else maker.spec.replicas
        size = max(size, stated)
    return (ceil(int(least[:-1]) * size / 100) if isinstance(least, str) else least) >= size


class DoNotDisrupt:
    """Which guests have a pod that asks not to be disrupted just now."""

    def __init__(self, cache: ClusterCache, register: Register) -> None:
        self.workloads: set[int] = set()
        self._register = register
        self._asking: dict[str, Pod] = {}  # By uid.
        self._changed: list[Pod] = []
        self._next_end = inf
        cache.pods.listeners.append(self._pod_changed)

    @property
    def due(self) -> float:
        return time.monotonic() + self._next_end - time.time()

    def changed(self, new: Iterable[WorkloadRecord]) -> set[int]:
        """Brings `workloads` up to date. Returns those that have joined or left it."""
        if (now := time.time()) >= self._next_end:
            self._next_end = inf
            for pod in list(self._asking.values()):
                self._pod_changed(pod, pod)
        if not (self._asking or self.workloads):
            self._changed.clear()
            return set()
        records = {r.id: r for r in (*map(self._register.record_of, self._changed), *new) if r}
        self._changed.clear()
        before = self.workloads
        self.workloads = (before & self._register.records.keys()) - records.keys()
        for id_, record in records.items():
            pods = self._register.pods_of(record.guest)
            if any(pod and pod.is_live and undisturbed_until(pod) > now for pod in pods):
                self.workloads.add(id_)
        return before ^ self.workloads

    def _pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        if old and self._asking.pop(old.uid, None):
            self._changed.append(old)
        if new and (until := undisturbed_until(new)) and until > time.time():
            self._asking[new.uid] = new
            self._changed.append(new)
            self._next_end = min(self._next_end, until)
