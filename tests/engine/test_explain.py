"""Rule 13: every wait and refusal has a reason, with numbers."""

import re

import pytest

from tests.harness import Settings, Tenant, World, nodes, owns
from tidecell.messages import inputs
from tidecell.messages.reasons import RefusedError


def test_why_gives_the_cause_the_blockers_the_remedy_and_the_start():
    world = World(nodes(2, gpu=4))
    world.submit("long", gpu=3, time_limit="5h")
    world.submit("short", gpu=2, time_limit="2h")
    world.submit("large", gpu=4)
    why = world.why("large")
    assert why.reason.message.startswith(
        "it needs 4 GPUs, and in pool default the most that one node has free is 2 GPUs"
    )
    assert [(blocker.name, blocker.gpus) for blocker in why.blockers] == [("short", 2)]
    assert (why.remedy.message, why.estimated_start) == ("with gpu: 2 it would start now", 7200)


def test_the_estimate_takes_it_that_a_services_new_replicas_will_answer():
    world = World(nodes(2, gpu=2))
    world.submit("first", gpu=2, priority="P0", time_limit="1h")
    world.submit("second", gpu=2, priority="P0", time_limit="5h")
    world.deploy("chat", gpu=2)
    world.advance(1)
    world.submit("job", gpu=2)
    estimate = world.why("job").estimated_start
    world.advance(6 * 3600)
    assert estimate == world.record("job").started_at == 5 * 3600


def test_in_a_fork_the_estimate_keeps_what_is_held_for_another():
    def full():
        world = World(nodes(1, gpu=4))
        for name, tenant, gpu, hours, pause in [
            ("evicted", "c", 1, 1, 400),
            ("large", "c", 3, 3, 0),
            ("small", "b", 1, 3, 1000),
            ("job", "a", 4, 3, 400),
        ]:
            world.submit(name, tenant=tenant, gpu=gpu, time_limit=hours * 3600, resumable=True)
            world.advance(pause)
        return world

    fork, world = full(), full()
    estimate = fork.core.explain(fork.ids["job"], fork.now, in_a_fork=True).estimated_start
    world.advance(5 * 3600)
    assert estimate == world.record("job").started_at


def test_no_remedy_counts_on_a_turn_at_a_limit_that_the_change_would_forfeit():
    world = World(nodes(2, gpu=4), Tenant(name="c", limit={"gpu": 4}), owns("a", 1), owns("b", 1))
    for name, tenant, gpu in [("older", "c", 4), ("small", "c", 2), ("b", "b", 1), ("a", "a", 1)]:
        world.submit(name, tenant=tenant, gpu=gpu)
        world.advance(1)
    world.submit("job", tenant="c", gpu=3, priority="P3")
    assert world.record("job").first_at_limits == ("c",)
    assert world.why("job").remedy is None
    world.update("job", gpu=1)
    assert "older (c, P2) has waited for the rest first" in world.why("job").reason.message


def test_no_remedy_counts_on_room_under_a_limit_that_an_older_job_has_yet_to_claim():
    world = World(nodes(2, gpu=4), owns("c", 1, limit={"gpu": 6}), owns("a", 1))
    world.submit("owner", tenant="a", gpu=4, priority="P1")
    world.submit("older", tenant="c", gpu=4, replicas="1..3")
    world.advance(1)
    world.submit("pair", tenant="c", gpu=1, replicas=2)
    world.advance(700)
    world.submit("urgent", tenant="c", gpu=1, priority="P1")
    world.advance(700)
    world.submit("job", tenant="c", gpu=1, replicas=2)
    world.advance(700)
    remedy = world.why("job").remedy
    assert not remedy or remedy.facts["field"] != "replicas"
    world.update("job", replicas="1..2")
    assert "older (c, P2) has waited for the rest first" in world.why("job").reason.message


def test_the_estimate_counts_the_jobs_ahead():
    world = World(nodes(1, gpu=4))
    world.submit_many("job", 4, gpu=4, time_limit="1h")
    assert [world.why(f"job{i}").estimated_start for i in (1, 2, 3)] == [3600, 7200, 10800]
    assert world.why("job3").reason.facts["ahead"] == 2


