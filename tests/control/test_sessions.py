"""Places for sessions, and what a replica with one is spared."""

from collections import Counter
from itertools import count

import pytest
from pydantic import ValidationError

from tests.harness import SHARED, World, nodes, owns, service
from tidecell.messages import inputs
from tidecell.messages.actions import Stop
from tidecell.messages.reasons import RefusedError

_ids = count()


def start(world, length=None, name="match"):
    id_, service_id = f"s{next(_ids)}", world.service_ids[name]
    world.tell(inputs.StartSession(service_id, id_, length))
    return world.core.sessions(service_id, id_)[0]


def end(world, *sessions, name="match"):
    world.tell(*(inputs.EndSession(world.service_ids[name], each.id) for each in sessions))


def refusal(world, length=None):
    with pytest.raises(RefusedError) as raised:
        start(world, length)
    return raised.value.reason


def held(world):
    return world.core.sessions(world.service_ids["match"])


def states(world):
    return [each.state for each in world.members("match")]


def test_sessions_are_packed_and_no_place_is_given_twice_even_across_a_restart():
    world = World(nodes(1, gpu=4))
    world.deploy("match", gpu=1, replicas=3, sessions={"per_replica": 2})
    first = [start(world) for _ in range(3)]
    world.restart()
    assert held(world) == sorted(first, key=lambda each: each.id)
    later = [start(world) for _ in range(3)]
    assert [each.replica for each in first + later] == [0, 0, 1, 1, 2, 2]
    assert refusal(world).message == "default/match has no free place in its 3 replicas: 3 full"
    end(world, first[0], first[1], later[2])
    assert start(world).replica == 2


def test_a_repeated_start_takes_no_second_place():
    world = World(nodes(1, gpu=2))
    world.deploy("match", gpu=1, replicas=2, sessions={})
    session = start(world)
    world.tell(inputs.StartSession(world.service_ids["match"], session.id))
    assert held(world) == [session]


def test_what_cannot_be_started_or_ended_is_refused():
    world = World(nodes(1, gpu=2))
    world.deploy("match", gpu=1, warmup=5)
    assert refusal(world).code == "no_sessions"
    world.deploy("match", gpu=1, warmup=5, sessions={"max_length": 10})
    assert refusal(world).facts["unready"] == 1
    world.advance(5)
    assert refusal(world, length=11).code == "out_of_range"
    end(world, session := start(world))
    with pytest.raises(RefusedError, match="there is no session"):
        end(world, session)


@pytest.mark.parametrize("busy", [0, 1])
def test_a_scale_down_takes_the_empty_replica(busy):
    world = World(nodes(1, gpu=2))
    world.deploy("match", gpu=1, replicas=2, sessions={})
    both = start(world), start(world)
    end(world, both[1 - busy])
    world.scale("match", 1)
    assert list(world.alive) == [both[busy].attempt]


@pytest.mark.parametrize("figure", ["load", "in_flight"])
@pytest.mark.parametrize("busy", [0, 1])
def test_a_scale_down_takes_the_idlest_replica_of_a_service_without_sessions(figure, busy):
    world = World(nodes(1, gpu=2))
    world.deploy("match", gpu=1, replicas=2)
    world.sample("match", 1, each=lambda member: {figure: float(member.replica == busy)})
    world.scale("match", 1)
    assert [each.replica for each in world.members("match")] == [busy]


def test_a_surplus_replica_takes_no_more_sessions_and_stops_after_its_last():
    world = World(nodes(1, gpu=2))
    world.deploy("match", gpu=1, replicas=2, sessions={"per_replica": 2})
    *_, lone = (start(world) for _ in range(3))
    world.scale("match", 1)
    world.restart(twin=True)
    assert (states(world), refusal(world).facts["closing"]) == (["ready", "closing"], 1)
    assert "1 will stop once their sessions have ended" in world.why("match").reason.message
    world.scale("match", 2)
    assert states(world) == ["ready", "ready"]
    world.scale("match", 1)
    end(world, lone)
    assert states(world) == ["ready"]


def test_max_length_ends_a_session_also_after_a_restart():
    world = World(nodes(1, gpu=1))
    world.deploy("match", gpu=1, sessions={"max_length": 100})
    session = start(world)
    world.scale("match", 0)
    world.restart()
    world.advance(99)
    assert (held(world), states(world)) == ([session], ["closing"])
    world.advance(1)
    assert (held(world), world.alive) == ([], {})


def test_a_rollout_completes_around_a_session():
    world = World(nodes(1, gpu=4))
    world.deploy("match", gpu=1, replicas=2, sessions={"per_replica": 2}, version="v1")
    old = start(world)
    world.deploy("match", gpu=1, replicas=2, sessions={"per_replica": 2}, version="v2")
    world.advance(600)
    versions = Counter((each.version, each.state) for each in world.members("match"))
    assert versions == {("v1", "closing"): 1, ("v2", "ready"): 2}
    assert start(world).attempt != old.attempt
    end(world, old)
    assert [each.version for each in world.members("match")] == ["v2", "v2"]


def test_a_drain_waits_for_a_session_and_new_ones_go_elsewhere():
    world = World(nodes(2, gpu=1))
    world.deploy("match", gpu=1, sessions={"per_replica": 2})
    session, node = start(world), world.members("match")[0].node
    world.tell(inputs.Cordon(node, drain=True))
    world.restart(twin=True)
    world.advance(600)
    assert states(world) == ["closing", "ready"]
    assert start(world).replica == 1
    end(world, session)
    assert [each.node == node for each in world.members("match")] == [False]


