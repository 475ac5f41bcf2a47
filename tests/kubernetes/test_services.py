"""Tidecell's own services and functions as pods, and Deployments that a service adopts."""

import json
import sys
from contextlib import suppress

import pytest

from tests.kubernetes.objects import deployment, job, name_of, nodes, pod
from tests.live import eventually
from tests.serving import Load, fetch, url_of
from tidecell import InputError

# At its pod's address, since no network namespace keeps the pods' ports apart.
SERVER = """
import os
from socketserver import ThreadingTCPServer
from tests.serving import Handler
address = os.environ["POD_IP"], int(os.environ["TIDECELL_PORT"])
ThreadingTCPServer(address, Handler).serve_forever()
"""
POD_IP = {"name": "POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}
LOBBY = """
kind: Service
name: lobby
tier: gold
adopt: {deployment: default/lobby, scale: %s}
replicas: 2..4
autoscale: false
"""


def bots(root, **fields):
    service = {
        "kind": "Service",
        "name": "bots",
        "image": "local/bots:latest",
        "command": [sys.executable, "-c", SERVER],
        "env": {"PYTHONPATH": str(root)},
        "pod": {"spec": {"containers": [{"name": "main", "env": [POD_IP]}]}},
        "resources": {"gpu": 1},
        "probe": "/healthz",
        "drain": 0,
        "rollout": {"step_time": 0},
    }
    return f"kind: Settings\nsample_every: 0.2\n---\n{json.dumps(service | fields)}\n"


def is_accepted(tidecell, documents):
    with suppress(InputError):
        return tidecell.apply(documents)


def image_ids(cluster):
    return {each["status"]["containerStatuses"][0]["imageID"] for each in cluster.running(None)}


def test_a_service_grows_on_its_pinned_image_and_a_rollout_takes_the_new_one(cluster, pytestconfig):
    tidecell = cluster.up(nodes(1), bots(pytestconfig.rootpath, version="v1"))
    url = url_of(tidecell, 1)
    assert fetch(url) == (200, "v1 0")
    first = image_ids(cluster)

    cluster.kubelet.pushes["local/bots:latest"] = "newer"
    tidecell.cli("scale", "bots", 2)
    url_of(tidecell, 2)
    assert image_ids(cluster) == first
    addresses = {each["address"].split(":")[0] for each in tidecell.client.resolve("bots")}
    assert addresses == {each["status"]["podIP"] for each in cluster.pods()}

    with Load(url, threads=2, pause=0.01) as load:
        tidecell.apply(bots(pytestconfig.rootpath, version="v2"))
        eventually(lambda: {text[:2] for text in load.latest()} == {"v2"})
        eventually(lambda: image_ids(cluster) == {cluster.kubelet.image_id("local/bots:latest")})
    assert load.failures() == []

    tidecell.cli("delete", "service", "bots")
    eventually(lambda: not cluster.pods())


def test_a_public_session_is_at_a_free_port_of_its_nodes_external_address(cluster, pytestconfig):
    tidecell = cluster.up(nodes(1))
    external = [{"type": "ExternalIP", "address": "192.0.2.7"}]
    addresses = cluster.kubelet.status()["addresses"] + external
    cluster.plane.patch("/api/v1/nodes/n1/status", {"status": {"addresses": addresses}})
    match = bots(pytestconfig.rootpath, sessions={}, replicas=2, public=True, gateway=False)
    with pytest.raises(InputError, match="Pod Security's baseline forbids"):
        tidecell.apply(match)
    cluster.label("tidecell-jobs", {"pod-security.kubernetes.io/enforce": "privileged"})
    taken = [{"containerPort": 1 + n, "hostPort": 20002 + n} for n in range(1998)]
    cluster.apply(pod("greedy", nodeName="n1", schedulerName="other", main={"ports": taken}))
    cluster.runs("greedy")
    eventually(lambda: is_accepted(tidecell, match))
    url_of(tidecell, 2)

    sessions = [tidecell.client.start_session("bots") for _ in range(2)]
    assert {(each["host"], each["port"]) for each in sessions} == {
        ("192.0.2.7", 20000),
        ("192.0.2.7", 20001),
    }
    own = [each for each in cluster.pods() if name_of(each) != "greedy"]
    ports = (port for each in own for port in each["spec"]["containers"][0]["ports"])
    assert sorted((p["containerPort"], p["hostPort"], p["protocol"]) for p in ports) == [
        (8000, number, protocol) for number in (20000, 20001) for protocol in ("TCP", "UDP")
    ]
    tidecell.down()
    assert tidecell.up().client.sessions("bots") == sessions


def test_an_adopted_deployment_keeps_its_pods_and_its_own_size(cluster):
    tidecell = cluster.up(nodes(1))
    cluster.apply(deployment("lobby", 3, gpu=2))
    cluster.runs("lobby", 3)
    before = list(map(name_of, cluster.pods("lobby")))

    tidecell.apply(LOBBY % "false")
    eventually(lambda: tidecell.client.service("lobby")["ready"] == 3)
    cluster.kubectl("scale", "deployment/lobby", "--replicas=4")
    eventually(lambda: tidecell.client.service("lobby")["ready"] == 4)
    assert tidecell.gpus_in_use() == 8

    tidecell.cli("delete", "service", "lobby")
    eventually(lambda: len(tidecell.client.jobs(states="running")) == 4)
    assert set(before) < set(map(name_of, cluster.running("lobby")))
    assert not [each for each in cluster.requests() if "/scale" in each["requestURI"]]


def test_a_pod_beside_offline_work_is_told_why_it_is_not_adopted(cluster):
    tidecell = cluster.up(nodes(1))
    cluster.apply(deployment("lobby", 1), pod("batch"))
    cluster.runs("lobby"), cluster.runs("batch")
    tidecell.apply(LOBBY % "false")
    assert cluster.describes(cluster.pods("lobby")[0], "NotAdopted", "may not share n1")


def test_an_event_scales_an_adopted_deployment_and_training_gives_way(cluster):
    tidecell = cluster.up(nodes(2))
    cluster.apply(deployment("lobby", 2, gpu=4, labels={"tidecell.io/strategy": "pack"}))
    cluster.runs("lobby", 2)
    cluster.apply(job("train", 1, gpu=8))
    cluster.runs("train")
    tidecell.apply(LOBBY % "true")

    tidecell.apply("""
        kind: Event
        name: battle
        start: +30s
        duration: 1h
        approved: true
        services: {lobby: {replicas: 4}}
    """)
    assert cluster.runs("lobby", 4) == ["n1", "n1", "n2", "n2"]
    assert cluster.placed("train") == []

    tidecell.cli("delete", "event", "battle")
    tidecell.cli("scale", "lobby", 3)
    cluster.runs("lobby", 3)
    assert cluster.kubectl("get", "deployment/lobby", "-o", "jsonpath={.spec.replicas}") == "3"


def test_a_function_starts_for_its_first_request(cluster):
    tidecell = cluster.up(nodes(1))
    handler = tidecell.write("def handle(request): return sum(request.json())", "add.py")
    tidecell.apply(f"""
        kind: Function
        name: add
        image: local/python
        handler: {handler}:handle
        resources: {{cpu: 1}}
    """)
    assert cluster.pods() == []
    assert fetch(tidecell.client.service("add")["url"], "POST", b"[2, 3]") == (200, "5")
    tidecell.cli("delete", "function", "add")
    eventually(lambda: not cluster.pods())
