"""What is left out to keep decisions cheap changes none of them, or only delays one a little."""

import random

import pytest

from tests.harness import Settings, Tenant, World, nodes, owns
from tidecell.engine.lifecycle import queueing
from tidecell.engine.scheduling import arrivals


def history(seed):
    rng, world = random.Random(seed), World(nodes(4, gpu=4), owns("a", 2), owns("b", 1))
    for number in range(80):
        world.advance(rng.choice([0, 10, 400]))
        if rng.random() < 0.5 and (running := sorted(world.running())):
            world.finish(rng.choice(running))
        else:
            who = {"tenant": rng.choice("abc"), "priority": rng.choice(["P1", "P2", "P3"])}
            world.submit(f"j{number}", gpu=rng.choice([0.5, 1, 2, 4]), resumable=True, **who)
    return world.events


@pytest.mark.parametrize("seed", range(8))
def test_a_job_that_is_seated_as_it_arrives_gets_what_it_would_have_got_in_line(seed, monkeypatch):
    quick = history(seed)
    monkeypatch.setattr(arrivals, "receive", queueing.enqueue)
    assert quick == history(seed)


def test_of_two_jobs_that_arrive_before_one_decision_the_higher_priority_starts():
    world = World(nodes(1, gpu=1))
    world.submit_together(
        world.submission("low", gpu=1, priority="P3"), world.submission("high", gpu=1)
    )
    assert (world.running(), world.stopped()) == ({"high"}, [])


def test_a_stop_for_fairness_that_becomes_possible_between_two_reviews_comes_at_the_next():
    world = World(nodes(1, gpu=4), Tenant(name="a"), Tenant(name="b"))
    names = world.submit_many("a", 4, tenant="a", gpu=1)
    world.submit("poor", tenant="b", gpu=1)
    world.advance(610)
    world.checkpoint(*names)
    world.advance(289)
    assert world.state("poor") == "waiting"
    world.advance(1)
    assert world.state("poor") == "running"


def test_a_job_that_has_long_been_first_takes_what_is_held_for_an_older_one_that_came_back():
    world = World(nodes(1, gpu=8), Settings(lending=False))
    p1 = {"priority": "P1"}  # So that nobody is promoted.
    world.submit("stays", gpu=2, **p1)
    world.submit_many("early", 2, gpu=3, **p1)
    world.submit("older", gpu=8, hold=True, **p1)
    world.advance(1)
    world.submit("between", gpu=7, hold=True, **p1)
    world.advance(1)
    world.submit("first", gpu=6, **p1)
    world.advance(3600)
    world.release("older")
    world.release("between")
    world.advance(5 * 3600)
    for name in sorted(world.running() - {"stays"}):
        world.finish(name)
    assert world.running() == {"stays", "first"}
