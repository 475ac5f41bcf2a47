"""Nodes' labels make the levels, and a gang's affinity and annotations keep it within them."""

import json
from datetime import timedelta

import pytest

from tests.kubernetes import sets
from tests.kubernetes.audit import holds_a_node, node_of
from tests.kubernetes.objects import ZONE, job, name_of, near, node, on, pod
from tests.kubernetes.test_configuration import config_map, says
from tests.live import eventually

BLOCK, CLIQUE, ROW = "example.com/block", "nvidia.com/gpu.clique", "example.com/row"
KUEUE, KAI = "kueue.x-k8s.io/podset-", "kai.scheduler/"
TOPOLOGY = f"{{kind: Topology, levels: {{zone: {ZONE}, block: {BLOCK}, rack: {CLIQUE}}}}}"
SEGMENTS = {
    "tidecell": {"tidecell.io/segment": "2", "tidecell.io/segment-within": "rack"},
    "kueue": {KUEUE + "slice-required-topology": CLIQUE, KUEUE + "slice-size": "2"},
    "layers": {
        KUEUE + "slice-required-topology-constraints": json.dumps([{"topology": CLIQUE, "size": 2}])
    },
    "kai": {KAI + "segment-topology-required-placement": CLIQUE, KAI + "segment-size": "2"},
}


def racks(*names):
    """A node's name is its block, its rack and a number."""
    return [node(n, labels={ZONE: "z", BLOCK: n[0], CLIQUE: n[1], ROW: n[2]}) for n in names]


def indexed(name, size, **fields):
    made = job(name, size, gpu=8, **fields)
    made["spec"]["completionMode"] = "Indexed"
    return made


def ranked(name, index, size, notes, **fields):
    """A pod of a Kueue pod group."""
    group = {"name": name, "total-count": str(size), "pod-index": str(index)}
    labels = {f"kueue.x-k8s.io/pod-group-{key}": value for key, value in group.items()}
    return pod(f"{name}-{index}", app=name, gpu=8, labels=labels, annotations=notes, **fields)


def racks_of(cluster, app, count):
    """In the order of their names."""
    cluster.runs(app, count)
    return "".join(node_of(each)[1] for each in cluster.pods(app) if holds_a_node(each))


def layout_of(tidecell, name):
    [found] = (j for j in tidecell.client.jobs() if j["name"] == name and j["state"] != "cancelled")
    spec = tidecell.client.job(found["id"])["spec"]
    return {key: spec[key] for key in ("within", "segment", "segment_within") if spec.get(key)}


def domains_in(tidecell):
    return {each["name"]: each["domains"] for each in tidecell.client.nodes()}


def test_labels_and_a_topology_from_a_config_map_make_the_levels(cluster):
    tidecell = cluster.up(racks("ax1"))
    assert domains_in(tidecell) == {"ax1": {"zone": "z", "rack": "x"}}

    cluster.apply(config_map("levels", levels=f"{{kind: Topology, levels: {{block: {BLOCK}}}}}"))
    says(cluster, "levels", "Applied")
    assert domains_in(tidecell) == {"ax1": {"block": "a", "rack": "x"}}
    cluster.kubectl("label", "node", "ax1", f"{BLOCK}=b", f"{CLIQUE}=y", "--overwrite")
    eventually(lambda: domains_in(tidecell) == {"ax1": {"block": "b", "rack": "y"}})

    cluster.apply(config_map("levels", levels=f"{{kind: Topology, levels: {{rack: {ROW}}}}}"))
    eventually(lambda: domains_in(tidecell) == {"ax1": {"rack": "1"}})
    cluster.kubectl("label", "node", "ax1", "tidecell.io/rack=own")
    eventually(lambda: domains_in(tidecell) == {"ax1": {"rack": "own"}})

    cluster.kubectl("-n", "tidecell", "delete", "configmap", "levels")
    eventually(lambda: tidecell.http("DELETE", "/v1/documents/Topology/default").is_success)
    assert domains_in(tidecell) == {"ax1": {"zone": "z", "rack": "own"}}


