"""Each attempt's pod, followed from its launch until the store has its exit."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from tidecell.backends.kubernetes import vocabulary as words
from tidecell.backends.kubernetes.client.api import Api
from tidecell.backends.kubernetes.client.back_off import BackOff
from tidecell.backends.kubernetes.client.objects import Key, Pod
from tidecell.backends.kubernetes.cluster.assumed import AssumedPods
from tidecell.backends.kubernetes.cluster.cache import ClusterCache
from tidecell.backends.kubernetes.pods import endings, host_ports, pins
from tidecell.backends.kubernetes.pods.endings import Ending
from tidecell.backends.kubernetes.pods.logs import Copier, Transcript
from tidecell.backends.kubernetes.pods.render import JOB_PORT, SERVICE_PORT, Renderer
from tidecell.backends.protocol import Tell
from tidecell.backends.tasks import Tasks
from tidecell.messages.inputs import Cause, Exited, Probed, Started
from tidecell.messages.records import ReplicaRecord, WorkloadRecord
from tidecell.messages.states import Phase
from tidecell.specs.places import home_in


@dataclass(slots=True, eq=False)
class TrackedAttempt:
    """One attempt, and what has been sent and seen of its pod."""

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


@dataclass(eq=False, repr=False)
class Attempts:
    """All the attempts whose exits have yet to be stored."""

    _folder: Path
    _api: Api
    _cache: ClusterCache
    _renderer: Renderer
    _assumed: AssumedPods
    _tasks: Tasks
    _tell: Tell

    def __post_init__(self) -> None:
        self.by_attempt: dict[str, TrackedAttempt] = {}
        self.on_end: Callable[[str], None] = lambda _: None  # Given its node.
        self.setbacks: dict[int, BackOff] = {}  # Of jobs and services whose pods were turned away.
        # By namespace, and then by the pod's name.
        self._in: dict[str, dict[str, TrackedAttempt]] = {}
        self._made: dict[Key, str] = {}  # The attempt of each pod that this store has made.
        self._cache.pods.listeners.append(self._pod_changed)

    def home(self, workload: int) -> Path:
        return home_in(self._folder, workload)

    def transcript(self, tracked: TrackedAttempt) -> Transcript:
        member, replica = tracked.record.member, tracked.replica
        who = f"r{member.revision} {member.index}" if member else f"{replica.role} {replica.index}"
        return Transcript(self.home(tracked.record.whole), tracked.attempt, who)

    def at(self, key: Key) -> TrackedAttempt | None:
        return self._in.get(key[0], {}).get(key[1])

    def pod_of(self, tracked: TrackedAttempt) -> Pod | None:
        pod = self._cache.pods.items.get(tracked.key)
        return pod if pod and tracked.uid in ("", pod.uid) else None

    def public_address(self, attempt: str) -> str | None:
        pod = self.pod_of(tracked) if (tracked := self.by_attempt.get(attempt)) else None
        node = self._cache.node(pod.spec.node_name) if pod else None
        return host_ports.public_address(pod, SERVICE_PORT, node) if pod and node else None

    def is_there(self, tracked: TrackedAttempt) -> bool:
        pod = self.pod_of(tracked)
        return pod is not None and bool(pod.spec.node_name)

    def is_open(self, tracked: TrackedAttempt) -> bool:
        """Whether it has neither ended nor been released."""
        return not tracked.exit and self.by_attempt.get(tracked.attempt) is tracked

    def running_in(self, namespace: str) -> Iterator[tuple[int, Pod]]:
        for tracked in self._in.get(namespace, {}).values():
            if pod := self.pod_of(tracked):
                yield tracked.record.id, pod

    def booked(self, pod: Pod) -> tuple[int, int] | None:
        tracked = self.at(pod.key)
        if tracked and not (tracked.record.guest or tracked.exit_is_told):
            with suppress(KeyError, ValueError):
                cpu, memory = map(int, pod.metadata.annotations[words.BOOKED].split())
                return cpu, memory
        return None

    def stored(self, record: WorkloadRecord) -> list[TrackedAttempt]:
        """Returns the attempts that are new."""
        new, coming = [], []
        for replica in record.replicas:
            tracked = self.by_attempt.get(replica.attempt)
            if tracked and tracked.is_stand_in and _uid_of(record, replica) != tracked.uid:
                self.remove(replica.attempt)
                tracked = None
            if replica.attempt and not tracked:
                new.append(tracked := self._add(record, replica))
            if tracked:
                tracked.record, tracked.replica = record, replica
                tracked.is_stopping &= replica.outcome is not None
            if replica.phase in (Phase.PLACED, Phase.LAUNCHED) and not (
                tracked and self.is_there(tracked)
            ):
                coming.append(replica)
        self._assumed.only(record, coming)
        return new

    def survey(self) -> frozenset[str]:
        now = time.monotonic()
        self.setbacks = {id_: each for id_, each in self.setbacks.items() if not each.is_over(now)}
        for tracked in list(self.by_attempt.values()):
            if tracked.exit and tracked.exit_is_told:
                self._tell(tracked.exit)
            elif tracked.key not in self._cache.pods.items or not tracked.has_started:
                self.review(tracked)
        return frozenset((*self.by_attempt, *self._made.values()))

    def remove(self, attempt: str) -> tuple[TrackedAttempt | None, list[Pod]]:
        """Returns it, or else the pods that were made for it."""
        if not (tracked := self.by_attempt.pop(attempt, None)):
            return None, [
                self._cache.pods.items[k] for k, its in self._made.items() if its == attempt
            ]
        if self.at(tracked.key) is tracked:
            del self._in[tracked.key[0]][tracked.key[1]]
            if not self._in[tracked.key[0]]:
                del self._in[tracked.key[0]]
        if tracked.copier:
            tracked.copier[1].cancel()
            self.transcript(tracked).cursor.unlink(missing_ok=True)
        self.on_end(tracked.replica.node)
        return tracked, []

    def review(self, tracked: TrackedAttempt) -> None:
        if not self.is_open(tracked):
            return
        pod = self.pod_of(tracked)
        if pod and not tracked.record.guest:
            tracked.uid = pod.uid
            self._attend(tracked, pod)
        if ending := self._ending(tracked, pod):
            self.end(tracked, ending)
        elif pod and pod.status.phase == "Running" and (pod.status.pod_ip or not tracked.revision):
            self._running(tracked, pod)

    def end(self, tracked: TrackedAttempt, ending: Ending) -> None:
        cause, code, remark = ending
        if tracked.exit:
            return
        if tracked.is_stopping and (cause, code) != (Cause.EXITED, 0):
            cause = Cause.STOPPED
        tracked.exit = Exited(tracked.attempt, cause, code)
        if pod := self.pod_of(tracked):
            tracked.exit.at = endings.ended_at(pod)
            was_stopped = cause in (Cause.STOPPED, Cause.TIMED_OUT)
            tracked.exit.killed = was_stopped and endings.was_killed(pod)
        if tracked.record.guest:
            self._tell_exit(tracked)
            return
        if cause is Cause.REFUSED:
            self.setbacks.setdefault(tracked.record.whole, BackOff()).failed(time.monotonic())
        self._tasks.start(self._end_own(tracked, remark))

    def _add(self, record: WorkloadRecord, replica: ReplicaRecord) -> TrackedAttempt:
        if record.guest:
            name = record.guest[replica.role][replica.index]
            tracked = TrackedAttempt(record, replica, (name.namespace, name.name), name.uid)
        else:
            own = self._renderer.name_of(record.job, replica.attempt)
            key = self._cache.tenancy.namespace_of(record.job.tenant), own
            if key not in self._made and replica.phase is not Phase.LAUNCHED:
                # Its tenant may have had another namespace then.
                key = next((each for each in self._made if each[1] == own), key)
            tracked = TrackedAttempt(record, replica, key, "")
        tracked.is_stopping = replica.outcome is not None
        self.by_attempt[replica.attempt] = self._in.setdefault(tracked.key[0], {})[
            tracked.key[1]
        ] = tracked
        return tracked

    def _ending(self, tracked: TrackedAttempt, pod: Pod | None) -> Ending | None:
        if tracked.is_stand_in:
            return None
        if tracked.record.guest:
            if not pod or not (pod.spec.node_name or pod.is_live):
                return Cause.REMOVED, None, ""
            if pod.spec.node_name not in ("", tracked.replica.node):
                return Cause.REFUSED, None, ""
            return endings.ending_of_guest(pod)
        if pod:
            now = time.monotonic()
            waited = now - tracked.since, now - (tracked.hitch_at or now)
            return endings.ending_of_own(pod) or endings.overdue(pod, *waited)
        unseen = tracked.is_being_sent or (tracked.sent_at or 0.0) > self._cache.pods.listed_at
        return None if unseen and not tracked.uid else (Cause.LOST, None, "")

    def _running(self, tracked: TrackedAttempt, pod: Pod) -> None:
        is_adopted = tracked.record.guest and tracked.record.member
        if not tracked.has_started:
            ports = (port.container_port for each in pod.spec.containers for port in each.ports)
            own = SERVICE_PORT if tracked.revision else None if tracked.record.guest else JOB_PORT
            port = next(ports, None) if is_adopted else own
            tracked.has_started = True
            self._tell(Started(tracked.attempt, pod.address(port)))
        if is_adopted and tracked.answers != pod.is_ready:
            tracked.answers = pod.is_ready
            self._tell(Probed(tracked.attempt, pod.is_ready))

    def _attend(self, tracked: TrackedAttempt, pod: Pod) -> None:
        """What only Tidecell's own pods need."""
        main, hitch = endings.main_status(pod), endings.hitch_of(pod)
        if main and not main.state.waiting and not tracked.copier:
            transcript = self.transcript(tracked)
            pins.pin(transcript.home, tracked.revision, tracked.image, main.image_id)
            copier = Copier(self._api, tracked.key, transcript)
            tracked.copier = copier, self._tasks.start(copier.run())
        if hitch and tracked.hitch_at is None:
            tracked.hitch_at = time.monotonic()
            self.transcript(tracked).note(f"{hitch.reason}: {hitch.message}")

    async def _end_own(self, tracked: TrackedAttempt, remark: str) -> None:
        if tracked.copier:
            await tracked.copier[0].finish(tracked.copier[1])
        if remark:
            self.transcript(tracked).note(remark)
        self._tell_exit(tracked)

    def _tell_exit(self, tracked: TrackedAttempt) -> None:
        assert tracked.exit
        tracked.exit_is_told = True
        self.on_end(tracked.replica.node)
        self._tell(tracked.exit)

    def _pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        pod = new or old
        assert pod
        notes, identity = pod.metadata.annotations, self._renderer.identity
        # A copy, as `kubectl debug` makes, has the annotations but not the name.
        is_own = notes.get(words.OWNER) == identity and pod.metadata.name.endswith(identity)
        self._made.pop(pod.key, None)
        if new and is_own and words.ATTEMPT in notes and not new.metadata.deletion_timestamp:
            self._made[pod.key] = notes[words.ATTEMPT]
        if tracked := self.at(pod.key):
            if not tracked.record.guest:
                self._assumed.arrived(tracked.record, tracked.replica)
            self.review(tracked)


def _uid_of(record: WorkloadRecord, replica: ReplicaRecord) -> str:
    assert record.guest
    return record.guest[replica.role][replica.index].uid
