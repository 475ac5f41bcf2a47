"""Passing one service's requests to its replicas, and their answers back as they come."""

import asyncio
import logging
from collections.abc import AsyncIterator
from time import monotonic

import aiohttp
from aiohttp import hdrs, web
from aiohttp.http import HttpProcessingError
from multidict import CIMultiDict, CIMultiDictProxy
from yarl import URL

from tidecell.gateway import websockets
from tidecell.gateway.balancer import Balancer, OverloadedError, Target
from tidecell.gateway.frontend import CONNECT_PATIENCE, LAST_REQUESTS, StreamFrontend
from tidecell.gateway.guard import Guard
from tidecell.messages.traffic import CHALLENGE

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

_log = logging.getLogger(__name__)
# The error for a malformed request quotes it, with whatever secrets it holds.
_log.addFilter(
    lambda told: not (told.exc_info and isinstance(told.exc_info[1], HttpProcessingError))
)


class _TooLargeError(Exception):
    pass


def _new_session(*middlewares: aiohttp.ClientMiddlewareType) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        # Shorter than servers keep an idle connection, so none closes one just as it is reused.
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=1),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_PATIENCE),
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
        max_field_size=LONGEST_LINE,
        skip_auto_headers=_NOT_ADDED,
        middlewares=middlewares,
    )


class HttpFrontend(StreamFrontend):
    """A WebSocket counts as one request, which is in flight until it closes."""

    def __init__(self, balancer: Balancer, guard: Guard) -> None:
        super().__init__(balancer)
        self._guard = guard
        self._session = _new_session()
        self._socket_session = _new_session(websockets.watch_handshake)
        self._http = web.Server(
            self.handle,
            handler_cancellation=True,
            access_log=None,
            logger=_log,
            max_line_size=LONGEST_LINE,
            max_field_size=LONGEST_LINE,
            auto_decompress=False,
        )

    async def finish(self) -> None:
        self._http.pre_shutdown()
        await self._http.shutdown(LAST_REQUESTS)
        await self._session.close()
        await self._socket_session.close()

    def _accept(self) -> asyncio.BaseProtocol:
        return self._http()

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        # Before it is counted, so that a stranger's request scales and wakes nothing.
        if refusal := self._guard.refusal(request.headers, self.balancer.route):
            asked = {hdrs.WWW_AUTHENTICATE: CHALLENGE} if refusal.status == 401 else None
            return web.Response(status=refusal.status, text=f"{refusal.text}\n", headers=asked)
        if not request.raw_path.startswith("/"):
            return self._refusal(400, "the target of a request must be a path")
        if websockets.is_asked_for(request) and not websockets.is_well_formed(request):
            return self._refusal(400, "that is not a WebSocket's handshake")
        tally = self.balancer.tally
        tally.step(1)
        try:
            return await self._serve(request, monotonic())
        except OverloadedError as error:
            return self._refusal(503, str(error), {hdrs.RETRY_AFTER: "1"})
        except _TooLargeError:
            return self._refusal(413, f"a request is at most {self.balancer.route.max_body} bytes")
        finally:
            tally.step(-1)

    async def _serve(self, request: web.BaseRequest, began: float) -> web.StreamResponse:
        balancer, route = self.balancer, self.balancer.route
        body = await self._body_of(request) if request.body_exists else None
        headers = _passed_on(request.headers)
        self._guard.remove_credentials(headers)
        forwarded = [*headers.getall("X-Forwarded-For", ()), request.remote or ""]
        headers["X-Forwarded-For"] = ", ".join(forwarded)
        may_repeat = request.method in _IDEMPOTENT and not isinstance(body, AsyncIterator)
        deadline, tries = asyncio.get_running_loop().time() + route.wait, 0
        while True:
            target = await balancer.acquire(deadline, balancer.key_in(request.headers))
            sent = monotonic()
            try:
                return await self._exchange(request, target, headers, body, began)
            except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError):
                # Nothing was sent, so any request may go again.
                balancer.could_not_reach(target, deadline)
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
        url, sent = URL(f"http://{target.address}{request.raw_path}", encoded=True), monotonic()
        if websockets.is_asked_for(request):
            return await self._upgrade(request, target, url, headers, began)
        async with asyncio.timeout(self.balancer.route.timeout):
            answer = await self._session.request(
                request.method, url, headers=headers, data=body, allow_redirects=False
            )
        async with answer:
            target.tally.answered(sent, answer.status >= 500)
            self.balancer.tally.answered(began, answer.status >= 500)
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

    async def _upgrade(
        self,
        request: web.BaseRequest,
        target: Target,
        url: URL,
        headers: CIMultiDict[str],
        began: float,
    ) -> web.StreamResponse:
        """Raises only while nothing has been written to the client."""
        route, sent = self.balancer.route, monotonic()
        largest = websockets.LARGEST_MESSAGE if route.max_body is None else route.max_body
        try:
            async with asyncio.timeout(route.timeout):
                socket, head = await websockets.connect(self._socket_session, url, headers, largest)
        except websockets.DeclinedError as answer:
            target.tally.answered(sent, answer.status >= 500)
            self.balancer.tally.answered(began, answer.status >= 500)
            kept = _passed_on(answer.headers)
            kept.popall(hdrs.CONTENT_LENGTH, None)
            return web.Response(body=answer.body, status=answer.status, headers=kept)
        target.tally.answered(sent, failed=False)
        self.balancer.tally.answered(began, failed=False)
        return await websockets.relay(request, socket, _passed_on(head), largest)

    async def _body_of(self, request: web.BaseRequest) -> _Body:
        limit, length = self.balancer.route.max_body, request.content_length
        if limit is not None and (length or 0) > limit:
            raise _TooLargeError
        if self.balancer.is_full():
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
        text = f"{self.balancer.route.name}: {cause}\n"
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
