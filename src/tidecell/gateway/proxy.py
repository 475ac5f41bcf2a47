"""Passing one service's requests to its replicas, and their answers back as they come."""

import asyncio
from collections.abc import AsyncIterator
from time import monotonic

import aiohttp
from aiohttp import hdrs, web
from multidict import CIMultiDict, CIMultiDictProxy
from yarl import URL

from tidecell.gateway.balancer import Balancer, OverloadedError, Target
from tidecell.gateway.guard import Guard

LONGEST_LINE = 2**16  # Of a header or a request.

_HOP_BY_HOP = (
    *("Connection", "Keep-Alive", "Proxy-Authenticate", "Proxy-Authorization", "Proxy-Connection"),
    *("TE", "Trailer", "Transfer-Encoding", "Upgrade", "Expect"),
)
_NOT_ADDED = (hdrs.ACCEPT, hdrs.ACCEPT_ENCODING, hdrs.USER_AGENT, hdrs.CONTENT_TYPE)
_IDEMPOTENT = frozenset({"GET", "HEAD", "OPTIONS", "PUT", "DELETE"})
_TRIES = 3
_SMALL_REQUEST = 2**20  # These are read whole, so that they can be sent again.
_SMALL_LIMIT = 32 * 2**20  # So is every request to a service whose `max_body` is at most this.

_Body = bytes | AsyncIterator[bytes] | None


class _TooLargeError(Exception):
    pass


def new_session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        # Shorter than servers keep an idle connection, so none closes one just as it is reused.
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=1),
        timeout=aiohttp.ClientTimeout(total=None),
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
        max_field_size=LONGEST_LINE,
        skip_auto_headers=_NOT_ADDED,
    )


class Proxy:
    """The handler of one service's requests."""

    def __init__(self, balancer: Balancer, guard: Guard, session: aiohttp.ClientSession) -> None:
        self._balancer = balancer
        self._guard = guard
        self._session = session

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        # Before it is counted, so that a stranger's request scales and wakes nothing.
        if (refusal := self._guard.refusal(request, self._balancer.route)) is not None:
            return refusal
        if not request.raw_path.startswith("/"):
            return self._refusal(400, "the target of a request must be a path")
        if request.headers.get(hdrs.UPGRADE, "").lower() == "websocket":
            return self._refusal(501, "the gateway does not carry WebSockets")
        tally = self._balancer.tally
        tally.step(1)
        try:
            return await self._serve(request, monotonic())
        except OverloadedError as error:
            return self._refusal(503, str(error), {hdrs.RETRY_AFTER: "1"})
        except _TooLargeError:
            return self._refusal(413, f"a request is at most {self._balancer.route.max_body} bytes")
        finally:
            tally.step(-1)

    async def _serve(self, request: web.BaseRequest, began: float) -> web.StreamResponse:
        balancer, route = self._balancer, self._balancer.route
        body = await self._body_of(request) if request.body_exists else None
        headers = _passed_on(request.headers)
        self._guard.remove_credentials(headers)
        forwarded = [*headers.getall("X-Forwarded-For", ()), request.remote or ""]
        headers["X-Forwarded-For"] = ", ".join(forwarded)
        may_repeat = request.method in _IDEMPOTENT and not isinstance(body, AsyncIterator)
        deadline, tries = asyncio.get_running_loop().time() + route.wait, 0
        while True:
            target = await balancer.acquire(deadline)
            sent = monotonic()
            try:
                return await self._exchange(request, target, headers, body, began)
            except aiohttp.ClientConnectorError:
                # Nothing was sent, so any request may go again.
                target.tally.meter.errors += 1
                balancer.sideline(target)
            except (aiohttp.ClientError, TimeoutError) as error:
                if isinstance(error.__cause__, _TooLargeError):
                    raise _TooLargeError from None
                target.tally.answered(sent, failed=True)
                late, tries = isinstance(error, TimeoutError), tries + 1
                if late or not may_repeat or tries == _TRIES:
                    balancer.tally.answered(began, failed=True)
                    cause = "did not answer in time" if late else "broke off without an answer"
                    return self._refusal(504 if late else 502, f"a replica {cause}")
                balancer.sideline(target)
            finally:
                balancer.release(target)

    async def _exchange(
        self,
        request: web.BaseRequest,
        target: Target,
        headers: CIMultiDict[str],
        body: _Body,
        began: float,
    ) -> web.StreamResponse:
        """Raises only while nothing has been written to the client."""
        url, sent = URL(target.url + request.raw_path, encoded=True), monotonic()
        async with asyncio.timeout(self._balancer.route.timeout):
            answer = await self._session.request(
                request.method, url, headers=headers, data=body, allow_redirects=False
            )
        async with answer:
            target.tally.answered(sent, answer.status >= 500)
            self._balancer.tally.answered(began, answer.status >= 500)
            head = _passed_on(answer.headers)
            if answer.content.is_eof() and request.method != "HEAD":
                content = await answer.read()
                return web.Response(body=content, status=answer.status, headers=head)
            response = web.StreamResponse(status=answer.status, headers=head)
            try:
                await response.prepare(request)
                async for chunk in answer.content.iter_any():
                    await response.write(chunk)
                await response.write_eof()
            except (aiohttp.ClientError, ConnectionError):
                # A clean end would pass a part of the answer off as all of it.
                target.tally.meter.errors += answer.content.exception() is not None
                if request.transport:
                    request.transport.abort()
            return response

    async def _body_of(self, request: web.BaseRequest) -> _Body:
        limit, length = self._balancer.route.max_body, request.content_length
        if limit is not None and (length or 0) > limit:
            raise _TooLargeError
        if self._balancer.is_full():
            raise OverloadedError("its queue is full")
        if request.headers.get(hdrs.EXPECT, "").lower() == "100-continue" and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        chunks = _counted(request.content, limit)
        small = length is not None and length <= _SMALL_REQUEST
        if small or (limit is not None and limit <= _SMALL_LIMIT):
            return b"".join([chunk async for chunk in chunks])
        return chunks

    def _refusal(
        self, status: int, cause: str, headers: dict[str, str] | None = None
    ) -> web.Response:
        text = f"{self._balancer.route.name}: {cause}\n"
        return web.Response(status=status, text=text, headers=headers)


async def _counted(content: aiohttp.StreamReader, limit: int | None) -> AsyncIterator[bytes]:
    size = 0
    async for chunk in content.iter_any():
        size += len(chunk)
        if limit is not None and size > limit:
            raise _TooLargeError
        yield chunk


def _passed_on(headers: CIMultiDictProxy[str]) -> CIMultiDict[str]:
    kept = headers.copy()
    for name in (*kept.get(hdrs.CONNECTION, "").split(","), *_HOP_BY_HOP):
        kept.popall(name.strip(), None)
    return kept
