import pytest

from tests.harness import Nodes, Settings, World, nodes, owns
from tidecell.messages.health import Verdict
from tidecell.messages.inputs import Checked, Cordon, Hung, NodeReport, Uncordon
from tidecell.specs import HealthCheck

CHECK, DAY = HealthCheck(command="check"), 86400
# With no tenant every cell is fixed. A tenant's are bound as they are used. A borrower has none.
OWNERS = pytest.mark.parametrize(
    ("tenants", "tenant"),
    [([], "default"), ([owns("a", 4)], "a"), ([owns("a", 6), owns("b", 0)], "b")],
    ids=["fixed", "bound", "lent"],
)


def asked(world, node):
    return next(each.asked for each in world.core.checked_nodes() if each.name == node)


def check(world, node, result):
    world.tell(Checked(node, Verdict(result, "it exited with code 1"), asked(world, node)))


def states(world):
    return [node.state for node in world.core.nodes()]


def repair(world, *names):
    for name in names:
        world.break_node(name)
        world.break_node(name, broken=False)


def fail_then_succeed(world, name, **fields):
    world.submit(name, gpu=8, retries=1, **fields)
    world.finish(name, code=1)
    world.finish(name)


def test_a_failed_check_drains_the_node_until_it_passes():
    world = World(nodes(2, gpu=8), CHECK)
    world.submit("job", gpu=8)
    check(world, "n1", "failed")
    world.restart(twin=True)
    assert (states(world), world.nodes_of("job")) == (["draining", "ready"], ["n2"])
    world.tell(Uncordon("n1"))
    assert (states(world)[0], world.alerts()) == ("draining", ["check_failed"])
    check(world, "n1", "passed")
    health = world.core.health("n1")
    assert (health.state, health.faults, health.on_probation) == ("ready", 1, True)
    assert [each.reason.code for each in health.incidents] == ["check_failed", "repaired"]


@pytest.mark.parametrize(
    "away",
    [
        lambda world: repair(world, "n1"),
        lambda world: world.tell(Cordon("n1"), Uncordon("n1")),
        lambda world: world.tell(NodeReport("n1", "lost"), NodeReport("n1", "ready")),
        lambda world: world.tell(NodeReport("n1", "cordoned"), NodeReport("n1", "ready")),
    ],
)
def test_a_node_returns_only_after_a_check_that_began_since(away):
    world = World(nodes(1, gpu=8), CHECK)
    away(world)
    world.submit("job", gpu=1)
    world.tell(Checked("n1", Verdict("passed"), asked=0))
    assert "n1 (checking)" in world.why("job").reason.message
    check(world, "n1", "passed")
    assert world.state("job") == "running"


def test_a_node_that_left_with_a_fault_is_checked_when_it_joins_again():
    world = World(nodes(2, gpu=8), CHECK)
    world.tell(NodeReport("n2", "lost"))
    world.delete("Nodes", "n2")
    world.restart()
    world.apply(Nodes(names="n2", type="n"))
    assert (states(world), world.core.health("n2").faults) == (["ready", "checking"], 1)


def test_a_failed_job_asks_for_a_check_of_its_node_which_stays_in_service():
    world = World(nodes(2, gpu=8), CHECK)
    world.submit("job", gpu=8)
    world.finish("job", code=1)
    assert (asked(world, "n1"), asked(world, "n2"), states(world)) == (1, 0, ["ready"] * 2)
    assert "exited with code 1" in world.core.health("n1").failed_jobs[0].reason.message


@pytest.mark.parametrize("are_returning", [False, True])
def test_a_check_that_fails_everywhere_drains_a_tenth_of_the_pool(are_returning):
    world, names = World(nodes(20, gpu=8), CHECK), [f"n{i}" for i in range(1, 21)]
    repair(world, *names * are_returning)
    before = len(world.alerts())
    for name in names * 2:
        check(world, name, "failed")
        world.restart()
    assert states(world) == ["draining"] * 2 + ["ready"] * 18
    assert world.alerts()[before:] == ["check_failed", "check_failed", "breaker_open"]
    world.delete("HealthCheck", "default")
    assert states(world) == ["ready"] * 20


def test_a_check_that_cannot_be_run_drains_nothing_and_alerts_once():
    world = World(nodes(1, gpu=8), CHECK)
    check(world, "n1", "not_run")
    check(world, "n1", "not_run")
    assert (states(world), world.alerts()) == (["ready"], ["check_not_run"])


def test_a_check_leaves_alone_what_it_does_not_select_or_an_admin_has_taken():
    chosen = nodes(2, gpu=8, labels={"gpu": "yes"})
    world = World(chosen, nodes(1, 0, "c"), HealthCheck(command="check", selector={"gpu": "yes"}))
    world.tell(Cordon("n2"), Cordon("c1"), Uncordon("c1"))
    assert [each.name for each in world.core.checked_nodes()] == ["n1"]
    assert world.node("c1").state == "ready"


