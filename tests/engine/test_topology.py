"""Placing by the levels above the node: `within`, segments, and `spread_over`."""

from collections import Counter

import pytest

from tests.harness import Nodes, NodeType, Settings, Tenant, World, nodes, owns
from tests.levels import blocks_of, has_whole_segments, occupy, racks_of, segments_of, tree
from tidecell.messages.inputs import Cause
from tidecell.messages.reasons import RefusedError
from tidecell.specs import Topology

# Its cells stay on their nodes, are bound as they are used, or it has none and borrows.
OWNERS = {
    "fixed": lambda count: [],
    "floating": lambda count: [owns("a", count)],
    "borrower": lambda count: [owns("other", count), Tenant(name="a")],
}
each_owner = pytest.mark.parametrize("owner", OWNERS.values(), ids=OWNERS)


def world_of(owner, *blocks, **fields):
    return World(tree(*blocks), owner(sum(map(sum, blocks))), **fields)


@each_owner
@pytest.mark.parametrize(("replicas", "racks", "blocks"), [(3, 1, 1), (5, 2, 1), (9, 3, 2)])
def test_a_gang_spans_the_smallest_level_that_it_can(owner, replicas, racks, blocks):
    world = world_of(owner, [2, 2], [3, 3])
    world.submit("gang", tenant="a", gpu=4, replicas=replicas)
    assert len(blocks_of(world, "gang")) == blocks
    assert len(set(racks_of(world, "gang"))) == racks or blocks > 1


@each_owner
def test_within_a_block_takes_the_one_that_fits_best(owner):
    world = world_of(owner, [1, 1], [3, 3], [2, 2])
    world.submit("gang", tenant="a", gpu=4, replicas=4, within="block")
    assert blocks_of(world, "gang") == {"b3"}


def test_racks_of_one_name_in_two_blocks_are_two_racks():
    world = World(tree([2], [2]))
    with pytest.raises(RefusedError, match="in one rack, and there is only ever room for 2"):
        world.submit("gang", gpu=4, replicas=3, within="rack")


@each_owner
def test_consecutive_ranks_share_a_rack(owner):
    world = world_of(owner, [3, 5], [4])
    world.submit("gang", tenant="a", gpu=4, replicas=10, segment=2)
    assert has_whole_segments(world, "gang", 2)
    assert racks_of(world, "gang") == sorted(racks_of(world, "gang"))


@each_owner
def test_segments_keep_to_the_smallest_level_too(owner):
    world = world_of(owner, [2, 3], [2, 2, 2])
    world.submit("gang", tenant="a", gpu=4, replicas=6, segment=2)
    assert blocks_of(world, "gang") == {"b2"}


@each_owner
def test_segments_within_one_block(owner):
    world = world_of(owner, [3, 3], [2, 2, 2], [4])
    world.submit("gang", tenant="a", gpu=4, replicas=6, segment=2, within="block")
    assert blocks_of(world, "gang") == {"b2"}
    assert has_whole_segments(world, "gang", 2)


def test_a_last_segment_may_be_short():
    world = World(tree([3, 3, 1]))
    world.submit("gang", gpu=4, replicas=7, segment=3)
    assert [len(racks) for racks in segments_of(world, "gang", 3).values()] == [1, 1, 1]


def test_a_segment_may_lie_in_a_block_or_a_node():
    world = World(tree([2, 2], [1, 3], [3]))
    world.submit("wide", gpu=4, replicas=8, segment=4, segment_within="block")
    blocks = [node[:2] for node in world.nodes_of("wide")]
    assert blocks == ["b1"] * 4 + ["b2"] * 4
    world.submit("narrow", gpu=1, replicas=9, segment=3, segment_within="node")
    assert sorted(Counter(world.nodes_of("narrow")).values()) == [3, 3, 3]


def test_each_role_has_segments_of_its_own():
    world = World(tree([3, 3]))
    roles = {name: {"replicas": 2, "resources": {"gpu": 4}} for name in ("prefill", "decode")}
    world.submit("gang", roles=roles, segment=2)
    racks = racks_of(world, "gang")
    assert racks[0] == racks[1] != racks[2] == racks[3]


