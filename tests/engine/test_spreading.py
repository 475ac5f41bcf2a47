"""Spread constraints and preferences. A node's zone is the first letter of its name."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from tests.harness import Settings, Tenant, nodes, owns
from tests.hosted import Hosted
from tidecell.messages import inputs
from tidecell.messages.spreading import Preference, SpreadConstraint, Spreading, Topology


class Zoned(Hosted):
    """One tally counts the replicas of all whose names begin with `app`."""

    def __init__(self, *declarations, zones="xyz", each=2, gpu=4, **options):
        self.spreading, self.others = Spreading(), Counter()
        hardware = [nodes(each, gpu=gpu, name=zone)[1] for zone in zones]
        hardware = [every.model_copy(update={"type": "n"}) for every in hardware]
        super().__init__(nodes(1, gpu=gpu)[0], hardware, *declarations, **options)
        names = self.core.configuration.nodes
        self.zones = Topology({name: name[0] for name in names}, len(zones))
        self.hosts = Topology({name: name for name in names}, len(names))

    def must_spread(self, *topologies, **limits):
        constraints = (SpreadConstraint(1, each, **limits) for each in topologies or [self.zones])
        self.spreading = Spreading((1,), tuple(constraints))

    def spreads_by_default(self):
        defaults = Preference(1, self.hosts, 2), Preference(1, self.zones, 1)
        self.spreading = Spreading((1,), defaults=defaults)

    def prefers(self, *names):
        self.spreading = Spreading(costs={n: 1 for n in self.hosts.domain_of if n not in names})

    def apps(self):
        records = (each for each in self.records.values() if each.job.name.startswith("app"))
        return sorted(r.node for each in records for r in each.replicas if not r.outcome)

    def by_zone(self):
        return dict(Counter(name[0] for name in self.apps()))

    def fill(self, node, name=None, **fields):
        self.constraint(name or node, *self.hosts.domain_of.keys() - {node})
        self.submit(name or node, **{"gpu": 4} | fields)

    def _constraint_of(self, name, role):
        constraint = super()._constraint_of(name, role)
        return (
            replace(constraint, spreading=self.spreading) if name.startswith("app") else constraint
        )

    def _tell_terms(self):
        counts = {1: self.others + Counter(self.apps())}
        self.core.accept(inputs.SetTerms(tallies=counts), self.now)
        super()._tell_terms()


def burst(world, count, **fields):
    world.submit_together(*(world.submission(f"app{i}", **fields) for i in range(count)))


@pytest.mark.parametrize("tenant", ["owner", "borrower"])
def test_a_burst_spreads_with_no_pause(tenant):
    world = Zoned(owns("owner", 6))
    world.spreads_by_default()
    burst(world, 6, cpu=1, tenant=tenant)
    assert (world.apps(), world.pauses) == (["x1", "x2", "y1", "y2", "z1", "z2"], 0)


def test_default_spreading_opens_three_nodes_and_then_fills_them():
    world = Zoned()
    world.spreads_by_default()
    burst(world, 12, gpu=1)
    assert Counter(world.apps()) == {"x1": 4, "y1": 4, "z1": 4}
    world.submit("large", gpu=4, replicas=3)
    assert world.state("large") == "running"


def test_spreading_splits_no_node_that_a_guarantee_needs_whole():
    world = Zoned(owns("a", 4, "gpu"), owns("b", 5))
    world.spreads_by_default()
    burst(world, 3, gpu=1, tenant="a")
    world.submit("large", gpu=4, replicas=5, tenant="b", priority="P0")
    assert (len(world.apps()), world.state("large"), world.stop_order) == (3, "running", [])


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_preference_calls_back_no_loan_and_evicts_nobody(replicas):
    world = Zoned(owns("owner", 6))
    world.fill("y1", tenant="borrower")
    world.fill("y2", tenant="owner", priority="P3")
    world.prefers("y1", "y2")
    world.submit("app", gpu=4, replicas=replicas, tenant="owner", priority="P0")
    assert (world.state("app"), world.stop_order) == ("running", [])


def test_a_preference_waits_for_no_exit():
    world = Zoned(prompt_exits=False)
    world.fill("y1")
    world.tell(inputs.Cancel(world.ids["y1"]))
    world.prefers("y1")
    world.submit("app", gpu=4)
    assert world.state("app") == "running"


def test_a_gang_that_prefers_some_nodes_stays_compact():
    world = Zoned()
    world.prefers("y2", "z1", "z2")
    world.submit("app", gpu=2, replicas=4)
    assert Counter(world.apps()) == {"y2": 2, "z1": 2}


def test_a_gang_drops_a_preference_that_would_leave_a_role_no_room():
    world = Zoned(zones="xy", each=1)
    world.spreading = Spreading((1,), preferences=(Preference(1, world.hosts, 1),))
    world.constraint("app", "y1", role="small")
    roles = {"large": {"resources": {"gpu": 2}, "replicas": 2}}
    world.submit("app", roles=roles | {"small": {"resources": {"gpu": 1}, "replicas": 4}})
    plain = Zoned(zones="xy", each=1)
    plain.constraint("app", "y1", role="small")
    plain.submit("app", roles=roles | {"small": {"resources": {"gpu": 1}, "replicas": 4}})
    assert world.apps() == plain.apps() == ["x1"] * 4 + ["y1"] * 2


@pytest.mark.parametrize("tenant", ["owner", "borrower"])
def test_a_gang_evens_out_what_is_there_already(tenant):
    world = Zoned(owns("owner", 6))
    world.others["x1"] = 2
    world.must_spread()
    world.submit("app", gpu=1, replicas=7, tenant=tenant)
    assert world.by_zone() == {"x": 1, "y": 3, "z": 3}


def test_a_gang_evicts_only_in_the_zones_where_it_lacks_room():
    world = Zoned()
    for node in ("x1", "x2", "y1"):
        world.fill(node, priority="P3")
    for node in ("z1", "z2"):
        world.fill(node)
    world.must_spread()
    world.submit("app", gpu=4, replicas=3, priority="P0")
    assert world.by_zone() == {"x": 1, "y": 1, "z": 1}
    assert sorted(name[0] for name in world.stop_order) == ["x", "z"]


def test_a_constraint_that_cannot_be_met_evicts_nobody_and_holds_nothing():
    world = Zoned(Settings(lending=False))
    world.fill("x1", priority="P3")
    world.must_spread(min_domains=4)
    world.submit("app", gpu=4, replicas=4, priority="P0")
    assert "not where its topology spread allows" in world.why("app").reason.message
    world.submit("other", gpu=4, replicas=5)
    assert world.running() == {"x1", "other"}


def test_room_is_held_in_the_zone_that_a_gang_waits_for():
    world = Zoned(Settings(lending=False), zones="xy", each=1)
    world.fill("x1", "first", gpu=2)
    world.fill("x1", "second", gpu=2)
    world.must_spread()
    world.submit("app", gpu=3, replicas=2)
    world.finish("first")
    world.fill("x1", "later", gpu=2)
    world.finish("second")
    assert world.running() == {"app"}


def test_a_replica_starts_once_others_have_evened_the_zones_out():
    world = Zoned(zones="xy", each=1)
    world.fill("y1")
    world.must_spread()
    burst(world, 2, gpu=1)
    assert world.apps() == ["x1"]
    # A forecast places replicas on a copy of the books, which must leave these tallies alone.
    world.why("app1")
    world.others["y1"] = 1
    world.tell()
    assert world.apps() == ["x1", "x1"]


def test_an_elastic_job_grows_only_as_far_as_its_constraint_allows():
    world = Zoned(zones="xy", each=1)
    world.fill("y1", gpu=3)
    world.must_spread()
    world.submit("app", gpu=1, replicas="1..8")
    assert world.by_zone() == {"x": 2, "y": 1}


@pytest.mark.parametrize("seed", range(30))
def test_no_placement_breaks_a_constraint(seed):
    pick = random.Random(seed).choice
    cells = pick([owns("a", 2), owns("a", 8, "gpu"), Tenant(name="a")])
    world = Zoned(cells, owns("b", pick([1, 4])))
    topologies, skew = (
        pick([[world.zones], [world.hosts], [world.zones, world.hosts]]),
        pick([1, 2]),
    )
    world.must_spread(*topologies, max_skew=skew)
    world.spreading = replace(world.spreading, costs=pick([{}, {"x1": 1, "y2": 2}]))
    for number in range(14):
        fields = {"gpu": pick([0.5, 1, 2, 4]), "replicas": pick([1, 1, 2, 3, "1..3"])}
        fields |= {"tenant": pick("ab"), "strategy": pick(["pack", "spread", "strict_spread"])}
        is_app, stops = pick([True, False]), len(world.stop_order)
        fields |= {"priority": "P2", "borrow": True} if is_app else {"priority": "P3"}
        world.submit(f"app{number}" if is_app else f"other{number}", **fields)
        if any(name.startswith("app") for name in world.stop_order[stops:]):
            return  # Whoever leaves may skew the rest, as under kube-scheduler.
        for each in topologies:
            counts = Counter(each.domain_of[node] for node in world.apps())
            every = [counts[domain] for domain in each.domain_of.values()]
            assert max(every) - min(every) <= skew


def test_replicas_that_share_a_node_may_fill_the_zone_that_is_far_behind():
    world = Zoned(zones="xy")
    world.others["y1"] = 2
    world.must_spread()
    world.submit("app", gpu=1, replicas=3, within="node")
    world.submit("app-too", gpu=1, replicas=3, within="node")
    assert world.apps() == ["x1"] * 3


def test_default_spreading_closes_only_three_nodes_to_offline_work():
    world = Zoned()
    world.spreads_by_default()
    burst(world, 6, cpu=1, online=True)
    world.submit("training", gpu=4, cpu=1, replicas=3)
    assert (world.by_zone(), world.state("training")) == ({"x": 2, "y": 2, "z": 2}, "running")


def test_a_job_with_a_spread_constraint_is_not_moved_to_defragment():
    def moved(name):
        world = Zoned(Settings(lending=False), zones="x", gpu=2)
        world.must_spread()
        for node, other in (("x1", "x2"), ("x2", "x1")):
            world.constraint(f"{name}-{node}", other)
            world.submit(f"{name}-{node}", gpu=1, resumable=True)
            world.constraint(f"{name}-{node}")
        world.submit("large", gpu=2)
        world.advance(3600)
        return len(world.stop_order)

    assert (moved("plain"), moved("app")) == (1, 0)
