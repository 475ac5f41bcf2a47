"""Restarts and changes of configuration disturb nothing, and most changes need no rebuild."""

from itertools import count

import pytest

from tests.harness import Dataset, Nodes, Pool, Tenant, World, nodes, owns, service
from tidecell.messages import inputs
from tidecell.messages.reasons import RefusedError
from tidecell.messages.records import Learned
from tidecell.specs import Event


def served_lately():
    """B runs seven jobs. A has waited for 690 s, and got a seat 100 s ago."""
    world = World(nodes(1, 8), nodes(1, 1, name="other", pool="other"))
    world.submit_many("b", 8, tenant="b", gpu=1, resumable=True)
    world.submit_many("a", 8, tenant="a", gpu=1)
    world.advance(590)
    world.finish("b0")
    world.advance(100)
    return world


def crash(world):
    world.core.learned = Learned  # Nothing that was learned had been stored.
    world.restart()


@pytest.mark.parametrize(
    "change",
    [
        lambda world: world.deploy("chat", tenant="c", pool="other", gpu=1),
        lambda world: world.apply(Tenant(name="c")),
        lambda world: (world.finish("a0"), world.restart()),
        World.restart,
        crash,
    ],
)
def test_a_queue_that_was_served_lately_stops_nobody_after_a_change(change):
    world = served_lately()
    change(world)
    assert world.stopped() == []
    world.advance(600)
    assert world.stopped()


@pytest.mark.parametrize("refused", ["job", "service", "event", "job beside a service"])
def test_a_refusal_changes_nothing(refused):
    world = World(nodes(1, 8), owns("a", 1))
    world.deploy("chat", tenant="a", gpu=1)
    before = world.core.snapshot(), world.core.tenants(), world.core.learned()
    changed = inputs.Deployment(1, service("chat", tenant="a", gpu=2, replicas=3))
    new = inputs.Deployment(7, service("new", tenant="typo/oops", gpu=1))
    too_large = (world.submission("large", tenant="typo/oops", gpu=9),)
    unknown = Event(name="e", start="+1h", duration="1h", services={"nobody": {"replicas": 1}})
    message = {
        "job": inputs.Apply(too_large),
        "service": inputs.Apply(deployments=(inputs.Deployment(7, service("s", gpu=9)),)),
        "event": inputs.Apply(deployments=(changed, new), events=(unknown,)),
        "job beside a service": inputs.Apply(too_large, deployments=(changed, new)),
    }[refused]
    with pytest.raises(RefusedError):
        world.core.accept(message, world.now)
    assert world.core.decide(world.now) == ([], [])
    assert (world.core.snapshot(), world.core.tenants(), world.core.learned()) == before
    assert world.core.take_changes().services == []


def test_a_service_an_event_a_node_and_a_tenant_rewrite_no_running_job():
    world = World(nodes(2, 8), owns("a", 1))
    world.submit_many("j", 12, tenant="a", gpu=1)
    stored, engine = dict(world.records), world.core._engine
    world.deploy("chat", gpu=1, replicas="1..2", autoscale=False)
    world.plan("launch", start="+1h", duration="1h", services={"chat": {"replicas": 2}})
    world.apply(Nodes(names="n3", type="n"))
    assert world.core._engine is engine
    world.apply(Tenant(name="b"))
    assert all(world.records[id_] is record for id_, record in stored.items())


def test_a_node_that_joins_is_used_and_raises_its_pools_ceiling():
    world = World(nodes(2, 8), owns("a", 1), Pool(name="default", offline_ceiling=0.5))
    world.submit_many("j", 16, gpu=1, cpu=1, memory="1Gi")
    assert len(world.running()) == 8
    world.apply(Nodes(names="n3", type="n"))
    assert len(world.running()) == 12
    assert list(world.stored.configuration.nodes) == ["n1", "n2", "n3"]


def test_a_gang_that_succeeds_as_it_is_stopped_does_not_run_again_after_a_restart():
    world = World(nodes(1, 2), prompt_exits=False)
    world.submit("gang", gpu=1, replicas=2)
    world.advance(10)
    world.submit("urgent", gpu=2, priority="P1")
    world.restart()
    world.finish("gang")
    assert world.state("gang") == "succeeded"


