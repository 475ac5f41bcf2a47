"""Requests to the API server. lightkube reads the credentials, and aiohttp sends faster than it."""

import asyncio
import ssl
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import aiohttp
import httpx
import msgspec
from lightkube import ConfigError, KubeConfig
from lightkube.config.client_adapter import user_auth, verify_cluster
from lightkube.config.kubeconfig import SingleConfig
from lightkube.config.models import User

from tidecell.backends.mandate import Mandate
from tidecell.specs import InputError

MERGE_PATCH = "application/strategic-merge-patch+json"
PATIENCE = 60.0  # For one answer, and for a server that keeps failing.

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 2.0
_WARMING_UP = 10.0  # A server that has just started forbids all, until it has read its roles.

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


class Status(msgspec.Struct):
    code: int
    message: str = ""


def read_credentials(kubeconfig: Path | None) -> tuple[SingleConfig, ssl.SSLContext]:
    try:
        found = (
            KubeConfig.from_file(kubeconfig) if kubeconfig else KubeConfig.from_service_account()
        ).get()
        assert found
        return found, verify_cluster(found.cluster, found.user or User(), found.abs_file)
    except Exception as error:  # A malformed file raises whatever it happens to trip.
        if not kubeconfig:
            raise InputError("this is no pod with a service account; give --kubeconfig") from None
        cause = error if isinstance(error, ConfigError | OSError) else "it is not a kubeconfig"
        raise InputError(f"cannot use {kubeconfig}: {cause}") from None


class Api:
    """Build it inside the event loop."""

    def __init__(self, kubeconfig: Path | None, mandate: Mandate | None = None) -> None:
        self.mandate = mandate or Mandate()
        self._config, self._tls = read_credentials(kubeconfig)
        self.url = self._config.cluster.server.rstrip("/")
        self._session: aiohttp.ClientSession | None = None
        self._headers: dict[str, str] | None = None
        self._signing_in = asyncio.Lock()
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
        self._session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=self._tls, limit=0),
            cookie_jar=aiohttp.DummyCookieJar(),
            read_bufsize=2**20,
        )
        try:
            headers = {"Content-Type": kind} | (self._headers or await self._sign_in())
            if method != "GET":
                await self.mandate.holds()
            async with self._session.request(
                method,
                self.url + path,
                params=query,
                data=None if body is None else msgspec.json.encode(body),
                headers=headers,
                timeout=aiohttp.ClientTimeout(sock_connect=10, sock_read=silence),
                allow_redirects=False,
            ) as answer:
                if answer.status == 401:
                    self._headers = None  # Tokens expire.
                if answer.status >= 300:
                    refusal = _error_of(answer.status, await answer.read())
                    refusal.may_pass |= answer.status == 403 and time.monotonic() < self._warm_at
                    raise refusal
                yield answer.content
        except (aiohttp.ClientError, ConfigError, TimeoutError) as error:
            self._warm_at = time.monotonic() + _WARMING_UP
            raise UnreachableError(str(error) or "it did not answer in time") from None

    async def _sign_in(self) -> dict[str, str]:
        async with self._signing_in:
            if self._headers is None:
                headers = {"User-Agent": "tidecell"}
                if auth := user_auth(self._config.user):
                    blank: Any = httpx.Request("GET", self.url)
                    try:
                        signed = await anext(auth.async_auth_flow(blank))
                    except OSError as error:
                        raise ConfigError(f"cannot get a token: {error}") from None
                    headers["Authorization"] = signed.headers["Authorization"]
                self._headers = headers
            return self._headers


def _error_of(code: int, body: bytes) -> ApiError:
    with suppress(msgspec.DecodeError):
        return ApiError(code, msgspec.json.decode(body, type=Status).message)
    # Flow control answers in plain text, unlike a disruption budget.
    return ApiError(code, body[:200].decode(errors="replace").strip(), is_busy=code == 429)