@pytest.mark.parametrize("owner", ["a", "other", None])
@pytest.mark.parametrize("workers", [4, "0..4"])
def test_a_role_of_one_replica_needs_no_domain(owner, workers):
    owned = [{"type": "g", "cell": "node", "count": 4}] if owner else []
    world = World(tree([2, 2]), Tenant(name=owner or "z", guarantee=owned))
    world.apply(Tenant(name="a", guarantee=owned if owner == "a" else []))
    world.apply(NodeType(name="c", cpu=200, memory="8Gi"), Nodes(names="head", type="c"))
    world.submit("first", tenant="a", cpu=150, priority="P1")
    roles = {
        "head": {"resources": {"cpu": 100}},
        "w": {"replicas": workers, "resources": {"gpu": 4}},
    }
    world.submit("gang", tenant="a", roles=roles, segment=2)
    assert (world.size("gang"), world.why("gang").reason.code) == (0, "no_room")
    world.finish("first")
    assert (world.size("gang"), "head" in world.nodes_of("gang")) == (5, True)


def test_segments_keep_to_one_gpu_model():
    other = NodeType(name="h", gpu=4, cpu=64, memory="256Gi", gpu_memory="24Gi", gpu_model="h100")
    racks = [Nodes(names=f"h{i}n[1-3]", type="h", rack=f"h{i}") for i in (1, 2)]
    world = World(tree([2], gpu_model="a100"), other, racks)
    world.submit("gang", gpu=4, replicas=4, segment=2)
    assert set(racks_of(world, "gang")) == {"h1", "h2"}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"replicas": 4, "segment": 4}, "4 replicas in one rack, and .* only ever room for 3"),
        ({"replicas": 8, "segment": 2}, "4 segments of 2 replicas, each in one rack, .* for 3"),
        ({"replicas": 6, "segment": 2, "within": "block"}, "in one block.*room for 2"),
        ({"replicas": 2, "within": "blok"}, "no level 'blok'; did you mean 'block'"),
        ({"replicas": 2, "segment": 2, "segment_within": "row"}, "no level 'row'"),
        ({"replicas": 2, "segment": 2, "segment_within": "gpu"}, "a node or a level above"),
        ({"replicas": 2, "segment": 2, "within": "node"}, "one node, so it has no segments"),
    ],
)
def test_what_could_never_be_laid_out_is_refused(fields, message):
    world = World(tree([3, 3], [3]))
    with pytest.raises(RefusedError, match=message):
        world.submit("gang", gpu=4, **fields)


def test_a_new_level_does_not_change_what_a_segment_means():
    world = World(Topology(levels={"block": "block"}), nodes(2, 4, labels={"block": "one"}))
    world.submit("first", gpu=4, priority="P1")
    world.submit("gang", gpu=4, replicas=2, segment=2)
    world.apply(NodeType(name="cpu", cpu=4, memory="8Gi"), Nodes(names="new", type="cpu", rack="r"))
    world.restart()
    world.finish("first")
    assert world.size("gang") == 2


def test_a_known_level_is_refused_for_the_lack_of_its_labels():
    with pytest.raises(RefusedError, match="no level 'rack'; none of its nodes has a label for it"):
        World(nodes(4, 4)).submit("gang", gpu=4, replicas=2, within="rack")


def test_segments_need_a_level():
    with pytest.raises(RefusedError, match="no level above the node"):
        World(nodes(4, 4)).submit("gang", gpu=4, replicas=4, segment=2)


def test_why_names_the_level_that_blocks():
    world = World(tree([2, 2], [2, 2]))
    occupy(world, "b1r1n1", "b1r2n1", "b2r1n1")
    world.submit("segments", gpu=4, replicas=4, segment=2, max_wait="1d")
    reason = world.why("segments").reason
    assert "2 segments of 2 replicas, each in one rack, and there is room for 1" in reason.message
    assert reason.facts["level"] == "rack"
    world.cancel("segments")
    world.submit("block", gpu=4, replicas=4, within="block")
    reason = world.why("block").reason
    assert "in one block, and there is room for 3" in reason.message
    assert reason.facts["level"] == "block"


