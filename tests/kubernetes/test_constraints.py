"""A pod is bound only where all that it requires holds, or else is told why it waits."""

from tests.kubernetes.objects import (
    DEDICATED,
    HOST,
    RACK,
    REQUIRED,
    ZONE,
    an,
    away_from,
    claim,
    container,
    job,
    name_of,
    near,
    node,
    nodes,
    on,
    pod,
    pods,
    terms,
    using,
    volume,
)


def test_selectors_node_affinity_and_taints(cluster):
    spot = {"key": "spot", "effect": "NoSchedule"}
    cluster.up(
        [
            node("old", labels={"generation": "1"}),
            node("new", labels={"generation": "3"}, taints=[DEDICATED]),
            node("spot", taints=[spot]),
        ]
    )
    cluster.apply(
        pod("selects", nodeSelector={"generation": "1"}),
        pod("newer", affinity={"nodeAffinity": {REQUIRED: terms("generation", "Gt", "2")}}),
        pod("tolerates", tolerations=[spot | {"operator": "Exists"}], **on("spot")),
        pod("intolerant", **on("spot")),
        pod("nowhere", nodeSelector={"generation": "9"}),
    )
    placed = [cluster.runs(app) for app in ("selects", "newer", "tolerates")]
    assert placed == [["old"], ["new"], ["spot"]]
    cluster.waits("intolerant", saying="taint")
    cluster.waits("nowhere", saying="selector")

    cluster.kubectl("taint", "node", "spot", "spot-")
    cluster.kubectl("label", "node", "new", "generation=9", "--overwrite")
    assert (cluster.runs("intolerant"), cluster.runs("nowhere")) == (["spot"], ["new"])


def test_affinity_and_anti_affinity_between_pods(cluster):
    cluster.up([node(f"{zone}{i}", labels={ZONE: zone}) for zone in "xy" for i in (1, 2)])
    cluster.apply(pod("friend", affinity=near("cache", HOST)))
    cluster.waits("friend", saying="affinity")

    cluster.apply(pod("cache", affinity=away_from("noisy", ZONE), **on("y2")))
    assert cluster.runs("friend") == ["y2"]
    cluster.apply(*pods("noisy", 3, gpu=8), *pods("apart", 5, affinity=away_from("apart", HOST)))
    assert cluster.runs("noisy", 2) == ["x1", "x2"]
    assert cluster.runs("apart", 4) == ["x1", "x2", "y1", "y2"]
    cluster.waits("noisy")
    cluster.waits("apart", saying="affinity")


def test_a_pod_never_evicts_the_pod_that_it_must_be_near(cluster):
    cluster.up(nodes(2))
    cluster.apply(pod("large", app="cache", gpu=8, priorityClassName="tidecell-p3", **on("n1")))
    cluster.runs("cache")
    cluster.apply(pod("client", gpu=4, affinity=near("cache", HOST)))
    cluster.waits("client")
    assert cluster.accepted("eviction") == []

    cluster.apply(pod("filler", gpu=7, priorityClassName="tidecell-p3", **on("n2")))
    cluster.runs("filler")
    cluster.apply(pod("small", app="cache", gpu=1, priorityClassName="tidecell-p3", **on("n2")))
    assert (cluster.runs("client"), cluster.accepted("eviction")) == (["n2"], ["filler"])


def test_affinity_and_topology_within_a_gang(cluster):
    cluster.up([node(f"{rack}{i}", labels={RACK: rack}) for rack in "xy" for i in (1, 2)])
    cluster.apply(job("apart", 4, affinity=away_from("apart", HOST)), pod("one", gpu=1, **on("x1")))
    assert cluster.runs("apart", 4) == ["x1", "x2", "y1", "y2"]
    cluster.runs("one")

    cluster.apply(job("racked", 2, gpu=8, affinity=near("racked", RACK)))
    assert cluster.runs("racked", 2) == ["y1", "y2"]
    cluster.apply(job("within", 3, gpu=4, labels={"tidecell.io/within": "node"}))
    cluster.waits("within", 3)
    cluster.apply(job("spread", 2, gpu=1, labels={"tidecell.io/strategy": "strict_spread"}))
    assert cluster.runs("spread", 2) == ["x1", "x2"]


