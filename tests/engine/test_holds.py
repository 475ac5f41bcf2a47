"""Rules 1, 3 and 8: what is held for blocked work, where, and against whom."""

import pytest

from tests.harness import SHARED, Settings, Tenant, World, nodes, owns
from tests.trickles import Trickle
from tidecell.messages import inputs

NO_LENDING = Settings(lending=False)
HOUR = 3600
LONG_FIRST = 4 * HOUR


def held(world):
    return {node.name: node.gpu_held for node in world.core.nodes() if node.gpu_held}


def test_a_hold_that_stalls_behind_a_long_job_moves():
    world = World(nodes(2, gpu=4), NO_LENDING)
    world.submit("endless", gpu=1)
    world.submit("brief", gpu=3)
    trickle = Trickle(world, {"gpu": 1}, longest=900)
    world.submit("large", gpu=4)
    world.finish("brief")
    assert held(world) == {"n1": 2}
    assert trickle.lets_start("large", within=8 * 900)
    assert world.nodes_of("large") == ["n2"]


def test_a_hold_stays_where_it_is_when_its_queue_is_woken():
    world = World(nodes(2, gpu=4), nodes(1, gpu=0, name="c"), NO_LENDING)
    trickle = Trickle(world, {"gpu": 1}, longest=6 * HOUR)
    trickle.flow(6 * HOUR)
    world.submit("large", gpu=4)
    for _ in range(8 * 6 * 2):
        world.tell(inputs.Cordon("c1"), inputs.Uncordon("c1"))
        if trickle.lets_start("large", within=HOUR / 2):
            break
    assert world.record("large").starts == 1


def test_a_hold_goes_where_time_limits_end_first():
    world = World(nodes(2, gpu=4), NO_LENDING)
    world.submit("long", gpu=2, time_limit="9h")
    world.submit("brief", gpu=3, time_limit="1h")
    world.submit("large", gpu=4)
    assert held(world) == {world.nodes_of("brief")[0]: 1}


@pytest.mark.parametrize(("priority", "runs"), [("P2", "filler"), ("P1", "later")])
def test_held_room_cannot_be_had_by_evicting_the_job_that_backfills_it(priority, runs):
    world = World(nodes(1, gpu=4), NO_LENDING)
    world.submit("early", gpu=3, time_limit="2h", priority="P1")
    world.submit("large", gpu=4)
    world.submit("filler", gpu=1, time_limit="1h", priority="P3")
    world.submit("later", gpu=1, time_limit="9h", priority=priority)
    assert world.running() == {"early", runs}
    world.cancel("large")
    assert world.running() == {"early", "later"}


def test_a_job_with_a_selector_takes_its_node_from_the_hold_of_a_lower_priority():
    world = World(nodes(1, gpu=4, labels={"zone": "x"}), NO_LENDING)
    there = {"priority": "P1", "selector": {"zone": "x"}}
    trickle = Trickle(world, {"tenant": "b", "gpu": 1} | there)
    world.submit("low", tenant="c", gpu=2, priority="P3")
    trickle.flow(2 * LONG_FIRST)
    world.submit("large", tenant="a", gpu=4, **there)
    assert trickle.lets_start("large", within=2 * LONG_FIRST)


def test_a_borrower_evicts_elsewhere_than_on_a_node_whose_cpu_is_held():
    world = World(nodes(2, gpu=1, cpu=4), owns("away", 2))
    world.submit("stays", tenant="b", cpu=2, time_limit="9h")
    world.submit("cheap", tenant="b", cpu=2, priority="P3")
    world.submit("long", tenant="b", cpu=1, time_limit="20h")
    world.submit("dear", tenant="b", cpu=3, priority="P3")
    world.submit("large", tenant="c", cpu=4)
    world.advance(LONG_FIRST)
    world.submit("small", tenant="d", cpu=2)
    assert (world.state("small"), world.stopped()) == ("running", ["dear"])


def test_nothing_is_held_beside_a_service():
    world = World(nodes(2, gpu=4, labels=SHARED), NO_LENDING)
    world.deploy("chat", gpu=1, tier="gold")
    world.submit("whole", gpu=4)
    world.submit("large", gpu=4)
    world.submit("small", gpu=3)
    assert (held(world), world.running()) == ({}, {"whole", "small"})


@pytest.mark.parametrize("key", ["gpu_model", "selector"])
def test_jobs_that_are_blocked_on_other_hardware_each_have_a_hold(key):
    hardware = [nodes(1, gpu=4, name=n, gpu_model=n, labels={"zone": n}) for n in "ab"]
    world = World(*hardware, NO_LENDING)
    for name in "ab":
        where = {key: name if key == "gpu_model" else {"zone": name}}
        world.submit(f"early-{name}", gpu=1, **where)
        world.submit(f"large-{name}", gpu=4, **where)
    world.submit("small", gpu=1)
    assert (held(world), world.state("small")) == ({"a1": 3, "b1": 3}, "waiting")


