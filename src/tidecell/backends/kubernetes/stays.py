"""Each attempt's pod, followed from its launch until the store has its exit."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from tidecell.backends.chores import Chores
from tidecell.backends.kubernetes import endings, pins
from tidecell.backends.kubernetes import vocabulary as words
from tidecell.backends.kubernetes.api import Api
from tidecell.backends.kubernetes.back_off import BackOff
from tidecell.backends.kubernetes.endings import Ending
from tidecell.backends.kubernetes.expected import Expected
from tidecell.backends.kubernetes.logs import Copier, Transcript
from tidecell.backends.kubernetes.objects import Key, Pod
from tidecell.backends.kubernetes.render import JOB_PORT, SERVICE_PORT, Renderer
from tidecell.backends.kubernetes.view import View
from tidecell.backends.protocol import Tell
from tidecell.messages.inputs import Cause, Exited, Probed, Started
from tidecell.messages.records import ReplicaRecord, WorkloadRecord
from tidecell.messages.states import Phase
from tidecell.specs.places import home_in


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
    since: float = field(default_factory=time.monotonic)
    hitch_at: float | None = None
    copier: tuple[Copier, asyncio.Task[None]] | None = None
    exit: Exited | None = None
    exit_is_told: bool = False

    @property
    def attempt(self) -> str:
        return self.replica.attempt

    @property
    def revision(self) -> int | None:
        return self.record.member.revision if self.record.member else None

    @property
    def image(self) -> str:
        job = self.record.job
        return job.all_roles()[self.replica.role].image or job.image or ""

    @property
    def is_stand_in(self) -> bool:
        return self.uid.startswith(words.STAND_IN)

    @property
    def is_being_sent(self) -> bool:
        return self.sending is not None and not self.sending.done()


class Stays:
    def __init__(
        self,
        folder: Path,
        api: Api,
        view: View,
        renderer: Renderer,
        expected: Expected,
        chores: Chores,
        tell: Tell,
    ) -> None:
        self.by_attempt: dict[str, Stay] = {}
        self.on_end: Callable[[str], None] = lambda _: None  # Given its node.
        self.setbacks: dict[int, BackOff] = {}  # Of jobs and services whose pods were turned away.
        self._folder = folder
        self._api = api
        self._view = view
        self._renderer = renderer
        self._expected = expected
        self._chores = chores
        self._tell = tell
        self._in: dict[str, dict[str, Stay]] = {}  # By namespace, and then by the pod's name.
        self._made: dict[Key, str] = {}  # The attempt of each pod that this store has made.
        view.pods.listeners.append(self._pod_changed)

    def home(self, workload: int) -> Path:
        return home_in(self._folder, workload)

    def transcript(self, stay: Stay) -> Transcript:
        member, replica = stay.record.member, stay.replica
        who = f"r{member.revision} {member.index}" if member else f"{replica.role} {replica.index}"
        return Transcript(self.home(stay.record.whole), stay.attempt, who)

    def at(self, key: Key) -> Stay | None:
        return self._in.get(key[0], {}).get(key[1])

    def pod_of(self, stay: Stay) -> Pod | None:
        pod = self._view.pods.items.get(stay.key)
        return pod if pod and stay.uid in ("", pod.uid) else None

    def is_there(self, stay: Stay) -> bool:
        pod = self.pod_of(stay)
        return pod is not None and bool(pod.spec.node_name)

    def is_open(self, stay: Stay) -> bool:
        """Whether it has neither ended nor been released."""
        return not stay.exit and self.by_attempt.get(stay.attempt) is stay

    def running_in(self, namespace: str) -> Iterator[tuple[int, Pod]]:
        for stay in self._in.get(namespace, {}).values():
            if pod := self.pod_of(stay):
                yield stay.record.id, pod

    def booked(self, pod: Pod) -> tuple[int, int] | None:
        stay = self.at(pod.key)
        if stay and not (stay.record.guest or stay.exit_is_told):
            with suppress(KeyError, ValueError):
                cpu, memory = map(int, pod.metadata.annotations[words.BOOKED].split())
                return cpu, memory
        return None

    def stored(self, record: WorkloadRecord) -> list[Stay]:
        """Returns the stays that are new."""
        new, coming = [], []
        for replica in record.replicas:
            stay = self.by_attempt.get(replica.attempt)
            if stay and stay.is_stand_in and _uid_of(record, replica) != stay.uid:
                self.remove(replica.attempt)
                stay = None
            if replica.attempt and not stay:
                new.append(stay := self._add(record, replica))
            if stay:
                stay.record, stay.replica = record, replica
                stay.is_stopping &= replica.outcome is not None
            if replica.phase in (Phase.PLACED, Phase.LAUNCHED) and not (
                stay and self.is_there(stay)
            ):
                coming.append(replica)
        self._expected.only(record, coming)
        return new

    def survey(self) -> frozenset[str]:
        now = time.monotonic()
        self.setbacks = {id_: each for id_, each in self.setbacks.items() if not each.is_over(now)}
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
        if self.at(stay.key) is stay:
            del self._in[stay.key[0]][stay.key[1]]
            if not self._in[stay.key[0]]:
                del self._in[stay.key[0]]
        if stay.copier:
            stay.copier[1].cancel()
            self.transcript(stay).cursor.unlink(missing_ok=True)
        self.on_end(stay.replica.node)
        return stay, []

    def review(self, stay: Stay) -> None:
        if not self.is_open(stay):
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
        if pod := self.pod_of(stay):
            stay.exit.at = endings.ended_at(pod)
            stay.exit.killed = cause in (Cause.STOPPED, Cause.TIMED_OUT) and endings.was_killed(pod)
        if stay.record.guest:
            self._tell_exit(stay)
            return
        if cause is Cause.REFUSED:
            self.setbacks.setdefault(stay.record.whole, BackOff()).failed(time.monotonic())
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
        self.by_attempt[replica.attempt] = self._in.setdefault(stay.key[0], {})[stay.key[1]] = stay
        return stay

    def _ending(self, stay: Stay, pod: Pod | None) -> Ending | None:
        if stay.is_stand_in:
            return None
        if stay.record.guest:
            if not pod or not (pod.spec.node_name or pod.is_live):
                return Cause.REMOVED, None, ""
            if pod.spec.node_name not in ("", stay.replica.node):
                return Cause.REFUSED, None, ""
            return endings.ending_of_guest(pod)
        if pod:
            now = time.monotonic()
            waited = now - stay.since, now - (stay.hitch_at or now)
            return endings.ending_of_own(pod) or endings.overdue(pod, *waited)
        unseen = stay.is_being_sent or (stay.sent_at or 0.0) > self._view.pods.listed_at
        return None if unseen and not stay.uid else (Cause.LOST, None, "")

    def _running(self, stay: Stay, pod: Pod) -> None:
        is_adopted = stay.record.guest and stay.record.member
        if not stay.has_started:
            ports = (port.container_port for each in pod.spec.containers for port in each.ports)
            own = SERVICE_PORT if stay.revision else None if stay.record.guest else JOB_PORT
            port = next(ports, None) if is_adopted else own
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
        if hitch and stay.hitch_at is None:
            stay.hitch_at = time.monotonic()
            self.transcript(stay).note(f"{hitch.reason}: {hitch.message}")

    async def _end_own(self, stay: Stay, remark: str) -> None:
        if stay.copier:
            await stay.copier[0].finish(stay.copier[1])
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
        notes, identity = pod.metadata.annotations, self._renderer.identity
        # A copy, as `kubectl debug` makes, has the annotations but not the name.
        is_own = notes.get(words.OWNER) == identity and pod.metadata.name.endswith(identity)
        self._made.pop(pod.key, None)
        if new and is_own and words.ATTEMPT in notes and not new.metadata.deletion_timestamp:
            self._made[pod.key] = notes[words.ATTEMPT]
        if stay := self.at(pod.key):
            if not stay.record.guest:
                self._expected.arrived(stay.record, stay.replica)
            self.review(stay)


def _uid_of(record: WorkloadRecord, replica: ReplicaRecord) -> str:
    assert record.guest
    return record.guest[replica.role][replica.index].uid
