"""No device is given twice or kept for nobody, whatever fails and whoever else allocates."""

import json
import signal

from tests.kubernetes.audit import node_of
from tests.kubernetes.control_plane import find
from tests.kubernetes.dra import (
    API,
    GPU,
    bare_node,
    claiming,
    gpus_on,
    resource_claim,
    results_of,
    template,
    wants,
)
from tests.kubernetes.objects import an, job, name_of, pod, pods
from tests.kubernetes.webhook import Webhook
from tests.live import eventually, need

GANG = {"tidecell.io/pod-group": "gang", "tidecell.io/min-available": "4"}


def first_two(_, earlier):
    return len(earlier) < 2


def test_killing_tidecell_between_allocating_and_binding_gives_no_device_twice(cluster, devices):
    tidecell = devices.up(gpus_on("n1"), gpus_on("n2"))
    cluster.apply(template("four", wants(GPU, 4)))
    with Webhook(cluster.plane, "binding", first_two, stall=True) as webhook:
        cluster.apply(job("gang", 4, **claiming("four")))
        eventually(lambda: len(webhook.asked) > 2)
        cluster.runs("gang", 2)
        tidecell.down(signal.SIGKILL)
    before = {name_of(each): results_of(each) for each in devices.claims()}
    assert len(devices.allocated()) == 4

    cluster.apply(pod("next", **claiming("four")))
    tidecell.up()
    assert len(devices.of("gang", 4)) == 4
    cluster.waits("next", saying="GPU")
    assert before.items() <= {name_of(c): results_of(c) for c in devices.claims()}.items()
    assert tidecell.gpus_in_use() == 16


def test_the_claims_of_a_gang_that_fails_part_way_are_released(cluster, devices):
    tidecell = devices.up(gpus_on("n1"), gpus_on("n2"))
    cluster.apply(template("four", wants(GPU, 4)))
    with Webhook(cluster.plane, "binding", first_two):
        cluster.apply(*pods("gang", 4, labels=GANG, **claiming("four")))
        eventually(lambda: len(cluster.accepted("eviction")) == 2)
        eventually(lambda: not devices.allocated() and tidecell.gpus_in_use() == 0)
    assert [node_of(each) for each in cluster.pods("gang")] == [None, None]

    cluster.apply(job("other", 4, **claiming("four")))
    assert len(devices.of("other", 4)) == 4


def test_a_gang_with_a_claim_that_cannot_be_written_binds_nothing_and_keeps_nothing(
    cluster, devices
):
    tidecell = devices.up(gpus_on("n1"), gpus_on("n2"))
    cluster.apply(template("four", wants(GPU, 4)))
    with devices.refusing("gang-2"):
        cluster.apply(*pods("gang", 4, labels=GANG, **claiming("four")))
        eventually(lambda: "cannot be allocated" in str(cluster.events("FailedScheduling")))
        eventually(lambda: not devices.allocated() and tidecell.gpus_in_use() == 0)
        assert cluster.accepted("binding") == []
    assert len(devices.of("gang", 4)) == 4


def test_killing_tidecell_while_it_sends_its_own_gang_gives_no_device_twice(cluster, devices):
    tidecell = devices.up(gpus_on("n1"), gpus_on("n2"))
    own = {"image": "example.com/a", "pod": {"metadata": {"labels": {"app": "own"}}}}
    with Webhook(cluster.plane, "", first_two, stall=True) as webhook:
        gang = tidecell.submit("own", resources={"gpu": 4}, replicas=4, **own)
        eventually(lambda: len(webhook.asked) > 2)
        cluster.runs("own", 2)
        tidecell.down(signal.SIGKILL)
    assert len(devices.allocated()) == 4

    cluster.apply(template("four", wants(GPU, 4)), pod("next", **claiming("four")))
    tidecell.up()
    assert len({device for each in devices.of("own", 4) for device in each}) == 16
    cluster.waits("next", saying="GPU")
    cluster.end("own")
    assert tidecell.finished(gang)["state"] == "succeeded"
    devices.of("next")
    eventually(lambda: len(devices.claims()) == 1)


def test_a_new_server_frees_what_a_lost_one_allocated_and_takes_in_what_runs(cluster, devices):
    """Its state folder is empty, as after a restore from an old backup."""
    cluster.apply(resource_claim("stale", wants(GPU, 2)), resource_claim("live", wants()))
    cluster.apply(pod("huge", cpu=100, **claiming(shared=["stale"])))
    devices.allocate("stale", "n1", "gpu-0", "gpu-1", consumers=eventually(lambda: cluster.pods()))
    devices.allocate("live", "n1", "gpu-2")
    cluster.add(bare_node("n1"))
    cluster.apply(gpus_on("n1", 4), template("three", wants(GPU, 3)))
    cluster.apply(pod("runs", nodeName="n1", **claiming(shared=["live"])))
    devices.of("runs")
    cluster.apply(pod("new", **claiming("three")))

    tidecell = cluster.up([])
    assert devices.of("new") == [["n1/gpu-0", "n1/gpu-1", "n1/gpu-3"]]
    assert tidecell.gpus_in_use() == 4


