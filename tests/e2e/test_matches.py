"""Players on real replicas, with a matchmaker that uses a real server."""

import json
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import count

import pytest

from tests.live import TWO_TENANTS, eventually
from tests.protocols import OWNER, documents, joined
from tidecell import InputError

# SIGTERM kills it at once, so only Tidecell's patience saves a match.
SERVER = """
import os, socketserver

class Echo(socketserver.StreamRequestHandler):
    def handle(self):
        for _ in self.rfile:
            self.wfile.write(os.environ["TIDECELL_VERSION"].encode() + b"\\n")

address = os.environ["TIDECELL_HOST"], int(os.environ["PORT"])
socketserver.ThreadingTCPServer(address, Echo).serve_forever()
"""


def deploy(live, **fields):
    live.write(SERVER, "match.py")
    defaults = {"command": [sys.executable, "match.py"], "resources": {"cpu": 0.01}, "drain": 0}
    defaults |= {"kind": "Service", "name": "match", "gateway": False, "version": "v1"}
    live.apply(f"kind: Settings\nsample_every: 0.2\n---\n{json.dumps(defaults | fields)}")


def has(live, *states):
    def found():
        return sorted(each["state"] for each in live.client.service("match")["replicas"])

    eventually(lambda: found() == sorted(states))


def join(session):
    with socket.create_connection((session["host"], session["port"]), 30) as connection:
        return connection.makefile("rw")


def move(player):
    print("move", file=player, flush=True)
    return player.readline().strip()


def try_start(client):
    with suppress(InputError):
        return client.start_session("match")


def test_a_match_outlasts_a_scale_down_a_rollout_and_a_killed_server(live):
    fields = {"sessions": {}, "replicas": 3, "rollout": {"step_time": 0}}
    deploy(live.up(), **fields)
    has(live, "ready", "ready", "ready")
    with ThreadPoolExecutor(8) as pool:
        given = list(filter(None, pool.map(try_start, [live.client] * 8)))
    assert len(given) == len({each["port"] for each in given}) == 3
    assert "no free place" in live.cli("session", "start", "match", code=2).stderr
    *others, kept = sorted(given, key=lambda each: each["replica"])
    with join(kept) as player:
        for each in others:
            live.cli("session", "end", each["id"])
        live.client.scale("match", 1)
        has(live, "ready")
        deploy(live, **fields, version="v2")
        has(live, "closing", "ready")
        live.down(signal.SIGKILL)
        assert move(player) == "v1"
        assert live.up().client.sessions("match") == [kept]
        with join(json.loads(live.cli("session", "start", "match", "-o", "json").stdout)) as new:
            assert (move(player), move(new), try_start(live.client)) == ("v1", "v2", None)
        assert kept["id"] in live.cli("session", "list", "match").stdout
        live.client.end_session(kept["id"])
        has(live, "ready")


def test_udp_matches_on_loan_outlast_scaling_a_rollout_a_call_back_and_a_restart(live):
    def apply(**changes):
        fields.update(changes)
        live.apply(documents(["udp"], {"max_loan_grace": 600}, **fields))

    def begin(stack):
        session, number = eventually(lambda: try_start(live.client)), count()
        send = stack.enter_context(joined("udp", f"{session['host']}:{session['port']}"))

        def play():
            server, seen = send().split()
            assert int(seen) == next(number)
            return server.partition("/")[0]

        return session, play

    fields = {"name": "match", "tenant": "lab/a", "resources": {"gpu": 1, "cpu": 0.01}}
    fields |= {"sessions": {"max_length": 600}, "grace": 600, "rollout": {"step_time": 0}}
    live.up(gpus=8).apply(OWNER)
    apply(replicas="0..3", version="v1")
    with ExitStack() as stack:
        (short, _), (long, play_long) = begin(stack), begin(stack)
        has(live, "ready", "ready", "ready")
        live.client.end_session(short["id"])
        apply(replicas="0..1")
        has(live, "ready")
        assert play_long() == "v1"

        apply(version="v2")
        has(live, "closing", "ready")
        late, play_late = begin(stack)
        live.submit("owner", ["true"], tenant="lab/b", gpu=8)
        has(live, "draining", "draining", "waiting")
        live.down(signal.SIGKILL)
        assert (play_long(), play_late()) == ("v1", "v2")
        live.up(gpus=8)
        live.finished(live.submit("meanwhile", "sleep 1", tenant="lab/b"))
        assert (play_long(), play_late(), try_start(live.client)) == ("v1", "v2", None)
        for session in (long, late):
            assert live.state_of("owner") == "starting"
            live.client.end_session(session["id"])
        live.reaches("owner", "succeeded")
        assert begin(stack)[1]() == "v2"


def test_a_refusal_wakes_it_and_a_public_replica_listens_where_the_gateway_does(live):
    live.up("--gateway-host", "127.0.0.2")
    deploy(live, sessions={"spare": 0, "max_length": "20m"}, replicas="0..2", public=True)
    has(live)
    assert "spare=0 max_length=20m" in live.cli("describe", "match").stdout
    session = eventually(lambda: try_start(live.client))
    with join(session) as player:
        assert (session["host"], move(player)) == ("127.0.0.2", "v1")


def test_sessions_are_for_members_of_its_tenant_and_are_audited(live):
    live.up(gpus=4).apply(TWO_TENANTS)
    deploy(live, tenant="lab/a", sessions={"per_replica": 3})
    has(live, "ready")
    maker, stranger = live.user("maker", tenant="lab/a"), live.user("stranger", tenant="lab/b")
    asked = {"json": {"service": "match"}, "headers": maker.headers | {"Idempotency-Key": "7"}}
    first, again = (live.http("POST", "/v1/sessions", **asked).json() for _ in range(2))
    assert maker.sessions("match") == [first] == [again]
    with pytest.raises(InputError, match="there is no session"):
        stranger.end_session(first["id"])
    for ask in (stranger.start_session, stranger.sessions):
        with pytest.raises(InputError, match="there is no service"):
            ask("lab/a/match")
    with pytest.raises(InputError, match="max_length"):
        maker.start_session("match", max_length=-1)
    maker.end_session(first["id"])
    deeds = {(d["user"], d["action"]) for d in live.client.audit() if first["id"] in d["detail"]}
    assert deeds == {("maker", "start_session"), ("maker", "end_session")}
