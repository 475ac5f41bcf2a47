"""A listener for each service, kept in line with the server's routes."""

import asyncio
import os
from ipaddress import ip_address
from time import monotonic

from tidecell.gateway.balancer import Balancer
from tidecell.gateway.frontend import Frontend
from tidecell.gateway.grpc import GrpcFrontend
from tidecell.gateway.guard import Guard
from tidecell.gateway.proxy import HttpFrontend
from tidecell.gateway.tcp import TcpFrontend
from tidecell.gateway.udp import UdpFrontend
from tidecell.messages.traffic import Route, Routes, TrafficReport


class Gateway:
    """Build it inside the event loop."""

    def __init__(self, host: str) -> None:
        self._host = host
        self._guard = Guard(asks_for_tokens=not ip_address(host).is_loopback)
        self.news = asyncio.Event()
        self.version = 0
        self._ports: dict[Frontend, int] = {}  # Of those that listen.
        self._frontends: dict[int, Frontend] = {}
        self._closing: dict[asyncio.Task[None], Frontend] = {}
        self._reported_at = monotonic()

    @property
    def is_idle(self) -> bool:
        return not (self._frontends or self._closing)

    async def route(self, routes: Routes, owners_token: str = "") -> None:
        self._guard.follow(routes.callers, owners_token)
        wanted = {route.service: route for route in routes.routes if route.port}
        for service, frontend in list(self._frontends.items()):
            route = wanted.get(service)
            if not route or route.protocol != frontend.balancer.route.protocol:
                self._shut(self._frontends.pop(service))
                continue
            if route.port != self._ports.get(frontend) or not self._guard.can_guard(route):
                self._stop_listening(frontend)
            frontend.balancer.update(route)
            frontend.follow_routes()
        for service, route in wanted.items():
            if service not in self._frontends:
                self._frontends[service] = self._frontend_for(route)
        for frontend in [each for each in self._frontends.values() if each not in self._ports]:
            frontend.balancer.fault = await self._listen(frontend)
        self.version = routes.version
        self.news.set()

    def _frontend_for(self, route: Route) -> Frontend:
        balancer = Balancer(route, self.news)
        match route.protocol:
            case "grpc":
                return GrpcFrontend(balancer, self._guard)
            case "tcp":
                return TcpFrontend(balancer)
            case "udp":
                return UdpFrontend(balancer)
        return HttpFrontend(balancer, self._guard)

    async def _listen(self, frontend: Frontend) -> str | None:
        """Returns why it cannot. It is then tried again with the next routes."""
        route = frontend.balancer.route
        port = route.port or 0
        if not self._guard.can_guard(route):
            return (
                f"keeps port {port} shut, since {route.protocol} cannot carry the token that it "
                "asks for beyond loopback. To admit anyone, give the service `public: true`"
            )
        try:
            await frontend.listen(self._host, port)
        except OSError as error:
            return f"cannot listen on port {port}: {os.strerror(error.errno or 0)}"
        self._ports[frontend] = port
        return None

    def _stop_listening(self, frontend: Frontend) -> None:
        if self._ports.pop(frontend, None):
            frontend.stop_listening()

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

    def _shut(self, frontend: Frontend) -> None:
        self._stop_listening(frontend)
        frontend.balancer.close()
        task = asyncio.create_task(frontend.finish())
        self._closing[task] = frontend
        task.add_done_callback(self._closing.pop)
        task.add_done_callback(lambda _: self.news.set())
