"""Rule 8 at limits and ceilings: smaller jobs do not slip past a large one for ever."""

import pytest

from tests.harness import Pool, Settings, Tenant, World, nodes, owns
from tests.trickles import Trickle

SOON = Settings(promote_after=1800)


def starts_despite(world, job, *streams):
    trickle = Trickle(world, *streams, longest=900)
    trickle.flow(1800)
    world.submit("job", **job)
    return trickle.lets_start("job", within=1800 + 16 * 900)


@pytest.mark.parametrize(
    ("cluster", "replicas"),
    [
        ([owns("lab", 1, limit={"gpu": 4})], 1),
        ([owns("lab", 1, limit={"gpu": 8})], 2),
        ([owns("lab", 1, limit={"gpu": 8}), owns("away", 2)], 2),
        ([owns("lab", 1), Pool(name="default", offline_ceiling="50%")], 1),
    ],
)
def test_an_owners_small_jobs_do_not_starve_its_large_one(cluster, replicas):
    world = World(nodes(3, gpu=4), SOON, cluster)
    job = {"tenant": "lab", "gpu": 4, "replicas": replicas}
    assert starts_despite(world, job, {"tenant": "lab", "gpu": 1})


def test_a_gang_beyond_its_guarantee_keeps_no_guaranteed_seat_waiting_for_others():
    world = World(nodes(4, gpu=4), owns("lab", 1), Pool(name="default", offline_ceiling="75%"))
    world.submit("other", tenant="other", gpu=4, replicas=2)
    world.submit("gang", tenant="lab", gpu=4, replicas=2)
    world.submit("small", tenant="lab", gpu=1)
    assert world.running() == {"other", "small"}


def test_a_job_that_lacks_both_room_and_its_limit_gets_both():
    world = World(nodes(2, gpu=4), SOON, Tenant(name="lab", limit={"gpu": 4}))
    streams = [{"tenant": tenant, "gpu": 1} for tenant in ("lab", "other")]
    assert starts_despite(world, {"tenant": "lab", "gpu": 4}, *streams)


def test_a_job_that_waits_for_room_keeps_no_limit_from_those_who_want_other_nodes():
    zones = [nodes(1, gpu=4, name=zone, labels={"zone": zone}) for zone in "ab"]
    world = World(*zones, SOON, Tenant(name="lab", limit={"gpu": 4}))
    world.submit("endless", tenant="other", gpu=1, selector={"zone": "a"})
    world.submit("early", tenant="lab", gpu=1, selector={"zone": "b"})
    world.submit("stuck", tenant="lab", gpu=4, selector={"zone": "a"})
    world.advance(3600)
    world.finish("early")
    world.submit("late", tenant="lab", gpu=1, selector={"zone": "b"})
    assert world.running() == {"endless", "late"}


def test_a_job_that_only_a_repair_would_start_gives_up_its_turn():
    world = World(nodes(1, gpu=4), SOON, Tenant(name="lab", limit={"gpu": 4}))
    world.submit("early", tenant="lab", gpu=1)
    world.submit("large", tenant="lab", gpu=4)
    world.submit("late", tenant="lab", gpu=1)
    world.advance(3600)
    world.break_node("n1", 3)
    world.finish("early")
    assert world.running() == {"late"}


def test_the_turn_holds_against_another_pool():
    other = Pool(name="b"), nodes(1, gpu=4, name="m", pool="b")
    world = World(nodes(1, gpu=4), *other, SOON, Tenant(name="lab", limit={"gpu": 4}))
    job = {"tenant": "lab", "gpu": 4, "pool": "default"}
    assert starts_despite(world, job, {"tenant": "lab", "gpu": 1, "pool": "b"})


def test_the_turn_covers_every_resource_of_the_limit():
    world = World(nodes(3, gpu=4), SOON, Tenant(name="lab", limit={"gpu": 4, "cpu": 32}))
    streams = {"tenant": "lab", "gpu": 1, "cpu": 1}, {"tenant": "lab", "cpu": 6}
    assert starts_despite(world, {"tenant": "lab", "gpu": 4, "cpu": 30}, *streams)


def test_a_smaller_share_takes_no_turn_from_a_job_that_has_long_been_first():
    tenants = Tenant(name="lab", limit={"gpu": 6}), Tenant(name="lab/y", weight=10)
    world = World(nodes(3, gpu=4), SOON, *tenants)
    world.submit("endless", tenant="lab/x", gpu=2, priority="P1")
    job = {"tenant": "lab/x", "gpu": 4, "priority": "P1"}
    assert starts_despite(world, job, job | {"tenant": "lab/y", "gpu": 1})


def test_a_job_that_has_long_been_first_prevents_no_stop_for_fairness():
    world = World(nodes(2, gpu=4), SOON, Tenant(name="lab", limit={"gpu": 4}))
    world.submit_many("hog", 5, tenant="lab/x", gpu=1, resumable=True)
    world.advance(3600)
    world.submit("meek", tenant="lab/y", gpu=1)
    world.advance(3600)
    assert world.state("meek") == "running"


def test_why_names_the_turn_that_a_job_waits_for_while_past_usage_fades():
    settings = Settings(promote_after=30 * 86400)
    world = World(nodes(2, gpu=4), settings, Pool(name="default", offline_ceiling="50%"))
    world.submit("past", tenant="y", gpu=4)
    world.advance(10 * 86400)
    world.finish("past")
    world.submit("running", tenant="x", gpu=1)
    world.submit("large", tenant="x", gpu=4)
    world.submit("small", tenant="y", gpu=1)
    world.advance(20 * 86400)
    assert (world.state("small"), world.why("small").reason.code) == ("waiting", "limit")


def test_an_older_job_that_rejoins_a_line_does_not_wait_for_the_one_behind_it():
    world = World(nodes(2, gpu=4), SOON, Tenant(name="lab", limit={"gpu": 4}))
    for name in ("running", "older", "younger"):
        world.submit(name, tenant="lab", gpu=4, priority="P1")
    world.hold("older")
    world.advance(3600)
    world.release("older")
    world.finish("running")
    assert world.running() == {"older"}
