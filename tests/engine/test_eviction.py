"""Rules 4 and 5: who may be evicted, in what order, and never more than is needed."""

from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.harness import SHARED, Pool, Settings, Tenant, World, nodes, owns
from tidecell.messages import inputs


def test_victims_go_in_order_kill_p3_shrink_p2_shrink_p1_stop_p2():
    world = World(nodes(1, gpu=6))
    world.submit("silver", gpu=1, replicas="1..2", priority="P1")
    world.submit("elastic", gpu=1, replicas="1..2")
    world.submit("rigid", gpu=1)
    world.submit("batch", gpu=1, priority="P3")
    world.advance(10)
    for number in range(6):
        world.submit(f"gold{number}", gpu=1, priority="P0")
    steps = [(event.name, event.kind) for event in world.decisions("shrank", "stopped", "finished")]
    assert steps[:3] == [("batch", "finished"), ("elastic", "shrank"), ("silver", "shrank")]
    assert sorted(steps[3:]) == [("elastic", "stopped"), ("rigid", "stopped")]
    assert (world.size("silver"), world.state("gold5")) == (1, "waiting")


def test_one_gang_is_broken_rather_than_many_that_are_as_large_together():
    world = World(nodes(2, gpu=4))
    world.submit_many("small", 4, gpu=1)
    world.submit("large", gpu=4)
    world.submit("urgent", gpu=4, priority="P1")
    assert world.stopped() == ["large"]


def test_a_small_claim_stops_a_small_job():
    world = World(nodes(2, gpu=8))
    world.submit("large", gpu=8)
    world.submit_many("small", 8, gpu=1)
    world.submit("urgent", gpu=2, priority="P1")
    assert [name[:5] for name in world.stopped()] == ["small", "small"]


def test_among_equals_the_latest_to_start_is_stopped():
    world = World(nodes(1, gpu=2))
    world.submit("old", gpu=1)
    world.advance(3600)
    world.submit("new", gpu=1)
    world.submit("urgent", gpu=1, priority="P1")
    assert world.stopped() == ["new"]


def test_priority_takes_no_seat_in_another_tenants_commons():
    world = World(nodes(2, gpu=4), owns("a", 1), owns("b", 1))
    world.submit("lowly", tenant="b", gpu=4, priority="P3")
    world.submit_many("gold", 2, tenant="a", gpu=4, priority="P0")
    assert world.running() == {"lowly", "gold0"}


def test_work_that_loses_its_seat_runs_on_if_its_hardware_is_not_needed():
    world = World(nodes(2, gpu=4), owns("a", 1), owns("b", 1))
    world.submit("training", tenant="a", gpu=4)
    world.submit("urgent", tenant="a", gpu=4, priority="P1")
    assert (world.running(), world.loans("training")) == ({"training", "urgent"}, 1)


def test_freed_space_goes_to_the_claimant_and_not_to_a_newcomer():
    world = World(nodes(1, gpu=4), prompt_exits=False)
    world.submit_many("batch", 4, gpu=1, priority="P3")
    world.advance(1)
    world.submit("gang", gpu=4)
    world.exit(list(world.stopping)[:3], inputs.Cause.STOPPED)
    world.submit("newcomer", gpu=1)
    world.confirm_exits()
    assert world.running() == {"gang"}


def test_a_limit_counts_loans_and_descendants():
    world = World(nodes(1, gpu=8), owns("other", 1), Tenant(name="a", limit={"gpu": 3}))
    world.submit_many("x", 2, tenant="a/x", gpu=1)
    world.submit_many("y", 2, tenant="a/y", gpu=1)
    assert world.running() == {"x0", "x1", "y0"}
    assert world.why("y1").reason.facts == {"resource": "gpu", "needs": 1, "used": 3, "limit": 3}
    world.finish("x0")
    assert world.state("y1") == "running"


def test_a_guaranteed_seat_reclaims_what_a_sibling_borrows_under_their_limit():
    parent = owns("a", 2, limit={"gpu": 8})
    world = World(nodes(4, gpu=4), parent, owns("a/x", 1), owns("a/y", 1), prompt_exits=False)
    world.submit_many("x", 2, tenant="a/x", gpu=4)
    world.submit("mine", tenant="a/y", gpu=4, priority="P3")
    assert world.state("mine") == "starting"
    world.confirm_exits()
    assert world.running() == {"x0", "mine"}


def test_small_jobs_do_not_slip_past_a_large_one_that_waits_for_a_limit():
    world = World(nodes(2, gpu=8), Tenant(name="a", limit={"gpu": 4}))
    world.submit_many("early", 2, tenant="a", gpu=1)
    world.submit("large", tenant="a", gpu=4)
    world.submit("late", tenant="a", gpu=1)
    world.finish("early0", "early1")
    assert world.running() == {"large"}


def test_a_pools_ceiling_binds_offline_work_only():
    mixed = nodes(1, gpu=8, labels={"allow-co-locate": "true"})
    world = World(mixed, Pool(name="default", offline_ceiling="75%"))
    world.submit_many("job", 8, gpu=1)
    world.submit("service", gpu=2, online=True)
    assert (len(world.running()), world.state("service")) == (7, "running")


def test_a_pause_halts_evictions_but_not_starts():
    world = World(nodes(2, gpu=4), owns("a", 1), owns("b", 1))
    world.submit("guest", tenant="c", gpu=4)
    world.tell(inputs.SetPaused(True))
    world.submit("first", tenant="a", gpu=4)
    world.submit("second", tenant="b", gpu=4)
    world.restart()
    assert (world.running(), world.why("second").reason.code) == ({"guest", "first"}, "paused")
    world.tell(inputs.SetPaused(False))
    assert world.running() == {"first", "second"}


