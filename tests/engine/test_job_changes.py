"""Updating, holding, releasing and rerunning jobs."""

import pytest

from tests.harness import World, nodes, owns
from tidecell.messages.actions import Limit
from tidecell.messages.inputs import Cause, Spared
from tidecell.messages.reasons import RefusedError


def refused(world, why, *names, **changes):
    before = world.core.snapshot().workloads
    with pytest.raises(RefusedError, match=why):
        world.update(*names, **changes)
    world.tell()
    assert world.core.snapshot().workloads == before


def test_a_waiting_job_that_is_raised_evicts_and_a_running_one_is_safe():
    world = World(nodes(1, gpu=2))
    world.submit("old", gpu=2)
    world.submit("new", gpu=2)
    world.update("new", priority="P1")
    assert (world.running(), world.stopped()) == ({"new"}, ["old"])
    world.update("new", priority="P0")
    world.restart(twin=True)
    world.update("old", priority="P1")
    assert (world.running(), world.record("new").starts) == ({"new"}, 1)


def test_a_running_job_that_is_lowered_gives_way_to_one_that_waits():
    world = World(nodes(1, gpu=2))
    world.submit("first", gpu=2, priority="P1")
    world.submit("second", gpu=2)
    world.advance(5)
    world.update("first", priority="P3")
    assert (world.running(), world.state("first")) == ({"second"}, "cancelled")


def test_a_remedy_starts_the_job():
    world = World(nodes(1, gpu=4))
    world.submit("big", gpu=3, priority="P0")
    world.submit("small", gpu=2)
    remedy = world.why("small").remedy.facts
    world.update("small", **{remedy["field"]: remedy["value"]})
    assert (world.running(), world.gpus_of("small")) == ({"big", "small"}, [3])


def test_a_change_has_the_limits_of_a_submission_and_is_all_or_nothing():
    world = World(nodes(1, gpu=4), owns("lab", 1, max_priority="P1"))
    world.submit("runs", gpu=4, tenant="lab")
    world.submit("waits", gpu=2, tenant="lab")
    refused(world, "highest priority that lab may use is P1", "waits", priority="P0")
    refused(world, "can never run", "waits", gpu=8)
    refused(world, "no pool 'far'", "waits", pool="far")
    refused(world, "resources can change only while it waits; hold it", "waits", "runs", gpu=1)


def test_a_waiting_job_moves_to_another_pool():
    world = World(nodes(1, gpu=1), nodes(1, gpu=1, name="m", pool="other"))
    world.submit_many("j", 3, gpu=1)
    world.update("j1", pool="other")
    assert (world.nodes_of("j1"), world.state("j2")) == (["m1"], "waiting")


def test_a_time_limit_is_extended_shortened_and_lifted_as_the_job_runs():
    world = World(nodes(1, gpu=3))
    world.submit_many("j", 3, gpu=1, time_limit=100)
    world.advance(50)
    refused(world, "has run for 50s", "j0", time_limit=40)
    for name, limit in {"j0": 60, "j1": 200, "j2": None}.items():
        world.update(name, time_limit=limit)
    told = [Limit("1.1", "n1", 10), Limit("2.1", "n1", 150), Limit("3.1", "n1", None)]
    assert world.core.pending_actions() == told
    world.advance(1000)
    assert [world.record(name).finished_at for name in world.ids] == [60, 200, None]


def test_a_job_whose_node_kept_the_old_limit_is_started_again():
    world = World(nodes(1, gpu=1))
    world.submit("j", gpu=1, time_limit=100, priority="P3")
    world.update("j", time_limit=300)
    world.advance(100)
    world.exit(world.alive, Cause.TIMED_OUT, 143)
    assert [each.time_left for each in world.alive.values()] == [200]
    world.advance(200)
    assert (world.record("j").outcome, world.record("j").evictions) == ("timed_out", 0)


