"""Pods with resource claims (DRA), with the real controller that makes and frees their claims."""

from tests.kubernetes import dra
from tests.kubernetes.audit import node_of
from tests.kubernetes.dra import (
    ATTRIBUTES,
    CAPACITY,
    CHANNEL,
    CLIQUE,
    GPU,
    H100,
    MIG,
    NIC,
    ROOT,
    channel_on,
    claiming,
    gpus_on,
    resource_claim,
    resource_slice,
    template,
    wants,
)
from tests.kubernetes.objects import deployment, job, name_of, node, on, pod, pods
from tests.live import eventually
from tests.test_docs import ROOT as REPOSITORY
from tests.test_docs import blocks_of

NO_GANG = {"tidecell.io/min-available": "1"}


def gpus_by_job(tidecell):
    """Those that Tidecell says each running job has."""
    jobs = tidecell.client.jobs(states=["running"])
    return {
        each["name"]: [f"{r['node']}/gpu-{gpu}" for r in each["replicas"] for gpu in r["gpus"]]
        for each in (tidecell.client.job(each["id"]) for each in jobs)
    }


def test_the_manuals_example_runs(cluster, devices):
    tidecell = devices.up(gpus_on("n1"))
    example = blocks_of(REPOSITORY / "docs/kubernetes-dra.md", "yaml")[0]
    cluster.kubectl("apply", "-f", str(tidecell.write(example)))
    cluster.kubectl("label", "pod", "train", "app=train")
    assert devices.of("train") == [["n1/gpu-0", "n1/gpu-1"]]


def test_a_pod_gets_the_gpus_that_its_selector_takes_and_that_tidecell_shows(cluster, devices):
    tidecell = devices.up(gpus_on("old"), gpus_on("new", product=H100))
    cluster.add(node("plugin"))
    hopper = f"{ATTRIBUTES}.cudaComputeCapability.compareTo(semver('9.0.0')) >= 0"
    large = f"{CAPACITY}.memory.isGreaterThan(quantity('40Gi'))"
    sharing = {"opaque": {"driver": GPU, "parameters": {"kind": "GpuConfig"}}}
    cluster.apply(
        template("hoppers", wants(GPU, 2, hopper, large), config=[sharing]),
        template("named", wants(GPU, 1, f"{ATTRIBUTES}.uuid == 'GPU-old-5'")),
        pod("pair", **claiming("hoppers")),
        pod("named", **claiming("named")),
        pod("classic", gpu=1),
    )
    assert devices.of("pair") == [["new/gpu-0", "new/gpu-1"]]
    assert devices.of("named") == [["old/gpu-5"]]
    assert cluster.runs("classic") == ["plugin"]
    eventually(lambda: len(gpus_by_job(tidecell)) == 3)
    assert gpus_by_job(tidecell)["default.named"] == ["old/gpu-5"]
    assert {each["type"] for each in tidecell.client.nodes()} >= {"8xa100", "8xh100"}
    [claim] = (each for each in devices.claims() if name_of(each).startswith("pair"))
    assert claim["status"]["allocation"]["devices"]["config"] == [sharing | {"source": "FromClaim"}]

    cluster.end("pair")
    eventually(lambda: len(devices.allocated()) == 1 and tidecell.gpus_in_use() == 2)


def test_claimed_gpus_count_in_a_limit_and_are_lent_and_called_back(cluster, devices):
    tenants = (
        "{kind: Tenant, name: a, namespaces: [a], guarantee: {cell: host_bridge}}\n---\n"
        "{kind: Tenant, name: b, namespaces: [b], limit: {gpu: 8}}"
    )
    devices.up(gpus_on("n1"), documents=tenants)
    cluster.apply(
        template("one", wants(), namespace="b"), template("two", wants(GPU, 2), namespace="a")
    )
    cluster.apply(*pods("loan", 8, namespace="b", **claiming("one")))
    assert devices.of("loan", 8) == [[f"n1/gpu-{i}"] for i in range(8)]
    cluster.apply(pod("ninth", "b", **claiming("one")))
    cluster.waits("ninth", saying="limit")

    cluster.apply(pod("owner", "a", **claiming("two")))
    [own] = devices.of("owner")
    assert own in ([f"n1/gpu-{i}", f"n1/gpu-{i + 1}"] for i in range(0, 8, 2))
    assert len(cluster.accepted("eviction")) == 2
    assert cluster.events("FailedScheduling").get("owner", "").count("no longer") == 0


