"""A node's side of spreading datasets: checking its copies, filling them, and giving them out."""

import asyncio
import logging
import shutil
import tarfile
import threading
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count, islice
from typing import Any

import ray
from ray.exceptions import RayError

from tidecell.backends.ray import raylet
from tidecell.backends.ray.protocol import ACTOR_PREFIX, NAMESPACE, Filled
from tidecell.node.datasets import manifests
from tidecell.node.datasets.caches import Caches, CacheState
from tidecell.node.datasets.fetches import Fetches
from tidecell.node.datasets.manifests import BadCopyError, Contents, Manifest
from tidecell.specs import Dataset, InputError
from tidecell.transfer.packing import entries

_PATIENCE, _PATIENCE_WITH_A_CHECK, _LOOK_EVERY = 120.0, 3600.0, 0.5
_MOST_COPYING, _CHUNKS_IN_A_CALL = 16, 8

_log = logging.getLogger(__name__)


class Stock:
    """A part of the node's actor."""

    def __init__(self, caches: Caches, fetches: Fetches) -> None:
        self._caches, self._fetches = caches, fetches
        self._fills: dict[str, tuple[object, asyncio.Task[Filled]]] = {}  # With their commands.
        self._commands: dict[str, asyncio.Future[bool]] = {}
        self._locks = defaultdict[str, asyncio.Lock](asyncio.Lock)
        self._checked_at: dict[str, float] = {}
        # These wait for other nodes, whose answers need the threads of the usual pool.
        self._threads = ThreadPoolExecutor(_MOST_COPYING)

    async def check(self, name: str, reads_all: bool = False) -> CacheState | None:
        """None is a folder that Tidecell knows nothing of. Those who ask at once share a check."""
        asked, caches = time.monotonic(), self._caches
        if caches.state_of(name) is CacheState.WHOLE:
            async with self._locks[name]:
                began = time.monotonic()
                is_due = reads_all or self._checked_at.get(name, 0.0) <= asked
                if is_due and caches.state_of(name) is CacheState.WHOLE:
                    with caches.pinned(name):
                        if not await asyncio.to_thread(self._is_sound, name, reads_all):
                            caches.mark(name, CacheState.DAMAGED)
                    self._checked_at[name] = began
        state = caches.state_of(name)
        is_gone = state is not CacheState.FAILED and not (caches.folder / name).exists()
        return CacheState.EVICTED if is_gone else state

    async def contents(self, name: str) -> Contents | None:
        """None unless this node has a sound copy that is of use elsewhere."""
        if await self.check(name) is not CacheState.WHOLE:
            return None
        manifest = await asyncio.to_thread(Manifest.load, self._caches.manifest_file(name))
        return manifest.contents if manifest and manifest.can_be_copied() else None

    async def chunks(self, name: str, paths: list[str]) -> AsyncIterator[bytes]:
        found = entries(self._caches.folder / name, {path: f"./{path}" for path in paths})
        with self._caches.pinned(name):
            while chunk := await asyncio.to_thread(
                lambda: b"".join(islice(found, _CHUNKS_IN_A_CALL))
            ):
                yield chunk

    async def fill(self, dataset: Dataset, source: str | None, keep: Collection[str]) -> Filled:
        """From the node with that id, or else the origin. The outcome is kept until `drop`."""
        name = dataset.name
        if name in self._fills and self._fills[name][0] != dataset.fetch:
            self.drop(name)
        if name not in self._fills:
            self._fills[name] = (
                dataset.fetch,
                asyncio.create_task(self._fill(dataset, source, keep)),
            )
        await asyncio.wait([task := self._fills[name][1]])
        return Filled.FAILED if task.cancelled() else task.result()

    def drop(self, name: str) -> None:
        """It stops a fill that is under way."""
        _, task = self._fills.pop(name, (None, None))
        if not (task and task.done()):
            self._fetches.cancel(name)
        if task:
            task.cancel()

    def drop_all(self) -> None:
        for name in {*self._fills, *self._fetches.names()}:
            self.drop(name)

    def fetched(self, name: str, succeeded: bool) -> None:
        if (command := self._commands.pop(name, None)) and not command.done():
            command.set_result(succeeded)

    async def _fill(self, dataset: Dataset, source: str | None, keep: Collection[str]) -> Filled:
        name, caches = dataset.name, self._caches
        async with self._locks[name]:
            with caches.pinned(name):
                was_damaged = caches.state_of(name) is CacheState.DAMAGED
                try:
                    if source:
                        filled = await self._copy(dataset, source, keep)
                    else:
                        filled = await self._read_origin(dataset, keep, was_damaged)
                except (OSError, InputError, RayError, tarfile.TarError) as error:
                    _log.warning("cannot fill the cache of %s: %s", name, error)
                    filled = Filled.FAILED
                if filled is Filled.WHOLE:
                    caches.mark(name, CacheState.WHOLE)
                elif caches.state_of(name) is CacheState.FILLING:
                    # A copy that broke off counts as damaged, so that the next goes on from there.
                    caches.mark(name, CacheState.DAMAGED if source else CacheState.FAILED)
                return filled

    async def _read_origin(self, dataset: Dataset, keep: Collection[str], mends: bool) -> Filled:
        name, caches = dataset.name, self._caches
        folder, file = caches.folder / name, caches.manifest_file(name)
        if mends and (manifest := await asyncio.to_thread(Manifest.load, file)):
            await asyncio.to_thread(manifests.remove_faults, manifest, folder)
        file.unlink(missing_ok=True)
        command = self._commands[name] = asyncio.get_running_loop().create_future()
        self._fetches.start(dataset, raylet.environment(), keep)
        if not await command:
            return Filled.FAILED
        with suppress(OSError):  # Then it is good for this node alone.
            await asyncio.to_thread(lambda: Manifest.of(folder).save(file))
        return Filled.WHOLE

    async def _copy(self, dataset: Dataset, source: str, keep: Collection[str]) -> Filled:
        name, abandoned = dataset.name, threading.Event()
        folder, file = self._caches.folder / name, self._caches.manifest_file(name)

        def answer(call: Any, patience: float = _PATIENCE) -> Any:
            until = time.monotonic() + patience
            while not ray.wait([call], timeout=_LOOK_EVERY)[0] and time.monotonic() < until:
                if abandoned.is_set():
                    break
            if abandoned.is_set():
                raise InputError("it was cancelled")
            return ray.get(call, timeout=_LOOK_EVERY)

        def read(paths: list[str]) -> Iterator[bytes]:
            stream = answer(actor.send_dataset.remote(name, paths))
            reading = actor.read_chunk.remote(stream, 0)
            for number in count(1):
                if not (chunk := answer(reading)):
                    return
                reading = actor.read_chunk.remote(stream, number)  # It comes while this is written.
                yield chunk

        def bring() -> None:
            for left in folder.parent.glob(f"{manifests.staging_prefix(folder)}*"):
                shutil.rmtree(left, ignore_errors=True)
            manifests.copy(contents, folder, Manifest.load(file) or Manifest(), read).save(file)

        try:
            actor = await asyncio.to_thread(ray.get_actor, ACTOR_PREFIX + source, NAMESPACE)
            asking = actor.dataset_contents.remote(name)
            if not (contents := await asyncio.wait_for(asking, _PATIENCE_WITH_A_CHECK)):
                return Filled.NOTHING_TO_COPY
        except ValueError:
            raise RayError("its source has gone") from None
        if self._fetches.names().count(name):  # An earlier server had it read the origin.
            self._fetches.cancel(name)
        await self._caches.make_room(dataset, keep)
        self._caches.claim(name)
        bringing = asyncio.get_running_loop().run_in_executor(self._threads, bring)
        try:
            await asyncio.shield(bringing)
        except BadCopyError:
            return Filled.BAD_COPY
        finally:
            abandoned.set()
            await asyncio.gather(bringing, return_exceptions=True)  # A thread cannot be cancelled.
        return Filled.WHOLE

    def _is_sound(self, name: str, reads_all: bool) -> bool:
        file = self._caches.manifest_file(name)
        if not (manifest := Manifest.load(file)):
            return True
        before = dict(manifest.stamps)
        if reads_all:
            manifest.stamps.clear()
        faults = manifest.faults_in(self._caches.folder / name)
        if manifest.stamps != before:
            with suppress(OSError):
                manifest.save(file)
        return not faults
