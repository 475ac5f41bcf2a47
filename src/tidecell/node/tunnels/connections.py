"""A connection to a port on which a replica listens.

Replicas share their machine's network. So the port is looked for among the replica's own sockets,
and no tunnel leads to another user's job, or to the machine's own services.
"""

import asyncio
from contextlib import suppress

import psutil

from tidecell.messages.tunnels import CHUNK, STDOUT, Output, TerminalSize, TunnelError
from tidecell.node.measuring.processes import Trees, sockets_of

_LOOPBACK_OF = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_TIME_TO_CONNECT = 30.0
_MOST_NAMED = 8


async def connect(supervisor: int, port: int) -> "Connection":
    hosts = await asyncio.to_thread(_listening, supervisor, port)
    if port not in hosts:
        others = ", ".join(map(str, sorted(hosts)[:_MOST_NAMED]))
        raise TunnelError(f"it does not listen on port {port}" + f", but on {others}" * bool(hosts))
    try:
        async with asyncio.timeout(_TIME_TO_CONNECT):
            host = _LOOPBACK_OF.get(hosts[port], hosts[port])
            return Connection(*await asyncio.open_connection(host, port))
    except OSError as error:
        raise TunnelError(f"port {port} does not answer: {error.strerror or 'timed out'}") from None


def _listening(supervisor: int, wanted: int) -> dict[int, str]:
    """The address of each port of the tree's, at least until the one that is wanted."""
    found: dict[int, str] = {}
    for each in Trees().under([supervisor]).get(supervisor, [])[1:]:
        if wanted not in found and sockets_of(each.pid):
            with suppress(psutil.Error):
                sockets = psutil.Process(each.pid).net_connections("tcp")
                found |= {s.laddr.port: s.laddr.ip for s in sockets if s.status == "LISTEN"}
    return found


class Connection:
    """A `Tunnel`."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    async def read(self) -> Output:
        with suppress(OSError):
            if data := await self._reader.read(CHUNK):
                return STDOUT, data
        return 0

    async def write(self, data: bytes) -> None:
        with suppress(OSError):
            if self._writer.is_closing():
                return
            if data:
                self._writer.write(data)
            else:
                self._writer.write_eof()
            await self._writer.drain()

    async def resize(self, size: TerminalSize) -> None:
        """A port has no terminal."""

    async def signal(self, number: int) -> None:
        """A port has no process of its own."""

    async def close(self) -> None:
        self._writer.close()
