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
class _Frontend:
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
        self._frontends: dict[int, _Frontend] = {}
        self._closing: dict[asyncio.Task[None], _Frontend] = {}
        self._reported_at = monotonic()

    @property
    def is_idle(self) -> bool:
        return not (self._frontends or self._closing)

    async def route(self, routes: Routes, owners_token: str = "") -> None:
        self._guard.follow(routes.callers, owners_token)
        wanted = {route.service: route for route in routes.routes if route.port}
        for service in self._frontends.keys() - wanted.keys():
            self._shut(self._frontends.pop(service))
        for service, route in wanted.items():
            if frontend := self._frontends.get(service):
                if frontend.listener and frontend.balancer.route.port != route.port:
                    frontend.listener.close()
                    frontend.listener = None
                frontend.balancer.update(route)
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
                self._frontends[service] = _Frontend(balancer, http)
        await self._listen()
        self.version = routes.version
        self.news.set()

    async def _listen(self) -> None:
        """Open every port that is not open. One that is taken is tried with the next routes."""
        loop = asyncio.get_running_loop()
        closed = [frontend for frontend in self._frontends.values() if not frontend.listener]
        for frontend in closed:
            port = frontend.balancer.route.port or 0
            try:
                frontend.listener = await loop.create_server(
                    frontend.http, self._host, port, backlog=_BACKLOG
                )
                frontend.balancer.fault = None
            except OSError as error:
                cause = os.strerror(error.errno or 0)
                frontend.balancer.fault = f"cannot listen on port {port}: {cause}"

    def report(self) -> TrafficReport:
        now = monotonic()
        report = TrafficReport(self.version, now - self._reported_at, [], [])
        self._reported_at = now
        for frontend in (*self._frontends.values(), *self._closing.values()):
            traffic, in_use = frontend.balancer.report()
            report.services.append(traffic)
            report.in_use += in_use
        return report

    async def close(self) -> None:
        while self._frontends:
            self._shut(self._frontends.popitem()[1])
        await asyncio.gather(*self._closing)
        await self._session.close()

    def _shut(self, frontend: _Frontend) -> None:
        async def finish() -> None:
            frontend.http.pre_shutdown()
            await frontend.http.shutdown(_LAST_REQUESTS)

        if frontend.listener:
            frontend.listener.close()
        frontend.balancer.close()
        task = asyncio.create_task(finish())
        self._closing[task] = frontend
        task.add_done_callback(self._closing.pop)
        task.add_done_callback(lambda _: self.news.set())
