"""Priority classes, queues and do-not-disrupt, as a user of Kubernetes knows them."""

from tests.kubernetes.objects import an, budget, deployment, job, nodes, on, pod
from tests.live import eventually

LISTED = "{kind: Tenant, name: lab, namespaces: [a]}"
KEEP = {"karpenter.sh/do-not-disrupt": "true"}


def priority_class(name, value, **fields):
    return an("scheduling.k8s.io/v1", "PriorityClass", name, value=value, **fields)


def test_no_pod_is_online_or_more_important_for_its_owners_kind(cluster):
    tidecell = cluster.up(nodes(2), LISTED)
    cluster.apply(job("train", 2, "a", gpu=8))
    cluster.runs("train", 2)
    game = pod("agones", "a", labels={"agones.dev/role": "gameserver"})
    # No test defines this version. The garbage collector would find that the owner is missing.
    owner = {"apiVersion": "agones.dev/v0", "kind": "GameServer", "name": "agones", "uid": "1"}
    game["metadata"]["ownerReferences"] = [owner | {"controller": True}]
    shard = deployment("shard", 1, "a") | {"kind": "StatefulSet"}
    cluster.apply(game, shard, deployment("web", 1, "a", cpu="100m"))
    cluster.apply(deployment("model", 1, "a", gpu=1))

    for app in ("agones", "web", "shard"):
        cluster.runs(app)
    cluster.waits("model", saying="GPU")
    assert (cluster.runs("train", 2), cluster.accepted("eviction")) == (["n1", "n2"], [])
    assert {each["priority"] for each in tidecell.client.jobs()} == {"P2"}


def test_a_higher_class_preempts_a_lower_one_unless_its_policy_is_never(cluster):
    values = {"scavenger": -10, "low": 100, "high": 1000, "vital": 1_000_000}
    polite = priority_class("polite", 2_000_000, preemptionPolicy="Never")
    cluster.apply(polite, *(priority_class(*each) for each in values.items()))
    cluster.up(nodes(1), LISTED)

    def of_class(name, namespace="default"):
        return pod(name, namespace, gpu=4, priorityClassName=name)

    cluster.apply(of_class("scavenger"), of_class("low"))
    cluster.runs("scavenger"), cluster.runs("low")
    cluster.apply(of_class("polite", "a"))
    cluster.waits("polite", saying="never preempts")
    assert cluster.accepted("eviction") == []
    cluster.kubectl("-n", "a", "delete", "pod", "polite")

    # No tenant lists this namespace, so all three are P2.
    for name in ("high", "vital"):
        cluster.apply(of_class(name))
        cluster.runs(name)
    assert cluster.accepted("eviction") == ["scavenger", "low"]

    cluster.apply(pod("claims", "a", gpu=4, labels={"tidecell.io/priority": "P0"}))
    cluster.waits("claims")
    assert cluster.describes(cluster.pods("claims")[0], "PriorityLowered", "tidecell-p0")
    cluster.apply(pod("gold", "a", gpu=8, priorityClassName="tidecell-p0"))
    cluster.waits("gold")
    cluster.end("vital")
    cluster.runs("gold")
    assert cluster.accepted("eviction") == ["scavenger", "low", "high"]


def test_what_must_not_be_disrupted_keeps_its_seat_and_breaks_no_guarantee(cluster):
    owners = """
{kind: Tenant, name: a, namespaces: [a], guarantee: {cell: node}}
---
{kind: Tenant, name: b, namespaces: [b], guarantee: {cell: node}}
---
{kind: Tenant, name: b/vision}
"""
    tidecell = cluster.up(nodes(2), owners)
    queued = job("kept", 1, "b", gpu=8, annotations=KEEP)
    queued["metadata"]["labels"] = {"kueue.x-k8s.io/queue-name": "vision"}
    cluster.apply(queued, budget("guarded", 1, "b"))
    cluster.runs("kept")
    cluster.apply(
        pod("wary", gpu=1, annotations=KEEP),
        deployment("guarded", 1, "b", gpu=1),
        pod("urgent", "b", gpu=8, priorityClassName="tidecell-p0"),
    )
    cluster.waits("wary", saying="do-not-disrupt")
    cluster.waits("urgent", saying="do-not-disrupt")
    cluster.waits("guarded")
    asks = {"tidecell.io/borrow": "true", "kai.scheduler/queue": "a"}
    cluster.apply(pod("willing", gpu=8, annotations=KEEP, labels=asks))
    cluster.runs("willing")
    tenants = {each["name"]: each["tenant"] for each in tidecell.client.jobs()}
    assert (tenants["default.willing"], "b/vision" in tenants.values()) == ("default", True)

    cluster.apply(pod("owner", "a", gpu=8))
    cluster.runs("owner")
    assert cluster.accepted("eviction") == ["willing"]
    cluster.kubectl("-n", "b", "annotate", "pod", "-l", "app=kept", "karpenter.sh/do-not-disrupt-")
    eventually(lambda: cluster.running("urgent"))


def test_the_queues_of_other_schedulers_name_only_tenants_that_the_namespace_may_use(cluster):
    others = "".join(f"\n---\n{{kind: Tenant, name: {n}}}" for n in ("lab/x", "lab/y", "studio"))
    tidecell = cluster.up(nodes(1), LISTED + others)
    kai = deployment("kai", 1, "a")
    kai["metadata"]["labels"] = {"kai.scheduler/queue": "lab-x"}
    cluster.apply(
        kai,
        pod("kueue", "a", labels={"kueue.x-k8s.io/queue-name": "x"}),
        pod("volcano", "a", annotations={"scheduling.volcano.sh/queue-name": "y"}),
        pod("stranger", "a", labels={"kueue.x-k8s.io/queue-name": "studio"}),
    )
    eventually(lambda: len(cluster.running(None)) == 4)
    tenants = {each["name"].split("-")[0]: each["tenant"] for each in tidecell.client.jobs()}
    assert tenants == {
        "a.kai": "lab/x",
        "a.kueue": "lab/x",
        "a.volcano": "lab/y",
        "a.stranger": "lab",
    }


def test_an_upgrade_stops_no_pod_and_ends_what_the_last_release_guessed(cluster, released):
    current, cluster.tidecell.program = cluster.tidecell.program, released
    cluster.apply(priority_class("low", 100), priority_class("vital", 1_000_000))
    tidecell = cluster.up(nodes(2), LISTED)
    cluster.apply(deployment("web", 2, "a", gpu=4, **on("n1")))
    cluster.apply(job("train", 2, "a", gpu=4, priorityClassName="vital", **on("n2")))
    cluster.runs("web", 2), cluster.runs("train", 2)
    cluster.apply(pod("next", "a", gpu=4), pod("beside", "a", **on("n1")))
    cluster.waits("next"), cluster.waits("beside")
    tidecell.down()

    tidecell.program = current
    tidecell.up()
    assert cluster.runs("beside") == ["n1"]
    cluster.apply(pod("low", "a", gpu=4, priorityClassName="low", **on("n2")))
    cluster.waits("low")
    running = [
        each for each in tidecell.client.jobs(states="running") if "beside" not in each["name"]
    ]
    assert {(each["name"][2:5], each["priority"]) for each in running} == {
        ("web", "P2"),
        ("tra", "P0"),
    }
    assert (tidecell.gpus_in_use(), cluster.accepted("eviction")) == (16, [])
    cluster.end("train")
    cluster.runs("low"), cluster.runs("next")
