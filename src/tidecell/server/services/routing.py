"""The name service as balancers read it: every service's ready endpoints, and their weights."""

import asyncio
import time
from collections.abc import Iterable
from contextlib import suppress

from tidecell.control import Core
from tidecell.messages.access import Access
from tidecell.messages.status import ServiceStatus
from tidecell.messages.traffic import Caller, Endpoint, Route

_LONGEST_POLL = 5.0


class Routing:
    """The latest routes, and those who wait for them to change."""

    def __init__(self) -> None:
        # From the clock, so that a later server's versions are later too.
        self.version = time.time_ns() // 1000
        self.routes: dict[int, Route] = {}
        self.callers: dict[str, Caller] = {}
        self.is_closing = False
        self._access: Access | None = None
        self._changed = asyncio.Event()

    def refresh(self, core: Core, services: Iterable[int]) -> list[ServiceStatus]:
        """Returns the status of those that are still there."""
        before, found = dict(self.routes), []
        for id_ in services:
            status = core.service(id_)
            found += [status] if status else []
            if status and not status.record.deleted:
                self.routes[id_] = _route(status)
            else:
                self.routes.pop(id_, None)
        if self.routes != before:
            self.version += 1
            self._wake()
        return found

    def follow_access(self, access: Access) -> None:
        """Any change to users or tokens replaces `access`, so most calls do nothing."""
        if access is self._access:
            return
        self._access = access
        callers = {
            digest: Caller(access.users[token.user].tenant, token.expires_at)
            for digest, token in access.tokens.items()
        }
        if callers != self.callers:
            self.callers = callers
            self.version += 1
            self._wake()

    async def await_change(self, known: int) -> None:
        if known == self.version and not self.is_closing:
            with suppress(TimeoutError):
                async with asyncio.timeout(_LONGEST_POLL):
                    await self._changed.wait()

    def close(self) -> None:
        self.is_closing = True
        self._wake()

    def _wake(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()


def _route(status: ServiceStatus) -> Route:
    service = status.service
    return Route(
        service=status.record.id,
        name=service.key,
        host=service.host,
        port=status.record.port,
        concurrency=service.concurrency,
        queue=service.queue,
        wait=service.timeout + service.warmup + service.start_timeout * (not service.replicas.low),
        timeout=service.timeout,
        max_body=service.max_body,
        endpoints=[
            Endpoint(each.attempt, each.replica, each.version, each.address, each.weight)
            for each in ([] if service.adopt else status.members)
            if each.weight and each.attempt and each.address
        ],
        public=service.public,
        protocol=status.record.protocol,
        sticky=service.sticky,
    )
