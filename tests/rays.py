"""A real Ray cluster on this machine, with pretended GPUs, and Tidecell on it."""

import json
import os
import secrets
import select
import shutil
import socket
import subprocess
import sys
import tempfile
import textwrap
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.live import PATIENCE, Live, eventually, free_port, kill_replicas
from tests.workers import sweep_groups_of

_NODE = """
import json, signal, sys
from tidecell.node.private_ray import start_node
node = start_node(**json.loads(sys.argv[1]))
signal.pause()
"""
_QUICK_TO_NOTICE = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 500,
    "health_check_timeout_ms": 5000,
    "health_check_failure_threshold": 3,
}
# Else Ray starts a worker for each CPU ahead of need, and ends those that are idle for a second.
_FEW_STARTS = {
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_num_workers_soft_limit": "8",
}


def is_offline():
    up = [name for name, stats in psutil.net_if_stats().items() if stats.isup]
    return "OFFLINE_TESTS" in os.environ and up == ["lo"]


def need_offline():
    if not is_offline():
        assert "CI" not in os.environ, "CI must run the tests under tests/offline"
        pytest.skip("Ray and torchrun probe outside addresses; run this under tests/offline")


def quiet_environment(home):
    """With these, Ray asks nobody outside anything."""
    home.mkdir(exist_ok=True)
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("RAY_", "XDG_"))}
    return kept | {
        "HOME": str(home),
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }


class RayCluster:
    """Its nodes are n1, n2 and so on. The first is the head."""

    def __init__(self, prestart=False):
        assert is_offline()
        self.folder = Path(tempfile.mkdtemp(prefix="ray-"))  # Short, since sockets go in it.
        self.address = f"127.0.0.1:{free_port()}"
        self.env = quiet_environment(self.folder / "home") | {"RAY_AUTH_MODE": "token"}
        self.env["RAY_AUTH_TOKEN"] = secrets.token_hex()
        self.env |= {} if prestart else _FEW_STARTS
        self._nodes = {}

    def start(self, count=3, **options):
        self.add("n1", **options)
        eventually(self._listens)
        for number in range(2, count + 1):
            self.add(f"n{number}", **options)
        eventually(lambda: all(map(self.raylet, self._nodes)))
        return self

    def add(self, name, gpus=4, cpus=4, resources=None, labels=None):
        stated = {
            "folder": tempfile.mkdtemp(dir=self.folder),
            "node_name": name,
            "node_ip_address": "127.0.0.1",
            "num_gpus": gpus,
            "num_cpus": cpus,
            "memory": 2**34,
            "object_store_memory": 80 * 2**20,
            "resources": resources or {},
            "labels": {"allow-co-locate": "true"} | (labels or {}),
            "include_log_monitor": False,
        }
        head = {
            "gcs_server_port": int(self.address.partition(":")[2]),
            "include_dashboard": False,
            "no_monitor": True,
            "_system_config": _QUICK_TO_NOTICE,
        }
        stated |= {"gcs_address": self.address} if self._nodes else head
        command = [sys.executable, "-c", _NODE, json.dumps(stated)]
        with (self.folder / f"{name}.log").open("a") as log:
            self._nodes[name] = psutil.Popen(command, env=self.env, stdout=log, stderr=log)

    def raylet(self, name):
        assert self._nodes[name].poll() is None, (self.folder / f"{name}.log").read_text()
        return next((p for p in self._nodes[name].children() if p.name() == "raylet"), None)

    def actor(self, name):
        """The process of Tidecell's actor there."""
        with suppress(psutil.Error):
            children = self.raylet(name).children()
            return next((p for p in children if "NodeActor" in " ".join(p.cmdline())), None)
        return None

    def node_folders(self):
        """Where Tidecell's actors keep their files."""
        return list((self.folder / "home").glob(".local/state/tidecell-node/*/*"))

    def kill(self, name):
        """Ray's own processes on a node. Tidecell's replicas there must end by themselves."""
        node = self._nodes.pop(name)
        daemons = node.children() if node.poll() is None else []
        for process in (node, *daemons, *(p for each in daemons for p in each.children())):
            with suppress(psutil.Error):
                process.kill()
        node.wait()

    def close(self):
        for name in reversed(list(self._nodes)):
            self.kill(name)
        kill_replicas(self.folder / "home")
        for folder in self.node_folders():
            sweep_groups_of(folder)
        shutil.rmtree(self.folder, ignore_errors=True)

    def _listens(self):
        self.raylet("n1")
        with suppress(OSError), socket.create_connection(self.address.split(":")):
            return True
        return False


class OnRay(Live):
    """Its folder is only for the test's own files, so jobs run in `work`, which is uploaded."""

    def __init__(self, folder, cluster):
        super().__init__(folder)
        self.cluster = cluster
        self.work = folder / "work"
        self.work.mkdir()
        self.env = cluster.env | {"TIDECELL_STATE": str(self.state)}
        self.flags = ["--checkpoints", folder / "shared"]

    def up(self, *arguments):
        return self.start(*self.on_ray(), *self.flags, *arguments)

    def refusal_of(self, *arguments):
        """What `up` says when it will not start."""
        return " ".join(self.cli("up", *self.on_ray(), *arguments, code=2).stderr.split())

    def submit(self, name, *command, **fields):
        return super().submit(name, *command, **{"workdir": self.work} | fields)

    def driver(self, source):
        """A plain Ray program. It can `say` what it finds, and `hear` waits for the test's word."""
        prelude = f"""
            import json, sys, ray, tidecell
            from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy as Inside
            ray.init({self.cluster.address!r}, logging_level="ERROR", log_to_driver=False)
            client, hear = tidecell.Client(), sys.stdin.readline
            def say(value):
                print(json.dumps(value), flush=True)
        """
        script = textwrap.dedent(prelude) + textwrap.dedent(source)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        process = subprocess.Popen([sys.executable, "-c", script], env=self.env, **pipes)
        self._processes.append(process)
        return Driver(process)

    def nodes_of(self, job):
        return sorted(each["node"] for each in self.client.job(job)["replicas"])

    def on_ray(self):
        return ["--backend", "ray", "--ray-address", self.cluster.address]


class Driver:
    def __init__(self, process):
        self.process = process

    def says(self):
        assert select.select([self.process.stdout], [], [], PATIENCE)[0], "it said nothing"
        return json.loads(self.process.stdout.readline())

    def go_on(self):
        self.process.stdin.write(b"\n")
