"""Rules 6 and 8: fair shares, aging, held cells, backfill and defragmentation."""

import pytest

from tests.harness import Pool, Settings, Tenant, World, nodes, owns
from tidecell.messages.reasons import QueueFullError, RefusedError

NO_LENDING = Settings(lending=False)
NO_EVICTIONS = Settings(min_run_time="100d")


def gpus_by_tenant(world):
    return {t.name: t.gpu_seated + t.gpu_borrowed for t in world.core.tenants()}


def arrive_together(world, tenants, count, **fields):
    names = [(tenant, f"{tenant.replace('/', '-')}{i}") for tenant in tenants for i in range(count)]
    world.submit_together(*(world.submission(n, tenant=t, **fields) for t, n in names))


def test_shares_follow_weights():
    world = World(nodes(1, gpu=8), Tenant(name="a", weight=3), Tenant(name="b"))
    arrive_together(world, "ab", 8, gpu=1)
    assert gpus_by_tenant(world) == {"a": 6, "b": 2}


def test_shares_are_split_down_the_tree():
    world = World(nodes(1, gpu=8))
    arrive_together(world, ["a/x", "a/y", "b"], 8, gpu=1)
    assert gpus_by_tenant(world) == {"a": 4, "a/x": 2, "a/y": 2, "b": 4}


def test_a_share_is_that_of_the_dominant_resource():
    world = World(nodes(1, gpu=8, cpu=16), NO_LENDING)
    hungry = [world.submission(f"cpu{i}", tenant="a", gpu=1, cpu=4) for i in range(8)]
    modest = [world.submission(f"gpu{i}", tenant="b", gpu=1, cpu=0) for i in range(8)]
    world.submit_together(*hungry, *modest)
    assert gpus_by_tenant(world) == {"a": 3, "b": 5}


def test_past_usage_orders_the_queue_and_outlives_a_restart():
    world = World(nodes(1, gpu=1), NO_EVICTIONS)
    world.submit("yesterday", tenant="a", gpu=1)
    world.advance(86400)
    world.submit("today", tenant="a", gpu=1)
    world.submit("newcomer", tenant="b", gpu=1)
    world.restart()
    world.finish("yesterday")
    assert world.running() == {"newcomer"}


def test_work_is_stopped_for_fairness_only_after_the_minimum_run_time_and_only_to_equality():
    world = World(nodes(1, gpu=8))
    world.submit_many("a", 8, tenant="a", gpu=1, resumable=True)
    world.submit_many("b", 8, tenant="b", gpu=1)
    world.advance(599)
    assert world.stopped() == []
    world.advance(30 * 86400)
    assert (gpus_by_tenant(world), len(world.stopped())) == ({"a": 4, "b": 4}, 4)


def test_a_deadline_and_an_eviction_are_credits_on_age():
    world = World(nodes(1, gpu=1))
    world.submit("running", gpu=1)
    world.submit("older", gpu=1)
    world.advance(60)
    world.submit("due", gpu=1, deadline="1h")
    world.finish("running")
    assert world.running() == {"due"}


def test_a_long_wait_moves_a_job_up_and_shields_it_but_gives_no_right_to_evict():
    world = World(nodes(1, gpu=1))
    world.submit("running", gpu=1)
    world.submit("starved", gpu=1, priority="P3")
    world.advance(4 * 3600)
    world.submit("later", gpu=1)
    assert world.running() == {"running"}
    world.finish("running")
    world.advance(599)
    assert world.running() == {"starved"}
    world.advance(1)
    assert world.running() == {"later"}


def test_cells_are_held_for_the_first_blocked_job_as_they_free():
    world = World(nodes(1, gpu=4), NO_LENDING)
    early = world.submit_many("early", 4, gpu=1)
    world.submit("large", gpu=4)
    world.submit_many("late", 4, gpu=1)
    world.finish(*early[:3])
    assert (world.node("n1").gpu_held, world.why("late0").reason.code) == (3, "held")
    world.finish(early[3])
    assert world.running() == {"large"}


def test_held_cells_are_lent_meanwhile():
    world = World(nodes(1, gpu=4))
    world.submit("early", gpu=2)
    world.submit("large", gpu=4)
    world.submit("late", gpu=2)
    assert world.loans("late") == 1
    world.finish("early")
    assert world.running() == {"large"}


