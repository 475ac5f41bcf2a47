"""Opening a WebSocket to a replica, and passing messages between it and the caller's."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import ContextVar

import aiohttp
from aiohttp import WSCloseCode, WSMsgType, hdrs, web
from multidict import CIMultiDict, CIMultiDictProxy
from yarl import URL

from tidecell.gateway.frontend import keep_alive

LARGEST_MESSAGE = 32 * 2**20  # Unless the service has a `max_body`.

_LONGEST_REFUSAL = 2**16
_HANDSHAKE = (
    *(hdrs.SEC_WEBSOCKET_KEY, hdrs.SEC_WEBSOCKET_VERSION, hdrs.SEC_WEBSOCKET_ACCEPT),
    *(hdrs.SEC_WEBSOCKET_PROTOCOL, hdrs.SEC_WEBSOCKET_EXTENSIONS, hdrs.CONTENT_LENGTH),
)
# aiohttp's client does not give the headers of the answer to a handshake.
_answered: ContextVar[CIMultiDictProxy[str]] = ContextVar("answered")

_Socket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse


class DeclinedError(Exception):
    """The replica answered the handshake as a plain request."""

    def __init__(self, status: int, headers: CIMultiDictProxy[str], body: bytes) -> None:
        self.status, self.headers, self.body = status, headers, body


async def watch_handshake(
    request: aiohttp.ClientRequest,
    send: Callable[[aiohttp.ClientRequest], Awaitable[aiohttp.ClientResponse]],
) -> aiohttp.ClientResponse:
    """A client's middleware. Without it aiohttp would follow a redirect, and drop a refusal."""
    answer = await send(request)
    if answer.status == 101:
        _answered.set(answer.headers)
        return answer
    async with answer:
        try:
            body = await answer.content.readexactly(_LONGEST_REFUSAL)
        except asyncio.IncompleteReadError as short:
            body = short.partial
    raise DeclinedError(answer.status, answer.headers, body)


def is_asked_for(request: web.BaseRequest) -> bool:
    return request.headers.get(hdrs.UPGRADE, "").lower() == "websocket"


def is_well_formed(request: web.BaseRequest) -> bool:
    trial = web.WebSocketResponse(protocols=_offered(request.headers))
    return request.method == "GET" and trial.can_prepare(request).ok


async def connect(
    session: aiohttp.ClientSession, url: URL, headers: CIMultiDict[str], largest: int
) -> tuple[aiohttp.ClientWebSocketResponse, CIMultiDictProxy[str]]:
    """Returns the socket and the headers of the replica's answer. Raises DeclinedError."""
    replica = await session.ws_connect(
        url,
        headers=_without_handshake(headers),
        protocols=_offered(headers),
        autoclose=False,
        autoping=False,
        max_msg_size=largest + 1,
    )
    return replica, _answered.get()


async def relay(
    request: web.BaseRequest,
    replica: aiohttp.ClientWebSocketResponse,
    headers: CIMultiDict[str],
    largest: int,
) -> web.WebSocketResponse:
    """Until either end closes. Pings pass too, so that each end tests the other."""
    caller = web.WebSocketResponse(
        protocols=[replica.protocol] if replica.protocol else [],
        autoclose=False,
        autoping=False,
        compress=False,
        max_msg_size=largest + 1,
    )
    caller.headers.extend(_without_handshake(headers))
    try:
        await caller.prepare(request)
        if request.transport:
            keep_alive(request.transport)
        closing = asyncio.Event()
        async with asyncio.TaskGroup() as group:
            group.create_task(_pass(caller, replica, WSCloseCode.GOING_AWAY, closing))
            await _pass(replica, caller, WSCloseCode.BAD_GATEWAY, closing)
    except ConnectionError:
        pass  # The caller left during the handshake.
    finally:
        await replica.close(code=WSCloseCode.GOING_AWAY)
    return caller


async def _pass(source: _Socket, sink: _Socket, if_broken: int, closing: asyncio.Event) -> None:
    with suppress(ConnectionError):  # The other direction finds that the sink has gone.
        while True:
            message = await source.receive()
            if closing.is_set():
                return  # The other direction is closing both.
            match message.type:
                case WSMsgType.TEXT:
                    await sink.send_str(message.data)
                case WSMsgType.BINARY | WSMsgType.PING | WSMsgType.PONG:
                    await sink.send_frame(message.data, message.type)
                case WSMsgType.CLOSE:
                    closing.set()
                    code, reason = message.data or WSCloseCode.OK, (message.extra or "").encode()
                    await sink.close(code=code, message=reason)
                    await source.close(code=code, message=reason)
                    return
                case _:
                    closing.set()
                    await sink.close(code=if_broken)
                    return


def _offered(headers: CIMultiDict[str] | CIMultiDictProxy[str]) -> list[str]:
    lines = headers.getall(hdrs.SEC_WEBSOCKET_PROTOCOL, ())
    return [name.strip() for line in lines for name in line.split(",") if name.strip()]


def _without_handshake(headers: CIMultiDict[str]) -> CIMultiDict[str]:
    kept = headers.copy()
    for name in _HANDSHAKE:
        kept.popall(name, None)
    return kept
