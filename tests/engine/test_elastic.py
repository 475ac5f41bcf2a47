"""Rule 7: gangs, roles and elastic replicas."""

import pytest

from tests.harness import World, nodes, owns
from tidecell.messages import inputs
from tidecell.messages.inputs import Cause

RL = {
    "learner": {"resources": {"gpu": 4, "cpu": 8}, "leader": True},
    "actor": {"replicas": "4..40", "resources": {"cpu": 8}},
}


def test_a_job_shrinks_for_a_minimum_and_grows_back_after_the_cool_down():
    world = World(nodes(1, gpu=8))
    world.submit("elastic", gpu=1, replicas="2..8", priority="P1")
    world.advance(1000)
    world.submit("batch", gpu=3, priority="P3")
    assert world.size("elastic") == 5
    world.advance(10)
    world.finish("batch")
    world.advance(289)
    assert world.size("elastic") == 5
    world.advance(1)
    assert world.size("elastic") == 8


def test_a_gold_job_is_never_shrunk_and_never_grows_on_loan():
    world = World(nodes(2, gpu=4), owns("a", 1), owns("b", 1))
    world.submit("gold", tenant="a", gpu=1, replicas="1..8", priority="P0")
    world.submit("rival", tenant="a", gpu=1, priority="P0")
    assert (world.size("gold"), world.state("rival")) == (4, "waiting")


def test_a_silver_job_grows_on_loan_beyond_its_seats():
    world = World(nodes(2, gpu=4), owns("a", 1), owns("b", 1))
    world.submit("silver", tenant="a", gpu=1, replicas="2..8", priority="P1")
    assert (world.size("silver"), world.loans("silver")) == (8, 4)
    world.submit("owner", tenant="b", gpu=4)
    assert (world.size("silver"), world.stopped()) == (4, [])


def test_elastic_jobs_that_arrive_together_share_equally():
    world = World(nodes(1, gpu=8))
    world.submit_many("job", 2, gpu=1, replicas="1..8")
    assert (world.size("job0"), world.size("job1")) == (4, 4)


def test_a_later_elastic_job_comes_to_its_fair_share():
    for tenant in ("same", "other"):
        world = World(nodes(1, gpu=8))
        world.submit("first", tenant="same", gpu=1, replicas="1..8")
        world.submit("second", tenant=tenant, gpu=1, replicas="1..8")
        assert world.size("second") == 1
        world.advance(86400)
        assert (world.size("first"), world.size("second")) == (4, 4)


def test_growth_keeps_to_the_level_that_the_job_asked_for():
    world = World(nodes(2, gpu=8, levels={"numa": 4}))
    world.submit("job", gpu=1, replicas="1..16", within="numa")
    assert world.gpus_of("job") == [0, 1, 2, 3]


def test_an_elastic_job_outlives_a_lost_replica():
    world = World(nodes(2, gpu=2))
    world.submit("job", gpu=1, replicas="2..4")
    world.advance(1)
    world.break_node("n1")
    assert (world.nodes_of("job"), world.record("job").starts) == (["n2", "n2"], 1)


def test_actors_are_told_where_the_learner_is_and_end_when_it_does():
    world = World(nodes(1, gpu=4, name="gpu", cpu=16), nodes(2, gpu=0, name="cpu", cpu=32))
    world.submit("rl", roles=RL)
    assert {tuple(launch.peers["learner"]) for launch in world.alive.values()} == {("gpu1",)}
    assert world.size("rl") == 1 + 9
    world.exit(a for a, launch in world.alive.items() if launch.role == "learner")
    assert (world.state("rl"), world.alive) == ("succeeded", {})


def test_a_job_succeeds_once_all_its_replicas_have():
    world = World(nodes(1, gpu=2))
    world.submit("job", gpu=1, replicas=2)
    first, second = world.alive
    world.exit([first])
    assert (world.state("job"), world.node("n1").gpu_seated) == ("running", 1)
    world.exit([second])
    assert world.state("job") == "succeeded"


def test_only_failure_uses_up_retries():
    world = World(nodes(1, gpu=2))
    world.submit("job", gpu=1, replicas=2, retries=1)
    world.advance(1)
    world.submit("urgent", gpu=2, priority="P1")
    world.finish("urgent")
    world.exit(list(world.alive)[:1], Cause.LOST, None)
    world.exit(list(world.alive)[:1], code=3)
    assert (world.state("job"), {launch.restarts for launch in world.alive.values()}) == (
        "running",
        {3},
    )
    world.exit(list(world.alive)[:1], code=4)
    assert (world.state("job"), world.record("job").exit_code, world.alive) == ("failed", 4, {})


