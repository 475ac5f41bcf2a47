"""Rule 14, and rule 3's grace: work is not thrown away."""

import pytest

from tests.harness import Settings, World, nodes, owns
from tidecell.messages.events import StayEnded
from tidecell.messages.inputs import Cause, Exited
from tidecell.messages.reasons import RefusedError


def two_owners(*more):
    return World(nodes(2, gpu=1), owns("a", 1), owns("b", 1), *more, prompt_exits=False)


def graces(world):
    return [stop.grace for stop in world.stopping.values()]


def attempts_of(world, name):
    return [replica.attempt for replica in world.replicas(name)]


def reported(world, attempt, cause=Cause.EXITED, code=0, **fields):
    del world.alive[attempt]
    world.stopping.pop(attempt, None)
    return Exited(attempt, cause, code, **fields)


def test_a_borrower_gets_the_grace_that_it_stated():
    world = two_owners()
    world.submit("own", tenant="a", gpu=1)
    world.submit("borrower", tenant="a", gpu=1, grace="90s")
    world.submit("owner", tenant="b", gpu=1)
    assert graces(world) == [90]


def test_a_longer_grace_gets_no_loan_and_is_told_how_to_get_one():
    world = two_owners()
    world.submit("own", tenant="a", gpu=1)
    world.submit("slow", tenant="a", gpu=1, grace="10m")
    assert world.state("slow") == "waiting"
    assert world.why("slow").remedy.message == (
        "with borrow: true it would start now, on loan with a grace of only 2m"
    )
    with pytest.raises(RefusedError, match="grace of 10m is longer than a borrower's 2m"):
        world.submit("gang", tenant="a", gpu=1, replicas=2, grace="10m")


def test_a_longer_grace_neither_grows_nor_overflows_on_loan():
    world = two_owners()
    world.submit("elastic", tenant="a", gpu=1, replicas="1..2", grace="10m")
    assert world.size("elastic") == 1
    world.finish("elastic")
    for name in ("first", "second"):
        world.deploy(name, tenant="a", gpu=1, grace="10m")
    assert (world.ready("first"), world.ready("second")) == (1, 0)


def test_borrow_true_accepts_the_cap_and_a_kill_at_its_end_is_in_the_story():
    world = two_owners()
    world.submit("own", tenant="a", gpu=1)
    world.submit("slow", tenant="a", gpu=1, grace="10m", borrow=True)
    assert world.decisions("started")[-1].reason.message == "on loan its grace is 2m, not 10m"
    assert "with a grace of only 2m" in world.why("slow").reason.message
    world.submit("owner", tenant="b", gpu=1)
    assert graces(world) == [120]
    world.tell(reported(world, *world.stopping, Cause.STOPPED, 137, killed=True))
    [killed] = world.decisions("killed")
    assert (killed.name, killed.reason.facts["grace"]) == ("slow", 120)


def test_work_that_never_asked_for_its_loan_keeps_its_whole_grace():
    world = World(nodes(2, gpu=1), owns("a", 2), prompt_exits=False)
    world.submit_many("slow", 2, tenant="a", gpu=1, grace="10m")
    world.apply(owns("a", 1), owns("b", 1))
    world.submit("owner", tenant="b", gpu=1)
    assert graces(world) == [600]


def test_a_low_cap_keeps_no_job_off_loans_that_stated_no_grace():
    world = two_owners(Settings(max_loan_grace=5))
    world.submit_many("job", 2, tenant="a", gpu=1)
    world.submit("owner", tenant="b", gpu=1)
    assert graces(world) == [5]


def test_a_stop_that_a_dead_server_never_sent_still_gives_the_whole_grace():
    world = World(nodes(1, gpu=1), prompt_exits=False)
    world.submit("job", gpu=1, grace="90s")
    world.cancel("job")
    world.now += 100
    world.restart()
    assert [stop.grace for stop in world.core.pending_actions()] == [90]