@pytest.mark.parametrize(
    ("small", "large"),
    [
        ({"gpu": 1}, {"gpu": 4}),
        ({"cpu": 16}, {"cpu": 64}),
        ({"memory": "64Gi", "cpu": 1}, {"memory": "250Gi", "cpu": 1}),
    ],
)
def test_a_smaller_share_takes_nothing_from_a_job_that_has_long_been_first(small, large):
    world = World(nodes(1, gpu=4), NO_LENDING, Tenant(name="rich", weight=0.01))
    early = world.submit_many("early", 4, tenant="rich", priority="P1", **small)
    world.submit("large", tenant="rich", priority="P1", **large)
    world.advance(LONG_FIRST)
    world.submit("late", tenant="poor", priority="P1", **small)
    for name in early:
        world.advance(LONG_FIRST)
        world.finish(name)
    assert world.running() == {"large"}


def test_idle_hardware_is_held_for_a_borrower_only_once_it_has_long_been_first():
    world = World(nodes(1, gpu=4), owns("away", 1))
    world.submit("early", tenant="b", gpu=1)
    world.submit("large", tenant="c", gpu=4)
    world.submit("soon", tenant="b", gpu=1)
    world.advance(LONG_FIRST)
    world.submit("late", tenant="b", gpu=1)
    assert world.running() == {"early", "soon"}
    world.finish("early", "soon")
    assert world.running() == {"large"}


def test_a_borrower_gets_what_is_held_for_it_after_an_older_job_rejoins_its_line():
    other = nodes(1, gpu=1, name="m", gpu_model="small")
    world = World(nodes(1, gpu=4), other, owns("away", 1, type="n"))
    # The second of these takes the tenant's promotion, which would give "first" a line of its own.
    world.submit_many("m", 2, tenant="c", gpu=1, gpu_model="small")
    world.submit("early", tenant="b", gpu=2, time_limit="9h")
    world.advance(1)
    world.submit("older", tenant="c", gpu=2)
    world.submit("first", tenant="c", gpu=2)
    world.advance(LONG_FIRST)
    world.submit("own", tenant="away", gpu=2)
    assert world.stopped() == ["older"]
    world.core.accept(inputs.Apply((world.submission("last", tenant="c", gpu=2),)), world.now)
    world.finish("early")
    assert (world.state("older"), world.state("first")) == ("waiting", "running")


def test_what_is_held_for_a_borrower_is_not_held_against_its_owner():
    world = World(nodes(1, gpu=4), owns("away", 1))
    world.submit("early", tenant="b", gpu=1)
    world.submit("large", tenant="c", gpu=4)
    world.advance(LONG_FIRST)
    world.submit("own", tenant="away", gpu=3, priority="P3")
    assert world.running() == {"early", "own"}


def test_borrowers_share_by_weight_and_then_settle():
    world = World(nodes(1, gpu=8), owns("away", 1), Tenant(name="c", weight=3))
    world.submit_many("b", 8, tenant="b", gpu=1, resumable=True)
    world.submit_many("c", 8, tenant="c", gpu=1, resumable=True)
    world.advance(30 * 24 * HOUR)
    assert sorted(name[0] for name in world.running()) == list("bbcccccc")
    assert len(world.stopped()) == 6


def another_owner_on_the_needed_node(*more):
    special = nodes(1, gpu=4, labels={"disk": "ssd"})
    plain = special[1].model_copy(update={"names": "m1", "labels": {}})
    world = World(special, plain, owns("picky", 1), owns("easy", 1), *more)
    world.submit("early", tenant="easy", gpu=1, selector={"disk": "ssd"})
    world.submit("large", tenant="picky", gpu=4, selector={"disk": "ssd"})
    return world


def test_another_owner_takes_no_new_seat_on_a_node_that_a_job_needs():
    world = another_owner_on_the_needed_node()
    world.submit("late", tenant="easy", gpu=1)
    assert (world.nodes_of("late"), world.loans("late")) == (["m1"], 1)
    assert "It waits for other owners to leave n1" in world.why("large").reason.message
    world.finish("early")
    assert (world.running(), world.loans("late")) == ({"large", "late"}, 0)


def test_another_owner_is_not_delayed_for_a_job_that_needs_its_node():
    world = another_owner_on_the_needed_node(NO_LENDING)
    world.submit("late", tenant="easy", gpu=1)
    assert world.nodes_of("late") == ["n1"]


def test_idle_hardware_is_lent_once_waiting_would_no_longer_start_the_gang_it_was_held_for():
    world = World(nodes(2, gpu=4), owns("owner", 2))
    world.submit_many("early", 2, tenant="b", gpu=1)
    world.submit("large", tenant="c", gpu=4, replicas=2)
    world.advance(LONG_FIRST)
    world.submit("small", tenant="d", gpu=4)
    assert world.state("small") == "waiting"
    world.tell(inputs.Cordon("n1"))
    assert world.state("small") == "running"
