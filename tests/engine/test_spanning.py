"""Rule 1: a replica may span several smaller cells of one commons, bound on one node."""

import pytest

from tests.harness import SHARED, Settings, World, nodes, owns
from tidecell.engine.placement import spanning
from tidecell.messages.reasons import RefusedError
from tidecell.specs import Tenant

LEVELS = {"switch": 2, "numa": 4}


def halves(cell="gpu", *more, **fields):
    """One machine of eight GPUs, of which red and blue each own four in small cells."""
    count = 4 // LEVELS.get(cell, 1)
    machine = nodes(1, gpu=8, levels=LEVELS, labels=SHARED, **fields)
    return World(machine, owns("red", count, cell), owns("blue", count, cell), *more)


def owns_each(name, **counts):
    return Tenant(name=name, guarantee=[{"cell": c, "count": n} for c, n in counts.items()])


@pytest.mark.parametrize("cell", ["gpu", "switch"])
@pytest.mark.parametrize(
    "asked",
    [
        {"gpu": 4},
        {"gpu": 3, "priority": "P0"},
        {"gpu": 3, "borrow": False},
        {"gpu": 1, "cpu": 32, "priority": "P1"},
        {"gpu": 0.5, "memory": "100Gi"},
        {"cpu": 30},
        {"gpu": 1, "replicas": 4, "within": "node"},
        {"gpu": 2, "replicas": 2, "within": "numa", "priority": "P1"},
    ],
)
def test_small_cells_seat_what_none_of_them_holds(cell, asked):
    world = halves(cell)
    world.submit("loan", tenant="guest", gpu=8)
    world.submit("own", tenant="red", **asked)
    assert (world.state("own"), world.loans("own"), world.stopped()) == ("running", 0, ["loan"])
    world.restart(twin=True)
    world.submit("other", tenant="blue", gpu=4, priority="P0")
    assert (world.loans("own"), world.state("other")) == (0, "running")


def test_the_cards_need_not_be_adjacent():
    world = halves("gpu", Settings(lending=False))
    for i in range(4):
        world.submit(f"red{i}", tenant="red", gpu=1)
        world.submit(f"blue{i}", tenant="blue", gpu=1)
    world.submit("own", tenant="red", gpu=4)
    world.finish("red0", "red1", "red2", "red3")
    assert world.gpus_of("own") == [0, 2, 4, 6]


def test_cells_of_mixed_levels_are_spanned_with_the_least_left_over():
    red = owns_each("red", numa=1, switch=1, gpu=1)
    world = World(nodes(1, gpu=8, levels=LEVELS), red, Settings(lending=False))
    world.submit("five", tenant="red", gpu=5)
    world.submit("two", tenant="red", gpu=2)
    assert (world.gpus_of("five"), world.gpus_of("two")) == ([0, 1, 2, 3, 4], [6, 7])


def test_replicas_share_a_cell_that_neither_fills():
    world = World(nodes(1, gpu=8, levels=LEVELS), owns("red", 3, "switch"))
    world.submit("gang", tenant="red", gpu=3, replicas=2, priority="P0")
    assert (world.state("gang"), len(set(world.gpus_of("gang")))) == ("running", 6)


def test_a_gang_takes_a_large_cell_and_small_ones():
    red = owns_each("red", node=1, gpu=4)
    world = World(nodes(2, gpu=8), red, owns("blue", 4, "gpu"))
    world.submit("gang", tenant="red", gpu=4, replicas=3, priority="P0")
    assert world.state("gang") == "running"


def test_rounding_a_cells_share_down_refuses_nothing():
    world = halves("gpu", cpu=7.91, custom={"fpga": 2})
    for tenant in ("red", "blue"):
        world.submit(tenant, tenant=tenant, gpu=4, custom={"fpga": 1}, priority="P0")
    assert world.running() == {"red", "blue"}


def test_its_own_small_cells_come_before_an_ancestors_large_one():
    world = World(nodes(2, gpu=8), owns("red", 4, "gpu"))
    world.submit("own", tenant="red", gpu=4)
    assert world.replicas("own")[0].seat.commons == "red"


def test_it_spans_the_smallest_level_where_it_calls_back_least():
    world = World(nodes(2, gpu=8, levels=LEVELS), owns("red", 8, "gpu"), owns("blue", 8, "gpu"))
    world.submit("large", tenant="guest", gpu=8)
    world.submit("small", tenant="guest", gpu=1)
    world.submit("own", tenant="red", gpu=4)
    assert (world.gpus_of("own"), world.stopped()) == ([4, 5, 6, 7], [])