@pytest.mark.parametrize(
    ("asked", "field", "value"),
    [
        ({"gpu": 1, "replicas": 4}, "replicas", "2..4"),
        ({"gpu": 1, "cpu": 60}, "cpu", "32"),
        ({"gpu": 1, "memory": "200Gi"}, "memory", "128Gi"),
        ({"roles": {"all": {"resources": {"gpu": 4}}}}, "priority", "P1"),
    ],
)
def test_the_remedy_really_starts_the_job(asked, field, value):
    world = World(nodes(1, gpu=4))
    world.submit("half", gpu=2)
    world.submit("job", **asked)
    assert world.why("job").remedy.facts == {"field": field, "value": value}
    world.cancel("job")
    world.submit("changed", **asked | {field: value})
    assert world.state("changed") == "running"


def test_a_remedy_counts_on_no_room_that_is_held_for_a_job_ahead():
    world = World(nodes(1, gpu=4), Settings(lending=False))
    world.submit("half", gpu=2, priority="P1")
    world.submit("first", gpu=4)
    world.submit("job", gpu=2)
    assert world.why("job").remedy.facts == {"field": "priority", "value": "P1"}
    world.update("job", priority="P1")
    assert world.state("job") == "running"


def test_why_tells_of_the_last_stop():
    world = World(nodes(1, gpu=4), owns("a", 1))
    world.submit("guest", tenant="b", gpu=4)
    world.submit("owner", tenant="a", gpu=1)
    assert (
        world.why("guest").last_stop.message
        == "its loan was called back for owner (a, P2), which needs 1 GPU"
    )


@pytest.mark.parametrize(
    ("asked", "cause"),
    [
        ({"gpu": 1, "cpu": 65}, "needs 65 CPUs.*is 64 CPUs"),
        ({"gpu": 1, "gpu_memory": "25Gi"}, "needs 25Gi of GPU memory.*is 24Gi"),
        ({"gpu": 1, "gpu_model": "H100"}, "GPU model H100.*the GPUs are T4"),
        ({"gpu": 4, "replicas": 3}, "3 replicas of 4 GPUs.*room for 2"),
        ({"custom": {"fpga": 1}}, "needs 1 fpga.*is 0 fpga"),
        ({"within": "numa"}, "no level 'numa'"),
        ({"selector": {"zone": "x"}}, "no node in pool default has zone=x"),
        ({"datasets": "replays"}, "no Dataset 'replays'"),
        ({"pool": "defualt"}, "did you mean 'default'"),
        ({"tenant": "capped/app", "gpu": 3}, "the limit of capped is 2 GPUs"),
        (
            {"tenant": "capped/app", "priority": "P1"},
            "highest priority that capped/app may use is P2",
        ),
        ({"name": "first"}, "already has an unfinished job named first"),
    ],
)
def test_what_can_never_run_is_refused_with_the_rest_of_its_batch(asked, cause):
    capped = Tenant(name="capped", limit={"gpu": 2}, max_priority="P2")
    world = World(nodes(2, gpu=4, gpu_model="T4"), capped)
    batch = (world.submission("first"), world.submission(**{"name": "second"} | asked))
    with pytest.raises(RefusedError, match=cause):
        world.tell(inputs.Apply(batch))
    assert world.core.snapshot().workloads == []


def test_a_rehearsal_shows_what_would_happen():
    world = World(nodes(1, gpu=4))
    world.submit("training", gpu=4)
    world.advance(10)
    _, events = world.core.rehearse(
        inputs.Apply((world.submission("urgent", gpu=1, priority="P1"),)), world.now
    )
    story = [(event.name, event.kind) for event in events if hasattr(event, "kind")]
    assert story == [("urgent", "submitted"), ("training", "stopped"), ("urgent", "started")]


def test_a_rehearsal_has_the_holds_where_they_are():
    """A core that is built anew would hold the large node, whose time limit is by now nearer."""
    small = nodes(1, gpu=2, cpu=8, name="small", labels={"size": "small"})
    world = World(nodes(1, gpu=4), small, Settings(lending=False))
    world.submit("whole", gpu=4, time_limit="9h")
    world.submit("cpus", cpu=3, selector={"size": "small"})
    world.submit("first", gpu=2)
    world.advance(5 * 3600)
    assert world.node("small1").gpu_held == 2
    _, events = world.core.rehearse(inputs.Apply((world.submission("job", gpu=1),)), world.now)
    assert [each.kind for each in events if hasattr(each, "kind")] == ["submitted"]


