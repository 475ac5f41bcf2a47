"""The one actor on each node. Replicas outlive it, and it adopts them when Ray restarts it."""

import asyncio
import os
import shutil
import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from secrets import token_hex
from typing import Any

from platformdirs import user_state_path

from tidecell.backends.archives import Archives
from tidecell.backends.ray import protocol, raylet
from tidecell.backends.ray.datasets.stock import Stock
from tidecell.backends.ray.folders import Folders
from tidecell.backends.ray.machines import leaving
from tidecell.backends.ray.machines.member import FILES_VARIABLE, FOLDER_VARIABLE, Member
from tidecell.backends.ray.outlets import Outlets
from tidecell.backends.ray.sites import Sites
from tidecell.backends.ray.tunnel_ends import TunnelEnds
from tidecell.backends.ray.versions import CHECKPOINT
from tidecell.messages.actions import Pull
from tidecell.messages.health import Verdict
from tidecell.messages.inputs import Cause, Exited, Fetched, Pulled, Started, Uncached
from tidecell.messages.signals import Check, NodeSignals
from tidecell.messages.tunnels import Destination
from tidecell.node.accounts import open_folder
from tidecell.node.addresses import FILE, Addresses, write_addresses
from tidecell.node.checkpoints import with_checkpoints
from tidecell.node.containers.runtime import image_checks
from tidecell.node.datasets.caches import CacheState
from tidecell.node.datasets.manifests import Contents
from tidecell.node.logs import trim, whole_entries
from tidecell.node.machine import describe_machine
from tidecell.node.ports import Ports
from tidecell.node.station import Station
from tidecell.specs import Dataset, HealthCheck

_LONGEST_POLL, _LOOK_EVERY = 5.0, 0.1
_OUTPUT_AT_ONCE = 2**22
_OUTPUT_KEPT = 100 * 2**20  # Even once copied, since a standby that takes over copies it again.
_TIME_TO_ANSWER = 1.0  # Before the node that it runs on is stopped.
_KEEP_ARCHIVES = 600.0  # Since a replica last needed one.
_PATIENCE = 60.0  # Without a word from the server, after which no replica is held back.


