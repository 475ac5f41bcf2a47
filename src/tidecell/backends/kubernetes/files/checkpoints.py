"""Where each workload's checkpoints are: bringing them to its nodes, reading and removing them.

They are in the namespace's shared claim if it has one, and otherwise in a folder on each node that
the job runs on. A file in the workload's folder of the state lists those places.
"""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Callable, Collection
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from weakref import WeakValueDictionary

import aiohttp
import msgspec

from tidecell.backends.kubernetes.agents import Agents
from tidecell.backends.kubernetes.cluster.cache import ClusterCache
from tidecell.backends.kubernetes.files.claim_pods import ClaimPods
from tidecell.backends.kubernetes.files.remote_folders import (
    Folder,
    FolderError,
    Listing,
    newest_of,
    stream_of,
)
from tidecell.backends.kubernetes.vocabulary import SHARED_CHECKPOINTS
from tidecell.messages.agents import AGENT_PORT
from tidecell.specs import InputError
from tidecell.specs.places import home_in
from tidecell.transfer.selection import NoSuchFileError

_PLACES = "checkpoint-places"
_TIME_TO_RETURN, _TRY_AGAIN = 60.0, 1.0  # For an agent that is being restarted.
_TIME_TO_MAKE = 5.0
_BETWEEN_REMOVALS = 300.0  # After one has failed.

_log = logging.getLogger(__name__)


@dataclass(slots=True, frozen=True)
class Place:
    """Where one copy of a workload's checkpoints is."""

    namespace: str
    node: str | None  # None for the namespace's shared claim.
    mounted_on: str = field(default="", compare=False)  # A node that has used the shared claim.

    def __str__(self) -> str:
        return f"on {self.node}" if self.node else f"in {self.namespace}/{SHARED_CHECKPOINTS}"


