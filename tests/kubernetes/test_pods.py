"""The tenant, priority and gang of a pod that names Tidecell as its scheduler."""

from tests.kubernetes.objects import an, deployment, job, node, nodes, pod, pods
from tests.live import eventually

TENANT, PRIORITY = "tidecell.io/tenant", "tidecell.io/priority"
TENANTS = """
{kind: Tenant, name: lab, namespaces: [a], max_priority: P1}
---
{kind: Tenant, name: lab/vision}
---
{kind: Tenant, name: studio, namespaces: [b], limit: {gpu: 2}}
"""


def pod_groups(group, version):
    """The definition of a kind of PodGroup."""
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {
        "group": group,
        "scope": "Namespaced",
        "names": {"kind": "PodGroup", "plural": "podgroups"},
        "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
    }
    made = an(
        "apiextensions.k8s.io/v1", "CustomResourceDefinition", f"podgroups.{group}", spec=spec
    )
    made["metadata"]["annotations"] = {"api-approved.kubernetes.io": "unapproved"}
    return made


def test_the_namespace_decides_the_tenant_and_the_tenant_caps_the_priority(cluster):
    tidecell = cluster.up(nodes(2), TENANTS)
    cluster.apply(
        pod("plain"),
        pod("classy", priorityClassName="tidecell-p3"),
        pod("by-label", labels={PRIORITY: "P0"}),
        pod("by-note", annotations={PRIORITY: "P1"}),
        pod("by-class", priorityClassName="tidecell-p0"),
        pod("urgent", "b", priorityClassName="tidecell-p0"),
        pod("capped", "a", priorityClassName="tidecell-p0"),
        pod("child", "a", annotations={TENANT: "lab/vision"}),
        pod("online", "a", labels={"tidecell.io/online": "true"}),
        pod("intruder", "b", labels={TENANT: "lab"}),
        pod("typo", labels={PRIORITY: "urgent"}),
        pod("greedy", "b", gpu=3),
    )
    cluster.waits("intruder", saying="namespace")
    cluster.waits("typo", saying=PRIORITY)
    cluster.waits("greedy", saying="limit")
    eventually(lambda: len(cluster.running(None)) == 9)
    started = [each for each in tidecell.client.jobs() if each["replicas"]]
    assert {each["name"]: (each["tenant"], each["priority"]) for each in started} == {
        "default.plain": ("default", "P2"),
        "default.classy": ("default", "P3"),
        "default.by-label": ("default", "P2"),
        "default.by-note": ("default", "P2"),
        "default.by-class": ("default", "P2"),
        "b.urgent": ("studio", "P0"),
        "a.capped": ("lab", "P1"),
        "a.child": ("lab/vision", "P2"),
        "a.online": ("lab", "P2"),
    }
    eventually(lambda: len(cluster.events("PriorityLowered")) == 4)
    told = cluster.events("PriorityLowered")
    assert (
        told["by-class"] == "it asks for P0 and has P2, since no tenant lists the namespace default"
    )
    assert told["capped"] == "it asks for P0 and has P1, since that is the most for lab"


def test_a_pod_that_says_it_is_online_keeps_off_the_nodes_of_others(cluster):
    cluster.up(nodes(2))
    cluster.apply(pod("batch", gpu=1))
    batch = cluster.runs("batch")
    cluster.apply(deployment("web", 2, labels={"tidecell.io/online": "true"}))
    assert set(cluster.runs("web", 2)).isdisjoint(batch)