@pytest.mark.parametrize("guarantee", [{"cell": "node", "count": 9}, {"cell": "block"}])
def test_an_owner_calls_back_only_the_loans_that_its_segments_need(guarantee):
    world = World(tree([3, 3, 3]), Tenant(name="a", guarantee=[guarantee]), Tenant(name="b"))
    loans = world.submit_many("loan", 9, tenant="b", gpu=4)
    idle = [name for name in loans if world.nodes_of(name)[0] in ("b1r3n1", "b1r3n2", "b1r2n3")]
    world.cancel(idle[0]), world.cancel(idle[1]), world.cancel(idle[2])
    world.submit("gang", tenant="a", gpu=4, replicas=4, segment=2)
    assert set(racks_of(world, "gang")) == {"b1r2", "b1r3"}
    assert len(world.stopped()) == 1


def test_an_owner_of_a_rack_takes_its_idle_node_before_a_lent_one():
    world = World(tree([4]), Tenant(name="a", guarantee=[{"cell": "rack"}]), Tenant(name="b"))
    world.submit_many("loan", 3, tenant="b", gpu=4)
    world.submit("job", tenant="a", gpu=4)
    assert (world.size("job"), world.stopped()) == (1, [])


@each_owner
def test_a_stop_for_one_segment_makes_room_for_the_next(owner):
    world = world_of(owner, [2, 2, 2, 2])
    fields = {"tenant": "a", "gpu": 4, "priority": "P3", "segment": 2}
    world.submit("one", replicas=4, **fields)
    world.submit("two", replicas=4, **fields)
    world.submit("gang", tenant="a", gpu=4, replicas=4, segment=2)
    assert has_whole_segments(world, "gang", 2)
    assert len(world.stopped()) == 1


def test_cells_that_are_cleared_elsewhere_are_bound_in_one_rack():
    world = World(tree([1, 1, 1, 3]), owns("a", 3), owns("b", 3), Settings(lending=False))
    occupy(world, "b1r1n1", "b1r2n1", "b1r3n1", tenant="a", priority="P3")
    world.submit("gang", tenant="a", gpu=4, replicas=3, within="rack")
    assert racks_of(world, "gang") == ["b1r4"] * 3


def test_a_limit_stops_a_gang_whole():
    world = World(tree([2, 2, 2]), Tenant(name="a", limit={"gpu": 16}))
    world.submit("first", tenant="a", gpu=4)
    world.submit("gang", tenant="a", gpu=4, replicas=4, segment=2)
    assert (world.size("gang"), world.why("gang").reason.code) == (0, "limit")
    world.finish("first")
    assert has_whole_segments(world, "gang", 2)


@each_owner
@pytest.mark.parametrize("layout", [{"segment": 3}, {"within": "block"}], ids=str)
def test_small_jobs_do_not_starve_a_gang(owner, layout):
    world = world_of(owner, [3, 3], [3, 3])
    small = {"tenant": "a", "gpu": 4}
    running = world.submit_many("first", 12, **small)
    running = [running[i * 5 % 12] for i in range(12)]
    world.submit("gang", tenant="a", gpu=4, replicas=6, **layout)
    for turn in range(200):
        world.submit(f"next{turn}", **small)
        running.append(f"next{turn}")
        world.advance(1800)
        world.finish(done := next(name for name in running if world.state(name) == "running"))
        running.remove(done)
        if world.size("gang"):
            break
    assert (world.size("gang"), turn < 30) == (6, True)


