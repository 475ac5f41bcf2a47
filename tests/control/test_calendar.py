"""Rule 11: events, reserves and windows."""

import pytest

from tests.harness import SHARED, Tenant, World, at, nodes, owns
from tidecell.messages import inputs
from tidecell.messages.events import Gauge
from tidecell.messages.reasons import RefusedError
from tidecell.specs import Window

HOUR, DAY = 3600, 86400
BOTS = {"gpu": 1, "tier": "gold", "replicas": "1..800", "autoscale": False, "warmup": "10m"}


def book(world, replicas, name="battle", service="bots", **fields):
    when = {"start": "+5h", "duration": "2h", "lead": "1h", "hold": "1h"} | fields
    world.plan(name, **when, services={service: {"replicas": replicas}}, approved=True)


@pytest.mark.parametrize("labels", [SHARED, {}])
def test_200_more_gold_replicas_where_150_seats_are_free(labels):
    world = World(nodes(64, gpu=8, labels=labels))
    world.deploy("bots", **BOTS | {"replicas": "202..800"})
    batch = world.submit_many("batch", 24, gpu=1, priority="P3")
    rigid = world.submit_many("rigid", 9, gpu=8)
    world.submit("elastic", gpu=1, replicas="16..64")
    assert sum(node.gpu - node.gpu_seated for node in world.core.nodes()) == 150
    book(world, 402)
    world.advance(4 * HOUR - 1)
    assert world.ready("bots") == 202
    world.advance(HOUR)
    assert world.ready("bots") == 402
    # A kill is told when its victim has exited, and a shrink at once, so the stops give the order.
    assert [name[:5] for name in world.stop_order[:25]] == ["batch"] * 24 + ["elast"]
    assert sorted(world.stopped()) == sorted(batch)
    assert world.running() == {*rigid, "elastic"}
    assert world.size("elastic") == (38 if labels else 32)
    world.advance(3 * HOUR + 1)
    assert (world.ready("bots"), world.size("elastic")) == (202, 64)


def test_approval_is_refused_with_the_shortfall_beside_what_cannot_be_stopped():
    world = World(nodes(2, gpu=8))
    world.deploy("bots", **BOTS)
    world.submit("firm", gpu=8, priority="P1")
    with pytest.raises(RefusedError, match="needs 12 seats for default/bots, and is 4 short"):
        book(world, 12)
    assert world.core.calendar() == []
    book(world, 8)


def test_events_may_share_seats_only_if_they_do_not_overlap():
    world = World(nodes(2, gpu=8))
    for name in ("bots", "chat"):
        world.deploy(name, **BOTS)
    book(world, 12, start="+1d", repeat="weekly")
    book(world, 12, "quiz", "chat", start="+2d")
    with pytest.raises(RefusedError, match="8 short beside event battle"):
        book(world, 12, "final", "chat", start="+15d")


def test_what_cannot_be_stopped_keeps_out_of_a_booking_unless_it_ends_in_time():
    world = World(nodes(2, gpu=8))
    world.deploy("bots", **BOTS)
    book(world, 16)
    world.submit("endless", gpu=8, priority="P0")
    assert "booked for event battle" in world.why("endless").reason.message
    world.submit("brief", gpu=8, priority="P1", time_limit="3h")
    world.submit("patient", gpu=8)
    assert world.running() == {"brief"}
    world.advance(3 * HOUR)
    assert world.running() == {"patient"}
    world.advance(2 * HOUR)
    assert world.ready("bots") == 16
    world.advance(3 * HOUR)
    assert world.state("endless") == "running"


def test_firm_work_goes_where_it_breaks_no_booking():
    world = World(nodes(1, gpu=8, name="big"), nodes(1, gpu=2, name="small"))
    world.deploy("wide", gpu=8, replicas="0..1", autoscale=False, reserve=1)
    world.submit("filler", gpu=2)
    world.submit("firm", gpu=2, priority="P1")
    assert (world.nodes_of("firm"), world.nodes_of("filler")) == (["small1"], ["big1"])


def test_a_reserve_lets_even_a_bronze_service_take_its_seats_back():
    world = World(nodes(1, gpu=4, labels=SHARED))
    world.deploy("bots", gpu=1, reserve=3)
    world.deploy("gold", gpu=1, tier="gold", replicas=2)
    world.submit("training", gpu=1)
    assert [member.on_loan for member in world.members("gold")] == [False, True]
    world.advance(1)
    world.scale("bots", 3)
    assert (world.ready("bots"), world.ready("gold"), world.stopped()) == (3, 1, ["training"])


def test_a_booking_cannot_exceed_the_tenants_own_cells():
    world = World(nodes(2, gpu=8), owns("a", 1))
    world.deploy("bots", tenant="a", **BOTS)
    world.apply(owns("b", 1))
    with pytest.raises(RefusedError, match="is 4 short"):
        book(world, 12)


