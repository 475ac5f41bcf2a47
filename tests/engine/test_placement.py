"""Rules 9 and 10: where replicas go."""

from collections import Counter

import pytest

from tests.harness import Dataset, Nodes, NodeType, World, nodes, owns
from tidecell.messages import inputs
from tidecell.messages.actions import Fetch
from tidecell.messages.reasons import RefusedError

LEVELS = {"switch": 2, "numa": 4}


def in_racks(*sizes, gpu=4):
    racks = [Nodes(names=f"r{i}-[1-{size}]", rack=f"r{i}") for i, size in enumerate(sizes, 1)]
    return [NodeType(name="t", cpu=16, memory="64Gi", gpu=gpu), *racks]


@pytest.mark.parametrize(
    ("strategy", "replicas", "counts"),
    [
        ("pack", 6, [2, 4]),
        ("spread", 6, [2, 2, 2]),
        ("strict_pack", 4, [4]),
        ("strict_spread", 3, [1, 1, 1]),
    ],
)
def test_strategies_mean_what_they_mean_in_ray(strategy, replicas, counts):
    world = World(nodes(3, gpu=4))
    world.submit("job", gpu=1, replicas=replicas, strategy=strategy)
    assert sorted(Counter(world.nodes_of("job")).values()) == counts


@pytest.mark.parametrize(
    ("strategy", "replicas", "largest"), [("strict_pack", 5, 4), ("strict_spread", 4, 3)]
)
def test_a_strict_strategy_that_can_never_hold_is_refused(strategy, replicas, largest):
    with pytest.raises(RefusedError) as refusal:
        World(nodes(3, gpu=4)).submit("job", gpu=1, replicas=replicas, strategy=strategy)
    assert refusal.value.reason.facts["largest"] == largest


def test_strict_spread_holds_across_small_cells():
    world = World(nodes(2, gpu=4), owns("a", 8, "gpu"))
    world.submit("job", tenant="a", gpu=1, replicas=2, strategy="strict_spread", priority="P1")
    assert sorted(world.nodes_of("job")) == ["n1", "n2"]


def test_the_nearest_gpus_are_chosen_and_larger_cells_are_left_whole():
    world = World(nodes(1, gpu=8, levels=LEVELS))
    for name, gpu in (("one", 1), ("pair", 2), ("another", 1), ("quad", 4)):
        world.submit(name, gpu=gpu)
    assert [world.gpus_of(name) for name in world.ids] == [[0], [2, 3], [1], [4, 5, 6, 7]]


def test_within_a_level_waits_rather_than_span_it():
    world = World(nodes(1, gpu=8, levels=LEVELS))
    jobs = world.submit_many("one", 8, gpu=1, priority="P1")
    world.finish(*(name for name in jobs if world.gpus_of(name)[0] not in (0, 4)))
    world.submit("quad", gpu=2, replicas=2, within="numa", priority="P1")
    assert world.why("quad").remedy.message == "without within it would start now"


def test_a_gang_prefers_one_rack_and_within_rack_insists():
    world = World(in_racks(1, 2, 1))
    world.submit("prefers", gpu=4, replicas=2)
    world.submit("insists", gpu=4, replicas=2, within="rack")
    assert (world.nodes_of("prefers"), world.state("insists")) == (["r2-1", "r2-2"], "waiting")


def test_cells_that_may_bind_anywhere_bind_within_one_rack():
    world = World(in_racks(1, 2, 1), owns("a", 2))
    world.submit("job", tenant="a", gpu=4, replicas=2, within="rack", priority="P1")
    assert sorted(world.nodes_of("job")) == ["r2-1", "r2-2"]


def test_labels_models_and_custom_resources_select_nodes():
    plain = nodes(2, gpu=4, name="plain", gpu_model="T4")
    fancy = nodes(1, gpu=4, name="fancy", gpu_model="H100", custom={"ssd": 1}, labels={"zone": "b"})
    world = World(plain, fancy)
    world.submit("label", gpu=1, selector={"zone": "b"})
    world.submit("model", gpu=1, gpu_model="A100|h100|H100")
    world.submit_many("ssd", 2, custom={"ssd": 1})
    assert {world.nodes_of(name)[0] for name in ("label", "model", "ssd0")} == {"fancy1"}
    assert "1 ssd" in world.why("ssd1").reason.message


def test_a_selector_may_name_the_nodes_to_use_or_to_avoid():
    world = World(nodes(4, gpu=1))
    world.submit("only", gpu=1, selector={"tidecell.io/nodes": "n3"})
    world.submit_many("avoids", 2, gpu=1, selector={"tidecell.io/not-nodes": "n[1-2]"})
    assert (world.nodes_of("only"), world.nodes_of("avoids0")) == (["n3"], ["n4"])
    assert world.state("avoids1") == "waiting"
    world.finish("only")
    assert world.nodes_of("avoids1") == ["n3"]
    with pytest.raises(ValueError, match="unmatched bracket"):
        world.submit("typo", selector={"tidecell.io/not-nodes": "n[1"})


def test_a_selector_decides_where_a_cell_binds():
    world = World(nodes(2, gpu=4), Nodes(names="n3", labels={"zone": "b"}), owns("a", 1))
    world.submit("job", tenant="a", gpu=4, selector={"zone": "b"}, priority="P1")
    assert world.nodes_of("job") == ["n3"]


