from types import SimpleNamespace

import pynvml
import pytest

from tests.harness import World, nodes
from tidecell.messages.signals import GpuSignals, NodeSignals
from tidecell.node.measuring.gpu_meter import GpuMeter

QUERIES = (
    *("UtilizationRates", "MemoryInfo", "RemappedRows", "TotalEccErrors", "FieldValues"),
    *("ComputeRunningProcesses", "GraphicsRunningProcesses", "MPSComputeRunningProcesses"),
    "NumaNodeId",
)
UNKNOWN = pynvml.NVMLError(pynvml.NVML_ERROR_UNKNOWN)


class Nvml:
    """A mock with the cards `a` and `b`. `answers` has those of `a`; the rest are not supported."""

    def __init__(self, monkeypatch):
        self.answers, self.xids, self.opened, self.inits, self.watched = {}, [], 0, 0, set()
        functions = {f"DeviceGet{name}": self._query(name) for name in QUERIES} | {
            "Init": lambda: self._open(1),
            "Shutdown": lambda: self._open(-1),
            "DeviceGetHandleByUUID": lambda uuid: uuid.encode() or self._raise(UNKNOWN),
            "EventSetCreate": object,
            "EventSetFree": lambda _: self.watched.clear(),
            "DeviceRegisterEvents": lambda handle, *_: self.watched.add(handle),
            "EventSetWait": self._wait,
        }
        for name, function in functions.items():
            monkeypatch.setattr(pynvml, f"nvml{name}", function)

    def _open(self, step):
        self.opened, self.inits = self.opened + step, self.inits + (step > 0)

    def _raise(self, error):
        raise error

    def _wait(self, *_):
        if not (self.xids and b"a" in self.watched):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_TIMEOUT)
        return SimpleNamespace(device=b"a", eventData=self.xids.pop(0))

    def _query(self, name):
        def ask(handle, *_):
            assert self.opened
            unsupported = pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
            answer = self.answers.get(name, unsupported) if handle == b"a" else unsupported
            return self._raise(answer) if isinstance(answer, Exception) else answer

        return ask


@pytest.fixture
def nvml(monkeypatch):
    return Nvml(monkeypatch)


def verdict(action):
    return [SimpleNamespace(nvmlReturn=0, value=SimpleNamespace(uiVal=action))]


def listed(held):
    return [SimpleNamespace(pid=pid, usedGpuMemory=size) for pid, size in held.items()]


def faults(meter, **options):
    return [bool(each.fault) for each in meter.measure({}, **options)]


def test_what_a_card_will_not_say_is_missing(nvml):
    nvml.answers = {"UtilizationRates": SimpleNamespace(gpu=95, memory=40)}
    nvml.answers["ComputeRunningProcesses"] = pynvml.NVMLLibraryMismatchError("an old driver")
    assert GpuMeter(("a", "b")).measure({}) == [GpuSignals(0, 0.95, 0.4), GpuSignals(1)]


@pytest.mark.parametrize("sees_all", [True, False])
@pytest.mark.parametrize(("users", "outside"), [({}, 20), ({0: {7}}, 16), ({0: {99}}, None)])
def test_memory_that_no_replica_holds_is_outside_use(nvml, users, outside, sees_all):
    nvml.answers["MemoryInfo"] = SimpleNamespace(used=20)
    nvml.answers["ComputeRunningProcesses"] = listed({7: 4, 8: 16})
    assert GpuMeter(("a",), sees_all).measure(users)[0].outside_memory == outside


@pytest.mark.parametrize(
    ("sees_all", "answers", "outside"),
    [(True, {}, 0), (False, {"NumaNodeId": 0}, 0), (False, {}, 60)],
)
def test_memory_that_no_process_holds_counts_only_if_some_may_be_hidden(
    nvml, sees_all, answers, outside
):
    nvml.answers = answers | {"MemoryInfo": SimpleNamespace(used=60), "ComputeRunningProcesses": []}
    assert GpuMeter(("a",), sees_all).measure({})[0].outside_memory == outside