class NodeActor(Outlets):
    """Each call of its own may be repeated, but a tunnel's. Ray runs them all in one event loop."""

    def __init__(self, node: str, identity: str, host: str, gpus: int) -> None:
        self._node, self._identity, self._host, self._gpu_count = node, identity, host, gpus
        files = os.environ.get(FILES_VARIABLE)  # It is set if Tidecell started this Ray.
        self._folder = Path(files or user_state_path("tidecell-node")) / identity / node
        self._folder.mkdir(parents=True, exist_ok=True)
        self._folder.chmod(0o700)
        # Jobs' folders and datasets are here, where jobs of other accounts can reach them.
        self._open = open_folder(self._folder) if files else self._folder
        super().__init__(Folders(self._open, node))
        self._archives = Archives(self._folder / "archives", _KEEP_ARCHIVES)
        self._spares = Archives(self._folder / "spares", keep_unused=0.0)
        self._ports = Ports(host=host)
        self._began, self._changes = time.time(), 0
        self._states: dict[str, Started | Exited | None] = {}
        self._preparing: dict[str, asyncio.Task[None]] = {}
        self._evicted: dict[str, Uncached] = {}
        self._opened: Station | None = None
        self._lapse: asyncio.TimerHandle | None = None
        self._term = 0
        self._tunnels = TunnelEnds()
        own = os.environ.get(FOLDER_VARIABLE)
        self._member = Member(Path(own)) if own else None
        self._awaited: dict[int, str] | None = None  # As it was last noted.

    async def obey(self, term: int, method: str, *arguments: Any) -> Any:
        """A server's calls come this way. Once a server has been heard, none before it is."""
        if method not in protocol.OPEN_TO_ANY_STORE:
            if 0 < term < self._term:
                raise PermissionError("another server has taken over")
            self._term = term
        return await getattr(self, method)(*arguments)

    async def describe(self) -> protocol.Description:
        self._station.survey()
        gpus, ids = self._gpus
        found = describe_machine(gpus, self._folder)
        levels = {name: [*map(list, cells)] for name, cells in found.groups().items()}
        sizes = len(gpus.devices), found.gpu_model, found.gpu_memory, found.disk
        checks = image_checks(gpus)
        return protocol.Description(
            version("tidecell"), self._identity, *sizes, levels, found.custom, ids, checks
        )

    async def ports(self, count: int) -> list[int]:
        return [self._ports.free() for _ in range(count)]

    async def has_archive(self, digest: str) -> bool:
        return self._archives.has(digest)

    async def keep_archive(self, digest: str, data: bytes) -> None:
        await asyncio.to_thread(self._archives.put, digest, data)

    async def keep_spare(self, digest: str, data: bytes) -> None:
        await asyncio.to_thread(self._spares.put, digest, data)

    async def read_spare(self, digest: str) -> bytes:
        """It is empty if this node has none."""
        has_it = self._spares.has(digest)
        return await asyncio.to_thread(self._spares.read, digest) if has_it else b""

    async def drop_spares(self, needed: set[str]) -> None:
        self._spares.sweep(needed)

    async def launch(self, errand: protocol.Errand) -> None:
        station, attempt = self._station, errand.launch.attempt
        if attempt not in self._states:
            self._set(attempt, None)
            self._preparing[attempt] = asyncio.create_task(self._start(station, errand))

    async def stop(self, attempt: str, grace: float) -> None:
        if attempt in self._station.attempts:
            self._station.attempts.stop(attempt, grace)
        elif not isinstance(self._states.get(attempt), Exited):
            self._give_up_preparing(attempt)
            self._set(attempt, Exited(attempt, Cause.STOPPED, None))

    async def limit(self, attempt: str, time_left: float | None) -> None:
        if preparing := self._preparing.get(attempt):
            await asyncio.wait([preparing])
        self._station.attempts.limit(attempt, time_left)

    async def release(self, attempt: str) -> None:
        self._give_up_preparing(attempt)
        self._station.attempts.release(attempt)
        self._states.pop(attempt, None)
        await self._sites.release(attempt)
        self._archives.sweep(needed=())

    async def news(
        self, known: tuple[float, int], offsets: dict[str, int], awaited: dict[int, str]
    ) -> protocol.News:
        """It waits a while for there to be any. `awaited` are the jobs that need files of here."""
        self._note_awaited(awaited)
        station, loop = self._station, asyncio.get_running_loop()
        if self._lapse:
            self._lapse.cancel()
        self._lapse = loop.call_later(_PATIENCE, station.throttle, {})
        until = loop.time() + _LONGEST_POLL
        while True:
            # Even if there is output, or a replica that chatters would keep the server busy.
            if known == (self._began, self._changes):
                self._changed.clear()
                with suppress(TimeoutError):
                    pause = _LOOK_EVERY if self._states else _LONGEST_POLL
                    await asyncio.wait_for(self._changed.wait(), pause)
            output, states = self._output(offsets), dict(self._states)
            if output or known != (self._began, self._changes) or loop.time() >= until:
                break
        # An exit is told once all the output before it has been.
        held_back = [attempt for attempt in output if isinstance(states[attempt], Exited)]
        states |= dict.fromkeys(held_back)
        has_more = held_back or sum(len(data) for data, _ in output.values()) > _OUTPUT_AT_ONCE / 8
        now = (self._began, -1 if has_more else self._changes)
        return protocol.News(now, states, output, list(self._evicted.values()))

    async def fill_dataset(
        self, dataset: Dataset, source: str | None, keep: Sequence[str]
    ) -> protocol.Filled:
        self._evicted.pop(dataset.name, None)
        return await self._stock.fill(dataset, source, keep)

    async def drop_fill(self, name: str) -> None:
        self._stock.drop(name)

    async def check_dataset(self, name: str, reads_all: bool) -> CacheState | None:
        return await self._stock.check(name, reads_all)

    async def dataset_contents(self, name: str) -> Contents | None:
        return await self._stock.contents(name)

    async def send_dataset(self, name: str, paths: list[str]) -> str:
        """Opens a stream of tar entries, for `read_chunk`."""
        return self._keep(token_hex(8), self._stock.chunks(name, paths), 0)

    async def pull(self, pull: Pull) -> Pulled:
        answer: asyncio.Future[Pulled] = asyncio.get_running_loop().create_future()
        self._station.images.pull(pull, answer.set_result)
        return await answer

    async def remove_image(self, pinned: str) -> None:
        self._station.images.remove(pinned)

    async def throttle(self, quotas: dict[str, float]) -> None:
        self._station.throttle(quotas)

    async def measure(self, set_aside: Sequence[int]) -> tuple[NodeSignals, list[Check]]:
        signals = await self._station.measure(set_aside)
        return signals, [*self._station.checks(), self._priority]

    async def run_check(self, check: HealthCheck, variables: dict[str, str]) -> Verdict:
        return await self._station.checker.run(check, raylet.environment() | variables)

    async def joining(self, workload: int, start: int) -> dict[str, str]:
        return self._sites.joining(workload, start) if self._opened else {}

    async def announce(self, workload: int, addresses: Addresses) -> None:
        write_addresses(self._folders.home(workload) / FILE, addresses)

    async def catch_up(self, workload: int, sources: protocol.Sources) -> None:
        if self._opened:
            await self._sites.catch_up(workload, sources)

    async def find_checkpoints(self, workloads: list[int]) -> set[int]:
        folders = {each: self._folders.home(each) / CHECKPOINT for each in workloads}
        return await asyncio.to_thread(with_checkpoints, folders)

    async def open_tunnel(self, attempt: str, destination: Destination) -> str:
        return await self._tunnels.open(self._station.attempts, attempt, destination)

    async def use_tunnel(self, key: str, method: str, *arguments: object) -> Any:
        return await self._tunnels.use(key, method, *arguments)

    async def renew_tunnel(self, key: str) -> None:
        self._tunnels.renew(key, stays_open=True)

    async def close_tunnel(self, key: str) -> None:
        self._tunnels.renew(key, stays_open=False)

    async def discard(self, workload: int) -> None:
        await asyncio.to_thread(shutil.rmtree, self._folders.home(workload), True)

    async def forget(self, before: float, unfinished: set[int]) -> None:
        await asyncio.to_thread(self._folders.forget, before, unfinished)

    async def restart(self) -> None:
        """For Ray to start it anew. An orderly exit would have Ray kill its children."""
        os._exit(1)

    async def leave(self, awaited: dict[int, str], now: bool) -> str | None:
        """As `tidecell leave` does on this machine. Returns why it has not."""
        if not (own := self._member):
            return f"{self._node} did not join with `tidecell join`"
        if own.exists():
            if not own.settings().head:
                return f"{self._node} is the head, which ends with `tidecell up --tear-down`"
            self._note_awaited(awaited)
            if not now and (reason := leaving.reason_to_stay(own)):
                return reason
            own.forget()
        if keeper := own.keeper():
            asyncio.get_running_loop().call_later(_TIME_TO_ANSWER, os.kill, keeper, signal.SIGTERM)
        return None

    async def retire(self, identity: str) -> bool:
        """Whether it works for that store. If so, nothing of its own runs any more."""
        if identity != self._identity:
            return False
        station = self._station
        for attempt in list(self._states):
            await self.release(attempt)
        self._stock.drop_all()
        while station.attempts.confinements():
            await asyncio.sleep(_LOOK_EVERY)
        for name in ("archives", "spares"):
            shutil.rmtree(self._folder / name, ignore_errors=True)
        return True

    @cached_property
    def _stock(self) -> Stock:
        return Stock(self._station.caches, self._station.fetches)

    @property
    def _station(self) -> Station:
        """It is built at the first call, since Ray runs no event loop for the constructor."""
        if not self._opened:
            self._changed = asyncio.Event()
            self._priority = raylet.regain_priority()
            self._gpus = raylet.gpus_of(self._gpu_count)
            self._sites = Sites(
                self._folder, self._identity, self._host, self._archives, self._folders
            )
            self._opened = Station(
                self._node,
                self._folder,
                self._gpus[0],
                self._tell,
                raylet.pid(),
                self._open / "datasets",
                environment=raylet.environment(),
            )
            for attempt in self._opened.attempts.names():
                self._states[attempt] = None
                self._opened.attempts.report(attempt)
            self._sites.sweep(kept=self._states)
        return self._opened

    async def _start(self, station: Station, errand: protocol.Errand) -> None:
        attempt = errand.launch.attempt
        try:
            with station.caches.pinned(*errand.launch.job.datasets):
                site = await self._sites.prepare(errand)
            station.start(errand.launch, lambda: site)
        except Exception as error:
            self._sites.note(errand.launch, f"cannot prepare it: {error}")
            self._tell(protocol.failed_launch(attempt, is_nodes_fault=isinstance(error, OSError)))
        finally:
            self._preparing.pop(attempt, None)

    def _note_awaited(self, jobs: dict[int, str]) -> None:
        if self._member and jobs != self._awaited:
            homes = {self._folders.home(job): name for job, name in jobs.items()}
            with suppress(OSError):  # The server says it again every few seconds.
                leaving.note_awaited(self._member, homes)
                self._awaited = jobs

    def _give_up_preparing(self, attempt: str) -> None:
        if task := self._preparing.pop(attempt, None):
            task.cancel()

    def _output(self, offsets: dict[str, int]) -> dict[str, tuple[bytes, int]]:
        """An attempt with no offset is new to the server, which has then copied none of it."""
        # Each gets a part, so that one that floods its log holds up no other.
        most = max(2**20, _OUTPUT_AT_ONCE // (len(self._states) or 1))
        output = {}
        for attempt in self._states:
            log, offset = self._sites.log_of(attempt), offsets.get(attempt, 0)
            if (found := whole_entries(log, offset, most))[0]:
                output[attempt] = found
                trim(log, _OUTPUT_KEPT, unread=offset)
        return output

    def _tell(self, message: Started | Exited | Fetched | Uncached) -> None:
        if isinstance(message, Fetched):
            self._stock.fetched(message.dataset, message.succeeded)
        elif isinstance(message, Uncached):
            self._evicted[message.dataset] = message
            self._touch()
        elif message.attempt in self._states and message != self._states[message.attempt]:
            self._set(message.attempt, message)

    def _set(self, attempt: str, state: Started | Exited | None) -> None:
        self._states[attempt] = state
        self._touch()

    def _touch(self) -> None:
        self._changes += 1
        self._changed.set()
