"""What a gang does when one replica fails or is lost, by that replica's role."""

import pytest

from tests.harness import World, nodes, owns
from tidecell.messages.inputs import Cordon
from tidecell.messages.reasons import RefusedError


def roles(actors=3, leader=True, gpu=1, **actor):
    return {
        "learner": {"resources": {"gpu": gpu}, "leader": leader},
        "actor": {"resources": {"gpu": gpu}, "replicas": actors, **actor},
    }


def alive(world, role="actor"):
    return sorted(each.replica for each in world.alive.values() if each.role == role)


def end(world, index, role="actor", code=1):
    own = (a for a, each in world.alive.items() if (each.role, each.replica) == (role, index))
    world.exit(own, code=code)


def crash_loop(world, index, role="actor"):
    """Returns how long each replacement was put off, until there is none."""
    delays = []
    while index in alive(world, role):
        end(world, index, role)
        began = world.now
        while index not in alive(world, role) and world.now < began + 100:
            world.advance(1)
        delays.append(world.now - began)
    return delays[:-1]


def test_an_actor_is_replaced_alone_in_its_own_place_which_nobody_takes_meanwhile():
    world = World(nodes(1, gpu=4))
    world.submit("rl", roles=roles())
    world.submit("other", gpu=1)
    places, learner = world.gpus_of("rl"), world.replicas("rl")[-1].attempt
    end(world, 1)
    end(world, 1)
    world.restart(twin=True)
    assert (alive(world), world.state("other")) == ([0, 2], "waiting")
    assert world.why("rl").reason.message == "it is running; it is replacing 1 replica"
    end(world, 2)
    assert alive(world) == [0, 2]
    world.advance(1)
    assert (alive(world), world.gpus_of("rl")) == ([0, 1, 2], places)
    assert (learner in world.alive, world.record("rl").failures) == (True, 0)
    end(world, 0, "learner", code=0)
    assert world.state("rl") == "succeeded"


@pytest.mark.parametrize(
    ("gang", "role"),
    [(roles(), "learner"), (roles(leader=False), "actor"), (roles(on_failure="restart"), "actor")],
)
def test_otherwise_a_failure_restarts_the_gang_and_uses_a_retry(gang, role):
    world = World(nodes(1, gpu=4))
    world.submit("rl", roles=gang, retries=1)
    end(world, 0, role)
    assert (world.record("rl").starts, world.record("rl").failures) == (2, 1)
    end(world, 0, role)
    assert world.state("rl") == "failed"


def test_a_crash_loop_backs_off_and_is_given_up_and_the_last_actor_fails_the_job():
    world = World(nodes(1, gpu=3))
    world.submit("rl", roles=roles("1..2"))
    assert crash_loop(world, 1) == [0, 1, 2, 4, 8, 16, 32]
    world.advance(86400)
    assert (alive(world), world.record("rl").starts) == ([0], 1)
    assert "goes on without 1 replica" in world.why("rl").reason.message
    crash_loop(world, 0)
    assert world.record("rl").reason.message == (
        "actor replica 0 exited with code 1, and has failed 8 times in a row"
    )
    assert (world.state("rl"), world.record("rl").exit_code) == ("failed", 1)


def test_an_actor_that_crashes_now_and_then_is_replaced_at_once_for_ever():
    world = World(nodes(1, gpu=4))
    world.submit("rl", roles=roles())
    for _ in range(30):
        world.advance(121)
        end(world, 0)
        assert alive(world) == [0, 1, 2]
    assert world.core.snapshot().histories == {}  # Its node is not to blame.


def test_crashes_do_not_keep_an_elastic_role_from_growing():
    world = World(nodes(1, gpu=4))
    world.submit("other", gpu=1)
    world.submit("rl", roles=roles("1..3"))
    world.advance(3600)
    end(world, 0)
    world.advance(1)
    world.finish("other")
    assert alive(world) == [0, 1, 2]