@each_owner
def test_an_elastic_job_grows_and_shrinks_by_whole_segments(owner):
    world = world_of(owner, [3, 3], [2, 1])
    world.submit("elastic", tenant="a", gpu=4, replicas="2..8", segment=2)
    assert (world.size("elastic"), has_whole_segments(world, "elastic", 2)) == (6, True)
    world.submit("rival", tenant="a", gpu=4, replicas=4)
    assert (world.size("elastic"), has_whole_segments(world, "elastic", 2)) == (4, True)
    world.finish("rival")
    world.advance(3600)
    assert (world.size("elastic"), has_whole_segments(world, "elastic", 2)) == (6, True)


def test_a_lost_replica_takes_its_segment_with_it():
    world = World(tree([2, 2]))
    world.submit("elastic", gpu=4, replicas="2..4", segment=2)
    world.break_node(world.nodes_of("elastic")[0])
    assert [replica.index for replica in world.replicas("elastic")] == [2, 3]
    assert not world.decisions("stopped")
    world.exit(list(world.alive)[:1], Cause.NODE_FAULT)
    assert len(world.decisions("stopped")) == 1


def test_a_borrower_is_seated_by_whole_segments():
    world = World(tree([2, 2]), owns("a", 3), owns("b", 1))
    world.submit("elastic", tenant="a", gpu=4, replicas="2..4", segment=2)
    assert (world.size("elastic"), world.loans("elastic")) == (4, 2)


def blocks_serving(world, name):
    return Counter(member.node[:2] for member in world.members(name, "ready"))


@each_owner
def test_a_service_spreads_over_a_level_as_it_grows_and_shrinks(owner):
    world = world_of(owner, [4], [1, 1], [2])
    world.deploy("api", tenant="a", gpu=1, replicas="1..12", autoscale=False, spread_over="block")
    for replicas in (9, 3, 6):
        world.scale("api", replicas)
        world.advance(3600)
        assert blocks_serving(world, "api") == dict.fromkeys(("b1", "b2", "b3"), replicas // 3)


def test_a_full_domain_delays_no_replica():
    world = World(tree([3], [1]))
    world.deploy("api", gpu=4, replicas=4, spread_over="block")
    assert blocks_serving(world, "api") == {"b1": 3, "b2": 1}


def test_spread_over_needs_a_level_that_there_is():
    with pytest.raises(RefusedError, match="no level 'zone'"):
        World(tree([3], [1])).deploy("api", gpu=1, spread_over="zone")


def roles_of(*counts, gpus=(4, 4, 4)):
    pairs = enumerate(zip(counts, gpus, strict=False))
    return {f"r{i}": {"replicas": count, "resources": {"gpu": gpu}} for i, (count, gpu) in pairs}


@pytest.mark.parametrize(
    ("racks", "roles"),
    [
        ([3, 1], roles_of(2, 2)),
        ([4, 1], roles_of(2, 3)),
        ([5, 3], roles_of(4, 2, 2)),
        ([1, 6], roles_of(3, 4, gpus=(3, 4))),
    ],
)
def test_segments_of_several_roles_that_never_fit_together_are_refused(racks, roles):
    with pytest.raises(RefusedError, match=r"only ever room for .* segments.* each in one rack"):
        World(tree(racks)).submit("job", segment=4, roles=roles)


def test_why_names_the_level_when_the_segments_of_several_roles_do_not_fit_together():
    world = World(tree([3, 2]))
    occupy(world, "b1r2n1")
    world.submit("job", segment=2, roles=roles_of(2, 2))
    assert "each in one rack" in world.why("job").reason.message


def test_the_short_segment_of_one_role_leaves_room_for_the_long_ones_of_the_next():
    world = World(tree([4, 2, 3]))
    world.submit("job", segment=3, roles=roles_of(4, 5))
    assert world.state("job") == "running"


def test_segments_choose_between_equal_victims_in_the_cells_of_one_node():
    world = World(tree([1]), owns("a", 4, cell="gpu"))
    world.submit_many("low", 4, gpu=1, tenant="a", priority="P3", borrow=False)
    world.submit("job", gpu=1, replicas=2, segment=2, tenant="a", priority="P1")
    assert (world.state("job"), len(world.stopped())) == ("running", 2)
