"""Runs `tidecell` in forks of a process that has done its imports, which are most of a start.

Each is a real process, with its own arguments, folder, environment and signals.
"""

import atexit
import gc
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from importlib import import_module

# Not Ray, which reads its environment as it is imported.
_IMPORTS = """
    tidecell.cli tidecell.server.serve tidecell.sim.simulation tidecell.backends.local
    tidecell.backends.kubernetes.backend sqlalchemy.dialects.postgresql.psycopg psycopg
    sqlalchemy.dialects.sqlite httpcore rich.table anyio._backends._asyncio
    uvicorn.protocols.http.httptools_impl tidecell.reports.pages tidecell.client.client
    uvicorn.protocols.websockets.wsproto_impl uvicorn.lifespan.off concurrent.futures.thread
    encodings.idna pkgutil tidecell.slurm.scripts tidecell.cli.entering tidecell.client.processes
"""
_LONGEST_REQUEST = 2**17


class Warm:
    def __init__(self):
        self._channel, its = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._startup = _read_at_startup(os.environ)
        with its:
            command = [sys.executable, "-P", __file__]
            self._process = subprocess.Popen(command, stdin=its, stdout=subprocess.DEVNULL)

    def can_start(self, options):
        is_plain = options.keys() == {"cwd", "env", "stdout", "stderr"}
        return is_plain and _read_at_startup(options["env"]) == self._startup

    def start(self, command, cwd, env, stdout, stderr):
        """As `Popen` does, given a Python script and open files."""
        request = json.dumps([command, str(cwd), env]).encode()
        assert len(request) < _LONGEST_REQUEST
        news, its = os.pipe()
        socket.send_fds(self._channel, [request], [its, stdout.fileno(), stderr.fileno()])
        os.close(its)
        return Fork(news)

    def close(self):
        self._channel.close()
        self._process.wait()


class Fork:
    """As much of a `Popen` as tests use. Its parent tells its id, and later its exit code."""

    def __init__(self, news):
        self.returncode = None
        self._news = os.fdopen(news, "rb", buffering=0)
        self.pid = int(self._news.readline())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.wait()

    def poll(self):
        with suppress(subprocess.TimeoutExpired):
            return self.wait(0)

    def wait(self, timeout=None):
        if self.returncode is None:
            if not select.select([self._news], [], [], timeout)[0]:
                raise subprocess.TimeoutExpired("tidecell", timeout)
            with self._news:
                self.returncode = int(self._news.readline())
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _read_at_startup(env):
    return {name: env[name] for name in env if name.startswith(("PYTHON", "LC_", "LANG", "TZ"))}


def _await_turn():
    """Returns only in a fork, with its request and its streams."""
    channel = socket.socket(fileno=os.dup(0))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        request, files, _, _ = socket.recv_fds(channel, _LONGEST_REQUEST, 3)
        if not request:
            os._exit(0)
        if not os.fork():
            break
        for file in files:
            os.close(file)
    channel.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    news, *streams = files
    if pid := os.fork():
        os.write(news, b"%d\n" % pid)
        with suppress(OSError):
            os.write(news, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        os._exit(0)
    os.close(news)
    return json.loads(request), streams


def _leave(codes):
    """Python would go on to free every module, which in a fork costs more than most commands do."""
    if codes:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(*codes)


def _main():
    atexit.register(_leave, codes := [])  # The first to be registered is the last to run.
    gc.disable()
    sys.modules["httpx._main"] = None
    for name in _IMPORTS.split():
        import_module(name)
    sys.modules["tidecell.cli"].make_app()
    gc.freeze()
    gc.enable()

    (sys.argv, cwd, env), streams = _await_turn()
    for number, stream in enumerate([os.open(os.devnull, os.O_RDONLY), *streams]):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as end:
        if isinstance(end.code, int | None):
            codes.append(end.code or 0)
        raise


if __name__ == "__main__":
    _main()
