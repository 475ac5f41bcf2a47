"""Replicas spread, and preferences count, as they do under kube-scheduler."""

from collections import Counter

from tests.harness import SHARED
from tests.kubernetes.objects import HOST, REQUIRED, ZONE, deployment, job, node, on, pod, pods
from tests.kubernetes.objects import selecting as app_is
from tests.kubernetes.preferences import prefers_away_from, prefers_near, prefers_nodes, spread
from tests.live import eventually

DOOMED = {"key": "DeletionCandidateOfClusterAutoscaler", "effect": "PreferNoSchedule"}


def zoned(zones="xyz", each=2, **fields):
    names = (f"{zone}{number}" for zone in zones for number in range(1, each + 1))
    return [node(name, labels={ZONE: name[0]} | SHARED, **fields) for name in names]


def by_zone(nodes):
    return sorted(Counter(name[0] for name in nodes).values())


def test_replicas_spread_by_default_and_as_they_prefer(cluster):
    cluster.up([*zoned(), node("a-doomed", labels={ZONE: "x"}, taints=[DOOMED])])
    stateful = deployment("stateful", 3) | {"kind": "StatefulSet"}
    cluster.apply(
        deployment("web", 6),
        deployment("model", 6, gpu=1),
        stateful,
        *pods("anyway", 3, **spread("anyway", ZONE, "ScheduleAnyway")),
        *pods("shy", 3, affinity=prefers_away_from("shy", ZONE)),
        pod("picky", affinity=prefers_nodes(HOST, "z2")),
        pod("cache", affinity=prefers_near("reader", HOST), **on("y2")),
        pod("unmet", affinity=prefers_nodes(HOST, "nowhere")),
    )
    assert cluster.runs("web", 6) == ["x1", "x2", "y1", "y2", "z1", "z2"]
    for app in ("anyway", "shy"):
        assert by_zone(cluster.runs(app, 3)) == [1, 1, 1]
    # Replicas with GPUs take three nodes, and leave the others whole.
    assert by_zone(cluster.runs("model", 6)) == [2, 2, 2]
    assert len(set(cluster.placed("model"))) == 3
    assert (cluster.runs("picky"), cluster.runs("cache")) == (["z2"], ["y2"])

    cluster.apply(pod("reader"), pod("friend", affinity=prefers_near("picky", HOST)))
    assert (cluster.runs("reader"), cluster.runs("friend")) == (["y2"], ["z2"])
    assert cluster.runs("unmet") != ["a-doomed"]
    assert by_zone(cluster.runs("stateful", 3)) == [1, 1, 1]


def test_pods_gangs_and_own_jobs_keep_to_their_spread_constraints(cluster):
    cluster.up([*zoned("xy"), *zoned("z", 1, gpu=2), node("bare")])
    cluster.apply(
        job("gang", 6, **spread("gang", ZONE)),
        *pods("wide", 9, gpu=1, **spread("wide", ZONE)),
        *pods("few", 4, **spread("few", ZONE, minDomains=4)),
        job("stuck", 4, **spread("stuck", ZONE, minDomains=4)),
    )
    template = {"metadata": {"labels": {"app": "own"}}, "spec": spread("own", ZONE)}
    cluster.tidecell.submit("own", image="example.com/work:1", replicas=3, pod=template)
    assert by_zone(cluster.runs("gang", 6)) == [2, 2, 2]
    assert by_zone(cluster.runs("own", 3)) == [1, 1, 1]
    # Zone z has room for two, so the others may have three each.
    for app in ("wide", "few", "stuck"):
        cluster.waits(app, saying="spread")
    assert by_zone(cluster.runs("wide", 8)) == [2, 3, 3]
    assert (by_zone(cluster.runs("few", 3)), cluster.placed("stuck")) == ([1, 1, 1], [])

    cluster.kubectl("label", "node", "bare", f"{ZONE}=w")
    assert "bare" in cluster.runs("wide", 9)
    for app in ("few", "stuck"):
        assert by_zone(cluster.runs(app, 4)) == [1, 1, 1, 1]
    assert cluster.accepted("eviction") == []


def test_one_pod_must_meet_all_the_terms_of_an_affinity(cluster):
    cluster.up(zoned("xy", 1))
    cached = {"labelSelector": {"matchLabels": {"cached": "true"}}, "topologyKey": ZONE}
    both = [{"labelSelector": app_is("db"), "topologyKey": ZONE}, cached]
    cluster.apply(pod("db", **on("x1")), pod("cache", labels={"cached": "true"}, **on("x1")))
    cluster.runs("db"), cluster.runs("cache")
    cluster.apply(pod("client", affinity={"podAffinity": {REQUIRED: both}}))
    eventually(lambda: cluster.placed("client") or "client" in cluster.events("FailedScheduling"))
    assert cluster.placed("client") == []

    cluster.apply(pod("cached-db", app="db", labels={"cached": "true"}, **on("y1")))
    assert cluster.runs("client") == ["y1"]
