"""A real server in a process of its own, and what tests of real processes need."""

import asyncio
import os
import shutil
import signal
import subprocess
import sys
import textwrap
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile

import httpx
import psutil
import pytest

from tests.workers import sweep_groups_of
from tidecell import Client
from tidecell.node.logs import read_log
from tidecell.node.ports import Ports

TIDECELL = str(Path(sys.executable).with_name("tidecell"))
PATIENCE = 180  # Only so that a test which is broken ends.
FOREVER = ["sleep", "600"]
# Chromium refuses several ports below these.
_FIRST_PORT = 7000 + 180 * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 16)
_PORTS = Ports(range(_FIRST_PORT, _FIRST_PORT + 180))

TWO_TENANTS = """
kind: Tenant
name: lab/a
guarantee: {cell: gpu, count: 1}
---
kind: Tenant
name: lab/b
guarantee: {cell: gpu, count: 1}
"""


def eventually(condition):
    began = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - began
        assert waited < PATIENCE, "it never happened"
        time.sleep(0.02 + min(0.2, Live.slackens * waited))
    return result


async def soon(condition):
    async with asyncio.timeout(PATIENCE):
        while not (result := condition()):
            await asyncio.sleep(0.01)
    return result


def need(program, why="`make test` installs it"):
    if not shutil.which(program):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program} is missing; {why}")


def free_port():
    """One that nobody takes before its server has bound it.

    It lies below those that the kernel and Tidecell hand out, in a block of this worker's own.
    """
    return _PORTS.free()


def until_exists(path):
    """A shell command that ends when the test says so."""
    return f"while [ ! -e {path} ]; do sleep 0.05; done"


def pid_in(path):
    return int(eventually(lambda: path.exists() and path.read_text().strip()))


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def output_in(log, stream="stdout"):
    excerpts = [read_log(log, 0)]
    while excerpts[-1].more:
        excerpts.append(read_log(log, excerpts[-1].end))
    return b"".join(o.data for each in excerpts for o in each.outputs if o.stream == stream)


def kill_replicas(folder):
    """Ask each supervisor under a folder to kill its tree, through its own pipe."""
    for each, _, _ in os.walk(folder):  # Unlike `rglob`, it passes over a folder that vanishes.
        with suppress(OSError):
            pipe = os.open(f"{each}/control", os.O_WRONLY | os.O_NONBLOCK)
            os.write(pipe, b"0\n")
            os.close(pipe)


