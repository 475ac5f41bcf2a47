"""Nodes that a platform's own constraints keep a role off."""

import pytest

from tests.harness import Settings, Tenant, nodes, owns
from tests.hosted import Hosted
from tidecell.messages import inputs
from tidecell.messages.reasons import RefusedError

ONE = {"resources": {"gpu": 1}}


@pytest.mark.parametrize(("tenant", "loans"), [("owner", 0), ("other", 1)])
def test_seats_and_loans_keep_to_the_constraint(tenant, loans):
    world = Hosted(nodes(3, gpu=2), owns("owner", 3))
    world.submit("free", gpu=1, tenant=tenant)
    world.constraint("job", "n1", "n2")
    world.submit("job", gpu=1, tenant=tenant)
    assert (world.nodes_of("job"), world.loans("job")) == (["n3"], loans)


def test_a_small_cell_is_bound_where_the_constraint_allows():
    world = Hosted(nodes(2, gpu=4), owns("a", 2, "gpu"))
    world.constraint("job", "n1")
    world.submit("job", gpu=1, replicas=2, tenant="a", priority="P0")
    assert world.nodes_of("job") == ["n2", "n2"]


@pytest.mark.parametrize("picky", ["a", "b"])
@pytest.mark.parametrize("allowed", ["n1", "n3"])
def test_each_role_of_a_gang_has_its_own_constraint(picky, allowed):
    world = Hosted(nodes(3, gpu=1))
    world.constraint("job", *{"n1", "n2", "n3"} - {allowed}, role=picky)
    roles = {name: ONE | {"replicas": 1 if name == picky else 2} for name in "ab"}
    world.submit("job", roles=roles, priority="P1")
    assert [r.node for r in world.replicas("job") if r.role == picky] == [allowed]


def test_roles_that_share_a_node_need_one_that_all_may_use():
    world = Hosted(nodes(3, gpu=2))
    world.constraint("job", "n1", role="a")
    world.constraint("job", "n2", role="b")
    world.submit("job", roles={"a": ONE, "b": ONE}, within="node")
    assert world.nodes_of("job") == ["n3", "n3"]


@pytest.mark.parametrize(
    ("cells", "tenant"), [(("a", 3), "a"), (("a", 3), "other"), (("a", 12, "gpu"), "a")]
)
def test_a_gang_keeps_to_each_nodes_quota(cells, tenant):
    world = Hosted(nodes(3, gpu=4), owns(*cells))
    world.quotas["job", "main"] = {"n1": 1, "n2": 2, "n3": 1}
    world.submit("job", gpu=1, replicas=4, tenant=tenant)
    assert sorted(world.nodes_of("job")) == ["n1", "n2", "n2", "n3"]


def test_only_roles_with_a_quota_count_towards_it():
    world = Hosted(nodes(2, gpu=4))
    world.quotas["job", "worker"] = {"n1": 1, "n2": 1}
    world.submit("job", roles={"launcher": ONE, "worker": ONE | {"replicas": 2}})
    assert {r.node for r in world.replicas("job") if r.role == "worker"} == {"n1", "n2"}


def test_victims_are_taken_where_the_quota_lets_the_claimant_in():
    world = Hosted(nodes(2, gpu=2))
    world.constraint("victim", "n1")
    world.submit("victim", gpu=2)
    world.advance(1)
    world.quotas["three", "main"] = world.quotas["two", "main"] = {"n1": 1, "n2": 1}
    world.submit("three", gpu=1, replicas=3, priority="P0")
    assert world.running() == {"victim"}
    world.submit("two", gpu=1, replicas=2, priority="P0")
    assert sorted(world.nodes_of("two")) == ["n1", "n2"]


def test_a_job_waits_with_the_reason_until_its_constraint_opens():
    world = Hosted(nodes(2, gpu=1))
    world.constraint("job", "n1", "n2")
    world.submit("job", gpu=1)
    why = world.why("job")
    assert "It may use 0 of 2 nodes: they are tainted" in why.reason.message
    assert (why.estimated_start, why.remedy) == (None, None)
    world.constraint("job", "n1")
    world.tell()
    assert world.nodes_of("job") == ["n2"]


def test_a_constraint_that_closes_leaves_what_runs_and_stops_its_growth():
    world = Hosted(nodes(2, gpu=1))
    world.submit("other", gpu=1)
    world.submit("job", gpu=1, replicas="1..2")
    world.constraint("job", "n1", "n2")
    world.finish("other")
    world.advance(3600)
    assert world.nodes_of("job") == ["n2"]


