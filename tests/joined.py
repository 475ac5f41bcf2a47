"""A cluster that Tidecell starts itself, as a head and machines that join it on loopback."""

import re
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from tests.live import Live, eventually, kill_replicas
from tests.rays import is_offline, quiet_environment
from tests.workers import sweep_groups_of
from tidecell.backends.ray.machines.member import Member
from tidecell.backends.ray.machines.starting import host_name

HEAD = host_name()


class Joined(Live):
    def __init__(self):
        assert is_offline()
        super().__init__(Path(tempfile.mkdtemp()))
        self.folder.chmod(0o755)  # Pytest's own folders are closed to other accounts.
        self.work = self.folder / "work"
        self.work.mkdir()
        self.env = quiet_environment(self.folder / "home") | {"TIDECELL_STATE": str(self.state)}
        self.env["RAY_gcs_rpc_server_reconnect_timeout_s"] = "10"  # In place of a minute.
        # Ray then finds a killed node gone in three seconds, and is as patient with a slow one.
        self.env |= {"RAY_health_check_initial_delay_ms": "0", "RAY_health_check_period_ms": "500"}
        self.members = {HEAD: Member.head_of(self.state)}

    def up(self, *arguments):
        return self.start("--backend", "ray", "--fake-gpus", 1, "--join-port", 0, *arguments)

    def line(self):
        return eventually(lambda: re.search(r"tidecell join (\S+)", self.printed()))[1]

    def at(self, name):
        """The options for a command on that machine."""
        return "--state", self.members.setdefault(name, Member(self.folder / name)).folder

    def join(self, name, line, *options, code=0):
        words = line, "--name", name, "--fake-gpus", 1, *self.at(name), *options
        done = self.cli("join", *words, code=code)
        return done.stdout + done.stderr

    def ready(self):
        return {each["name"] for each in self.client.nodes() if each["state"] == "ready"}

    def submit(self, name, *command, **fields):
        return super().submit(name, *command, **{"workdir": self.work} | fields)

    def submit_to(self, node, name, command, **fields):
        return self.submit(name, command, selector={"at": node}, **fields)

    def files_of(self, node):
        """The folder with its jobs' folders and its datasets."""
        [folder] = self.members[node].settings().files.glob(f"*/{node}.open")
        return folder

    def raylet(self, node):
        children = psutil.Process(self.members[node].keeper()).children()
        return next(each for each in children if each.name() == "raylet")

    def power_off(self, node):
        if pid := self.members[node].keeper():
            keeper = psutil.Process(pid)
            for process in (keeper, *keeper.children(recursive=True)):
                with suppress(psutil.Error):
                    process.kill()
            eventually(lambda: not self.members[node].keeper())

    def close(self):
        super().close()
        kill_replicas(self.folder)
        for name, member in self.members.items():
            self.power_off(name)
            shutil.rmtree((member.folder / "session").resolve(), ignore_errors=True)
        for folder in self.folder.glob("*.open/nodes/*/*"):
            sweep_groups_of(folder)
        shutil.rmtree(self.folder, ignore_errors=True)
