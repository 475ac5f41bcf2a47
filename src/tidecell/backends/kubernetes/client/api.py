"""Requests to the API server."""

import asyncio
import re
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from pathlib import Path
from urllib.parse import urlencode

import aiohttp
import msgspec

from tidecell.backends.kubernetes.client.credentials import CredentialError, Credentials
from tidecell.backends.leader_guard import LeaderGuard

MERGE_PATCH = "application/strategic-merge-patch+json"
PATIENCE = 60.0  # For one answer, and for a server that keeps failing.

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 2.0
_WARMING_UP = 10.0  # A server that has just started forbids all, until it has read its roles.
_RESOURCE = re.compile(r"(?:/apis?(?:/[^/]+)?/v[0-9][^/]*)?(?:/namespaces/[^/]+(?=/))?/([^/]*)")

Query = Mapping[str, str | int]


class ApiError(Exception):
    """The API server said no."""

    def __init__(self, code: int, message: str, is_busy: bool = False) -> None:
        super().__init__(message)
        self.code = code
        # A pod under two budgets can never be evicted, which is told as a server's error.
        is_fault = code >= 500 and "PodDisruptionBudget" not in message
        # Pods that are made side by side race to update their quota.
        is_race = code == 409 and "on resourcequotas " in message
        self.may_pass = is_busy or is_fault or is_race or code == 401


class UnreachableError(Exception):
    """There was no answer, so the request may or may not have been carried out."""


class _Details(msgspec.Struct, frozen=True, rename="camel"):
    retry_after_seconds: int = 0
    causes: tuple[object, ...] = ()


class Status(msgspec.Struct):
    """The body of an error from the API server."""

    code: int
    message: str = ""
    details: _Details = _Details()


class Api:
    """Build it inside the event loop."""

    def __init__(self, kubeconfig: Path | None, leader_guard: LeaderGuard | None = None) -> None:
        self.leader_guard = leader_guard or LeaderGuard()
        self._credentials = Credentials(kubeconfig)
        self.url = self._credentials.cluster.server.rstrip("/")
        self._session: aiohttp.ClientSession | None = None
        self._retry_at: dict[str, float] = {}  # For each resource, by the server's Retry-After.
        self._warm_at = 0.0

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    async def ask(
        self,
        method: str,
        path: str,
        body: object = None,
        query: Query | None = None,
        kind: str = "application/json",
    ) -> bytes:
        async with self.stream(path, query, PATIENCE, method, body, kind) as answer:
            return await answer.read()

    async def insist(
        self, method: str, path: str, body: object = None, kind: str = "application/json"
    ) -> bytes:
        """Ask until there is a definite answer. Repeating the request must be harmless."""
        pause, give_up_at = _FIRST_PAUSE, time.monotonic() + PATIENCE
        while True:
            try:
                return await self.ask(method, path, body, kind=kind)
            except UnreachableError:
                give_up_at = time.monotonic() + PATIENCE
            except ApiError as error:
                if not error.may_pass or time.monotonic() > give_up_at:
                    raise
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    @asynccontextmanager
    async def stream(
        self,
        path: str,
        query: Query | None,
        silence: float | None,
        method: str = "GET",
        body: object = None,
        kind: str = "application/json",
    ) -> AsyncIterator[aiohttp.StreamReader]:
        """`silence` is how long the server may say nothing."""
        cluster = self._credentials.cluster
        resource = found[1] if (found := _RESOURCE.match(path)) else path
        while (pause := self._retry_at.get(resource, 0.0) - time.monotonic()) > 0:
            await asyncio.sleep(pause)
        try:
            credential = await self._credentials.get()
            if method != "GET":
                await self.leader_guard.holds()
            async with self._opened().request(
                method,
                self.url + path,
                params=query,
                data=None if body is None else msgspec.json.encode(body),
                headers={"Content-Type": kind} | credential.headers,
                ssl=credential.tls,
                server_hostname=cluster.tls_server_name or None,
                timeout=aiohttp.ClientTimeout(sock_connect=10, sock_read=silence),
                allow_redirects=False,
            ) as answer:
                if answer.status == 401:
                    self._credentials.refused(credential)
                if answer.status >= 300:
                    refusal = _error_of(answer.status, await answer.read())
                    refusal.may_pass |= answer.status == 403 and time.monotonic() < self._warm_at
                    after = answer.headers.get("Retry-After", "")
                    if refusal.may_pass and after.isdecimal():
                        self._retry_at[resource] = time.monotonic() + min(float(after), PATIENCE)
                    raise refusal
                yield answer.content
        except (aiohttp.ClientError, CredentialError, TimeoutError) as error:
            self._warm_at = time.monotonic() + _WARMING_UP
            raise UnreachableError(str(error) or "it did not answer in time") from None

    async def upgrade(
        self, path: str, query: list[tuple[str, str]], protocol: str
    ) -> aiohttp.ClientWebSocketResponse:
        """A WebSocket that speaks that subprotocol."""
        cluster = self._credentials.cluster
        try:
            credential = await self._credentials.get()
            await self.leader_guard.holds()
            async with asyncio.timeout(PATIENCE):
                return await self._opened().ws_connect(
                    self.url + path,
                    params=query,
                    protocols=[protocol],
                    headers=credential.headers,
                    ssl=credential.tls,
                    server_hostname=cluster.tls_server_name or None,
                )
        except aiohttp.WSServerHandshakeError as error:
            # Its body cannot be read, but a plain request is refused for most of the same causes.
            try:
                await self.ask("GET", f"{path}?{urlencode(query)}")
            except ApiError as refusal:
                if refusal.code == error.status:
                    raise
            raise ApiError(error.status, f"a WebSocket was answered with {error.status}") from None
        except (aiohttp.ClientError, CredentialError, TimeoutError) as error:
            raise UnreachableError(str(error) or "it did not answer in time") from None

    def _opened(self) -> aiohttp.ClientSession:
        self._session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            headers={"User-Agent": "tidecell"},
            proxy=self._credentials.cluster.proxy_url or None,
            cookie_jar=aiohttp.DummyCookieJar(),
            read_bufsize=2**20,
        )
        return self._session


def _error_of(code: int, body: bytes) -> ApiError:
    try:
        status = msgspec.json.decode(body, type=Status)
    except msgspec.DecodeError:  # Flow control and proxies answer in plain text.
        return ApiError(code, body[:200].decode(errors="replace").strip(), is_busy=code == 429)
    # Of the answers with 429, only that of a server which is busy has a delay and no cause.
    is_busy = code == 429 and bool(status.details.retry_after_seconds) and not status.details.causes
    return ApiError(code, status.message, is_busy)
