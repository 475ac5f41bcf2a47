"""Keeping a service's replicas running, ready and in the right places."""

import pytest

from tests.harness import SHARED, Tenant, World, nodes, owns
from tidecell.messages import inputs
from tidecell.messages.reasons import RefusedError


def crash(world, name, position=0):
    world.exit([world.members(name, "ready", "warming")[position].attempt], code=1)


def test_a_replica_gets_requests_only_once_it_is_warm_and_answers():
    world = World(nodes(1, gpu=4))
    world.mute_versions = {"v1"}
    world.deploy("bots", gpu=1, replicas=2, warmup=60, version="v1")
    first, second = (member.attempt for member in world.members("bots"))
    world.tell(inputs.Probed(first, answers=True))
    world.advance(59)
    assert world.ready("bots") == 0
    world.advance(1)
    assert [member.weight for member in world.members("bots")] == [1, 0]
    world.tell(inputs.Probed(second, answers=True), inputs.Probed(first, answers=False))
    assert [member.state for member in world.members("bots")] == ["unanswering", "ready"]
    world.advance(20)
    assert first not in world.alive
    assert "did not answer on $PORT for 20s" in world.why("bots").last_stop.message


def test_crashes_back_off_and_the_seat_is_kept_meanwhile():
    world = World(nodes(1, gpu=1, labels=SHARED))
    world.deploy("bots", gpu=1, tier="gold")
    world.submit("batch", gpu=1, priority="P3")
    waits = []
    for _ in range(8):
        crash(world, "bots")
        began = world.now
        while not world.ready("bots"):
            world.advance(1)
        waits.append(world.now - began)
    assert (waits, world.record("batch").starts) == ([0, 1, 2, 4, 8, 16, 30, 30], 0)
    world.advance(60)
    crash(world, "bots")
    assert world.ready("bots") == 1


def test_a_gold_replica_that_is_lost_is_replaced_at_once_by_eviction():
    world = World(nodes(2, gpu=1))
    world.deploy("bots", gpu=1, tier="gold")
    world.submit("training", gpu=1)
    world.advance(1)
    world.break_node("n1")
    assert ([m.node for m in world.members("bots", "ready")], world.stopped()) == (
        ["n2"],
        ["training"],
    )


def test_gold_takes_silvers_spare_replicas_but_never_its_minimum():
    world = World(nodes(1, gpu=4))
    world.deploy("silver", gpu=1, tier="silver", replicas="2..4", autoscale=False)
    world.scale("silver", 4)
    world.deploy("gold", gpu=1, tier="gold", replicas=3)
    assert (world.ready("silver"), world.ready("gold")) == (2, 2)
    assert world.alerts() == ["short_of_seats"]
    assert "The next has no place" in world.why("gold").reason.message


def test_a_service_short_of_seats_runs_the_overflow_on_loan_until_it_is_called_back():
    world = World(nodes(2, gpu=2), owns("a", 1), owns("b", 1))
    world.deploy("bots", tenant="a", gpu=1, replicas=3, tier="gold")
    assert [member.on_loan for member in world.members("bots", "ready")] == [False, False, True]
    assert world.decisions("short")[0].reason.facts == {"loans": 1, "waiting": 0}
    world.submit("owner", tenant="b", gpu=2, priority="P3")
    assert (world.ready("bots"), world.state("owner")) == (2, "running")
    world.finish("owner")
    assert world.ready("bots") == 3


def test_a_service_on_loans_only_takes_no_seat_from_a_job_and_gives_way_to_any():
    world = World(nodes(1, gpu=2, labels=SHARED))
    world.deploy("score", gpu=1, replicas=2, loans_only=True)
    world.submit("batch", gpu=1, priority="P3")
    assert (world.ready("score"), world.state("batch")) == (1, "running")


def test_shrinking_gives_up_loans_before_seats_and_empties_a_node():
    world = World(nodes(3, gpu=2), owns("a", 2), owns("b", 1))
    world.deploy("bots", tenant="a", gpu=1, replicas=5)
    world.scale("bots", 2)
    left = world.members("bots")
    assert (len({member.node for member in left}), [m.on_loan for m in left]) == (1, [False] * 2)


