import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.live import PATIENCE, eventually
from tests.postgresql import Line
from tidecell import Client, ServerError
from tidecell.client import connection


def post(live, key, body, path="/v1/jobs", headers=None):
    owner = {"Authorization": f"Bearer {(live.state / 'token').read_text().strip()}"}
    return live.http("POST", path, json=body, headers=(headers or owner) | {"Idempotency-Key": key})


@contextmanager
def losing_answers(live, fate):
    """A client behind a proxy. `fate` is called for each POST that the server has answered.

    It returns None to pass the answer on, 0 to hang up, or a status to give in its place.
    """

    class Proxy(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            answer = live.http(self.command, self.path, content=body, headers=dict(self.headers))
            status = fate() if self.command == "POST" else None
            if status != 0:
                self.send_response(status or answer.status_code)
                self.end_headers()
                self.wfile.write(b"" if status else answer.content)

        do_GET = do_POST  # noqa: N815

    with HTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()
        token = (live.state / "token").read_text()
        with Client(f"http://127.0.0.1:{proxy.server_port}", token) as client:
            yield client
        proxy.shutdown()


@pytest.mark.parametrize("path", ["/v1/jobs", "/v1/apply"])
def test_a_key_does_one_request_once_for_each_user(shared, path):
    def body(command="true", **more):
        job = {"kind": "Job", "name": "once", "command": command}
        return more | ({"job": job} if path == "/v1/jobs" else {"documents": [job]})

    assert post(shared, path, body(dry_run=True), path).is_success
    assert post(shared, path, body(None), path).status_code == 400
    with ThreadPoolExecutor() as pool:
        (first,) = set(pool.map(lambda _: post(shared, path, body(), path).text, range(4)))
    job = shared.finished("once")
    assert post(shared, path, body(), path).text == first
    refusal = post(shared, path, body("false"), path)
    assert (refusal.status_code, refusal.json()["code"]) == (422, "key_reused")
    assert post(shared, "k" * 256, body(), path).status_code == 400
    assert shared.client.jobs()[-1] == job

    other = shared.user("admin", role="admin").headers
    assert post(shared, path, body(), path, other).json()["documents"][0]["id"] == job["id"] + 1
    shared.finished("once")


def test_a_client_asks_again_through_lost_answers_and_a_restart(live, database):
    live.env |= {"TIDECELL_DATABASE": database} if database else {}
    fates = [None, 502, 0]

    def fate():
        if fates[-1] == 0:
            live.finished("once")
            live.down(signal.SIGKILL)
            live.up()
        return fates.pop()

    with losing_answers(live.up(), fate) as client:
        receipt = client.submit("echo ran >> ran", name="once", workdir=live.folder)
    assert (fates, [job["id"] for job in live.client.jobs()]) == ([], [receipt["id"]])
    assert (live.folder / "ran").read_text() == "ran\n"


def test_a_client_that_never_gets_its_answer_says_so(shared, monkeypatch):
    monkeypatch.setattr(connection, "_RETRY_FOR", 0.0)
    with losing_answers(shared, lambda: 0) as client, pytest.raises(ServerError, match="may have"):
        client.apply(shared.write("{kind: Job, name: unsure, command: 'true'}"))
    assert [job["name"] for job in shared.client.jobs()].count("unsure") == 1


def test_run_outlasts_a_commit_that_the_database_never_confirmed(live, postgresql):
    line = Line(postgresql, postgresql.new_database())
    live.up("--database", line.url)
    line.cuts_after_commit_of = b"INSERT INTO answers"
    run = live.spawn("run", "--", "echo", "ran")
    out, err = run.communicate(timeout=PATIENCE)
    assert (run.returncode, out, len(live.client.jobs())) == (0, "ran\n", 1)
    assert "asking again" in err
    eventually(lambda: "alert: the database failed" in live.printed())
    line.close()
