"""Each attempt's pod, followed from its launch until the store has its exit."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from tidecell.backends.chores import Chores
from tidecell.backends.kubernetes import endings, pins
from tidecell.backends.kubernetes import vocabulary as words
from tidecell.backends.kubernetes.api import Api
from tidecell.backends.kubernetes.constraints import Candidate, constraints_of
from tidecell.backends.kubernetes.endings import CANNOT_START, Ending
from tidecell.backends.kubernetes.logs import Copier, Transcript
from tidecell.backends.kubernetes.objects import Key, Pod
from tidecell.backends.kubernetes.render import SERVICE_PORT, Renderer
from tidecell.backends.kubernetes.view import Resident, View
from tidecell.backends.protocol import Tell
from tidecell.messages.inputs import Cause, Exited, Probed, Started
from tidecell.messages.records import ReplicaRecord, WorkloadRecord
from tidecell.messages.states import Phase

_TIME_TO_START = 300.0
_TIME_TO_COPY = 30.0


@dataclass(slots=True, eq=False)
class Stay:
    record: WorkloadRecord
    replica: ReplicaRecord
    key: Key
    uid: str  # Empty until a pod of Tidecell's own is seen.
    sending: asyncio.Task[None] | None = None
    sent_at: float | None = None  # When the API server took it.
    is_stopping: bool = False
    has_started: bool = False
    answers: bool | None = None
    hitch: asyncio.TimerHandle | None = None
    copier: tuple[Copier, asyncio.Task[None]] | None = None
    exit: Exited | None = None
    exit_is_told: bool = False

    @property
    def attempt(self) -> str:
        return self.replica.attempt

    @property
    def place(self) -> str:
        """Its name in the view, for as long as it is only on its way."""
        return _place_of(self.record, self.replica)

    @property
    def revision(self) -> int | None:
        return self.record.member.revision if self.record.member else None

    @property
    def image(self) -> str:
        job = self.record.job
        return job.all_roles()[self.replica.role].image or job.image or ""

    @property
    def is_being_sent(self) -> bool:
        return self.sending is not None and not self.sending.done()


class Stays:
    def __init__(
        self, folder: Path, api: Api, view: View, renderer: Renderer, chores: Chores, tell: Tell
    ) -> None:
        self.by_attempt: dict[str, Stay] = {}
        self.on_end: Callable[[str], None] = lambda _: None  # Given its node.
        self._folder = folder
        self._api = api
        self._view = view
        self._renderer = renderer
        self._chores = chores
        self._tell = tell
        self._by_key: dict[Key, Stay] = {}
        self._made: dict[Key, str] = {}  # The attempt of each pod that this store has made.
        self._expected: dict[int, list[str]] = {}  # Each workload's places in the view.
        view.pods.listeners.append(self._pod_changed)

    def home(self, workload: int) -> Path:
        return self._folder / "jobs" / str(workload)

    def transcript(self, stay: Stay) -> Transcript:
        record, replica = stay.record, stay.replica
        if member := record.member:
            label = f"r{member.revision} {member.index}"
            return Transcript(self.home(member.service), stay.attempt, label)
        return Transcript(self.home(record.id), stay.attempt, f"{replica.role} {replica.index}")

    def pod_of(self, stay: Stay) -> Pod | None:
        pod = self._view.pods.items.get(stay.key)
        return pod if pod and stay.uid in ("", pod.uid) else None

    def running_in(self, namespace: str) -> Iterator[tuple[int, Pod]]:
        for key, stay in self._by_key.items():
            if key[0] == namespace and (pod := self.pod_of(stay)):
                yield stay.record.id, pod

    def booked(self, pod: Pod) -> tuple[int, int] | None:
        stay = self._by_key.get(pod.key)
        if stay and not (stay.record.guest or stay.exit_is_told):
            with suppress(KeyError, ValueError):
                cpu, memory = map(int, pod.metadata.annotations[words.BOOKED].split())
                return cpu, memory
        return None

    def stored(
        self, record: WorkloadRecord, candidates: Callable[[WorkloadRecord], list[Candidate]]
    ) -> list[Stay]:
        """Returns the stays that are new."""
        new, expected = [], {}
        for replica in record.replicas:
            stay = self.by_attempt.get(replica.attempt)
            if replica.attempt and not stay:
                new.append(stay := self._add(record, replica))
            if stay:
                stay.record, stay.replica = record, replica
                stay.is_stopping &= replica.outcome is not None
            pod = self.pod_of(stay) if stay else None
            if replica.phase in (Phase.PLACED, Phase.LAUNCHED) and not (pod and pod.spec.node_name):
                expected[_place_of(record, replica)] = replica
        for place in self._expected.pop(record.id, ()):
            if (resident := self._view.resident(place)) and not resident.amounts:
                self._view.put(place, None)
        if expected and (found := candidates(record)):
            self._expect(record, expected, dict(zip(record.job.all_roles(), found, strict=True)))
        return new

    def survey(self) -> frozenset[str]:
        for stay in list(self.by_attempt.values()):
            if stay.exit and stay.exit_is_told:
                self._tell(stay.exit)
            elif stay.key not in self._view.pods.items or not stay.has_started:
                self.review(stay)
        return frozenset((*self.by_attempt, *self._made.values()))

    def remove(self, attempt: str) -> tuple[Stay | None, list[Pod]]:
        """Returns it, or else the pods that were made for it."""
        if not (stay := self.by_attempt.pop(attempt, None)):
            return None, [
                self._view.pods.items[k] for k, its in self._made.items() if its == attempt
            ]
        if self._by_key.get(stay.key) is stay:
            del self._by_key[stay.key]
        if stay.hitch:
            stay.hitch.cancel()
        if stay.copier:
            stay.copier[1].cancel()
            self.transcript(stay).cursor.unlink(missing_ok=True)
        self.on_end(stay.replica.node)
        return stay, []

    def review(self, stay: Stay) -> None:
        if stay.exit or self.by_attempt.get(stay.attempt) is not stay:
            return
        pod = self.pod_of(stay)
        if pod and not stay.record.guest:
            stay.uid = pod.uid
            self._attend(stay, pod)
        if ending := self._ending(stay, pod):
            self.end(stay, ending)
        elif pod and pod.status.phase == "Running" and (pod.status.pod_ip or not stay.revision):
            self._running(stay, pod)

    def end(self, stay: Stay, ending: Ending) -> None:
        cause, code, remark = ending
        if stay.exit:
            return
        if stay.is_stopping and (cause, code) != (Cause.EXITED, 0):
            cause = Cause.STOPPED
        stay.exit = Exited(stay.attempt, cause, code)
        if stay.record.guest:
            self._tell_exit(stay)
        else:
            self._chores.start(self._end_own(stay, remark))

    def _add(self, record: WorkloadRecord, replica: ReplicaRecord) -> Stay:
        if record.guest:
            name = record.guest[replica.role][replica.index]
            stay = Stay(record, replica, (name.namespace, name.name), name.uid)
        else:
            own = self._renderer.name_of(record.job, replica.attempt)
            key = self._view.tenancy.namespace_of(record.job.tenant), own
            if key not in self._made and replica.phase is not Phase.LAUNCHED:
                # Its tenant may have had another namespace then.
                key = next((each for each in self._made if each[1] == own), key)
            stay = Stay(record, replica, key, "")
        stay.is_stopping = replica.outcome is not None
        self.by_attempt[replica.attempt] = self._by_key[stay.key] = stay
        return stay

    def _expect(
        self, record: WorkloadRecord, places: dict[str, ReplicaRecord], roles: dict[str, Candidate]
    ) -> None:
        self._expected[record.id] = list(places)
        for place, replica in places.items():
            pod, constraints = roles[replica.role].pod, roles[replica.role].constraints
            if record.guest and place != pod.uid:
                name = record.guest[replica.role][replica.index]
                pod = self._view.pod((name.namespace, name.name), name.uid) or pod
            if not self._view.resident(place):
                self._view.put(place, Resident(replica.node, pod, constraints))

    def expect_as(self, stay: Stay, pod: Pod) -> Resident:
        """Count the very pod that is about to be sent, in place of one like it."""
        like = self._view.resident(stay.place)
        if like and (like.pod.spec, like.pod.metadata.labels) == (pod.spec, pod.metadata.labels):
            return like
        own = constraints_of(pod, like.constraints.siting.gpus if like else None)
        mutual = like.constraints.mutual if like else ()
        resident = Resident(stay.replica.node, pod, replace(own, mutual=mutual))
        self._view.put(stay.place, resident)
        self._expected.setdefault(stay.record.id, []).append(stay.place)
        return resident

    def _ending(self, stay: Stay, pod: Pod | None) -> Ending | None:
        if stay.record.guest:
            if not pod or not (pod.spec.node_name or pod.is_live):
                return Cause.REMOVED, None, ""
            if pod.spec.node_name not in ("", stay.replica.node):
                return Cause.REFUSED, None, ""
            return endings.ending_of_guest(pod)
        if pod:
            return endings.ending_of_own(pod)
        unseen = stay.is_being_sent or (stay.sent_at or 0.0) > self._view.pods.listed_at
        return None if unseen and not stay.uid else (Cause.LOST, None, "")

    def _running(self, stay: Stay, pod: Pod) -> None:
        is_adopted = stay.record.guest and stay.record.member
        if not stay.has_started:
            ports = (port.container_port for each in pod.spec.containers for port in each.ports)
            port = next(ports, None) if is_adopted else SERVICE_PORT if stay.revision else None
            stay.has_started = True
            self._tell(Started(stay.attempt, pod.address(port)))
        if is_adopted and stay.answers != pod.is_ready:
            stay.answers = pod.is_ready
            self._tell(Probed(stay.attempt, pod.is_ready))

    def _attend(self, stay: Stay, pod: Pod) -> None:
        """What only Tidecell's own pods need."""
        main, hitch = endings.main_status(pod), endings.hitch_of(pod)
        if main and not main.state.waiting and not stay.copier:
            transcript = self.transcript(stay)
            pins.pin(transcript.home, stay.revision, stay.image, main.image_id)
            copier = Copier(self._api, stay.key, transcript)
            stay.copier = copier, self._chores.start(copier.run())
        elif hitch and not (stay.hitch or stay.copier):
            self.transcript(stay).note(f"{hitch.reason}: {hitch.message}")
            stay.hitch = asyncio.get_running_loop().call_later(_TIME_TO_START, self._give_up, stay)

    def _give_up(self, stay: Stay) -> None:
        stay.hitch, pod = None, self.pod_of(stay)
        if pod and not stay.copier and (hitch := endings.hitch_of(pod)):
            self.end(stay, (Cause.EXITED, CANNOT_START, f"it cannot start: {hitch.message}"))

    async def _end_own(self, stay: Stay, remark: str) -> None:
        if stay.copier:
            stay.copier[0].has_ended.set()
            await asyncio.wait([stay.copier[1]], timeout=_TIME_TO_COPY)
        if remark:
            self.transcript(stay).note(remark)
        self._tell_exit(stay)

    def _tell_exit(self, stay: Stay) -> None:
        assert stay.exit
        stay.exit_is_told = True
        self.on_end(stay.replica.node)
        self._tell(stay.exit)

    def _pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        pod = new or old
        assert pod
        notes = pod.metadata.annotations
        if notes.get(words.OWNER) == self._renderer.identity and words.ATTEMPT in notes:
            self._made.pop(pod.key, None)
            if new and not new.metadata.deletion_timestamp:
                self._made[pod.key] = notes[words.ATTEMPT]
        if stay := self._by_key.get(pod.key):
            if not stay.record.guest and self._view.resident(stay.place):
                self._view.put(stay.place, None)
            self.review(stay)


def _place_of(record: WorkloadRecord, replica: ReplicaRecord) -> str:
    if record.guest:
        return record.guest[replica.role][replica.index].uid
    return f"{record.id} {replica.role} {replica.index}"
