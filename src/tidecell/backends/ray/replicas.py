"""Each attempt's process on its node, followed from its launch until the store has its exit."""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import ray
from ray.exceptions import RayError

from tidecell.backends.archives import Archives
from tidecell.backends.environment import ray_token, variables_of
from tidecell.backends.protocol import Tell
from tidecell.backends.ranks import Rendezvous
from tidecell.backends.ray.copies import Copy
from tidecell.backends.ray.datasets.spreader import Spreader
from tidecell.backends.ray.gangs import Gang, Gangs, gang_of
from tidecell.backends.ray.links import GoneError, Link
from tidecell.backends.ray.protocol import RENDEZVOUS, Errand, News, failed_launch
from tidecell.backends.ray.resizes import Resizes
from tidecell.backends.ray.spares import Spares
from tidecell.backends.ray.whereabouts import Whereabouts
from tidecell.backends.tasks import Tasks
from tidecell.messages.actions import Launch, Limit, Stop
from tidecell.messages.inputs import Cause, Exited, Started
from tidecell.messages.records import WorkloadRecord
from tidecell.messages.states import Phase
from tidecell.node import logs
from tidecell.node.disks import LOOK_FOR_ROOM_EVERY, is_disk_full
from tidecell.node.rendezvous_host import RendezvousHost
from tidecell.specs.places import home_in


@dataclass(slots=True, eq=False)
class _Attempt:
    node: str
    label: str  # Its role and its index.
    copy: Copy
    is_sent: bool  # Its node must know it.
    run: tuple[int, int] | None  # A job's id, and how many times it has started before.
    sending: asyncio.Task[None] | None = None
    told: Started | Exited | None = None
    is_wanted: bool = True
    ends_at: float | None = None  # By a time limit that has changed, on the monotonic clock.


