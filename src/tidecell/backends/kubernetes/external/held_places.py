"""The places that stand-ins hold in guests that have started, until their pods come."""

from collections.abc import Iterable
from contextlib import suppress

from tidecell.backends.kubernetes.client.objects import Pod
from tidecell.backends.kubernetes.external.register import Register
from tidecell.backends.kubernetes.external.stand_ins import place_of
from tidecell.backends.kubernetes.external.translation import Translator
from tidecell.backends.kubernetes.vocabulary import STAND_IN
from tidecell.backends.protocol import CoreHandle
from tidecell.messages.guests import PodName
from tidecell.messages.inputs import Cause, Exited, Substitute
from tidecell.messages.reasons import RefusedError
from tidecell.messages.records import ReplicaRecord, WorkloadRecord
from tidecell.messages.states import Phase


class HeldPlaces:
    """Gives each held place to its pod when that comes, or frees it if the rest have gone."""

    def __init__(self, register: Register, translator: Translator) -> None:
        self.abandoned: set[int] = set()  # Guests of which only stand-ins are left.
        self._register = register
        self._translator = translator
        self._held: dict[int, dict[str, ReplicaRecord]] = {}  # By guest, and by the stand-in's uid.

    def clear(self) -> None:
        self._held.clear()
        self.abandoned.clear()

    def stored(self, record: WorkloadRecord) -> None:
        assert record.guest
        self._held.pop(record.id, None)
        held = {
            uid: replica
            for replica in record.replicas
            if replica.phase is Phase.LAUNCHED
            and (uid := record.guest[replica.role][replica.index].uid).startswith(STAND_IN)
        }
        if held:
            self._held[record.id] = held
            if len(held) == len(record.replicas):
                self.abandoned.add(record.id)

    def release_abandoned(self, core: CoreHandle) -> None:
        while self.abandoned:
            for replica in self._held.pop(self.abandoned.pop(), {}).values():
                core.accept(Exited(replica.attempt, Cause.REMOVED, None))

    def fill(
        self, pods: list[Pod], running: Iterable[Pod], core: CoreHandle
    ) -> tuple[list[Pod], int]:
        """Returns the pods that took a place beside those that run, and how many are still held."""
        records = map(self._register.record_of, running if self._held else ())
        filled, left = [], 0
        holders = {each.id: each for each in records if each and each.id in self._held}
        for record in holders.values():
            held = self._held[record.id]
            for pod in pods:
                uid = place_of(pod)
                if (replica := held.pop(uid, None)) and self._take(pod, uid, record, replica, core):
                    filled.append(pod)
            left += len(held)
        return filled, left

    def _take(
        self, pod: Pod, uid: str, record: WorkloadRecord, replica: ReplicaRecord, core: CoreHandle
    ) -> bool:
        name, resources = PodName(*pod.key, pod.uid), record.job.all_roles()[replica.role].resources
        with suppress(RefusedError):
            if self._translator.can_replace(pod, uid, resources, replica.node):
                core.accept(Substitute(replica.attempt, name))
                self._register.enter(record.job, {replica.role: (name,)}, record)
                self._register.waits.pop(pod.uid, None)
                return True
        # A webhook has changed it, so it must find a place of its own.
        core.accept(Exited(replica.attempt, Cause.REMOVED, None))
        return False