def test_affinity_and_annotations_mean_within(cluster):
    tidecell = cluster.up(racks("ax1", "ay1", "bx1", "by1", "bz1"), TOPOLOGY)
    cluster.apply(pod("busy", gpu=1, **on("ay1")))
    cluster.runs("busy")
    on_the_job = job("owner", 3, gpu=8)
    on_the_job["metadata"]["annotations"] = {KAI + "topology-required-placement": BLOCK}
    ways = [
        job("affinity", 3, gpu=8, affinity=near("affinity", BLOCK)),
        job("kueue", 3, gpu=8, annotations={KUEUE + "required-topology": BLOCK}),
        job("kai", 3, gpu=8, annotations={KAI + "topology-required-placement": "block"}),
        job("queue", 3, completions=9, gpu=8, annotations={KUEUE + "required-topology": BLOCK}),
        on_the_job,
    ]
    for way in ways:
        cluster.apply(way)
        assert cluster.runs(name_of(way), 3) == ["bx1", "by1", "bz1"]
        assert layout_of(tidecell, f"default.{name_of(way)}") == {"within": "block"}
        cluster.kubectl("delete", "job", name_of(way))
        cluster.runs(name_of(way), 0)

    # A gang that no block can hold is not split, as one that was only guessed would be.
    cluster.apply(job("large", 4, gpu=8, annotations={KUEUE + "required-topology": BLOCK}))
    cluster.waits("large", 4, saying="block")
    cluster.apply(job("wishes", 4, gpu=8, annotations={KUEUE + "preferred-topology": BLOCK}))
    assert (cluster.runs("wishes", 4), cluster.placed("large")) == (
        ["ax1", "bx1", "by1", "bz1"],
        [],
    )

    own = {"image": "example.com/work:1", "pod": {"metadata": {"labels": {"app": "own"}}}}
    own["pod"]["spec"] = {"affinity": near("own", BLOCK)}
    tidecell.submit("own", replicas=2, **own)
    assert layout_of(tidecell, "own") == {"within": "block"}


@pytest.mark.parametrize("notes", SEGMENTS.values(), ids=SEGMENTS)
def test_consecutive_ranks_make_a_segment(cluster, notes):
    tidecell = cluster.up(racks("ax1", "ax2", "ax3", "ay1", "ay2", "ay3"), TOPOLOGY)
    for index in (2, 0, 3, 1):
        labels = {"example.com/rank": str(index), "tidecell.io/pod-group": "train"}
        own = notes | {KAI + "pod-index-label": "example.com/rank"}
        labels["tidecell.io/min-available"] = "4"
        # Neither their names nor their ages are in the order of their ranks.
        cluster.apply(
            pod(f"p{index % 2}{index}", app="train", gpu=8, labels=labels, annotations=own)
        )
    assert racks_of(cluster, "train", 4) == "xyxy"
    assert layout_of(tidecell, "default.train") == {"segment": 2, "segment_within": "rack"}


@pytest.mark.parametrize("make", [indexed, lambda *given, **more: job(*given, gpu=8, **more)])
def test_a_pod_that_replaces_another_joins_its_segment(cluster, make):
    tidecell = cluster.up(racks("ax1", "ax2", "ay1", "ay2"), TOPOLOGY)
    cluster.kubelet.lag = timedelta(minutes=1)
    cluster.apply(make("train", 4, annotations=SEGMENTS["kueue"]))
    cluster.runs("train", 4)
    cluster.add(*racks("ax3", "az1"))
    cluster.kubectl("cordon", "ay1")
    [lost] = (each for each in cluster.pods("train") if node_of(each) == "ay1")
    cluster.kubectl("delete", "pod", name_of(lost))
    cluster.waits("train", saying="the rest of its gang")

    tidecell.down()
    tidecell.up()
    cluster.add(*racks("ay3"))
    assert cluster.runs("train", 4) == ["ax1", "ax2", "ay2", "ay3"]


def test_a_gang_grows_by_whole_segments_within_its_domain(cluster):
    notes = SEGMENTS["kai"] | {KAI + "topology-required-placement": BLOCK}
    cluster.up(racks("ax1", "ax2", "aw1", "ay1"), TOPOLOGY)
    cluster.apply(*(ranked("train", index, 2, notes) for index in range(3)))
    assert cluster.runs("train", 2) == ["ax1", "ax2"]
    cluster.waits("train", saying="its segment has 1 of the 2 pods")

    cluster.add(*racks("bz1", "bz2"))
    cluster.apply(ranked("train", 3, 2, notes))
    cluster.waits("train", 2, saying="the rest of its gang")
    cluster.add(*racks("ay2"))
    assert racks_of(cluster, "train", 4) == "xxyy"


