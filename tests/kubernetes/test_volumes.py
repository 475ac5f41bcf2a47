"""Claims that wait for their first consumer, with the real persistent-volume controller."""

import signal

import pytest

from tests.kubernetes.objects import (
    REQUIRED,
    ZONE,
    container,
    deployment,
    job,
    name_of,
    node,
    nodes,
    on,
    pod,
    terms,
    using,
)
from tests.kubernetes.storage import (
    DRIVER,
    Provisioner,
    attaches,
    attachment,
    capacity,
    clear_storage,
    ephemeral,
    free_volume,
    reports_capacity,
    stateful_set,
    storage_class,
    volumes_of,
    waiting_claim,
)
from tests.live import eventually


@pytest.fixture
def provisioner(cluster):
    yield Provisioner(cluster.plane)
    cluster.tidecell.close()
    cluster.kubectl("delete", "statefulsets,deployments,jobs", "--all", "--wait=false")
    clear_storage(cluster.plane)


def test_vllms_chart_gets_its_volume_provisioned_where_its_gpus_are(cluster, provisioner):
    """The chart has a Job that downloads the model to the claim which the server waits on."""
    model = terms("nvidia.com/gpu.product", "In", "NVIDIA-A100-SXM4-80GB")
    server = {"affinity": {"nodeAffinity": {REQUIRED: model}}, **using("storage-claim")}
    server["initContainers"] = [container("wait-download-model", cpu="200m")]
    cluster.add(node("cpu", gpu=0, labels={ZONE: "x"}), node("elsewhere", labels={ZONE: "y"}))
    cluster.add(*nodes(3, labels={ZONE: "x"}))
    cluster.apply(
        storage_class("fast", DRIVER, zones=["x"]),
        reports_capacity(),
        *(capacity("fast", name, 500) for name in ("cpu", "elsewhere", "n2", "n3")),
        capacity("fast", "n1", 99),
        waiting_claim("storage-claim", "fast", 100),
        job("init-vllm", 1, cpu="200m", **using("storage-claim")),
    )
    eventually(lambda: cluster.pods("init-vllm"))
    cluster.apply(deployment("vllm", 1, gpu=1, **server))
    eventually(lambda: cluster.pods("vllm"))
    cluster.tidecell.up()

    first = provisioner.asked()["storage-claim"]
    provisioner.give_up("storage-claim")
    second = provisioner.asked()["storage-claim"]
    assert {first, second} == {"n2", "n3"}
    assert cluster.describes(cluster.pods("vllm")[0], "WaitingForVolumes", "being provisioned")
    assert cluster.accepted("binding") == []

    cluster.tidecell.down(signal.SIGKILL)
    cluster.tidecell.up()
    provisioner.provision("storage-claim")
    assert cluster.runs("vllm") == cluster.runs("init-vllm") == [second]


def test_a_statefulsets_claims_each_get_the_smallest_free_volume(cluster, provisioner):
    cluster.up(nodes(3))
    sizes = {"tiny": ("n1", 1), "snug": ("n1", 10), "huge": ("n1", 99)}
    sizes |= {"second": ("n2", 10), "third": ("n3", 20)}
    volumes = [free_volume(name, "local", *rest) for name, rest in sizes.items()]
    cluster.apply(storage_class("local"), *volumes, pod("first", **using("first"), **on("n1")))
    cluster.waits("first", saying="its volume claim first, which does not exist")
    cluster.apply(waiting_claim("first", "local", 10))
    assert (cluster.runs("first"), volumes_of(cluster.plane)) == (["n1"], {"first": "snug"})

    cluster.apply(stateful_set("db", 4, "local", 10))
    assert cluster.runs("db", 3) == ["n1", "n2", "n3"]
    cluster.waits("db", saying="the lack of a free volume or of capacity in local for its claim")
    bound = volumes_of(cluster.plane)
    for each in cluster.running("db"):
        assert sizes[bound[f"data-{name_of(each)}"]][0] == each["spec"]["nodeName"]
    patched = [each["objectRef"] for each in cluster.requests() if each["verb"] == "patch"]
    names = [each["name"] for each in patched if each["resource"] == "persistentvolumes"]
    assert sorted(names) == ["huge", "second", "snug", "third"]

    cluster.apply(free_volume("late", "local", "n2", 10))
    assert cluster.runs("db", 4) == ["n1", "n2", "n2", "n3"]
    cluster.kubectl("delete", "pvc", "first", "--wait=false")
    cluster.apply(pod("too-late", **using("first")))
    cluster.waits("too-late", saying="its volume claim first, which is being deleted")


