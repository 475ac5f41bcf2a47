"""Rules 10 and 13 for gangs: unlike roles, one GPU model, room to grow, and shrinking."""

from collections import Counter
from functools import cache
from itertools import permutations

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.harness import SHARED, Nodes, NodeType, World, nodes, owns
from tidecell.messages.reasons import RefusedError

# Two of either fill a node's GPUs, but each leaves room only for one of the other.
COMPUTE = {"gpu": 2, "cpu": 30, "memory": "16Gi"}
CACHE = {"gpu": 2, "cpu": 2, "memory": "200Gi"}

ways = pytest.mark.parametrize("way", ["commons", "guarantee", "loan"])


def role(replicas, **resources):
    return {"replicas": replicas, "resources": resources}


def world_of(way, *hardware):
    """The default tenant shares the nodes, owns them, or borrows them."""
    world = World(*hardware)
    counts = Counter(node.type for node in world.core.configuration.nodes.values())
    if way != "commons":
        owner = owns("default" if way == "guarantee" else "absent", 1)
        cells = [{"cell": "node", "count": count, "type": kind} for kind, count in counts.items()]
        world.apply(type(owner)(name=owner.name, guarantee=cells))
    return world


def rack(name, count, kind="t"):
    return Nodes(names=f"{name}[1-{count}]", type=kind, rack=name)


def kind(name="t", model=""):
    return NodeType(name=name, cpu=64, memory="256Gi", gpu=4, gpu_model=model)


def places(world, name):
    """Its replicas in each rack or group of nodes."""
    return Counter(node.rstrip("0123456789") for node in world.nodes_of(name))


@ways
@pytest.mark.parametrize("count", [2, 300])
def test_roles_that_fit_only_side_by_side_start(way, count):
    world = world_of(way, nodes(count, gpu=4))
    world.submit("job", roles={"compute": role(count, **COMPUTE), "cache": role(count, **CACHE)})
    assert world.size("job") == 2 * count


def test_the_refusal_says_how_many_would_fit_beside_the_other_roles():
    roles = {"compute": role(2, **COMPUTE), "cache": role(3, **CACHE)}
    with pytest.raises(RefusedError, match=r"3 cache replicas of 2 GPUs.* room for 2 "):
        World(nodes(2, gpu=4)).submit("job", roles=roles)


def test_unlike_roles_are_packed_into_the_rack_that_has_their_labels():
    labelled = Nodes(names="z[1-2]", type="t", rack="z", labels={"disk": "ssd"})
    world = World(kind(), rack("a", 3), labelled)
    roles = {"compute": role(2, **COMPUTE), "cache": role(2, **CACHE)}
    world.submit("job", roles=roles, within="rack", selector={"disk": "ssd"})
    assert places(world, "job") == {"z": 4}


@pytest.mark.parametrize("strategy", ["pack", "strict_pack"])
def test_fractions_that_fit_the_cards_in_only_one_way_start_in_any_order(strategy):
    shares = {"half": role(1, gpu=0.5), "some": role(2, gpu=0.4), "few": role(1, gpu=0.3)}
    shares["least"] = role(2, gpu=0.2)
    for order in permutations(shares):
        world = World(nodes(1, gpu=2))
        world.submit("job", roles={name: shares[name] for name in order}, strategy=strategy)
        assert world.size("job") == 6


def test_strict_spread_is_not_refused_for_where_its_cells_are_bound_just_now():
    world = World(nodes(2, gpu=4), owns("a", 2, "gpu"), owns("b", 6, "gpu"))
    world.submit_many("early", 2, tenant="a", gpu=1, priority="P1")
    assert world.nodes_of("early0") == world.nodes_of("early1")
    world.submit("job", tenant="a", gpu=1, replicas=2, strategy="strict_spread", priority="P1")
    world.finish("early0", "early1")
    assert sorted(world.nodes_of("job")) == ["n1", "n2"]


