"""Real replicas behind the real gateway, under load."""

import os
import shutil
import signal
import socket
import sys
from collections import Counter

import pytest

from tests.live import TWO_TENANTS, eventually, is_gone
from tests.serving import Load, document, fetch, url_of
from tests.traefik import traefik_for

SLOW = {"DELAY": "0.15"}  # So that requests are in flight whenever a replica stops.
A_GPU = {"gpu": 1, "cpu": 0.01}


def test_a_scale_down_a_rollout_and_an_eviction_each_fail_no_request(live):
    fields = {"tenant": "lab/a", "resources": A_GPU, "env": SLOW, "rollout": {"step_time": 0.3}}
    live.up(gpus=4).apply(f"{TWO_TENANTS}---\n{document(**fields, replicas=3, version='v1')}")
    with Load(url_of(live, 3)) as load:
        eventually(lambda: len(load.latest()) == 3)
        live.cli("scale", "bots", 2)
        url_of(live, 2)

        live.apply(document(**fields, replicas=3, version="v2"))
        eventually(lambda: live.client.service("bots")["version"] == "v2")
        url_of(live, 2)
        eventually(lambda: {text[:2] for text in load.latest()} == {"v2"})

        live.client.scale("bots", 4)
        url_of(live, 4)
        eventually(lambda: len(load.latest()) == 4)
        live.submit("owner", tenant="lab/b", gpu=1)
        live.reaches("owner", "running")
        eventually(lambda: len(load.latest()) == 3)
    assert load.failures() == []
    assert "lost a replica: its loan was called back for owner" in live.printed()


def test_a_canary_that_fails_is_rolled_back(live):
    live.up().apply(document(version="v1", replicas=2))
    with Load(url_of(live, 2), threads=2, pause=0.01) as load:
        live.apply(document(version="broken", replicas=2, rollout={"canary": "25%"}))
        eventually(lambda: "revision 2 (broken) was rolled back" in live.printed())
        url_of(live, 2)
        eventually(lambda: all(text.startswith("v1") for text in load.latest()))
    assert "of its requests failed" in live.cli("why", "bots").stdout
    live.down()
    assert live.up(live.folder / "file.yaml").client.service("bots")["rollout"] is None


def test_the_gateway_serves_while_the_server_is_down_and_all_is_adopted(live):
    live.up().apply(document(replicas=2))
    url, gateway = url_of(live, 2), live.gateway()
    before = live.client.resolve("bots")
    with Load(url, threads=2, pause=0.01) as load:
        live.down(signal.SIGKILL)
        seen = len(load.answers)
        eventually(lambda: len(load.answers) > seen + 50)
        live.up()
        assert (live.client.resolve("bots"), live.gateway()) == (before, gateway)
        live.client.scale("bots", 3)
        eventually(lambda: len(load.latest()) == 3)
    assert load.failures() == []
    live.cli("delete", "service", "bots")
    eventually(lambda: is_gone(gateway.pid))
    assert not list((live.state / "running/attempts").iterdir())


def test_a_killed_replica_and_a_killed_gateway_come_back(live):
    command = f"echo $$ > pid; exec {sys.executable} {sys.modules[Load.__module__].__file__}"
    live.up().apply(document(command=command, tier="gold"))
    url = url_of(live, 1)
    os.kill(int((live.folder / "pid").read_text()), signal.SIGKILL)
    assert fetch(url)[0] == 200
    assert "was ended by SIGKILL (killed, code 137)" in live.cli("describe", "bots").stdout
    live.gateway().kill()
    eventually(lambda: fetch(url)[0] == 200)


@pytest.mark.parametrize("own_metrics", [False, True])
def test_load_grows_a_service_and_quiet_shrinks_it(live, own_metrics):
    source = {"gateway": False, "metrics": {"requests": "served"}} if own_metrics else {}
    scaling = {"replicas": "1..2", "capacity": 2, "shrink_after": 0.5, "forecast": False}
    live.up().apply(document(**scaling, **source))
    url = url_of(live, 1) or f"http://{live.client.resolve('bots')[0]['address']}"
    with Load(url, threads=2, pause=0.01):
        eventually(lambda: live.client.service("bots")["wanted"] == 2)
    url_of(live, 1)


