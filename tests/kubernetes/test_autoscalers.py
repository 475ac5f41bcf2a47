"""What Cluster Autoscaler and Karpenter read of pods, and what they do to nodes."""

from tests.kubernetes.kubelet import path_of
from tests.kubernetes.objects import name_of, node, nodes, pod, pods
from tests.live import eventually

POOL = "tidecell.io/pool"
H100 = {"nvidia.com/gpu.product": "NVIDIA-H100-80GB-HBM3"}
TENANTS = """
    {kind: Tenant, name: a, namespaces: [a], guarantee: {cell: node}}
    ---
    {kind: Tenant, name: b, namespaces: [b], limit: {gpu: 4}}
"""


def reason_of(made):
    conditions = made["status"].get("conditions", ())
    return next((c.get("reason") for c in conditions if c["type"] == "PodScheduled"), None)


def asking(cluster):
    """The pods for which both would add a node."""
    return sorted(
        name_of(each)
        for each in cluster.pods()
        if reason_of(each) == "Unschedulable"
        and not (each["spec"].get("nodeName") or each["status"].get("nominatedNodeName"))
    )


def another_type(name, **labels):
    made = node(name, labels=labels)
    made["metadata"]["labels"] |= H100
    return made


def scale_down(cluster, name):
    cluster.kubectl("taint", "node", name, "ToBeDeletedByClusterAutoscaler=1:NoSchedule")
    cluster.kubectl("drain", name, "--force", "--grace-period=0")
    cluster.kubectl("delete", "node", name)


def test_only_a_lack_of_hardware_asks_for_nodes_and_those_of_any_type_come_and_go(cluster):
    tidecell = cluster.up(nodes(1), TENANTS)
    cluster.apply(pod("owner", "a", gpu=8))
    cluster.runs("owner")
    gang = {"tidecell.io/pod-group": "gang", "tidecell.io/min-available": "2"}
    cluster.apply(
        *pods("limited", 5, namespace="b", gpu=2),
        pod("beyond", "b", gpu=16),
        pod("half-gang", gpu=1, labels=gang),
        pod("wrong", labels={"tidecell.io/online": "maybe"}),
        pod("large", cpu=100, labels={POOL: "large"}, nodeSelector={POOL: "large"}),
    )
    eventually(lambda: all(map(reason_of, cluster.pods("limited") + cluster.pods("large"))))
    others = {"beyond": "Limit", "half-gang": "IncompleteGang", "wrong": "BadInput"}
    eventually(lambda: {app: reason_of(cluster.pods(app)[0]) for app in others} == others)
    assert [name.split("-")[0] for name in asking(cluster)] == ["large", "limited", "limited"]

    large = node("big", gpu=0, labels={POOL: "large"}, allocatable={"cpu": "128"})
    cluster.add(another_type("new"), large)
    assert (cluster.runs("limited", 2), cluster.runs("large")) == (["new", "new"], ["big"])
    eventually(lambda: not asking(cluster))

    tidecell.down()
    tidecell.up(tidecell.write(TENANTS))
    tidecell.apply(TENANTS)
    owners = {each["name"]: each["owners"] for each in tidecell.client.nodes()}
    assert owners == {"n1": ["a"], "new": [""], "big": [""]}

    cluster.apply(pod("next", cpu=100, labels={POOL: "large"}, nodeSelector={POOL: "large"}))
    cluster.waits("next")
    for name in ("big", "new"):
        scale_down(cluster, name)
    eventually(lambda: [each["name"] for each in tidecell.client.nodes()] == ["n1"])
    assert "next" in asking(cluster)
    assert [each for each in tidecell.client.decisions() if each["kind"] == "alert"] == []
    cluster.add(large)
    assert cluster.runs("next") == ["big"]


def test_a_preemptor_is_nominated_for_as_long_as_its_place_holds(cluster):
    cluster.up(nodes(1), "{kind: Tenant, name: a, namespaces: [a]}")
    victim = pod("victim", "a", gpu=8, priorityClassName="tidecell-p2")
    cluster.apply(victim)
    cluster.runs("victim")
    cluster.kubelet.silent.add("n1")  # So its victim takes long to stop.
    cluster.apply(pod("urgent", "a", gpu=8, priorityClassName="tidecell-p1"))

    def nominated():
        return eventually(lambda: cluster.pods("urgent"))[0]["status"].get("nominatedNodeName")

    assert eventually(nominated) == "n1"
    assert (reason_of(cluster.pods("urgent")[0]), asking(cluster)) == ("Unschedulable", [])
    cluster.kubectl("cordon", "n1")
    eventually(lambda: asking(cluster) == ["urgent"])
    cluster.kubectl("uncordon", "n1")
    eventually(nominated)
    cluster.kubelet.silent.clear()
    cluster.plane.api.delete(path_of(victim), params={"gracePeriodSeconds": 0})
    assert cluster.runs("urgent") == ["n1"]
    eventually(lambda: not nominated())