def test_a_pod_runs_though_its_controller_lists_only_one_of_its_claims_at_a_time(cluster, devices):
    """Kubernetes 1.34's can fall into that when a pod has two templates, and stay in it."""
    cluster.apply(template("a", wants()), template("b", wants()), pod("both", **claiming("a", "b")))
    path = "/api/v1/namespaces/default/pods/both"

    def listed():
        return cluster.plane.get(path)["status"].get("resourceClaimStatuses", [])

    eventually(lambda: len(listed()) == 2)
    cluster.plane.api.patch(
        f"{path}/status?fieldManager=ResourceClaimController",
        json=an("v1", "Pod", "both", status={"resourceClaimStatuses": listed()[:1]}),
        headers={"Content-Type": "application/apply-patch+yaml"},
    ).raise_for_status()
    devices.up(gpus_on("n1"))
    assert devices.of("both") == [["n1/gpu-0", "n1/gpu-1"]]
    assert len(listed()) == 2


def test_a_driver_that_restarts_or_withdraws_a_gpu_changes_no_type(cluster, devices):
    tidecell = devices.up(gpus_on("n1", 4))
    cluster.apply(template("one", wants()), pod("first", **claiming("one")))
    assert devices.of("first") == [["n1/gpu-0"]]
    cluster.plane.api.delete(f"{API}/resourceslices").raise_for_status()
    cluster.apply(*pods("later", 3, **claiming("one")))
    cluster.waits("later", 3, saying="no node has devices")

    fewer = gpus_on("n1", 4)
    del fewer["spec"]["devices"][1]
    cluster.apply(fewer)
    assert devices.of("later", 2) == [["n1/gpu-2"], ["n1/gpu-3"]]
    cluster.waits("later", saying="GPU")
    assert [each["type"] for each in tidecell.client.nodes()] == ["4xa100"]
    assert tidecell.alerts("hardware_changed") == []


def test_tidecell_gives_way_to_a_scheduler_that_chose_the_same_device(cluster, devices):
    devices.up(gpus_on("n1", 2))
    cluster.apply(template("one", wants()), *(resource_claim(n, wants()) for n in ("a", "b")))
    cluster.apply(pod("rival", schedulerName="other", **claiming(shared=["a", "b"])))
    [rival] = eventually(lambda: cluster.pods("rival"))
    cluster.apply(pod("ours", **claiming("one")))
    eventually(devices.allocated)
    devices.allocate("a", "n1", "gpu-0", consumers=[rival])
    assert devices.of("ours") == [["n1/gpu-1"]]

    devices.allocate("b", "n1", "gpu-1", consumers=[rival])
    eventually(lambda: "gpu-1" in cluster.events("Evicted").get("ours", ""))
    eventually(lambda: devices.allocated() == ["a", "b"])
    devices.twice.clear()


def test_beside_the_real_kube_scheduler_no_two_pods_run_on_one_device(cluster, devices):
    need(find("kube-scheduler") or "kube-scheduler")
    devices.up(*(gpus_on(f"n{i}", 4) for i in range(1, 5)))
    configuration = {
        "apiVersion": "kubescheduler.config.k8s.io/v1",
        "kind": "KubeSchedulerConfiguration",
        "clientConnection": {"kubeconfig": str(cluster.plane.admin), "qps": 1000, "burst": 1000},
        "leaderElection": {"leaderElect": False},
        "profiles": [{"schedulerName": "rival"}],
    }
    (cluster.plane.folder / "rival.json").write_text(json.dumps(configuration))
    cluster.plane.run("kube-scheduler", "--config=rival.json", "--secure-port=0")
    try:
        cluster.apply(template("one", wants()), pod("ready", schedulerName="rival"))
        cluster.runs("ready")
        names = ("tidecell", "rival") * 12
        fields = {"app": "user", **claiming("one")}
        cluster.apply(*(pod(f"p{i}", schedulerName=n, **fields) for i, n in enumerate(names)))
        for count in (16, 8):
            held = [device for [device] in devices.of("user", count)]
            assert len(set(held)) == count
            ended = {name_of(each) for each in cluster.running("user")}
            cluster.end("user")
            eventually(lambda ended=ended: ended.isdisjoint(map(name_of, cluster.running("user"))))
    finally:
        cluster.plane.kill("kube-scheduler")
    assert cluster.accepted("eviction") == []
    devices.twice.clear()  # Two claims may have had a device until Tidecell's was released.
