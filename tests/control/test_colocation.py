"""Harvest, interference and memory, from a node's signals to what the core does."""

import pytest

from tests.episodes import HARMS, OVERLOADS, play
from tests.harness import SHARED, Pool, World, nodes
from tidecell.messages import inputs
from tidecell.messages.signals import GpuSignals

GI = 2**30
WELL = {"bots": {"cpu": 2, "memory": 2 * GI, "run_queue_delay": 0.01}, "old": {"cpu": 3}}
HURT = WELL | {"bots": WELL["bots"] | {"run_queue_delay": 0.3}, "hog": {"cpu": 2}}


def full_of_a_service(**fields):
    world = World(nodes(1, gpu=0, cpu=10, memory="10Gi", labels=SHARED))
    world.deploy("bots", **{"tier": "gold", "cpu": 10, "memory": "10Gi"} | fields)
    return world


def shared(*declarations, count=1, kind=None, **fields):
    """A service that has been well for a while beside `old`, and then `hog` arrives."""
    world = World(nodes(count, gpu=2, labels=SHARED, **kind or {}), *declarations)
    world.deploy("bots", tier="gold", cpu=4, **fields)
    world.submit("old", cpu=4)
    world.measure(WELL, times=30, p99=0.01)
    world.submit("hog", gpu=1, cpu=4)
    return world


def story(world):
    kinds = ("disturbed", "throttled", "restored", "stopped", "recovered", "observed")
    return [f"{event.name} {event.kind}" for event in world.decisions(*kinds)]


def test_what_a_service_leaves_idle_is_lent_to_batch_work_alone():
    world = full_of_a_service()
    world.submit_many("batch", 3, cpu=3, memory="2Gi")
    world.submit("firm", cpu=1, priority="P1")
    world.deploy("chat", cpu=1)
    world.measure(WELL, times=10)
    node = world.node("n1")
    assert (node.cpu_harvested, node.memory_harvested) == (6, 6 * GI)
    assert (world.running(), world.loans("batch0"), world.ready("chat")) == (
        {"batch0", "batch1"},
        1,
        0,
    )
    world.restart()
    world.measure(WELL, times=20)
    assert (world.running(), world.stopped()) == ({"batch0", "batch1"}, [])


@pytest.mark.parametrize(
    ("fields", "uses"), [({"harvest": False}, WELL), ({"whole_cores": True}, WELL), ({}, {})]
)
def test_nothing_is_lent_of_what_is_withheld_or_not_measured(fields, uses):
    world = full_of_a_service(**fields)
    world.measure(uses, times=20)
    assert world.node("n1").cpu_harvested == 0


def test_lent_cpu_is_shared_out_for_a_while_and_lent_memory_is_called_back_at_once():
    world = full_of_a_service()
    world.submit("cpu", cpu=4)
    world.submit("memory", cpu=0, memory="4Gi")
    world.measure(WELL, times=20)
    busy = {"bots": {"cpu": 6, "memory": 5 * GI}}
    world.measure(busy)
    assert (world.stopped(), world.quotas["cpu"]) == (["memory"], pytest.approx(2, abs=0.2))
    world.measure(busy, times=70)
    assert world.stopped() == ["memory", "cpu"]
    assert "can now spare 2 CPUs, and 4 CPUs was lent" in world.record("cpu").reason.message


def test_a_heavy_user_of_the_disk_keeps_away_from_another():
    world = World(nodes(2, gpu=4, labels=SHARED))
    world.deploy("bots", gpu=1)
    world.submit("first", gpu=1, command="convert")
    world.measure({name: {"cpu": 2, "disk": 2e8} for name in ("bots", "first")}, times=5)
    world.finish("first")
    world.restart()
    world.submit("light", gpu=1, command="think")
    world.submit("again", gpu=1, command="convert")
    assert (world.nodes_of("first"), world.nodes_of("light"), world.nodes_of("again")) == (
        [],
        ["n1"],
        ["n2"],
    )