def test_a_backfilled_job_cannot_outstay_the_hold_that_it_slipped_into():
    world = World(nodes(1, gpu=4))
    world.submit("blocker", gpu=2, time_limit=1000)
    world.advance(1)
    world.submit("large", gpu=4)
    world.advance(1)
    world.submit("short", gpu=2, time_limit=10, borrow=False)
    refused(world, "went ahead of large.*at most 16m38s", "short", time_limit="1d")
    world.update("short", time_limit=500)
    world.update("blocker", time_limit="1d")
    assert world.running() == {"blocker", "short"}


def test_a_job_cannot_become_firm_in_booked_seats():
    world = World(nodes(1, gpu=2))
    world.deploy("bots", gpu=1, replicas="0..2", tier="gold", autoscale=False)
    world.plan("e", start="+1h", duration="1h", approved=True, services={"bots": {"replicas": 2}})
    world.submit("plain", gpu=1)
    world.submit("brief", gpu=1, priority="P0", time_limit=60)
    refused(world, "booked for an event", "plain", priority="P1")
    refused(world, "booked for an event", "brief", time_limit="3h")
    world.update("plain", priority="P1", time_limit=60)
    assert world.running() == {"plain", "brief"}


def test_a_share_of_a_gpu_changes_priority_only_if_it_is_alone_there():
    world = World(nodes(1, gpu=1))
    world.submit_many("j", 2, gpu=0.5)
    refused(world, "shares a GPU", "j0", priority="P1")
    world.finish("j1")
    world.update("j0", priority="P1")
    world.submit("lower", gpu=0.5)
    world.submit("equal", gpu=0.5, priority="P1")
    assert world.running() == {"j0", "equal"}


def test_a_borrower_that_is_raised_is_told_that_it_can_still_be_called_back():
    world = World(nodes(2, gpu=1), owns("a", 1), owns("b", 1))
    world.submit("own", gpu=1, tenant="a", priority="P0")
    world.submit("lent", gpu=1, tenant="a")
    assert world.update("lent", priority="P0") == ["on_loan"]
    world.submit("owner", gpu=1, tenant="b")
    assert world.running() == {"own", "owner"}


def test_an_elastic_job_shrinks_and_grows_in_place():
    world = World(nodes(1, gpu=8))
    world.submit("j", gpu=1, replicas="2..4")
    assert world.update("j", replicas="1..2") == []
    assert [replica.index for replica in world.replicas("j")] == [0, 1]
    world.update("j", replicas="2..6")
    world.advance(3600)
    record = world.record("j")
    assert (world.size("j"), record.starts, record.evictions) == (6, 1, 0)


def test_a_replica_that_was_given_up_does_not_finish_the_job_by_succeeding():
    world = World(nodes(1, gpu=8), prompt_exits=False)
    world.submit("j", gpu=1, replicas="1..2")
    world.update("j", replicas=1)
    world.exit(world.stopping)
    assert world.running() == {"j"}


@pytest.mark.parametrize(
    ("fields", "replicas", "size"),
    [({"replicas": 2}, 3, 3), ({"replicas": "1..2", "command": "torchrun t.py"}, "1..4", 4)],
)
def test_a_job_that_cannot_change_its_size_as_it_runs_is_restarted(fields, replicas, size):
    world = World(nodes(1, gpu=8))
    world.submit("j", gpu=1, priority="P3", **fields)
    world.advance(5)
    assert world.update("j", replicas=replicas) == ["restarted"]
    assert (world.size("j"), world.record("j").starts, world.record("j").evictions) == (size, 2, 0)


def test_max_wait_an_arrays_limit_and_dependencies_change_for_waiting_jobs():
    world = World(nodes(1, gpu=8))
    world.submit_array("s", "4%1", gpu=1, max_wait=10)
    world.submit("last", gpu=1, after="s")
    world.update("s-0", "s-1", "s-2", "s-3", array_limit=3, max_wait=100)
    world.update("last", after=None, after_any="s-0")
    refused(world, "only after jobs that were submitted before it", "s-3", after="last")
    world.advance(50)
    assert (world.running(), world.state("s-3")) == ({"s-0", "s-1", "s-2"}, "waiting")
    world.finish("s-0", code=1)
    assert world.running() == {"s-1", "s-2", "s-3", "last"}


