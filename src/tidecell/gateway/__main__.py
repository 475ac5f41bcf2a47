"""The gateway's process. The server starts it, and it exits once it has nothing to serve."""

import asyncio
import gc
import logging
import resource
import signal
import sys
from contextlib import suppress
from typing import Any

import aiohttp
from pydantic import TypeAdapter

from tidecell.client.state import StateFolder
from tidecell.gateway.gateway import Gateway
from tidecell.messages.traffic import Routes, TrafficReport

_RETRY_AFTER = 0.25
_ROUTES, _REPORT = TypeAdapter(Routes), TypeAdapter(TrafficReport)
_AWAY = (aiohttp.ClientError, OSError)


class Link:
    """While the server is away, the gateway goes on with the last routes that it had."""

    def __init__(self, folder: StateFolder, gateway: Gateway, api: aiohttp.ClientSession) -> None:
        self.stop = asyncio.Event()
        self._folder = folder
        self._gateway = gateway
        self._api = api
        self._report_every = 1.0

    async def watch(self) -> None:
        # With its folder gone, no server could ever tell it to stop.
        while self._folder.path.exists():
            try:
                body = await self._ask("GET", "/routes", params={"after": self._gateway.version})
                owners_token = self._folder.token()
            except _AWAY:
                if self._gateway.is_idle and not self._folder.is_claimed():
                    break
                await asyncio.sleep(_RETRY_AFTER)
                continue
            routes = _ROUTES.validate_json(body)
            self._report_every = routes.report_every
            await self._gateway.route(routes, owners_token)
        self.stop.set()

    async def report(self) -> None:
        gateway = self._gateway
        while not (gateway.version and gateway.is_idle):
            with suppress(TimeoutError):
                async with asyncio.timeout(self._report_every):
                    await gateway.news.wait()
            gateway.news.clear()
            with suppress(*_AWAY):
                await self._ask("POST", "/traffic", data=_REPORT.dump_json(gateway.report()))
        self.stop.set()

    async def _ask(self, method: str, path: str, **options: Any) -> bytes:
        if not (url := self._folder.url()):
            raise ConnectionError("no server is running")
        headers = {"Authorization": f"Bearer {self._folder.token()}"}
        headers["Content-Type"] = "application/json"
        async with self._api.request(
            method, f"{url}/v1{path}", headers=headers, **options
        ) as answer:
            return await answer.read()


async def main(folder: StateFolder, host: str) -> None:
    gateway = Gateway(host)
    async with aiohttp.ClientSession(raise_for_status=True) as api, asyncio.TaskGroup() as group:
        link = Link(folder, gateway, api)
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, link.stop.set)
        tasks = [group.create_task(link.watch()), group.create_task(link.report())]
        # A full collection would walk every imported module, and stall requests while it did.
        gc.freeze()
        await link.stop.wait()
        for task in tasks:
            task.cancel()
    await gateway.close()


if __name__ == "__main__":
    logging.basicConfig(format="%(asctime)s %(message)s")
    # Each connection takes two descriptors, and the usual soft limit is 1,024.
    with suppress(ValueError, OSError):
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    asyncio.run(main(StateFolder(sys.argv[1]), sys.argv[2]))
