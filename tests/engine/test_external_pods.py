"""Pods that something else made."""

import pytest

from tests.harness import SHARED, job, nodes, owns
from tests.hosted import Hosted
from tidecell.messages import inputs
from tidecell.messages.inputs import Cause
from tidecell.messages.reasons import RefusedError

LOBBY = {"deployment": "moba/lobby"}


def test_a_gang_starts_whole_and_each_launch_has_its_pod():
    world = Hosted(nodes(1, gpu=2))
    world.welcome("first", gpu=1)
    world.welcome("gang", gpu=1, replicas=2)
    world.restart()
    assert world.running() == {"first"}
    world.finish("first")
    assert [launch.pod.name for launch in world.alive.values()] == ["gang-main-0", "gang-main-1"]


def test_a_guest_has_waited_since_its_pods_did():
    world = Hosted(nodes(1, gpu=1), now=100.0)
    world.submit_many("job", 2, gpu=1)
    world.welcome("guest", gpu=1, since=50.0)
    world.finish("job0")
    assert world.running() == {"guest"}


def test_a_guest_takes_nobodys_name():
    world = Hosted(nodes(1, gpu=4, labels=SHARED))
    world.deploy("bots", gpu=1)
    world.welcome("bots", gpu=1)
    world.welcome("same", gpu=1)
    world.submit("same", gpu=1)
    assert len(world.alive) == 4


@pytest.mark.parametrize(("tenant", "loans"), [("owner", 0), ("other", 1)])
def test_a_pod_that_runs_already_is_taken_in_where_it_is(tenant, loans):
    world = Hosted(nodes(2, gpu=4), owns("owner", 2))
    world.welcome("pod", gpu=1, tenant=tenant, node="n2", gpus=(3,))
    assert (world.nodes_of("pod"), world.gpus_of("pod"), world.loans("pod")) == (["n2"], [3], loans)


def test_a_cordon_does_not_keep_out_a_pod_that_runs_but_outsiders_gpus_do():
    world = Hosted(nodes(1, gpu=2))
    world.report("n1", "cordoned", gpus=1)
    world.welcome("pod", gpu=1, node="n1")
    with pytest.raises(RefusedError, match="no room left for it"):
        world.welcome("second", gpu=1, node="n1")


def test_a_pod_that_runs_already_is_stopped_before_its_place_is_used():
    world = Hosted(nodes(1, gpu=1), prompt_exits=False)
    world.core.accept(inputs.Apply((world.submission("high", gpu=1, priority="P0"),)), 0.0)
    world.welcome("pod", gpu=1, node="n1")
    assert ([each.job.name for each in world.alive.values()], world.stop_order) == (["pod"],) * 2


def test_a_pod_that_runs_already_comes_before_one_that_is_only_placed():
    world = Hosted(nodes(1, gpu=2), prompt_exits=False)
    world.submit("victim", gpu=1)
    world.submit("whole", gpu=2, priority="P1")
    world.welcome("pod", gpu=1, priority="P0", node="n1", since=-1.0)
    assert world.state("pod") == "running"


def test_a_guest_that_is_disowned_is_not_stopped():
    world = Hosted(nodes(1, gpu=1))
    world.welcome("pod", gpu=1)
    world.submit("job", gpu=1)
    world.disown("pod")
    assert (world.state("pod"), world.running(), world.stop_order) == ("cancelled", {"job"}, [])
    with pytest.raises(RefusedError, match="Tidecell's own"):
        world.disown("job")


@pytest.mark.parametrize(
    ("cause", "code", "state"), [(Cause.REMOVED, None, "succeeded"), (Cause.EXITED, 3, "failed")]
)
def test_a_gang_goes_on_without_a_pod_that_is_removed_or_fails(cause, code, state):
    world = Hosted(nodes(1, gpu=2))
    world.welcome("gang", gpu=1, replicas=2)
    world.exit(world.attempts("gang")[:1], cause, code)
    world.restart()
    assert (world.state("gang"), world.size("gang")) == ("running", 1)
    world.finish("gang")
    assert world.state("gang") == state


def test_a_job_whose_pod_is_removed_starts_again_and_uses_no_retry():
    world = Hosted(nodes(1, gpu=1))
    world.submit("job", gpu=1)
    world.exit(world.attempts("job"), Cause.REMOVED, None)
    assert (world.state("job"), world.record("job").failures) == ("running", 0)


def test_an_evicted_guest_does_not_run_again():
    world = Hosted(nodes(1, gpu=1))
    world.welcome("pod", gpu=1)
    world.submit("high", gpu=1, priority="P0")
    world.finish("high")
    assert (world.stopped(), world.running()) == (["pod"], set())


