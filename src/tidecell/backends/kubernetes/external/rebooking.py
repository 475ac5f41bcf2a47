"""Letting go of guests whose booking is out of date, so that they are taken in anew."""

from collections.abc import Callable
from dataclasses import dataclass

from tidecell.backends.kubernetes.claims.usage import Usage
from tidecell.backends.kubernetes.client.amounts import requests_of
from tidecell.backends.kubernetes.client.objects import Key, Pod
from tidecell.backends.kubernetes.cluster.cache import ClusterCache
from tidecell.backends.kubernetes.cluster.resizes import held_by, reported_of
from tidecell.backends.kubernetes.external.register import Register
from tidecell.backends.protocol import CoreHandle
from tidecell.messages.records import WorkloadRecord


@dataclass(eq=False, repr=False)
class Rebooker:
    """Finds the guests that have shrunk, that have come by devices, or whose pool has gone."""

    _cache: ClusterCache
    _register: Register
    _usage: Usage
    _disown: Callable[[WorkloadRecord, CoreHandle, str], None]

    def __post_init__(self) -> None:
        self._resized: set[Key] = set()
        self._reclaimed: set[str] = set()  # The nodes where devices have changed hands.
        self._heirs: dict[str, set[str]] = {}  # By uid: the claims that a pod was let go for.
        self._cache.pods.listeners.append(self._pod_changed)
        self._usage.listeners.append(self._reclaimed.add)

    def restored(self) -> None:
        """Any pod may have been resized meanwhile."""
        self._resized = set(self._cache.pods.items)

    def free_what_shrank(self, core: CoreHandle) -> None:
        """A gang's pod keeps its booking, since a gang is taken in only before it starts."""
        while self._resized:
            pod = self._cache.pods.items.get(self._resized.pop())
            if pod and (record := self._running_alone(pod)) and self._has_shrunk(pod):
                self._disown(record, core, "its pod was resized, and goes on as a new job")

    def pass_claims_on(self, core: CoreHandle) -> None:
        """A shared claim counts for one of its pods, and when that has gone, for the next."""
        while self._reclaimed:
            for key in self._usage.on(self._reclaimed.pop()).unbooked:
                claim = self._cache.resource_claims.items[key]
                users = self._usage.users_of(claim) if self._usage.is_for_guests(claim) else []
                for pod in filter(None, users):
                    if (record := self._running_alone(pod)) and claim.uid not in self._heirs.get(
                        pod.uid, ()
                    ):
                        self._heirs.setdefault(pod.uid, set()).add(claim.uid)
                        why = f"the devices of {key[1]} now count for its pod, as a new job"
                        self._disown(record, core, why)
                        break

    def _running_alone(self, pod: Pod) -> WorkloadRecord | None:
        record = self._register.record_of(pod)
        is_alone = pod.is_live and pod.spec.node_name and self._register.size_of(pod) == 1
        return record if record and is_alone and not record.outcome else None

    def leave(self, pools: set[str], core: CoreHandle) -> None:
        """Those that wait in a pool that has lost its last node may find another."""
        for record in list(self._register.records.values()) if pools else ():
            if record.pool in pools and not (record.starts or record.member):
                self._disown(record, core, "its pool has no nodes left")

    def _has_shrunk(self, pod: Pod) -> bool:
        booked = self._register.booked(pod)
        if not (booked and pod.is_live and pod.spec.node_name):
            return False
        held = held_by(pod)
        cpu, memory = held["cpu"], held["memory"]
        is_less = (cpu, memory) != booked and cpu <= booked[0] and memory <= booked[1]
        return is_less and held == requests_of(pod.spec)

    def _pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        if old and not new:
            self._heirs.pop(old.uid, None)
        if not (old and new and old.spec.node_name and new in self._register):
            return
        if old.spec != new.spec or reported_of(old) != reported_of(new):
            self._resized.add(new.key)
