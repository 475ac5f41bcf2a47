"""A listener for each service, kept in line with the server's routes."""

import asyncio
import logging
import os
from dataclasses import dataclass
from ipaddress import ip_address
from time import monotonic

from aiohttp import web
from aiohttp.http import HttpProcessingError

from tidecell.gateway.balancer import Balancer
from tidecell.gateway.guard import Guard
from tidecell.gateway.proxy import LONGEST_LINE, Proxy, new_session
from tidecell.messages.traffic import Routes, TrafficReport

_BACKLOG = 2048
_LAST_REQUESTS = 30.0

_log = logging.getLogger(__name__)
# The error for a malformed request quotes it, with whatever secrets it holds.
_log.addFilter(
    lambda told: not (told.exc_info and isinstance(told.exc_info[1], HttpProcessingError))
)


@dataclass(slots=True)
class _Door:
    balancer: Balancer
    http: web.Server
    listener: asyncio.Server | None = None


class Gateway:
    """Build it inside the event loop."""

    def __init__(self, host: str) -> None:
        self._host = host
        self._guard = Guard(asks_for_tokens=not ip_address(host).is_loopback)
        self.news = asyncio.Event()
        self.version = 0
        self._session = new_session()
        self._doors: dict[int, _Door] = {}
        self._closing: dict[asyncio.Task[None], _Door] = {}
        self._reported_at = monotonic()

    @property
    def is_idle(self) -> bool:
        return not (self._doors or self._closing)

    async def route(self, routes: Routes, owners_token: str = "") -> None:
        self._guard.follow(routes.callers, owners_token)
        wanted = {route.service: route for route in routes.routes if route.port}
        for service in self._doors.keys() - wanted.keys():
            self._shut(self._doors.pop(service))
        for service, route in wanted.items():
            if door := self._doors.get(service):
                if door.listener and door.balancer.route.port != route.port:
                    door.listener.close()
                    door.listener = None
                door.balancer.update(route)
            else:
                balancer = Balancer(route, self.news)
                http = web.Server(
                    Proxy(balancer, self._guard, self._session).handle,
                    handler_cancellation=True,
                    access_log=None,
                    logger=_log,
                    max_line_size=LONGEST_LINE,
                    max_field_size=LONGEST_LINE,
                    auto_decompress=False,
                )
                self._doors[service] = _Door(balancer, http)
        await self._listen()
        self.version = routes.version
        self.news.set()

    async def _listen(self) -> None:
        """Open every port that is not open. One that is taken is tried with the next routes."""
        loop = asyncio.get_running_loop()
        for door in [door for door in self._doors.values() if not door.listener]:
            port = door.balancer.route.port or 0
            try:
                door.listener = await loop.create_server(
                    door.http, self._host, port, backlog=_BACKLOG
                )
                door.balancer.fault = None
            except OSError as error:
                cause = os.strerror(error.errno or 0)
                door.balancer.fault = f"cannot listen on port {port}: {cause}"

    def report(self) -> TrafficReport:
        now = monotonic()
        report = TrafficReport(self.version, now - self._reported_at, [], [])
        self._reported_at = now
        for door in (*self._doors.values(), *self._closing.values()):
            traffic, in_use = door.balancer.report()
            report.services.append(traffic)
            report.in_use += in_use
        return report

    async def close(self) -> None:
        while self._doors:
            self._shut(self._doors.popitem()[1])
        await asyncio.gather(*self._closing)
        await self._session.close()

    def _shut(self, door: _Door) -> None:
        async def finish() -> None:
            door.http.pre_shutdown()
            await door.http.shutdown(_LAST_REQUESTS)

        if door.listener:
            door.listener.close()
        door.balancer.close()
        task = asyncio.create_task(finish())
        self._closing[task] = door
        task.add_done_callback(self._closing.pop)
        task.add_done_callback(lambda _: self.news.set())