@pytest.mark.parametrize("service", [None, "lobby"])
def test_a_guest_that_loses_its_place_before_it_is_bound_waits_again(service):
    world = Hosted(nodes(1, gpu=1), prompt_exits=False)
    world.deploy("lobby", gpu=1, adopt=LOBBY)
    world.submit("low", gpu=1, priority="P3")
    world.welcome("pod", gpu=1, service=service)
    world.submit("high", gpu=1, priority="P0")
    world.confirm_exits()
    world.finish("high")
    assert world.running() == {"pod"}


def test_a_binding_that_is_refused_evicts_the_rest_and_blames_no_node():
    world = Hosted(nodes(1, gpu=2))
    for number in range(5):
        world.welcome(f"gang{number}", gpu=1, replicas=2)
        world.exit(world.attempts(f"gang{number}")[:1], Cause.REFUSED, None)
    assert (world.alive, world.record("gang4").reason.code) == ({}, "refused")
    assert world.node("n1").state == "ready"


def test_a_service_has_just_the_pods_of_its_deployment():
    world = Hosted(nodes(1, gpu=4))
    world.deploy("lobby", gpu=1, replicas=1, adopt=LOBBY)
    assert not world.members("lobby")
    world.welcome("old", gpu=1, service="lobby", node="n1")
    world.welcome("new", gpu=1, service="lobby")
    world.restart()
    assert world.ready("lobby") == 2
    world.exit(world.attempts("old"), Cause.REMOVED, None)
    assert (len(world.members("lobby")), world.stop_order) == (1, [])


def test_a_deleted_service_ends_once_its_pods_are_disowned():
    world = Hosted(nodes(1, gpu=2))
    world.deploy("lobby", gpu=1, adopt=LOBBY)
    world.welcome("pod", gpu=1, service="lobby")
    world.tell(inputs.DeleteService(world.service_ids["lobby"]))
    with pytest.raises(RefusedError, match="adopts a Deployment"):
        world.welcome("late", gpu=1, service="lobby")
    world.disown("pod")
    assert (world.core.services(), world.stop_order) == ([], [])


@pytest.mark.parametrize(("scale", "wanted"), [(False, 9), (True, 4)])
def test_the_size_that_is_found_is_bounded_only_if_tidecell_sets_it(scale, wanted):
    world = Hosted(nodes(1, gpu=2))
    world.deploy("lobby", gpu=1, replicas="2..4", autoscale=False, adopt=LOBBY | {"scale": scale})
    world.tell(inputs.Scale(world.service_ids["lobby"], 9, found=True))
    assert world.wanted("lobby") == wanted


def test_a_deployment_is_adopted_once_and_scaled_only_by_leave():
    world = Hosted(nodes(1, gpu=2))
    world.deploy("lobby", gpu=1, adopt=LOBBY)
    with pytest.raises(RefusedError, match="scale: true"):
        world.scale("lobby", 2)
    with pytest.raises(RefusedError, match="has adopted moba/lobby already"):
        world.deploy("other", gpu=1, adopt=LOBBY)
    with pytest.raises(RefusedError, match="cannot change what it adopts"):
        world.deploy("lobby", gpu=1)


def test_a_drain_evicts_a_deployments_pods_one_at_a_time():
    world = Hosted(nodes(2, gpu=2), prompt_exits=False)
    world.deploy("lobby", gpu=1, adopt=LOBBY)
    for name in "ab":
        world.welcome(name, gpu=1, service="lobby", node="n1")
    world.tell(inputs.Cordon("n1", drain=True))
    world.welcome("c", gpu=1, service="lobby")
    assert len(world.stop_order) == 1
    world.confirm_exits()
    assert (sorted(world.stop_order), world.nodes_of("c")) == (["a", "b"], ["n2"])


def test_a_drain_does_not_wait_for_a_pod_of_its_node_to_be_ready():
    world = Hosted(nodes(1, gpu=1))
    world.deploy("lobby", gpu=1, adopt=LOBBY, warmup=3600)
    world.welcome("pod", gpu=1, service="lobby")
    world.tell(inputs.Cordon("n1", drain=True))
    assert world.stop_order == ["pod"]


def test_a_guest_needs_a_pod_for_each_replica():
    with pytest.raises(RefusedError, match="one pod for each replica"):
        Hosted(nodes(1, gpu=2)).tell(inputs.Welcome(job("gang"), {"main": ()}, False, 0.0))