def test_an_ignored_actor_frees_its_place_and_does_not_come_back():
    world = World(nodes(1, gpu=4))
    world.submit("rl", roles=roles(on_failure="ignore"))
    world.submit("other", gpu=1)
    for index in range(3):
        end(world, index)
    world.restart(twin=True)
    world.advance(86400)
    assert (alive(world), world.running()) == ([], {"rl", "other"})


@pytest.mark.parametrize(
    ("codes", "state"), [((1, 0), "succeeded"), ((0, 1), "succeeded"), ((1, 1), "failed")]
)
def test_with_no_leader_a_job_that_ignores_failures_needs_one_success(codes, state):
    world = World(nodes(1, gpu=4))
    world.submit("j", roles={"actor": roles(2, on_failure="ignore")["actor"]})
    for index, code in enumerate(codes):
        end(world, index, code=code)
    assert world.state("j") == state


def test_with_no_leader_a_job_succeeds_only_once_its_replacements_have():
    world = World(nodes(1, gpu=4))
    world.submit("j", roles={"actor": roles(2, on_failure="replace")["actor"]})
    end(world, 0)
    end(world, 0)
    end(world, 1, code=0)
    assert world.state("j") == "running"
    world.advance(1)
    end(world, 0, code=0)
    assert (world.state("j"), world.record("j").starts) == ("succeeded", 1)


def test_the_actors_of_a_lost_node_move_and_the_learner_goes_on():
    world = World(nodes(3, gpu=2))
    world.submit("rl", roles=roles())
    learner = world.replicas("rl")[-1]
    [lost] = set(world.nodes_of("rl")) - {learner.node}
    world.break_node(lost)
    assert (alive(world), learner.attempt in world.alive) == ([0, 1, 2], True)
    assert (lost in world.nodes_of("rl"), world.record("rl").starts) == (False, 1)


@pytest.mark.parametrize(("policy", "size"), [("replace", 0), ("ignore", 2)])
def test_with_nowhere_to_move_a_gang_holds_nothing_unless_it_can_do_without(policy, size):
    world = World(nodes(2, gpu=2))
    world.submit("rl", roles=roles(on_failure=policy))
    [lost] = set(world.nodes_of("rl")) - {world.replicas("rl")[-1].node}
    world.break_node(lost)
    assert world.size("rl") == size


def test_a_replacement_may_borrow_and_then_the_whole_minimum_is_on_loan():
    world = World(nodes(3, gpu=1), owns("a", 2), owns("b", 1))
    world.submit("rl", roles=roles(1), tenant="a")
    world.break_node(world.nodes_of("rl")[0])
    assert (alive(world), world.record("rl").starts, world.loans("rl") in (0, 2)) == ([0], 1, True)


def test_an_actor_that_fails_on_a_cordoned_node_is_replaced_elsewhere():
    world = World(nodes(3, gpu=1))
    world.submit("rl", roles=roles(1))
    closed = world.nodes_of("rl")[0]
    world.tell(Cordon(closed))
    end(world, 0)
    assert (alive(world), closed in world.nodes_of("rl")) == ([0], False)
    assert world.record("rl").starts == 1


def test_actors_are_added_and_removed_in_place_if_there_is_room():
    world = World(nodes(1, gpu=6))
    world.submit("rl", roles=roles(2))
    world.submit("other", gpu=1)
    world.advance(5)
    assert world.update("rl", role="actor", replicas=4) == []
    assert alive(world) == [0, 1, 2, 3]
    with pytest.raises(RefusedError, match=r"no room for 1 more replica now; with 4\.\.5 it would"):
        world.update("rl", role="actor", replicas=5)
    world.update("rl", role="actor", replicas=1)
    assert (alive(world), world.record("rl").starts) == ([0], 1)


def test_the_start_of_a_replacement_names_its_replica():
    world = World(nodes(1, gpu=4))
    world.submit("rl", roles=roles())
    end(world, 2)
    world.advance(60)
    (replaced,) = world.decisions("replaced")
    assert replaced.reason.message == "actor replica 2 runs again, on n1"
