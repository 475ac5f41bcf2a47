import pytest

from tests.backends.kubernetes.listed import decoded
from tests.kubernetes.objects import HOST, RACK, ZONE, away_from, near
from tidecell.backends.kubernetes.placement.constraints import (
    candidates_of,
    clash,
    constraints_of,
    layout_of,
    tightened,
)
from tidecell.backends.kubernetes.placement.levels import LevelLabels
from tidecell.messages.reasons import RefusedError
from tidecell.specs import Configuration, Node, Topology

CLIQUE, BLOCK = "nvidia.com/gpu.clique", "example.com/block"


def levels(*labels, **stated):
    nodes = {
        f"n{i}": Node(type="t", rack=own.get(RACK), labels=own) for i, own in enumerate(labels)
    }
    topology = Topology(levels=stated) if stated else None
    return LevelLabels(Configuration(nodes=nodes, topology=topology))


LEVELS = levels({ZONE: "x", RACK: "r"})


def ports(host_network=False, **port):
    main = {"ports": [{"containerPort": 80} | port]}
    return constraints_of(decoded(main=main, hostNetwork=host_network)).ports


def layout(count=2, stated=None, **fields):
    def selects(term, pod):
        return term.selects(pod, {})

    [role] = candidates_of([(decoded("gang", **fields), None)], selects)
    implied = layout_of([(role, count)], selects, lambda _: False, LEVELS)
    return tightened(stated or {}, implied, LEVELS)


def test_host_ports_clash_by_protocol_and_address():
    assert not clash(ports(), ports())
    assert clash(ports(host_network=True), ports(hostPort=80, hostIP="10.0.0.1"))
    assert not clash(ports(hostPort=80), ports(hostPort=80, protocol="UDP"))
    assert not clash(ports(hostPort=80, hostIP="10.0.0.2"), ports(hostPort=80, hostIP="10.0.0.1"))


def test_a_gangs_own_constraints_become_its_layout():
    assert layout(affinity=away_from("gang", HOST)) == {"strategy": "strict_spread"}
    assert layout(1, affinity=away_from("gang", "zone")) == {}
    assert layout(affinity=near("other", "zone")) == {}
    assert layout(stated={"within": "numa"}, affinity=near("gang", RACK)) == {"within": "numa"}
    with pytest.raises(RefusedError, match="both share a node and keep apart"):
        layout(affinity=near("gang", HOST) | away_from("gang", HOST))


def test_affinity_by_a_levels_label_is_within_and_the_smallest_level_counts():
    assert layout(affinity=near("gang", ZONE)) == {"within": "zone"}
    assert layout(affinity=near("gang", BLOCK)) == {}
    assert layout(stated={"within": "rack"}, affinity=near("gang", ZONE)) == {"within": "rack"}
    assert layout(stated={"within": "zone"}, affinity=near("gang", RACK)) == {"within": "rack"}
    assert layout(stated={"within": "zone"}, affinity=near("gang", HOST)) == {"within": "node"}
    spread = layout(stated={"within": "zone"}, affinity=away_from("gang", HOST))
    assert spread == {"within": "zone", "strategy": "strict_spread"}


def test_a_label_is_a_level_unless_another_groups_its_nodes_differently():
    cliques = [{CLIQUE: "c1"}, {CLIQUE: "c1"}, {CLIQUE: "c2"}]
    assert levels(*cliques).by_label[CLIQUE] == "rack"
    assert levels(*cliques).label_for("rack") == CLIQUE
    assert levels(*cliques, block=BLOCK).by_label[CLIQUE] == "rack"
    assert levels(*cliques, nvlink=CLIQUE).by_label[CLIQUE] == "nvlink"
    assert CLIQUE not in levels(*cliques, rack=BLOCK).by_label
    for racks, is_a_level in {"aab": True, "abc": False, "aaa": False}.items():
        both = (own | {RACK: rack} for own, rack in zip(cliques, racks, strict=True))
        assert (CLIQUE in levels(*both).by_label) == is_a_level