def test_a_weight_is_size_times_speed_times_quota():
    world = World(nodes(1, gpu=2, name="slow"), nodes(1, gpu=2, name="fast", speed=2.5))
    world.deploy("bots", gpu=2, replicas=2)
    assert sorted(member.weight for member in world.members("bots")) == [2, 5]
    world.sample("bots", 0, each=lambda member: {"quota": 0.5 if member.node == "fast1" else 1})
    assert sorted(member.weight for member in world.members("bots")) == [2, 2.5]


def test_scattered_replicas_are_moved_for_a_job_with_none_ever_missing():
    world = World(nodes(2, gpu=4, labels=SHARED))
    world.deploy("bots", gpu=1, replicas=2, strategy="spread", warmup=100, tier="silver")
    world.submit("wide", gpu=4)
    ready = set()
    for _ in range(70):
        world.advance(10)
        ready |= {world.ready("bots")} if world.now >= 100 else set()
    assert (world.state("wide"), ready, len(world.decisions("moving"))) == ("running", {2}, 1)


def test_a_slow_move_outlasts_the_time_at_which_another_could_have_begun():
    world = World(nodes(2, gpu=4, labels=SHARED))
    world.deploy("bots", gpu=1, replicas=2, strategy="spread", warmup=3000, tier="silver")
    world.advance(3000)
    world.submit("wide", gpu=4)
    world.advance(100)
    world.submit("young", gpu=1, resumable=True)
    world.advance(2000)
    assert (world.state("wide"), len(world.decisions("moving"))) == ("waiting", 1)
    world.advance(3000)
    assert world.state("wide") == "running"


def test_a_deleted_service_drains_and_then_is_gone():
    world = World(nodes(1, gpu=2), Tenant(name="a"), prompt_exits=False)
    world.deploy("bots", tenant="a", gpu=1, replicas=2, drain=7)
    with pytest.raises(RefusedError, match="still has work"):
        world.delete("Tenant", "a")
    world.tell(inputs.SetPaused(True), inputs.DeleteService(world.service_ids["bots"]))
    world.restart()
    assert [stop.drain for stop in world.core.pending_actions()] == [7, 7]
    world.confirm_exits()
    assert (world.core.services(), world.node("n1").gpu_seated) == ([], 0)


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("bots", {"gpu": 1, "replicas": 5}, "only ever room for 4"),
        ("bots", {"gpu": 1, "reserve": 6}, "the reserve of default/bots needs 6 seats.*2 short"),
        ("job", {}, "already has an unfinished job named job"),
        ("API", {}, "would both be the host api.default"),
    ],
)
def test_a_service_that_cannot_work_is_refused_and_changes_nothing(name, fields, message):
    world = World(nodes(1, gpu=4, labels=SHARED))
    world.submit("job")
    world.deploy("api")
    before = world.core.snapshot()
    with pytest.raises(RefusedError, match=message):
        world.deploy(name, **fields)
    assert world.core.snapshot() == before


def test_a_crash_loop_raises_one_alert():
    world = World(nodes(1, gpu=4))
    world.deploy("bots", gpu=1, tier="gold", replicas=2)
    for _ in range(20):
        world.exit(world.alive, code=1)
        world.advance(31)
    assert world.alerts() == ["crash_loop"]


def test_metrics_that_never_come_are_reported():
    world = World(nodes(1, gpu=4))
    world.deploy("bots", gpu=1, replicas="1..4", capacity=10)
    world.advance(3600)
    assert [event.reason.code for event in world.decisions("held")] == ["no_metrics"]


def test_a_job_that_has_waited_does_not_take_the_seat_of_a_replica_that_crashed():
    world = World(nodes(1, gpu=1, labels=SHARED))
    world.deploy("bots", gpu=1, tier="gold")
    world.advance(1)
    world.submit("job", gpu=1, priority="P0")
    world.advance(1)
    world.exit(world.alive, code=1)
    assert (world.ready("bots"), world.state("job")) == (1, "waiting")