def fits_somehow(machines, replicas, strategy):
    """Try every node and every card. A size is tenths of a GPU, CPUs and GiB."""

    def after(machine, gpu, cpu, memory):
        cards, cpus, free, used = machine
        if cpu > cpus or memory > free or (used and strategy == "strict_spread"):
            return
        rest = cpus - cpu, free - memory, True
        if gpu % 10 == 0:
            if cards.count(10) >= gpu // 10:
                yield cards[: len(cards) - gpu // 10], *rest
            return
        for i, card in enumerate(cards):
            if card >= gpu:
                yield tuple(sorted((*cards[:i], card - gpu, *cards[i + 1 :]))), *rest

    @cache
    def fits(left, done):
        return done == len(replicas) or any(
            fits(tuple(sorted((*left[:i], new, *left[i + 1 :]))), done + 1)
            for i, machine in enumerate(left)
            for new in after(machine, *replicas[done])
        )

    empty = tuple(((10,) * gpus, cpu, memory, False) for gpus, cpu, memory in machines)
    return any(fits(each, 0) for each in (zip(empty) if strategy == "strict_pack" else [empty]))


@st.composite
def tight_gangs(draw):
    """Machines, and roles that are cut to fill them or to be just too many."""
    machine = st.tuples(st.sampled_from([2, 4]), st.sampled_from([8, 12]), st.sampled_from([8, 12]))
    machines = draw(st.lists(machine, min_size=1, max_size=4))
    size = st.tuples(st.sampled_from([0, 3, 4, 6, 10, 20]), st.integers(1, 7), st.integers(1, 7))
    sizes = draw(st.lists(size, min_size=2, max_size=4))
    strategy = draw(st.sampled_from(["pack", "pack", "spread", "strict_pack", "strict_spread"]))
    counts = Counter()
    for chosen in draw(st.lists(st.sampled_from(sizes), min_size=10, max_size=10)):
        if fits_somehow(machines, [*counts.elements(), chosen], strategy):
            counts[chosen] += 1
    counts[draw(st.sampled_from(sizes))] += draw(st.sampled_from([0, 0, 1]))
    return machines, +counts, strategy


@settings(max_examples=150, deadline=None, suppress_health_check=list(HealthCheck))
@given(tight_gangs(), st.sampled_from(["commons", "guarantee", "loan"]))
def test_a_gang_starts_if_any_packing_holds_it_and_is_refused_if_none_does(gang, way):
    machines, counts, strategy = gang
    hardware = [
        nodes(count, gpu, name=f"n{gpu}-{cpu}-{memory}-", cpu=cpu, memory=f"{memory}Gi")
        for (gpu, cpu, memory), count in Counter(machines).items()
    ]
    roles = {
        f"r{i}": role(count, gpu=gpu / 10, cpu=cpu, memory=f"{memory}Gi")
        for i, ((gpu, cpu, memory), count) in enumerate(counts.items())
    }
    world = world_of(way, *hardware)
    if fits_somehow(machines, list(counts.elements()), strategy):
        world.submit("job", roles=roles, strategy=strategy)
        assert world.size("job") == counts.total()
    else:
        with pytest.raises(RefusedError, match="can never run"):
            world.submit("job", roles=roles, strategy=strategy)


def two_models(way, old=1, new=2):
    hardware = [nodes(old, 4, "old", gpu_model="V100"), nodes(new, 4, "new", gpu_model="H100")]
    return world_of(way, *hardware)


@ways
@pytest.mark.parametrize("model", ["", "V100|H100"])
@pytest.mark.parametrize("strategy", ["pack", "spread"])
def test_a_gang_gets_one_model_while_it_can_and_then_takes_what_there_is(way, model, strategy):
    for replicas, expected in ((2, {"new": 2}), (3, {"new": 2, "old": 1})):
        world = two_models(way)
        world.submit("job", gpu=4, replicas=replicas, gpu_model=model, strategy=strategy)
        assert places(world, "job") == expected


def test_roles_that_cannot_share_a_model_get_one_each():
    world = two_models("commons", old=1, new=2)
    roles = {"learner": role(2, gpu=4), "actor": role(2, gpu=2), "logger": role(1, cpu=0)}
    world.submit("job", roles=roles)
    found = {(each.role, each.node[:3]) for each in world.replicas("job") if each.gpus}
    assert found == {("learner", "new"), ("actor", "old")}


@ways
def test_an_elastic_job_starts_on_the_model_that_it_can_grow_on_and_keeps_to_it(way):
    world = two_models(way, old=2, new=3)
    world.submit("job", gpu=4, replicas="1..3")
    assert places(world, "job") == {"new": 3}


@pytest.mark.parametrize("within", [None, "rack"])
def test_one_model_counts_for_more_than_the_tightest_rack(within):
    mixed = Nodes(names="a2", type="new", rack="a")
    others = [rack("b", 3, "new")] if within else [rack("b", 1, "new")]
    world = World(kind("old", "V100"), kind("new", "H100"), rack("a", 1, "old"), mixed, *others)
    world.submit("job", gpu=4, replicas=2, within=within)
    assert world.size("job") == 2
    assert "a1" not in world.nodes_of("job")


@ways
@pytest.mark.parametrize("fields", [{}, {"strategy": "strict_pack"}, {"within": "node"}])
def test_an_elastic_job_starts_on_the_node_where_it_can_grow(way, fields):
    world = world_of(way, nodes(2, gpu=4))
    world.submit("other", gpu=3)
    world.submit("job", gpu=1, replicas="1..4", **fields)
    assert world.nodes_of("job") == ["n2"] * 4


def test_an_elastic_job_starts_in_the_cell_and_the_rack_where_it_can_grow_most():
    world = World(nodes(1, gpu=8, levels={"numa": 4}))
    world.submit("other", gpu=2)
    world.submit("job", gpu=1, replicas="1..6", within="numa")
    assert world.gpus_of("job") == [4, 5, 6, 7]
    world = World(kind(), rack("a", 1), rack("b", 3), rack("c", 4))
    world.submit("job", gpu=4, replicas="1..3", within="rack")
    assert places(world, "job") == {"b": 3}


@pytest.mark.parametrize(("strategy", "counts"), [("spread", [1, 1, 1]), ("pack", [3])])
def test_a_service_keeps_to_its_strategy_when_it_shrinks(strategy, counts):
    world = World(nodes(3, gpu=4))
    world.deploy("web", gpu=1, replicas=12, strategy=strategy)
    world.scale("web", 3)
    assert sorted(Counter(each.node for each in world.members("web")).values()) == counts


@pytest.mark.parametrize(
    ("way", "is_service"),
    [("commons", False), ("guarantee", False), ("loan", False), ("commons", True)],
)
def test_what_is_spread_stays_so_when_others_shrink_it(way, is_service):
    world = world_of(way, nodes(3, gpu=4, labels=SHARED))
    if is_service:
        world.deploy("wide", gpu=1, replicas="3..12", strategy="spread", autoscale=False)
        world.scale("wide", 12)
    else:
        world.submit("wide", gpu=1, replicas="3..12", strategy="spread")
    world.submit_many("other", 6, gpu=1, priority="P2" if way == "loan" else "P1")
    on = [m.node for m in world.members("wide", "ready")] if is_service else world.nodes_of("wide")
    assert Counter(on) == {"n1": 2, "n2": 2, "n3": 2}


def test_roles_evict_what_keeps_them_from_fitting_side_by_side():
    world = World(nodes(2, gpu=4))
    world.submit("small", gpu=1, cpu=1, memory="1Gi")
    roles = {"compute": role(2, **COMPUTE), "cache": role(2, **CACHE)}
    world.submit("job", roles=roles, priority="P1")
    assert (world.stopped(), world.size("job")) == (["small"], 4)


@pytest.mark.parametrize("rack", [None, "r"])
@pytest.mark.parametrize("bound", [0, 1])
@pytest.mark.parametrize("has_roles", [False, True])
def test_strict_spread_evicts_where_its_free_cells_could_only_share_a_node(has_roles, bound, rack):
    world = World(nodes(2, gpu=8, rack=rack), owns("lab", 8, "gpu"))
    world.submit("low", tenant="other", gpu=8, borrow=False)
    world.submit_many("sharer", bound, tenant="lab", priority="P1", gpu=0.25)
    roles = {"actor": {"resources": {"gpu": 0.5}}, "learner": {"resources": {"gpu": 1}}}
    size = {"roles": roles} if has_roles else {"replicas": 2, "gpu": 1}
    size |= {"within": "rack"} if rack else {}
    world.submit("gang", tenant="lab", priority="P1", strategy="strict_spread", **size)
    assert sorted(world.nodes_of("gang")) == ["n1", "n2"]
