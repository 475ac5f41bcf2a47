"""What counts against a node and a limit: DaemonSets, resizes and parts of cards."""

from tests.kubernetes.kubelet import path_of
from tests.kubernetes.objects import node, nodes, pod, pods
from tests.kubernetes.sliced import sliced

OTHER = {"schedulerName": "default-scheduler"}


def test_a_daemon_or_a_smaller_node_shrinks_no_other(cluster):
    smaller = node("n4", gpu=0, allocatable={"cpu": "63"})
    daemon = pod("daemon", cpu=16, nodeName="n1", **OTHER)
    owner = {"apiVersion": "example.com/v1", "kind": "DaemonSet", "name": "daemon", "uid": "1"}
    daemon["metadata"]["ownerReferences"] = [owner | {"controller": True}]
    cluster.add(*nodes(3, gpu=0), smaller)
    cluster.apply(daemon)
    tidecell = cluster.tidecell.up()
    cluster.apply(*pods("whole", 3, cpu=64))
    assert cluster.runs("whole", 2) == ["n2", "n3"]
    cluster.apply(*pods("large", 2, cpu=60), pod("rest", cpu=48))
    assert (cluster.runs("large"), cluster.runs("rest")) == (["n4"], ["n1"])
    assert {each["type"] for each in tidecell.client.nodes()} == {"cpu-63c-512g"}


def test_a_pod_keeps_what_it_had_until_its_kubelet_has_resized_it(cluster):
    def kubelet_has(app, cpu):
        [made] = cluster.pods(app)
        has = {"cpu": str(cpu), "memory": "1Gi"}
        [status] = made["status"]["containerStatuses"]
        status = status | {"allocatedResources": has, "resources": {"requests": has}}
        body = {"status": {"containerStatuses": [status]}}
        cluster.plane.patch(f"{path_of(made)}/status", body).raise_for_status()

    cluster.up(nodes(2, gpu=0))
    cluster.apply(pod("outsider", cpu=60, nodeName="n1", **OTHER))
    cluster.runs("outsider")
    cluster.apply(pod("guest", cpu=60))
    assert cluster.runs("guest") == ["n2"]
    for app in ("outsider", "guest"):
        kubelet_has(app, 60)
        smaller = '{"spec":{"containers":[{"name":"main","resources":{"requests":{"cpu":"1"}}}]}}'
        cluster.kubectl("patch", "pod", app, "--subresource=resize", "-p", smaller)
    cluster.apply(*pods("next", 2, cpu=60))
    cluster.waits("next", 2)
    assert cluster.placed("next") == []

    kubelet_has("guest", 1)
    assert cluster.runs("next") == ["n2"]
    kubelet_has("outsider", 1)
    assert cluster.runs("next", 2) == ["n1", "n2"]
    assert (cluster.placed("guest"), cluster.accepted("eviction")) == (["n2"], [])


def test_parts_of_cards_count_as_that_or_wait_with_the_reason(cluster):
    tenants = "---".join(
        f"\n{{kind: Tenant, name: {name}, namespaces: [{name}], limit: {{gpu: 1}}}}\n"
        for name in "ab"
    )
    tidecell = cluster.up([sliced("mig", "mixed"), sliced("shared", "time-slicing")], tenants)
    instance = {"resources": {"limits": {"nvidia.com/mig-3g.40gb": 1}}}
    vgpu = {"resources": {"limits": {"nvidia.com/gpu": 1, "nvidia.com/gpumem": 3000}}}
    cluster.apply(
        *pods("instance", 3, namespace="a", main=instance),
        *pods("slice", 11, namespace="b", gpu=1),
        pod("kai", annotations={"gpu-fraction": "0.5"}),
        pod("hami", main=vgpu),
    )
    for app in ("instance", "slice"):
        cluster.waits(app, saying="the limit of")
    cluster.waits("kai", saying="gpu-fraction")
    cluster.waits("hami", saying="HAMi")
    cluster.runs("instance", 2)
    cluster.runs("slice", 10)
    seen = {
        n["name"]: (n["gpu"], n["gpu_seated"], n["outside_gpus"]) for n in tidecell.client.nodes()
    }
    assert seen == {"mig": (8, 1, []), "shared": (8, 1, [])}
