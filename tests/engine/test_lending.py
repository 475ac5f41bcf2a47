"""Rule 3: what is idle is lent, and comes back with the least harm."""

import pytest

from tests.harness import Settings, World, nodes, owns


def two_tenants(*more, **options):
    return World(nodes(2, gpu=4), owns("a", 1), owns("b", 1), *more, **options)


def test_a_borrower_is_stopped_for_the_owner_and_resumes():
    world = two_tenants()
    world.submit_many("job", 2, tenant="a", gpu=4)
    world.advance(10)
    world.submit("owner", tenant="b", gpu=1, priority="P3")
    assert (world.stopped(), world.record("job1").reason.code) == (["job1"], "call_back")
    world.finish("owner")
    assert (world.state("job1"), world.record("job1").failures) == ("running", 0)


def test_the_owner_launches_only_once_the_borrower_has_exited():
    world = two_tenants(Settings(max_loan_grace=10), prompt_exits=False)
    world.submit_many("job", 2, tenant="a", gpu=4, grace="1h", borrow=True)
    world.submit("owner", tenant="b", gpu=4)
    assert [stop.grace for stop in world.stopping.values()] == [10]
    assert (world.state("owner"), world.why("owner").estimated_start) == ("starting", 10)
    world.confirm_exits()
    assert world.state("owner") == "running"


def test_a_borrower_takes_a_seat_in_place():
    world = two_tenants()
    world.submit_many("job", 2, tenant="a", gpu=4)
    before = world.replicas("job1")[0].attempt
    world.finish("job0")
    world.submit("owner", tenant="b", gpu=4)
    assert (world.loans("job1"), world.replicas("job1")[0].attempt) == (0, before)
    assert (world.state("owner"), world.stopped()) == ("running", [])


def test_a_gangs_minimum_is_seated_whole_or_not_at_all():
    world = World(nodes(4, gpu=4), owns("a", 2), owns("b", 2))
    world.submit_many("first", 2, tenant="a", gpu=4)
    world.submit("gang", tenant="a", gpu=4, replicas=2)
    world.finish("first0")
    assert world.loans("gang") == 2
    world.finish("first1")
    assert world.loans("gang") == 0


def test_gold_and_silver_minimums_and_those_that_opt_out_never_borrow():
    world = two_tenants()
    world.submit("full", tenant="a", gpu=4, priority="P0")
    world.submit("gold", tenant="a", gpu=1, priority="P0")
    world.submit("silver", tenant="a", gpu=1, priority="P1")
    world.submit("careful", tenant="a", gpu=1, borrow=False)
    assert world.running() == {"full"}


def test_an_owner_binds_an_idle_node_before_a_borrowed_one():
    world = World(nodes(3, gpu=4), owns("a", 2), owns("b", 1))
    world.submit_many("guest", 5, tenant="c", gpu=1)
    world.submit("first", tenant="a", gpu=4)
    assert world.stopped() == []
    world.submit("second", tenant="a", gpu=4)
    assert world.stopped() == ["guest4"]


def test_a_borrower_avoids_the_rest_of_a_cell_that_its_owner_is_filling():
    world = two_tenants()
    world.submit("owner", tenant="a", gpu=1)
    world.submit("guest", tenant="c", gpu=1)
    assert world.nodes_of("guest") != world.nodes_of("owner")


def test_a_borrower_displaces_only_a_lower_rank():
    world = two_tenants()
    world.submit("batch", tenant="c", gpu=4, priority="P3")
    world.submit("training", tenant="c", gpu=4)
    world.advance(10)
    world.submit_many("more", 2, tenant="d", gpu=4)
    assert (world.running(), world.state("batch")) == ({"training", "more0"}, "cancelled")


def test_a_job_that_ends_just_as_it_is_called_back_does_not_run_again():
    world = two_tenants(prompt_exits=False)
    world.submit_many("job", 2, tenant="a", gpu=4)
    world.advance(10)
    world.submit("owner", tenant="b", gpu=4)
    world.finish("job1")
    assert (world.state("job1"), world.state("owner")) == ("succeeded", "running")


@pytest.mark.parametrize(("gpu", "wait"), [(1, 600), (3, 1800), (8, 3000)])
def test_a_borrower_waits_longer_the_more_equals_it_would_stop(gpu, wait):
    world = World(nodes(2, gpu=8), owns("away", 2), Settings(promote_after=3000))
    world.submit_many("small", 16, tenant="a", gpu=1, resumable=True)
    world.submit("late", tenant="b", gpu=gpu)
    world.advance(wait - 1)
    assert world.stopped() == []
    world.advance(1)
    assert (world.state("late"), len(world.stopped())) == ("running", gpu)