def test_spanning_breaks_no_other_guarantee():
    hardware = nodes(2, gpu=8, levels={"switch": 2})
    world = World(hardware, owns("red", 10, "gpu"), owns("blue", 3, "switch"))
    with pytest.raises(RefusedError, match="2 replicas, and there is only ever room for 1"):
        world.submit("odd", tenant="red", gpu=5, replicas=2, priority="P0")


def test_it_waits_for_another_owner_to_leave_a_node_and_says_so():
    world = World(nodes(2, gpu=4), owns("red", 4, "gpu"), owns("blue", 4, "gpu"))
    blue = world.submit_many("blue", 2, tenant="blue", gpu=1, strategy="strict_spread", replicas=2)
    world.submit("own", tenant="red", gpu=4, priority="P0")
    assert "not in cells that can be bound together" in world.why("own").reason.message
    world.finish(*blue)
    assert world.state("own") == "running"


def test_reasons_count_the_cells_together():
    world = halves()
    with pytest.raises(RefusedError, match=r"needs 5 GPUs.*the most that one node has is 4 GPUs"):
        world.submit("large", tenant="red", gpu=5, priority="P1")
    world.submit("small", tenant="red", gpu=1, priority="P1")
    world.submit("own", tenant="red", gpu=4, priority="P1")
    why = world.why("own")
    assert (why.reason.facts["largest"], [each.name for each in why.blockers]) == (3, ["small"])


def test_a_higher_priority_evicts_only_the_small_seats_that_it_needs():
    world = halves("gpu", Settings(lending=False))
    world.submit_many("kept", 2, tenant="red", gpu=1)
    world.submit_many("batch", 2, tenant="red", gpu=1, priority="P3")
    world.submit("own", tenant="red", gpu=3, priority="P1")
    assert (world.running(), len(world.stopped())) == ({"own", "kept0"}, 3)


def test_a_small_claimant_evicts_a_replica_that_spans():
    world = halves("gpu", Settings(lending=False))
    world.submit("wide", tenant="red", gpu=4)
    world.submit("urgent", tenant="red", gpu=1, priority="P1")
    assert world.running() == {"urgent"}
    world.finish("urgent")
    assert world.running() == {"wide"}


def test_a_borrower_takes_such_a_seat_in_place():
    world = halves("switch")
    world.submit("first", tenant="red", gpu=3)
    world.submit("second", tenant="red", gpu=3)
    before = (world.loans("second"), world.replicas("second")[0].attempt)
    world.finish("first")
    assert (before[0], world.loans("second")) == (1, 0)
    world.submit("owner", tenant="blue", gpu=4)
    assert (world.replicas("second")[0].attempt, world.stopped()) == (before[1], [])


def test_an_elastic_job_grows_by_spanning():
    world = halves("gpu", Settings(lending=False))
    world.submit("elastic", tenant="red", gpu=2, replicas="1..4")
    assert world.size("elastic") == 2


def test_a_broken_gpu_is_left_out():
    world = World(nodes(1, gpu=8), owns("red", 7, "gpu"), Settings(lending=False))
    world.submit("own", tenant="red", gpu=7)
    world.break_node("n1", 2)
    world.exit(world.alive, code=1)
    world.submit("next", tenant="red", gpu=7)
    assert world.gpus_of("next") == [0, 1, 3, 4, 5, 6, 7]


def test_a_guarantee_that_changes_its_level_keeps_the_seat_and_a_smaller_one_does_not():
    world = halves()
    world.submit("own", tenant="red", gpu=4)
    world.apply(owns("red", 2, "switch"))
    assert world.loans("own") == 0
    world.apply(owns("red", 1, "switch"))
    assert (world.state("own"), world.loans("own")) == ("running", 1)


def test_a_booking_counts_small_cells_together():
    world = halves()
    world.deploy("lobby", tenant="red", gpu=3, replicas="0..2", capacity=10)
    when = {"start": "+10m", "duration": "1h", "approved": True}
    with pytest.raises(RefusedError, match="is 1 short"):
        world.plan("large", **when, services={"lobby": {"replicas": 2}})
    world.plan("launch", **when, services={"lobby": {"replicas": 1}})
    world.submit("firm", tenant="red", gpu=2, priority="P1")
    assert world.why("firm").reason.code == "booked"


def test_the_whole_cells_that_would_seat_a_workload():
    world = World(nodes(1, gpu=8, levels=LEVELS), owns_each("red", switch=3, gpu=2))
    world.submit("five", tenant="red", gpu=5)
    world.submit("one", tenant="red", gpu=1)
    five, one = map(spanning.parts, world.core._engine.cluster.workloads.values())
    assert ([(r.request.gpu, r.fewest) for r in five.roles], one) == ([(2000, 2), (1000, 1)], None)