def test_each_job_of_a_jobset_is_a_slice(cluster):
    cluster.apply(*sets.DEFINITIONS)
    cluster.kubectl("wait", "crd", "--all", "--for=condition=Established")
    nodes = racks("aw1", "aw2", "av1", "bx1", "bx2", "bx3", "by1", "by2", "by3")
    tidecell = cluster.up(nodes, TOPOLOGY)
    owner = sets.job_set("set", {"name": "workers", "replicas": 2})
    jobs = sets.child_jobs(owner, "workers", 2, gpu=8)
    for each in jobs:
        notes = {KUEUE + "required-topology": BLOCK, KUEUE + "slice-required-topology": CLIQUE}
        each["spec"]["template"]["metadata"]["annotations"] |= notes
    cluster.apply(owner, *jobs)
    assert racks_of(cluster, "set", 4) == "xxyy"
    stated = {"within": "block", "segment": 2, "segment_within": "rack"}
    assert layout_of(tidecell, "default.set") == stated
    cluster.kubectl("delete", "jobsets", "--all")


def test_a_requirement_binds_only_its_pod_set_and_needs_no_level(cluster):
    cluster.up([*racks("ax1", "ax2", "by2"), node("head", gpu=0)])
    group = {"tidecell.io/pod-group": "ray", "tidecell.io/min-available": "3"}
    worker = {"labels": group | {"ray.io/group": "workers"}, "app": "worker", "gpu": 8}
    worker["annotations"] = {KUEUE + "required-topology": ROW}
    cluster.apply(pod("head", labels=group, **on("head")), pod("w0", **worker), pod("w1", **worker))
    assert (cluster.runs("head"), cluster.runs("worker", 2)) == (["head"], ["ax2", "by2"])


def test_keys_that_cannot_be_followed_leave_pods_pending_and_say_why(cluster):
    tidecell = cluster.up(racks("ax1", "ax2", "by2"))
    slices, layers = KUEUE + "slice-required-topology", next(iter(SEGMENTS["layers"]))
    cases = {
        "lack of the label example.com/typo": {KUEUE + "required-topology": "example.com/typo"},
        "that of no level": {slices: ROW, KUEUE + "slice-size": "2"},
        f"needs {KUEUE}slice-size": {slices: CLIQUE},
        "tidecell.io/segment: ": {"tidecell.io/segment": "two"},
        "no level 'rak'": {"tidecell.io/segment": "2", "tidecell.io/segment-within": "rak"},
        "one layer": {layers: json.dumps([{"topology": ZONE, "size": 2}] * 2)},
    }
    cluster.apply(*(indexed(f"j{i}", 2, annotations=n) for i, n in enumerate(cases.values())))
    for number, why in enumerate(cases):
        cluster.waits(f"j{number}", 2, saying=why)
    assert cluster.accepted("binding") == []

    tidecell.apply(f"{{kind: Topology, levels: {{row: {ROW}}}}}")
    assert cluster.runs("j1", 2) == ["ax2", "by2"]


def test_a_gang_that_waits_follows_the_levels_as_they_change(cluster):
    tidecell = cluster.up(racks("ax1", "ax2", "by2"), TOPOLOGY)
    cluster.apply(pod("busy", gpu=8, **on("ax1")))
    cluster.runs("busy")
    cluster.apply(job("gang", 2, gpu=8, annotations={KUEUE + "required-topology": BLOCK}))
    eventually(lambda: len(tidecell.client.jobs()) == 2)
    assert layout_of(tidecell, "default.gang") == {"within": "block"}

    tidecell.apply(f"{{kind: Topology, levels: {{block: {ROW}}}}}")
    eventually(lambda: "cancelled" in [each["state"] for each in tidecell.client.jobs()])
    cluster.kubectl("delete", "pod", "busy")
    assert cluster.runs("gang", 2) == ["ax1", "ax2"]