def test_the_likeliest_culprit_is_throttled_then_moved_and_kept_off():
    world = shared()
    world.measure(HURT, times=2, p99=0.05)
    assert story(world) == []
    world.measure(HURT, p99=0.05)
    assert world.quotas == {"hog": 0.5}
    world.measure(HURT, times=3, p99=0.05)
    world.measure(WELL, times=3, p99=0.01)
    assert story(world) == ["bots disturbed", "hog throttled", "hog stopped", "bots recovered"]
    reason = world.record("hog").reason
    assert "p99 is 50.0ms (usually 10.0ms), run-queue delay is 30% (usually 1%)" in reason.message
    assert (reason.facts["p99"], reason.facts["job_cpu"]) == (0.05, 2)
    world.restart()
    assert (world.why("hog").reason.code, world.quotas) == ("kept_off", {})
    world.advance(600)
    assert world.state("hog") == "running"


def test_a_job_that_is_moved_starts_on_another_node():
    world = shared(count=2)
    world.measure(HURT, times=6, p99=0.05)
    assert (world.stopped(), world.nodes_of("hog")) == (["hog"], ["n2"])


def test_a_quota_that_helps_is_given_back_by_degrees():
    world, quotas = shared(), []
    world.measure(HURT, times=3, p99=0.05)
    for _ in range(5):
        quotas.append(world.quotas.get("hog"))
        world.measure(WELL, times=6, p99=0.01)
    assert (quotas, world.stopped()) == ([0.5, 0.8, 1.28, 2.048, None], [])


@pytest.mark.parametrize(
    ("uses", "p99"),
    [
        (HURT, 0.01),  # Its latency is as usual.
        (WELL | {"hog": {"cpu": 2}}, 0.05),  # Nothing confirms it.
        ({"bots": HURT["bots"], "old": {"cpu": 0}, "hog": {"cpu": 0}}, 0.05),  # Batch work idles.
    ],
)
def test_nothing_is_done_without_all_three_signs(uses, p99):
    world = shared()
    world.measure(uses, times=20, p99=p99)
    assert story(world) == []


@pytest.mark.parametrize(("uses", "p99"), [(WELL, 0.05), ({}, None)])
def test_a_quota_comes_back_once_nothing_confirms_harm_and_no_recovery_is_claimed(uses, p99):
    world = shared()
    world.measure(HURT, times=3, p99=0.05)
    world.measure(uses, times=40, p99=p99)
    assert (world.quotas, world.stopped(), world.decisions("recovered")) == ({}, [], [])


@pytest.mark.parametrize(("firm", "killed"), [(8, 0), (0, 2)])
def test_it_gives_up_with_an_alert_when_moving_batch_work_cannot_help(firm, killed):
    world = shared(slo={"p99": 0.02})
    world.finish("old", "hog")
    world.submit("firm", priority="P1")
    small = world.submit_many("small", 5, priority="P3")
    uses = HURT | {"firm": {"cpu": firm}} | {name: {"cpu": 0.15} for name in small}
    world.measure(uses | {"bots": {"cpu": 2, "run_queue_delay": 0.9}}, times=300, p99=0.05)
    assert (len(world.stopped()), world.quotas) == (killed, {})
    assert world.alerts() == ["interference_unexplained"]


def test_a_gap_in_the_samples_or_a_restart_neither_costs_a_loan_nor_lends_more():
    world = full_of_a_service()
    world.submit("loan", cpu=2, memory="1Gi")
    world.measure(WELL, times=20)
    world.measure({})
    assert (world.state("loan"), world.quotas) == ("running", {})
    world.restart()
    world.submit("next", cpu=2)
    world.measure(WELL, times=50)
    assert world.running() == {"loan"}
    world.measure(WELL, times=10)
    assert world.running() == {"loan", "next"}


def test_a_busy_gpu_confirms_it_after_three_minutes():
    world = shared()
    gpus = [GpuSignals(world.gpus_of("hog")[0], busy=0.95)]
    world.measure(WELL | {"hog": {"cpu": 1}}, times=36, p99=0.0135, gpus=gpus)
    assert story(world) == []
    world.measure(WELL | {"hog": {"cpu": 1}}, times=2, p99=0.0135, gpus=gpus)
    assert story(world) == ["bots disturbed", "hog throttled"]


@pytest.mark.parametrize(("own", "acts"), [({}, False), ({"latency_rise": "200%"}, True)])
def test_a_services_thresholds_come_before_its_node_types(own, acts):
    world = shared(kind={"interference": {"latency_rise": "900%"}}, interference=own)
    world.measure(HURT, times=3, p99=0.05)
    assert bool(story(world)) == acts


