"""The pods of a gang that claim a ComputeDomain's channel stay where NVLink joins them."""

from tests.kubernetes.dra import (
    CHANNEL,
    CLIQUE,
    GPU,
    channel_on,
    claiming,
    gpus_on,
    template,
    wants,
)
from tests.kubernetes.objects import RACK, away_from, job, name_of, near, node, on, pod, pods
from tests.live import eventually

BOTH = claiming("channel", "gpu")


def up(cluster, devices, cliques, rack=None):
    """Node `n1` is in the first clique, and so on. A space stands for none."""
    labels = {
        f"n{number}": ({CLIQUE: clique} if clique != " " else {}) | ({RACK: rack} if rack else {})
        for number, clique in enumerate(cliques, 1)
    }
    cluster.apply(template("channel", wants(CHANNEL)), template("gpu", wants(GPU, 4)))
    slices = [each for name in labels for each in (gpus_on(name, 4), channel_on(name))]
    return devices.up(*slices, labels=labels)


def gang(size):
    return {"tidecell.io/pod-group": "gang", "tidecell.io/min-available": str(size)}


def test_a_gang_with_channels_stays_in_one_clique_and_has_a_node_for_each_pod(cluster, devices):
    cliques = {"n1": "x.1", "n2": "y.1", "n3": "z.1", "n4": "y.1", "n5": "z.1"}
    slices = [each for name in cliques for each in (gpus_on(name, 4), channel_on(name))]
    devices.up(*slices, labels={name: {CLIQUE: each} for name, each in cliques.items()})
    both = claiming("channel", "gpu")
    cluster.apply(template("channel", wants(CHANNEL)), template("gpu", wants(GPU, 2)))
    cluster.apply(*(job(name, 2, **both) for name in ("one", "two")))
    for name in ("one", "two"):
        assert all(own[0].endswith("channel-0") for own in devices.of(name, 2))
        assert cluster.placed(name) in (["n2", "n4"], ["n3", "n5"])
    cluster.apply(job("three", 2, **both))
    cluster.waits("three", 2)


def test_a_channel_is_claimed_beside_a_device_plugins_gpus(cluster, devices):
    cliques = {"n1": "x", "n2": "y", "n3": "z", "n4": "y"}
    cluster.apply(template("channel", wants(CHANNEL)), *map(channel_on, cliques))
    tidecell = cluster.up([node(name, 4, {CLIQUE: each}) for name, each in cliques.items()])
    cluster.apply(job("train", 2, gpu=4, **claiming("channel")))
    assert devices.of("train", 2) == [["n2/channel-0"], ["n4/channel-0"]]
    assert tidecell.gpus_in_use() == 8


def test_a_pod_that_joins_a_running_gang_waits_for_its_clique(cluster, devices):
    up(cluster, devices, "xyyz")
    cluster.apply(*pods("first", 2, labels=gang(2), **BOTH))
    assert cluster.runs("first", 2) == ["n2", "n3"]
    cluster.apply(pod("late", labels=gang(2), **BOTH))
    cluster.waits("late", saying="the clique where its gang runs")

    [lost, _] = cluster.running("first")
    cluster.kubectl("delete", "pod", name_of(lost))
    assert cluster.runs("late") == [lost["spec"]["nodeName"]]


def test_pods_beyond_a_gangs_size_that_come_with_it_keep_to_its_clique(cluster, devices):
    up(cluster, devices, "xyyz")
    cluster.apply(job("wide", 4, labels={"tidecell.io/min-available": "2"}, **BOTH))
    cluster.waits("wide", 2, saying="the clique where its gang runs")
    assert cluster.runs("wide", 2) == ["n2", "n3"]


def test_a_job_that_no_clique_could_hold_does_not_start_pod_by_pod(cluster, devices):
    up(cluster, devices, "xxyy  ")
    cluster.apply(job("large", 3, **BOTH))
    cluster.waits("large", 3, saying="If it is no gang")
    assert devices.allocated() == []


def test_a_launcher_with_no_channel_may_run_outside_the_clique(cluster, devices):
    up(cluster, devices, "xyzzy")
    cluster.add(node("head", gpu=0))
    cluster.apply(pod("busy", **claiming("gpu"), **on("n2")))
    cluster.runs("busy")
    cluster.apply(
        pod("launcher", labels=gang(3), **on("head")), *pods("worker", 2, labels=gang(3), **BOTH)
    )
    assert (cluster.runs("worker", 2), cluster.runs("launcher")) == (["n3", "n4"], ["head"])


def test_a_rack_of_several_cliques_is_not_taken_for_one(cluster, devices):
    cluster.apply(template("imex", wants(CHANNEL), namespace="tidecell-jobs"))
    tidecell = up(cluster, devices, "x yzyz", rack="r1")
    resources = {"gpu": 1, "custom": {"compute-domain.nvidia.com.channel": 1}}
    spec = {"spec": claiming("imex")}
    own = tidecell.submit("own", image="example.com/a", resources=resources, pod=spec, replicas=2)
    eventually(lambda: "a rack that is not one clique" in str(tidecell.client.why(own)))

    cluster.apply(*(job(name, 2, **BOTH) for name in ("one", "two")))
    placed = [cluster.runs(name, 2) for name in ("one", "two")]
    assert sorted(placed) == [["n3", "n5"], ["n4", "n6"]]


def test_a_gangs_own_affinity_by_clique_may_give_its_parts_one_each(cluster, devices):
    up(cluster, devices, "xyxy")
    for one, other in (("left", "right"), ("right", "left")):
        affinity = near(one, CLIQUE) | away_from(other, CLIQUE)
        cluster.apply(*pods(one, 2, labels=gang(4), affinity=affinity, **BOTH))
    placed = [cluster.runs(name, 2) for name in ("left", "right")]
    assert sorted(placed) == [["n1", "n3"], ["n2", "n4"]]


def test_a_gang_with_segments_has_a_clique_for_each(cluster, devices):
    up(cluster, devices, "xyzxy")
    cluster.apply(job("large", 4, labels={"tidecell.io/segment": "2"}, **BOTH))
    assert cluster.runs("large", 4) == ["n1", "n2", "n4", "n5"]


def test_cliques_count_whatever_the_topology_calls_a_rack(cluster, devices):
    tidecell = up(cluster, devices, "xyzy")
    for levels in (f"nvlink: {CLIQUE}", "rack: kubernetes.io/os"):
        tidecell.apply(f"{{kind: Topology, levels: {{{levels}}}}}")
        cluster.apply(job("pair", 2, **BOTH))
        assert cluster.runs("pair", 2) == ["n2", "n4"]
        cluster.kubectl("delete", "job", "pair")
        eventually(lambda: not (cluster.pods("pair") or devices.allocated()))
