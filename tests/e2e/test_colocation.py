"""Real services and jobs on one machine, in real cgroups."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests import serving
from tests.live import eventually, pid_in
from tests.serving import Load, document, url_of
from tests.workers import ahead_of_the_others, groups_for
from tidecell.specs.files import parse_documents

CPUS = sorted(os.sched_getaffinity(0))
SPIN = "while :; do :; done"


@pytest.fixture
def cgroups():
    groups = groups_for("tests")
    if not groups or groups.faults:
        pytest.skip("cgroups of version 1 cannot be made here")
    return groups


def leaves_of(live, attempt):
    held = json.loads((live.state / "running/attempts" / attempt / "confinement").read_text())
    return {controller: Path(leaf) for controller, leaf in held["groups"].items()}


def signal_of(live, name, key):
    found = [each for each in live.client.signals("local")["replicas"] if each["name"] == name]
    return (found[0] | found[0]["signals"])[key] if found else None


def told(live, name):
    return [each["kind"] for each in live.client.decisions(name)]


def test_interference_is_detected_throttled_moved_and_recovered_from(live, cgroups):
    pinned = ["taskset", "-c", str(CPUS[-1])]
    fields = {"resources": {"cpu": 1}, "env": {"WORK": "0.001"}, "slo": {"p99": "25ms"}}
    service = document(command=[*pinned, sys.executable, serving.__file__], **fields)
    live.up().apply(service.replace("sample_every: 0.2", "sample_every: 0.5"))
    with ahead_of_the_others(), Load(url_of(live, 1), threads=12, pause=0.03):
        hog = live.submit("hog", [*pinned, "sh", "-c", SPIN])
        live.reaches(hog, "running")
        leaf = leaves_of(live, f"{hog}.1")["cpu"]

        def harm_until(condition):
            """Turning the kernel's priority round stands in for harm that it cannot prevent."""
            with suppress(OSError):  # The branch goes with the job.
                if cgroups.has_idle:
                    (leaf.parent / "cpu.idle").write_text("0")
                (leaf.parent / "cpu.shares").write_text("262144")
            return condition

        eventually(lambda: harm_until(int((leaf / "cpu.cfs_quota_us").read_text()) > 0))
        eventually(lambda: harm_until("stopped" in told(live, "hog")))
        eventually(lambda: told(live, "bots")[-1] == "recovered")
        throttled = next(
            each for each in live.client.decisions("hog") if each["kind"] == "throttled"
        )
        delay = throttled["reason"]["facts"]["run_queue_delay"]
        eventually(lambda: (signal_of(live, "bots", "run_queue_delay") or delay) < delay / 4)
    assert (delay > 0.5, "disturbed" in told(live, "bots")) == (True, True)
    assert "kept off local" in live.cli("why", "hog").stdout
    assert not leaf.parent.exists()


def test_a_job_beside_an_idle_service_keeps_its_share_against_outsiders(live, cgroups):
    spin = ["taskset", "-c", str(CPUS[-1]), "sh", "-c", f"echo $$ > $0; {SPIN}"]
    with subprocess.Popen([*spin, "outsider"], cwd=live.folder) as outsider:
        try:
            live.up().apply(document())
            url_of(live, 1)
            live.submit("job", [*spin, "pid"], priority="P3", cpu=1)
            both = psutil.Process(pid_in(live.folder / "pid")), psutil.Process(outsider.pid)

            def seconds():
                return [sum(each.cpu_times()[:2]) for each in both]

            before = seconds()
            eventually(lambda: sum(seconds()) > sum(before) + 2)
            job, other = (now - then for now, then in zip(seconds(), before, strict=True))
            assert job > other / 10
            eventually(lambda: "processes outside Tidecell use" in live.cli("why", "job").stdout)
        finally:
            outsider.kill()


def test_a_job_may_use_more_than_the_memory_that_goes_with_its_gpus(live, cgroups):
    name = live.up().client.nodes()[0]["type"]
    live.apply(f"{{kind: NodeType, name: {name}, cpu: 2, memory: 640Mi}}")
    live.submit("job", [sys.executable, "-c", "b'x' * 2**27"], gpu=0.1)
    assert live.finished("job")["state"] == "succeeded"