def test_an_event_does_nothing_until_it_is_approved_or_once_it_asks_for_other_replicas():
    world = World(nodes(1, gpu=8))
    world.deploy("bots", **BOTS)
    event = {"start": "+2h", "duration": "1h", "repeat": "daily", "services": {"bots": {}}}
    world.plan("battle", **event)
    world.advance(2.5 * HOUR)
    assert world.wanted("bots") == 1
    world.tell(inputs.Approve("battle", {"bots": 5}))
    world.plan("battle", **event)
    assert world.wanted("bots") == 5
    world.plan("battle", **event | {"services": {"bots": {"replicas": 6}}})
    assert (world.wanted("bots"), world.alerts()) == (1, ["unapproved"])


def test_the_version_of_an_event_has_rolled_out_by_its_start_and_stays():
    world = World(nodes(2, gpu=8))
    world.deploy("bots", **BOTS, version="old")
    wish = {"bots": {"replicas": 8, "version": "finals"}}
    world.plan("battle", start="+5h", duration="1h", lead="1h", services=wish, approved=True)
    world.advance(5 * HOUR)
    assert [member.version for member in world.members("bots", "ready")] == ["finals"] * 8
    world.deploy("bots", **BOTS | {"replicas": "2..800"}, version="old")
    world.advance(DAY)
    assert [member.version for member in world.members("bots")] == ["finals"] * 2


def test_a_suggestion_comes_from_the_usual_load_and_from_events_of_its_category():
    world = World(nodes(1, gpu=8), now=at("2027-02-01 00:00"))
    world.deploy("bots", **BOTS, capacity=100)
    past = at("2027-01-05 10:00")

    def history(_, start, end):
        def load(time):
            return (2000 if time % DAY >= 18 * HOUR else 500) * (
                3 if 0 <= time - past < HOUR else 1
            )

        hours = range(int(start // HOUR * HOUR), int(min(end, world.now)), HOUR)
        return [Gauge(time, 1, load(time)) for time in hours]

    def suggested(name, **fields):
        world.plan(name, duration="1h", services="bots", **fields)
        return [each.replicas for each in world.core.propose(name, history, world.now)]

    assert suggested("earlier", start="2027-01-05 10:00", category="battle") == []
    assert suggested("sale", start="2027-02-05 20:00", category="sale") == [23]
    assert suggested("final", start="2027-02-05 20:00", category="battle") == [69]


def test_a_window_raises_a_limit_and_takes_it_back():
    night = Window(name="night", start="22:00", duration="8h", limits={"a": {"gpu": 4}})
    world = World(nodes(1, gpu=8), Tenant(name="a", limit={"gpu": 1}), night, now=12 * HOUR)
    world.submit("small", tenant="a", gpu=1, priority="P1")
    world.submit("large", tenant="a", gpu=3)
    assert world.why("large").estimated_start == 22 * HOUR
    world.advance(17 * HOUR)
    world.restart()
    assert world.running() == {"small", "large"}
    world.advance(HOUR)
    assert (world.running(), world.record("large").reason.code) == ({"small"}, "window_closed")


def test_a_window_that_closes_on_firm_work_stops_only_what_uses_what_is_over_the_limit():
    raised = {"a": {"gpu": 8, "cpu": 64}}
    night = Window(name="night", start="00:00", duration="8h", limits=raised)
    world = World(nodes(1, gpu=8), Tenant(name="a", limit={"gpu": 1, "cpu": 7}), night)
    world.submit("firm", tenant="a", gpu=2, cpu=2, priority="P1")
    world.submit("trainer", tenant="a", gpu=1, cpu=1)
    world.submit("large", tenant="a", cpu=4)
    world.submit("small", tenant="a", cpu=2, priority="P3")
    world.submit("smallest", tenant="a", cpu=1)
    world.advance(8 * HOUR)
    assert world.running() == {"firm", "large", "smallest"}


def test_a_window_that_closes_stops_a_loan_rather_than_smaller_jobs_in_the_guarantee():
    night = Window(name="night", start="00:00", duration="8h", limits={"a": {"gpu": 16}})
    world = World(nodes(2, gpu=8), owns("a", 1, limit={"gpu": 8}), owns("b", 1), night)
    world.submit("seated", tenant="a", gpu=2)
    world.submit("borrower", tenant="a", gpu=8)
    world.advance(8 * HOUR)
    assert (world.stopped(), world.running()) == (["borrower"], {"seated"})


def test_a_window_opens_a_pool_to_jobs_and_services_use_it_at_any_time():
    night = Window(
        name="night", start="00:00", duration="6h", timezone="Asia/Shanghai", pools="default"
    )
    world = World(nodes(2, gpu=8), night, now=at("2027-01-08 12:00", "Asia/Shanghai"))
    world.deploy("bots", gpu=1)
    world.submit("batch", gpu=8)
    states = []
    for _ in range(4):
        states.append((world.state("batch"), world.ready("bots")))
        world.advance(6 * HOUR)
    assert states == [("waiting", 1), ("waiting", 1), ("running", 1), ("waiting", 1)]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"pools": "nihgt"}, "no pool 'nihgt'"),
        ({"limits": {"a": {"gpu": 1}}}, "no lower limit on gpu"),
    ],
)
def test_a_window_that_could_have_no_effect_is_refused(fields, message):
    with pytest.raises(RefusedError, match=message):
        World(nodes(1, gpu=8), Window(name="night", start="00:00", duration="6h", **fields))


