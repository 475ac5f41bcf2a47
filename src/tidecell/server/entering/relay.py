"""Carrying one tunnel over one WebSocket."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, NoReturn

from starlette.types import Message
from starlette.websockets import WebSocket, WebSocketDisconnect

from tidecell.messages.tunnels import STDIN, WINDOW, TerminalSize, Tunnel, TunnelError
from tidecell.server.entering.models import Control, parsed
from tidecell.specs import InputError

_RECHECK_EVERY = 2.0
_TIME_TO_ASK = 30.0
_MOST_WAITING = 4096  # Messages, however small.


async def first_text(socket: WebSocket) -> str | None:
    try:
        async with asyncio.timeout(_TIME_TO_ASK):
            return (await _received(socket)).get("text")
    except TimeoutError:
        raise InputError(f"no command came within {_TIME_TO_ASK:g}s") from None


async def conclude(socket: WebSocket, talk: Awaitable[dict[str, Any]]) -> None:
    """Send the last message, which is the result of `talk` or else what went wrong."""
    with suppress(WebSocketDisconnect):
        try:
            last = await talk
        except InputError as error:
            last = {"refused": str(error)}
        except TunnelError as error:
            last = {"error": str(error)}
        await socket.send_json(last)
        # Were we to close first, a slow reader could lose what it has yet to read.
        while True:
            await _received(socket)


class Relay:
    """Input waits in a queue of its own, so that a command that reads none still gets signals."""

    def __init__(self, socket: WebSocket, tunnel: Tunnel, recheck: Callable[[], None]) -> None:
        """`recheck` raises InputError once the user may no longer be there."""
        self._socket = socket
        self._tunnel = tunnel
        self._recheck = recheck
        self._waiting = deque[bytes | TerminalSize]()
        self._bytes_waiting = 0
        self._changed = asyncio.Condition()

    async def run(self) -> int:
        """The exit code."""
        parts = self._send_output(), self._listen(), self._feed(), self._guard()
        tasks = [asyncio.create_task(each) for each in parts]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            return done.pop().result()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _send_output(self) -> int:
        while not isinstance(output := await self._tunnel.read(), int):
            await self._socket.send_bytes(bytes([output[0]]) + output[1])
        return output

    async def _listen(self) -> NoReturn:
        has_input_ended = False
        while True:
            message = await _received(self._socket)
            if (data := message.get("bytes")) is None:
                control = parsed(Control, message.get("text"))
                if control.terminal:
                    await self._queue(control.terminal)
                if control.signal:
                    await self._tunnel.signal(control.signal)
            elif data[:1] != bytes([STDIN]):
                raise InputError(f"a binary message must begin with the byte {STDIN}")
            elif has_input_ended:
                raise InputError("input came after its end")
            else:
                has_input_ended = len(data) == 1
                await self._queue(data[1:])

    async def _queue(self, item: bytes | TerminalSize) -> None:
        async with self._changed:
            self._waiting.append(item)
            self._bytes_waiting += len(item) if isinstance(item, bytes) else 0
            self._changed.notify_all()
            await self._changed.wait_for(
                lambda: self._bytes_waiting <= WINDOW and len(self._waiting) <= _MOST_WAITING
            )

    async def _feed(self) -> NoReturn:
        while True:
            async with self._changed:
                await self._changed.wait_for(lambda: self._waiting)
                item = self._waiting.popleft()
            if isinstance(item, bytes):
                await self._tunnel.write(item)
                self._bytes_waiting -= len(item)
                await self._socket.send_json({"taken": len(item)})
            else:
                await self._tunnel.resize(item)
            async with self._changed:
                self._changed.notify_all()

    async def _guard(self) -> NoReturn:
        while True:
            await asyncio.sleep(_RECHECK_EVERY)
            self._recheck()


async def _received(socket: WebSocket) -> Message:
    message = await socket.receive()
    if message["type"] == "websocket.disconnect":
        raise WebSocketDisconnect(message["code"])
    return message
