"""The client's end of a tunnel, and the thread that lets blocking code use it."""

import asyncio
import json
import threading
from collections.abc import Coroutine
from concurrent.futures import CancelledError
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any, Self, TypeVar
from urllib.parse import urlencode

import aiohttp
from yarl import URL

from tidecell.client.connection import Connection
from tidecell.client.errors import ServerError
from tidecell.messages.tunnels import CHUNK, STDIN, WINDOW, Output
from tidecell.specs import InputError

T = TypeVar("T")
Data = dict[str, Any]

_TIME_TO_OPEN = 120.0
_READ_AHEAD = 16  # Messages.
_LEAST_COST = 512  # Of a message, against the window, since the server bounds their number too.
_BROKEN = "the connection to the server broke"


@dataclass(frozen=True, slots=True)
class Route:
    """Where a channel is opened."""

    server: Connection
    path: str
    query: Data

    def ask(self) -> Data:
        """The replica that it leads to. Any thread may call it."""
        with closing(self.server.twin()) as server:
            return server.request("GET", self.path, **self.query)


class Channel:
    """One WebSocket. What the server refuses raises InputError, and a break ServerError."""

    def __init__(self, session: aiohttp.ClientSession, socket: aiohttp.ClientWebSocketResponse):
        self.place: Data = {}
        self._session = session
        self._socket = socket
        self._outputs = asyncio.Queue[Output | Exception](_READ_AHEAD)
        self._end: int | Exception | None = None
        self._in_flight = 0
        self._may_write, self._has_started = asyncio.Event(), asyncio.Event()
        self._has_input_ended = self._is_over = False
        self._reading = asyncio.create_task(self._read_all())

    @classmethod
    async def open(cls, route: Route, request: Data | None = None) -> Self:
        channel = cls(*await _connect(route))
        try:
            if request:
                await channel.tell(request)
            await channel._has_started.wait()
            if not channel.place:
                await channel.read()  # It raises the cause.
        except BaseException:
            await channel.close()
            raise
        return channel

    async def read(self) -> Output:
        output = await self._outputs.get() if self._end is None else self._end
        if not isinstance(output, tuple):
            self._end = output
        if isinstance(output, Exception):
            raise output
        return output

    async def write(self, data: bytes) -> bool:
        """Returns False once nothing takes input any more."""
        for start in range(0, len(data), CHUNK):
            chunk = data[start : start + CHUNK]
            while self._in_flight + len(chunk) > WINDOW and not self._is_over:
                self._may_write.clear()
                await self._may_write.wait()
            if self._is_over or self._has_input_ended:
                return False
            self._in_flight += max(len(chunk), _LEAST_COST)
            with suppress(OSError, aiohttp.ClientError):  # `read` tells of a break.
                await self._socket.send_bytes(bytes([STDIN]) + chunk)
        return not (self._is_over or self._has_input_ended)

    async def end_input(self) -> None:
        if not self._has_input_ended:
            self._has_input_ended = True
            self._in_flight += _LEAST_COST
            with suppress(OSError, aiohttp.ClientError):
                await self._socket.send_bytes(bytes([STDIN]))

    async def tell(self, message: Data) -> None:
        with suppress(OSError, aiohttp.ClientError):
            await self._socket.send_json(message)

    async def close(self) -> None:
        self._reading.cancel()
        await asyncio.wait([self._reading])
        try:
            await self._socket.close()
        finally:
            await self._session.close()

    async def _read_all(self) -> None:
        try:
            end = await self._read_until_end()
        except (OSError, aiohttp.ClientError):
            end = ServerError(_BROKEN)
        self._is_over = True
        self._may_write.set()
        self._has_started.set()
        await self._outputs.put(end)

    async def _read_until_end(self) -> int | Exception:
        async for message in self._socket:
            if message.type is aiohttp.WSMsgType.BINARY:
                await self._outputs.put((message.data[0], message.data[1:]))
            elif message.type is aiohttp.WSMsgType.TEXT:
                match json.loads(message.data):
                    case {"taken": count}:
                        self._in_flight -= max(count, _LEAST_COST)
                        self._may_write.set()
                    case {"started": place}:
                        self.place = place
                        self._has_started.set()
                    case {"exit_code": code}:
                        return int(code)
                    case {"refused": cause}:
                        return InputError(cause)
                    case {"error": cause}:
                        return ServerError(cause)
        return ServerError(_BROKEN)


async def _connect(route: Route) -> tuple[aiohttp.ClientSession, aiohttp.ClientWebSocketResponse]:
    url, token, unix_socket, trust = await asyncio.to_thread(route.server.way_in)
    query = urlencode({name: value for name, value in route.query.items() if value is not None})
    session = aiohttp.ClientSession(
        connector=aiohttp.UnixConnector(unix_socket) if unix_socket else None,
        headers={"Authorization": f"Bearer {token}"},
        timeout=aiohttp.ClientTimeout(total=_TIME_TO_OPEN, sock_connect=10),
    )
    try:
        target = URL(f"{URL(url)}{route.path}?{query}", encoded=True)
        timeout = aiohttp.ClientWSTimeout(ws_close=1.0)
        return session, await session.ws_connect(target, ssl=trust or True, timeout=timeout)
    except (OSError, ValueError, aiohttp.ClientError) as error:
        await session.close()
        # The body of a declined handshake cannot be read, and the plain request gets the same one.
        await asyncio.to_thread(route.ask)
        cause = "; a proxy in front of it must pass WebSockets on"
        cause = cause if isinstance(error, aiohttp.WSServerHandshakeError) else f": {error}"
        raise ServerError(f"cannot open a WebSocket to the server{cause}") from None
    except BaseException:
        await session.close()
        raise


class Background:
    """An event loop in a thread of its own. Any thread, or a signal handler, may call into it."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._closing = asyncio.Event()
        self._is_closed = False
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def call(self, work: Coroutine[Any, Any, T]) -> T:
        if not self._is_closed:
            with suppress(CancelledError):
                return asyncio.run_coroutine_threadsafe(work, self._loop).result()
        else:
            work.close()
        raise ServerError("the connection has been closed")

    def close(self) -> None:
        """What is under way is cancelled, and may tidy up."""
        if not self._is_closed:
            self._is_closed = True
            self._loop.call_soon_threadsafe(self._closing.set)
            self._thread.join()

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._closing.wait())