def test_a_version_loads_in_time_though_the_booking_takes_every_seat():
    world = World(nodes(2, gpu=8))
    world.deploy("bots", **BOTS | {"replicas": "4..16"}, version="v1")
    wish = {"bots": {"replicas": 16, "version": "v2"}}
    world.plan("battle", start="+5h", duration="1h", lead="1h", services=wish, approved=True)
    world.advance(HOUR)
    for _ in range(4 * 60):
        assert world.ready("bots") >= 4
        world.advance(60)
    assert [each.version for each in world.members("bots", "ready")] == ["v2"] * 16


def test_an_events_version_loads_once_and_stands_until_the_document_names_another():
    def versions():
        return {each.version for each in world.members("bots")}

    world, wish = World(nodes(2, gpu=8)), {"bots": {"replicas": 4, "version": "v2"}}
    world.deploy("bots", **BOTS, version="v1")
    world.plan("battle", start="+5h", duration="1h", repeat="daily", services=wish, approved=True)
    world.advance(8 * HOUR)
    world.deploy("bots", **BOTS, version="v1", grace=5)
    world.advance(2 * HOUR)
    assert (versions(), world.alerts()) == ({"v2"}, ["version_kept"])
    world.deploy("bots", **BOTS, version="v3")
    world.advance(2 * DAY)
    assert versions() == {"v3"}


@pytest.mark.parametrize("change", [{"gpu": 2}, {"loans_only": True}])
def test_a_change_to_a_service_that_would_break_its_booking_is_refused(change):
    world = World(nodes(2, gpu=8))
    world.deploy("bots", **BOTS)
    book(world, 16)
    with pytest.raises(RefusedError, match="event battle would be short of"):
        world.deploy("bots", **BOTS | change)


@pytest.mark.parametrize(
    "change",
    [
        lambda world: world.apply(Tenant(name="default", limit={"gpu": 8})),
        lambda world: world.break_node("n2"),
    ],
)
def test_a_booking_that_loses_seats_otherwise_raises_an_alert(change):
    world = World(nodes(2, gpu=8))
    world.deploy("bots", **BOTS)
    book(world, 16)
    change(world)
    world.advance(60)
    told = [e.reason.message for e in world.events if getattr(e, "alert", False)]
    assert told.count("event battle is short of 8 seats that it has booked") == 1


def test_an_event_that_is_made_longer_while_it_runs_keeps_its_replicas():
    world, wish = World(nodes(2, gpu=8)), {"bots": {"replicas": 12}}
    world.deploy("bots", **BOTS)
    world.plan("battle", start="+1h", duration="1h", services=wish)
    world.tell(inputs.Approve("battle", {"bots": 12}))
    world.advance(1.5 * HOUR)
    world.plan("battle", start="+1h", duration="3h", services=wish)
    world.advance(2 * HOUR)
    assert world.ready("bots") == 12
    world.advance(HOUR)
    assert world.ready("bots") == 1


def starts_of(world, name="battle"):
    return [step.start for _, step in world.core.begun(name, world.now)]


def test_reviews_are_of_what_happened_and_stay_when_the_event_moves():
    world = World(nodes(1, gpu=8))
    world.deploy("bots", **BOTS | {"replicas": "1..8"})
    world.advance(10 * DAY)
    book(world, 4, start="20:00")
    assert starts_of(world) == []
    world.advance(2 * DAY)
    happened = starts_of(world)
    assert len(happened) == 2
    book(world, 4, start="06:00")
    world.restart()
    assert starts_of(world) == happened
    world.advance(DAY)
    assert starts_of(world) == [*happened, happened[-1] + 10 * HOUR]


def test_another_version_needs_another_approval():
    world = World(nodes(1, gpu=8))
    world.deploy("bots", **BOTS | {"replicas": "1..8"})
    book(world, 4)
    world.plan(
        "battle", start="+5h", duration="2h", services={"bots": {"replicas": 4, "version": "v9"}}
    )
    assert (world.core.event("battle").approved, world.alerts()) == (None, ["unapproved"])