@pytest.mark.parametrize("kind", ["Graphics", "MPSCompute"])
def test_a_replicas_own_graphics_or_mps_process_is_no_outsider(nvml, kind):
    nvml.answers["MemoryInfo"] = SimpleNamespace(used=20)
    nvml.answers["ComputeRunningProcesses"] = listed({7: 4})
    nvml.answers[f"{kind}RunningProcesses"] = listed({8: 13, 9: 3})
    assert GpuMeter(("a",)).measure({0: {7, 8}})[0].outside_memory == 3


@pytest.mark.parametrize(
    ("answers", "xid", "fatal"),
    [
        ({"UtilizationRates": pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)}, None, True),
        ({"RemappedRows": (0, 9, 0, 1)}, None, True),
        ({"TotalEccErrors": 1}, None, True),
        ({"TotalEccErrors": 1, "RemappedRows": (0, 1, 1, 0)}, None, False),
        ({"TotalEccErrors": 0}, None, False),
        ({}, 79, True),
        ({}, 119, True),
        ({}, 13, False),
        ({}, 94, False),
        ({"FieldValues": verdict(pynvml.NVML_GPU_RECOVERY_ACTION_GPU_RESET)}, None, True),
        ({"FieldValues": verdict(pynvml.NVML_GPU_RECOVERY_ACTION_NODE_REBOOT)}, 13, True),
        ({"FieldValues": verdict(pynvml.NVML_GPU_RECOVERY_ACTION_NONE)}, 48, False),
        ({"FieldValues": [SimpleNamespace(nvmlReturn=pynvml.NVML_ERROR_NOT_SUPPORTED)]}, 48, True),
    ],
)
def test_only_a_fatal_fault_is_one_and_only_of_its_card(nvml, answers, xid, fatal):
    nvml.answers, nvml.xids = answers, [31, xid] if xid else []
    assert faults(GpuMeter(("a", "b"))) == [fatal, False]


def test_a_card_that_is_not_found_is_broken(nvml):
    assert faults(GpuMeter(("", "b"))) == [True, False]


def test_a_card_that_answers_only_errors_is_broken_once_that_lasts(nvml):
    meter, nvml.answers = GpuMeter(("a", "b")), dict.fromkeys(QUERIES, UNKNOWN)
    assert [faults(meter) for _ in range(3)] == [[False, False]] * 2 + [[True, False]]
    nvml.answers["MemoryInfo"] = SimpleNamespace(used=0)
    assert faults(meter) == [False, False]


def test_a_broken_card_is_let_go_until_it_is_mended(nvml):
    meter, world = GpuMeter(("a", "b")), World(nodes(1, gpu=2))

    def sample():
        set_aside = world.core.gpus_set_aside().get("n1", ())
        world.tell(NodeSignals("n1", gpus=meter.measure({}, set_aside=set_aside)))
        return list(world.node("n1").broken_gpus), nvml.opened

    assert (sample(), sample(), nvml.inits) == (([], 1), ([], 1), 1)
    nvml.xids = [79]
    meter.measure({})  # This sample never reaches the server.
    assert (sample(), sample(), sample()) == (([0], 0),) * 3
    world.break_node("n1", 0, broken=False)
    assert sample() == ([], 1)
    world.break_node("n1", 1)
    assert sample() == ([1], 0)


@pytest.mark.parametrize(("action", "is_kept"), [(1, False), (4, True)])
def test_work_goes_on_if_the_driver_says_that_it_is_safe(nvml, action, is_kept):
    world = World(nodes(1, gpu=1))
    world.submit_many("job", 2, gpu=1)
    nvml.answers["FieldValues"] = verdict(action)
    world.tell(NodeSignals("n1", gpus=GpuMeter(("a",)).measure({})))
    world.restart()
    assert world.running() == ({"job0"} if is_kept else set())
    world.cancel("job0")
    assert world.state("job1") == "waiting"