class Checkpoints:
    """Build it inside the event loop."""

    def __init__(
        self, state: Path, identity: str, cache: ClusterCache, agents: Agents, claim_pods: ClaimPods
    ) -> None:
        self._state = state
        self._identity = identity
        self._cache = cache
        self._agents = agents
        self._claim_pods = claim_pods
        self._discarded = state / "discarded"  # The lists of deleted workloads' places.
        self._has_discarded = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._locks = WeakValueDictionary[int, asyncio.Lock]()

    async def bring(
        self,
        workload: int,
        targets: Collection[Place],
        is_in_use: Callable[[Place], bool],
        note: Callable[[str], None],
    ) -> None:
        """Give each target the newest of every file, and empty the places that the job has left."""
        async with self._locks.setdefault(workload, asyncio.Lock()):
            sources = _read(file := self._places_of(workload))
            places = list(dict.fromkeys((*sources, *targets)))
            if places != sources:
                _write(file, places)
            await asyncio.gather(*(self._make(workload, each) for each in targets if each.node))
            known: dict[Place, Listing] = {}
            for source in sources if places[1:] else ():
                try:
                    await self._copy_patiently(workload, source, targets, known)
                except FolderError as error:
                    note(f"it starts without any checkpoints {source}: {error}")
                    continue
                is_left = source not in targets and not is_in_use(source)
                if is_left and await self._remove(source, [workload]):
                    places.remove(source)
                    _write(file, places)

    async def read(self, workload: int, namespace: str, path: str) -> AsyncGenerator[bytes, None]:
        places = _read(self._places_of(workload))
        if not places and self._cache.has_claim(namespace, SHARED_CHECKPOINTS):
            places = [Place(namespace, None)]
        if not places:
            raise NoSuchFileError(f"the namespace {namespace} has no claim that keeps checkpoints")
        async with AsyncExitStack() as stack:
            folders, listings, missing = [], [], []
            for place in places:
                try:
                    folder = (await self._open(stack, place)).inside(workload)
                    listings.append(await folder.list(path))
                    folders.append(folder)
                except FolderError as error:
                    missing.append(f"its files {place} cannot be read: {error}")
            if not any(listings):
                raise InputError("; ".join(missing)) if missing else NoSuchFileError("")
            async for chunk in stream_of(folders, newest_of(listings, {}), missing):
                yield chunk

    def discard(self, workload: int) -> None:
        """Any thread may call it. The removal outlasts a restart, and a node that is away."""
        if places := _read(self._places_of(workload)):
            _write(self._discarded / str(workload), places)
            self._loop.call_soon_threadsafe(self._has_discarded.set)

    async def keep_removing(self) -> None:
        while True:
            self._has_discarded.clear()
            pending = {int(each.name): _read(each) for each in self._discarded.glob("*[0-9]")}
            users: dict[Place, list[int]] = {}
            for workload, places in pending.items():
                for place in places:
                    users.setdefault(place, []).append(workload)
            failed = {place for place, ids in users.items() if not await self._remove(place, ids)}
            for workload, places in pending.items():
                if failed.isdisjoint(places):
                    (self._discarded / str(workload)).unlink(missing_ok=True)
            with suppress(TimeoutError):
                async with asyncio.timeout(_BETWEEN_REMOVALS if failed else None):
                    await self._has_discarded.wait()

    async def _make(self, workload: int, place: Place) -> None:
        """A kubelet would make the folder too, but only root could write there."""
        while True:
            with suppress(FolderError, TimeoutError):
                async with asyncio.timeout(_TIME_TO_MAKE), AsyncExitStack() as stack:
                    await (await self._open(stack, place)).inside(workload).fill()
                return
            if not (place.node and self._is_ready(place.node) and self._agents.is_due(place.node)):
                return
            await asyncio.sleep(_TRY_AGAIN)

    async def _copy_patiently(
        self, workload: int, source: Place, targets: Collection[Place], known: dict[Place, Listing]
    ) -> None:
        give_up_at = None
        while True:
            try:
                return await self._copy(workload, source, targets, known)
            except FolderError:
                give_up_at = give_up_at or time.monotonic() + _TIME_TO_RETURN
                may_pass = self._agents.by_node and (not source.node or self._is_ready(source.node))
                if not may_pass or time.monotonic() > give_up_at:
                    raise
            await asyncio.sleep(_TRY_AGAIN)

    async def _copy(
        self, workload: int, source: Place, targets: Collection[Place], known: dict[Place, Listing]
    ) -> None:
        """`known` keeps what each target has, so that a large gang is listed only once."""
        async with AsyncExitStack() as stack:
            origin = (await self._open(stack, source)).inside(workload)
            listing = await origin.list()
            for target in (each for each in targets if each != source and len(listing) > 1):
                folder = (await self._open(stack, target)).inside(workload)
                if target not in known:
                    known[target] = await folder.list()
                [wanted] = newest_of([listing], known[target])
                if wanted:
                    await folder.fill(stream_of([origin], [wanted]))
                    known[target] |= {name: listing[name] for name in wanted.values()}

    async def _remove(self, place: Place, workloads: list[int]) -> bool:
        """Whether they are gone from there, or else their node or claim is."""
        has_claim = self._cache.has_claim(place.namespace, SHARED_CHECKPOINTS)
        if not (self._cache.node(place.node) if place.node else has_claim):
            return True
        try:
            async with AsyncExitStack() as stack:
                root = await self._open(stack, place)
                for workload in workloads:
                    await root.inside(workload).remove()
        except FolderError as error:
            _log.warning("cannot yet remove checkpoints %s: %s", place, error)
            return False
        return True

    async def _open(self, stack: AsyncExitStack, place: Place) -> Folder:
        """The folder that holds all of this store's workloads there."""
        agents = self._agents.by_node
        session = await stack.enter_async_context(aiohttp.ClientSession())
        if place.node:
            if not self._is_ready(place.node):
                raise FolderError(f"{place.node} is not ready")
            if not (agent := agents.get(place.node)):
                raise FolderError(f"no node agent runs on {place.node}")
            url = f"http://{agent.address(AGENT_PORT)}/checkpoints/{place.namespace}"
            return Folder(session, f"{url}/{self._identity}", await self._agents.token())
        nodes = (each for each in (place.mounted_on, *agents) if self._is_ready(each))
        if not (agent := next(filter(None, map(agents.get, nodes)), None)):
            raise FolderError("no node agent runs, so Tidecell's image is not known")
        pod = self._claim_pods.serving(place.namespace, agent)
        address, token = await stack.enter_async_context(pod)
        return Folder(session, f"http://{address}/{self._identity}", token)

    def _is_ready(self, name: str) -> bool:
        node = self._cache.node(name)
        return node is not None and node.is_ready

    def _places_of(self, workload: int) -> Path:
        return home_in(self._state, workload) / _PLACES


def _read(file: Path) -> list[Place]:
    try:
        return msgspec.json.decode(file.read_bytes(), type=list[Place])
    except (FileNotFoundError, msgspec.DecodeError):
        return []


def _write(file: Path, places: list[Place]) -> None:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        (draft := file.with_suffix(".new")).write_bytes(msgspec.json.encode(places))
        draft.replace(file)
    except OSError as error:  # A full disk must not keep work from starting.
        _log.warning("cannot record where checkpoints are, in %s: %s", file, error.strerror)
