"""Disruption budgets."""

import pytest

from tests.harness import SHARED, Tenant, nodes, owns
from tests.hosted import Hosted
from tidecell.messages import inputs

starts = pytest.mark.parametrize("start", [Hosted.welcome, Hosted.submit])


@pytest.mark.parametrize("tenant", ["owner", "other"])
def test_a_protected_workload_is_passed_over_for_a_dearer_victim(tenant):
    world = Hosted(nodes(2, gpu=1), owns("owner", 2))
    world.welcome("cheap", gpu=1, priority="P3", tenant=tenant)
    world.welcome("dear", gpu=1, tenant=tenant)
    world.protect("cheap")
    world.submit("high", gpu=1, priority="P0", tenant="owner")
    assert world.running() == {"cheap", "high"}


def test_an_owner_binds_away_from_protected_work_of_the_other_class():
    world = Hosted(nodes(2, gpu=2), owns("owner", 2))
    world.welcome("online", gpu=1, online=True)
    world.welcome("batch", gpu=2)
    world.protect("online")
    world.submit("job", gpu=1, priority="P0", tenant="owner")
    assert world.running() == {"online", "job"}


def test_a_guarantee_that_is_held_up_raises_one_alert_and_starts_once_the_budget_lifts():
    world = Hosted(nodes(1, gpu=1), owns("owner", 1))
    world.welcome("pod", gpu=1)
    world.protect("pod", "moba/pdb")
    world.submit("job", gpu=1, tenant="owner")
    world.apply(Tenant(name="more"))
    reason = world.core.reason(world.ids["job"], world.now)
    assert (reason.code, reason.facts["budget"]) == ("held_by_budget", "moba/pdb")
    assert (world.alerts(), world.why("job").estimated_start) == (["held_by_budget"], None)
    world.protect("pod", "")
    assert world.running() == {"job"}


@starts
def test_a_victim_that_is_spared_keeps_its_place_and_the_claimant_plans_again(start):
    world = Hosted(nodes(2, gpu=1), prompt_exits=False)
    start(world, "cheap", gpu=1, priority="P3")
    start(world, "dear", gpu=1)
    before = world.attempts("cheap")
    world.submit("high", gpu=1, priority="P0")
    world.spare("cheap")
    world.confirm_exits()
    world.advance(3600)
    assert (world.running(), world.attempts("cheap")) == ({"cheap", "high"}, before)
    assert (world.record("cheap").evictions, world.loans("cheap"), world.alerts()) == (0, 0, [])


def test_a_gang_of_guests_goes_on_with_the_pods_that_are_spared():
    world = Hosted(nodes(1, gpu=3), prompt_exits=False)
    world.welcome("gang", gpu=1, replicas=3)
    world.submit("high", gpu=3, priority="P0")
    world.spare("gang", 1)
    world.spare("gang", 2)
    world.confirm_exits()
    assert (world.running(), world.size("gang")) == ({"gang"}, 2)


def test_an_elastic_replica_is_spared():
    world = Hosted(nodes(1, gpu=2), prompt_exits=False)
    world.submit("job", gpu=1, replicas="1..2")
    world.submit("high", gpu=1, priority="P0")
    world.spare("job")
    assert (world.size("job"), world.why("high").reason.code) == (2, "held_by_budget")


def test_a_limit_holds_when_the_victim_that_was_to_make_room_is_spared():
    world = Hosted(nodes(2, gpu=1), Tenant(name="a", limit={"gpu": 1}), prompt_exits=False)
    world.welcome("pod", gpu=1, tenant="a")
    world.submit("high", gpu=1, priority="P0", tenant="a")
    world.spare("pod")
    assert world.running() == {"pod"}


def test_a_services_replica_that_is_spared_serves_on():
    world = Hosted(nodes(1, gpu=1), prompt_exits=False)
    world.deploy("lobby", gpu=1, adopt={"deployment": "moba/lobby"}, warmup=60)
    world.welcome("pod", gpu=1, service="lobby")
    world.advance(60)
    world.submit("high", gpu=1, priority="P0")
    world.spare("pod")
    world.restart()
    assert world.ready("lobby") == 1


def test_a_replica_that_a_drain_could_not_evict_lends_its_idle_cpu_again():
    world = Hosted(nodes(1, gpu=0, cpu=8, labels=SHARED), prompt_exits=False)
    world.deploy("lobby", cpu=8, adopt={"deployment": "moba/lobby"})
    world.welcome("pod", cpu=8, service="lobby")
    world.measure({"pod": {"cpu": 1}}, times=12)
    lent = world.stored.conditions.nodes["n1"].harvest
    world.tell(inputs.Cordon("n1", drain=True))
    world.spare("pod")
    assert world.stored.conditions.nodes["n1"].harvest == lent != (0, 0)


def test_a_cancellation_is_not_taken_back():
    world = Hosted(nodes(1, gpu=1), prompt_exits=False)
    world.welcome("pod", gpu=1)
    world.cancel("pod")
    world.spare("pod")
    assert world.state("pod") == "stopping"


@pytest.mark.parametrize("change", [Hosted.restart, lambda world: world.apply(owns("a", 1))])
def test_a_drain_waits_for_budgets(change):
    world = Hosted(nodes(1, gpu=2, labels={"allow-co-locate": "true"}))
    world.welcome("pod", gpu=1)
    world.deploy("bots", gpu=1, warmup=3600)
    world.budgets = {"pod": "pdb", "bots": "pdb"}
    world.tell(inputs.Cordon("n1", drain=True))
    change(world)
    assert not world.stop_order
    world.protect("pod", "")
    assert world.stop_order == ["pod"]
