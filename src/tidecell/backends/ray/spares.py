"""Spare copies of uploaded folders, on the nodes, for a standby that lacks the leader's disk."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from hashlib import sha256

from ray.exceptions import RayError

from tidecell.backends.archives import Archives
from tidecell.backends.ray.links import GoneError, Link
from tidecell.specs import InputError

_COPIES = 2
_LOOK_EVERY, _PATIENCE = 5.0, 60.0
_FAILURES = (GoneError, InputError, OSError, RayError, TimeoutError)

_log = logging.getLogger(__name__)


class Spares:
    """Sends uploaded folders to the nodes, and gets them back."""

    def __init__(self, archives: Archives, links: dict[str, Link]) -> None:
        self._archives = archives
        self._links = links
        self._due = asyncio.Event()
        self._holders: dict[str, set[Link]] = {}

    def notice(self, digest: str | None) -> None:
        """Some work has come to need it."""
        if digest and digest not in self._holders:
            self._due.set()

    async def run(self, needed: Callable[[], set[str]]) -> None:
        while True:
            self._due.clear()
            before = self._holders
            self._holders = {digest: before.get(digest, set()) for digest in needed()}
            for digest, holders in self._holders.items():
                try:
                    await self._spread(digest, holders)
                except _FAILURES as error:
                    _log.debug("no spare copy of %s: %r", digest, error)
            for link in {link for d in before.keys() - self._holders.keys() for link in before[d]}:
                with suppress(*_FAILURES):
                    await self._ask(link, "drop_spares", needed())
            with suppress(TimeoutError):
                await asyncio.wait_for(self._due.wait(), _LOOK_EVERY)

    async def recover(self, digest: str) -> None:
        """Fetch it from a node, unless this server has it. Raises InputError if none has."""
        for link in list(self._links.values()):
            if self._archives.has(digest):
                return
            with suppress(*_FAILURES):
                async with asyncio.timeout(_PATIENCE):
                    data = await link.call("read_spare", digest)
                if data:
                    await asyncio.to_thread(self._archives.put, digest, data)
        if not self._archives.has(digest):
            raise InputError("neither this server nor any node has its uploaded folder")

    async def _spread(self, digest: str, holders: set[Link]) -> None:
        holders -= {link for link in holders if link.is_gone}
        others = [link for link in self._links.values() if not link.fault and link not in holders]
        # Each server prefers the same nodes for an archive, and archives spread over all.
        others.sort(key=lambda link: sha256(f"{digest}{link.name}".encode()).digest())
        for link in others[: _COPIES - len(holders)]:
            await self.recover(digest)
            data = await asyncio.to_thread(self._archives.read, digest)
            await self._ask(link, "keep_spare", digest, data)
            holders.add(link)

    async def _ask(self, link: Link, method: str, *arguments: object) -> None:
        await asyncio.wait_for(link.try_call(method, *arguments), _PATIENCE)