def test_a_blocked_job_does_not_block_those_who_want_other_hardware():
    hardware = nodes(1, gpu=4, name="a", gpu_model="A100") + nodes(
        1, gpu=4, name="t", gpu_model="T4"
    )
    world = World(hardware, NO_LENDING)
    world.submit("early", gpu=1, gpu_model="A100")
    world.submit("large", gpu=4, gpu_model="A100")
    world.submit("other", gpu=4)
    assert world.nodes_of("other") == ["t1"]


def test_backfill_seats_only_what_ends_before_the_held_cells_are_needed():
    world = World(nodes(1, gpu=4), NO_LENDING)
    world.submit("early", gpu=2, time_limit="1h")
    world.submit("large", gpu=4)
    world.submit("too-long", gpu=1, time_limit="61m")
    world.submit_many("short", 3, gpu=1, time_limit="30m")
    assert world.running() == {"early", "short0", "short1"}
    assert world.why("large").estimated_start == 3600
    world.advance(3600)
    assert world.running() == {"large"}


def scattered(*more):
    """Two 4-GPU nodes, with one small job on the first and two on the second."""
    world = World(nodes(2, gpu=4), *more)
    jobs = world.submit_many("small", 8, gpu=1, resumable=True)
    first, second = ([j for j in jobs if world.nodes_of(j) == [node]] for node in ("n1", "n2"))
    world.finish(*first[1:], *second[2:])
    world.submit("large", gpu=4)
    return world, first[0]


def test_defragmentation_moves_the_fewest_jobs():
    world, alone = scattered()
    world.advance(600)
    assert (world.stopped(), world.record(alone).reason.code) == ([alone], "defragment")
    assert (world.nodes_of("large"), world.nodes_of(alone)) == (["n1"], ["n2"])


def test_a_pool_that_observes_records_the_move_once_and_makes_none():
    world, alone = scattered(Pool(name="default", mode="observe"))
    world.advance(600)
    world.submit("unrelated", cpu=1)
    (observed,) = world.decisions("observed")
    assert (world.stopped(), alone in observed.reason.message) == ([], True)


def test_nothing_is_moved_unless_it_can_start_again():
    world = World(nodes(2, gpu=4))
    world.submit_many("three", 2, gpu=3)
    world.submit("pair", gpu=2)
    world.advance(86400)
    assert world.stopped() == []


def test_a_job_runs_after_those_that_it_names_and_is_cancelled_if_one_fails():
    world = World(nodes(1, gpu=4))
    world.submit_many("step", 2, gpu=1)
    world.submit("good", gpu=1, after="step0")
    world.submit("bad", gpu=1, after="step0,step1")
    world.submit("worse", gpu=1, after="bad")
    world.restart()
    world.finish("step0")
    assert world.running() == {"step1", "good"}
    world.finish("step1", code=1)
    assert (world.state("worse"), world.record("bad").reason.code) == (
        "cancelled",
        "dependency_failed",
    )


def test_a_full_queue_pushes_back_until_it_has_room():
    world = World(nodes(1, gpu=1), Tenant(name="a", max_queued=2))
    for number in range(3):
        world.submit(f"job{number}", tenant="a/x", gpu=1)
    with pytest.raises(QueueFullError, match="at most 2"):
        world.submit("extra", tenant="a", gpu=1)
    world.finish("job0")
    world.submit("extra", tenant="a", gpu=1)
    with pytest.raises(RefusedError, match="at most 2 jobs, not 3"):
        world.submit_many("array", 3, tenant="a", gpu=1)


def test_max_wait_gives_up_and_zero_means_now_or_never():
    world = World(nodes(1, gpu=1))
    world.submit_many("now", 2, gpu=1, max_wait=0)
    world.submit("soon", gpu=1, max_wait=60)
    world.advance(59)
    assert [world.state(name) for name in ("now0", "now1", "soon")] == [
        "running",
        "cancelled",
        "waiting",
    ]
    world.advance(1)
    assert world.record("soon").outcome == "expired"


