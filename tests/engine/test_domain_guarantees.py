"""Guarantees of a whole domain, and of part of one."""

import pytest

from tests.harness import Nodes, Tenant, World, owns
from tests.levels import blocks_of, occupy, racks_of, tree
from tidecell.control import Core
from tidecell.messages.events import Notice
from tidecell.messages.reasons import RefusedError
from tidecell.messages.records import Conditions, Snapshot


def tenant(name, *guarantee):
    return Tenant(name=name, guarantee=list(guarantee))


def part(count, within="rack"):
    return {"cell": "node", "count": count, "within": within}


def notices(world, code):
    told = (e.reason for e in world.events if isinstance(e, Notice))
    return [reason.message for reason in told if reason.code == code]


def test_a_block_is_lent_while_idle_and_called_back_whole():
    world = World(tree([2, 2], [2, 2]), tenant("a", {"cell": "block"}), Tenant(name="b"))
    world.submit_many("other", 8, tenant="b", gpu=4)
    assert len(world.running()) == 8
    world.submit("gang", tenant="a", priority="P1", gpu=4, replicas=4, within="block")
    assert (len(blocks_of(world, "gang")), len(world.stopped())) == (1, 4)


def test_part_of_a_rack_can_always_be_had_in_one_rack():
    world = World(tree([4, 4]), tenant("a", part(3)), owns("b", 5))
    world.submit_many("firm", 5, tenant="b", priority="P1", gpu=4, strategy="spread")
    world.submit_many("loan", 3, tenant="b", gpu=4)
    world.submit("gang", tenant="a", priority="P1", gpu=4, replicas=3, within="rack")
    assert len(set(racks_of(world, "gang"))) == 1
    assert sorted(world.stopped()) == ["loan0", "loan1", "loan2"]


def test_parts_share_a_rack_so_that_whole_ones_are_left():
    parts = [tenant("a", part(2)), tenant("b", part(2))]
    world = World(tree([4, 4]), parts)
    world.apply(tenant("c", {"cell": "rack"}))
    for name in "abc":
        world.submit(name, tenant=name, priority="P1", gpu=4, replicas=2, within="rack")
    assert racks_of(world, "a") == racks_of(world, "b") != racks_of(world, "c")


def test_a_child_owns_part_of_its_parents_block():
    parent = tenant("a", {"cell": "block"})
    world = World(tree([2], [2, 3]), tenant("z", {"cell": "block"}), parent)
    world.apply(tenant("a/x", part(3)))
    world.submit("gang", tenant="a/x", priority="P1", gpu=4, replicas=3, within="rack")
    assert racks_of(world, "gang") == ["b2r2"] * 3


def test_a_tenant_keeps_its_nodes_through_changes_and_restarts():
    world = World(tree([3, 3, 3]), tenant("z", {"cell": "rack"}), tenant("a", part(2)))
    world.submit("gang", tenant="a", priority="P1", gpu=4, replicas=2)
    world.delete("Tenant", "z")
    world.apply(Nodes(names="new[1-2]", type="g", rack="new"))
    world.restart()
    world.apply(tenant("a", part(3)))
    assert (world.size("gang"), world.loans("gang"), world.stopped()) == (2, 0, [])


def test_a_rack_that_version_1_stored_stays_with_its_tenant():
    world = World(tree([2, 3]), tenant("a", {"cell": "rack"}))
    stored = Conditions(racks={"a": [("default", "g", "r2")]})
    guaranteed = Core(Snapshot(world.core.configuration, stored)).snapshot().conditions.guaranteed
    assert list(guaranteed["a"].values()) == [["b1r2n1", "b1r2n2", "b1r2n3"]]


def test_each_of_a_tenants_guarantees_keeps_its_own_nodes():
    world = World(tree([3, 1]), tenant("a", {"cell": "rack"}, part(3)))
    world.restart()
    world.submit("gang", tenant="a", priority="P1", gpu=4, replicas=4)
    assert world.size("gang") == 4


@pytest.mark.parametrize(
    ("guarantee", "message"),
    [
        (part(4), "4 nodes of g in one rack, but .* at most 3 left to give in any: 1 short"),
        ({"cell": "block", "count": 3}, "short of 1 block"),
        ({"cell": "rack", "count": 3, "within": "block"}, "3 racks of g in one block"),
        ({"cell": "block", "within": "rack"}, "a rack is no larger than a block"),
        ({"cell": "gpu", "count": 2, "within": "rack"}, "cells of a node or more"),
        ({"cell": "zone"}, "no level 'zone'"),
    ],
)
def test_a_shape_that_is_not_there_is_refused(guarantee, message):
    with pytest.raises(RefusedError, match=message):
        World(tree([3, 3], [2]), tenant("a", guarantee))