@pytest.mark.parametrize(
    ("tenant", "cause"),
    [("guest", "no cells are open to guest"), ("b", "it does not fit in the cells open to b")],
)
def test_a_borrower_is_told_that_it_can_only_borrow_and_who_is_in_the_way(tenant, cause):
    world = World(nodes(3, gpu=4), owns("a", 2), owns("b", 1))
    world.submit("whole", tenant="a", gpu=4)
    world.submit("part", tenant="a", gpu=1)
    world.submit("job", tenant=tenant, gpu=4, replicas=2)
    why = world.why("job")
    assert why.reason.message.startswith(f"it can only borrow, as {cause}. It needs 2 replicas")
    assert [(each.name, each.gpus) for each in why.blockers] == [("part", 1)]


def test_a_job_that_is_stopping_is_told_why_before_why_it_will_wait():
    world = World(nodes(1, gpu=4), prompt_exits=False)
    world.submit("low", gpu=4)
    world.advance(10)
    world.submit("high", gpu=4, priority="P1")
    why = world.why("low")
    assert (why.reason.code, why.last_stop) == ("stopping", None)
    assert re.match(
        r"it is stopping: it gave way to high .*\. After that, it needs 4 GPUs", why.reason.message
    )
    world.confirm_exits()
    why = world.why("low")
    assert (why.reason.code, why.last_stop.message[:11]) == ("no_room", "it gave way")


def test_only_rivals_for_the_same_hardware_are_ahead():
    small, large = nodes(1, gpu=2, gpu_model="T4"), nodes(1, gpu=4, name="h", gpu_model="H100")
    world = World(small, large)
    world.submit("on-t4", gpu=2, gpu_model="T4")
    world.submit("on-h100", gpu=1, gpu_model="H100")
    world.submit("for-t4", gpu=2, gpu_model="T4")
    world.submit_many("for-h100-", 2, gpu=4, gpu_model="H100")
    first, second = (world.why(f"for-h100-{index}").reason for index in (0, 1))
    assert "ahead" not in first.message
    assert first.message.endswith("It is first in line, with 3 GPUs held")
    assert second.facts["ahead"] == 1


def test_a_job_with_a_rival_ahead_is_not_called_first():
    world = World(nodes(1, gpu=4, gpu_model="T4"), nodes(1, gpu=4, name="h", gpu_model="H100"))
    world.submit("on-t4", gpu=3, gpu_model="T4")
    world.submit("on-h100", gpu=2, gpu_model="H100")
    world.submit("for-t4", gpu=4, gpu_model="T4")
    world.submit("for-any", gpu=4)
    message = world.why("for-any").reason.message
    assert message.endswith("1 job is ahead of it. It has 2 GPUs held for it")


def test_a_node_that_it_is_kept_off_is_the_reason_only_if_it_would_start_there():
    world = World(nodes(2, gpu=1))
    world.submit_many("runs", 2, gpu=1)
    world.submit("job", gpu=1)
    world.record("job").kept_off = ((world.nodes_of("runs0")[0], 600.0),)
    world.restart()
    assert world.why("job").reason.code == "no_room"
    world.finish("runs0")
    assert world.why("job").reason.code == "kept_off"


def test_a_borrower_is_told_for_whom_idle_hardware_is_held():
    world = World(nodes(1, gpu=4), owns("a", 1))
    world.submit("small", tenant="b", gpu=1)
    world.submit("large", tenant="c", gpu=4)
    world.advance(5 * 3600)
    world.submit("late", tenant="b", gpu=1)
    why = world.why("late")
    assert (why.reason.code, [each.name for each in why.blockers]) == ("held", ["large"])
    assert "the idle hardware that it could borrow is held for large" in why.reason.message
    assert world.why("large").reason.message.endswith("Other borrowers are kept off 1 node for it")


def test_a_job_that_needs_a_stop_for_fairness_is_told_when_shares_are_next_compared():
    world = World(nodes(1, gpu=2))
    world.submit("firm", tenant="a", gpu=1)
    world.submit("saves", tenant="a", gpu=1)
    world.submit("late", tenant="b", gpu=1)
    world.advance(700)
    world.checkpoint("saves")
    why = world.why("late")
    assert (why.reason.code, why.estimated_start) == ("share_review", 900)
    world.advance(200)
    assert world.running() == {"firm", "late"}
