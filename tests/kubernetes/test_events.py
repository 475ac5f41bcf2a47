"""A pod's events and conditions name nothing that the readers of its namespace may not see."""

from tests.kubernetes.objects import budget, deployment, nodes, pod
from tests.live import eventually

TENANTS = """
{kind: Tenant, name: ours, namespaces: [a], guarantee: {cell: node}}
---
{kind: Tenant, name: zebras, namespaces: [b], guarantee: {cell: node}}
"""
HIDDEN = "another tenant's work"


def all_in(cluster, namespace):
    return cluster.kubectl("-n", namespace, "get", "pods,events", "-o", "json")


def test_an_evicted_pod_is_not_told_whose_pod_took_its_place(cluster):
    tidecell = cluster.up(nodes(2), TENANTS)
    for name in ("seated", "borrower"):
        cluster.apply(pod(name, "a", gpu=8))
        cluster.runs(name)
    cluster.apply(pod("zebra", "b", gpu=8))

    told = eventually(lambda: cluster.events("Preempted").get("borrower"))
    assert told == f"its loan was called back for {HIDDEN} (P2), which needs 8 GPUs"
    assert "zebra" not in all_in(cluster, "a")
    assert "b.zebra" in eventually(lambda: tidecell.alerts("call_back"))[0]


def test_a_waiting_pod_is_told_of_no_other_tenant_or_budget(cluster):
    tidecell = cluster.up(nodes(2), TENANTS)
    willing = {"tidecell.io/borrow": "true"}
    cluster.apply(deployment("zebra", 2, "b", gpu=8, labels=willing), budget("zebra", 2, "b"))
    cluster.runs("zebra", 2)
    stray = pod("stray", "a", annotations={"tidecell.io/tenant": "ours/zebr"})
    cluster.apply(pod("owner", "a", gpu=8), stray)

    cluster.waits("owner", saying=f"a disruption budget does not let {HIDDEN}")
    cluster.waits("stray", saying="there is no tenant")
    eventually(lambda: {"owner", "stray"} <= cluster.events("FailedScheduling").keys())
    assert "zebra" not in all_in(cluster, "a")
    assert "the disruption budget b/zebra" in tidecell.client.why("a.owner")["reason"]["message"]