def test_a_constraint_that_closes_while_victims_exit_takes_the_place_away():
    world = Hosted(nodes(1, gpu=1), prompt_exits=False)
    world.submit("victim", gpu=1)
    world.advance(1)
    world.submit("job", gpu=1, priority="P0")
    world.constraint("job", "n1")
    world.confirm_exits()
    assert world.running() == {"victim"}


def test_nobody_is_evicted_from_a_node_that_the_claimant_may_not_use():
    world = Hosted(nodes(2, gpu=1))
    world.submit("cheap", gpu=1, priority="P3")
    world.submit("dear", gpu=1)
    world.constraint("job", "n1")
    world.submit("job", gpu=1, priority="P0")
    assert (world.stop_order[0], world.nodes_of("job")) == ("dear", ["n2"])


def test_nothing_is_held_for_a_gang_that_its_constraint_could_never_hold():
    world = Hosted(nodes(3, gpu=1), Settings(lending=False))
    world.constraint("gang", "n1")
    world.submit("gang", gpu=1, replicas=3)
    assert set(world.submit_many("job", 3, gpu=1)) == world.running()


def test_the_scheduler_pauses_after_each_tied_replica():
    world = Hosted(nodes(2, gpu=4))
    world.apart = {"job0", "job1", "job2"}
    world.submit_many("job", 3, gpu=1)
    assert [world.nodes_of(name) for name in world.ids] == [["n1"], ["n2"], []]
    assert (world.pauses, world.why("job2").estimated_start) == (2, None)


def test_a_tied_replica_keeps_the_place_that_it_bars_itself():
    world = Hosted(nodes(1, gpu=1), prompt_exits=False)
    world.submit("victim", gpu=1)
    world.apart = {"job"}
    world.submit("job", gpu=1, priority="P0")
    world.confirm_exits()
    assert world.running() == {"job"}


def test_a_pause_does_not_cost_a_job_its_one_chance():
    world = Hosted(nodes(2, gpu=1))
    world.apart = {"tied"}
    world.submit_together(*(world.submission(n, gpu=1, max_wait=0) for n in ("tied", "next", "no")))
    world.advance(1)
    assert [world.state(name) for name in world.ids] == ["running", "running", "cancelled"]


def test_a_service_grows_and_moves_within_its_constraint():
    world = Hosted(nodes(4, gpu=1))
    world.constraint("bots", "n1")
    world.deploy("bots", gpu=1, replicas=2)
    world.tell(inputs.Cordon("n2", drain=True))
    assert sorted(member.node for member in world.members("bots", "ready")) == ["n3", "n4"]


@pytest.mark.parametrize("change", [Hosted.restart, lambda world: world.apply(owns("a", 1))])
def test_constraints_hold_across_a_restart_or_a_new_configuration(change):
    world = Hosted(nodes(1, gpu=1))
    world.constraint("job", "n1")
    world.submit("job", gpu=1)
    change(world)
    assert world.state("job") == "waiting"


def test_nothing_is_placed_until_every_workload_has_its_terms():
    world = Hosted(nodes(1, gpu=1))
    world.core.accept(inputs.Apply((world.submission("job", gpu=1),)), 5.0)
    assert (world.core.decide(5.0)[0], world.core.next_timer()) == ([], 5.0)


@pytest.mark.parametrize("numbers", [(99,), (0, 0)])
def test_terms_need_one_known_constraint_for_each_role(numbers):
    world = Hosted(nodes(1, gpu=1))
    world.submit("job", gpu=1)
    with pytest.raises(RefusedError, match="a known constraint for each role"):
        world.tell(inputs.SetTerms(workloads={world.ids["job"]: inputs.Terms(numbers)}))


@pytest.mark.parametrize(
    ("tenants", "anchor"),
    [([], "a"), ([owns("a", 1)], "b"), ([Tenant(name="a", limit={"gpu": 2})], "a")],
    ids=["seat", "loan", "limit"],
)
def test_nobody_evicts_the_work_that_it_must_be_near(tenants, anchor):
    world = Hosted(nodes(1, gpu=3 if tenants and anchor == "a" else 2), tenants)
    world.submit("other", gpu=1, tenant=anchor)
    world.advance(10)
    world.submit("anchor", gpu=1, tenant=anchor)
    world.advance(10)
    world.beside["urgent"] = ["anchor"]
    world.submit("urgent", gpu=1, tenant="a", priority="P1")
    assert world.running() == {"anchor", "urgent"}