def test_a_failed_fetch_is_tried_again_when_its_node_is_uncordoned_and_not_at_a_restart():
    world = World(nodes(1, 8), Dataset(name="replays", size="1Gi", fetch="true"))
    world.submit("first", gpu=1, datasets="replays")
    world.tell(inputs.Fetched(*world.fetches.pop(), succeeded=False))
    world.restart()
    world.submit("second", gpu=1, datasets="replays")
    assert (world.running(), world.fetches) == ({"first", "second"}, [])
    world.tell(inputs.Uncordon("n1"))
    world.submit("third", gpu=1, datasets="replays")
    assert world.fetches == [("n1", "replays")]


def test_a_change_to_a_service_is_judged_by_what_its_bookings_lack_now():
    world, sizes = World(nodes(2, 4)), {"tier": "gold", "replicas": "1..8", "autoscale": False}
    world.deploy("chat", gpu=1, **sizes)
    when = {"start": "+1h", "duration": "1h", "approved": True}
    world.plan("launch", **when, services={"chat": {"replicas": 6}})
    world.tell(inputs.Cordon("n2"))
    world.tell(inputs.Uncordon("n2"))
    with pytest.raises(RefusedError, match="would be short of 2 seats"):
        world.deploy("chat", gpu=2, **sizes)


def test_a_rebuild_in_steps_misses_nothing_that_is_submitted_or_cancelled_between_them():
    for steps_before in count():
        world = World(nodes(1, 2), owns("a", 1), prompt_exits=False)
        for name in ("runs", "stays", "waits"):
            world.submit(name, tenant="a", gpu=1)
        world.submit("follows", tenant="a", after=["waits"])
        wanted = world.core.configuration.applying([Tenant(name="b")])
        step = world.core.begin_rebuild(wanted)
        has_more = all(step() for _ in range(steps_before))
        world.cancel("runs")
        world.cancel("waits")
        world.core.accept(inputs.Apply((world.submission("late", tenant="a", gpu=1),)), world.now)
        told = len(world.events)
        world.tell(inputs.Apply(configuration=wanted))
        assert [(each.name, each.kind) for each in world.events[told:]] == [("late", "submitted")]
        assert len(world.stop_order) == 1
        world.confirm_exits()
        assert {each.job.name: each.state for each in world.core.snapshot().workloads} == {
            "stays": "running",
            "late": "running",
        }
        if not has_more:
            break
    assert steps_before > 10


def test_a_tenant_that_gets_work_while_it_is_being_deleted_stays():
    world = World(nodes(1, 2), Tenant(name="a"))
    wanted = world.core.configuration.without("Tenant", "a")
    step = world.core.begin_rebuild(wanted)
    while step():
        pass
    world.core.accept(inputs.Apply((world.submission("late", tenant="a"),)), world.now)
    with pytest.raises(RefusedError, match="still has work"):
        world.tell(inputs.Apply(configuration=wanted))
    world.tell()
    assert [each.state for each in world.core.snapshot().workloads] == ["running"]


def test_an_undeclared_tenant_that_has_used_nothing_is_as_it_was_after_a_restart():
    world = World(nodes(1, gpu=2), owns("lab", 1))
    world.advance(100)
    world.submit("blink", tenant="lab/child", gpu=1)
    world.cancel("blink")
    world.restart(twin=True)
    assert ("lab/child", 100) in [(u.tenant, u.served_at) for u in world.core.learned().usage]
    world.submit("own", tenant="lab", gpu=1)
    assert world.record("own").served_at == 100  # Its cells are shared with that child.


def test_a_job_that_has_yet_to_launch_is_expected_to_end_as_by_a_rebuilt_core():
    world = World(nodes(1, gpu=1), prompt_exits=False)
    world.submit("victim", gpu=1, grace=100)
    world.submit("placed", gpu=1, priority="P1", time_limit=1000)
    world.advance(50)
    world.restart(twin=True)
    cores = world.core.rebuilt, world.core.original
    assert [core._engine.workload(world.ids["placed"]).ends_at for core in cores] == [1050, 1050]
