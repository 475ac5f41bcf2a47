"""Rule 12: cordons, drains and broken hardware."""

import pytest

from tests.harness import World, nodes, owns
from tidecell.messages import inputs
from tidecell.messages.reasons import RefusedError


def test_a_cordon_keeps_new_work_off_and_leaves_the_old():
    world = World(nodes(1, gpu=2))
    world.submit("old", gpu=1)
    world.tell(inputs.Cordon("n1"))
    world.submit("new", gpu=1)
    world.restart()
    assert (world.running(), "n1 (cordoned)" in world.why("new").reason.message) == ({"old"}, True)
    world.tell(inputs.Uncordon("n1"))
    assert world.running() == {"old", "new"}


def test_a_drain_moves_what_may_be_moved():
    world = World(nodes(1, gpu=5))
    world.submit("gold", gpu=1, priority="P0")
    world.submit("silver", gpu=1, replicas="1..2", priority="P1")
    world.submit("bronze", gpu=1)
    world.submit("batch", gpu=1, priority="P3")
    world.apply(nodes(1, gpu=1, name="spare"))
    world.advance(1)
    world.tell(inputs.Cordon("n1", drain=True))
    assert [world.nodes_of(name) for name in world.ids] == [["n1"], ["n1"], ["spare1"], []]


@pytest.mark.parametrize(("replicas", "starts"), [("1..4", 1), ("2..4", 2)])
def test_a_drain_of_its_seats_stops_an_elastic_job_only_if_too_few_loans_are_left(replicas, starts):
    world = World(nodes(3, gpu=3), owns("a", 1), owns("b", 2))
    world.submit("owner", tenant="b", gpu=1, replicas=4)
    world.submit("job", tenant="a", gpu=1, replicas=replicas)
    world.advance(60)
    [seated] = {replica.node for replica in world.replicas("job") if replica.seat}
    world.finish("owner")
    world.tell(inputs.Cordon(seated, drain=True))
    assert seated not in world.nodes_of("job")
    assert (world.state("job"), world.record("job").starts) == ("running", starts)


def test_a_drain_waits_while_evictions_are_paused():
    world = World(nodes(2, gpu=1))
    world.submit("job", gpu=1)
    world.tell(inputs.SetPaused(True), inputs.Cordon("n1", drain=True))
    assert world.nodes_of("job") == ["n1"]
    world.tell(inputs.SetPaused(False))
    assert world.nodes_of("job") == ["n2"]


def test_a_broken_gpu_costs_only_the_job_on_it_and_no_retry():
    world = World(nodes(1, gpu=3))
    world.submit_many("job", 2, gpu=1, priority="P1")
    world.break_node("n1", *world.gpus_of("job0"))
    assert [(world.gpus_of(name), world.record(name).starts) for name in world.ids] == [
        ([2], 2),
        ([1], 1),
    ]


def test_a_quarantined_job_does_not_run_twice_and_an_uncordon_releases_it():
    world = World(nodes(2, gpu=1), prompt_exits=False)
    world.submit("stuck", gpu=1)
    world.tell(inputs.Cordon("n1", drain=True))
    world.advance(3600)
    world.restart()
    assert (world.state("stuck"), world.why("stuck").reason.code) == ("stopping", "quarantined")
    world.tell(inputs.Uncordon("n1"))
    assert (world.state("stuck"), world.node("n1").quarantined_gpus) == ("running", [])


@pytest.mark.parametrize(
    ("message", "cause"),
    [(inputs.Cordon("m1"), "no node 'm1'"), (inputs.SetHealth("n1", True, (2,)), "no GPU 2")],
)
def test_unknown_hardware_is_refused(message, cause):
    with pytest.raises(RefusedError, match=cause):
        World(nodes(1, gpu=2)).tell(message)


def test_a_restart_does_not_change_the_order_in_which_drained_replicas_move():
    world = World(nodes(4, gpu=1))
    world.deploy("bots", gpu=1, replicas=2)
    world.tell(inputs.SetPaused(True), *(inputs.Cordon(name, drain=True) for name in ("n2", "n1")))
    world.restart(twin=True)
    world.tell(inputs.SetPaused(False))
    assert {member.node for member in world.members("bots", "ready")} == {"n3", "n4"}