def test_a_job_over_its_memory_is_told_so_and_nothing_is_left_of_it(live, cgroups):
    grab = f"{sys.executable} -c 'b\"x\" * 2**28'"
    live.up().apply("kind: Settings\nsample_every: 0.2")
    live.submit("greedy", f"echo $$ > pid; cat /proc/self/cgroup; {grab}; sleep 600", memory="64Mi")
    ended = live.finished("greedy")
    assert ended["reason"]["message"] == "it was killed for memory: it used more than its 64Mi"
    assert not psutil.pid_exists(pid_in(live.folder / "pid"))
    branches = {
        line.split("/")[-2] for line in live.client.logs("greedy").split() if "tidecell-" in line
    }
    eventually(
        lambda: not any((p / b).exists() for p in cgroups.parents.values() for b in branches)
    )
    assert len(branches) == 1


@pytest.mark.skipif(psutil.cpu_count(logical=False) < 2, reason="it needs two cores")
def test_jobs_leave_a_services_whole_core_and_get_it_back(live):
    live.up().submit("job", "echo $$ > pid; sleep 600")
    job = psutil.Process(pid_in(live.folder / "pid"))
    command = f"echo $$ > own; exec {sys.executable} {serving.__file__}"
    live.apply(document(command=command, whole_cores=True))
    own = psutil.Process(pid_in(live.folder / "own")).cpu_affinity()
    assert sorted(own + job.cpu_affinity()) == CPUS
    (live.folder / "own").unlink()
    live.apply(
        document(
            command=command, whole_cores=True, version="v2", rollout={"step": 1, "step_time": 0}
        )
    )
    successor = psutil.Process(pid_in(live.folder / "own"))
    eventually(lambda: len(live.client.service("bots")["replicas"]) == 1)
    assert sorted(successor.cpu_affinity() + job.cpu_affinity()) == CPUS
    live.client.delete("service", "bots")
    assert job.cpu_affinity() == CPUS


@pytest.mark.parametrize("way", ["pid", "pid_file", "unit"])
def test_an_adopted_process_is_measured_and_harvested_around_and_never_touched(live, way):
    with subprocess.Popen(["sleep", "600"]) as game:
        try:
            live.write(f"{game.pid}\n", "game.pid")
            live.write("#!/bin/sh\n[ $5 = game.service ] && cat game.pid", "systemctl").chmod(0o755)
            target = {"pid": game.pid, "pid_file": "game.pid", "unit": "game.service"}[way]
            before = Path(f"/proc/{game.pid}/cgroup").read_text()
            cpus = live.up().client.nodes()[0]["cpu"]
            fields = {"adopt": {way: target}, "env": {"PATH": f"{live.folder}:/usr/bin:/bin"}}
            service = {"kind": "Service", "name": "game", "resources": {"cpu": cpus}} | fields
            live.apply(f"kind: Settings\nsample_every: 0.1\n---\n{json.dumps(service)}")
            assert live.finished(live.submit("batch", "true", cpu=cpus / 2))["state"] == "succeeded"
            assert "started on loan" in live.printed()
            resident = psutil.Process(game.pid).memory_info().rss
            assert signal_of(live, "game", "memory") == pytest.approx(resident, rel=0.5)
            live.cli("delete", "service", "game")
            assert (game.poll(), Path(f"/proc/{game.pid}/cgroup").read_text()) == (None, before)
        finally:
            game.kill()


def test_signals_checks_and_a_calibration_can_be_read(live):
    assert "no server answers" in live.cli("doctor").stderr
    live.up().apply(document(env={"WORK": "0.0005"}))
    url_of(live, 1)
    checks = json.loads(live.cli("doctor", "-o", "json").stdout)
    assert {each["name"]: each["works"] for each in checks}["GPU shares"] is False
    eventually(lambda: signal_of(live, "bots", "cpu") is not None)
    table = live.cli("get", "signals", "-o", "wide").stdout
    header, row = (line.split() for line in table.splitlines())
    assert (header[-1], row[1], row[-1]) == ("P99", "bots", "-")
    proposal = live.cli("calibrate", "bots", "--rate", 200, "--duration", 4).stdout
    [service] = parse_documents(f"kind: Service\nname: bots\n{proposal}").items
    assert service.interference.latency_rise >= 0.1
    assert service.interference.run_queue_delay >= 0.02


def test_an_adopted_service_is_ready_just_while_its_process_is_there(live):
    live.up().apply("kind: Service\nname: game\nadopt: {pid_file: game.pid}")
    live.writes("game", "cannot adopt pid_file game.pid: No such file")
    assert "there is no process at its pid_file game.pid" in live.cli("why", "game").stdout
    for _ in range(2):
        with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as game:
            live.write(f"{game.pid}\n", "game.pid")
            live.writes("game", f"watching process {game.pid}")
            eventually(lambda: live.client.service("game")["ready"])
        live.writes("game", f"process {game.pid} has exited")
    assert "lost a replica" not in live.printed()
