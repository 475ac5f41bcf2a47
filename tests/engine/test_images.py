"""Pinning, pulling and removing images, where Tidecell does that itself."""

import pytest

from tests.harness import World, nodes
from tidecell.messages.inputs import Cause, NodeReport, Pulled
from tidecell.specs import Settings

IN_IMAGE = {"image": "trainer:1", "runtime": "podman"}
OLD, NEW = "trainer@sha256:old", "trainer@sha256:new"
HOUR = 3600


def answer(world, digest=OLD, **failure):
    """The nodes answer every pull so far. `digest` is what the tag stands for."""
    pulls, world.pulls = world.pulls, []
    for each in pulls:
        found = () if failure else (each.pinned or digest, "id", 2**30)
        world.tell(Pulled(each.node, each.reference, *found, **failure))


def images_of(world, name):
    return [launch.image for launch in world.alive.values() if launch.job.name == name]


def test_an_image_is_pulled_before_its_job_takes_gpus_or_evicts_anyone():
    world = World(nodes(1, gpu=4))
    world.submit("low", gpu=4, priority="P2")
    world.submit("job", gpu=4, priority="P1", **IN_IMAGE)
    assert world.running() == {"low"}
    assert world.why("job").reason.message == "it waits for trainer:1 to be pulled to n1"
    world.restart(twin=True)
    assert [each for each in world.core.pending_actions() if each in world.pulls] == world.pulls
    answer(world)
    assert (world.running(), images_of(world, "job")) == ({"job"}, [OLD])


def test_a_kubelet_is_left_to_pull_for_its_pods():
    world = World(nodes(1, gpu=4))
    world.submit("job", gpu=4, image="trainer:1")
    assert (world.state("job"), world.pulls) == ("running", [])


def test_a_job_keeps_its_digest_and_a_later_one_gets_the_moved_tags():
    world = World(nodes(2, gpu=4))
    world.submit("first", gpu=4, **IN_IMAGE)
    answer(world)
    world.advance(1)
    world.submit("second", gpu=1, **IN_IMAGE)
    answer(world, NEW)
    world.restart()
    world.break_node(*world.nodes_of("first"))
    world.finish("second")
    assert [(each.pinned, each.image_id) for each in world.pulls] == [(OLD, "id")]
    answer(world, NEW)
    assert images_of(world, "first") == [OLD]


def test_a_gang_gets_one_digest_though_its_tag_moves_as_its_nodes_pull():
    world = World(nodes(2, gpu=4))
    world.submit("gang", gpu=4, replicas=2, **IN_IMAGE)
    first = world.pulls.pop()
    world.tell(Pulled(first.node, first.reference, OLD, "id"))
    assert len(world.pulls) == 1  # The other node is not asked twice.
    answer(world, NEW)
    assert world.state("gang") == "waiting"
    answer(world, NEW)
    assert images_of(world, "gang") == [OLD, OLD]


def test_an_arrays_jobs_share_one_look_at_the_tag():
    world = World(nodes(1, gpu=1))
    world.submit_array("sweep", "0-2", gpu=1, **IN_IMAGE)
    answer(world)
    for _ in range(3):
        world.advance(1)
        assert [launch.image for launch in world.alive.values()] == [OLD]
        world.exit(list(world.alive))
    assert world.pulls == []


def test_a_node_that_has_the_image_is_preferred():
    world = World(nodes(4, gpu=4))
    fillers = world.submit_many("filler", 3, gpu=4)
    world.submit("first", gpu=4, **IN_IMAGE)
    answer(world)
    warm = world.nodes_of("first")
    world.finish("first", *fillers)
    world.advance(1)
    world.submit("second", gpu=4, **IN_IMAGE)
    answer(world)
    assert world.nodes_of("second") == warm == ["n4"]


def test_a_wrong_name_fails_those_in_line_and_spares_one_that_waits_for_its_builder():
    world = World(nodes(1, gpu=4))
    world.submit("builder", gpu=0)
    world.submit("later", gpu=1, after="builder", **IN_IMAGE)
    typos = world.submit_many("typo", 2, gpu=3, **IN_IMAGE)
    answer(world, fault="manifest unknown")
    assert [world.state(each) for each in typos] == ["failed", "failed"]
    assert world.record(typos[0]).reason.message == "n1 cannot pull trainer:1: manifest unknown"
    world.finish("builder")
    answer(world)
    assert world.state("later") == "running"