@pytest.mark.parametrize("most", [2, 3])
def test_a_job_whose_replica_was_evicted_after_another_finished_has_not_succeeded(most):
    world = World(nodes(most, gpu=1))
    world.submit("shards", gpu=1, replicas=f"1..{most}")
    world.submit("report", after=["shards"])
    world.advance(60)
    world.exit(attempts_of(world, "shards")[:1])
    world.submit("urgent", gpu=1, replicas=2, priority="P0")
    world.restart()
    if most == 3:
        world.exit(attempts_of(world, "shards"))
    assert world.record("shards").outcome is None
    assert world.state("report") == "waiting"
    world.finish("urgent")
    assert world.record("shards").starts == 2
    world.finish("shards")
    assert (world.state("shards"), world.state("report")) == ("succeeded", "running")


@pytest.mark.parametrize(("lost_at", "starts"), [(5.0, 1), (50.0, 2)])
def test_late_news_of_a_finish_and_a_loss_counts_in_the_order_that_they_happened(lost_at, starts):
    world = World(nodes(2, gpu=1))
    world.submit("shards", gpu=1, replicas="1..2")
    lost, finished = attempts_of(world, "shards")
    world.now = 100
    loss = reported(world, lost, Cause.LOST, None, at=lost_at)
    world.tell(loss, reported(world, finished, at=20.0))
    assert world.record("shards").starts == starts
    assert world.state("shards") == ("succeeded" if starts == 1 else "running")


def test_a_job_that_shrank_before_any_replica_finished_succeeds():
    world = World(nodes(2, gpu=1))
    world.submit("elastic", gpu=1, replicas="1..2")
    world.submit("urgent", gpu=1, priority="P0")
    world.finish("elastic")
    assert world.state("elastic") == "succeeded"


@pytest.mark.parametrize(("code", "state"), [(0, "succeeded"), (1, "waiting")])
def test_a_gang_that_finished_just_as_it_was_evicted_does_not_run_again(code, state):
    world = World(nodes(2, gpu=1), prompt_exits=False)
    world.submit("gang", gpu=1, replicas=2)
    first, second = attempts_of(world, "gang")
    world.submit("urgent", gpu=1, replicas=2, priority="P0")
    world.exit([first])
    world.exit([second], code=code)
    assert world.state("gang") == state


@pytest.mark.parametrize("timer_first", [False, True])
def test_an_exit_that_is_heard_of_late_keeps_its_own_time(timer_first):
    world = World(nodes(1, gpu=1), prompt_exits=False)
    world.submit("job", gpu=1, time_limit=60)
    [attempt] = world.alive
    world.now = 112
    if timer_first:
        world.tell()
    world.tell(reported(world, attempt, at=5.0))
    record = world.record("job")
    assert (record.state, record.finished_at, record.run_time) == ("succeeded", 5, 5)
    assert [event.time for event in world.events if isinstance(event, StayEnded)] == [5]
    assert [each.time for each in world.decisions("finished")] == [5]


def test_a_node_is_told_the_time_limit_and_may_enforce_it():
    world = World(nodes(1, gpu=1))
    world.submit("job", gpu=1, time_limit=60, retries=3)
    [(attempt, launch)] = world.alive.items()
    assert launch.time_left == 60
    world.now = 500
    world.tell(reported(world, attempt, Cause.TIMED_OUT, at=62.0))
    record = world.record("job")
    assert (record.outcome, record.finished_at, record.run_time) == ("timed_out", 62, 60)


def test_lost_starts_back_off_and_are_bounded():
    world = World(nodes(1, gpu=1))
    world.submit("job", gpu=1)
    while world.record("job").outcome is None:
        assert world.now < 100
        if world.alive:
            world.exit(world.alive, Cause.LOST, None)
            world.restart()
        else:
            assert world.why("job").reason.code == "backing_off"
            world.advance(1)
    assert [each.time for each in world.decisions("started")] == [0, 0, 1, 3, 7, 15]
    assert (world.state("job"), world.record("job").reason.code) == ("failed", "lost_too_often")


def test_an_elastic_replica_that_is_lost_at_each_start_is_not_started_again_and_again():
    world = World(nodes(2, gpu=1))
    world.submit("job", gpu=1, replicas="1..2")
    for _ in range(30):
        world.advance(1)
        world.exit(attempts_of(world, "job")[1:], Cause.LOST, None)
    assert len(world.decisions("grew")) <= 2


def test_losses_far_apart_never_fail_a_job():
    world = World(nodes(1, gpu=1))
    world.submit("job", gpu=1)
    for _ in range(10):
        world.advance(3600)
        world.exit(world.alive, Cause.LOST, None)
        assert world.state("job") == "running"
