"""All that the server does for services between batches: routes, probes, samples and drains."""

import asyncio
import logging
from collections.abc import Collection
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path

from tidecell.messages.actions import Stop
from tidecell.messages.reasons import Reason
from tidecell.messages.signals import NodeSignals
from tidecell.messages.traffic import Routes, TrafficReport
from tidecell.server.services.gateway_link import GatewayLink
from tidecell.server.services.probes import Probes
from tidecell.server.services.routing import Routing
from tidecell.server.services.sampling import Sampler
from tidecell.server.tasks.beat import until_beat
from tidecell.server.writer import UnavailableError, Writer

_TEND_EVERY = 0.5
# Making a service's routes walks all its replicas. For a large one that would hold up each answer,
# such as a session's, so its changes are gathered for a time that grows with its size.
_LARGE, _GATHERING_FOR_EACH, _LONGEST_GATHERING = 200, 200e-6, 0.25

_log = logging.getLogger(__name__)


class Serving:
    """Build it inside the event loop."""

    def __init__(self, folder: Path, gateway_host: str, writer: Writer) -> None:
        self._gateway_host = gateway_host
        self.routing = Routing()
        self.faults: dict[int, str] = {}  # The gateway's, by service.
        self._writer = writer
        self._gateway = GatewayLink(folder, gateway_host, self.routing, writer.backend.stop)
        self._probes = Probes(writer.tell)
        self._samplers: dict[int, Sampler] = {}
        self._sampling: dict[int, asyncio.Task[None]] = {}
        self._sample_every = 5.0
        self._nodes: list[NodeSignals] = []
        self._set_aside: dict[str, list[int]] = {}
        self._gathering: dict[int, asyncio.TimerHandle] = {}
        writer.on_services, writer.drain = self._changed, self._drain

    async def run(self) -> None:
        measuring = asyncio.create_task(self._keep_measuring())
        try:
            while True:
                self._tend_gateway()
                await asyncio.sleep(min(until_beat(_TEND_EVERY), self._sample_every))
        finally:
            self._probes.close()
            self._gateway.close()
            for timer in self._gathering.values():
                timer.cancel()
            for task in (measuring, *self._sampling.values()):
                task.cancel()

    async def measure(self) -> None:
        """Sample the nodes and the services. The core judges a node by its services' latest."""
        with suppress(UnavailableError):
            self._set_aside = self._writer.core.gpus_set_aside()
        self._nodes = await self._writer.backend.measure(self._set_aside)
        for service in self._samplers:
            self._sample_soon(service)
        if self._sampling:
            await asyncio.wait(self._sampling.values(), timeout=self._sample_every / 2)
        for signals in self._nodes:
            self._writer.tell(signals)

    async def await_gateway(self, services: list[int]) -> list[Reason]:
        """Wait a little for it to listen for these. Returns why it cannot, if it cannot."""
        self._catch_up()
        routes = [self.routing.routes[id_] for id_ in services if id_ in self.routing.routes]
        if any(route.port for route in routes) and self._tend_gateway():
            await self._gateway.await_routes(self.routing.version)
        faults = ((route, self.faults.get(route.service)) for route in routes)
        return [
            Reason("gateway", f"the gateway of {r.name} {fault}") for r, fault in faults if fault
        ]

    async def await_tokens(self) -> None:
        """Wait a little, until a gateway that asks for tokens knows of the latest change."""
        is_used = any(route.port for route in self.routing.routes.values())
        if is_used and not ip_address(self._gateway_host).is_loopback and self._tend_gateway():
            await self._gateway.await_routes(self.routing.version)

    def dismiss_gateway(self) -> None:
        self._gateway.dismiss()

    def url_of(self, port: int, protocol: str) -> str:
        """Of a service, at the gateway."""
        host = ip_address(self._gateway_host)
        if host.is_unspecified:
            host = ip_address("127.0.0.1" if host.version == 4 else "::1")
        return f"{protocol}://{host if host.version == 4 else f'[{host}]'}:{port}"

    def routes(self) -> Routes:
        every = min(1.0, self._sample_every / 2)
        routing = self.routing
        return Routes(routing.version, every, list(routing.routes.values()), routing.callers)

    def reported(self, report: TrafficReport) -> None:
        self._gateway.reported(report)
        for each in report.services:
            if not (route := self.routing.routes.get(each.service)):
                continue
            self._samplers[each.service].add(each, report.seconds)
            if each.waiting and not route.endpoints:
                self._sample_soon(each.service)
            if each.fault and each.fault != self.faults.get(each.service):
                _log.error("alert: the gateway of %s %s", route.name, each.fault)
        self.faults = {each.service: each.fault for each in report.services if each.fault}

    def turned_away(self, service: int) -> None:
        """A session has found no place."""
        if sampler := self._samplers.get(service):
            sampler.turned_away += 1
            if not self.routing.routes[service].endpoints:
                self._sample_soon(service)

    def _tend_gateway(self) -> bool:
        try:
            return self._gateway.tend()
        except OSError as error:
            _log.error("cannot start the gateway: %s", error)
            return False

    async def _keep_measuring(self) -> None:
        loop = asyncio.get_running_loop()
        began = loop.time()
        while True:
            # In short naps, since the setting may change.
            while (left := began + self._sample_every - loop.time()) > 0:
                await asyncio.sleep(min(left, until_beat(_TEND_EVERY)))
            began = loop.time()
            try:
                await self.measure()
            except Exception:
                _log.exception("cannot measure the nodes")

    def _changed(self, services: Collection[int]) -> None:
        for service in services:
            route = self.routing.routes.get(service)
            if route and len(route.endpoints) >= _LARGE and service not in self._gathering:
                delay = min(len(route.endpoints) * _GATHERING_FOR_EACH, _LONGEST_GATHERING)
                loop = asyncio.get_running_loop()
                self._gathering[service] = loop.call_later(delay, self._catch_up)
        self._follow([service for service in services if service not in self._gathering])

    def _catch_up(self) -> None:
        gathered, self._gathering = self._gathering, {}
        for timer in gathered.values():
            timer.cancel()
        with suppress(UnavailableError):  # The writer names every service once it is back.
            if gathered:
                self._follow(gathered)

    def _drain(self, stop: Stop) -> None:
        self._catch_up()
        self._gateway.drain(stop)

    def _follow(self, services: Collection[int]) -> None:
        core = self._writer.core
        self._sample_every = core.configuration.settings.sample_every
        self.routing.follow_access(self._writer.access)
        found = {status.record.id: status for status in self.routing.refresh(core, services)}
        for service in services:
            self._probes.follow(service, found.get(service))
            if service not in self.routing.routes:
                self._samplers.pop(service, None)
            elif service not in self._samplers:
                self._samplers[service] = Sampler()

    def _sample_soon(self, service: int) -> None:
        if service not in self._sampling:
            task = self._sampling[service] = asyncio.create_task(self._sample(service))
            task.add_done_callback(lambda _: self._sampling.pop(service))

    async def _sample(self, service: int) -> None:
        with suppress(UnavailableError):
            status, sampler = self._writer.core.service(service), self._samplers.get(service)
            patience = max(1.0, self._sample_every)
            if (
                status
                and sampler
                and (sample := await sampler.sample(status, self._nodes, patience))
            ):
                self._writer.tell(sample)