sizes = st.sampled_from([1, 2, 3, 4])
residents = st.tuples(
    sizes, st.sampled_from(["1", "1", "2", "3", "1..3"]), st.sampled_from(["P2", "P3"])
)


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(
    jobs=st.lists(residents, min_size=3, max_size=12),
    gpu=sizes,
    replicas=st.integers(1, 3),
    owner=st.booleans(),
)
@example(jobs=[(1, 1, "P2"), (2, 3, "P2"), (2, 3, "P2")], gpu=4, replicas=3, owner=True)
@example(
    jobs=[(1, 1, "P2"), (2, 1, "P2"), (2, 1, "P2"), (3, 3, "P2"), (1, 2, "P2")],
    gpu=4,
    replicas=2,
    owner=True,
)
def test_no_victim_could_have_stayed(jobs, gpu, replicas, owner):
    """Checked from the outside: by counting the GPUs on each node, with and without each victim."""
    rules = owns("claimant", 4) if owner else Settings(lending=False)
    world = World(nodes(4, gpu=4), rules, prompt_exits=False)
    for number, (size, count, priority) in enumerate(jobs):
        world.submit(f"j{number}", gpu=size, replicas=count, priority=priority, max_wait=0)
        world.confirm_exits()
    world.advance(1)
    before = dict(world.alive)
    # An owner chooses its cells before it looks at loans, so only whole cells leave it no choice.
    gpu = 4 if owner and replicas > 1 else gpu
    world.submit("claim", tenant="claimant", gpu=gpu, replicas=replicas, priority="P0")

    def places(leaving):
        free = {f"n{number}": 4 for number in range(1, 5)}
        for attempt, launch in before.items():
            if attempt not in leaving:
                free[launch.node] -= len(launch.gpus)
        return sum(count // gpu for count in free.values())

    victims = {}
    for name, id_ in world.ids.items():
        attempts = [attempt for attempt in world.stopping if before[attempt].workload == id_]
        # A victim that resumes may have victims of its own, so only a first loss counts.
        first = next(
            (e for e in world.decisions("shrank", "stopped") if e.time and e.name == name), None
        )
        if attempts and (first or world.record(name)).reason.facts["claimant_name"] == "claim":
            if first and first.kind == "shrank":
                lost = sum(launch.workload == id_ for launch in before.values()) - first.replicas
                victims |= {attempt: {attempt} for attempt in attempts[:lost]}
            else:
                victims[id_] = set(attempts)
    leaving = set().union(*victims.values())
    assert world.size("claim") == replicas <= places(leaving)
    for attempts in victims.values():
        assert places(leaving - attempts) < replicas


def test_a_job_evicted_for_a_limit_keeps_its_seat_if_a_later_victim_frees_enough():
    world = World(nodes(2, gpu=4), Tenant(name="a", limit={"gpu": 5}))
    world.submit("large", tenant="a", gpu=3, borrow=False)
    world.submit("other", tenant="b", gpu=3, priority="P1")
    world.submit("small", tenant="a", gpu=1, priority="P3", borrow=False)
    world.advance(1)
    world.submit("urgent", tenant="a", gpu=2, priority="P1")
    assert (world.stopped(), world.loans("small")) == (["large"], 0)


def test_a_guaranteed_seat_does_not_take_a_limit_back_from_its_own_tenants_higher_priority():
    world = World(nodes(2, gpu=8), owns("a", 1, limit={"gpu": 8}))
    world.submit_many("batch", 2, tenant="a", gpu=8, priority="P3")
    world.advance(1)
    world.submit("train", tenant="a", gpu=8)
    assert (world.running(), world.stopped()) == ({"train"}, ["batch0"])


def test_a_borrower_takes_no_seat_for_the_sake_of_a_limit():
    world = World(nodes(3, gpu=4), owns("a", 1, limit={"gpu": 8}), owns("b", 2))
    world.submit("batch", tenant="a", gpu=4, priority="P3")
    world.submit("gang", tenant="a", gpu=4, replicas=2)
    assert (world.running(), world.why("gang").reason.code) == ({"batch"}, "limit")


def test_many_claimants_at_once_take_the_same_victims_as_they_would_one_by_one():
    def victims(batch):
        world = World(nodes(40, gpu=2), Settings(lending=False))
        for number in range(80):
            world.submit(f"old{number}", gpu=1, priority="P3" if number * 7 % 10 < 3 else "P2")
            world.advance(1)
        for number in range(60 // batch):
            world.submit_many(f"new{number}-", batch, gpu=1, priority="P1")
        return sorted(world.stopped())

    assert victims(batch=60) == victims(batch=1)


def test_a_victim_that_is_put_back_in_another_cell_is_stored_there():
    hardware = nodes(4, gpu=8, cpu=32, levels={"switch": 2}, labels=SHARED)
    world = World(hardware, owns("c", 2, "switch"), Settings(lending=False), prompt_exits=False)
    world.deploy("chat", gpu=0.5, replicas=2, tier="bronze", tenant="a")
    roles = {
        "actor": {"replicas": "0..2", "resources": {"gpu": 0}},
        "learner": {"resources": {"gpu": 0.3}},
    }
    world.submit_many("small", 3, roles=roles, tenant="c", priority="P1")
    world.submit_many("large", 4, gpu=4, replicas="2..6", tenant="c")
    fields = {"strategy": "strict_pack", "tenant": "c", "priority": "P0"}
    world.submit_many("urgent", 2, gpu=1, replicas=2, **fields)
    assert all(record == world.records[record.id] for record in world.core.snapshot().workloads)
