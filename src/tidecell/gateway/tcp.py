"""Joining each TCP connection to one replica, for as long as it lasts."""

import asyncio
import socket
import struct
from contextlib import suppress
from time import monotonic

from tidecell.gateway.balancer import OverloadedError
from tidecell.gateway.frontend import CONNECT_PATIENCE, StreamFrontend, keep_alive
from tidecell.messages.traffic import host_and_port

_CHUNK = 2**17
_NO_LINGER = struct.pack("ii", 1, 0)

_End = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class TcpFrontend(StreamFrontend):
    """A connection counts as one request, which is in flight until it closes."""

    def _accept(self) -> asyncio.BaseProtocol:
        def connected(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            self._start(self._handle((reader, writer)))

        return asyncio.StreamReaderProtocol(asyncio.StreamReader(), connected)

    async def _handle(self, caller: _End) -> None:
        self.balancer.tally.step(1)
        try:
            await self._serve(caller)
        except (OverloadedError, OSError):
            _reset(caller[1])
        finally:
            caller[1].close()
            self.balancer.tally.step(-1)

    async def _serve(self, caller: _End) -> None:
        balancer, began = self.balancer, monotonic()
        deadline = asyncio.get_running_loop().time() + balancer.route.wait
        while True:
            target = await balancer.acquire(deadline)
            sent = monotonic()
            try:
                async with asyncio.timeout(CONNECT_PATIENCE):
                    replica = await asyncio.open_connection(*host_and_port(target.address))
            except OSError:
                balancer.could_not_reach(target, deadline)
            else:
                target.tally.answered(sent, failed=False)
                balancer.tally.answered(began, failed=False)
                await _join(caller, replica, balancer.route.timeout)
                return
            finally:
                balancer.release(target)


async def _join(caller: _End, replica: _End, patience: float) -> None:
    """Either may stop sending and listen on. Once the replica has, the caller has `patience`."""
    try:
        keep_alive(caller[1].transport)
        keep_alive(replica[1].transport)
        async with asyncio.timeout(None) as limit, asyncio.TaskGroup() as group:
            group.create_task(_copy(caller[0], replica[1]))
            await _copy(replica[0], caller[1])
            limit.reschedule(asyncio.get_running_loop().time() + patience)
    except* OSError:
        _reset(caller[1])
        _reset(replica[1])
    finally:
        replica[1].close()


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    # With no buffer of its own left after `drain`, a reset that follows loses nothing here.
    writer.transport.set_write_buffer_limits(0)
    while chunk := await reader.read(_CHUNK):
        writer.write(chunk)
        await writer.drain()
    writer.write_eof()


def _reset(writer: asyncio.StreamWriter) -> None:
    """A clean end would pass a part of the stream off as all of it."""
    with suppress(OSError):
        writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _NO_LINGER)
    writer.transport.abort()