def test_a_replica_with_a_session_is_not_stopped_for_fairness_until_it_ends():
    world = World(nodes(1, gpu=2, labels=SHARED))
    world.deploy("match", tenant="a", gpu=1, replicas=2, sessions={"max_length": "1d"})
    sessions = start(world), start(world)
    world.submit("job", tenant="b", gpu=1)
    world.advance(7200)
    assert (states(world), world.state("job")) == (["ready", "ready"], "waiting")
    end(world, sessions[0])
    assert (world.state("job"), held(world)) == ("running", [sessions[1]])


def borrower(**fields):
    world = World(nodes(1, gpu=2, labels=SHARED), owns("owner", 1), prompt_exits=False)
    world.deploy("match", tenant="guest", gpu=1, replicas=2, **fields)
    return world


def test_a_loan_takes_only_sessions_that_end_within_its_grace():
    world = borrower(borrow=True, grace="10m", sessions={"max_length": "10m"})
    assert refusal(world).facts["loans"] == 2
    assert refusal(world, length=121).facts["loans"] == 2
    assert start(world, length=120).ends_at == 120


def test_a_service_whose_sessions_outlast_its_grace_borrows_only_if_it_says_so():
    with pytest.raises(RefusedError, match=r"can never run.*max_length of 31s is longer than its"):
        borrower(sessions={"max_length": 31})
    assert borrower(sessions={"max_length": 30}).ready("match") == 2


def test_a_replica_that_waits_beside_idle_hardware_says_that_its_sessions_are_too_long():
    world = World(nodes(2, gpu=1), owns("a", 1), owns("b", 1))
    world.deploy("lobby", tenant="a", gpu=1)
    world.deploy("match", tenant="a", gpu=1, sessions={})
    assert "It takes no loan, as its sessions' max_length of 1h" in str(world.why("match"))


def test_a_call_back_takes_the_empty_loan_and_signals_the_other_after_its_session():
    world = borrower(grace=60, sessions={"max_length": 60})
    first, session = start(world), start(world)
    end(world, first)
    world.submit("one", tenant="owner", gpu=1)
    assert list(world.stopping) == [first.attempt]
    world.confirm_exits()
    world.submit("two", tenant="owner", gpu=1)
    world.advance(20)
    world.restart()
    assert not [each for each in world.core.pending_actions() if isinstance(each, Stop)]
    assert (world.stopping, held(world)) == ({}, [session])
    end(world, session)
    assert world.stopping[session.attempt].grace == 40
    world.confirm_exits()
    assert world.state("two") == "running"


def test_a_higher_tier_waits_for_a_session_until_its_max_length():
    world = World(nodes(1, gpu=1))
    world.deploy("match", gpu=1, sessions={})
    session = start(world)
    world.deploy("gold", gpu=1, tier="gold")
    world.advance(3599)
    assert (list(world.alive), world.alerts()) == ([session.attempt], [])
    world.advance(1)
    assert world.ready("gold") == 1


def test_a_replica_that_exits_after_its_match_has_not_crashed():
    world = World(nodes(1, gpu=1))
    world.deploy("match", gpu=1, sessions={})
    for _ in range(6):
        world.advance(1)
        world.exit([start(world).attempt])
    assert (held(world), world.alerts(), world.decisions("replica_lost")) == ([], [], [])
    world.exit([start(world).attempt], code=1)
    assert "1 session ended with it" in world.decisions("replica_lost")[0].reason.message


def test_deleting_a_service_ends_its_sessions():
    world = borrower(grace=60, sessions={"max_length": 60})
    start(world), start(world)
    world.submit("owner", tenant="owner", gpu=1)
    world.tell(inputs.DeleteService(world.service_ids["match"]))
    assert len(world.stopping) == 2


def test_spares_follow_the_sessions_at_once_and_go_after_shrink_after():
    world = World(nodes(1, gpu=8, speed=2))
    world.deploy("match", gpu=1, replicas="0..5", sessions={"per_replica": 2, "spare": 2})
    sizes, sessions = [world.wanted("match")], []
    for _ in range(8):
        sessions.append(start(world))
        sizes.append(world.wanted("match"))
    assert sizes == [2, 3, 3, 4, 4, 5, 5, 5, 5]
    world.load("match", 8, seconds=30)
    end(world, *sessions)
    world.load("match", 0, seconds=200)
    assert world.wanted("match") == 5
    world.load("match", 0, seconds=3600)
    assert world.wanted("match") == 2


def test_spares_are_warm_ahead_of_the_forecast():
    from tidecell.control import learn_from

    fields = {"replicas": "0..40", "warmup": "10m", "sessions": {"per_replica": 2, "spare": 3}}
    day, world = 86400, World(nodes(5, gpu=8), now=14 * 86400 + 11 * 3600)
    world.deploy("match", gpu=1, **fields)
    tide = [(t, 40 * (12 <= t % day / 3600 < 18)) for t in range(0, int(world.now), 60)]
    state = learn_from(tide, service("match", **fields))
    world.tell(inputs.Trained(world.service_ids["match"], state))
    world.load("match", 0, seconds=3600, every=60)
    assert world.ready("match") >= 40 / 2 + 3


def test_a_metric_named_sessions_is_still_a_metric():
    with pytest.raises(ValidationError, match="needs `metrics`"):
        service("match", scale_on="sessions")
