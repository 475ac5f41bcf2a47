from collections import Counter
from itertools import count, pairwise

import pytest

from tests.harness import World, nodes
from tidecell.messages.events import Gauge
from tidecell.server.services.routing import Routing

BOTS = {"gpu": 1, "replicas": 8, "warmup": 60}


def rolling_out(gpus=64, **fields):
    world = World(nodes(gpus // 8, gpu=8))
    world.deploy("bots", **BOTS | fields, version="v1")
    world.advance(60)
    world.deploy("bots", **BOTS | fields, version="v2")
    return world


def ready(world):
    return Counter(member.version for member in world.members("bots", "ready"))


def share(world):
    members = world.members("bots")
    return sum(m.weight for m in members if m.version == "v2") / sum(m.weight for m in members)


def taking(seconds, requests=100):
    return {(seconds * 0.999, seconds): requests} if requests else {}


def steps(world):
    return [event.reason.code for event in world.decisions("rollout")]


def test_a_rollout_goes_in_steps_and_never_has_fewer_ready():
    world, seen = rolling_out(), []
    for _ in range(40):
        world.advance(10)
        world.restart()
        seen.append((ready(world)["v1"], ready(world)["v2"]))
        assert len(world.members("bots")) <= 10
    assert list(dict.fromkeys(seen)) == [(8, 0), (6, 2), (4, 4), (2, 6), (0, 8)]
    assert steps(world) == ["began", "advanced", "advanced", "advanced", "completed"]


def test_a_change_that_replicas_do_not_see_restarts_none():
    world = World(nodes(2, gpu=8))
    world.deploy("bots", **BOTS)
    before = set(world.alive)
    world.deploy("bots", **BOTS | {"replicas": 9, "capacity": 5})
    assert (set(world.alive) > before, steps(world)) == (True, [])


@pytest.mark.parametrize("sizes", [(1, 3, 2), (20, 50, 10), (7, 33, 4)])
def test_scaling_during_a_canary_keeps_its_share(sizes):
    world = rolling_out(replicas=sizes[0], rollout={"canary": "10%", "canary_time": "1h"})
    for size in sizes:
        world.scale("bots", size)
        world.advance(60)
        assert share(world) == pytest.approx(0.1, abs=1e-5)
        assert ready(world)["v2"] == -(-size // 10)


@pytest.mark.parametrize(
    ("figures", "cause"),
    [
        ({"requests": 100, "errors": 5}, "5.0% of its requests failed"),
        ({"latencies": taking(0.2)}, "p99 is 200ms"),
    ],
)
def test_a_canary_that_fails_or_is_slow_is_rolled_back(figures, cause):
    world = rolling_out(rollout={"canary": "10%"})
    world.advance(60)
    healthy = {"requests": 100, "latencies": taking(0.02)}
    world.load("bots", 800, 30, each=lambda m: healthy | (figures if m.version == "v2" else {}))
    assert (ready(world), world.alerts()) == ({"v1": 8}, ["rolled_back"])
    assert cause in world.why("bots").last_stop.message


def trickle(world, seconds_for):
    """Two requests a second for five minutes, shared by weight. A canary gets one in a sample."""
    served = count()
    for _ in range(60):
        total = sum(member.weight for member in world.members("bots", "ready"))

        def figures(member, total=total):
            requests = round(10 * member.weight / total)
            latencies = Counter()
            for _ in range(requests):
                latencies.update(taking(seconds_for(member.version, next(served)), 1))
            return {"requests": requests, "latencies": latencies}

        world.load("bots", 2, 5, every=5, each=figures)


@pytest.mark.parametrize("slo", [{"p99": 1}, {}], ids=["objective", "none"])
def test_a_slow_canary_is_rolled_back_at_two_requests_a_second(slo):
    world = rolling_out(replicas=3, slo=slo, rollout={"canary": "10%"})
    world.advance(60)
    trickle(world, lambda version, _: 1.5 if version == "v2" else 0.3)
    assert (ready(world), steps(world)) == ({"v1": 3}, ["began", "rolled_back"])
    assert "its p99 is 1,500ms, over " in world.why("bots").last_stop.message


@pytest.mark.parametrize(
    "seconds_for",
    [lambda *_: 1.5, lambda version, turn: 5 if version == "v2" and turn < 20 else 0.3],
    ids=["both are slow", "a cold start"],
)
def test_a_quiet_canary_is_not_blamed_for_what_it_did_not_do(seconds_for):
    world = rolling_out(replicas=3, slo={"p99": 1}, rollout={"canary": "10%"})
    world.advance(60)
    trickle(world, seconds_for)
    assert "rolled_back" not in steps(world)


def test_one_replica_rolls_out_in_one_step():
    world = rolling_out(replicas=1)
    world.advance(91)
    assert (ready(world), steps(world)) == ({"v2": 1}, ["began", "completed"])


def test_a_short_breach_shows_in_the_gauges_for_as_long_as_it_lasted():
    world = World(nodes(1, gpu=8))
    world.deploy("bots", gpu=1, slo={"p99": 1})
    for p99, seconds in ((0.2, 130), (1.54, 25), (0.2, 130)):
        world.load("bots", 8, seconds, every=5, p99=p99)
    gauges = [each for each in world.events if isinstance(each, Gauge)]
    slow = [(one.time, two.time, one.p99) for one, two in pairwise(gauges) if (one.p99 or 0) > 1]
    assert slow == [(130, 155, 1.54)]


def test_a_quiet_service_has_a_p99_between_the_samples_that_pool_enough_requests():
    world = World(nodes(1, gpu=8))
    world.deploy("bots", gpu=1, slo={"p99": 1})
    world.load("bots", 0.4, 5, every=5, p99=1.54)
    for load in (0.2, 0.6) * 5:
        world.load("bots", load, 5, every=5)
    gauges = [each for each in world.events if isinstance(each, Gauge) and each.load]
    assert {each.p99 for each in gauges} == {1.54}
    world.load("bots", 0, 30, every=5)
    assert world.core.service(world.service_ids["bots"]).gauge.p99 is None


def test_errors_that_both_versions_have_roll_nothing_back():
    world, figures = rolling_out(), {"requests": 100, "errors": 10, "latencies": taking(0.5)}
    world.load("bots", 800, 280, each=lambda _: figures)
    assert "rolled_back" not in steps(world)


def test_a_version_that_never_answers_is_rolled_back_and_can_be_tried_again():
    world = World(nodes(2, gpu=8))
    world.mute_versions = {"v2"}
    for version, seconds in (("v1", 60), ("v2", 1400)):
        world.deploy("bots", **BOTS, version=version)
        world.advance(seconds)
    assert (ready(world), steps(world)) == ({"v1": 8}, ["began", "rolled_back"])
    world.mute_versions = set()
    world.deploy("bots", **BOTS, version="v2")
    world.advance(400)
    assert ready(world) == {"v2": 8}


def test_a_route_has_one_protocol_and_a_rollback_restores_the_old_one():
    def route():
        routing, id_ = Routing(), world.service_ids["bots"]
        routing.refresh(world.core, [id_])
        return routing.routes[id_].protocol, {m.version for m in world.members("bots") if m.weight}

    world = World(nodes(2, gpu=8))
    world.deploy("bots", **BOTS, version="v1")
    world.advance(60)
    world.deploy("bots", **BOTS, version="v2", protocol="grpc", rollout={"canary": "25%"})
    world.advance(60)
    assert route() == ("grpc", {"v2"})
    world.sample("bots", 1, each=lambda m: {"requests": 100, "errors": 100 * (m.version == "v2")})
    assert (steps(world), route()) == (["began", "rolled_back"], ("http", {"v1"}))


def test_a_fix_replaces_a_first_version_that_never_worked():
    world = World(nodes(1, gpu=8))
    world.mute_versions = {"v1"}
    world.deploy("bots", **BOTS, version="v1")
    world.advance(700)
    world.deploy("bots", **BOTS, version="v2")
    world.advance(60)
    assert ready(world) == {"v2": 8}


def test_on_a_full_cluster_it_goes_only_as_far_as_it_may_be_short():
    stuck, going = rolling_out(gpus=8), rolling_out(gpus=8, rollout={"unavailable": 2})
    for world in (stuck, going):
        world.advance(1000)
    assert (ready(stuck), ready(going)) == ({"v1": 8}, {"v2": 8})
    assert "rollout: {unavailable: 1}" in stuck.why("bots").remedy.message


def test_applying_the_old_version_again_goes_back_without_losing_capacity():
    world = rolling_out()
    world.advance(160)
    world.deploy("bots", **BOTS, version="v1")
    assert ready(world) == {"v1": 4, "v2": 4}
    world.advance(60)
    assert ready(world) == {"v1": 8}


@pytest.mark.parametrize("spare", [0, 8])
@pytest.mark.parametrize("size", range(1, 9))
def test_an_old_replica_goes_first_only_where_there_is_no_room(size, spare):
    world, fields = World(nodes(1, gpu=size + spare)), {"gpu": 1, "replicas": size, "warmup": 10}
    world.deploy("bots", **fields, version="v1")
    world.advance(10)
    world.deploy("bots", **fields, version="v2", rollout={"unavailable": 1})
    fewest = size
    for _ in range(100):
        fewest = min(fewest, world.ready("bots"))
        world.advance(5)
    assert [each.version for each in world.members("bots", "ready")] == ["v2"] * size
    assert (fewest, len(world.members("bots"))) == (size if spare else size - 1, size)


@pytest.mark.parametrize(("version", "stays"), [("v2", "v2"), ("mute", "v1")])
def test_a_service_with_no_replicas_tries_one_of_a_new_version(version, stays):
    world, fields = World(nodes(1, gpu=4)), {"gpu": 1, "replicas": "0..4", "capacity": 1}
    world.mute_versions.add("mute")
    world.deploy("bots", **fields, version="v1")
    world.deploy("bots", **fields, version=version)
    world.advance(3600)
    assert world.members("bots") == []
    world.sample("bots", 1)
    assert ready(world).keys() == {stays}