def test_a_host_port_is_given_once_on_each_node(cluster):
    cluster.up(nodes(2))
    cluster.apply(*pods("game", 3, main={"ports": [{"containerPort": 7777, "hostPort": 7777}]}))
    assert cluster.runs("game", 2) == ["n1", "n2"]
    cluster.waits("game", saying="port")

    cluster.kubectl("delete", "pod", name_of(cluster.running("game")[0]))
    assert cluster.runs("game", 2) == ["n1", "n2"]
    assert len(cluster.accepted("binding")) == 3


def test_volumes_and_gates(cluster):
    cluster.up(nodes(3))
    cluster.apply(pod("gated", schedulingGates=[{"name": "example.com/wait"}]))
    cluster.apply(pod("reader", **using("disk")))
    cluster.waits("reader", saying="disk")

    cluster.apply(*volume("disk", "n3"), *volume("single", "n2", "ReadWriteOncePod"))
    cluster.apply(*pods("writer", 2, **using("single")))
    assert (cluster.runs("reader"), cluster.runs("writer")) == (["n3"], ["n2"])
    cluster.waits("writer", saying="ReadWriteOncePod")
    assert cluster.placed("gated") == []

    cluster.kubectl("patch", "pod", "gated", "-p", '{"spec": {"schedulingGates": null}}')
    cluster.runs("gated")


def test_every_kind_of_request_counts(cluster):
    """Each pod needs 40 of a node's 64 CPUs, or its one adapter or place for a pod."""
    sidecar = container("sidecar", cpu=20, restartPolicy="Always")
    adapter = {"resources": {"limits": {"rdma/hca": 1}}}
    ways = {
        "init": {"initContainers": [container("init", cpu=40)]},
        "sidecar": {"cpu": 20, "initContainers": [sidecar]},
        "whole": {"resources": {"requests": {"cpu": 40}}},
        "overhead": {"runtimeClassName": "heavy"},
        "adapter": {"main": adapter},
        "crowded": {},
    }
    room = {"adapter": {"rdma/hca": "1"}, "crowded": {"pods": "1"}}
    cluster.up([node(way, gpu=0, allocatable=room.get(way)) for way in ways])
    overhead = {"handler": "vm", "overhead": {"podFixed": {"cpu": 39}}}
    cluster.apply(an("node.k8s.io/v1", "RuntimeClass", "heavy", **overhead))
    cluster.apply(*(each for way in ways for each in pods(way, 2, **ways[way], **on(way))))
    for way in ways:
        cluster.waits(way)
        assert cluster.runs(way) == [way]


def test_a_constraint_that_is_not_supported_leaves_a_pod_pending_and_says_so(cluster):
    cluster.up([node(zone, labels={ZONE: zone}) for zone in "xy"])
    spread = {"maxSkew": 1, "topologyKey": ZONE, "whenUnsatisfiable": "DoNotSchedule"}
    cluster.apply(
        pod("spread", topologySpreadConstraints=[spread | {"topologyKey": RACK}]),
        pod("wishes", topologySpreadConstraints=[spread | {"whenUnsatisfiable": "ScheduleAnyway"}]),
        claim("later"),
        pod("unbound", **using("later")),
        job(
            "zonal", 2, affinity=away_from("zonal", ZONE), labels={"tidecell.io/min-available": "2"}
        ),
    )
    causes = {"spread": "spread", "unbound": "not bound", "zonal": "anti-affinity"}
    for app, cause in causes.items():
        cluster.waits(app, saying=cause)
        assert cluster.describes(cluster.pods(app)[0], "FailedScheduling", cause)
    cluster.runs("wishes")
    assert cluster.accepted("binding") == ["wishes"]