def test_mig_devices_are_chosen_by_profile_by_size_and_by_their_parent(cluster, devices):
    parts = [("1g.10gb", 0), ("1g.10gb", 1), ("3g.40gb", 4)]
    tidecell = devices.up(
        resource_slice("n1", GPU, [dra.mig("n1", card, *each) for card in (0, 1) for each in parts])
    )
    small = wants(MIG, 1, f"{ATTRIBUTES}.profile == '1g.10gb'")
    cluster.apply(
        template("small", small),
        template("siblings", small, small, match=f"{GPU}/parentUUID"),
        template("any", wants(MIG)),
        pod("first", **claiming("small")),
    )
    assert devices.of("first") == [["n1/gpu-0-mig-1g10gb-9-0"]]
    cluster.apply(pod("siblings", **claiming("siblings")))
    assert devices.of("siblings") == [["n1/gpu-1-mig-1g10gb-9-0", "n1/gpu-1-mig-1g10gb-9-1"]]
    cluster.apply(*pods("any", 4, **claiming("any")))
    assert [own[0].split("-")[3] for own in devices.of("any", 3)] == ["1g10gb", *["3g40gb"] * 2]
    cluster.waits("any", saying="mig-")
    assert [each["type"] for each in tidecell.client.nodes()] == ["a100-mig"]


def test_a_gpu_and_a_nic_share_a_pcie_root_also_where_a_pod_must_make_way(cluster, devices):
    devices.up(gpus_on("n1"), resource_slice("n1", NIC, [dra.nic(2)]))
    cluster.apply(template("one", wants()), template("near", wants(GPU, 2), wants(NIC), match=ROOT))
    cluster.apply(*pods("low", 8, priorityClassName="tidecell-p3", **claiming("one")))
    devices.of("low", 8)
    cluster.apply(pod("near", **claiming("near")))
    assert devices.of("near") == [["n1/gpu-4", "n1/gpu-5", "n1/nic-2"]]
    assert len(cluster.accepted("eviction")) == 2


def test_alternatives_all_devices_and_admin_access(cluster, devices):
    tidecell = devices.up(gpus_on("old", 4), gpus_on("new", 2, H100))
    cluster.label("default", {"resource.kubernetes.io/admin-access": "true"})
    hopper = wants(GPU, 1, f"{ATTRIBUTES}.productName.lowerAscii().matches('h100')")
    cluster.apply(
        template("either", [hopper, wants(GPU, 2)]),
        template("all", wants(GPU, "All")),
        template("admin", wants(GPU, "All", adminAccess=True)),
        *pods("either", 3, **claiming("either")),
    )
    assert devices.of("either", 3) == [["new/gpu-0"], ["new/gpu-1"], ["old/gpu-0", "old/gpu-1"]]
    cluster.apply(pod("all", **claiming("all")), pod("admin", **claiming("admin"), **on("old")))
    assert devices.of("admin") == [[f"old/gpu-{i}" for i in range(4)]]
    cluster.waits("all")
    assert tidecell.gpus_in_use() == 4

    cluster.kubelet.end(next(p for p in cluster.running("either") if node_of(p) == "old"))
    assert devices.of("all") == [[f"old/gpu-{i}" for i in range(4)]]


def test_a_shared_claim_is_allocated_once_and_counts_for_one_of_its_pods(cluster, devices):
    tidecell = devices.up(gpus_on("n1", 2), gpus_on("n2", 2))
    cluster.apply(resource_claim("ours", wants(GPU, 2)), resource_claim("gangs", wants(GPU, 1)))
    cluster.apply(*pods("sharer", 3, **claiming(shared=["ours"])))
    first, *rest = devices.of("sharer", 3)
    assert rest == [first, first]
    cluster.apply(job("gang", 3, **claiming(shared=["gangs"])))
    assert len({tuple(own) for own in devices.of("gang", 3)}) == 1
    eventually(lambda: len(gpus_by_job(tidecell)) == 4)
    assert tidecell.gpus_in_use() == 3

    [holder] = (name for name, own in gpus_by_job(tidecell).items() if own == first)
    cluster.kubectl("delete", "pod", holder.removeprefix("default."))
    eventually(lambda: first in [v for k, v in gpus_by_job(tidecell).items() if k != holder])
    assert tidecell.gpus_in_use() == 3