def test_a_registry_that_is_down_only_delays_work_and_raises_one_alert():
    world = World(nodes(1, gpu=4))
    world.submit("first", gpu=1, **IN_IMAGE)
    answer(world)
    world.advance(1)
    world.submit("second", gpu=1, **IN_IMAGE)
    for _ in range(2):
        answer(world, fault="connection refused")
        assert "n1 cannot pull trainer:1: connection refused" in world.why("second").reason.message
        world.restart()
        assert world.pulls == []
        world.advance(60)
    answer(world)
    assert (world.state("second"), world.alerts()) == ("running", ["pull_failed"])


def test_work_goes_to_another_node_than_one_without_podman():
    world = World(nodes(2, gpu=4))
    world.submit("job", gpu=4, **IN_IMAGE)
    answer(world, fault="Podman is not installed", is_nodes_fault=True)
    answer(world)
    assert world.nodes_of("job") == ["n2"]


def test_only_gpu_work_in_an_image_keeps_off_a_node_that_cannot_give_it_gpus():
    world = World(nodes(2, gpu=4))
    world.tell(NodeReport("n1", image_gpus_fault="install the toolkit"))
    for name in ("first", "second"):
        world.submit(name, gpu=4, **IN_IMAGE)
        answer(world)
    assert (world.nodes_of("first"), world.state("second")) == (["n2"], "waiting")
    world.restart()
    assert "n1 cannot give an image its GPUs: install the" in world.why("second").reason.message
    world.submit("plain", gpu=4)
    assert world.nodes_of("plain") == ["n1"]
    world.finish("plain")
    world.submit("cpu", gpu=0, cpu=1, **IN_IMAGE)  # The first has all the CPUs of n2.
    answer(world)
    assert world.nodes_of("cpu") == ["n1"]
    world.finish("cpu")
    world.tell(NodeReport("n1"))
    assert world.nodes_of("second") == ["n1"]


def test_an_image_that_has_gone_from_its_node_is_pulled_again_at_no_retry():
    world = World(nodes(1, gpu=4))
    world.submit("job", gpu=4, priority="P3", **IN_IMAGE)
    answer(world)
    world.exit(list(world.alive), Cause.NO_IMAGE, 126)
    assert [each.pinned for each in world.pulls] == [OLD]
    answer(world)
    assert (world.state("job"), world.record("job").failures) == ("running", 0)


def test_an_image_is_removed_once_it_has_been_unused_for_long():
    world = World(nodes(1, gpu=4), Settings(keep_images="5h"))
    world.submit("job", gpu=4, **IN_IMAGE)
    answer(world)
    world.hold("job")
    world.advance(20 * HOUR)
    world.cancel("job")
    world.advance(5 * HOUR)
    world.restart()
    assert world.removed_images == []
    world.advance(HOUR)
    assert (world.removed_images, world.core.next_timer()) == ([("n1", OLD)], None)


def test_a_service_keeps_its_digest_at_no_replicas_until_its_next_revision():
    world = World(nodes(1, gpu=4), Settings(keep_images="1h"))
    fields = {"gpu": 1, "replicas": "0..2", "autoscale": False} | IN_IMAGE
    world.deploy("bots", **fields)
    for replicas in (1, 0, 1):
        world.advance(5 * HOUR)
        world.scale("bots", replicas)
        answer(world, OLD if world.now < 6 * HOUR else NEW)
    assert (images_of(world, "bots"), world.removed_images) == ([OLD], [])
    world.deploy("bots", version="v2", **fields)
    answer(world, NEW)
    world.advance(5 * HOUR)
    assert (images_of(world, "bots"), world.removed_images) == ([NEW], [("n1", OLD)])


@pytest.mark.parametrize("restarts", [False, True])
def test_an_image_is_pulled_ahead_of_an_event(restarts):
    world = World(nodes(3, gpu=4), nodes(1, gpu=0, name="cpu"))
    world.deploy("bots", gpu=4, tier="gold", replicas="1..3", autoscale=False, **IN_IMAGE)
    answer(world)
    when = {"start": "+5h", "duration": "2h", "lead": "1h"}
    world.plan("battle", **when, services={"bots": {"replicas": 3}}, approved=True)
    world.advance(3.4 * HOUR)
    assert world.pulls == []
    if restarts:
        world.restart()
    world.advance(0.2 * HOUR)
    assert [(each.node, each.pinned) for each in world.pulls] == [("n2", OLD), ("n3", OLD)]
    answer(world)
    world.advance(0.5 * HOUR)
    assert (images_of(world, "bots"), world.pulls) == ([OLD] * 3, [])
