"""Which of the core's guests each pod is part of."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tidecell.backends.kubernetes.claims.objects import Wish
from tidecell.backends.kubernetes.client.objects import Key, Pod
from tidecell.backends.kubernetes.cluster.cache import ClusterCache
from tidecell.backends.kubernetes.vocabulary import STAND_IN
from tidecell.messages.guests import Guest, PodName
from tidecell.messages.reasons import Reason
from tidecell.messages.records import WorkloadRecord
from tidecell.specs import Job, Resources
from tidecell.specs.quantities import thousandths


@dataclass(slots=True)
class _Entry:
    resources: Resources
    booked: tuple[int, int]
    record: WorkloadRecord | None  # None until it is stored.


class Register:
    """The workload of each pod, and why each pending pod waits."""

    def __init__(self, cache: ClusterCache) -> None:
        self.records: dict[int, WorkloadRecord] = {}
        self.waits: dict[str, tuple[Key, Reason | int]] = {}  # By uid: why, or its workload.
        self.jobs: dict[str, Job] = {}  # By uid: what each pod was last part of, even if refused.
        self.nominees: dict[str, str] = {}  # By uid: the node on which it has a place to wait for.
        self.on_change: Callable[[str], None] = lambda _: None  # Given a bound pod's node.
        self.stand_ins: dict[str, Pod] = {}  # By uid.
        self.wishes: dict[str, Wish] = {}  # By uid: what its resource claims were taken to ask.
        self._cache = cache
        self._entries: dict[str, _Entry] = {}
        cache.pods.listeners.append(self._pod_changed)

    def __contains__(self, pod: Pod) -> bool:
        return pod.uid in self._entries

    def booked(self, pod: Pod) -> tuple[int, int] | None:
        entry = self._entries.get(pod.uid)
        return entry.booked if entry else None

    def resources_of(self, pod: Pod) -> Resources | None:
        entry = self._entries.get(pod.uid)
        return entry.resources if entry else None

    def record_of(self, pod: Pod) -> WorkloadRecord | None:
        entry = self._entries.get(pod.uid)
        return entry.record if entry else None

    def size_of(self, pod: Pod) -> int:
        """How many pods its stored guest has."""
        record = self.record_of(pod)
        return sum(map(len, record.guest.values())) if record and record.guest else 0

    def pods_of(self, guest: Guest | None) -> Iterator[Pod | None]:
        """Stand-ins are left out."""
        return map(self._pod, _names_in(guest))

    def firsts_of(self, record: WorkloadRecord) -> list[Pod]:
        """One pod of each role, or none if any has gone."""
        assert record.guest
        names = (record.guest[role][0] for role in record.job.replicas_by_role())
        found = [self._pod(name) or self.stand_ins.get(name.uid) for name in names]
        return [pod for pod in found if pod] if all(found) else []

    def members_of(self, record: WorkloadRecord) -> Iterator[tuple[str, Pod]]:
        """Its pods and stand-ins that are still there, each with its role."""
        for role, names in (record.guest or {}).items():
            found = (self._pod(name) or self.stand_ins.get(name.uid) for name in names)
            yield from ((role, pod) for pod in found if pod)

    def roles_of(self, record: WorkloadRecord) -> list[list[Pod]]:
        """The pods of each role that are still there."""
        return [[*filter(None, map(self._pod, names))] for names in (record.guest or {}).values()]

    def can_let_go(self, record: WorkloadRecord) -> bool:
        # A binding that is on its way would be sent twice.
        pods = self.pods_of(record.guest)
        return not (record.outcome or (record.starts and any(p and p.is_pending for p in pods)))

    def clear(self) -> None:
        tables = (self._entries, self.records, self.waits, self.jobs, self.nominees, self.stand_ins)
        for table in (*tables, self.wishes):
            table.clear()

    def enter(self, job: Job, guest: Guest, record: WorkloadRecord | None = None) -> None:
        for role, names in guest.items():
            resources = job.roles[role].resources if job.roles else job.resources
            entry = _Entry(
                resources, (thousandths(resources.cpu or 0), resources.memory or 0), record
            )
            for name in _names_in({role: names}):
                is_new = name.uid not in self._entries
                self._entries[name.uid] = entry
                if (pod := self._pod(name)) and pod.is_pending:
                    self.jobs[name.uid] = job
                elif is_new:
                    self._changed(name)

    def stored(self, record: WorkloadRecord) -> None:
        assert record.guest
        self.records[record.id] = record
        self.enter(record.job, record.guest, record)
        for name in _names_in(record.guest):
            self.nominees.pop(name.uid, None)
            if record.starts:
                self.waits.pop(name.uid, None)
            elif (pod := self._pod(name)) and pod.is_pending:
                self.waits[name.uid] = pod.key, record.id
        for replica in () if record.starts else record.replicas:
            if (uid := record.guest[replica.role][replica.index].uid) in self._entries:
                self.nominees[uid] = replica.node

    def strike(self, guest: Guest | None, workload: int | None = None) -> list[Pod]:
        """Returns those of its pods that are still there, and in no other stored guest."""
        if workload is not None:
            self.records.pop(workload, None)
        for names in guest.values() if guest and self.stand_ins else ():
            for name in names:
                if self.stand_ins.pop(name.uid, None):
                    self.wishes.pop(name.uid, None)
        left = []
        for name in _names_in(guest):
            entry = self._entries.get(name.uid)
            # A guest may finish in the batch that welcomed it, and so never be stored before.
            if entry and (not entry.record or entry.record.id == workload):
                del self._entries[name.uid]
                self.waits.pop(name.uid, None)
                self.nominees.pop(name.uid, None)
                self.wishes.pop(name.uid, None)
                self._changed(name)
                left += [pod] if (pod := self._pod(name)) else []
        return left

    def hold(self, pods: list[Pod], reason: Reason) -> None:
        """Note why these are in no guest."""
        self.waits |= {pod.uid: (pod.key, reason) for pod in pods if pod.is_pending}

    def _pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        if old and not (new and new.is_pending):
            self.jobs.pop(old.uid, None)

    def _changed(self, name: PodName) -> None:
        if (pod := self._pod(name)) and pod.spec.node_name:
            self.on_change(pod.spec.node_name)

    def _pod(self, name: PodName) -> Pod | None:
        return self._cache.pod((name.namespace, name.name), name.uid)


def _names_in(guest: Guest | None) -> list[PodName]:
    roles = guest.values() if guest else ()
    return [name for role in roles for name in role if not name.uid.startswith(STAND_IN)]
