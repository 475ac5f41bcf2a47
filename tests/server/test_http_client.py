"""What the server's own requests send, and what they take from an answer."""

import asyncio
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tidecell.server.services.probes import Probes
from tidecell.server.services.scraping import MAX_PAGE_BYTES, UnreadableError, read_page
from tidecell.server.tasks.webhooks import _proxy_for
from tidecell.specs import Service

SERVICE = Service(name="bots", metrics={"requests": "hits"})


class Replica(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        if self.path == "/silent":
            self.rfile.read()
            return
        here = f"localhost:{self.server.server_port}"
        moves = {"/moved": "/metrics", "/away": f"http://{here}/metrics", "/loop": "/loop"}
        self.send_response(307 if self.path in moves else 500 if self.path == "/broken" else 200)
        self.send_header("Location", moves.get(self.path, "/"))
        self.send_header("Content-Security-Policy", "x" * 20_000)
        self.end_headers()
        self.wfile.write(b"hits 7\n" + b"\n" * MAX_PAGE_BYTES * (self.path == "/huge"))


@pytest.fixture
def replica(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Replica) as server:
        server.asked, server.address = [], f"127.0.0.1:{server.server_port}"
        # A request that went through the proxy would arrive with the whole URL as its path.
        monkeypatch.setenv("http_proxy", f"http://{server.address}")
        monkeypatch.setenv("no_proxy", "")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("asked", [["/m?sig=%2F"], ["/moved", "/metrics"]])
def test_a_page_is_read_directly_and_followed_on_its_own_replica(replica, asked):
    reading = asyncio.run(read_page(f"http://{replica.address}{asked[0]}", SERVICE, 60))
    assert (reading.requests, replica.asked) == (7, asked)


@pytest.mark.parametrize(
    ("path", "why"),
    [
        ("/away", "redirects to another address"),
        ("/loop", "keeps redirecting"),
        ("/broken", "status 500"),
        ("/huge", "larger than 4Mi"),
    ],
)
def test_a_page_that_cannot_be_read_says_why(replica, path, why):
    with pytest.raises(UnreadableError, match=why):
        asyncio.run(read_page(f"http://{replica.address}{path}", SERVICE, 60))
    assert set(replica.asked) == {path}


def test_a_page_that_never_comes_is_given_up(replica):
    with pytest.raises(UnreadableError, match="no answer"):
        asyncio.run(read_page(f"http://{replica.address}/silent", SERVICE, 0.05))


@pytest.mark.parametrize(("path", "answers"), [("/", True), ("/moved", True), ("/broken", False)])
def test_a_probe_follows_no_redirect(replica, path, answers):
    assert asyncio.run(Probes(print)._answers(replica.address, path)) is answers
    assert replica.asked == [path]


def test_a_webhook_goes_through_the_environments_proxy(monkeypatch):
    for name, value in {"https": "tls:3128", "http": "", "all": "http://any", "no": "own"}.items():
        monkeypatch.setenv(f"{name}_proxy", value)
    urls = "https://far/a", "http://far/a", "https://me:secret@own:8443/a"
    assert list(map(_proxy_for, urls)) == ["http://tls:3128", "http://any", None]