@pytest.mark.parametrize(
    ("small", "first"),
    [
        ({"priority": "P1"}, {"priority": "P0", "gpu": 0.1}),
        ({"gpu_memory": "6Gi"}, {"gpu": 0.1, "gpu_memory": "20Gi"}),
    ],
)
def test_a_card_drains_for_a_fraction_that_lacks_its_memory_or_its_priority(small, first):
    world = World(nodes(1, gpu=1), NO_LENDING)
    world.submit("old", gpu=0.2, **small)
    world.submit("first", **first)
    world.submit("later", gpu=0.2, **small)
    world.finish("old")
    assert world.running() == {"first"}


@pytest.mark.parametrize("gang", [{"replicas": 2}, {"selector": {"zone": "x"}}])
def test_nothing_is_held_for_a_gang_that_only_a_repair_would_start(gang):
    world = World(nodes(1, gpu=8), nodes(1, gpu=8, name="x", labels={"zone": "x"}), NO_LENDING)
    world.break_node("x1")
    world.submit("gang", gpu=8, **gang)
    world.submit("small", gpu=1)
    world.submit("next", gpu=8)
    world.submit("last", gpu=1)
    assert world.running() == {"small"}
    world.finish("small")
    assert world.running() == {"next"}
    world.finish("next")
    world.finish("last")
    world.break_node("x1", broken=False)
    assert world.running() == {"gang"}


def test_nothing_is_held_for_a_gang_that_can_only_ever_borrow():
    world = World(nodes(2, gpu=8), owns("a", 1), owns("b", 1))
    world.submit("busy", tenant="b", gpu=8)
    world.submit("gang", tenant="a", gpu=8, replicas=2)
    world.submit("small", tenant="a", gpu=1, borrow=False)
    assert world.running() == {"busy", "small"}


def test_a_limit_that_two_tenants_share_is_shared_fairly():
    world = World(nodes(4, gpu=8), Tenant(name="lab", limit={"gpu": 8}))
    world.submit_many("a", 8, tenant="lab/a", gpu=1, resumable=True)
    world.submit_many("b", 8, tenant="lab/b", gpu=1)
    world.advance(599)
    assert world.stopped() == []
    world.advance(86400)
    assert sorted(name[0] for name in world.running()) == list("aaaabbbb")
    assert len(world.stopped()) == 4


def test_elastic_jobs_share_a_limit_fairly():
    world = World(nodes(4, gpu=8), Tenant(name="lab", limit={"gpu": 8}))
    for name in "ab":
        world.submit(name, tenant=f"lab/{name}", gpu=1, replicas="1..8")
    world.advance(86400)
    assert (world.size("a"), world.size("b")) == (4, 4)


def test_two_jobs_that_no_move_can_start_do_not_wake_each_other_for_ever():
    world = World(nodes(2, gpu=4), nodes(2, gpu=4, name="x", gpu_model="X"), NO_LENDING)
    world.submit_many("firm", 4, gpu=3, priority="P1")
    world.submit("first", gpu=2, gpu_model="X")
    world.advance(20)
    world.submit("second", gpu=2)
    world.advance(86400)
    assert world.core.next_timer() is None


@pytest.mark.parametrize("was_first", [False, True])
def test_a_job_that_a_lowered_limit_rules_out_keeps_nobody_waiting_at_it(was_first):
    world = World(nodes(3, gpu=8), Tenant(name="lab", limit={"gpu": 16 if was_first else 32}))
    world.submit("running", gpu=8, replicas=2, tenant="lab", priority="P1")
    world.submit("large", gpu=8, replicas=2, tenant="lab")
    world.apply(Tenant(name="lab", limit={"gpu": 8}))
    world.submit("small", gpu=1, tenant="lab")
    world.finish("running")
    assert (world.running(), world.why("large").reason.code) == ({"small"}, "over_limit")
    world.apply(Tenant(name="lab", limit={"gpu": 17}))
    assert world.running() == {"small", "large"}


@pytest.mark.parametrize("restarts", [False, True])
def test_a_futile_search_for_moves_is_repeated_after_a_pause_or_when_all_are_woken(restarts):
    world = World(nodes(2, gpu=4))
    jobs = world.submit_many("small", 8, gpu=1)
    world.finish(*jobs[1:4], *jobs[6:])
    world.submit("large", gpu=4)
    world.advance(610)
    world.checkpoint(jobs[0])
    assert world.stopped() == []
    if restarts:
        world.restart(twin=True)
    else:
        world.advance(50)
    assert (world.stopped(), world.state("large")) == ([jobs[0]], "running")
