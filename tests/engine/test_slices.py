"""MIG instances, time-slices and memory count as their part of a card (rules 8 and 9)."""

import pytest

from tests.harness import SHARED, Tenant, World, nodes, owns
from tidecell.messages.events import StayBegan
from tidecell.messages.reasons import RefusedError

A100 = {"gpu_model": "A100", "gpu_memory": "80Gi"}
GI = 2**30


def mixed(profile, count, **fields):
    return nodes(1, gpu=0, custom={f"mig-{profile}": count}, **A100 | fields)


def stays(world):
    began = (each for each in world.events if isinstance(each, StayBegan))
    return {(each.gpu, each.gpu_memory // GI, each.gpu_model) for each in began}


@pytest.mark.parametrize(
    ("profile", "card", "in_a_card"),
    [
        ("3g.40gb", "80Gi", 2),
        ("3g.40gb", "81559Mi", 2),
        ("3g.40gb", 0, 2),
        ("1g.10gb", "80Gi", 7),
        ("1g.10gb.me", "80Gi", 7),
        ("1g.20gb", "80Gi", 4),
        ("2g.20gb", "80Gi", 3),
        ("1g.6gb", "24Gi", 4),
        ("1c.3g.40gb", "80Gi", 6),
        ("7g.80gb", "80Gi", 1),
    ],
)
def test_a_limit_counts_mig_instances(profile, card, in_a_card):
    world = World(mixed(profile, 16, gpu_memory=card), Tenant(name="a", limit={"gpu": 1}))
    world.submit_many("job", 16, tenant="a", custom={f"mig-{profile}": 1})
    assert len(world.running()) == in_a_card


def test_mig_instances_are_billed_shown_and_refused_as_parts_of_cards():
    world = World(mixed("3g.40gb", 16), Tenant(name="a", limit={"gpu": 1}))
    world.submit("one", tenant="a", custom={"mig-3g.40gb": 1})
    assert stays(world) == {(500, 40, "a100")}
    assert (world.tenant("a").gpu_seated, world.node("n1").gpu_seated) == (0.5, 0.5)
    with pytest.raises(RefusedError, match="limit"):
        world.submit("three", tenant="a", custom={"mig-3g.40gb": 3})


def test_shares_count_mig_instances():
    world = World(mixed("3g.40gb", 4), Tenant(name="a"), Tenant(name="b"))
    world.submit("full", cpu=0, custom={"mig-3g.40gb": 4})
    for tenant in "ab":
        world.submit_many(tenant, 4, tenant=tenant, cpu=0, custom={"mig-3g.40gb": 1})
    world.finish("full")
    assert sorted(name[0] for name in world.running()) == list("aabb")


@pytest.mark.parametrize(
    ("hardware", "asked", "in_a_card", "billed"),
    [
        ({"gpu": 8, "time_slices": {"gpu": 10}}, {"gpu": 1}, 10, (100, 8)),
        ({"gpu": 16, "mig": "3g.40gb"}, {"gpu": 1}, 2, (500, 40)),
        ({"gpu": 16, "mig": "3g.40gb", "time_slices": {"gpu": 2}}, {"gpu": 1}, 4, (250, 20)),
        (
            {"gpu": 0, "custom": {"shared": 32}, "time_slices": {"shared": 4}},
            {"custom": {"shared": 1}},
            4,
            (250, 20),
        ),
    ],
)
def test_slices_that_are_asked_for_as_gpus_count_as_parts(hardware, asked, in_a_card, billed):
    world = World(nodes(1, **hardware, **A100), Tenant(name="a", limit={"gpu": 1}))
    world.submit_many("job", 12, tenant="a", **asked)
    world.restart()
    assert len(world.running()) == in_a_card
    assert stays(world) == {(*billed, "a100")}
    assert (world.node("n1").gpu, world.node("n1").gpu_seated) == (8, 1)


def test_all_time_slices_are_used_and_a_guarantee_is_of_whole_cards():
    world = World(nodes(1, gpu=8, time_slices={"gpu": 10}, levels={"numa": 4}), owns("a", 2, "gpu"))
    assert world.tenant("a").gpu_guaranteed == 2
    world.submit_many("other", 80, gpu=1)
    assert len(world.running()) == 80
    world.submit_many("own", 21, tenant="a", gpu=1)
    assert sum(name.startswith("own") for name in world.running()) == 20


def test_time_slices_of_a_node_are_shared_within_one_priority_and_never_with_services():
    world = World(nodes(2, gpu=1, time_slices={"gpu": 4}, labels=SHARED))
    world.submit("first", gpu=1, priority="P1")
    world.submit("lower", gpu=1)
    world.submit("equal", gpu=1, priority="P1")
    world.submit("online", gpu=1, online=True)
    world.submit("no-gpu", cpu=1, priority="P3")
    assert world.nodes_of("first") == world.nodes_of("equal") != world.nodes_of("lower")
    assert sorted(world.running()) == ["equal", "first", "lower", "no-gpu"]


def test_gpu_memory_counts_against_a_limit_as_the_part_of_a_card_that_it_fills():
    world = World(nodes(1, gpu=8, **A100), Tenant(name="a", limit={"gpu": 1}))
    world.submit_many("job", 8, tenant="a", gpu=0.1, gpu_memory="40Gi")
    assert len(world.running()) == 2
