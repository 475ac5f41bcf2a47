"""How guests rank among each other, and what keeps one from being disturbed."""

import pytest

from tests.harness import Tenant, nodes, owns
from tests.hosted import Hosted
from tidecell.messages import inputs
from tidecell.messages.guests import PriorityClass
from tidecell.messages.reasons import RefusedError

HOUR = 3600


def of(priority="P2", rank=0, ceiling="P0", **fields):
    own = PriorityClass(priority, rank, **fields)
    return {"priority": max(priority, ceiling), "priority_class": own}


def evicts(claimant, victim, *declarations):
    world = Hosted(nodes(1, gpu=1), *declarations)
    world.welcome("victim", gpu=1, **victim)
    world.restart()
    world.welcome("claimant", gpu=1, **claimant)
    world.advance(24 * HOUR)
    return world.running() == {"claimant"}


@pytest.mark.parametrize(
    "place", [[], [Tenant(name="default", limit={"gpu": 1})], [owns("other", 1)]]
)
def test_a_guest_displaces_just_those_of_a_lower_class(place):
    ladder = [of("P3", -9), of(), of(rank=100), of("P1", 500), of("P0", 5), of("P0", 10**9)]
    for high, claimant in enumerate(ladder):
        for low, victim in enumerate(ladder):
            assert evicts(claimant, victim, *place) == (high > low), (claimant, victim)


def test_a_ceiling_inverts_no_order():
    lowered = of("P0", 1000, ceiling="P2")
    assert not evicts(of("P1"), lowered)
    assert not evicts(of("P0", 1000), lowered)
    assert not evicts(lowered, of("P1"))
    assert evicts(lowered, of("P0", 999, ceiling="P2"))


def test_a_plain_class_is_only_its_priority():
    assert evicts(of("P1", is_plain=True), of(rank=2999))
    assert not evicts(of(rank=2000, is_plain=True), of())
    assert not evicts(of("P0", 10**9), of("P1", is_plain=True))


def test_tidecells_own_work_and_a_guest_compare_by_priority_alone():
    world = Hosted(nodes(1, gpu=2))
    world.submit("own", gpu=1)
    world.welcome("lowered", gpu=1, **of("P0", ceiling="P2"))
    world.welcome("ranked", gpu=1, **of(rank=1000))
    assert world.running() == {"own", "lowered"}
    world.submit("urgent", gpu=2, priority="P1")
    assert world.running() == {"urgent"}


def test_the_lowest_class_is_the_victim_though_it_is_the_largest():
    world = Hosted(nodes(2, gpu=4))
    world.welcome("low", gpu=4, **of(rank=10))
    for name in "abcd":
        world.welcome(name, gpu=1, **of(rank=20))
    world.welcome("high", gpu=1, **of(rank=30))
    assert world.stop_order == ["low"]


def test_the_queue_goes_by_class_however_long_a_lower_one_has_waited():
    world = Hosted(nodes(1, gpu=1))
    world.welcome("first", gpu=1, **of("P0", 10**9))
    order = {"none": of(), "low": of(rank=1), "silver": of("P1"), "top": of("P0", ceiling="P2")}
    for name, fields in order.items():
        world.welcome(name, gpu=1, **fields)
        world.advance(48 * HOUR)
    for ending, name in zip(["first", *reversed(order)], reversed(order), strict=False):
        world.finish(ending)
        assert world.running() == {name}


def test_no_guest_is_stopped_for_fairness():
    world = Hosted(nodes(1, gpu=2), Tenant(name="a"), Tenant(name="b"))
    for name in ("one", "two"):
        world.welcome(name, gpu=1, tenant="a", **of())
    world.submit("late", gpu=1, tenant="b")
    world.advance(24 * HOUR)
    assert world.stop_order == []


def test_a_guest_keeps_its_grace_at_p3():
    world = Hosted(nodes(1, gpu=1), prompt_exits=False)
    world.welcome("pod", gpu=1, grace=600, **of("P3"))
    world.submit("own", gpu=1)
    assert [replica.grace for replica in world.record("pod").replicas] == [600]
    with pytest.raises(RefusedError, match="its grace of 10m"):
        Hosted(nodes(1, gpu=1), owns("a", 1)).welcome("pod", gpu=1, grace=600, **of("P3"))


def test_a_class_that_never_preempts_calls_back_only_other_tenants_loans():
    never = of("P0", preempts=False)
    assert not evicts(never, of("P3"))
    assert not evicts(never, of("P3"), Tenant(name="default", limit={"gpu": 1}))
    assert not evicts(never, of("P3"), owns("other", 1))
    assert evicts(never | {"tenant": "a"}, of("P0", 5), owns("a", 1))


def test_nor_does_it_evict_what_has_backfilled_the_cells_held_for_it():
    world = Hosted(nodes(1, gpu=2))
    world.welcome("first", gpu=1, **of())
    world.welcome("polite", gpu=2, **of(rank=5, preempts=False))
    world.welcome("small", gpu=1, **of())
    world.finish("first")
    assert world.running() == {"small"}
    world.finish("small")
    assert world.running() == {"polite"}


def test_do_not_disrupt_holds_against_priority_and_drains_but_not_against_an_owner():
    world = Hosted(nodes(2, gpu=1), owns("a", 1), owns("b", 1))
    world.undisturbed = {"seated", "lent"}
    for name in ("seated", "lent"):
        world.welcome(name, gpu=1, tenant="b", **of())
    world.submit("urgent", gpu=1, tenant="b", priority="P0")
    world.tell(inputs.Cordon(world.nodes_of("seated")[0], drain=True))
    assert world.stop_order == []
    world.submit("owner", gpu=1, tenant="a")
    assert world.stop_order == ["lent"]


def test_what_could_not_be_called_back_borrows_only_if_it_says_so():
    world = Hosted(nodes(1, gpu=1), owns("a", 1))
    with pytest.raises(RefusedError, match="no loan, as it is glued down"):
        world.welcome("pod", gpu=1, unrecallable="it is glued down")
    world.welcome("pod", gpu=1, unrecallable="it is glued down", borrow=True)
    assert world.loans("pod") == 1
