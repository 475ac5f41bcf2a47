"""What other schedulers use of a node, and the states that a platform reports."""

import pytest

from tests.harness import Tenant, nodes, owns
from tests.hosted import Hosted
from tidecell.messages import inputs
from tidecell.messages.signals import GpuSignals, NodeSignals

CPU = 1000


def test_outsiders_gpus_are_not_booked_until_they_leave():
    world = Hosted(nodes(1, gpu=4))
    world.report("n1", gpus=3)
    world.submit_many("job", 2, gpu=1)
    assert (world.running(), len(world.node("n1").outside_gpus)) == ({"job0"}, 3)
    assert "outsiders' GPU" in world.why("job1").reason.message
    world.report("n1", gpus=2)
    assert world.running() == {"job0", "job1"}


@pytest.mark.parametrize("tenant", ["owner", "other"])
@pytest.mark.parametrize("used", [{"cpu": 60 * CPU}, {"memory": 250 * 2**30}, {"pods": 10}])
def test_outsiders_amounts_are_not_booked_until_they_leave(tenant, used):
    world = Hosted(nodes(1, gpu=4, custom={"pods": 10}), owns("owner", 1))
    world.report("n1", **used)
    world.restart()
    world.submit("job", gpu=1, tenant=tenant)
    assert "Other schedulers' pods use part of 1 node" in world.why("job").reason.message
    world.report("n1")
    assert world.state("job") == "running"


def test_a_cell_is_bound_where_outsiders_use_least():
    world = Hosted(nodes(3, gpu=4), owns("a", 1))
    for node, cpu in (("n1", 30), ("n2", 1), ("n3", 20)):
        world.report(node, cpu=cpu * CPU)
    world.submit("job", gpu=1, tenant="a")
    assert world.nodes_of("job") == ["n2"]


def test_a_gang_spreads_over_cells_that_outsiders_have_made_too_small():
    world = Hosted(nodes(2, gpu=4))
    for node in ("n1", "n2"):
        world.report(node, cpu=CPU)
    world.submit("job", gpu=1, replicas=4, priority="P1")
    assert sorted(world.nodes_of("job")) == ["n1", "n1", "n1", "n2"]


def test_a_free_cell_that_outsiders_fill_does_not_keep_priority_from_evicting():
    world = Hosted(nodes(2, gpu=1))
    world.report("n2", cpu=CPU)
    world.submit("low", gpu=1)
    world.submit("high", gpu=1, priority="P0")
    assert world.running() == {"high"}


def test_small_cells_on_one_node_share_what_outsiders_leave():
    world = Hosted(nodes(1, gpu=4), owns("a", 2, "gpu"), owns("b", 2, "gpu"))
    world.report("n1", cpu=20 * CPU)
    world.submit("first", gpu=1, replicas=2, tenant="a", priority="P0")
    world.submit("second", gpu=1, tenant="b", priority="P0")
    assert world.running() == {"first"}
    world.finish("first")
    assert world.running() == {"second"}


@pytest.mark.parametrize("used", [{"gpus": 1}, {"cpu": CPU}])
def test_an_alert_names_the_guarantee_that_outsiders_break_once(used):
    world = Hosted(nodes(2, gpu=2), owns("a", 1))
    world.report("n1", **used)
    assert not world.alerts()
    world.report("n2", **used)
    world.apply(Tenant(name="more"))
    assert world.alerts() == ["guarantee_short"]


@pytest.mark.parametrize("used", [{"gpus": 2}, {"cpu": 32 * CPU}])
def test_what_frees_on_an_overdrawn_node_goes_to_the_outsiders_first(used):
    world = Hosted(nodes(1, gpu=4))
    world.submit_many("old", 4, gpu=1)
    world.report("n1", **used)
    world.submit("new", gpu=1)
    assert "others use more than is free" in world.why("new").reason.message
    world.restart()
    world.finish("old0", "old1")
    assert world.state("new") == "waiting"
    world.finish("old2")
    assert world.running() == {"old3", "new"}


@pytest.mark.parametrize("used", [{"gpus": 1}, {"cpu": CPU}])
def test_a_place_that_outsiders_take_before_the_launch_is_given_up(used):
    world = Hosted(nodes(1, gpu=1), prompt_exits=False)
    world.submit("victim", gpu=1)
    world.submit("job", gpu=1, priority="P0")
    world.report("n1", **used)
    world.confirm_exits()
    assert world.state("job") == "waiting"


def test_outsiders_get_another_gpu_if_theirs_is_quarantined():
    world = Hosted(nodes(1, gpu=2), prompt_exits=False)
    world.submit_many("job", 2, gpu=1)
    world.cancel("job0")
    world.report("n1", gpus=1)
    world.advance(3600)
    world.finish("job1")
    assert world.node("n1").outside_gpus == [1]


@pytest.mark.parametrize(("reported", "measured"), [(1, 0), (0, 2**34)])
def test_reports_and_signals_do_not_undo_each_other(reported, measured):
    world = Hosted(nodes(1, gpu=1))
    world.report("n1", gpus=reported)
    world.tell(NodeSignals("n1", gpus=[GpuSignals(0, outside_memory=measured)]))
    assert world.node("n1").outside_gpus == [0]
    world.report("n1", gpus=reported, cpu=CPU)
    assert world.node("n1").outside_gpus == [0]


@pytest.mark.parametrize("state", ["cordoned", "unready"])
def test_nothing_new_starts_on_a_node_that_is_not_ready(state):
    world = Hosted(nodes(1, gpu=2))
    world.submit("old", gpu=1)
    world.report("n1", state)
    world.tell(inputs.Uncordon("n1"))
    world.submit("new", gpu=1)
    world.restart()
    assert (world.running(), world.node("n1").state) == ({"old"}, state)
    world.report("n1")
    assert world.running() == {"old", "new"}


def test_the_work_of_a_lost_node_starts_elsewhere_and_uses_no_retry():
    world = Hosted(nodes(2, gpu=1), prompt_exits=False)
    world.submit("job", gpu=1)
    world.report("n1", "lost")
    assert (world.nodes_of("job"), world.record("job").failures) == (["n2"], 0)
    assert (world.state("job"), world.alerts()) == ("running", ["lost"])


def test_a_report_that_takes_booked_seats_raises_an_alert():
    world = Hosted(nodes(2, gpu=1))
    world.deploy("bots", gpu=1, reserve=2)
    world.report("n2", "unready")
    assert "booking_shortfall" in world.alerts()
