"""Serves one Python handler over HTTP: `runner.py HANDLER TIMEOUT`.

It runs in the function's own Python, so it imports only the standard library.
"""

import importlib
import json
import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qsl

_INHERITED = "TIDECELL_RUNNER_SOCKET"
_TEXT = {"Content-Type": "text/plain; charset=utf-8"}

_Answer = tuple[int, dict[str, str], bytes]


class Request:
    """What a handler is given."""

    def __init__(self, exchange: BaseHTTPRequestHandler, body: bytes) -> None:
        self.method, self.headers, self.body = exchange.command, exchange.headers, body
        self.path, _, query = exchange.path.partition("?")
        self.query = dict(parse_qsl(query, keep_blank_values=True))

    def json(self) -> Any:
        try:
            return json.loads(self.body)
        except ValueError as error:
            raise _BadRequestError(f"the body is not JSON: {error}") from None


class _BadRequestError(ValueError):
    pass


class _Server(ThreadingHTTPServer):
    daemon_threads = False  # So that closing waits for the requests in flight.
    handler: Callable[[Request], Any]
    patience: float
    is_stuck = False

    def stop(self, *_: object) -> None:
        threading.Thread(target=self.shutdown).start()


class _Exchange(BaseHTTPRequestHandler):
    server: _Server

    def __getattr__(self, name: str) -> Callable[[], None]:
        if not name.startswith("do_"):
            raise AttributeError(name)
        return self._serve

    def log_message(self, *_: object) -> None:
        pass

    def _serve(self) -> None:
        if "Transfer-Encoding" in self.headers:
            self._answer(411, _TEXT, b"a request needs a Content-Length\n")
            return
        request = Request(self, self.rfile.read(int(self.headers.get("Content-Length", 0))))
        answers: list[_Answer] = []
        call = threading.Thread(target=lambda: answers.append(self._call(request)), daemon=True)
        call.start()
        call.join(self.server.patience)
        if not answers:
            print(f"tidecell: a call ran over {self.server.patience:g}s", file=sys.stderr)
            self.server.is_stuck = True
            self.server.stop()
        self._answer(*answers[0] if answers else (504, _TEXT, b"the function timed out\n"))

    def _call(self, request: Request) -> _Answer:
        try:
            result = self.server.handler(request)
            if hasattr(result, "__await__"):
                result = importlib.import_module("asyncio").run(result)
            return _encoded(result)
        except _BadRequestError as error:
            return 400, _TEXT, f"{error}\n".encode()
        except BaseException:
            traceback.print_exc()
            return 500, _TEXT, b"the function failed; see its log\n"

    def _answer(self, status: int, headers: dict[str, str], body: bytes) -> None:
        self.send_response(status)
        for name, value in {**headers, "Content-Length": str(len(body))}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)


def _encoded(result: Any) -> _Answer:
    status, more = 204 if result is None else 200, []
    if isinstance(result, tuple):
        status, result, *more = result
    if not (isinstance(status, int) and 200 <= status < 600) or len(more) > 1:
        raise TypeError(
            "a tuple is (status, body) or (status, body, headers); return a list as data"
        )
    headers = {str(name).title(): str(value) for each in more for name, value in each.items()}
    if not all(
        f"{name}{value}".isprintable() and f"{name}{value}".isascii()
        for name, value in headers.items()
    ):
        raise ValueError("a header is one line of ASCII")
    if isinstance(result, bytes):
        return status, {"Content-Type": "application/octet-stream", **headers}, result
    if result is None or isinstance(result, str):
        return status, {**_TEXT, **headers}, (result or "").encode()
    return status, {"Content-Type": "application/json", **headers}, json.dumps(result).encode()


def _load(handler: str) -> Any:
    module, _, name = handler.rpartition(":")
    sys.path[0] = os.getcwd()
    if module.endswith(".py"):
        folder, module = os.path.split(os.path.abspath(module[: -len(".py")]))
        sys.path.insert(0, folder)
    return getattr(importlib.import_module(module), name)


def main(handler: str, timeout: str) -> None:
    start, inherited = os.getcwd(), os.environ.pop(_INHERITED, None)
    server = _Server(("", 0), _Exchange, bind_and_activate=False)
    server.handler, server.patience = _load(handler), float(timeout)
    server.socket.close()
    # Only now, since a port that answers is taken to mean that the handler has loaded.
    address = (os.environ["TIDECELL_HOST"], int(os.environ["PORT"]))
    listener = socket.socket(fileno=int(inherited)) if inherited else None
    server.socket = listener or socket.create_server(address, backlog=1024)
    server.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    signal.signal(signal.SIGTERM, server.stop)
    server.serve_forever(0.05)
    kept = os.dup(server.socket.fileno()) if server.is_stuck else None
    server.server_close()
    if kept is not None:
        # A thread cannot be killed. So start afresh, while new requests wait at the same socket.
        os.set_inheritable(kept, True)
        os.chdir(start)
        os.execve(
            sys.executable, [sys.executable, *sys.argv], {**os.environ, _INHERITED: str(kept)}
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
