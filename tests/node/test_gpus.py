import os
from types import SimpleNamespace
from unittest.mock import ANY

import pynvml
import pytest

from tests.harness import Nodes, World, nodes
from tidecell.messages.signals import GpuSignals
from tidecell.node.gpu_sharing import gpu_variables, instances_for
from tidecell.node.gpus import find_gpus, numbered_as
from tidecell.node.machine import describe_machine
from tidecell.node.measuring.gpu_meter import GpuMeter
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
    gpus = found([card(0), card(1, name="Tesla T4", memory=16 * GI), None])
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


def test_a_fraction_is_enforced_only_where_mps_runs(found, monkeypatch, tmp_path):
    gpus, world = found([card(0)]), World(nodes(1, gpu=1))
    world.submit("job", gpu=0.25, gpu_memory="8Gi")
    [launch] = world.alive.values()
    monkeypatch.setenv("CUDA_MPS_PIPE_DIRECTORY", str(tmp_path))
    assert not any("MPS" in name for name in gpu_variables(launch, gpus, []))
    (tmp_path / "nvidia-cuda-mps-control.pid").write_text(f"{os.getpid()}\n")
    given = gpu_variables(launch, gpus, [])
    assert given["CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"] == "25"
    assert given["CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"] == "0=8192MB"
    assert given["CUDA_VISIBLE_DEVICES"] == "GPU-00ab-cdef"


@pytest.fixture
def measured(found):
    def measure(users, **answers):
        queries = ("UtilizationRates", "MemoryInfo", "ComputeRunningProcesses", "RemappedRows")
        functions = dict.fromkeys((*queries, "TotalEccErrors"), UNSUPPORTED)
        functions |= {k: v if callable(v) else lambda *_, v=v: v for k, v in answers.items()}
        named = {f"nvmlDeviceGet{name}": function for name, function in functions.items()}
        gpus = found([card(0)], nvmlDeviceGetHandleByUUID=str, **named)
        return GpuMeter(gpus.uuids).measure(users)[0]

    return measure


def test_what_a_card_will_not_say_is_missing(measured):
    assert measured({}) == GpuSignals(0)
    signals = measured({}, UtilizationRates=SimpleNamespace(gpu=95, memory=40))
    assert (signals.busy, signals.memory_busy) == (0.95, 0.4)


@pytest.mark.parametrize(("users", "outside"), [({}, 20), ({0: {7}}, 16), ({0: {99}}, None)])
def test_memory_that_no_replica_holds_is_outside_use(measured, users, outside):
    listed = [SimpleNamespace(pid=7, usedGpuMemory=4), SimpleNamespace(pid=8, usedGpuMemory=16)]
    memory = SimpleNamespace(total=24, used=20)
    assert (
        measured(users, MemoryInfo=memory, ComputeRunningProcesses=listed).outside_memory == outside
    )


@pytest.mark.parametrize(
    ("answers", "fatal"),
    [
        ({"UtilizationRates": failing(pynvml.NVML_ERROR_GPU_IS_LOST)}, True),
        ({"RemappedRows": (0, 9, 0, 1)}, True),
        ({"TotalEccErrors": 1}, True),
        ({"TotalEccErrors": 1, "RemappedRows": (0, 1, 1, 0)}, False),
        ({"TotalEccErrors": 0}, False),
    ],
)
def test_only_a_fatal_fault_is_one(measured, answers, fatal):
    assert bool(measured({}, **answers).fault) == fatal


def test_cards_keep_their_numbers_when_one_is_lost_under_running_work(found, tmp_path):
    def by_uuid(uuid):
        return UNSUPPORTED() if uuid == "GPU-00ab-cdef" else card(1)

    before = found(EIGHT)
    kind = describe_machine(before, tmp_path)
    after = numbered_as(found([None, *EIGHT[1:]]), before.uuids, kind)
    assert (after.devices, describe_machine(after, tmp_path)) == ((-1, *range(7)), kind)
    queries = (
        "UtilizationRates",
        "MemoryInfo",
        "ComputeRunningProcesses",
        "RemappedRows",
        "TotalEccErrors",
    )
    found(
        [], nvmlDeviceGetHandleByUUID=by_uuid, **{f"nvmlDeviceGet{q}": UNSUPPORTED for q in queries}
    )
    assert [bool(each.fault) for each in GpuMeter(after.uuids).measure({})] == [True] + [False] * 7
