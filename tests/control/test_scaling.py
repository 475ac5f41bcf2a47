import math

import pytest

from tests.harness import Pool, World, nodes
from tidecell.messages import inputs
from tidecell.messages.events import Gauge
from tidecell.messages.reasons import RefusedError


def serving(*declarations, **fields):
    world = World(nodes(8, gpu=8), *declarations)
    world.deploy(
        "bots", **{"gpu": 1, "replicas": "1..64", "capacity": 100, "forecast": False} | fields
    )
    return world


def notes(world):
    return [event.reason.code for event in world.decisions("held")]


def test_it_grows_at_once_and_shrinks_only_after_the_need_has_passed():
    world = serving()
    world.load("bots", 950, 60)
    assert world.decisions("scaled")[1].time == 0
    world.load("bots", 150, 290)
    assert world.wanted("bots") == 10
    world.load("bots", 150, 20)
    assert world.wanted("bots") == 2


def test_it_holds_still_while_metrics_are_missing_and_after_a_restart():
    world = serving()
    world.load("bots", 950, 60)
    world.load("bots", None, 3600)
    assert (world.wanted("bots"), notes(world)[0]) == (10, "no_metrics")
    world.restart()
    world.load("bots", 0, 290)
    assert world.wanted("bots") == 10


def test_faster_nodes_need_fewer_replicas():
    world = World(nodes(2, gpu=8, speed=2))
    world.deploy("bots", gpu=1, replicas="1..16", capacity=100, forecast=False)
    world.sample("bots", 800)
    assert world.wanted("bots") == 4


def test_replicas_are_added_when_all_are_slow_and_the_lesson_is_kept():
    world = serving(slo={"p99": "20ms"})
    world.load("bots", 400, 40, p99=0.05, each=lambda _: {"p99": 0.05, "load": 100})
    assert world.wanted("bots") == 5
    world.load("bots", 400, 900, p99=0.01)
    assert world.wanted("bots") == 5


def test_it_stops_adding_replicas_when_they_do_not_help():
    world = serving(slo={"p99": "20ms"}, capacity=None, replicas="4..64")
    world.load("bots", 400, 3000, p99=0.05)
    assert (world.wanted("bots"), notes(world)[0]) == (5, "slow")


@pytest.mark.parametrize(
    ("load", "hot", "others"),
    [(400, {"p99": 0.5}, {"p99": 0.01}), (960, {"load": 900}, {"load": 20})],
)
def test_one_hot_replica_adds_none(load, hot, others):
    world = serving(slo={"p99": "20ms"}, replicas="4..64")
    world.load("bots", load, 300, p99=hot.get("p99"), each=lambda m: others if m.replica else hot)
    assert (world.wanted("bots"), notes(world)) == (4, ["hot_replica"])


def test_replicas_start_one_warm_up_before_a_daily_step():
    world = serving(forecast=True, warmup="10m")
    for hour in range(24 * 4 + 9):
        world.load("bots", 2000 if 9 <= hour % 24 < 17 else 400, 3600, every=1800)
    assert 20 <= world.ready("bots") <= 26
    assert world.decisions("scaled")[-1].time == world.now - 600


def test_what_was_learned_outlasts_a_restart():
    def tide(world, hours):
        for _ in range(2 * hours):
            world.load("bots", 2000 + 1500 * math.sin(world.now / 86400 * 2 * math.pi), 1800, 1800)
        return world.core.service(1).gauge

    world = serving(forecast=True, warmup="10m")
    tide(world, 24 * 4)
    world.restart()
    tide(world, 2)
    world.sample("bots", load := 2000 + 1500 * math.sin(world.now / 86400 * 2 * math.pi))
    assert world.core.service(1).gauge.forecast == pytest.approx(load, rel=0.02)


def test_an_idle_service_scales_to_zero():
    world = serving(forecast=True, replicas="0..4")
    world.load("bots", 50, 600)
    world.load("bots", 0, 1800)
    assert world.members("bots") == []


def test_a_pause_halts_scale_downs_but_not_growth():
    world = serving(shrink_after=0)
    world.tell(inputs.SetPaused(True))
    world.load("bots", 500, 10)
    world.load("bots", 100, 60)
    assert world.ready("bots") == 5
    world.tell(inputs.SetPaused(False))
    assert world.ready("bots") == 1


def test_a_pool_that_observes_records_the_size_and_keeps_its_own():
    world = serving(Pool(name="default", mode="observe"))
    world.load("bots", 500, 60)
    told = [event.reason.facts for event in world.decisions("observed")]
    assert (told, world.wanted("bots")) == ([{"replicas": 5}], 1)


def test_a_size_set_by_hand_ignores_load_and_outlasts_a_restart():
    world = serving(autoscale=False)
    world.scale("bots", 3)
    world.load("bots", 5000, 60)
    world.restart()
    assert world.ready("bots") == 3
    with pytest.raises(RefusedError, match="from 1 to 64 replicas, not 65"):
        world.scale("bots", 65)
    with pytest.raises(RefusedError, match="scales by itself"):
        serving().scale("bots", 3)


def test_a_short_surge_is_recorded_when_it_happens():
    world = World(nodes(1, 4))
    world.deploy("bots", gpu=1, replicas=2, capacity=100)
    for load, seconds in ((20, 10), (75, 20), (5, 70)):
        world.load("bots", load, seconds, every=5)
    told = [(each.time, each.load) for each in world.events if isinstance(each, Gauge)]
    assert [each for each in told if each[1]] == [(0, 20), (10, 75), (30, 5), (90, 5)]