def test_a_gang_binds_only_once_all_its_pods_have_their_volumes(cluster, provisioner):
    cluster.up(nodes(3))
    cluster.apply(storage_class("fast", DRIVER), storage_class("local"))
    cluster.apply(attaches("n1", 2), attaches("n2", 1), attaches("n3", 1))
    cluster.apply(free_volume("leaving", "other"), attachment("leaving", "n3"))
    cluster.apply(job("gang", 3, **ephemeral("fast")))
    asked = provisioner.asked(3)
    assert sorted(asked.values()) == ["n1", "n1", "n2"]
    *early, last = asked
    for name in early:
        provisioner.provision(name)
    eventually(lambda: len(volumes_of(cluster.plane)) == 2)
    cluster.apply(pod("one-more", **ephemeral("fast")))
    cluster.waits("one-more", saying=f"limit on attached volumes of {DRIVER} rules out 3 nodes")
    assert cluster.accepted("binding") == []
    provisioner.provision(last)
    assert cluster.runs("gang", 3) == ["n1", "n1", "n2"]

    cluster.kubectl("delete", "volumeattachment", "leaving-n3")
    assert provisioner.asked() == {"one-more-scratch": "n3"}


def test_gangs_on_free_volumes_of_nodes_and_of_zones(cluster, provisioner):
    """The large one has more pods, each with a claim of its own, than a job may have roles."""
    cluster.up([node(f"{zone}{i}", labels={ZONE: zone}) for zone in "xy" for i in (1, 2)])
    counts = {"x1": 30, "x2": 1, "y1": 2}
    cluster.apply(
        storage_class("local"),
        storage_class("zonal"),
        *(free_volume(f"{n}-{i}", "local", n) for n in counts for i in range(counts[n])),
        *(free_volume(f"{z}-{i}", "zonal", z, key=ZONE) for z in "xy" for i in (1, 2)),
        job("large", 33, **ephemeral("local")),
        job("zonal", 4, gpu=4, **ephemeral("zonal")),
    )
    assert cluster.runs("large", 33) == ["x1"] * 30 + ["x2", "y1", "y1"]
    assert [name[0] for name in cluster.runs("zonal", 4)] == list("xxyy")


def test_tidecells_own_work_shares_a_claim_that_waits_for_it(cluster, provisioner):
    shared = {"allow-co-locate": "true"}
    zoned = [node(name, labels=shared | {ZONE: name[0]}) for name in ("x1", "y1", "x2", "y2")]
    cluster.allow_workloads("default")
    cluster.up(zoned, "kind: Tenant\nname: lab\nnamespaces: [default]")
    cluster.apply(
        storage_class("files", DRIVER),
        waiting_claim("tidecell-checkpoints", "files", accessModes=["ReadWriteMany"]),
        waiting_claim("cache", "files"),
    )
    both = "tenant: lab\nimage: example.com/work:1\npod: {metadata: {labels: {app: %s}}}\n"
    cluster.tidecell.apply(
        f"kind: Job\nname: train\n{both % 'train'}replicas: 2\nresources: {{gpu: 5}}"
    )
    zone = provisioner.asked()["tidecell-checkpoints"][0]
    assert cluster.pods() == []
    provisioner.provision("tidecell-checkpoints", ZONE)
    assert cluster.runs("train", 2) == [f"{zone}1", f"{zone}2"]

    mount = "volumes: {/data: {claim: cache}}"
    cluster.tidecell.apply(
        f"kind: Service\nname: web\n{both % 'web'}replicas: 2\nautoscale: false\n{mount}"
    )
    chosen = provisioner.asked()["cache"]
    provisioner.provision("cache")
    assert cluster.runs("web", 2) == [chosen, chosen]
