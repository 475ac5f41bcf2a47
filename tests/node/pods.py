"""A kubelet's control groups, real or as plain folders, and an agent in a process of its own."""

import os
import signal
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import httpx
from pydantic import TypeAdapter

from tests.live import PATIENCE, TIDECELL
from tidecell.messages.agents import AgentReport, HostedPod, Roster

TOKEN = "s3cret"
FILES = {
    1: {"cpu.shares": "2048", "cpu.cfs_quota_us": "-1", "cpu.cfs_period_us": "100000"},
    2: {"cpu.weight": "79", "cpu.max": "max 100000"},
}


def uid_of(name):
    return f"{name}-0a1b-4c2d"


def hosted(name, online=False, **fields):
    defaults = {"uid": uid_of(name), "batch": not online, "cpu_request": 2, "cpu_limit": None}
    return HostedPod(name, online=online, **defaults | fields)


def check(report, name):
    return next(each for each in report.checks if each.name == name)


def steps(name, qos, driver="cgroupfs", above=()):
    """The folders from the root to a pod's."""
    names = [*above, "kubepods", *[qos] * (qos != "guaranteed"), f"pod{uid_of(name)}"]
    if driver == "cgroupfs":
        return names
    names = [each.replace("-", "_") for each in names]
    return ["-".join(names[: depth + 1]) + ".slice" for depth in range(len(names))]


class Folders:
    """Stands in for the file system, with none of the kernel's rules."""

    def __init__(self, root, version=2, driver="systemd", above=(), idle=True):
        self.root, self._naming = root, (driver, above)
        self._mount = root if version == 2 else root / "cpu,cpuacct"
        self._files = FILES[version] | ({"cpu.idle": "0"} if idle else {})
        self._mount.mkdir(parents=True)
        if version == 2:
            (root / "cgroup.controllers").write_text("cpu io memory\n")

    def pod(self, name, qos="burstable", files=None):
        group = self._mount
        for step in steps(name, qos, *self._naming):
            if not (group := group / step).exists():
                self.group(group)
        return self.group(group, files)

    def group(self, path, files=None):
        path.mkdir(exist_ok=True)
        for name, text in (self._files | (files or {})).items():
            (path / name).write_text(text)
        return path

    def contents(self):
        files = {p: p.read_text() for p in self.root.rglob("*") if p.is_file()}
        return files, {p: os.listxattr(p) for p in self.root.rglob("*/")}


class Kernel:
    """Real groups of version 1, beneath those of this process."""

    def __init__(self, root):
        self.root, self._made, self._processes = root, [], []

    def mount(self):
        """Raises OSError if this machine does not allow it."""
        root = self.root
        root.mkdir()
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, names, own = line.split(":", 2)
            if {"cpu", "cpuacct", "memory", "blkio"} & set(names.split(",")):
                group = Path("/sys/fs/cgroup", names, own[1:], f"tidecell-test-{os.getpid()}")
                (root / names).symlink_to(self._make(group))
        self._cpu = next((m for m in root.iterdir() if "cpu" in m.name.split(",")), None)
        if not self._cpu:
            raise FileNotFoundError("there is no cpu controller of version 1")

    def container(self, name, qos="burstable", container="main", limit=None):
        """Its folder under the cpu controller."""
        path = [*steps(name, qos), container]
        for mount in self.root.iterdir():
            for depth in range(len(path)):
                self._make(mount.joinpath(*path[: depth + 1]))
        folder = self._cpu.joinpath(*path)
        for group in (folder.parent, folder) if limit else ():
            (group / "cpu.cfs_quota_us").write_text(str(round(limit * 100_000)))
        return folder

    def run(self, container, script, wrapper=()):
        """The script starts once it is in the groups, and prints a line when it is ready."""
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        command = [*wrapper, sys.executable, "-c", f"input()\n{script}"]
        self._processes.append(process := subprocess.Popen(command, cwd=self.root.parent, **pipes))
        for mount in self.root.iterdir():
            (mount / container.relative_to(self._cpu) / "cgroup.procs").write_text(str(process.pid))
        step(process)
        return process

    def close(self):
        for process in self._processes:
            with process:
                process.kill()
        for group in reversed(self._made):
            group.rmdir()

    def _make(self, group):
        if not group.exists():
            group.mkdir()
            self._made.append(group)
        return group


def step(process):
    process.stdin.write(b"\n")
    assert process.stdout.readline()


class LiveAgent:
    def __init__(self, root, token_file):
        options = ["--name=n1", "--port=0", f"--token-file={token_file}", f"--cgroup-root={root}"]
        self.process = subprocess.Popen([TIDECELL, "node", *options], stderr=subprocess.PIPE)
        greeting = self.process.stderr.readline().decode()
        assert "listening on 127.0.0.1" in greeting
        self.port = int(greeting.split()[-1])

    def post(self, token=TOKEN, **options):
        headers = {"Authorization": b"Bearer " + token.encode()} if token else {}
        url = f"http://127.0.0.1:{self.port}/sample"
        return httpx.post(url, headers=headers, trust_env=False, timeout=PATIENCE, **options)

    def sample(self, *pods):
        answer = self.post(json=asdict(Roster(list(pods)))).raise_for_status()
        return TypeAdapter(AgentReport).validate_json(answer.content)

    def end(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        assert b"Traceback" not in self.process.communicate(timeout=PATIENCE)[1]
        return self.process.returncode
