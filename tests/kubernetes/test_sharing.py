"""Guarantees, loans and evictions, through kubectl and the real controllers."""

from tests.kubernetes.audit import node_of
from tests.kubernetes.objects import budget, deployment, job, name_of, nodes, pod, pods
from tests.kubernetes.webhook import Webhook
from tests.live import eventually

OWNER = "{kind: Tenant, name: a, namespaces: [a], guarantee: {cell: node}}"
TWO_OWNERS = OWNER + "\n---\n{kind: Tenant, name: b, guarantee: {cell: node}}"
NO_GANG = {"tidecell.io/min-available": "1"}
BORROW, PACK = {"tidecell.io/borrow": "true"}, {"tidecell.io/strategy": "pack"}


def spare(cluster, app):
    """The disruptions that its budget allows, once the controller has counted its pods."""
    status = cluster.plane.get(f"/apis/policy/v1/namespaces/default/poddisruptionbudgets/{app}")
    return status["status"]["currentHealthy"], status["status"]["disruptionsAllowed"]


def test_a_gang_waits_and_then_starts_whole(cluster):
    tidecell = cluster.up(nodes(3))
    cluster.apply(job("first", 1, gpu=8))
    cluster.runs("first")

    cluster.apply(job("gang", 3, gpu=8))
    cluster.waits("gang", 3, saying="GPU")
    assert cluster.describes(cluster.pods("gang")[0], "FailedScheduling", "GPU")
    assert cluster.placed("gang") == []
    assert tidecell.state_of("default.gang") == "waiting"

    cluster.end("first")
    assert cluster.runs("gang", 3) == ["n1", "n2", "n3"]
    cluster.end("gang")
    cluster.kubectl("wait", "job/gang", "--for=condition=Complete")
    assert tidecell.finished("default.gang")["state"] == "succeeded"
    assert tidecell.gpus_in_use() == 0


def test_an_owner_reclaims_a_whole_node_from_scattered_borrowers(cluster):
    cluster.up(nodes(2), TWO_OWNERS)
    cluster.apply(job("sweep", 16, gpu=1, labels=NO_GANG))
    cluster.runs("sweep", 16)
    by_node = sorted(cluster.running("sweep"), key=node_of)
    for each in by_node[:3] + by_node[11:]:
        cluster.kubelet.end(each)
    assert cluster.runs("sweep", 8) == ["n1"] * 5 + ["n2"] * 3

    cluster.apply(job("owner", 1, "a", gpu=8))
    assert cluster.runs("owner") == ["n2"]
    victims = sorted(map(name_of, by_node[8:11]))
    assert sorted(cluster.accepted("eviction")) == victims
    eventually(lambda: sorted(cluster.events("Preempted")) == victims)
    assert all("needs 8 GPUs" in message for message in cluster.events("Preempted").values())
    assert cluster.kubectl("get", "job/sweep", "-o", "jsonpath={.status.failed}") == ""


def test_a_pod_with_a_long_grace_borrows_only_if_it_says_so(cluster):
    cluster.up(nodes(1), OWNER)
    slow = {"gpu": 1, "terminationGracePeriodSeconds": 600}
    cluster.apply(pod("slow", **slow), pod("willing", labels=BORROW, **slow))
    cluster.runs("willing")
    cluster.waits("slow")


def test_a_growing_deployment_of_a_higher_class_displaces_training(cluster):
    tidecell = cluster.up(nodes(3), "{kind: Tenant, name: games, namespaces: [default]}")
    cluster.apply(deployment("game", 2, gpu=4, labels=PACK, priorityClassName="tidecell-p1"))
    cluster.runs("game", 2)
    cluster.apply(job("train", 2, gpu=8))
    cluster.runs("train", 2)
    training = list(map(name_of, cluster.pods("train")))

    cluster.kubectl("scale", "deployment/game", "--replicas=3")
    cluster.runs("game", 3)
    cluster.runs("train", 0)
    assert sorted(cluster.accepted("eviction")) == training
    eventually(lambda: tidecell.gpus_in_use() == 12)


def test_a_pod_whose_budget_has_nothing_to_spare_is_not_chosen(cluster):
    cluster.up(nodes(2), TWO_OWNERS)
    cluster.apply(*pods("plain", 2, gpu=4))
    nodes_of_plain = cluster.runs("plain", 2)
    # It would otherwise be the cheaper victim.
    cluster.apply(pod("guarded", gpu=1, labels=BORROW), budget("guarded", 1))
    eventually(lambda: spare(cluster, "guarded") == (1, 0))

    cluster.apply(job("owner", 1, "a", gpu=8))
    assert cluster.runs("owner") == nodes_of_plain[:1]
    assert "guarded" not in cluster.accepted("eviction")
    assert cluster.running("guarded")


def test_a_budget_holds_up_a_guarantee_with_an_alert_until_it_allows(cluster):
    tidecell = cluster.up(nodes(1), OWNER)
    cluster.apply(*pods("guarded", 2, gpu=4, labels=BORROW), budget("guarded", 2))
    eventually(lambda: spare(cluster, "guarded") == (2, 0))

    cluster.apply(job("owner", 1, "a", gpu=8))
    assert "guarded" in eventually(lambda: tidecell.alerts("held_by_budget"))[0]
    cluster.waits("owner", saying="budget")
    assert cluster.accepted("eviction") == []

    cluster.apply(budget("guarded", 0))
    assert cluster.runs("owner") == ["n1"]


def test_after_a_refused_eviction_the_claimant_plans_again(cluster):
    tidecell = cluster.up(nodes(2), TWO_OWNERS)
    cluster.apply(*pods("borrower", 2, gpu=8))
    cluster.runs("borrower", 2)

    def all_but_the_first(name, earlier):
        return bool(earlier) and name != earlier[0]

    with Webhook(cluster.plane, "eviction", all_but_the_first) as webhook:
        cluster.apply(job("owner", 1, "a", gpu=8))
        cluster.runs("owner")
    [kept] = cluster.running("borrower")
    assert name_of(kept) == webhook.asked[0]
    assert tidecell.state_of(f"default.{name_of(kept)}") == "running"
    assert tidecell.gpus_in_use() == 16


def test_pods_are_not_evicted_over_and_over_for_more_than_their_budget_allows(cluster):
    tidecell = cluster.up(nodes(1), OWNER)
    cluster.apply(deployment("web", 2, gpu=2), budget("web", 1), deployment("other", 1, gpu=2))
    eventually(lambda: spare(cluster, "web") == (2, 1) and cluster.running("other"))

    def refusals():
        return [each for each in tidecell.client.decisions() if each["kind"] == "spared"]

    cluster.apply(pod("owner", "a", gpu=8))
    # The first try evicts one. Its replacement comes to the same node, so the next evicts none.
    eventually(lambda: len(refusals()) >= 3)
    cluster.runs("web", 2), cluster.runs("other")
    cluster.waits("owner", saying="budget")
    assert sorted(name.split("-")[0] for name in cluster.accepted("eviction")) == ["other", "web"]

    cluster.apply(budget("web", 0))
    cluster.runs("owner")
