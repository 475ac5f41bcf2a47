"""Nodes, the API server and Tidecell itself go away, and bindings fail."""

import json
import signal
import sqlite3
from contextlib import closing
from datetime import timedelta

from tests.kubernetes.objects import deployment, job, name_of, nodes, pod, pods
from tests.kubernetes.webhook import Webhook
from tests.live import eventually

GANG_OF_TWO = {"tidecell.io/pod-group": "pair", "tidecell.io/min-available": "2"}


def first_two(name, earlier):
    return len(earlier) < 2


def state_of(tidecell, node):
    return {each["name"]: each["state"] for each in tidecell.client.nodes()}.get(node)


def test_a_job_on_a_lost_node_starts_elsewhere(cluster):
    tidecell = cluster.up(nodes(3), "{kind: Settings, node_timeout: 1}")
    tidecell.apply(
        "{kind: Job, name: own, image: trainer, resources: {gpu: 8}, pod: "
        "{metadata: {labels: {app: own}}}}"
    )
    [first] = cluster.runs("own")

    cluster.set_ready(first, False)
    [second] = eventually(lambda: set(cluster.placed("own")) - {first})
    assert tidecell.client.job("own")["reason"]["code"] == "lost"

    cluster.kubectl("delete", "node", second)
    eventually(lambda: set(cluster.placed("own")) - {first, second})
    tidecell.reaches("own", "running")
    assert [tidecell.client.job("own")[key] for key in ("starts", "failures")] == [3, 0]

    cluster.set_ready(first, True)
    cluster.apply(pod("later", gpu=8))
    assert cluster.runs("later") == [first]


def test_a_kubernetes_job_on_a_lost_node_starts_elsewhere_whole(cluster):
    tidecell = cluster.up(nodes(3), "{kind: Settings, node_timeout: 1}")
    cluster.kubelet.lag = timedelta(minutes=10)
    cluster.apply(job("gang", 2, gpu=8))
    lost, _ = cluster.runs("gang", 2)

    cluster.set_ready(lost, False)
    others = {"n1", "n2", "n3"} - {lost}
    eventually(lambda: {p["spec"]["nodeName"] for p in cluster.running("gang")} == others)
    eventually(lambda: tidecell.gpus_in_use() == 16)
    assert state_of(tidecell, lost) != "ready"


def test_what_changed_while_the_api_server_was_down_is_found_after_410_gone(cluster):
    tidecell = cluster.up(nodes(2))
    cluster.apply(pod("stays", gpu=8), pod("vanishes", gpu=8))
    kept, freed = cluster.runs("stays"), cluster.runs("vanishes")
    cluster.apply(job("next", 1, gpu=8))
    cluster.waits("next")
    before = len(cluster.requests())

    cluster.may_be_forbidden = "/"  # Until it has read its roles again.
    cluster.plane.kill("kube-apiserver")
    cluster.plane.etcdctl("del", "/registry/pods/default/vanishes")  # No watch will tell of this.
    cluster.plane.start_api_server()

    assert cluster.runs("next") == freed
    assert cluster.runs("stays") == kept
    assert (cluster.accepted("eviction"), tidecell.gpus_in_use()) == ([], 16)
    # The audit log shows only the 200 that carried the error, so ask what Tidecell asked.
    resumed = next(
        each["requestURI"]
        for each in cluster.requests()[before:]
        if (each["verb"], each["objectRef"]["resource"]) == ("watch", "pods")
        and each["responseStatus"]["code"] == 200
    )
    with cluster.plane.api.stream("GET", resumed) as answer:
        assert json.loads(next(answer.iter_lines()))["object"].get("code") == 410


def test_killing_tidecell_while_it_binds_a_gang_leaks_nothing(cluster):
    tidecell = cluster.up(nodes(4))
    with Webhook(cluster.plane, "binding", first_two, stall=True) as webhook:
        cluster.apply(job("gang", 4, gpu=8))
        eventually(lambda: len(webhook.asked) > 2)
        cluster.runs("gang", 2)
        tidecell.down(signal.SIGKILL)
    assert len(cluster.placed("gang")) == 2

    tidecell.up()
    assert cluster.runs("gang", 4) == ["n1", "n2", "n3", "n4"]
    bound = cluster.accepted("binding")
    assert len(bound) == len(set(bound)) == len(cluster.audit.bound)
    assert tidecell.gpus_in_use() == 32

    cluster.end("gang")
    cluster.apply(job("whole", 4, gpu=8))
    cluster.runs("whole", 4)
    eventually(lambda: len(tidecell.client.jobs(states=["waiting", "starting", "running"])) == 1)


def test_a_gang_whose_binding_is_refused_part_way_is_undone(cluster):
    tidecell = cluster.up(nodes(4))
    with Webhook(cluster.plane, "binding", first_two) as webhook:
        cluster.apply(job("gang", 4, gpu=8))
        eventually(lambda: len(cluster.accepted("eviction")) == 2)
        assert sorted(cluster.accepted("eviction")) == sorted(webhook.asked[:2])
        cluster.runs("gang", 0)
        eventually(lambda: tidecell.gpus_in_use() == 0)

    cluster.apply(job("other", 4, gpu=8))
    assert cluster.runs("other", 4) == ["n1", "n2", "n3", "n4"]