@pytest.mark.parametrize("priority", ["P0", "P3"])
def test_a_held_job_is_stopped_with_its_grace_and_waits_until_it_is_released(priority):
    world = World(nodes(1, gpu=1), prompt_exits=False)
    world.submit("j", gpu=1, priority=priority, grace=90)
    world.advance(5)
    world.hold("j")
    assert [stop.grace for stop in world.stopping.values()] == [90]
    world.confirm_exits()
    world.restart(twin=True)
    world.advance(86400)
    assert (world.state("j"), world.why("j").reason.code) == ("waiting", "on_hold")
    world.release("j")
    record = world.record("j")
    assert (record.state, record.starts, record.evictions, record.failures) == ("running", 2, 0, 0)


def test_a_held_job_gives_up_its_cells_and_its_arrays_turn():
    world = World(nodes(1, gpu=2))
    world.submit("runs", gpu=1)
    world.submit("large", gpu=2)
    world.submit_array("s", "2%1", gpu=1, borrow=False)
    world.submit("born", hold=True)
    assert world.running() == {"runs"}
    world.hold("large")
    world.hold("s-0")
    assert world.running() == {"runs", "s-1"}


def test_a_job_that_had_finished_when_it_was_held_has_succeeded():
    world = World(nodes(1, gpu=1), prompt_exits=False)
    world.submit("j", gpu=1)
    world.hold("j")
    world.finish("j")
    assert world.state("j") == "succeeded"


def test_a_refused_eviction_does_not_undo_a_hold():
    world = World(nodes(1, gpu=1), prompt_exits=False)
    world.submit("j", gpu=1)
    world.advance(5)
    world.submit("urgent", gpu=1, priority="P0")
    world.hold("j")
    world.tell(Spared(tuple(world.stopping), "budget"))
    assert world.state("j") == "stopping"


def test_a_rerun_keeps_the_id_and_begins_its_limit_and_its_retries_anew():
    world = World(nodes(1, gpu=1))
    world.submit("j", gpu=1, time_limit=100, retries=1)
    world.finish("j", code=1)
    world.advance(500)
    world.rerun("j", time_limit=300)
    [launch] = world.alive.values()
    assert (launch.attempt, launch.restarts, launch.time_left) == ("1.3", 2, 300)
    world.finish("j", code=1)
    assert (world.state("j"), world.record("j").changed) == ("running", ("time_limit",))


def test_a_rerun_is_refused_while_another_has_the_name():
    world = World(nodes(1, gpu=1))
    world.submit("j", gpu=1)
    world.finish("j")
    first = world.ids["j"]
    world.submit("j", gpu=1)
    world.ids["j"] = first
    with pytest.raises(RefusedError, match="already has an unfinished job named j"):
        world.rerun("j")


@pytest.mark.parametrize(("each_start", "left"), [(False, 40), (True, 100)])
def test_a_requeue_uses_no_retry_and_may_give_a_whole_new_time_limit(each_start, left):
    world = World(nodes(1, gpu=1))
    world.submit("job", gpu=1, priority="P3", time_limit=100, time_limit_each_start=each_start)
    world.advance(60)
    world.requeue("job")
    world.restart(twin=True)
    world.advance(left - 1)
    record = world.record("job")
    assert (world.state("job"), record.starts, record.failures) == ("running", 2, 0)
    world.advance(2)
    assert world.record("job").outcome == "timed_out"


def test_a_job_that_exits_well_after_asking_to_be_requeued_runs_again():
    world = World(nodes(1, gpu=1), prompt_exits=False)
    world.submit("job", gpu=1)
    world.advance(1)
    world.requeue("job")
    world.finish("job")
    assert (world.state("job"), world.record("job").starts) == ("running", 2)


def test_a_job_that_says_requeue_false_ends_when_it_is_evicted_but_not_when_it_is_held():
    world = World(nodes(1, gpu=1))
    world.submit("once", gpu=1, requeue=False)
    world.advance(1)
    world.hold("once")
    world.release("once")
    world.advance(1)
    assert world.running() == {"once"}
    world.submit("urgent", gpu=1, priority="P0")
    assert world.record("once").outcome == "preempted"