def test_a_time_limit_counts_run_time_across_stops():
    world = World(nodes(1, gpu=1))
    world.submit("job", gpu=1, time_limit=100, retries=5)
    world.advance(60)
    world.submit("urgent", gpu=1, priority="P1")
    world.advance(1000)
    world.finish("urgent")
    world.advance(39)
    assert world.state("job") == "running"
    world.advance(1)
    assert (world.state("job"), world.record("job").outcome) == ("failed", "timed_out")


def test_a_gang_that_loses_all_but_the_replicas_that_it_has_just_gained_is_stopped():
    world = World(
        nodes(1, gpu=1, labels={"disk": "ssd"}), nodes(1, gpu=1, name="m", labels={"kind": "plain"})
    )
    world.submit("gang", gpu=1, replicas="1..2", priority="P3")
    world.submit("brief", gpu=1, selector={"disk": "ssd"})
    world.advance(3600)
    world.finish("brief")
    assert sorted(world.nodes_of("gang")) == ["m1", "n1"]
    world.submit("claimant", gpu=1, selector={"kind": "plain"})
    assert (world.size("gang"), world.stopped()) == (0, ["gang"])


def about_to_grow(priority, prompt_exits=True):
    """A gang runs on m1, and can grow onto n1 once `brief` has left it."""
    plain = nodes(1, gpu=1, name="m", labels={"kind": "plain"})
    world = World(nodes(1, gpu=1, labels={"disk": "ssd"}), plain, prompt_exits=prompt_exits)
    world.submit("brief", gpu=1, selector={"disk": "ssd"})
    world.submit("gang", gpu=1, replicas="1..2", priority=priority)
    world.advance(3600)
    return world


@pytest.mark.parametrize(("priority", "claimant"), [("P1", "P0"), ("P1", "P2"), ("P2", "P3")])
def test_a_gang_that_may_only_be_shrunk_keeps_its_run_until_its_new_replicas_have_run(
    priority, claimant
):
    world = about_to_grow(priority)
    world.finish("brief")
    world.submit("claimant", gpu=1, selector={"kind": "plain"}, priority=claimant)
    assert world.size("gang") == 2
    world.advance(0.001)
    assert (world.nodes_of("gang"), world.stopped()) == (["n1"], [])
    assert world.running() == {"gang", "claimant"}


@pytest.mark.parametrize("restarts", [False, True])
def test_a_replica_that_awaits_its_launch_is_no_reason_to_take_the_one_that_runs(restarts):
    world = about_to_grow("P1", prompt_exits=False)
    world.cancel("brief")
    world.advance(5)
    if restarts:
        world.restart(twin=True)
    world.submit("claimant", gpu=1, selector={"kind": "plain"}, priority="P0")
    world.advance(5)
    assert (world.stop_order, world.state("claimant")) == (["brief"], "waiting")
    world.confirm_exits()
    world.advance(0.001)
    world.confirm_exits()
    assert (world.nodes_of("gang"), world.running()) == (["n1"], {"gang", "claimant"})


def test_a_drain_takes_no_replica_of_a_p1_job_before_the_one_that_takes_over_has_run():
    world = about_to_grow("P1", prompt_exits=False)
    world.cancel("brief")
    world.tell(inputs.Cordon("m1", drain=True))
    assert world.stop_order == ["brief"]
    world.confirm_exits()
    world.advance(0.001)
    assert (world.nodes_of("gang"), world.stopped()) == (["n1"], [])


def test_a_gang_that_grows_in_the_instant_of_its_start_can_spare_any_replica():
    plain = nodes(1, gpu=1, name="m", labels={"kind": "plain"})
    world = World(nodes(1, gpu=1, labels={"disk": "ssd"}), plain)
    world.submit("brief", gpu=1, selector={"disk": "ssd"})
    world.submit("gang", gpu=1, replicas="1..2")
    world.submit("claimant", gpu=1, selector={"kind": "plain"})
    world.finish("brief")
    assert (world.nodes_of("gang"), world.running()) == (["n1"], {"gang", "claimant"})