def test_a_worker_scales_on_its_cpu_or_on_the_length_of_a_queue(live):
    worker = {"probe": "none", "gateway": False, "forecast": False, "shrink_after": 0.5}
    (live.folder / "healthz").touch()
    (live.folder / "backlog").write_text("# TYPE backlog gauge\nbacklog 25\n")
    live.up().apply(document("files", command=[sys.executable, "-c", FILES], probe="tcp"))
    queue = {"scale_on": "backlog", "metrics": {"url": f"{url_of(live, 1, 'files')}/backlog"}}
    live.apply(
        document("fed", command="sleep 600", replicas="0..5", capacity=10, **worker, **queue)
    )
    url_of(live, 3, "fed")
    (live.folder / "backlog").write_text("backlog 0\n")
    url_of(live, 0, "fed")
    spin = "while :; do :; done"
    live.apply(document("busy", command=spin, replicas="1..2", scale_on="cpu", **worker))
    eventually(lambda: live.client.service("busy")["wanted"] == 2)


FILES = """
import http.server, os, socketserver
address = ("127.0.0.1", int(os.environ["PORT"]))
socketserver.TCPServer(address, http.server.SimpleHTTPRequestHandler).serve_forever()
"""


ECHO = """
import http.server, os, socketserver
class Echo(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(f"HTTP/1.0 200 OK\\r\\n\\r\\n{self.headers}".encode())
socketserver.TCPServer(("127.0.0.1", int(os.environ["PORT"])), Echo).serve_forever()
"""


def test_a_port_that_is_taken_is_reported_and_used_once_it_is_free(live):
    with socket.create_server(("127.0.0.1", 0)) as squatter:
        file = live.up().write(document(port=squatter.getsockname()[1]))
        assert "Address already in use" in live.cli("apply", "-f", file).stderr
        assert "Address already in use" in live.cli("why", "bots").stdout
    assert fetch(url_of(live, 1))[0] == 200


def test_traefik_routes_by_the_name_service_and_asks_for_tokens(live):
    if not shutil.which("traefik"):
        assert "CI" not in os.environ, "CI must install Traefik"
        pytest.skip("Traefik is not on PATH; `make test` installs it if there is micromamba")
    fields = {"gateway": False, "drain": 1, "rollout": {"canary": "25%", "canary_time": "1h"}}
    fields["public"] = True
    live.up().apply(document(**fields, version="v1"))
    live.apply(document("idle", replicas="0..1", autoscale=False, gateway=False, public=True))
    live.write(ECHO, "echo.py")
    live.apply(document("echo", tenant="lab/a", command=[sys.executable, "echo.py"], gateway=False))
    ann, bob = live.user("ann", tenant="lab/a"), live.user("bob", tenant="lab/b")

    def versions(count):
        answers = (
            fetch(f"http://{address}", headers={"Host": "bots.default"}) for _ in range(count)
        )
        return Counter(text[:2] for _, text in answers)

    def echo(headers):
        return fetch(f"http://{address}", headers={"Host": "echo.a.lab"} | headers)

    with traefik_for(live, {"web": "tcp"}) as addresses:
        address = addresses["web"]
        eventually(lambda: versions(1) == {"v1": 1})
        live.apply(document(**fields, version="v2"))
        eventually(lambda: "v2" in versions(4))
        assert versions(100) == pytest.approx({"v1": 75, "v2": 25}, abs=1)
        assert fetch(f"http://{address}", headers={"Host": "idle.default"})[0] == 503

        eventually(lambda: echo(ann.headers)[0] == 200)
        assert ann.token not in echo(ann.headers)[1]
        assert [echo({})[0], echo(bob.headers)[0]] == [401, 404]


def test_a_request_that_outlasts_the_grace_still_finishes_in_a_scale_down(live):
    live.up().apply(document(replicas=2, grace=0.2, env={"DELAY": "1.5"}))
    with Load(url_of(live, 2), threads=4) as load:
        eventually(lambda: load.answers)
        live.client.scale("bots", 1)
        url_of(live, 1)
    assert load.failures() == []