@dataclass(eq=False, repr=False)
class Replicas:
    """All the attempts whose exits have yet to be stored."""

    _folder: Path
    _links: dict[str, Link]
    _archives: Archives
    _rendezvous: RendezvousHost
    _checkpoints: str | None
    _spreader: Spreader
    _tasks: Tasks
    _tell: Tell

    def __post_init__(self) -> None:
        self.attempts: dict[str, _Attempt] = {}
        self.whereabouts = Whereabouts(self._folder, self._links)
        self.spares = Spares(self._archives, self._links)
        self._resizes = Resizes(self.whereabouts, self._links, self._tasks)
        self._on: dict[str, set[str]] = {}
        self._places: dict[int, Gang] = {}  # Of each job's gang.
        self._gangs = Gangs(self._folder, self._link)
        self._delivering = WeakValueDictionary[tuple[Link, str], asyncio.Lock]()
        self._parcels = WeakValueDictionary[str, asyncio.Task[Any]]()

    def home(self, workload: int) -> Path:
        return home_in(self._folder, workload)

    def stored(self, record: WorkloadRecord) -> None:
        run = None if record.member else (record.id, record.starts - 1)
        for each in record.replicas:
            if each.attempt and each.attempt not in self.attempts:
                copy = Copy(self.home(record.whole) / "log", each.attempt)
                self.attempts[each.attempt] = _Attempt(
                    each.node, f"{each.role} {each.index}", copy, each.phase is Phase.RUNNING, run
                )
                self._on.setdefault(each.node, set()).add(each.attempt)
        self._places.pop(record.id, None)
        if (gang := gang_of(record)) and not record.member:
            self._places[record.id] = gang
        self._resizes.stored(record)
        self.whereabouts.stored(record)

    def launch(self, launch: Launch, environment: dict[str, str] | None) -> None:
        attempt = self.attempts[launch.attempt]
        if attempt.told:
            self._tell(attempt.told)
        elif not attempt.sending:
            gang = self._places.get(launch.workload, {})
            attempt.sending = self._tasks.start(self._launch(launch, environment, attempt, gang))

    def stop(self, stop: Stop) -> None:
        if attempt := self.attempts.get(stop.attempt):
            self._tasks.start(self._end(attempt, "stop", stop.attempt, stop.grace))
        else:
            self._tell(Exited(stop.attempt, Cause.STOPPED, None))

    def limit(self, limit: Limit) -> None:
        async def send(attempt: _Attempt) -> None:
            if attempt.sending:
                await asyncio.wait([attempt.sending])
            ends_at = attempt.ends_at
            left = None if ends_at is None else ends_at - time.monotonic()
            with suppress(GoneError):
                await self._link(attempt.node).call("limit", limit.attempt, left)

        if attempt := self.attempts.get(limit.attempt):
            # Noted here, so that the latest change holds in whatever order they are sent.
            left = limit.time_left
            attempt.ends_at = None if left is None else time.monotonic() + left
            self._tasks.start(send(attempt))

    def survey(self) -> set[str]:
        for attempt in self.attempts.values():
            if isinstance(attempt.told, Exited):
                self._tell(attempt.told)
        self._rendezvous.keep_for(self.attempts)
        return set(self.attempts)

    def release(self, name: str) -> None:
        if attempt := self.attempts.pop(name, None):
            self._on[attempt.node].discard(name)
            if isinstance(attempt.told, Started):  # An exit comes only after all its output.
                attempt.copy.note_loss(attempt.label, attempt.node)
            attempt.copy.close()
            self._tasks.start(self._end(attempt, "release", name))
            self._rendezvous.keep_for(self.attempts)

    async def hear_from(self, link: Link, known: tuple[float, int]) -> News:
        own = {name: self.attempts[name] for name in self._on.get(link.name, ())}
        # Only what was sent before the question must be in the answer.
        expected = {name for name, attempt in own.items() if attempt.is_sent}
        offsets = {name: attempt.copy.offset for name, attempt in own.items()}
        awaited = self.whereabouts.awaited_on(link.name)
        news: News = await link.try_call("news", known, offsets, awaited)
        for name, state in news.attempts.items():
            attempt = self.attempts.get(name)
            if not attempt or attempt.node != link.name:
                await link.try_call("release", name)
                continue
            if output := news.output.get(name):
                attempt.copy.append(*output)
            if state:
                self._note(attempt, state)
        for name in (expected - news.attempts.keys()) & self.attempts.keys():
            self._note(self.attempts[name], Exited(name, Cause.LOST, None))
        return news

    def _note(self, attempt: _Attempt, state: Started | Exited) -> None:
        if state != attempt.told and not isinstance(attempt.told, Exited):
            attempt.told = state
            if attempt.run and (isinstance(state, Started) or state.code is not None):
                self.whereabouts.note(*attempt.run, attempt.node)
            self._tell(state)

    async def _launch(
        self,
        launch: Launch,
        environment: dict[str, str] | None,
        attempt: _Attempt,
        gang: Gang,
    ) -> None:
        while attempt.is_wanted and is_disk_full(self._folder):
            await asyncio.sleep(LOOK_FOR_ROOM_EVERY)
        try:
            link = self._link(launch.node)
            await self._spreader.ensure(link, launch, lambda: attempt.is_wanted)
            errand = await self._errand(link, launch, environment, gang)
            if launch.job.archive:
                await self._deliver(link, launch.job.archive)
            if attempt.is_wanted:
                await link.call("launch", errand)
                attempt.is_sent = True
        except GoneError:
            self._note(attempt, Exited(launch.attempt, Cause.LOST, None))
        except Exception as error:  # Else it would keep its place for ever.
            label, log = f"{launch.label} {launch.replica}", self.home(launch.workload) / "log"
            logs.note(log, label, f"cannot launch it: {error}")
            self._note(attempt, failed_launch(launch.attempt, isinstance(error, RayError)))

    async def _deliver(self, link: Link, digest: str) -> None:
        """It is read once for all the nodes that want it now, and sent once to each."""
        lock = self._delivering.setdefault((link, digest), asyncio.Lock())
        async with lock:
            if not await link.call("has_archive", digest):
                await self.spares.recover(digest)
                if not (parcel := self._parcels.get(digest)):
                    putting = asyncio.to_thread(lambda: ray.put(self._archives.read(digest)))
                    parcel = self._parcels[digest] = asyncio.create_task(putting)
                await link.call("keep_archive", digest, await parcel)

    async def _errand(
        self, link: Link, launch: Launch, environment: dict[str, str] | None, gang: Gang
    ) -> Errand:
        own, host = (launch.role, launch.replica, launch.node), link.node.host
        if launch.job.most_replicas == 1:
            ports = {own: (await link.call("ports", 1))[0]}
        else:
            ports = await self._gangs.ports(launch, {own: None} | gang)
        addresses: dict[str, list[str]] = {} if launch.revision else {r: [] for r in launch.peers}
        for (role, _, node), port in ports.items() if addresses else ():
            addresses[role].append(f"{self._link(node).node.host}:{port}")
        rendezvous, joining = None, await self._gangs.joining(launch, gang)
        if launch.job.needs_rendezvous:
            log = self.home(launch.workload) / "log"
            address = joining.get(RENDEZVOUS) or self._rendezvous.address_for(launch.workload, log)
            rendezvous = Rendezvous(address, host)
        # Else a program that calls ray.init would join this cluster, outside what it was granted.
        submitters = (environment or {}) | {"RAY_ADDRESS": "local"}
        variables = variables_of(launch, submitters, addresses, rendezvous)
        variables |= ray_token(self.home(launch.workload)) if launch.job.ray else {}
        variables |= joining
        sources = None
        if self._resizes.is_growing(launch):
            sources = self.whereabouts.sources(launch.workload)
        elif launch.restarts and not launch.revision:
            sources = self.whereabouts.sources(launch.workload, before=launch.restarts)
        return Errand(launch, variables, addresses, ports[own], self._checkpoints, sources)

    async def _end(self, attempt: _Attempt, method: str, *arguments: object) -> None:
        attempt.is_wanted = False
        if attempt.sending:
            await asyncio.wait([attempt.sending])
        with suppress(GoneError):  # Then the core is told that the node is lost.
            await self._link(attempt.node).call(method, *arguments)
            attempt.is_sent = True

    def _link(self, node: str) -> Link:
        if node not in self._links:
            raise GoneError
        return self._links[node]
