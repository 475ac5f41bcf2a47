"""What every protocol's side of the gateway has: a port, a balancer and work under way."""

import asyncio
import socket
from abc import ABC, abstractmethod
from collections.abc import Coroutine
from typing import Any

from tidecell.gateway.balancer import Balancer

LAST_REQUESTS = 30.0  # How long work under way may go on once its service or its gateway has gone.
CONNECT_PATIENCE = 5.0

_BACKLOG = 2048
_SILENCE_BEFORE_KEEPALIVE = 60


class Frontend(ABC):
    """One service's port."""

    def __init__(self, balancer: Balancer) -> None:
        self.balancer = balancer
        self._tasks: set[asyncio.Task[None]] = set()

    @abstractmethod
    async def listen(self, host: str, port: int) -> None:
        """Raises OSError."""

    @abstractmethod
    def stop_listening(self) -> None:
        """Free the port at once."""

    def follow_routes(self) -> None:  # noqa: B027
        """Called once the balancer has new routes."""

    async def finish(self) -> None:
        """Give the work under way a little time, and then end it."""
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=LAST_REQUESTS)
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task


class StreamFrontend(Frontend):
    """A port that takes TCP connections."""

    _listener: asyncio.Server | None = None

    @abstractmethod
    def _accept(self) -> asyncio.BaseProtocol: ...

    async def listen(self, host: str, port: int) -> None:
        loop = asyncio.get_running_loop()
        self._listener = await loop.create_server(self._accept, host, port, backlog=_BACKLOG)

    def stop_listening(self) -> None:
        if self._listener:
            self._listener.close()


def keep_alive(transport: asyncio.BaseTransport) -> None:
    """Without this, a peer that vanished would count as load, and hold a drain, for ever."""
    connection = transport.get_extra_info("socket")
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if hasattr(socket, "TCP_KEEPIDLE"):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _SILENCE_BEFORE_KEEPALIVE)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 10)