def test_a_shared_gpu_counts_memory_too():
    world = World(nodes(1, gpu=2))
    world.submit_many("wide", 2, gpu=0.25, gpu_memory="16Gi")
    world.submit("narrow", gpu=0.75, gpu_memory="8Gi")
    assert (sorted(world.gpus_of("wide0") + world.gpus_of("wide1")), world.state("narrow")) == (
        [0, 1],
        "running",
    )


def test_a_gpu_is_shared_only_within_one_priority_and_class():
    world = World(nodes(1, gpu=3, labels={"allow-co-locate": "true"}))
    world.submit_many("bronze", 2, gpu=0.25)
    world.submit("silver", gpu=0.25, priority="P1")
    world.submit("online", gpu=0.25, priority="P1", online=True)
    assert [world.gpus_of(name) for name in world.ids] == [[0], [0], [1], [2]]


def test_online_and_offline_work_share_no_node_without_the_label():
    world = World(nodes(2, gpu=4))
    world.submit("service", gpu=1, online=True)
    world.submit_many("job", 5, gpu=1)
    assert "may not share 1 node with the online work" in world.why("job4").reason.message


def test_a_gold_service_clears_a_whole_node_of_batch_work():
    world = World(nodes(1, gpu=4))
    world.submit_many("job", 2, gpu=1)
    world.submit("service", gpu=1, online=True, priority="P0")
    assert world.running() == {"service"}


def test_cpu_only_work_keeps_off_the_cpus_that_gpus_will_need():
    world = World(nodes(1, gpu=4, name="lean", cpu=32), nodes(1, gpu=4, name="rich", cpu=96))
    world.submit_many("seen", 4, gpu=1, cpu=8)
    world.finish(*world.running())
    world.submit("preprocess", cpu=24)
    assert world.nodes_of("preprocess") == ["rich1"]


def test_rare_hardware_is_kept_for_the_requests_that_need_it():
    world = World(
        nodes(1, gpu=2, name="rare", gpu_model="H100"),
        nodes(4, gpu=2, name="usual", gpu_model="T4"),
    )
    world.submit("choosy", gpu=1, gpu_model="H100")
    world.submit("easy", gpu=1)
    assert world.nodes_of("easy") != ["rare1"]


def test_data_draws_a_job_to_its_cache_and_then_to_that_rack():
    world = World(in_racks(2, 2), Dataset(name="replays", size="1Ti", nodes="r2-2"))
    world.submit_many("job", 2, gpu=4, datasets="replays")
    assert (world.nodes_of("job0"), world.nodes_of("job1")) == (["r2-2"], ["r2-1"])


def test_a_cold_node_fetches_before_the_job_takes_its_gpus():
    world = World(nodes(2, gpu=4), Dataset(name="replays", size="1Ti", fetch="get"))
    world.submit("job", gpu=4, datasets="replays")
    ((node, _),) = world.fetches
    assert (world.node(node).gpu_seated, world.why("job").reason.code) == (0, "fetching")
    world.restart()
    world.tell(inputs.Fetched(node, "replays"))
    assert (world.nodes_of("job"), world.node(node).datasets) == ([node], ["replays"])


def test_an_evicted_dataset_is_fetched_again_and_a_declared_one_is_kept():
    sets = [Dataset(name=name, size="1Ti", fetch="get") for name in ("a", "b")]
    world = World(nodes(1, gpu=4), *sets, Dataset(name="own", size=0, fetch="get", nodes="n1"))
    world.submit("first", gpu=1, datasets="a")
    world.tell(inputs.Fetched("n1", "a"))
    world.submit("second", gpu=1, datasets="b")
    assert [each.keep for each in world.core.pending_actions() if isinstance(each, Fetch)] == [
        ("a", "own")
    ]
    for name in ("a", "own"):
        world.tell(inputs.Uncached("n1", name, is_damaged=True))
    assert (world.node("n1").datasets, world.alerts()) == (["own"], ["cache_damaged"])
    world.submit("third", gpu=1, datasets="a")
    assert world.why("third").reason.code == "fetching"


def test_a_failed_fetch_raises_an_alert_and_the_job_runs_without_the_cache():
    world = World(nodes(1, gpu=4), Dataset(name="replays", size="1Ti", fetch="get"))
    world.submit("job", gpu=4, datasets="replays")
    world.tell(inputs.Fetched("n1", "replays", succeeded=False))
    assert (world.state("job"), world.alerts()) == ("running", ["fetch_failed"])


@pytest.mark.parametrize("tenants", [[], [owns("a", 3)], [owns("other", 4)]])
def test_the_nodes_for_several_jobs_fetch_at_the_same_time(tenants):
    world = World(nodes(4, gpu=4), *tenants, Dataset(name="replays", size="1Ti", fetch="get"))
    world.submit_many("job", 3, tenant="a", gpu=4, datasets="replays")
    world.restart()
    assert len(set(world.fetches)) == len(world.fetches) == 3
    for fetch in list(world.fetches):
        world.tell(inputs.Fetched(*fetch))
    assert (len(world.running()), len(world.fetches)) == (3, 3)


def test_another_fetch_command_cancels_the_old_one_and_empties_the_caches():
    world = World(nodes(2, gpu=4), Dataset(name="replays", size=0, fetch="old"))
    world.submit_many("job", 2, gpu=4, datasets="replays")
    world.tell(inputs.Fetched(*world.fetches.pop(0)))
    world.apply(Dataset(name="replays", size=0, fetch="new"))
    assert world.cancelled_fetches == [("n2", "replays")]
    assert world.fetches == [("n2", "replays")] * 2
    assert world.node("n1").datasets == []
