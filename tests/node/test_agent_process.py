"""`tidecell node` as a process. Tests that take `kernel` use this machine's own cgroup v1."""

import json
import os
import shutil
import signal
import subprocess
from dataclasses import asdict

import psutil
import pytest

from tests.live import PATIENCE, eventually
from tests.node.pods import TOKEN, Folders, Kernel, LiveAgent, check, hosted, step
from tidecell.messages.agents import MAX_ROSTER_BYTES

HOG = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); print(flush=True)\n"
HOG += "while True: pass"
# On each line of input it computes, writes a file, and sends to itself.
WORKER = """
import os, socket, sys, time
server = socket.create_server(("127.0.0.1", 0))
sender, receiver = socket.create_connection(server.getsockname()), server.accept()[0]
held = b"x" * 2**26
print(flush=True)
for _ in sys.stdin:
    with open("data", "wb") as file:
        file.write(held[: 2**22])
        os.fsync(file.fileno())
    for _ in range(64):
        sender.sendall(held[: 2**14])
        receiver.recv(2**14, socket.MSG_WAITALL)
    began = time.process_time()
    while time.process_time() < began + 0.2:
        pass
    print(flush=True)
"""
WAITER = "print(flush=True); input()"


@pytest.fixture
def start(tmp_path):
    started = []

    def agent(root):
        started.append(LiveAgent(root, tmp_path / "token"))
        return started[-1]

    (tmp_path / "token").write_text(f"{TOKEN}\n")
    yield agent
    for each in started:
        if each.process.returncode is None:
            assert each.end() == 0


@pytest.fixture
def kernel(tmp_path):
    kernel = Kernel(tmp_path / "cgroup")
    try:
        try:
            kernel.mount()
        except OSError as error:
            pytest.skip(f"no cgroup v1 can be made here: {error}")
        yield kernel
    finally:
        kernel.close()


def read(file):
    return file.read_text().strip()


def periods_of(container):
    return int(read(container / "cpu.stat").split("nr_periods ")[1].split()[0])


def test_the_token_may_come_late_and_change(start, tmp_path):
    folders, token, empty = Folders(tmp_path / "cgroup"), tmp_path / "token", {"pods": []}
    group = folders.pod("job")
    token.unlink()
    agent = start(folders.root)
    assert agent.post(json=empty).status_code == 503
    token.write_text("\n")
    assert agent.post(None, json=empty).status_code == 503
    token.write_text(TOKEN)
    assert agent.sample().signals.node == "n1"
    token.write_text("newer")
    for wrong in (TOKEN, None, "néwer", "newer1"):
        assert agent.post(wrong, json={"pods": [asdict(hosted("job", quota=1))]}).status_code == 401
    assert read(group / "cpu.max") == "max 100000"
    assert agent.post("newer", json=empty).status_code == 200


def test_a_bad_roster_is_refused_with_the_cause(start, tmp_path):
    agent = start(Folders(tmp_path / "cgroup").root)
    for body, status, cause in [
        ("{", 400, "the body: Invalid JSON"),
        ('{"pods": [{}]}', 400, "pods.0.attempt: Field required"),
        (json.dumps({"pods": [asdict(hosted("a", quota=-1))]}), 400, "pods.0: CPUs go from 0"),
        (json.dumps({"pods": [asdict(hosted("a", quota=float("nan")))]}), 400, "pods.0"),
        (" " * (MAX_ROSTER_BYTES + 1), 413, str(MAX_ROSTER_BYTES)),
    ]:
        answer = agent.post(content=body)
        assert (answer.status_code, cause in answer.text) == (status, True), answer.text


def test_an_agent_that_cannot_start_says_why_and_lifts_nothing(start, live, tmp_path):
    folders = Folders(tmp_path / "cgroup")
    group, agent = folders.pod("job"), start(folders.root)
    agent.sample(hosted("job", quota=1))
    common = ("node", "--name=n1", "--token-file=token", f"--port={agent.port}", "--cgroup-root")
    assert "Address already in use" in live.cli(*common, folders.root, code=2).stderr
    assert "is not a folder" in live.cli(*common, "absent", code=2).stderr
    assert read(group / "cpu.max") == "100000 100000"


def test_a_pod_is_measured_over_all_its_containers(kernel, start):
    kernel.run(kernel.container("web", container="pause"), WAITER)
    worker, agent = kernel.run(kernel.container("web"), WORKER), start(kernel.root)
    kernel.run(kernel.container("quiet", "besteffort"), WAITER)
    pods = hosted("web", online=True), hosted("quiet"), hosted("unborn")
    first, _ = agent.sample(*pods).signals.replicas
    assert (first.cpu, first.disk, first.network, first.run_queue_delay) == (None,) * 4
    step(worker)
    report = agent.sample(*pods)
    web, quiet = report.signals.replicas
    assert quiet.cpu < web.cpu / 10 < 0.11
    assert quiet.memory < 2**24 < 2**26 < web.memory < 2**27
    assert (quiet.network, quiet.disk, quiet.run_queue_delay) == (0, 0, None)
    # Whatever the time between the samples, it carried 2 MiB for 0.2 s of CPU.
    assert web.network / web.cpu == pytest.approx(2**21 / 0.2, rel=0.5)
    assert web.disk >= 0
    assert web.run_queue_delay >= 0
    assert report.signals.memory_total > report.signals.memory_available > 0
    assert "none for 1 pod" in check(report, "Pods' cgroups").detail


