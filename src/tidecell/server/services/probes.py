"""Asking each replica of a service whether it answers."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress

from tidecell.messages.inputs import Probed
from tidecell.messages.status import ServiceStatus
from tidecell.messages.traffic import host_and_port
from tidecell.server.http_client import FAILURES, request
from tidecell.server.services.protocol_probes import grpc_serves, udp_listens

_EVERY = 5.0
_PATIENCE = 5.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.01, 1.0  # While it does not answer.
_MISSES = 2

_log = logging.getLogger(__name__)


class Probes:
    """One task for each replica that is being probed."""

    def __init__(self, tell: Callable[[Probed], None]) -> None:
        self._tell = tell
        self._tasks: dict[int, dict[str, asyncio.Task[None]]] = {}

    def follow(self, service: int, status: ServiceStatus | None) -> None:
        """Probe just those of the service's replicas that run."""
        old, new = self._tasks.pop(service, {}), {}
        probes = {r.number: r.service.probe for r in status.record.revisions} if status else {}
        # A Deployment's kubelets probe its pods, and the back end tells what they find.
        for each in status.members if status and not status.service.deployment else ():
            if each.attempt and each.address and each.state != "draining":
                if each.attempt not in old:
                    watch = self._watch(each.attempt, each.address, probes[each.revision])
                    old[each.attempt] = asyncio.create_task(watch)
                new[each.attempt] = old.pop(each.attempt)
        for task in old.values():
            task.cancel()
        if new:
            self._tasks[service] = new

    def close(self) -> None:
        for service in list(self._tasks):
            self.follow(service, None)

    async def _watch(self, attempt: str, address: str, probe: str) -> None:
        told, misses, pause = None, 0, _FIRST_PAUSE
        while True:
            try:
                answers = await self._answers(address, probe)
            except Exception:
                answers = False
                if not misses:
                    _log.exception("cannot probe attempt %s", attempt)
            misses = 0 if answers else misses + 1
            if answers != told and (answers or misses >= _MISSES):
                self._tell(Probed(attempt, told := answers))
            pause = _LONGEST_PAUSE if answers else min(pause * 1.1, _LONGEST_PAUSE)
            await asyncio.sleep(_EVERY if answers else pause)

    async def _answers(self, address: str, probe: str) -> bool:
        if probe == "none":
            return True
        with suppress(*FAILURES):
            async with asyncio.timeout(_PATIENCE):
                if probe == "grpc":
                    return await grpc_serves(address)
                if probe == "udp":
                    return await udp_listens(address)
                if probe != "tcp":
                    async with request("GET", f"http://{address}{probe}") as answer:
                        return answer.status < 400
                (await asyncio.open_connection(*host_and_port(address)))[1].close()
                return True
        return False
