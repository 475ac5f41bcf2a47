"""Rule 13: the core's reasons say whose each name is, so that it can be kept from others."""

import pytest

from tests.control.test_calendar import BOTS, book
from tests.control.test_colocation import HURT, WELL
from tests.harness import SHARED, Tenant, World, nodes, owns
from tidecell.messages.access import User, UserRole
from tidecell.messages.reasons import RefusedError
from tidecell.server.api.redaction import problem_shown_to, shown_to

WE = User("ann", UserRole.TENANT_ADMIN, "ours")
HIDDEN = "another tenant's work"


def told(reason):
    assert "zebra" in reason.message
    shown = shown_to(WE, reason)
    assert "zebra" not in repr(shown)
    return shown.message


def test_a_wait_or_a_refusal_for_another_tenants_booking():
    world = World(nodes(1, gpu=8, labels=SHARED))
    world.deploy("theirs", tenant="zebras", **BOTS)
    book(world, 8, "zebra-day", "theirs")
    world.submit("firm", tenant="ours", gpu=4, priority="P1")
    assert told(world.why("firm").reason).endswith(f"its seats are booked for {HIDDEN}")
    assert "service" not in shown_to(WE, world.why("firm")).reason.facts

    world.deploy("bots", tenant="ours", **BOTS)
    with pytest.raises(RefusedError) as refusal:
        book(world, 4)
    needs = f"event battle needs 4 seats for ours/bots, and is 4 short beside {HIDDEN}"
    assert told(refusal.value.reason).startswith(needs)


def test_an_event_of_two_tenants_is_named_to_neither():
    world = World(nodes(1, gpu=8))
    for name in ("ours", "theirs"):
        world.deploy(name, tenant=name, **BOTS)
    services = {name: {"replicas": 2} for name in ("ours", "theirs")}
    world.plan("zebra-day", start="+1m", duration="1h", services=services, approved=True)
    world.advance(60)
    assert told(world.decisions("scaled")[-1].reason) == "for an event"


def test_a_wait_behind_other_tenants_jobs():
    world = World(nodes(1, gpu=2))
    world.submit("running", tenant="zebras", gpu=1)
    world.submit("zebra-first", tenant="zebras", gpu=2, priority="P1", borrow=False)
    world.submit("ours", tenant="ours", gpu=1, after="zebra-first")
    assert told(world.why("ours").reason) == f"it runs after {HIDDEN}"
    world.cancel("zebra-first")
    assert told(world.record("ours").reason) == f"it runs after {HIDDEN}, which did not succeed"


def test_a_job_that_disturbs_another_tenants_service():
    world = World(nodes(1, gpu=2, labels=SHARED))
    world.deploy("bots", tenant="zebras", tier="gold", cpu=4)
    world.submit("old", tenant="ours", cpu=4)
    world.measure(WELL, times=30, p99=0.01)
    world.submit("hog", tenant="ours", gpu=1, cpu=4)
    world.measure(HURT, times=5, p99=0.05)
    message = told(world.decisions("throttled")[0].reason)
    assert message.startswith("it is held to")
    assert "as on n1 another tenant's p99 is 50.0ms" in message


def test_a_change_that_would_leave_another_tenant_short():
    world = World(nodes(2, gpu=8), Tenant(name="ours"), owns("zebras", 1))
    with pytest.raises(RefusedError) as refusal:
        world.apply(owns("ours/app", 2))
    assert refusal.value.subject == ("Tenant", "zebras")
    assert "1 short" in told(refusal.value.reason)
    assert "zebra" not in problem_shown_to(WE, refusal.value).model_dump_json()
