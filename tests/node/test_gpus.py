from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import ANY

import pynvml
import pytest

from tests.harness import Nodes, World, nodes
from tidecell.node.gpu_sharing import gpu_variables, instances_for
from tidecell.node.gpus import find_gpus, numbered_as
from tidecell.node.machine import describe_machine
from tidecell.specs.topology import short_model

GI = 2**30


def failing(code):
    def fail(*_):
        raise pynvml.NVMLError(code)

    return fail


UNSUPPORTED = failing(pynvml.NVML_ERROR_NOT_SUPPORTED)


def card(bus, switch=None, numa=0, name="NVIDIA A100-SXM4-80GB", memory=80 * GI):
    switch = bus if switch is None else switch
    return SimpleNamespace(bus=bus, switch=switch, numa=numa, name=name, total=memory)


def ancestor(a, b):
    if a.switch == b.switch:
        return pynvml.NVML_TOPOLOGY_MULTIPLE
    return pynvml.NVML_TOPOLOGY_NODE if a.numa == b.numa else pynvml.NVML_TOPOLOGY_SYSTEM


@pytest.fixture
def found(monkeypatch):
    """Discovery on a mock of NVML, in which a card of None has fallen off the bus."""
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def discover(cards, **overrides):
        lost = failing(pynvml.NVML_ERROR_GPU_IS_LOST)
        functions = {
            "nvmlInit": lambda: None,
            "nvmlShutdown": lambda: None,
            "nvmlDeviceGetCount": lambda: len(cards),
            "nvmlDeviceGetHandleByIndex": lambda index: cards[index] or lost(),
            "nvmlDeviceGetPciInfo": lambda c: SimpleNamespace(busId=f"00000000:{c.bus:02X}:00.0"),
            "nvmlDeviceGetUUID": lambda c: f"GPU-{c.bus:02x}ab-cdef",
            "nvmlDeviceGetName": lambda c: c.name,
            "nvmlDeviceGetMemoryInfo": lambda c: c,
            "nvmlDeviceGetTopologyCommonAncestor": ancestor,
            "nvmlDeviceGetP2PStatus": UNSUPPORTED,
            "nvmlDeviceGetMigMode": UNSUPPORTED,
            "nvmlDeviceGetCpuAffinity": UNSUPPORTED,
        }
        for name, function in (functions | overrides).items():
            monkeypatch.setattr(pynvml, name, function)
        return find_gpus()

    return discover


