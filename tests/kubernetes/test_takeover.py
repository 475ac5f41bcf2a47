import signal
import socket

import httpx
import pytest

from tests.kubernetes.objects import nodes, pod
from tests.kubernetes.server import Server
from tests.live import eventually, is_gone
from tests.postgresql import Line
from tests.standbys import assert_deposed, leads, stand_by


@pytest.fixture
def standby(cluster, tmp_path):
    (tmp_path / "standby").mkdir()
    standby = Server(tmp_path / "standby", cluster.plane)
    yield standby
    standby.close()


def test_a_standby_takes_over_from_a_leader_that_is_cut_off(cluster, standby, postgresql):
    url, leader = postgresql.new_database(), cluster.tidecell
    line = Line(postgresql, url)
    leader.env["TIDECELL_DATABASE"], standby.env["TIDECELL_DATABASE"] = line.url, url
    cluster.up(nodes(4))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def probe(path):
        return httpx.get(f"http://127.0.0.1:{port}{path}", trust_env=False, verify=False).text

    stand_by(standby, *standby.arguments, "--health-port", port)
    assert "stands by" in standby.cli("get", "jobs", code=1).stderr
    assert (probe("/healthz"), probe("/readyz")) == ("ok\n", "standing by\n")

    def submit(server, name):
        server.submit(name, image="trainer", gpu=8, pod={"metadata": {"labels": {"app": name}}})
        cluster.runs(name)

    submit(leader, "old")
    [old] = cluster.running("old")
    identity = old["metadata"]["annotations"]["tidecell.io/owner"]
    line.is_cut = True
    cluster.apply(pod("guest", gpu=8))
    eventually(lambda: leads(standby))
    cluster.runs("guest")
    assert probe("/readyz") == "ok\n"

    # To the old leader this pod would be an orphan, as the one that arrives late is to the new.
    submit(standby, "new")
    notes = {"tidecell.io/owner": identity, "tidecell.io/attempt": "99.1"}
    [idle] = {"n1", "n2", "n3", "n4"} - set(cluster.placed(None))
    other = {"schedulerName": "default-scheduler", "nodeName": idle}
    cluster.apply(pod(f"late-99-1-{identity}", "tidecell-jobs", "late", annotations=notes, **other))
    line.is_cut = False
    assert_deposed(leader)
    eventually(lambda: not cluster.pods("late"))
    assert [(job["state"], job["starts"]) for job in standby.client.jobs()] == [("running", 1)] * 3
    assert cluster.running("old")[0]["metadata"]["uid"] == old["metadata"]["uid"]

    # A leader that is stopped hands over at once.
    stand_by(leader, *leader.arguments)
    standby.apply("{kind: Function, name: idle, image: python, handler: 'a:b'}")
    gateway = standby.gateway()
    assert standby.down(signal.SIGTERM) == 0
    eventually(lambda: leads(leader))
    assert leader.gpus_in_use() == 24
    stand_by(standby, *standby.arguments)
    eventually(lambda: is_gone(gateway.pid))
    assert "waiting for the Lease" not in leader.printed() + standby.printed()
    line.close()
