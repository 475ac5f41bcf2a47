"""The server's end of a tunnel by way of a node's actor, so it needs no route but Ray's own."""

import asyncio
from contextlib import suppress
from typing import Any

from ray.exceptions import RayError, RayTaskError

from tidecell.backends.ray.links import GoneError, Link
from tidecell.backends.ray.tunnel_ends import LEASE
from tidecell.messages.tunnels import Destination, Output, TerminalSize, TunnelError

_TIME_TO_OPEN, _TIME_TO_TELL = 60.0, 5.0
_SILENT = "its node is gone, or does not answer"


async def open_tunnel(link: Link | None, attempt: str, destination: Destination) -> "ActorTunnel":
    try:
        async with asyncio.timeout(_TIME_TO_OPEN):
            key = await _ask(link, "open_tunnel", attempt, destination)
    except TimeoutError:
        raise TunnelError(_SILENT) from None
    return ActorTunnel(link, key)


class ActorTunnel:
    """A `Tunnel`. No call is repeated, since that could lose or double some bytes."""

    def __init__(self, link: Link | None, key: str) -> None:
        self._link = link
        self._key = key
        self._renewing = asyncio.create_task(self._renew())

    async def read(self) -> Output:
        output: Output = await self._use("read")
        return output

    async def write(self, data: bytes) -> None:
        await self._use("write", data)

    async def resize(self, size: TerminalSize) -> None:
        await self._use("resize", size)

    async def signal(self, number: int) -> None:
        await self._use("signal", number)

    async def close(self) -> None:
        self._renewing.cancel()
        await self._tell("close_tunnel")

    async def _use(self, method: str, *arguments: object) -> Any:
        return await _ask(self._link, "use_tunnel", self._key, method, *arguments)

    async def _renew(self) -> None:
        while True:
            await asyncio.sleep(LEASE / 6)
            await self._tell("renew_tunnel")

    async def _tell(self, method: str) -> None:
        with suppress(TunnelError, TimeoutError):
            async with asyncio.timeout(_TIME_TO_TELL):
                await _ask(self._link, method, self._key)


async def _ask(link: Link | None, method: str, *arguments: object) -> Any:
    if not link:
        raise TunnelError(_SILENT)
    try:
        return await link.try_call(method, *arguments)
    except RayTaskError as error:
        raise TunnelError(str(error.cause)) from None
    except (GoneError, RayError):
        raise TunnelError(_SILENT) from None
