"""Agones' objects on the real API server. The tests do what its controllers would."""

import json

import pytest

from tests.kubernetes.objects import an, name_of, nodes, pod, template
from tests.kubernetes.sets import definition
from tests.live import eventually

API = "agones.dev/v1"
OWNER = "{kind: Tenant, name: a, namespaces: [a], guarantee: {cell: node}}"
BORROW = {"tidecell.io/borrow": "true"}


@pytest.fixture
def cluster(cluster):
    fleets = definition("agones.dev", "v1", "Fleet")
    scale = {"specReplicasPath": ".spec.replicas", "statusReplicasPath": ".status.replicas"}
    fleets["spec"]["versions"][0]["subresources"] = {"scale": scale}
    cluster.apply(fleets, definition("agones.dev", "v1", "GameServer"))
    cluster.kubectl("wait", "crd", "--all", "--for=condition=Established")
    yield cluster
    cluster.kubectl("delete", "fleets,gameservers", "--all")


def game_server(name, state="Ready", of=None):
    made = an(API, "GameServer", name, "default", status={"state": state})
    made["metadata"]["labels"] = {"agones.dev/fleet": of} if of else {}
    return made


def fleet(name, **fields):
    spec = {"replicas": 2, "template": {"spec": {"template": template(name, **fields)}}}
    return an(API, "Fleet", name, "default", spec=spec)


def pod_of(cluster, name, **fields):
    """The garbage collector deletes a pod whose owner has another uid."""
    made = pod(name, **fields)
    uid = cluster.kubectl("get", "gameserver", name, "-o", "jsonpath={.metadata.uid}")
    owner = {"apiVersion": API, "kind": "GameServer", "name": name, "uid": uid, "controller": True}
    made["metadata"]["ownerReferences"] = [owner]
    return made


def set_state(cluster, name, state):
    patch = json.dumps({"status": {"state": state}})
    cluster.kubectl("patch", "gameserver", name, "--type=merge", "-p", patch)


def test_an_owner_calls_back_the_empty_game_server_and_waits_for_the_match(cluster):
    tidecell = cluster.up(nodes(1), OWNER)
    cluster.apply(game_server("busy", "Allocated"), game_server("empty"), game_server("wary"))
    for name in ("empty", "busy"):
        cluster.apply(pod_of(cluster, name, gpu=4, labels=BORROW))
        cluster.runs(name)
    cluster.apply(pod("first", "a", gpu=4))
    cluster.runs("first")
    cluster.apply(pod("second", "a", gpu=4), pod_of(cluster, "wary", gpu=1))
    cluster.waits("second", saying="disruption budget")
    eventually(lambda: "GameServer default/busy" in tidecell.printed())
    cluster.waits("wary", saying="game server")
    assert cluster.accepted("eviction") == ["empty"]
    set_state(cluster, "busy", "Ready")
    cluster.runs("second")
    assert cluster.accepted("eviction") == ["empty", "busy"]


def test_an_event_grows_an_adopted_fleet_and_a_drain_waits_for_its_match(cluster):
    tidecell = cluster.up(nodes(1, labels={"allow-co-locate": "true"}))
    cluster.apply(fleet("arena", gpu=2))
    cluster.apply(game_server("busy", "Allocated", "arena"), game_server("late"))
    cluster.apply(*(pod_of(cluster, name, app="arena", gpu=2) for name in ("busy", "late")))
    cluster.runs("arena", 2)
    adopt = "adopt: {fleet: default/arena, scale: true}, replicas: 1..4, autoscale: false"
    tidecell.apply(f"{{kind: Service, name: arena, {adopt}}}")
    eventually(lambda: tidecell.client.service("arena")["ready"] == 1)
    cluster.kubectl("label", "gameserver", "late", "agones.dev/fleet=arena")
    eventually(lambda: tidecell.client.service("arena")["ready"] == 2)

    when = "start: +30s, duration: 1h, approved: true"
    tidecell.apply(f"{{kind: Event, name: battle, {when}, services: {{arena: {{replicas: 4}}}}}}")
    size = "get", "fleet/arena", "-o", "jsonpath={.spec.replicas}"
    eventually(lambda: cluster.kubectl(*size) == "4")

    tidecell.client.drain("n1")
    eventually(lambda: list(map(name_of, cluster.pods("arena"))) == ["busy"])
    assert cluster.accepted("eviction") == ["late"]
    set_state(cluster, "busy", "Ready")
    eventually(lambda: cluster.accepted("eviction") == ["late", "busy"])


def test_an_adopted_fleet_takes_no_loan(cluster):
    tidecell = cluster.up(nodes(2), f"{OWNER}\n---\n{{kind: Tenant, name: default}}")
    cluster.apply(fleet("arena", gpu=8))
    tidecell.apply("{kind: Service, name: arena, adopt: {fleet: default/arena}}")
    for name in ("seated", "beyond"):
        cluster.apply(game_server(name, of="arena"))
        cluster.apply(pod_of(cluster, name, gpu=8))
    cluster.runs("seated")
    cluster.waits("beyond")
    assert tidecell.client.service("arena")["waiting"] == 1
