"""The tunnels that a node's actor holds open for the server."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, field
from secrets import token_hex
from typing import Any

from tidecell.messages.tunnels import Destination, Tunnel, TunnelError
from tidecell.node.runs import Runs
from tidecell.node.tunnels import open_tunnel

LEASE = 30.0  # Without a word from the server, after which it is taken to have gone.

# Ray runs 1,000 of an actor's calls at once. A tunnel may keep two waiting, and others need room.
_MOST = 400


@dataclass(slots=True)
class _End:
    tunnel: Tunnel
    wakes: asyncio.Queue[bool] = field(default_factory=asyncio.Queue)  # False to close it.
    calls: set[asyncio.Task[Any]] = field(default_factory=set)
    keeper: asyncio.Task[None] | None = None


class TunnelEnds:
    """Each is known by a key."""

    def __init__(self) -> None:
        self._ends: dict[str, _End] = {}

    async def open(self, runs: Runs, attempt: str, destination: Destination) -> str:
        if len(self._ends) >= _MOST:
            raise TunnelError(f"its node already carries {_MOST} commands and connections")
        key, end = token_hex(16), _End(await open_tunnel(runs, attempt, destination))
        self._ends[key], end.keeper = end, asyncio.create_task(self._keep(key, end))
        return key

    async def use(self, key: str, method: str, *arguments: object) -> Any:
        """Call one of the tunnel's methods."""
        if end := self._ends.get(key):
            end.calls.add(call := asyncio.create_task(getattr(end.tunnel, method)(*arguments)))
            await asyncio.wait([call])
            end.calls.discard(call)
            if not call.cancelled():
                return call.result()
        raise TunnelError("its node's actor has restarted, or had lost touch with the server")

    def renew(self, key: str, stays_open: bool) -> None:
        if end := self._ends.get(key):
            end.wakes.put_nowait(stays_open)

    async def _keep(self, key: str, end: _End) -> None:
        with suppress(TimeoutError):
            while await asyncio.wait_for(end.wakes.get(), LEASE):
                continue
        del self._ends[key]
        # First, since they watch files whose numbers will be used again.
        for call in end.calls:
            call.cancel()
        await asyncio.gather(*end.calls, return_exceptions=True)
        await end.tunnel.close()
