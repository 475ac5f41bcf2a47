"""`/healthz` and `/readyz`, for a kubelet's probes and for load balancers.

Neither depends on the platform or the database. A restart would not bring those back, and taking
the server out of its Service would cut off a gateway that still works.
"""

import asyncio
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

STANDING_BY = "standing by"

_PATHS = ("/healthz", "/readyz")
_STUCK_AFTER = 120.0  # Far longer than any batch takes.


class Health:
    """Whether this server is alive and ready, also before the API is up."""

    def __init__(self) -> None:
        self._why_unready = "starting"
        self._loop: asyncio.AbstractEventLoop | None = None  # A start may take any time.
        self._pinged_at: float | None = None  # Until the event loop has answered.

    def ready(self) -> None:
        """Call it inside the event loop."""
        self._why_unready, self._loop = "", asyncio.get_running_loop()

    def unready(self, why: str) -> None:
        self._why_unready = why

    def in_front_of(self, app: ASGIApp) -> ASGIApp:
        """The API with the two paths, which need neither a token nor one of the server's names."""

        async def both(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["path"] in _PATHS:
                status, text = self._answer(scope["path"])
                await PlainTextResponse(text, status)(scope, receive, send)
            else:
                await app(scope, receive, send)

        return both

    @contextmanager
    def served_at(self, listener: socket.socket) -> Iterator[None]:
        """From a thread, so that it answers in a migration or a long batch, and on a standby."""
        answer = self._answer

        class Handler(BaseHTTPRequestHandler):
            timeout = 5

            def do_GET(self) -> None:
                status, text = answer(*self.path.split("?", 1))
                self.send_response(status)
                self.send_header("Content-Type", "text/plain")
                self.end_headers()
                self.wfile.write(text.encode())

            def log_message(self, *_: object, **__: object) -> None:
                pass

        class Server(ThreadingHTTPServer):
            def handle_error(self, *_: object) -> None:
                """A prober that hangs up early is no news."""

        with Server(listener.getsockname(), Handler, bind_and_activate=False) as server:
            server.socket.close()
            server.socket = listener
            listener.listen()
            threading.Thread(target=server.serve_forever, daemon=True).start()
            try:
                yield
            finally:
                server.shutdown()

    def _answer(self, path: str, query: str = "") -> tuple[int, str]:
        if path not in _PATHS:
            return 404, "not found\n"
        fault = self._why_unready if path == "/readyz" else "stuck" * self._is_stuck()
        if fault == STANDING_BY and query == "standby=ok":
            fault = ""
        return 503 if fault else 200, f"{fault or 'ok'}\n"

    def _is_stuck(self) -> bool:
        """Each probe pings the event loop, which spares an idle server a timer."""
        if (pinged_at := self._pinged_at) is not None:
            return time.monotonic() - pinged_at > _STUCK_AFTER
        if self._loop:
            self._pinged_at = time.monotonic()
            with suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(setattr, self, "_pinged_at", None)
        return False
