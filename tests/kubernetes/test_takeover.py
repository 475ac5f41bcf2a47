import signal

import httpx
import pytest

from tests.kubernetes.objects import name_of, nodes, pod
from tests.kubernetes.server import Server
from tests.live import eventually, free_port, is_gone
from tests.postgresql import Line
from tests.standbys import assert_deposed, leads, stand_by
from tests.test_chart import main_of, rendered


@pytest.fixture
def standby(cluster, tmp_path):
    (tmp_path / "standby").mkdir()
    standby = Server(tmp_path / "standby", cluster.plane)
    yield standby
    standby.close()


@pytest.fixture
def chart(cluster, standby):
    """What the chart makes with a standby. Each of the two servers has a pod of its Deployment."""
    made = rendered("standby.enabled=true")
    labels = made["Deployment/tidecell"]["spec"]["template"]["metadata"]["labels"]
    env = main_of(made["Deployment/tidecell"])["env"]
    for name, server in (("first", cluster.tidecell), ("second", standby)):
        cluster.apply(pod(name, "tidecell", labels=labels, schedulerName="default-scheduler"))
        server.env |= {e["name"]: name for e in env if "fieldRef" in e.get("valueFrom", ())}
    yield made
    cluster.kubectl("-n", "tidecell", "delete", "pods", "first", "second")


def test_a_standby_takes_over_from_a_leader_that_is_cut_off(cluster, standby, chart, postgresql):
    url, leader = postgresql.new_database(), cluster.tidecell
    line = Line(postgresql, url)
    leader.env["TIDECELL_DATABASE"], standby.env["TIDECELL_DATABASE"] = line.url, url
    cluster.up(nodes(4))
    port = free_port()

    def probe(path):
        return httpx.get(f"http://127.0.0.1:{port}{path}", trust_env=False, verify=False).text

    def services_reach(name):
        for service in ("Service/tidecell", "Service/tidecell-gateway"):
            selector = ",".join(map("=".join, chart[service]["spec"]["selector"].items()))
            found = cluster.plane.get("/api/v1/namespaces/tidecell/pods", labelSelector=selector)
            if [name_of(each) for each in found["items"]] != [name]:
                return False
        return True

    stand_by(standby, *standby.arguments, "--health-port", port)
    assert "stands by" in standby.cli("get", "jobs", code=1).stderr
    assert (probe("/healthz"), probe("/readyz")) == ("ok\n", "standing by\n")
    # `helm --wait` and Argo CD wait until every pod is ready.
    readiness = main_of(chart["Deployment/tidecell"])["readinessProbe"]
    assert probe(readiness["httpGet"]["path"]) == "ok\n"
    eventually(lambda: services_reach("first"))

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
    eventually(lambda: services_reach("second"))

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
    eventually(lambda: services_reach("first"))
    stand_by(standby, *standby.arguments)
    eventually(lambda: is_gone(gateway.pid))
    assert "waiting for the Lease" not in leader.printed() + standby.printed()
    line.close()