@OWNERS
def test_a_gang_avoids_the_nodes_that_were_repaired_lately_or_often(tenants, tenant):
    world = World(nodes(6, gpu=8), tenants)
    repair(world, "n1", "n1", "n1", "n3")
    world.advance(7 * DAY)
    repair(world, "n2")
    world.restart(twin=True)
    world.submit("gang", gpu=8, replicas=4, tenant=tenant)
    assert set(world.nodes_of("gang")) == {"n3", "n4", "n5", "n6"}


@OWNERS
def test_small_work_proves_a_repaired_node(tenants, tenant):
    world = World(nodes(6, gpu=8), tenants)
    repair(world, "n4")
    world.submit("urgent", gpu=8, priority="P1" if tenant != "b" else "P2", tenant=tenant)
    assert (world.nodes_of("urgent") == ["n4"]) == (tenant == "b")
    world.finish("urgent")
    for name, node in (("first", "n4"), ("second", "n4"), ("third", "n1")):
        world.submit(name, gpu=1, tenant=tenant)
        assert world.nodes_of(name) == [node]
        world.advance(1800)
        world.finish(name)
        world.restart(twin=True)


def test_a_node_that_is_proven_is_safer_than_one_repaired_a_little_earlier():
    world = World(nodes(3, gpu=8))
    repair(world, "n2")
    world.advance(DAY)
    repair(world, "n1")
    world.submit("proof", gpu=1)
    world.advance(3600)
    world.finish("proof")
    world.submit("gang", gpu=8, replicas=2)
    assert set(world.nodes_of("gang")) == {"n1", "n3"}


def test_a_record_keeps_no_gang_waiting_and_calls_back_no_loan():
    world = World(nodes(4, gpu=8), owns("a", 4), owns("b", 0))
    world.submit("loan", gpu=8, replicas=2, tenant="b")
    repair(world, "n3", "n4")
    world.submit("gang", gpu=8, replicas=2, tenant="a")
    assert world.running() == {"loan", "gang"}


@OWNERS
def test_a_retry_prefers_nodes_that_it_has_not_failed_on(tenants, tenant):
    world, used = World(nodes(6, gpu=8), tenants), []
    world.submit("neighbour", gpu=4, tenant=tenant)
    world.submit("job", gpu=4, retries=3, tenant=tenant)
    for _ in range(3):
        used += world.nodes_of("job")
        world.finish("job", code=1)
        world.restart(twin=True)
    assert len(set(used)) == 3


def test_a_retry_takes_the_same_node_rather_than_wait_or_evict():
    world = World(nodes(2, gpu=8))
    world.submit("job", gpu=8, retries=1, priority="P1")
    world.submit("other", gpu=8)
    world.finish("job", code=1)
    assert (world.nodes_of("job"), world.stopped()) == (["n1"], [])


def test_a_node_is_cordoned_when_different_jobs_fail_only_there():
    world = World(nodes(4, gpu=8))
    for name in "abc":
        assert states(world)[0] == "ready"
        fail_then_succeed(world, name)
        world.restart(twin=True)
    assert (states(world), world.alerts()) == (["cordoned", *["ready"] * 3], ["job_failures"])
    world.tell(Uncordon("n1"))
    fail_then_succeed(world, "d")
    assert (states(world)[0], world.core.health("n1").failures) == ("ready", 4)


def test_a_success_on_the_same_gpus_clears_a_node():
    world = World(nodes(4, gpu=8))
    for name in "abcdef":
        fail_then_succeed(world, name)
        if name in "bd":
            world.submit(f"fine-{name}", gpu=1)
            world.finish(f"fine-{name}")
    assert world.alerts() == []


def test_jobs_that_are_never_retried_count_if_many_submitters_succeed_elsewhere():
    world = World(nodes(2, gpu=8))
    for owner in "abcdef":
        assert world.alerts() == []
        first, second = world.submit_many(owner, 2, gpu=8, owner=owner)
        world.finish(first, code=1)
        world.finish(second)
    assert states(world) == ["cordoned", "ready"]


def test_jobs_that_need_a_larger_gpu_say_nothing_against_a_small_one():
    world = World(nodes(1, gpu=8, gpu_memory="16Gi"), nodes(1, gpu=8, name="z", gpu_memory="80Gi"))
    for name in "abcd":
        world.submit(name, gpu=8, retries=1)
        assert world.nodes_of(name) == ["n1"]
        world.finish(name, code=1)
        world.advance(60)
        assert world.nodes_of(name) == ["z1"]
        world.finish(name)
    assert (world.alerts(), states(world)) == ([], ["ready"] * 2)


def test_a_users_buggy_jobs_cordon_nothing():
    world = World(nodes(4, gpu=8))
    world.submit_many("other", 1, gpu=8)
    for i in range(10):
        world.submit(f"bug{i}", gpu=8, retries=i % 3)
        for _ in range(i % 3 + 1):
            world.finish(f"bug{i}", code=1)
    world.finish("other0")
    assert (world.alerts(), states(world)) == ([], ["ready"] * 4)


