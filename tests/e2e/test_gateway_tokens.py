"""A gateway beyond loopback, in a network namespace that has no other address."""

import json
import os
import signal
import subprocess
import sys

import pytest

from tests.live import eventually, is_gone
from tests.serving import document, fetch, url_of

pytestmark = pytest.mark.skipif(
    "OFFLINE_TESTS" not in os.environ, reason="it listens on 0.0.0.0, so it needs tests/offline"
)

EVERYWHERE = ("--gateway-host", "0.0.0.0")


def echo(live, **fields):
    """A function that answers with the headers that it was sent."""
    live.write("def handle(request):\n    return dict(request.headers)\n", "echo.py")
    function = {"kind": "Function", "name": "echo", "tenant": "lab/a", "handler": "echo.py:handle"}
    function |= {"python": sys.executable, "resources": {"cpu": 0.01}}
    live.apply(f"kind: Settings\nsample_every: 0.2\n---\n{json.dumps(function | fields)}")
    return live.client.service("echo")["url"]


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def heard(url, headers):
    status, text = fetch(url, headers=headers)
    assert status == 200, text
    return {name.lower(): value for name, value in json.loads(text).items()}


def test_only_a_token_that_may_see_a_service_calls_it_and_the_replica_never_gets_it(live):
    url = echo(live.up(*EVERYWHERE))
    ann, bob = live.user("ann", tenant="lab/a"), live.user("bob", tenant="lab/b")
    owner = bearer((live.state / "token").read_text().strip())
    refused = [fetch(url, headers=each) for each in ({}, bearer("typo"), bob.headers)]
    assert [status for status, _ in refused] == [401, 401, 403]
    assert not any("echo" in text or "lab/a" in text for _, text in refused)
    live.client.create_token("bob")  # It returns once the gateway has reported again.
    assert live.client.service("echo")["state"] == "idle"

    for headers in (ann.headers, owner, live.user("boss", role="viewer", tenant="lab").headers):
        assert "authorization" not in heard(url, headers)
    own = {"Authorization": "Bearer sk-own", "Cookie": "a=1; tidecell-0123abcd=session; b=2"}
    got = heard(url, own | {"Tidecell-Token": ann.token})
    assert (got["authorization"], got["cookie"]) == ("Bearer sk-own", "a=1; b=2")
    assert ann.token not in str(got)

    echo(live, public=True)
    assert heard(url, bearer("sk-own"))["authorization"] == "Bearer sk-own"
    assert "authorization" not in heard(url, bob.headers)
    assert live.client.service("echo")["revision"] == 1
    echo(live)
    assert fetch(url)[0] == 401


def test_a_change_of_rights_holds_at_once_and_tokens_expire_while_the_server_is_down(live):
    url = echo(live.up(*EVERYWHERE))
    ann, bob, eve = (live.user(name, tenant="lab/a") for name in ("ann", "bob", "eve"))
    extra = live.client.create_token("ann")
    tokens = (ann.token, extra["token"], bob.token, eve.token)

    def statuses():
        return [fetch(url, headers=bearer(each))[0] for each in tokens]

    assert statuses() == [200] * 4
    live.client.revoke_token(extra["id"])
    live.client.add_user("bob", tenant="lab/b", account="")
    live.client.remove_user("eve")
    assert statuses() == [200, 401, 403, 401]

    brief = live.client.create_token("ann", expires=2)["token"]
    live.down(signal.SIGKILL)
    eventually(lambda: fetch(url, headers=bearer(brief))[0] == 401)
    assert statuses() == [200, 401, 403, 401]


def test_a_gateway_of_another_address_or_an_earlier_release_is_replaced(live):
    live.up().apply(document())
    url, on_loopback = url_of(live, 1), live.gateway()
    live.down()
    live.up(*EVERYWHERE)
    eventually(lambda: fetch(url)[0] == 401 and is_gone(on_loopback.pid))

    # Release 0.1.0 started its gateway with just these arguments.
    live.down()
    (first := live.gateway()).kill()
    eventually(lambda: is_gone(first.pid))
    start = 'exec 9>"$1/gateway.lock"; flock 9; echo $$ >&9; exec "$0" -m tidecell.gateway "$@"'
    with subprocess.Popen(["sh", "-c", start, sys.executable, live.state, "0.0.0.0"]) as earlier:
        try:
            eventually(lambda: (found := live.gateway()) and "-m" in found.cmdline())
            live.up(*EVERYWHERE)
            eventually(lambda: earlier.poll() is not None and fetch(url)[0] == 401)
        finally:
            earlier.kill()


def test_calibrate_gives_its_token_to_a_gateway_that_asks(live):
    live.up(*EVERYWHERE).apply(document(env={"WORK": "0.005"}))
    eventually(lambda: live.client.service("bots")["ready"])
    assert "interference:" in live.cli("calibrate", "bots", "--rate", 40, "--duration", 3).stdout
