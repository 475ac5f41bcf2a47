"""The pods that name Tidecell as their scheduler, in the groups that are reviewed together."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from math import inf

from tidecell.backends.kubernetes.client.back_off import BackOff
from tidecell.backends.kubernetes.client.objects import Object, Pod
from tidecell.backends.kubernetes.cluster.cache import ClusterCache
from tidecell.backends.kubernetes.external import gangs
from tidecell.backends.kubernetes.external.gangs import GangKey
from tidecell.backends.kubernetes.external.owners import job_of
from tidecell.messages.reasons import Reason

TRY_AGAIN = 30.0


@dataclass(slots=True)
class Family:
    """The pods that are reviewed together: of one or more gangs, or a pod that is in none."""

    pods: dict[str, Pod] = field(default_factory=dict)  # Those that are live, by uid.
    succeeded: dict[str, str] = field(default_factory=dict)  # The Job of each, by uid.
    split: set[GangKey] = field(default_factory=set)  # Gangs that were guessed, and are none.
    broken_since: dict[GangKey, float] = field(default_factory=dict)
    # For each guessed gang that waits: how many pods it has, and since when.
    stalled: dict[GangKey, tuple[int, float]] = field(default_factory=dict)
    has_lost_a_pod: bool = False
    back_off: BackOff = field(default_factory=BackOff)
    fault: Reason | None = None  # Why it backs off.


class Families:
    """Every family, and when each is next to be reviewed."""

    def __init__(self, cache: ClusterCache) -> None:
        self.by_key: dict[GangKey, Family] = {}
        self.dirty: dict[GangKey, None] = {}
        self.refused: set[GangKey] = set()  # A change of configuration may help these.
        self._timers: dict[GangKey, float] = {}
        cache.jobs.listeners.append(partial(self._sized, gangs.JOB))
        cache.job_sets.listeners.append(partial(self._sized, gangs.JOB_SET))
        cache.leader_worker_sets.listeners.append(partial(self._sized, gangs.LWS))
        cache.workloads.listeners.append(partial(self._sized, gangs.WORKLOAD))
        for group, informer in cache.groups.items():
            informer.listeners.append(partial(self._sized, group))

    @property
    def due(self) -> float:
        return 0.0 if self.dirty else min(self._timers.values(), default=inf)

    def take_due(self, now: float) -> Iterator[tuple[GangKey, Family]]:
        """Those to review now. One that is made dirty meanwhile comes again."""
        self.dirty |= {key: None for key, time in self._timers.items() if time <= now}
        while self.dirty:
            dirty, self.dirty = self.dirty, {}
            for key in dirty:
                self._timers.pop(key, None)
                self.refused.discard(key)
                if family := self.by_key.get(key):
                    yield key, family

    def outdate_all(self) -> None:
        self.dirty |= dict.fromkeys(self.by_key)

    def outdate_refused(self) -> None:
        self.dirty |= dict.fromkeys(self.refused)

    def wake_at(self, key: GangKey, time: float) -> None:
        self._timers[key] = min(time, self._timers.get(key, inf))

    def follow(self, old: Pod | None, new: Pod | None, is_same: bool) -> None:
        """A pod has changed. `is_same` if nothing has that a review reads."""
        left = gangs.family_of(old) if old else None
        if old and left and (family := self.by_key.get(left)):
            family.pods.pop(old.uid, None)
        if new and not new.spec.scheduling_gates:
            key = gangs.family_of(new)
            family = self.by_key[key] = self.by_key.get(key) or Family()
            if new.is_live:
                family.pods[new.uid] = new
            elif new.status.phase == "Succeeded":
                family.succeeded[new.uid] = job_of(new)
            else:
                family.has_lost_a_pod = True
            if not is_same:
                self.dirty[key] = None
        if left and not is_same:
            self.dirty[left] = None
        # A first listing may give the pods that have succeeded before those that are live.
        if left in self.by_key and not self.by_key[left].pods:
            del self.by_key[left]

    def _sized(self, source: str, old: Object | None, new: Object | None) -> None:
        for each in filter(None, (old, new)):
            for key in gangs.families_sized_by(source, each):
                if key in self.by_key:
                    self.dirty[key] = None