def test_arrays_that_fail_nearly_everywhere_cordon_nothing():
    world = World(nodes(6, gpu=8))
    for array in "abcd":
        members = [world.submission(f"{array}{i}", gpu=8) for i in range(6)]
        for each in members:
            each.array = array
        world.submit_together(*members)
        world.finish(*(each.job.name for each in members[:5]), code=1)
        world.finish(members[5].job.name)
    assert world.alerts() == []


def test_the_breaker_covers_cordons_for_failed_jobs():
    world = World(nodes(4, gpu=8))
    for name in "abcdefg":
        fail_then_succeed(world, name)
    assert states(world) == ["cordoned", "ready", "ready", "ready"]
    assert world.alerts() == ["job_failures", "breaker_open"]


def test_a_hung_job_is_restarted_three_times_for_free_and_then_by_its_retries():
    world = World(nodes(2, gpu=8))
    world.submit("job", gpu=8, max_silence="10m", retries=1, priority="P3")
    for start in range(1, 6):
        world.restart()
        [watched] = world.core.limited_in_silence()
        assert watched.starts == start
        world.tell(Hung(watched.id, start), Hung(watched.id, start))
    assert (world.state("job"), world.record("job").reason.code) == ("failed", "hung")
    assert world.core.limited_in_silence() == []


@pytest.mark.parametrize(("resumable", "useful"), [(True, 3000 - 600 + 5000), (False, 5000)])
def test_goodput_leaves_out_waiting_and_what_was_lost(resumable, useful):
    world = World(nodes(1, gpu=8), Settings(eviction_loss=600))
    world.submit("job", gpu=8, resumable=resumable)
    world.advance(3000)
    assert world.record("job").goodput(world.now, assumed=False) == 1
    world.break_node("n1")
    world.advance(2000)
    world.break_node("n1", broken=False)
    world.advance(5000)
    world.finish("job")
    assert world.record("job").goodput(world.now + DAY, assumed=False) == useful / 10_000


@pytest.mark.parametrize(("end", "useful"), [("running", 500), ("waiting", 0)])
def test_a_cancel_does_not_win_back_a_run_that_was_lost(end, useful):
    world = World(nodes(1, gpu=8))
    world.submit("job", gpu=8, resumable=False)
    world.advance(1500)
    world.break_node("n1")
    world.break_node("n1", broken=end == "waiting")
    world.advance(500)
    world.cancel("job")
    assert world.record("job").goodput(world.now, assumed=False) == useful / 2000


@pytest.mark.parametrize(
    "take_out",
    [lambda world: world.break_node("n1"), lambda world: world.tell(NodeReport("n1", "lost"))],
)
def test_a_node_that_is_broken_or_lost_after_a_failed_check_leaves_the_breaker(take_out):
    world = World(nodes(4, gpu=8), CHECK)
    check(world, "n1", "failed")
    take_out(world)
    check(world, "n2", "failed")
    assert (states(world)[1], "breaker_open" in world.alerts()) == ("draining", False)


def test_a_check_that_cannot_be_run_keeps_returning_nodes_out_and_stops_nothing():
    world = World(nodes(2, gpu=8), CHECK)
    world.submit("job", gpu=8)
    for name in ("n1", "n2"):
        world.tell(Cordon(name, drain=False), Uncordon(name))
        check(world, name, "not_run")
        check(world, name, "not_run")
    world.restart(twin=True)
    assert (states(world), world.stopped()) == (["checking"] * 2, [])
    assert world.alerts() == ["check_not_run"] * 2
    check(world, "n2", "passed")
    assert (states(world)[1], world.core.health("n2").on_probation) == ("ready", False)


def test_a_success_on_other_gpus_of_the_same_node_is_no_evidence_against_it():
    world = World(nodes(1, gpu=8))
    for array in "abcd":
        members = [world.submission(f"{array}{i}", gpu=1) for i in range(2)]
        for each in members:
            each.array = array
        world.submit_together(*members)
    for array in "abcd":
        world.finish(f"{array}0", code=1)
        world.finish(f"{array}1")
    assert (states(world), world.alerts()) == (["ready"], [])


def test_a_service_replica_is_no_longer_moved_once_its_node_passes_its_check():
    world = World(nodes(2, gpu=1), CHECK)
    for node in ("n1", "n2"):
        check(world, node, "passed")
    world.deploy("chat", gpu=1)
    world.submit("job", gpu=1, priority="P1")
    [home] = [launch.node for launch in world.alive.values() if launch.revision]
    check(world, home, "failed")
    assert len(world.members("chat")) == 2
    check(world, home, "passed")
    assert len(world.members("chat")) == 1
    world.finish("job")
    assert [launch.node for launch in world.alive.values()] == [home]