@pytest.mark.parametrize("others", [[], [owns("b", 1)]], ids=["fixed", "floating"])
def test_a_broken_node_is_made_good_in_its_own_rack(others):
    world = World(tree([4, 4]), tenant("a", part(3)), others)
    world.submit("gang", tenant="a", priority="P1", gpu=4, replicas=3, within="rack")
    broken, rack = world.nodes_of("gang")[0], racks_of(world, "gang")
    world.break_node(broken)
    assert racks_of(world, "gang") == rack
    assert broken not in world.nodes_of("gang")
    assert (len(notices(world, "node_replaced")), world.alerts().count("guarantee_short")) == (1, 0)
    world.restart(twin=True)
    assert (world.size("gang"), world.loans("gang")) == (3, 0)


@pytest.mark.parametrize("others", [[], [owns("b", 1)]], ids=["fixed", "floating"])
def test_a_rack_is_whole_again_as_soon_as_its_node_is_back(others):
    world = World(tree([2, 2]), tenant("a", {"cell": "rack"}), others)
    world.break_node("b1r1n1")
    world.submit_many("job", 2, tenant="a", priority="P1", gpu=4)
    assert {*racks_of(world, "job0"), *racks_of(world, "job1")} == {"b1r1", "b1r2"}
    world.break_node("b1r1n1", broken=False)
    assert (world.loans("job0"), world.loans("job1"), world.stopped()) == (0, 0, [])
    assert len(notices(world, "node_returned")) == 1
    world.finish(next(name for name in ("job0", "job1") if racks_of(world, name) == ["b1r1"]))
    world.submit("gang", tenant="a", priority="P1", gpu=4, replicas=2, within="rack")
    assert racks_of(world, "gang") == ["b1r1"] * 2


def test_a_node_is_made_good_once_the_root_has_one_free():
    world = World(tree([2, 1]), tenant("a", part(2)))
    occupy(world, "b1r2n1")
    world.break_node("b1r1n1")
    assert "guarantee_short" in world.alerts()
    world.submit("waiting", gpu=4, priority="P1")
    world.finish("b1r2n1")
    world.submit("gang", tenant="a", priority="P1", gpu=4, replicas=2)
    assert sorted(world.nodes_of("gang")) == ["b1r1n2", "b1r2n1"]


def test_a_replacement_that_breaks_is_replaced():
    world = World(tree([3, 1]), tenant("a", part(2)))
    world.submit("gang", tenant="a", priority="P1", gpu=4, replicas=2)
    world.break_node("b1r1n1")
    world.break_node("b1r1n3")
    assert sorted(world.nodes_of("gang")) == ["b1r1n2", "b1r2n1"]


def test_no_other_guarantee_pays_for_a_replacement():
    world = World(tree([2, 2]), tenant("a", {"cell": "rack"}), owns("b", 2))
    world.break_node("b1r1n1")
    world.submit("gang", tenant="b", priority="P1", gpu=4, replicas=2)
    assert (world.size("gang"), notices(world, "node_replaced")) == (2, [])


def owner(name, count, within):
    return Tenant(name=name, guarantee=[{"cell": "node", "count": count, "within": within}])


def racks_owned(world, tenant):
    return [node.name.partition("n")[0] for node in world.core.nodes() if tenant in node.owners]


def test_nodes_of_a_block_leave_the_racks_that_other_guarantees_need():
    world = World(
        tree([8, 4]), owner("a", 3, "block"), owner("b", 4, "rack"), owner("c", 5, "rack")
    )
    for _ in range(2):
        assert [racks_owned(world, each) for each in "abc"] == [
            ["b1r1"] * 3,
            ["b1r2"] * 4,
            ["b1r1"] * 5,
        ]
        world.restart()


def test_guarantees_are_not_refused_because_the_tightest_place_for_one_is_wrong():
    world = World(tree([6, 5]), [owner(f"t{i}", n, "rack") for i, n in enumerate((4, 3, 2, 2))])
    owned = [racks_owned(world, f"t{i}") for i in range(4)]
    assert [(len(each), len(set(each))) for each in owned] == [(4, 1), (3, 1), (2, 1), (2, 1)]


def test_a_preference_for_healthy_nodes_refuses_no_guarantee():
    world = World(tree([4, 3]))
    world.break_node("b1r2n1")
    world.apply(owner("a", 3, "rack"), owner("b", 2, "rack"), owner("c", 2, "rack"))
    assert racks_owned(world, "a") == ["b1r2"] * 3
