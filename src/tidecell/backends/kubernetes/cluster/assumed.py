"""Counting in the cache the pods that have a place in the core, and are not yet on a node."""

from collections.abc import Callable
from dataclasses import replace

from tidecell.backends.kubernetes.client.objects import Pod
from tidecell.backends.kubernetes.cluster.cache import ClusterCache, Resident
from tidecell.backends.kubernetes.placement.constraints import (
    Candidate,
    constraints_of,
    with_mounts,
)
from tidecell.backends.kubernetes.volumes.mounts import mounts_of
from tidecell.messages.records import ReplicaRecord, WorkloadRecord


class AssumedPods:
    """The pods that are assumed to be on the nodes that the core has chosen."""

    def __init__(
        self, cache: ClusterCache, candidates: Callable[[WorkloadRecord], list[Candidate]]
    ) -> None:
        self._cache = cache
        self._candidates = candidates
        self._places: dict[int, set[str]] = {}  # By workload.

    def only(self, record: WorkloadRecord, replicas: list[ReplicaRecord]) -> None:
        """These replicas of a workload are on their way, and no others."""
        for place in self._places.pop(record.id, ()):
            self._drop(place)
        if not (replicas and (found := self._candidates(record))):
            return
        roles = dict(zip(record.job.replicas_by_role(), found, strict=True))
        for replica in replicas:
            like = roles[replica.role]
            name = record.guest[replica.role][replica.index] if record.guest else None
            pod = name and self._cache.pod((name.namespace, name.name), name.uid)
            if not self._cache.resident(_place_of(record, replica)):
                # The pods of a role may each have claims of their own.
                own = with_mounts(like.constraints, mounts_of(pod)) if pod else like.constraints
                self._put(record, replica, Resident(replica.node, pod or like.pod, own))

    def exactly(self, record: WorkloadRecord, replica: ReplicaRecord, pod: Pod) -> Resident:
        """Count the very pod that is about to be sent, in place of one like it."""
        like = self._cache.resident(_place_of(record, replica))
        if like and (like.pod.spec, like.pod.metadata.labels) == (pod.spec, pod.metadata.labels):
            return like
        own = constraints_of(pod, like.constraints.siting.gpus if like else None)
        mutual = like.constraints.mutual if like else ()
        resident = Resident(replica.node, pod, replace(own, mutual=mutual))
        self._put(record, replica, resident)
        return resident

    def resident(self, record: WorkloadRecord, replica: ReplicaRecord) -> Resident | None:
        return self._cache.resident(_place_of(record, replica))

    def arrived(self, record: WorkloadRecord, replica: ReplicaRecord) -> None:
        self._drop(_place_of(record, replica))

    def _put(self, record: WorkloadRecord, replica: ReplicaRecord, resident: Resident) -> None:
        self._places.setdefault(record.id, set()).add(place := _place_of(record, replica))
        self._cache.put(place, resident)

    def _drop(self, place: str) -> None:
        if (resident := self._cache.resident(place)) and not resident.amounts:
            self._cache.put(place, None)


def _place_of(record: WorkloadRecord, replica: ReplicaRecord) -> str:
    """A guest's is its pod's uid, so that the pod replaces it once bound."""
    if record.guest:
        return record.guest[replica.role][replica.index].uid
    return f"{record.id} {replica.role} {replica.index}"
