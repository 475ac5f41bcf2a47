"""Rule 6: only resumable work is stopped for fairness or moved to defragment."""

import pytest

from tests.harness import Settings, Tenant, World, nodes

DAY = 86400
ASSUMED = Settings(assume_resumable=True)


def unfair(*more, **fields):
    """One tenant has had both GPUs for a day, and another waits."""
    world = World(nodes(1, gpu=2), *more)
    world.submit_many("early", 2, tenant="lab/a", gpu=1, **fields)
    world.submit("late", tenant="lab/b", gpu=1)
    world.advance(DAY)
    return world


def under_a_limit(*more, **fields):
    return unfair(
        nodes(1, gpu=8, name="idle"), Tenant(name="lab", limit={"gpu": 2}), *more, **fields
    )


def scattered(*more, **fields):
    """A job on each of two nodes has kept a larger one waiting for a day."""
    world = World(nodes(2, gpu=2), *more)
    for name in ("early0", "brief0", "early1", "brief1"):
        world.submit(name, gpu=1, **fields)
    world.finish("brief0", "brief1")
    world.submit("late", gpu=2)
    world.advance(DAY)
    return world


occasions = pytest.mark.parametrize("occasion", [unfair, under_a_limit, scattered])


@occasions
def test_a_job_gives_way_as_soon_as_it_has_written_a_checkpoint(occasion):
    world = occasion()
    assert (world.stopped(), world.state("late")) == ([], "waiting")
    world.checkpoint("early0")
    assert (world.stopped(), world.state("late")) == (["early0"], "running")


@occasions
def test_an_admin_can_take_every_job_to_be_resumable(occasion):
    world = occasion()
    world.apply(ASSUMED)
    assert (len(world.stopped()), world.state("late")) == (1, "running")


@occasions
def test_a_job_that_says_it_is_not_resumable_is_believed(occasion):
    world = occasion(ASSUMED, resumable=False)
    world.checkpoint("early0", "early1")
    world.advance(DAY)
    assert world.stopped() == []


def test_a_checkpoint_just_after_a_futile_search_for_moves_is_not_missed():
    world = scattered()
    world.submit("nudge", gpu=2)
    world.checkpoint("early1")
    world.advance(60)
    assert world.stopped() == ["early1"]


def test_a_checkpoint_is_remembered_over_a_restart_and_ignored_once_the_job_has_ended():
    world = World(nodes(1, gpu=2))
    world.submit_many("early", 2, tenant="a", gpu=1)
    world.checkpoint("early0")
    world.restart()
    world.submit("late", tenant="b", gpu=1)
    world.advance(DAY)
    assert world.stopped() == ["early0"]
    world.finish("early1")
    world.checkpoint("early1")
    assert world.record("early1").checkpointed_at is None


def test_a_higher_priority_stops_a_job_that_is_not_resumable():
    world = World(nodes(1, gpu=1))
    world.submit("early", gpu=1, resumable=False)
    world.submit("urgent", gpu=1, priority="P1")
    assert world.stopped() == ["early"]


def test_a_job_whose_workers_all_restart_is_shrunk_for_fairness_only_if_it_is_resumable():
    world = World(nodes(1, gpu=8))
    world.submit("first", gpu=1, replicas="1..8", command="torchrun train.py")
    world.submit("second", gpu=1, replicas="1..8")
    world.advance(DAY)
    assert (world.size("first"), world.size("second")) == (7, 1)
    world.checkpoint("first")
    assert (world.size("first"), world.size("second")) == (4, 4)