class Live:
    # Tests set these two to save CPU. Benchmarks start each process afresh, and look often.
    warm, slackens = None, 0.0
    _log_mode = "w"

    def __init__(self, folder, program=TIDECELL):
        self.folder = folder
        self.state = folder / "state"
        self.program = program
        self.env = os.environ | {"TIDECELL_STATE": str(self.state)}
        self.client = Client(state=self.state)
        self.server = None
        self._forkable = {TIDECELL}
        self._processes = []
        self._clients = [self.client]

    def patch(self, source):
        """Each later process runs this source first, perhaps with Tidecell imported already."""
        ending = "from tidecell.cli import main\nmain()\n"
        self.program = self.write(f"#!{sys.executable} -P\n{source}\n{ending}", "tidecell")
        self.program.chmod(0o755)
        self._forkable.add(self.program)
        return self

    def up(self, *arguments, gpus=2):
        return self.start("--fake-gpus", gpus, *arguments)

    def start(self, *arguments):
        (self.state / "url").unlink(missing_ok=True)
        return self.start_until("url", *arguments)

    def start_until(self, file, *arguments):
        """Until the server has put that file in its state folder."""
        with (self.folder / "up.log").open(self._log_mode) as log:
            self.server = self.fork("up", *arguments, stdout=log, stderr=log)
        eventually(lambda: (self.state / file).exists() or self.server.poll() is not None)
        assert self.server.poll() is None, self.printed()
        return self

    def down(self, number=signal.SIGINT):
        self.server.send_signal(number)
        return self.server.wait(PATIENCE)

    def printed(self):
        return (self.folder / "up.log").read_text()

    def spawn(self, *arguments, **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        options = pipes | {"cwd": self.folder, "env": self.env} | options
        self._processes.append(subprocess.Popen([self.program, *map(str, arguments)], **options))
        return self._processes[-1]

    def cli(self, *arguments, code=0, text=True, **options):
        mode = "w+" if text else "w+b"
        with TemporaryFile(mode) as stdout, TemporaryFile(mode) as stderr:
            ended = self.fork(*arguments, stdout=stdout, stderr=stderr, **options).wait(PATIENCE)
            stdout.seek(0)
            stderr.seek(0)
            out, err = stdout.read(), stderr.read()
        assert ended == code, (out, err)
        assert "Traceback" not in str(err)
        return subprocess.CompletedProcess(arguments, code, out, err)

    def fork(self, *arguments, **options):
        """Like `spawn`, but for files as its output, and far quicker where it can be."""
        options = {"cwd": self.folder, "env": self.env} | options
        if self.warm and self.program in self._forkable and self.warm.can_start(options):
            command = [*map(str, (self.program, *arguments))]
            self._processes.append(self.warm.start(command, **options))
            return self._processes[-1]
        return self.spawn(*arguments, **options)

    def http(self, method, path, **options):
        url, token = ((self.state / name).read_text().strip() for name in ("url", "token"))
        options.setdefault("headers", {"Authorization": f"Bearer {token}"})
        # It is plain HTTP, and loading the authorities takes longer than a request does.
        return httpx.request(
            method, url + path, trust_env=False, verify=False, timeout=PATIENCE, **options
        )

    def user(self, name, **fields):
        """A new user's client, with the `token` and `headers` that stand for them."""
        self.client.add_user(name, **{"account": ""} | fields)
        token = self.client.create_token(name)["token"]
        client = Client((self.state / "url").read_text().strip(), token)
        client.token, client.headers = token, {"Authorization": f"Bearer {token}"}
        self._clients.append(client)
        return client

    def write(self, text, name="file.yaml"):
        (self.folder / name).write_text(textwrap.dedent(text).lstrip("\n"))
        return self.folder / name

    def apply(self, text, **options):
        return self.client.apply(self.write(text), **options)

    def submit(self, name, command=FOREVER, **fields):
        defaults = {"workdir": self.folder} | ({} if "roles" in fields else {"cpu": 0.01})
        return self.client.submit(command, name=name, **defaults | fields)["id"]

    def state_of(self, job):
        return self.client.job(job)["state"]

    def reaches(self, job, state):
        eventually(lambda: self.state_of(job) == state)

    def writes(self, job, text):
        eventually(lambda: text in self.client.logs(job))

    def finished(self, job):
        return self.client.wait(job, PATIENCE)[0]

    def clear(self):
        # One that is stopping may have been evicted, and would then start again.
        unfinished = ["waiting", "starting", "running", "stopping"]
        for job in reversed(self.client.jobs(states=unfinished)):
            self.client.cancel(job["id"])
        eventually(lambda: not self.client.jobs(states=["stopping"]))

    def close(self):
        for client in self._clients:
            client.close()
        for process in self._processes:
            with process:
                process.kill()
        kill_replicas(self.state)
        sweep_groups_of(self.state)
        if gateway := self.gateway():
            gateway.kill()

    def gateway(self):
        """The process of this state folder's gateway, if it runs."""
        with suppress(FileNotFoundError, ValueError, psutil.Error):
            process = psutil.Process(int((self.state / "gateway.lock").read_text()))
            if str(self.state.resolve()) in process.cmdline():
                return process
        return None


def pretending(folder):
    """Its servers take any nodes that are declared, and start no process."""
    find = f"import sys; sys.path.append({str(Path(__file__).parents[1])!r})"
    return Live(folder).patch(f"{find}\nfrom tests.pretended import pretend; pretend()")
