"""Keeping a gateway running, and holding a replica's stop until the gateway has done with it."""

import asyncio
import fcntl
import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil

from tidecell.backends.tasks import Tasks
from tidecell.messages.actions import Stop
from tidecell.messages.traffic import TrafficReport
from tidecell.server.services.routing import Routing

_LEAST_LEFT = 0.2  # Of the grace, for the replica itself.
_TIME_TO_START = 10.0
# A gateway outlives its server. Raise this when one of an earlier release must not go on serving.
_PROTOCOL = "2"


def dismiss_gateway(folder: Path, unless: list[str] | None = None) -> None:
    """End the folder's gateway, unless its command ends with those arguments."""
    path = folder / "gateway.lock"
    with suppress(OSError, ValueError, psutil.Error), path.open() as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            gateway = psutil.Process(int(lock.read()))
            if not unless or gateway.cmdline()[-len(unless) :] != unless:
                gateway.terminate()
                # It frees its ports at once, but holds the lock until its last request has ended.
                path.unlink()


class GatewayLink:
    """The server's side of the gateway's process."""

    def __init__(
        self, folder: Path, host: str, routing: Routing, stop: Callable[[Stop], None]
    ) -> None:
        self._arguments = [host, _PROTOCOL]
        self._has_checked = False
        self._folder = folder
        self._routing = routing
        self._stop = stop
        self._process: subprocess.Popen[bytes] | None = None
        self._report = TrafficReport(0, 0.0, [], [])
        self._reported = asyncio.Event()
        self._tasks = Tasks()
        self._drains: dict[str, asyncio.Task[None]] = {}

    def tend(self) -> bool:
        """Start a gateway if one is needed and none runs. Returns whether one runs."""
        if self._process and self._process.poll() is not None:
            self._process = None
        if not self._has_checked:
            self._has_checked = True
            dismiss_gateway(self._folder, unless=self._arguments)
        needed = any(route.port for route in self._routing.routes.values())
        path = self._folder / "gateway.lock"
        if not (needed or path.exists()):
            return False
        with path.open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
            lock.truncate(0)
            if needed:
                # It inherits the lock, which is thus held for just as long as it lives.
                self._process = self._spawn(lock.fileno())
                lock.write(f"{self._process.pid}\n")
        return needed

    def reported(self, report: TrafficReport) -> None:
        self._report = report
        self._reported.set()
        self._reported = asyncio.Event()

    async def await_routes(self, version: int) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_TIME_TO_START):
                while self._report.version < version:
                    await self._reported.wait()

    def drain(self, stop: Stop) -> None:
        """Call it once the routes no longer have the replica."""
        if stop.attempt not in self._drains:
            task = self._tasks.start(self._drain(stop, self._routing.version))
            self._drains[stop.attempt] = task
            task.add_done_callback(lambda _: self._drains.pop(stop.attempt))

    def close(self) -> None:
        for task in self._drains.values():
            task.cancel()

    def dismiss(self) -> None:
        """End the gateway, since another server now makes the routes."""
        dismiss_gateway(self._folder)

    async def _drain(self, stop: Stop, version: int) -> None:
        loop = asyncio.get_running_loop()
        began = loop.time()
        with suppress(TimeoutError, OSError):  # With the second, no gateway could be started.
            async with asyncio.timeout(stop.grace - _LEAST_LEFT * min(stop.grace, stop.own_grace)):
                await asyncio.sleep(stop.drain or 0.0)
                while self._may_use(stop.attempt, version) and self.tend():
                    with suppress(TimeoutError):
                        async with asyncio.timeout(1):
                            await self._reported.wait()
        left = max(0.0, stop.grace - (loop.time() - began))
        self._stop(replace(stop, grace=min(left, stop.own_grace)))

    def _may_use(self, attempt: str, version: int) -> bool:
        return self._report.version < version or attempt in self._report.in_use

    def _spawn(self, lock: int) -> subprocess.Popen[bytes]:
        with (self._folder / "gateway.log").open("ab") as log:
            return subprocess.Popen(
                [sys.executable, "-P", "-m", "tidecell.gateway", self._folder, *self._arguments],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={k: v for k, v in os.environ.items() if not k.startswith("TIDECELL_")},
                pass_fds=(lock,),
                start_new_session=True,
            )
