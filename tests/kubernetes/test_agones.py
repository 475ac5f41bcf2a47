"""Agones' objects on the real API server. The tests do what its controllers would."""

import json

import pytest

from tests.kubernetes.objects import an, nodes, pod
from tests.kubernetes.sets import definition

API = "agones.dev/v1"
OWNER = "{kind: Tenant, name: a, namespaces: [a], guarantee: {cell: node}}"
BORROW = {"tidecell.io/borrow": "true"}


@pytest.fixture
def cluster(cluster):
    cluster.apply(definition("agones.dev", "v1", "GameServer"))
    cluster.kubectl("wait", "crd", "--all", "--for=condition=Established")
    yield cluster
    cluster.kubectl("delete", "gameservers", "--all")


def game_server(name, state="Ready"):
    return an(API, "GameServer", name, "default", status={"state": state})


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
    assert "GameServer default/busy" in tidecell.printed()
    cluster.waits("wary", saying="game server")
    assert cluster.accepted("eviction") == ["empty"]
    set_state(cluster, "busy", "Ready")
    cluster.runs("second")
    assert cluster.accepted("eviction") == ["empty", "busy"]