def test_a_gang_that_loses_a_pod_has_a_while_to_be_whole_again(cluster):
    tidecell = cluster.up(nodes(2))
    pair = pods("pair", 2, gpu=8, labels=GANG_OF_TWO)
    cluster.apply(*pair)
    cluster.runs("pair", 2)

    cluster.kubectl("delete", "pod", "pair-0")
    cluster.apply(pair[0])
    cluster.runs("pair", 2)
    assert cluster.accepted("eviction") == []

    tidecell.apply("{kind: Settings, gang_timeout: 1}")
    cluster.kubectl("delete", "pod", "pair-0")
    cluster.runs("pair", 0)
    assert cluster.accepted("eviction") == ["pair-1"]


def test_what_changed_while_tidecell_was_down_is_found(cluster):
    tidecell = cluster.up(nodes(3))
    cluster.apply(*(pod(name, gpu=8) for name in ("stays", "ends", "goes")))
    eventually(lambda: len(cluster.running(None)) == 3)

    tidecell.down(signal.SIGKILL)
    cluster.end("ends", code=3)
    cluster.kubectl("delete", "pod", "goes")
    cluster.apply(*pods("new", 3, gpu=8))
    tidecell.up()

    cluster.runs("new", 2)
    cluster.waits("new")
    assert tidecell.finished("default.ends")["exit_code"] == 3
    assert tidecell.client.job("default.stays")["starts"] == 1
    assert list(map(name_of, cluster.running("stays"))) == ["stays"]


def test_nothing_is_bound_lost_or_repeated_while_the_store_fails(cluster):
    tidecell = cluster.up(nodes(3))
    cluster.apply(pod("ends", gpu=8), deployment("stays", 1, gpu=8), pod("moves", gpu=9))
    cluster.apply(pod("picky", nodeSelector={"never": "true"}))
    eventually(lambda: len(tidecell.client.jobs(states="running")) == 2)
    cluster.waits("picky")

    with closing(sqlite3.connect(next(tidecell.state.glob("*.db")), timeout=30)) as store:
        store.execute(
            "CREATE TRIGGER f BEFORE INSERT ON events BEGIN SELECT RAISE(ABORT, 'full'); END"
        )
        cluster.kubectl("label", "pod", "picky", "tidecell.io/priority=P3")
        cluster.end("ends", code=3)
        cluster.apply(job("gang", 2, gpu=8))
        eventually(lambda: "full" in tidecell.printed() and len(cluster.pods("gang")) == 2)
        assert len(cluster.accepted("binding")) == 2
        store.execute("DROP TRIGGER f")

    cluster.runs("gang", 2)
    assert tidecell.finished("default.ends")["exit_code"] == 3
    assert [each["priority"] for each in tidecell.client.jobs(states="waiting")] == ["P3"]
    assert (len(cluster.accepted("binding")), cluster.accepted("eviction")) == (4, [])
    assert tidecell.gpus_in_use() == 24


def test_a_backlog_is_decided_whole_and_each_pod_is_bound_only_once_it_is_stored(cluster):
    tidecell = cluster.up(nodes(5))
    tidecell.down()
    # The last to come must go first, and then the last two of the others have no GPU.
    backlog = [*pods("early", 10, gpu=4, cpu="10m"), *pods("small", 240, cpu="10m")]
    cluster.apply(*backlog, pod("urgent", gpu=8, priorityClassName="tidecell-p2"))

    with closing(sqlite3.connect(next(tidecell.state.glob("*.db")), timeout=30)) as store:
        store.execute(
            "CREATE TRIGGER f BEFORE INSERT ON workloads WHEN NEW.id = 230 "
            "BEGIN SELECT RAISE(ABORT, 'full'); END"
        )
        tidecell.up()
        eventually(lambda: "full" in tidecell.printed() and len(cluster.audit.bound) >= 200)
        stored = store.execute("SELECT name FROM workloads WHERE state != 'waiting'")
        bound = {f"default.{name}" for name in cluster.accepted("binding")}
        assert bound <= {name for (name,) in stored}
        store.execute("DROP TRIGGER f")

    for app, count in (("urgent", 1), ("early", 8), ("small", 240)):
        cluster.runs(app, count)
    assert (len(cluster.accepted("binding")), cluster.accepted("eviction")) == (249, [])
    assert (len(tidecell.client.jobs()), tidecell.gpus_in_use()) == (251, 40)


def test_a_new_server_takes_in_bound_pods_and_deletes_only_its_own_orphans(cluster):
    tidecell = cluster.up(nodes(2))
    tidecell.submit("job", image="trainer")
    [own] = eventually(lambda: cluster.running(None))
    mine = own["metadata"]["annotations"]["tidecell.io/owner"]
    tidecell.down(signal.SIGKILL)

    def left(app, name, owner, key="tidecell.io/attempt"):
        notes = {"tidecell.io/owner": owner, key: "99.1"}
        other = {"schedulerName": "default-scheduler", "nodeName": "n1"}
        return pod(name, "tidecell-jobs", app, annotations=notes, **other)

    cluster.apply(
        left("orphan", f"old-99-1-{mine}", mine),
        left("orphan", f"fetch-0-{mine}", mine, "tidecell.io/dataset"),
        left("kept", "old-99-1-another", "another"),
        left("kept", "debug-copy", mine),
        pod("found", gpu=8, nodeName="n2"),
    )
    eventually(lambda: len(cluster.running(None)) == 6)
    tidecell.up()

    eventually(lambda: not cluster.pods("orphan") and tidecell.gpus_in_use() == 8)
    assert len(cluster.running(None)) == 4
    tidecell.reaches("default.found", "running")
    tidecell.apply("{kind: Tenant, name: lab, namespaces: [a]}")
    cluster.apply(*pods("urgent", 2, gpu=8, namespace="a", priorityClassName="tidecell-p0"))
    cluster.runs("urgent", 2)
    assert cluster.accepted("eviction") == ["found"]
