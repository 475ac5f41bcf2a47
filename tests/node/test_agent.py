"""The agent on folders that stand in for each layout of the kubelet's groups."""

import asyncio
import errno
import os
import subprocess
from types import SimpleNamespace

import pynvml
import pytest

from tests.live import PATIENCE, soon
from tests.node.pods import Folders, check, hosted
from tidecell.messages.agents import CheckpointPlace, Roster
from tidecell.messages.signals import ReplicaSignals
from tidecell.node.agent import network
from tidecell.node.agent.agent import Agent
from tidecell.node.gpus import Gpus

pytestmark = pytest.mark.anyio

WEB = hosted("web", online=True)


@pytest.fixture
def start():
    agents = []

    def sampler(folders, gpus=None, **options):
        agents.append(agent := Agent("n1", folders.root, gpus or Gpus(), **options))
        return lambda *pods: agent.sample(Roster(list(pods)))

    yield sampler
    for agent in agents:
        agent.close()


@pytest.fixture
def folders(tmp_path):
    return Folders(tmp_path / "cgroup")


def failing(code):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    return fail


@pytest.mark.parametrize("above", [(), ("kubelet",)])
@pytest.mark.parametrize("driver", ["cgroupfs", "systemd"])
@pytest.mark.parametrize(
    ("version", "file", "held"), [(1, "cpu.cfs_quota_us", "50000"), (2, "cpu.max", "50000 100000")]
)
async def test_pods_of_each_class_are_found_held_and_let_go(
    tmp_path, start, version, file, held, driver, above
):
    folders = Folders(tmp_path / "cgroup", version, driver, above)
    classes = ("guaranteed", "burstable", "besteffort")
    groups = [folders.pod(qos, qos) for qos in classes]
    folders.pod("web")
    before, sample = folders.contents(), start(folders)
    await sample(WEB, *(hosted(qos, quota=0.5) for qos in classes))
    changed = {p: text for p, text in folders.contents()[0].items() if text != before[0][p]}
    assert changed == {g / file: held for g in groups} | {g / "cpu.idle": "1" for g in groups}
    await sample(*map(hosted, classes))
    assert folders.contents() == before


async def test_only_batch_pods_are_held_and_never_to_more_than_their_limit(folders, start):
    for name in ("web", "firm", "job"):
        folders.pod(name, files={"cpu.max": "100000 100000"})
    before, sample = folders.contents(), start(folders)
    await sample(hosted("firm", batch=False, quota=0.1), hosted("job", cpu_limit=1, quota=3))
    await sample(hosted("web", online=True, quota=0.1), hosted("firm", batch=False))
    assert folders.contents() == before


async def test_a_uid_steers_no_path(folders, start):
    folders.group(folders.pod("job").parent / "podx")
    folders.group(folders.root / "system.slice")
    before, sample = folders.contents(), start(folders)
    uids = ("x/../../../system.slice", str(folders.root / "system.slice"), "*", "", "job", "\0")
    report = await sample(*(hosted(str(i), uid=uid, quota=1) for i, uid in enumerate(uids)))
    assert (report.signals.replicas, folders.contents()) == ([], before)


async def test_a_rewritten_quota_is_held_again_and_lifted_to_the_new_limit(folders, start):
    quota = folders.pod("job", files={"cpu.max": "20000 10000"}) / "cpu.max"
    sample = start(folders)
    await sample(hosted("job", cpu_limit=2, quota=0.5))
    quota.write_text("30000 10000")
    await sample(hosted("job", cpu_limit=3, quota=0.5))
    assert quota.read_text() == "5000 10000"
    await sample(hosted("job", cpu_limit=4))
    assert quota.read_text() == "40000 10000"


async def test_with_no_cpu_idle_the_least_weight_is_used_until_the_pod_leaves(tmp_path, start):
    folders = Folders(tmp_path / "cgroup", idle=False)
    weight, _, sample = folders.pod("job") / "cpu.weight", folders.pod("web"), start(folders)
    for kubelets in ("79", "120"):
        weight.write_text(kubelets)
        report = await sample(WEB, hosted("job"))
        assert weight.read_text() == "1"
    assert check(report, "CPU priority").detail == "cgroup v2 weights"
    await sample(WEB)
    assert weight.read_text() == "120"


async def test_all_is_lifted_when_the_calls_stop_and_held_when_they_resume(folders, start):
    group, _ = folders.pod("job"), folders.pod("web")
    before, sample = folders.contents(), start(folders, patience=0.5)
    for _ in range(2):
        await sample(WEB, hosted("job", quota=1))
        assert (group / "cpu.idle").read_text() == "1"
        await soon(lambda: folders.contents() == before)


async def test_a_pod_that_goes_while_it_is_held_is_no_fault(folders, start):
    group, sample = folders.pod("job"), start(folders)
    await sample(hosted("job", quota=1))
    group.rename(folders.root / "gone")
    report = await sample(hosted("job", quota=1))
    assert (report.signals.can_throttle, report.signals.replicas) == (True, [])


@pytest.mark.parametrize(
    ("code", "cause"), [(errno.EROFS, "Read-only file system"), (errno.EOPNOTSUPP, "Linux 5.7")]
)
async def test_nothing_is_changed_that_could_not_be_undone(
    folders, start, monkeypatch, code, cause
):
    folders.pod("job"), folders.pod("web")
    before = folders.contents()
    monkeypatch.setattr(os, "setxattr", failing(code))
    report = await start(folders)(WEB, hosted("job", quota=1))
    assert (report.signals.can_throttle, folders.contents()) == (False, before)
    assert all(cause in check(report, name).detail for name in ("CPU priority", "CPU quotas"))


