"""A gateway in the test's own event loop, with one service."""

import asyncio
from dataclasses import replace
from hashlib import sha256

from aiohttp import web

from tests.live import free_port
from tidecell.gateway.gateway import Gateway
from tidecell.messages.traffic import Caller, Endpoint, Route, Routes


class Rig:
    def __init__(self, stack, client):
        self.gateway, self.client, self.stack = Gateway("127.0.0.1"), client, stack
        self._route = Route(1, "a/bots", "bots.a", free_port(), 100, 100, 30, 30, None, [])
        self.address = f"127.0.0.1:{self._route.port}"
        self.url = f"http://{self.address}"
        self._callers = {}

    def ask_for_tokens(self, **tenants):
        """As it does beyond loopback. Each keyword is a token."""
        self.gateway._guard._asks_for_tokens = True
        for token, tenant in tenants.items():
            self._callers[sha256(token.encode()).hexdigest()] = Caller(tenant, None)

    def traffic(self):
        return self.gateway.report().services[0]

    async def replica(self, handler):
        http = web.Server(handler, auto_decompress=False)
        listener = await asyncio.get_running_loop().create_server(http, "127.0.0.1", 0)
        self.stack.callback(listener.close)
        self.stack.push_async_callback(http.shutdown, 0.1)
        return f"127.0.0.1:{listener.sockets[0].getsockname()[1]}"

    async def route(self, *addresses, weights=None, **fields):
        endpoints = [Endpoint(a, 0, None, a, weights[a] if weights else 1) for a in addresses]
        self._route = replace(self._route, endpoints=endpoints, **fields)
        await self.gateway.route(Routes(1, 1, [self._route], self._callers))

    async def status(self, method="GET", **options):
        async with self.client.request(method, self.url, **options) as answer:
            await answer.read()
            return answer.status
