"""What a node gives out of its jobs' files, to the server and to other nodes."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from secrets import token_hex
from weakref import WeakValueDictionary

from tidecell.backends.ray.folders import Folders
from tidecell.backends.ray.versions import Inventory
from tidecell.node.accounts import as_owner_of
from tidecell.node.downloads import pack_as
from tidecell.specs import InputError
from tidecell.transfer.packing import entries, pack
from tidecell.transfer.reading import resolve

_IDLE = 600.0  # After which a stream's reader is taken to have gone.


@dataclass
class _Survey:
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    began: float = 0.0
    found: Inventory | None = None


class Outlets:
    """A part of the node's actor. None of these calls changes a job's files."""

    def __init__(self, folders: Folders) -> None:
        self._folders = folders
        self._surveys = WeakValueDictionary[int, _Survey]()
        # Each with the number of its next chunk, and the timer that drops it.
        self._streams: dict[str, tuple[AsyncIterator[bytes], int, asyncio.TimerHandle]] = {}

    async def inventory(self, workload: int) -> Inventory | None:
        """All the replicas of a gang ask at once, and share a scan that began after they asked."""
        asked, survey = time.monotonic(), self._surveys.setdefault(workload, _Survey())
        async with survey.lock:
            if survey.began <= asked:
                began = time.monotonic()
                survey.found = await asyncio.to_thread(self._folders.inventory, workload)
                survey.began = began
            return survey.found

    async def resolve(self, workload: int, folder: str, path: str) -> str:
        with as_owner_of(root := self._folders.home(workload) / folder):
            return resolve(root, path)

    async def send_files(self, workload: int, folder: str, names: dict[str, str]) -> str:
        """Opens a stream of tar entries, for `read_chunk`."""
        root = self._folders.home(workload) / folder
        return self._keep(token_hex(8), _in_threads(entries(root, names), root), 0)

    async def send_folder(self, root: str, path: str, account: str | None) -> str:
        """Opens a whole tar stream of a folder that all nodes share, or that was not uploaded."""
        if account:
            return self._keep(token_hex(8), pack_as(account, Path(root), path), 0)
        return self._keep(token_hex(8), _in_threads(pack(Path(root), path)), 0)

    async def read_chunk(self, stream: str, number: int) -> bytes:
        """It is empty at the end. A call that is repeated fails, lest a chunk be passed over."""
        if stream not in self._streams or self._streams[stream][1] != number:
            raise InputError("the transfer was interrupted")
        chunks, _, timer = self._streams.pop(stream)
        timer.cancel()
        if chunk := await anext(chunks, b""):
            self._keep(stream, chunks, number + 1)
        return chunk

    def _keep(self, stream: str, chunks: AsyncIterator[bytes], number: int) -> str:
        timer = asyncio.get_running_loop().call_later(_IDLE, self._streams.pop, stream)
        self._streams[stream] = chunks, number, timer
        return stream


async def _in_threads(chunks: Iterator[bytes], owned: Path | None = None) -> AsyncIterator[bytes]:
    """They are read with the rights of whoever owns that folder."""

    def read() -> bytes:
        with as_owner_of(owned) if owned else nullcontext():
            return next(chunks, b"")

    while chunk := await asyncio.to_thread(read):
        yield chunk