EIGHT = [card(bus, bus // 2, bus // 4) for bus in range(8)]


def test_switches_and_numa_nodes_become_levels_in_the_order_of_the_bus(found):
    gpus = found([EIGHT[i] for i in (3, 0, 7, 1, 5, 2, 6, 4)])
    assert (gpus.devices, gpus.model, gpus.memory) == (tuple(range(8)), "A100", 80 * GI)
    assert gpus.levels == {
        "switch": ((0, 1), (2, 3), (4, 5), (6, 7)),
        "numa": ((0, 1, 2, 3), (4, 5, 6, 7)),
    }


def test_uneven_wiring_gives_no_level(found):
    cards = [card(bus, switch, bus // 4) for bus, switch in enumerate([0, 0, 1, 2, 3, 3, 4, 5])]
    assert list(found(cards).levels) == ["numa"]


@pytest.mark.parametrize(
    ("visible", "devices"),
    [("5,2", (2, 5)), ("0,2,-1,1", (0, 2)), ("GPU-03, 4", (3, 4)), ("GPU-0", ()), ("", ())],
)
def test_the_servers_own_cuda_visible_devices_is_honoured(found, monkeypatch, visible, devices):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert found(EIGHT).devices == devices


def test_unlike_cards_are_counted_as_the_smallest(found):
    gpus = found([card(0), card(1, name="Tesla T4", memory=16 * GI)])
    assert (gpus.devices, gpus.model, gpus.memory) == ((0, 1), "mixed", 16 * GI)


def test_a_card_that_tells_neither_memory_nor_wiring_still_counts(found):
    refuse = failing(pynvml.NVML_ERROR_NOT_SUPPORTED)
    gpus = found(EIGHT, nvmlDeviceGetMemoryInfo=refuse, nvmlDeviceGetTopologyCommonAncestor=refuse)
    assert (len(gpus.devices), gpus.memory, gpus.levels) == (8, 0, {})


def test_a_broken_driver_is_reported_and_an_absent_one_is_not(found):
    absent = found(EIGHT, nvmlInit=failing(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND))
    broken = found(EIGHT, nvmlInit=failing(pynvml.NVML_ERROR_DRIVER_NOT_LOADED))
    assert (absent.devices, absent.fault) == ((), None)
    assert (broken.devices, broken.fault) == ((), "Driver Not Loaded")


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("Tesla V100-SXM2-16GB", "V100"),
        ("NVIDIA GeForce RTX 4090", "RTX4090"),
        ("NVIDIA GeForce RTX 2080 Ti", "RTX2080Ti"),
        ("NVIDIA TITAN V", "TITANV"),
    ],
)
def test_models_have_short_names(name, model):
    assert short_model(name) == model


def test_pairs_that_only_a_bridge_joins_become_a_level(found):
    def status(one, other, _):
        return pynvml.NVML_P2P_STATUS_OK if one.bus % 2 == other.bus % 2 else 5

    cards = [card(bus) for bus in range(4)]
    assert found(cards, nvmlDeviceGetP2PStatus=status).levels == {"nvlink": ((0, 2), (1, 3))}


def test_mig_instances_are_resources_and_each_goes_to_one_replica(found, tmp_path):
    split = card(1)
    split.instances = [card(11, name="A100 MIG 3g.40gb"), None, card(12, name="A100 MIG 3g.40gb")]
    gpus = found(
        [card(0), split],
        nvmlDeviceGetMigMode=lambda c: [int(c is split)] * 2,
        nvmlDeviceGetMaxMigDeviceCount=lambda c: 3,
        nvmlDeviceGetMigDeviceHandleByIndex=lambda c, slot: c.instances[slot] or UNSUPPORTED(),
    )
    node_type = describe_machine(gpus, tmp_path)
    assert (node_type.gpu, node_type.custom) == (1, {"mig-3g.40gb": 2, "pods": ANY})
    world = World(node_type, Nodes(names="n"))
    world.submit_many("job", 3, cpu=0, custom={"mig-3g.40gb": 1})
    first, second = world.alive.values()
    taken = instances_for(first, gpus, ())
    given = gpu_variables(second, gpus, instances_for(second, gpus, taken))
    assert (taken, given["CUDA_VISIBLE_DEVICES"]) == (["GPU-0bab-cdef"], "GPU-0cab-cdef")


def visible(gpus, *numbers, faulty=()):
    world = World(nodes(1, gpu=8))
    world.submit("job", gpu=1)
    [launch] = world.alive.values()
    return gpu_variables(replace(launch, gpus=numbers), gpus, [], faulty)["CUDA_VISIBLE_DEVICES"]


@pytest.mark.parametrize("query", ["HandleByIndex", "PciInfo", "UUID", "Name"])
def test_a_card_that_fails_at_start_hides_no_other(found, query):
    found(EIGHT)
    answer = getattr(pynvml, f"nvmlDeviceGet{query}")

    def ask(which):
        return failing(pynvml.NVML_ERROR_UNKNOWN)() if which in (2, EIGHT[2]) else answer(which)

    gpus = found(EIGHT, **{f"nvmlDeviceGet{query}": ask})
    assert (gpus.model, gpus.memory) == ("A100", 80 * GI)
    assert [bool(uuid) for uuid in gpus.uuids] == [True, True, False, *[True] * 5]
    assert (visible(gpus, 0, 1), visible(gpus, 3)) == ("0,1", "GPU-03ab-cdef")
    with pytest.raises(OSError, match="GPU 2 is missing"):
        visible(gpus, 2)


def test_a_card_that_a_container_may_not_open_is_not_counted(found):
    refuse = failing(pynvml.NVML_ERROR_NO_PERMISSION)
    gpus = found(EIGHT, nvmlDeviceGetHandleByIndex=lambda i: EIGHT[i] if i > 5 else refuse())
    assert visible(gpus, 0, 1) == "0,1"


def test_a_node_keeps_its_type_when_a_card_fails_at_a_later_start(found, tmp_path):
    before = found(EIGHT)
    kind = describe_machine(before, tmp_path)
    after = numbered_as(found([*EIGHT[:7], None]), before.uuids, kind)
    assert (describe_machine(after, tmp_path), after.uuids) == (kind, before.uuids)


def test_jobs_get_numbers_as_far_as_cudas_are_sure(found):
    gpus = found(
        EIGHT,
        nvmlDeviceGetMigMode=lambda c: [int(c.bus == 4)] * 2,
        nvmlDeviceGetMaxMigDeviceCount=lambda c: 1,
        nvmlDeviceGetMigDeviceHandleByIndex=lambda c, _: card(11, name="A100 MIG 7g.80gb"),
    )
    assert (visible(gpus, 2, 3), visible(gpus, 4)) == ("2,3", "GPU-05ab-cdef")
    assert (visible(gpus, 0, faulty=[1]), visible(gpus, 2, faulty=[1])) == ("0", "GPU-02ab-cdef")


def test_cpu_affinity_gives_numa_nodes_where_every_link_reads_sys(found):
    gpus = found(
        EIGHT,
        nvmlDeviceGetTopologyCommonAncestor=lambda *_: pynvml.NVML_TOPOLOGY_SYSTEM,
        nvmlDeviceGetCpuAffinity=lambda c, words: [0xFF << 8 * c.numa] + [0] * (words - 1),
    )
    assert gpus.levels == {"numa": ((0, 1, 2, 3), (4, 5, 6, 7))}


def test_cards_keep_their_numbers_when_one_is_lost_under_running_work(found, tmp_path):
    before = found(EIGHT)
    kind = describe_machine(before, tmp_path)
    after = numbered_as(found(EIGHT[1:]), before.uuids, kind)
    assert (after.devices, describe_machine(after, tmp_path)) == ((-1, *range(7)), kind)