async def test_an_agent_may_start_before_the_kubelet(folders, start):
    sample = start(folders)
    report = await sample(hosted("job"))
    assert (check(report, "Pods' cgroups").works, report.signals.can_throttle) == (False, False)
    folders.pod("job")
    assert (await sample(hosted("job"))).signals.can_throttle


async def test_version_2_totals_become_rates_and_the_rest_is_missing(folders, start, monkeypatch):
    times = iter((1.0, 3.0))
    monkeypatch.setattr(
        "tidecell.node.measuring.meter.time", SimpleNamespace(monotonic=times.__next__)
    )
    memory = "anon 1000\nfile 90000\nshmem 24\nanon_thp 512\n"
    folders.pod("job", files={"cpu.stat": "usage_usec 1000000\n", "io.stat": ""})
    folders.pod("blank", files={"cgroup.procs": "0\n"})
    sample, pods = start(folders), (hosted("job"), hosted("blank"))
    await sample(*pods)
    disks = "8:0 rbytes=100 wbytes=200 rios=1 wios=2 dbytes=999\n8:16 rbytes=300 wbytes=0\n"
    used = {"cpu.stat": "usage_usec 4000000\nuser_usec 7\n", "io.stat": disks}
    folders.pod("job", files=used | {"memory.stat": memory})
    job, blank = (await sample(*pods)).signals.replicas
    assert (job.cpu, job.disk, job.memory, job.network) == (1.5, 300, 1024, None)
    assert blank == ReplicaSignals("blank")


@pytest.mark.parametrize(
    ("limit", "booked", "bound"),
    [("4096", 4096, True), ("8192", 4096, False), ("max", 4096, False), ("max", 0, True)],
)
async def test_memory_is_limited_only_if_no_pod_can_outgrow_its_booking(
    folders, start, limit, booked, bound
):
    folders.pod("job", files={"memory.max": limit})
    assert (await start(folders)(hosted("job", memory=booked))).signals.can_limit_memory == bound


@pytest.mark.parametrize(("has_host_pids", "outside"), [(True, [8, 0]), (False, [None, None])])
async def test_no_pods_use_of_a_gpu_is_outside_use(
    folders, start, monkeypatch, has_host_pids, outside
):
    def listing(by_gpu):
        return lambda gpu: [SimpleNamespace(pid=p, usedGpuMemory=n) for p, n in by_gpu[gpu].items()]

    ours, anothers = os.getpid(), os.getppid()
    folders.group(folders.pod("job") / "main", {"cgroup.procs": str(ours)})
    folders.group(folders.pod("unlisted") / "main", {"cgroup.procs": str(anothers)})
    for name, function in {
        "Init": lambda: None,
        "DeviceGetHandleByUUID": str,
        "DeviceGetMemoryInfo": lambda _: SimpleNamespace(used=14),
        "DeviceGetComputeRunningProcesses": listing({"a": {ours: 2, anothers: 4, 1: 8}, "b": {}}),
        "DeviceGetGraphicsRunningProcesses": listing({"a": {ours: 2}, "b": {anothers: 14}}),
    }.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", function)
    monkeypatch.setattr("tidecell.node.agent.pod_meter._has_host_pids", lambda: has_host_pids)
    gpus = Gpus((0, 1), uuids=("a", "b"), levels={"nvlink": ((0, 1),)})
    report = await start(folders, gpus)(hosted("job", gpus=[0]))
    assert [each.outside_memory for each in report.signals.gpus] == outside
    assert report.levels == {"nvlink": [[0, 1]]}


def test_a_nodes_traffic_is_counted_once_on_its_cards(monkeypatch):
    relays = ("lo", "bond0", "cni0", "veth1", "eni3fa", "cali9", "flannel.1", "eth0.100")
    carried = dict.fromkeys(relays, 1000) | {"eth0": 1, "ens5": 2, "enp3s0f1": 4, "ib0": 8}
    monkeypatch.setattr(network, "_by_interface", lambda _: carried)
    assert network.node_bytes(1) == 15


async def test_a_checkpoint_on_a_volume_that_only_the_pod_mounts_is_seen(folders, start, tmp_path):
    (mount := tmp_path / "volume").mkdir()
    script = f"mount -t tmpfs none {mount} && cd {mount} && touch -d @100 old && echo || exit"
    command = ["unshare", "-Urm", "sh", "-c", f"{script}; read _; touch new; read _"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as pod:
        if not pod.stdout.readline():
            pytest.skip("no mount namespace can be made here")
        for name in ("any", "own"):
            folders.group(folders.pod(name) / "main", {"cgroup.procs": str(pod.pid)})
        sample, since = start(folders), {"any": 0, "own": 200}
        pods = [hosted(n, checkpoints=CheckpointPlace(str(mount), None, since[n])) for n in since]

        async def more_than(count):
            async with asyncio.timeout(PATIENCE):
                while len(found := (await sample(*pods)).checkpointed) <= count:
                    await asyncio.sleep(0.01)
            return found

        assert await more_than(0) == ["any"]
        pod.stdin.write(b"\n")
        assert (await more_than(1), list(mount.iterdir())) == (["any", "own"], [])