def test_a_pod_with_a_network_of_its_own_is_measured_by_its_interfaces(kernel, start):
    if not shutil.which("ip") or subprocess.run(["unshare", "-n", "true"]).returncode:
        pytest.skip("no network namespace can be made here")
    # Both ends of the link are in the pod's namespace, which has no other.
    script = """
import socket, subprocess
link = "link add eth0 type veth peer name far\\nlink set eth0 up\\nlink set far up\\n"
subprocess.run(["ip", "-batch", "-"], input=link, text=True)
wire = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
print(flush=True)
input()
for _ in range(1000):
    wire.sendto(bytes(1000), ("eth0", 0))
print(flush=True)
input()
"""
    sender = kernel.run(kernel.container("job"), script, wrapper=["unshare", "-n"])
    agent = start(kernel.root)
    assert agent.sample(hosted("job")).signals.replicas[0].network is None
    step(sender)
    assert agent.sample(hosted("job")).signals.replicas[0].network > 1e6 / PATIENCE


@pytest.mark.parametrize("limit", [None, 1.5])
def test_a_quota_holds_a_busy_pod_and_is_lifted_to_its_limit(kernel, start, limit):
    main, agent = kernel.container("job", limit=limit), start(kernel.root)
    files = [group / "cpu.cfs_quota_us" for group in (main.parent, main)]
    before = [*map(read, files)]
    kernel.run(main, HOG)
    held = hosted("job", cpu_limit=limit, quota=0.1)
    assert agent.sample(held).signals.can_throttle
    assert [*map(read, files)] == (["150000", "10000"] if limit else ["10000", "-1"])
    eventually(lambda: periods_of(main if limit else main.parent) >= 10)
    assert 0 < agent.sample(held).signals.replicas[0].cpu < 0.2
    agent.sample(hosted("job", cpu_limit=limit))
    assert [*map(read, files)] == before


def test_a_container_with_a_limit_can_start_in_a_pod_that_is_held(kernel, start):
    kernel.container("job", limit=2)
    agent, held = start(kernel.root), hosted("job", cpu_limit=2, quota=0.5)
    agent.sample(held)
    again = kernel.container("job", container="again", limit=2)
    agent.sample(held)
    assert read(again / "cpu.cfs_quota_us") == "50000"


@pytest.mark.parametrize(
    ("batch", "online"),
    [
        ("burstable", "burstable"),
        ("guaranteed", "burstable"),
        ("besteffort", "guaranteed"),
        ("burstable", "guaranteed"),
    ],
)
def test_batch_work_gets_only_what_is_left_wherever_the_check_says_so(kernel, start, batch, online):
    containers = kernel.container("job", batch), kernel.container("web", online)
    if batch == "besteffort":
        (containers[0].parents[1] / "cpu.shares").write_text("2")  # As the kubelet does.
    agent, pods = start(kernel.root), (hosted("job"), hosted("web", online=True))
    processes = [psutil.Process(kernel.run(each, HOG).pid) for each in containers]
    agent.sample(*pods)
    began = sum(processes[1].cpu_times()[:2])
    eventually(lambda: sum(processes[1].cpu_times()[:2]) > began + 0.5)
    report = agent.sample(*pods)
    job, web = report.signals.replicas
    shielded = (batch, online) != ("burstable", "guaranteed")
    assert (check(report, "CPU priority").works, job.cpu < web.cpu / 5) == (shielded, shielded)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_nothing_stays_held_after_an_agent_stops_or_is_replaced(kernel, start, number):
    free, limited = kernel.container("free"), kernel.container("limited", "guaranteed", limit=2)
    kernel.container("web")
    (free.parent / "cpu.shares").write_text("307")
    groups, names = (free.parent, limited.parent, limited), ("cpu.shares", "cpu.cfs_quota_us")

    def state():
        return [(os.listxattr(g), *(read(g / name) for name in names)) for g in groups]

    before, agent = state(), start(kernel.root)
    agent.sample(
        hosted("free", quota=1), hosted("limited", cpu_limit=2, quota=1), hosted("web", online=True)
    )
    assert all(now[1:] != then[1:] for now, then in zip(state(), before, strict=True))
    agent.end(number)
    if number == signal.SIGKILL:
        assert state() != before
        start(kernel.root)
    assert state() == before