def test_each_convention_makes_a_gang(cluster):
    kinds = {
        "x": ("scheduling.x-k8s.io", "v1alpha1"),
        "volcano": ("scheduling.volcano.sh", "v1beta1"),
    }
    cluster.apply(*(pod_groups(*kind) for kind in kinds.values()))
    cluster.kubectl("wait", "crd", "--all", "--for=condition=Established")
    cluster.up(nodes(2))
    light, kueue = "pod-group.scheduling.sigs.k8s.io", "kueue.x-k8s.io/pod-group"
    gangs = {
        "x": {"labels": {"scheduling.x-k8s.io/pod-group": "x"}},
        "volcano": {"annotations": {"scheduling.k8s.io/group-name": "volcano"}},
        "light": {"labels": {f"{light}/name": "light", f"{light}/min-available": "2"}},
        "kueue": {
            "labels": {f"{kueue}-name": "kueue"},
            "annotations": {f"{kueue}-total-count": "2"},
        },
    }
    members = {app: pods(app, 3, gpu=1, **keys) for app, keys in gangs.items()}
    cluster.apply(
        *(an("/".join(kinds[app]), "PodGroup", app, spec={"minMember": 2}) for app in kinds),
        *(each[0] for each in members.values()),
    )
    for app in gangs:
        cluster.waits(app, saying="2")
    assert cluster.accepted("binding") == []

    for count in (2, 3):
        cluster.apply(*(each[count - 1] for each in members.values()))
        for app in gangs:
            cluster.runs(app, count)


def test_a_gang_may_have_pods_of_different_shapes(cluster):
    """As a Ray cluster's head and workers are."""
    cluster.up(nodes(2))
    group = {"tidecell.io/pod-group": "ray", "tidecell.io/min-available": "3"}
    cluster.apply(pod("blocker", gpu=1))
    cluster.runs("blocker")
    cluster.apply(pod("head", labels=group), *pods("worker", 2, gpu=8, labels=group))
    cluster.waits("head", saying="GPU")
    assert cluster.accepted("binding") == ["blocker"]

    cluster.end("blocker")
    assert (len(cluster.runs("head")), cluster.runs("worker", 2)) == (1, ["n1", "n2"])


def test_a_job_that_works_through_a_list_is_no_gang(cluster):
    cluster.up(nodes(1))
    cluster.apply(job("list", 2, completions=3, gpu=8))
    cluster.waits("list")
    assert cluster.runs("list") == ["n1"]

    def finish():
        cluster.end("list")
        return [each["status"]["phase"] for each in cluster.pods("list")] == ["Succeeded"] * 3

    eventually(finish)
    cluster.kubectl("wait", "job/list", "--for=condition=Complete")


def test_a_pod_that_waits_follows_tenants_and_pools_that_come_later(cluster):
    tidecell = cluster.up(nodes(1))
    cluster.apply(
        pod("early", "a", labels={TENANT: "lab"}),
        pod("picky", "a", nodeSelector={"disk": "fast"}),
        pod("absurd", cpu="1e200"),
    )
    cluster.waits("early", saying="namespace")
    cluster.waits("picky", saying="selector")
    cluster.waits("absurd", saying="too large")

    tidecell.apply(TENANTS)
    cluster.runs("early")
    cluster.add(node("new", labels={"disk": "fast", "tidecell.io/pool": "fast"}))
    assert cluster.runs("picky") == ["new"]
    assert {each["tenant"] for each in tidecell.client.jobs(states=["starting", "running"])} == {
        "lab"
    }


def test_pods_beyond_a_gangs_size_follow_it_and_cancelling_evicts(cluster):
    tidecell = cluster.up(nodes(2))
    cluster.apply(pod("blocker", gpu=8))
    cluster.runs("blocker")
    group = {"tidecell.io/pod-group": "pair", "tidecell.io/min-available": "2"}
    cluster.apply(*pods("pair", 4, gpu=5, labels=group))
    cluster.waits("pair", 2, saying="must start before it")
    assert cluster.placed("pair") == []

    tidecell.cli("cancel", "default.blocker")
    assert cluster.runs("pair", 2) == ["n1", "n2"]
    assert (cluster.pods("blocker"), tidecell.state_of("default.blocker")) == ([], "cancelled")

    eventually(lambda: len(tidecell.client.jobs(states="waiting")) == 2)
    tidecell.client.cancel("default.pair-3")
    eventually(lambda: cluster.accepted("eviction") == ["blocker", "pair-3"])
    assert cluster.runs("pair", 2) == ["n1", "n2"]
