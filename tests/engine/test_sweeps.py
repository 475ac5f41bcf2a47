"""Arrays with a limit, and jobs that run after others however those end."""

import pytest

from tests.harness import World, nodes


def test_an_array_runs_only_so_many_at_once_in_the_order_of_its_indexes():
    world = World(nodes(1, gpu=8))
    world.submit_array("s", "0-4%2", gpu=1)
    assert world.running() == {"s-0", "s-1"}
    why = world.why("s-4")
    assert (why.reason.code, [b.name for b in why.blockers]) == ("array_limit", ["s-0", "s-1"])
    world.finish("s-1", code=1)
    world.cancel("s-3")
    world.restart(twin=True)
    assert world.running() == {"s-0", "s-2"}
    world.finish("s-0", "s-2")
    assert world.running() == {"s-4"}


def test_a_stopped_job_keeps_its_turn_and_one_that_is_leaving_still_counts():
    world = World(nodes(1, gpu=2), prompt_exits=False)
    world.submit_array("s", "3%1", gpu=1)
    world.submit("urgent", gpu=2, priority="P0")
    world.confirm_exits()
    world.finish("urgent")
    assert world.running() == {"s-0"}
    world.cancel("s-0")
    assert world.running() == set()
    world.confirm_exits()
    assert world.running() == {"s-1"}


def test_jobs_that_await_their_turn_keep_nobody_else_waiting():
    world = World(nodes(1, gpu=4))
    world.submit_array("s", "9%1", gpu=2)
    world.submit("other", gpu=2)
    assert world.running() == {"s-0", "other"}


@pytest.mark.parametrize(
    ("ending", "started"),
    [(0, {"after", "after_any"}), (1, {"after_any", "after_failure"}), (None, None)],
)
def test_each_kind_of_dependency(ending, started):
    world, keys = World(nodes(1, gpu=8)), ("after", "after_any", "after_failure")
    world.submit("first", gpu=1)
    for key in keys:
        world.submit(key, gpu=1, **{key: "first"})
    world.restart()
    assert world.running() == {"first"}
    world.cancel("first") if ending is None else world.finish("first", code=ending)
    assert world.running() == (started or {"after_any", "after_failure"})
    [ruled_out] = set(keys) - world.running()
    assert world.record(ruled_out).reason.code == "dependency_failed"


@pytest.mark.parametrize("codes", [(0, 0), (1, 0), (0, 1)])
def test_an_array_has_failed_once_it_is_over_and_any_of_it_has(codes):
    world = World(nodes(1, gpu=8))
    world.submit_array("s", 2, gpu=1)
    world.submit("mourn", gpu=1, after_failure="s")
    world.finish("s-0", code=codes[0])
    assert world.state("mourn") == "waiting"
    world.finish("s-1", code=codes[1])
    assert world.state("mourn") == ("running" if any(codes) else "cancelled")


def test_after_start_waits_for_a_start_or_for_an_end_without_one():
    world = World(nodes(1, gpu=8))
    for name in ("a", "b"):
        world.submit(name, gpu=1, hold=True)
    world.submit("both", gpu=1, after_start=["a", "b"])
    world.submit("strict", gpu=1, after_start="a", after="a")
    world.restart(twin=True)
    world.submit("early", gpu=0, after_start="a")
    world.release("a")
    world.restart(twin=True)
    world.advance(1)
    world.finish("early")
    world.submit("late", gpu=1, after_start="a")
    assert world.running() == {"a", "late"}
    world.cancel("b")
    assert world.running() == {"a", "late", "both"}
    world.finish("a")
    assert world.running() == {"late", "both", "strict"}


def test_a_delayed_job_stays_out_of_the_queue_and_takes_no_turn_until_its_time():
    world = World(nodes(1, gpu=8), now=1000)
    world.submit_array("s", "0-1%1", gpu=1, delay=60)
    for name in ("plain", "sooner", "later"):
        world.submit(name, gpu=1, delay=60)
    world.submit("follows", gpu=1, delay=30, after="plain")
    world.advance(59)
    world.restart(twin=True)
    world.update("sooner", delay=None)
    world.update("later", "s-0", delay=120)
    assert (world.running(), world.why("plain").reason.code) == ({"sooner"}, "delayed")
    world.advance(1)
    assert world.running() == {"sooner", "plain", "s-1"}
    world.advance(60)
    world.finish("plain")
    assert world.running() == {"sooner", "later", "s-1", "follows"}


def test_every_job_that_after_failure_names_must_fail():
    world = World(nodes(1, gpu=8))
    first, second = world.submit_many("j", 2, gpu=1)
    world.submit("mourn", gpu=1, after_failure=[first, second])
    world.finish(second)
    assert world.record("mourn").reason.message == (
        "it runs only after a failure of j1, which succeeded"
    )
