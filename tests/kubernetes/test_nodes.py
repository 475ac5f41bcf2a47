"""Nodes, what others run on them, and who picks their GPUs."""

import pytest

from tests.kubernetes.objects import DEDICATED, job, node, nodes, pod, pods
from tests.live import eventually
from tidecell import InputError

POOL = "tidecell.io/pool"


def test_nodes_are_discovered_and_followed(cluster):
    tidecell = cluster.up(
        [
            node("gpu", labels={"tidecell.io/rack": "r1"}, allocatable={"rdma/hca": "2"}),
            node("large", allocatable={"cpu": "128", "memory": "1Ti"}),
            node("named", labels={"tidecell.io/type": "fast", POOL: "inference"}),
        ]
    )
    cluster.add(node("cpu", gpu=0, allocatable={"cpu": "16", "memory": "64Gi"}))
    eventually(lambda: len(tidecell.client.nodes()) == 4)
    assert {n["name"]: (n["type"], n["pool"], n["rack"]) for n in tidecell.client.nodes()} == {
        "gpu": ("8xa100", "default", "r1"),
        "large": ("8xa100-128c-1024g", "default", None),
        "named": ("fast", "inference", None),
        "cpu": ("cpu-16c-64g", "default", None),
    }
    types = {each["name"]: each for each in tidecell.client.documents("nodetypes")}
    assert types["8xa100"]["custom"]["rdma.hca"] == 2
    with pytest.raises(InputError, match="label"):
        tidecell.apply("{kind: Nodes, names: extra, type: fast}")

    cluster.apply(pod("served", gpu=1, labels={POOL: "inference"}))
    assert cluster.runs("served") == ["named"]


def test_nothing_new_starts_on_a_node_that_is_cordoned_or_not_ready(cluster):
    tidecell = cluster.up(nodes(2))
    cluster.apply(pod("old", gpu=1))
    cluster.runs("old")
    cluster.kubectl("cordon", "n1")
    cluster.set_ready("n2", False)
    eventually(lambda: "ready" not in [each["state"] for each in tidecell.client.nodes()])

    cluster.apply(*pods("new", 2, gpu=7))
    cluster.waits("new", 2)
    cluster.set_ready("n2", True)
    assert cluster.runs("new") == ["n2"]
    cluster.kubectl("uncordon", "n1")
    assert cluster.runs("new", 2) == ["n1", "n2"]
    assert cluster.running("old")


def test_pods_of_other_schedulers_count_and_a_broken_guarantee_is_reported(cluster):
    owner = "{kind: Tenant, name: a, namespaces: [a], guarantee: {cell: node, count: 2}}"
    tidecell = cluster.up(nodes(2), owner)
    other = {"schedulerName": "default-scheduler"}
    cluster.apply(pod("squatter", gpu=2, nodeName="n1", **other), pod("theirs", **other))
    assert "a" in eventually(lambda: tidecell.alerts("guarantee_short"))[0].split()

    cluster.apply(*pods("owner", 2, namespace="a", gpu=8))
    assert cluster.runs("owner") == ["n2"]
    cluster.waits("owner")
    cluster.end("squatter")
    assert cluster.runs("owner", 2) == ["n1", "n2"]
    assert (cluster.accepted("eviction"), cluster.placed("theirs")) == ([], [])


def test_the_cpus_of_other_schedulers_pods_count(cluster):
    cluster.add(*nodes(1, gpu=0))
    cluster.apply(pod("squatter", cpu=40, schedulerName="default-scheduler", nodeName="n1"))
    cluster.tidecell.up()
    cluster.apply(*pods("work", 3, cpu=12))
    cluster.waits("work", saying="CPU")
    assert cluster.runs("work", 2) == ["n1", "n1"]


def test_an_exact_pool_names_gpus_and_shares_them(cluster):
    tidecell = cluster.up(nodes(1, gpu=4, taints=[DEDICATED]))
    tidecell.apply("{kind: Pool, name: default, gpus: exact}")
    cluster.apply(
        *pods("half", 2, annotations={"tidecell.io/gpu": "0.5"}),
        job("two", 1, annotations={"tidecell.io/gpu": "2"}),
        pod("plugin", gpu=1),
    )
    cluster.runs("half", 2)
    cluster.runs("two")
    cluster.waits("plugin", saying="tidecell.io/gpu")
    tidecell.apply("""
        kind: Job
        name: own
        image: local/trainer
        command: echo $NVIDIA_VISIBLE_DEVICES
        resources: {gpu: 1}
    """)
    assert tidecell.finished("own")["state"] == "succeeded"

    half, other_half, two = (
        each["metadata"]["annotations"]["tidecell.io/gpus"]
        for each in cluster.pods("half") + cluster.pods("two")
    )
    assert half == other_half
    assert sorted([half, *two.split(","), tidecell.client.logs("own").strip()]) == list("0123")


def test_the_device_plugin_gives_no_fractions(cluster):
    tidecell = cluster.up(nodes(1))
    with pytest.raises(InputError, match="exact"):
        tidecell.apply("{kind: Job, name: half, image: trainer, resources: {gpu: 0.5}}")
    cluster.apply(pod("half", annotations={"tidecell.io/gpu": "0.5"}))
    cluster.waits("half", saying="exact")


def test_a_guarantee_outlasts_changes_to_the_nodes_that_it_rests_on(cluster):
    documents = """
        {kind: NodeType, name: 8xa100, cpu: 1, memory: 1Gi, gpu: 8, levels: {numa: 4}}
        ---
        {kind: Tenant, name: a, namespaces: [a], guarantee: {type: 8xa100, cell: numa, count: 4}}
    """
    odd = {"example.com/bytes": "1Ti", "cpu": "0", "memory": "0"}
    tidecell = cluster.up([*nodes(2), node("odd", gpu=0, allocatable=odd)], documents)
    types = {each["name"]: each for each in tidecell.client.documents("nodetypes")}
    assert (types["8xa100"]["cpu"], types["8xa100"]["levels"]) == (64, {"numa": 4})

    def types_of_nodes():
        return {each["name"]: each["type"] for each in tidecell.client.nodes()}

    cluster.kubectl("label", "node", "n1", "tidecell.io/type=other")
    cluster.kubectl("delete", "node", "n2")
    eventually(lambda: tidecell.alerts("hardware_changed") and tidecell.alerts("guarantee_short"))
    cluster.apply(job("owner", 2, "a", gpu=4, labels={"tidecell.io/within": "node"}))
    assert cluster.runs("owner", 2) == ["n1", "n1"]

    cluster.end("owner")
    tidecell.finished("a.owner")
    cluster.add(node("n3"), node("n4"))
    now = {"n1": "other", "n3": "8xa100", "n4": "8xa100", "odd": "cpu-0c-0g"}
    eventually(lambda: types_of_nodes() == now)
