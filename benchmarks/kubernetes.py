"""How fast pending pods are bound, by Tidecell and by kube-scheduler, on a real API server."""

import argparse
import asyncio
import json
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path

import aiohttp

from tests.kubernetes import objects
from tests.kubernetes.audit import Audit, node_of
from tests.kubernetes.control_plane import PROGRAMS, ControlPlane, find
from tests.kubernetes.server import Server
from tests.kubernetes.watching import Watch
from tests.live import PATIENCE, eventually

NODES, PODS, GPUS_IN_NODE = 1000, 5000, 8
ZONES, REPLICAS = 3, 10
AT_ONCE, RATE_LIMIT = 32, 5000
_PODS = "/api/v1/namespaces/default/pods"
_REPLICA_SETS = "/apis/apps/v1/namespaces/default/replicasets"


async def post_all(plane, requests):
    requests = iter(requests)
    connector = aiohttp.TCPConnector(ssl=plane.trust())
    headers = {"Authorization": f"Bearer {plane.token}"}

    async def post():
        for path, body in requests:
            async with session.post(path, json=body, raise_for_status=True) as answer:
                await answer.read()

    async with aiohttp.ClientSession(plane.url, connector=connector, headers=headers) as session:
        await asyncio.gather(*(post() for _ in range(AT_ONCE)))


def by_tidecell(plane, nodes, pods, stack):
    stack.enter_context(closing(Server(plane.folder, plane))).up()


def by_kube_scheduler(plane, nodes, pods, stack):
    configuration = {
        "apiVersion": "kubescheduler.config.k8s.io/v1",
        "kind": "KubeSchedulerConfiguration",
        "clientConnection": {
            "kubeconfig": str(plane.admin),
            "qps": RATE_LIMIT,
            "burst": RATE_LIMIT,
        },
        "leaderElection": {"leaderElect": False},
        "profiles": [{"schedulerName": "tidecell"}],  # So that every arm has the same pods.
    }
    (plane.folder / "scheduler.json").write_text(json.dumps(configuration))
    plane.run("kube-scheduler", "--config=scheduler.json", "--secure-port=0")


def by_bindings_alone(plane, nodes, pods, stack):
    def request(number, pod):
        name, target = pod["metadata"]["name"], nodes[number % len(nodes)]["metadata"]["name"]
        return f"{_PODS}/{name}/binding", objects.an("v1", "Binding", name, target={"name": target})

    asyncio.run(post_all(plane, (request(*each) for each in enumerate(pods))))


ARMS = {"kube-scheduler": by_kube_scheduler, "tidecell": by_tidecell, "bindings": by_bindings_alone}


def bare_pods(plane, count):
    return objects.pods("work", count, gpu=1)


def pods_of_deployments(plane, count):
    """As their ReplicaSets would make them. Every other Deployment asks for GPUs."""
    made = []
    for number, first in enumerate(range(0, count, REPLICAS)):
        name, size = f"app{number}-5d4f", min(REPLICAS, count - first)
        fields = {"gpu": number % 2, "labels": {"pod-template-hash": "5d4f"}}
        stated = objects.deployment(name, size, **fields) | {"kind": "ReplicaSet"}
        uid = plane.api.post(_REPLICA_SETS, json=stated).json()["metadata"]["uid"]
        owner = {"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": name, "uid": uid}
        for each in objects.pods(name, size, **fields):
            each["metadata"]["ownerReferences"] = [owner | {"controller": True}]
            made.append(each)
    return made


RUNS = {"bare": bare_pods, "deployments": pods_of_deployments}


def rates(arm, nodes, make_pods, count):
    """Pods a second, from the arm's start and from its first binding."""
    times = []

    def note(old, new):
        if node_of(new) and not node_of(old):
            times.append(time.monotonic())

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        # Its programs run with Go's defaults, as in a real cluster.
        plane = ControlPlane(folder, log_requests=False, go_settings={})
        stack.enter_context(closing(plane)).start()
        asyncio.run(post_all(plane, (("/api/v1/nodes", each) for each in nodes)))
        pods = make_pods(plane, count)
        asyncio.run(post_all(plane, ((_PODS, each) for each in pods)))
        watch = stack.enter_context(closing(Watch(plane, "/api/v1/pods", note)))
        eventually(lambda: len(watch.items()) == len(pods))

        start = time.monotonic()
        arm(plane, nodes, pods, stack)
        while len(times) < len(pods):
            assert time.monotonic() < max([start, *times[-1:]]) + PATIENCE, f"{len(times)} bound"
            time.sleep(0.1)

        # No pod leaves, so the end shows any overcommit, and auditing need not slow the arm.
        audit = Audit()
        for node in nodes:
            audit.expect(node)
        for pod in plane.get(_PODS)["items"]:
            audit(None, pod)
        assert (audit.faults, len(audit.bound)) == ([], len(pods))
    return len(pods) / (times[-1] - start), len(pods) / (times[-1] - times[0])


def main(nodes=NODES, pods=PODS, only=None, run=None):
    if missing := ", ".join(each for each in (*PROGRAMS, "kube-scheduler") if not find(each)):
        print(f"Kubernetes is skipped, for want of {missing}")
        return
    for each in [run] if run else RUNS:
        compare(each, nodes, pods, only)


def compare(run, nodes, pods, only):
    zones = ({objects.ZONE: f"zone{number % ZONES}"} for number in range(nodes))
    hardware = [objects.node(f"n{i}", GPUS_IN_NODE, zone) for i, zone in enumerate(zones, 1)]
    found = {}
    for name in [only] if only else ARMS:
        whole, binding = found[name] = rates(ARMS[name], hardware, RUNS[run], pods)
        print(
            f"{name}, {pods:,} pods ({run}) on {nodes:,} nodes: "
            f"{whole:.0f} a second from its start, {binding:.0f} from its first binding"
        )
    for name, target in () if only else (("tidecell", 2), ("bindings", 4)):
        whole, binding = (a / b for a, b in zip(found[name], found["kube-scheduler"], strict=True))
        print(f"{name}: {whole:.1f} and {binding:.1f} times kube-scheduler's rates ({target})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kubernetes")
    parser.add_argument("--nodes", type=int, default=NODES)
    parser.add_argument("--pods", type=int, default=PODS)
    parser.add_argument("--only", choices=ARMS, help="one arm")
    parser.add_argument("--run", choices=RUNS, help="one kind of pods")
    arguments = parser.parse_args()
    if not 2 <= arguments.pods <= arguments.nodes * GPUS_IN_NODE:
        parser.error(f"there must be two pods or more, and at most {GPUS_IN_NODE} for each node")
    main(**vars(arguments))