def test_a_claim_that_another_scheduler_allocated_is_kept_off_and_can_be_joined(cluster, devices):
    tidecell = devices.up(gpus_on("n1", 2), gpus_on("n2", 2))
    foreign = {"schedulerName": "other", "nodeName": "n2"}
    cluster.apply(resource_claim("theirs", wants()), template("one", wants()))
    devices.allocate("theirs", "n2", "gpu-0")
    cluster.apply(pod("foreign", **claiming(shared=["theirs"]), **foreign))
    devices.of("foreign")
    cluster.apply(pod("joins", **claiming(shared=["theirs"])), *pods("own", 4, **claiming("one")))
    assert devices.of("joins") == [["n2/gpu-0"]]
    assert devices.of("own", 3) == [["n1/gpu-0"], ["n1/gpu-1"], ["n2/gpu-1"]]
    assert tidecell.gpus_in_use() == 3

    cluster.end("foreign")
    cluster.end("joins")
    assert ["n2/gpu-0"] in devices.of("own", 4)


def test_a_device_that_several_nodes_reach_goes_to_one_pod(cluster, devices):
    shared = resource_slice("fabric", NIC, [dra.nic(0)])
    del shared["spec"]["nodeName"]
    term = {"matchExpressions": [{"key": "row", "operator": "In", "values": ["2"]}]}
    shared["spec"]["nodeSelector"] = {"nodeSelectorTerms": [term]}
    devices.up(gpus_on("n1"), gpus_on("n2"), shared, labels={"n2": {"row": "2"}})
    cluster.apply(template("nic", wants(NIC)), *pods("user", 2, **claiming("nic")))
    assert (devices.of("user"), cluster.placed("user")) == ([["fabric/nic-0"]], ["n2"])
    cluster.waits("user", saying="others' use of the devices")
    cluster.end("user")
    eventually(lambda: len(cluster.accepted("binding")) == 2)


def test_a_claim_that_cannot_be_met_says_why_and_is_met_once_it_can_be(cluster, devices):
    devices.up(gpus_on("n1"))
    cluster.apply(
        template("classless", wants("fpga.example.com")),
        template("typo", wants(GPU, 1, f"{ATTRIBUTES}.produktName == 'x'")),
        template("hopper", wants(GPU, 1, f"{ATTRIBUTES}.architecture == 'Hopper'")),
        *(pod(name, **claiming(name)) for name in ("classless", "typo", "hopper", "absent")),
        pod("unnamed", **claiming(shared=["later"])),
        pod("classic", gpu=1),
    )
    causes = {
        "classless": "DeviceClass fpga.example.com does not exist",
        "typo": 'A selector fails: Key not found in map : "produktName"',
        "hopper": "no node has devices that suit",
        "absent": "ResourceClaimTemplate absent does not exist",
        "unnamed": "claim later does not exist",
        "classic": "where they take a resource claim",
    }
    for app, cause in causes.items():
        cluster.waits(app, saying=cause)

    cluster.add(dra.bare_node("n2"))
    cluster.apply(gpus_on("n2", 1, H100), resource_claim("later", wants(GPU, 2)))
    assert devices.of("hopper") == [["n2/gpu-0"]]
    assert devices.of("unnamed") == [["n1/gpu-0", "n1/gpu-1"]]


