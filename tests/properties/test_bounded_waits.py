"""Rule 8 on random clusters: a job that fits starts within the bound of docs/concepts.md.

Meanwhile nothing waits that `why` says would start.
"""

import os
import random
from dataclasses import dataclass, field

import pytest

from tests.harness import Nodes, NodeType, Settings, Tenant, World, owns
from tests.trickles import Trickle
from tidecell.messages.reasons import RefusedError

HISTORIES = int(os.environ.get("TIDECELL_TEST_HISTORIES", "60"))
FIRST = random.getrandbits(32) if "TIDECELL_TEST_HISTORIES" in os.environ else 0
PRIORITIES = ["P0", "P1", "P2", "P3"]
LARGE = [
    {"gpu": 4},
    {"gpu": 4},
    {"gpu": 3},
    {"gpu": 8},
    {"gpu": 1, "cpu": 30},
    {"cpu": 32},
    {"gpu": 1, "memory": "120Gi"},
    {"gpu": 0.5, "gpu_memory": "20Gi"},
]
GANGS = [
    {},
    {},
    {"replicas": 2},
    {"replicas": 3},
    {"replicas": "2..3"},
    {"replicas": 2, "strategy": "strict_spread"},
    {"replicas": 2, "strategy": "strict_pack"},
]
PLACES = [{"within": "rack"}, {"selector": {"zone": "0"}}, {"selector": {"zone": "1"}}]
MODELS = [{}, {}, {}, {"gpu_model": "A"}, {"gpu_model": "B"}]
SMALL = [
    {"gpu": 1},
    {"gpu": 1},
    {"gpu": 2},
    {"gpu": 4},
    {"gpu": 1, "replicas": 2},
    {"gpu": 1, "replicas": "1..3"},
    {"gpu": 0.5, "gpu_memory": "8Gi"},
    {"gpu": 1, "cpu": 12},
    {"cpu": 10},
    {"cpu": 1, "memory": "40Gi"},
]


@dataclass
class Case:
    """A cluster, one job that fits in it, and the streams of work that could starve that job."""

    promote_after: int
    longest: int
    cluster: list = field(default_factory=list)
    job: dict = field(default_factory=dict)
    streams: list = field(default_factory=list)


def draw(rng, borrows):
    case = Case(rng.choice([1200, 3600, 4 * 3600]), rng.choice([600, 3600, 6 * 3600]))
    case.promote_after = min(case.promote_after, 4 * case.longest)
    counts = {"a": rng.randint(1, 4), "b": rng.choice([0, 0, 1, 2])}
    for kind, gpu in ("a", rng.choice([4, 4, 8])), ("b", 4):
        sizes = {"gpu": gpu, "cpu": 32, "memory": "128Gi", "gpu_memory": "24Gi"}
        case.cluster.append(NodeType(name=kind, gpu_model=kind.upper(), **sizes))
        case.cluster += [
            Nodes(names=f"{kind}{n}", type=kind, rack=f"{kind}{n // 2}", labels={"zone": n % 2})
            for n in range(counts[kind])
        ]
    lending = borrows or rng.random() < 0.6
    case.cluster.append(Settings(lending=lending, promote_after=case.promote_after))
    tenants, home, rivals = lenders(rng, counts) if borrows else sharers(rng, counts)
    case.cluster += tenants
    rank = rng.choice([2, 2, 3] if borrows else [0, 1, 2, 2, 2, 3])
    size = rng.choice(LARGE)
    case.job = size | rng.choice(GANGS) | (rng.choice(MODELS) if "gpu" in size else {})
    case.job |= {"tenant": home, "priority": PRIORITIES[rank]}
    # Another owner is never delayed for a job that needs particular nodes, so may keep them.
    is_choosy = rng.random() < 0.4 and "owner" not in rivals
    case.job |= rng.choice(PLACES) if is_choosy else {}
    for tenant in rng.choices(rivals, k=rng.randint(1, 4)):
        priority = rng.choice([rank, rank, max(rank, 2), 3])
        fields = rng.choice(SMALL) | {"tenant": tenant, "priority": PRIORITIES[priority]}
        extras = [{"time_limit": case.longest}, {"resumable": True}]
        if "owner" not in rivals or tenant != home:
            extras += [rng.choice(PLACES), rng.choice(MODELS) if "gpu" in fields else {}]
        for extra in extras:
            fields |= extra if rng.random() < 0.3 else {}
        case.streams.append(fields)
    return case


def sharers(rng, counts):
    """The tenants, the job's own, and those whose work trickles in."""
    weights = [Tenant(name="lab/x", weight=rng.choice([0.01, 1, 5]))]
    family = ["lab/x", "lab/y", "lab/z/deep", "lab"]
    if rng.random() < 0.5:
        return weights, "lab/x", [*family, "guest", "visitor"]
    owned = rng.randint(1, counts["a"])
    tenants = [owns("lab", owned, type="a"), *weights]
    if owned == counts["a"]:
        return tenants, "lab/x", [*family, "guest"]
    return [*tenants, owns("owner", counts["a"] - owned, type="a")], "lab/x", [*family, "owner"]


def lenders(rng, counts):
    """The same where idle tenants own it all, but for a node of the job's tenant or the root."""
    own = int(counts["a"] > 1 and rng.random() < 0.5)
    spare = int(counts["a"] > 1 + own and rng.random() < 0.5)
    tenants = [owns("away", counts["a"] - own - spare, type="a")]
    tenants += [owns("absent", counts["b"], type="b")] if counts["b"] else []
    weight = rng.choice([0.01, 1, 5])
    tenants.append(
        owns("x", 1, type="a", weight=weight) if own else Tenant(name="x", weight=weight)
    )
    return tenants, "x", ["y", "z/deep", "z/other", "x", "x/kin"]


def runs_alone(case, fields):
    world = World(case.cluster)
    try:
        world.submit("alone", **fields)
    except RefusedError:
        return False
    return world.running() == {"alone"}


def viable(seed, borrows):
    rng = random.Random(seed)
    while True:
        case = draw(rng, borrows)
        if runs_alone(case, case.job | {"borrow": borrows}):
            case.streams = [s for s in case.streams if runs_alone(case, s | {"borrow": borrows})]
            if case.streams:
                return case


@pytest.mark.parametrize("borrows", [False, True], ids=["seats", "loans"])
@pytest.mark.parametrize("number", range(HISTORIES // 2))
def test_a_job_that_fits_starts_within_the_bound(number, borrows):
    print("seed", FIRST + number)
    wait_out(viable(FIRST + number, borrows))


def wait_out(case):
    world = World(case.cluster)
    trickle = Trickle(world, *case.streams, longest=case.longest)
    trickle.flow(case.longest)
    older = set(trickle.waiting())
    world.submit("job", **case.job)
    bound = case.promote_after + 8 * case.longest * (1 + len(older))
    own = {name for name in older if world.record(name).job.tenant == case.job["tenant"]}

    def is_first():
        return world.record("job").starts or own.isdisjoint(trickle.waiting())

    def has_started():
        for name in [*trickle.waiting(), "job"]:
            why = world.core.explain(world.ids[name], world.now, has_time=lambda: False)
            assert why.reason.code != "next", f"{name} waits, though it fits\n{case}"
        return world.record("job").starts

    assert trickle.flow(bound * len(own), until=is_first), f"an older job starves\n{case}"
    assert trickle.flow(bound, until=has_started), f"{world.why('job').reason.message}\n{case}"


def test_a_seat_calls_back_another_loan_than_the_oversized_gang_that_has_just_been_placed():
    wait_out(viable(2871034283, borrows=True))