def test_a_pool_that_observes_only_tells_and_a_pause_only_throttles():
    observing, paused = shared(Pool(name="default", mode="observe")), shared()
    paused.tell(inputs.SetPaused(True))
    for world in (observing, paused):
        world.measure(HURT, times=20, p99=0.05)
    codes = [event.reason.code for event in observing.decisions("observed")]
    assert (codes, observing.quotas, observing.stopped()) == (
        ["would_throttle", "would_move"],
        {},
        [],
    )
    assert ("hog" in paused.quotas, paused.stopped()) == (True, [])


@pytest.mark.parametrize(("booked", "moved"), [(0, ["hog"]), ("62Gi", [])])
def test_a_job_is_moved_before_memory_runs_out_unless_its_limit_will_stop_it(booked, moved):
    world = shared()
    world.cancel("hog")
    world.submit("hog", cpu=1, memory=booked)
    for used in range(50, 62 if booked else 56):
        uses = WELL | {"hog": {"cpu": 1, "memory": used * GI}, "old": {"memory": 200 * GI}}
        world.measure(uses, memory_total=100 * GI, memory_available=(70 - used) * GI)
    assert world.stopped() == moved


def test_a_kill_for_memory_uses_a_retry_only_if_it_was_the_jobs_own_doing():
    world = World(nodes(1, gpu=0))
    world.submit("job", memory="1Gi")
    world.exit(world.alive, inputs.Cause.OUT_OF_MEMORY, 137)
    assert (world.state("job"), world.record("job").failures) == ("running", 0)
    world.exit(world.alive, inputs.Cause.OVER_MEMORY, 137)
    assert (
        world.record("job").reason.message == "it was killed for memory: it used more than its 1Gi"
    )


def test_implied_memory_is_no_limit_so_the_job_furthest_over_it_is_moved():
    world = shared(kind={"memory": "100Gi"})
    for used in range(55, 62):
        uses = WELL | {"hog": {"cpu": 1, "memory": used * GI}}
        world.measure(uses, memory_total=100 * GI, memory_available=(75 - used) * GI)
    assert world.stopped() == ["hog"]


def test_a_job_that_stated_no_memory_is_told_that_its_node_ran_out():
    world = World(nodes(1, gpu=2, memory="8Gi"))
    world.submit("job", gpu=1)
    world.exit(world.alive, inputs.Cause.OVER_MEMORY, 137)
    assert "n1 ran out, and only 4Gi was booked for it" in world.record("job").reason.message


def test_why_tells_of_a_running_job_that_is_starved_and_who_has_the_cpus():
    world = shared()
    world.measure(WELL | {"hog": {"cpu": 0.1, "cpu_wait": 0.9}}, outside_cpu=7.5)
    assert world.why("hog").reason.message == (
        "it is running; on n1 it gets 0.10 CPUs of the 4 booked, and waits for a CPU 90% of the "
        "time: services use 2.00, other jobs use 3.00, processes outside Tidecell use 7.50"
    )
    for enough in ({"cpu": 0.1, "cpu_wait": 0.01}, {"cpu": 4, "cpu_wait": 12}):
        world.measure(WELL | {"hog": enough})
        assert world.why("hog").reason.message == "it is running"


def test_why_tells_of_a_running_job_that_is_throttled():
    world = shared()
    world.measure(HURT, times=4, p99=0.05)
    reason = world.why("hog").reason
    assert "is throttled to 0.5 because it disturbs a service" in reason.message
    assert (reason.code, reason.facts["quota"]) == ("running", 0.5)


def test_a_gpu_with_a_fatal_fault_is_marked_broken():
    world = World(nodes(1, gpu=2))
    world.submit("job", gpu=1)
    world.measure({}, times=2, gpus=[GpuSignals(0, fault="GPU is lost")])
    assert (world.node("n1").broken_gpus, world.gpus_of("job"), world.alerts()) == (
        [0],
        [1],
        ["broken"],
    )


def test_generated_interference_is_caught_and_own_load_evicts_nobody():
    caught = [play(kind, seed).caught for kind in HARMS for seed in range(10)]
    evicted = [play(kind, seed).evicted for kind in OVERLOADS for seed in range(12)]
    assert sum(caught) >= 0.95 * len(caught)
    assert sum(evicted) <= 0.01 * len(evicted)