def test_tidecells_own_work_gets_claims_that_end_with_it(cluster, devices):
    migs = resource_slice("split", GPU, [dra.mig("split", 0, "3g.40gb", 4)])
    slices = [each for name in ("n1", "n2", "n3") for each in (gpus_on(name, 4), channel_on(name))]
    labels = {"n1": {CLIQUE: "x"}, "n2": {CLIQUE: "y"}, "n3": {CLIQUE: "x"}}
    cluster.apply(template("imex", wants(CHANNEL), namespace="tidecell-jobs"))
    tidecell = devices.up(*slices, migs, labels=labels)

    def own(name, resources, spec=None, **fields):
        made = {"metadata": {"labels": {"app": name}}, "spec": spec or {}}
        return tidecell.submit(name, image="example.com/a", resources=resources, pod=made, **fields)

    channel = {"gpu": 2, "custom": {"compute-domain.nvidia.com.channel": 1}}
    gang = own("gang", channel, claiming("imex"), replicas=2)
    own("part", {"custom": {"mig-3g.40gb": 1}})
    assert devices.of("gang", 2) == [
        [f"{name}/channel-0", f"{name}/gpu-0", f"{name}/gpu-1"] for name in ("n1", "n3")
    ]
    assert devices.of("part") == [["split/gpu-0-mig-3g40gb-9-4"]]
    [main] = cluster.running("gang")[0]["spec"]["containers"]
    assert main["resources"]["claims"] == [{"name": "tidecell-gpus"}]
    assert "limits" not in main["resources"]

    cluster.end("gang")
    assert tidecell.finished(gang)["state"] == "succeeded"
    eventually(lambda: len(devices.claims()) == 1)


def test_an_own_job_in_a_guaranteed_cell_claims_the_gpus_of_one_pcie_root(cluster, devices):
    tenants = (
        "{kind: Tenant, name: a, guarantee: {cell: host_bridge}}\n---\n"
        "{kind: Tenant, name: b, namespaces: [b]}"
    )
    tidecell = devices.up(gpus_on("n1"), documents=tenants)
    cluster.apply(template("one", wants(), namespace="b"))
    cluster.apply(*pods("loan", 8, namespace="b", **claiming("one")))
    devices.of("loan", 8)
    # That leaves two GPUs free, but on different roots.
    for each in cluster.running("loan"):
        if devices.usable_by(each) in (["n1/gpu-1"], ["n1/gpu-6"]):
            cluster.kubelet.end(each)
    devices.of("loan", 6)

    labelled = {"metadata": {"labels": {"app": "own"}}}
    tidecell.submit("own", image="example.com/a", tenant="a", resources={"gpu": 2}, pod=labelled)
    [own] = devices.of("own")
    assert own in (["n1/gpu-0", "n1/gpu-1"], ["n1/gpu-6", "n1/gpu-7"])
    eventually(lambda: gpus_by_job(tidecell).get("own") == own)
    assert len(cluster.accepted("eviction")) == 1


def test_what_is_not_supported_pends_with_its_reason(cluster, devices):
    devices.up(gpus_on("n1"))
    gang = {"tidecell.io/pod-group": "gang", "tidecell.io/min-available": "3"}
    cluster.apply(
        template("many", wants(GPU, 33)),
        template("one", wants()),
        resource_claim("some", wants()),
        pod("many", **claiming("many")),
        pod("twice", gpu=0, annotations={"tidecell.io/gpu": "0.5"}, **claiming("one")),
        *pods("sharer", 2, labels=gang, **claiming(shared=["some"])),
        pod("bystander", labels=gang),
    )
    cluster.waits("many", saying="at most 32 devices")
    cluster.waits("twice", saying="by both a resource claim and tidecell.io/gpu")
    cluster.waits("sharer", 2, saying="shared by all of a gang or by none")
    assert devices.allocated() == []


def test_an_adopted_deployment_has_the_size_of_its_claims(cluster, devices):
    tidecell = devices.up(gpus_on("n1"))
    cluster.apply(template("two", wants(GPU, 2)), deployment("web", 2, **claiming("two")))
    before = devices.of("web", 2)
    tidecell.apply("{kind: Service, name: web, adopt: {deployment: default/web}, replicas: 2}")
    eventually(lambda: tidecell.client.service("web")["ready"] == 2)
    assert (devices.of("web", 2), tidecell.gpus_in_use()) == (before, 4)
    cluster.kubectl("scale", "deployment/web", "--replicas=4")
    assert len(devices.of("web", 4)) == 4
