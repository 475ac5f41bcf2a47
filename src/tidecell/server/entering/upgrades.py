"""WebSockets as the answers of ordinary routes, so that one set of rules guards both."""

from collections.abc import Awaitable, Callable

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocket

_SOCKET = "tidecell.websocket"


def with_upgrades(app: ASGIApp) -> ASGIApp:
    """The app sees a handshake as the GET that it is. Any answer but an `Upgrade` declines it."""

    async def upgrading(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "websocket":
            return await app(scope, receive, send)
        socket, unread = WebSocket(scope, receive, send), [{"type": "http.request"}]

        async def receive_as_http() -> Message:
            if unread:
                return unread.pop()
            while (await receive())["type"] != "websocket.disconnect":
                continue
            return {"type": "http.disconnect"}

        async def decline(message: Message) -> None:
            await send({**message, "type": f"websocket.{message['type']}"})

        scheme = "https" if scope["scheme"] == "wss" else "http"
        request = {"type": "http", "method": "GET", "scheme": scheme, "extensions": {}}
        return await app({**scope, **request, _SOCKET: socket}, receive_as_http, decline)

    return upgrading


def asks_for_upgrade(request: Request) -> bool:
    return _SOCKET in request.scope


class Upgrade(Response):
    """The answer that accepts a handshake, and then talks on the WebSocket."""

    def __init__(self, talk: Callable[[WebSocket], Awaitable[None]]) -> None:
        super().__init__()
        self._talk = talk

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await scope[_SOCKET].accept()
        await self._talk(scope[_SOCKET])
