"""Rules 3 and 8 for a gang that is too large for the cells open to it, and must borrow."""

import pytest

from tests.harness import SHARED, Nodes, NodeType, Settings, World, nodes, owns
from tests.trickles import Trickle

LONG_FIRST, RUN = 1800, 900
SETTINGS = Settings(promote_after=LONG_FIRST)
GANG = {"tenant": "lab", "gpu": 4, "cpu": 32, "replicas": 2}
ROLES = {"learner": {"resources": {"gpu": 4}}, "actor": {"replicas": 2, "resources": {"cpu": 40}}}
RACKS = [NodeType(name="n", gpu=4, cpu=64, memory="256Gi", gpu_memory="24Gi")]
RACKS += [Nodes(names=f"{rack}[1-2]", type="n", rack=rack) for rack in "ab"]
HALVES = [nodes(2, gpu=4), owns("lab", 1), owns("away", 1)]
CASES = {
    "its own tenant": (HALVES, GANG, {"tenant": "lab", "gpu": 1}),
    "work that never borrows": (HALVES, GANG, {"tenant": "lab", "gpu": 1, "borrow": False}),
    "elastic work": (HALVES, GANG, {"tenant": "lab", "gpu": 1, "replicas": "1..3"}),
    "a sibling": (HALVES, GANG | {"tenant": "lab/x"}, {"tenant": "lab/y", "gpu": 1}),
    "a sibling under one limit": (
        [nodes(3, gpu=4), owns("lab", 1, limit={"gpu": 8}), owns("away", 2)],
        GANG | {"tenant": "lab/x"},
        {"tenant": "lab/y", "gpu": 1},
    ),
    "the root's commons": ([nodes(2, gpu=4), owns("away", 1)], GANG, {"tenant": "y", "gpu": 1}),
    "small cells": (
        [nodes(1, gpu=8), owns("lab", 4, "gpu"), owns("away", 4, "gpu")],
        {"tenant": "lab", "gpu": 8},
        {"tenant": "lab", "gpu": 1},
    ),
    "another type of node": (
        [nodes(1, gpu=4), nodes(2, gpu=0, name="c"), owns("away", 1, type="n")],
        {"tenant": "lab", "roles": ROLES},
        {"tenant": "y", "cpu": 30},
    ),
    "segments": (
        [RACKS, owns("lab", 2), owns("away", 2)],
        GANG | {"replicas": 4, "segment": 2, "segment_within": "rack"},
        {"tenant": "lab", "gpu": 2},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_trickle_of_seats_neither_starves_it_nor_calls_it_back(case):
    cluster, gang, stream = CASES[case]
    world = World(*cluster, SETTINGS)
    trickle = Trickle(world, stream, longest=RUN)
    trickle.flow(RUN)
    world.submit("gang", **gang)
    assert trickle.lets_start("gang", within=LONG_FIRST + RUN)
    world.restart()
    trickle.flow(3 * LONG_FIRST)
    assert (world.state("gang"), world.record("gang").starts) == ("running", 1)
    waiting = trickle.waiting()
    assert {world.why(name).reason.code for name in waiting} <= {"held", "limit"}
    world.finish("gang")
    assert world.running() >= set(waiting)


def draining(*cluster):
    """The gang has long been first, and waits only for one seat of its own tenant."""
    world = World(*cluster or HALVES, SETTINGS)
    world.submit("early", tenant="lab", gpu=1)
    world.submit("gang", **GANG)
    world.advance(LONG_FIRST)
    world.submit("late", tenant="lab", gpu=1)
    assert world.running() == {"early"}
    return world


def test_why_names_the_gang_and_its_end_lets_the_seats_in():
    world = draining()
    why = world.why("late")
    assert (why.reason.code, [each.name for each in why.blockers]) == ("held", ["gang"])
    world.cancel("gang")
    assert world.running() == {"early", "late"}


def test_a_restart_lets_no_seat_in():
    world = draining()
    world.restart()
    assert world.running() == {"early"}


def test_another_owner_is_not_delayed_and_nothing_stays_idle_in_vain():
    world = draining()
    world.submit("owner", tenant="away", gpu=1)
    assert world.running() == {"early", "late", "owner"}


@pytest.mark.parametrize("has_started", [False, True])
@pytest.mark.parametrize(
    "fields",
    [{"tenant": "away"}, {"tenant": "lab", "priority": "P1"}, {"tenant": "lab", "online": True}],
    ids=["owner", "higher priority", "online"],
)
def test_others_get_their_seats_at_once(fields, has_started):
    world = draining(nodes(2, gpu=4, labels=SHARED), *HALVES[1:])
    if has_started:
        world.finish("early")
        assert world.running() == {"gang"}
    world.submit("other", gpu=1, **fields)
    assert ("other" in world.running(), world.loans("other")) == (True, 0)


def test_a_tenant_that_shares_the_commons_keeps_its_own_guarantee():
    world = World(nodes(2, gpu=4), owns("owner", 1), SETTINGS)
    world.submit("early", tenant="y", gpu=1)
    world.submit("gang", **GANG)
    world.advance(LONG_FIRST)
    world.submit("own", tenant="owner", gpu=4)
    assert ("own" in world.running(), world.loans("own")) == (True, 0)


def test_seats_go_to_hardware_that_the_gang_does_not_need():
    world = draining()
    world.finish("early")
    world.cancel("late")
    world.submit("beside", tenant="lab", cpu=1, borrow=False)
    assert world.running() == {"gang", "beside"}


def test_a_new_arrival_does_not_call_it_back():
    world = draining()
    world.cancel("late")
    world.finish("early")
    world.advance(LONG_FIRST)
    world.submit("new", tenant="lab", gpu=1)
    assert world.running() == {"gang"}
    world.update("gang", priority="P3")
    assert world.running() == {"new"}


def test_a_job_that_was_first_before_it_goes_first():
    world = World(*HALVES, SETTINGS)
    world.submit("early", tenant="lab/y", gpu=1)
    world.submit("older", tenant="lab/y", gpu=4, borrow=False)
    world.advance(1)
    world.submit("gang", **GANG)
    world.advance(LONG_FIRST)
    world.finish("early")
    assert world.running() == {"older"}
