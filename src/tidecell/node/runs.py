"""Supervised commands, each with a folder from which a later server can adopt it.

The only link to a supervisor is a named pipe that it holds open. Writing to the pipe stops the
command, and the pipe breaks when the supervisor is gone. Its process id serves only to measure
it, so a reused one is never signalled.
"""

import asyncio
import json
import marshal
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from math import inf
from pathlib import Path
from typing import Any

import psutil

from tidecell.messages.inputs import Cause, Exited
from tidecell.node import cgroups, supervisor
from tidecell.node.isolation import Confinement
from tidecell.specs.base import argv_of

_ADDRESS = "address"
_CONFINEMENT = "confinement"
_OVER_DISK = "over-disk"
RUN_MARK = "TIDECELL_RUN_DIR"


@dataclass(slots=True)
class Order:
    """A command to run, and how."""

    command: str | tuple[str, ...]
    workdir: str
    env: dict[str, str]
    log: Path
    role: str
    replica: int = 0
    grace: float = 0.0  # For what the command leaves behind when it exits.
    env_files: dict[str, str] = field(default_factory=dict)
    address: str | None = None  # Where it will listen, for whoever adopts it to know.
    confinement: Confinement = field(default_factory=Confinement)
    tied_to: int = 0  # A process whose exit kills it.
    account: str | None = None
    time_limit: float | None = None
    inherited: dict[str, int] = field(default_factory=dict)  # The submitter's umask and limits.
    mps: tuple[str, str] | None = None  # The folder and the UUID of a card that it shares.
    warning: tuple[int, float] | None = None  # A signal, and how long before its time limit.
    container: dict[str, Any] | None = None  # What `containers.container` needs, for an image.


@dataclass(slots=True)
class _Run:
    control: int | None  # None once it has ended.
    process: subprocess.Popen[bytes] | None = None  # None if it was adopted.
    released: bool = False
    is_stopping: bool = False
    confinement: Confinement = field(default_factory=Confinement)


class Runs:
    """Use it inside an event loop. A run is reported, maybe repeatedly, until it is released."""

    def __init__(
        self,
        folder: Path,
        started: Callable[[str], None],
        ended: Callable[[Exited], None],
    ) -> None:
        self._folder = folder
        self._started = started
        self._ended = ended
        self._loop = asyncio.get_running_loop()
        self._runs: dict[str, _Run] = {}
        folder.mkdir(parents=True, exist_ok=True)
        for path in folder.iterdir():
            self._adopt(path)

    def __contains__(self, name: str) -> bool:
        return name in self._runs

    def names(self) -> list[str]:
        return [name for name, run in self._runs.items() if not run.released]

    def confinements(self) -> dict[str, Confinement]:
        """Of those that have not ended."""
        return {
            name: run.confinement for name, run in self._runs.items() if run.control is not None
        }

    def keep_confinement(self, name: str) -> None:
        """After it was changed."""
        _write_confinement(self._folder / name, self._runs[name].confinement)

    def supervisor_of(self, name: str) -> int | None:
        with suppress(OSError, ValueError):
            return int((self._folder / name / supervisor.PID).read_text())
        return None

    def folder_of(self, name: str) -> Path:
        return self._folder / name

    def address_of(self, name: str) -> str | None:
        try:
            return (self._folder / name / _ADDRESS).read_text()
        except FileNotFoundError:
            return None

    def start(self, name: str, order: Order) -> None:
        """Start it once, however often this is called. Raises OSError if the machine cannot."""
        if name in self._runs:
            self.report(name)
            return
        try:
            process = _spawn(self._folder / name, order)
        except OSError:
            self._clear_away(name, order.confinement)
            raise
        assert process.stdout
        self._watch(name, process)
        self._loop.add_reader(process.stdout, self._on_ready, name, process)

    def stop(self, name: str, grace: float) -> None:
        control = self._runs[name].control
        if control is None:
            self.report(name)
        else:
            self._runs[name].is_stopping = True
            with suppress(BrokenPipeError, BlockingIOError):
                os.write(control, b"%f\n" % grace)

    def kill_for_disk(self, name: str) -> None:
        """One that was already told to stop is left to finish saving."""
        run = self._runs.get(name)
        if run and run.control is not None and not run.is_stopping:
            with suppress(OSError):
                (self._folder / name / _OVER_DISK).touch()
            self.stop(name, 0.0)

    def limit(self, name: str, time_left: float | None) -> None:
        """Change a run's time limit. Its supervisor reads that before it acts on the old one."""
        ends_at = inf if time_left is None else time.monotonic() + time_left
        file = self._folder / name / supervisor.LIMIT
        with suppress(OSError):  # It has gone, or else the core starts it again at its old limit.
            (draft := file.with_suffix(".new")).write_text(repr(ends_at))
            draft.replace(file)

    def release(self, name: str) -> None:
        """Forget a run, killing it first if need be."""
        run = self._runs.get(name)
        if run and run.control is None:
            self._clear_away(name, self._runs.pop(name).confinement)
        elif run:
            run.released = True
            self.stop(name, 0.0)

    def survey(self) -> set[str]:
        """Report again every run that has ended, and name all that are not released."""
        for name in [name for name, run in self._runs.items() if run.control is None]:
            self.report(name)
        return set(self._runs)

    def report(self, name: str) -> None:
        if self._runs[name].control is None:
            self._ended(_ending(self._folder / name))
        else:
            self._started(name)

    def close(self) -> None:
        """Stop watching. The commands go on."""
        for run in self._runs.values():
            self._unwatch(run)

    def _clear_away(self, name: str, confinement: Confinement) -> None:
        for leaf in confinement.groups.values():
            cgroups.remove(Path(leaf))
        shutil.rmtree(self._folder / name, ignore_errors=True)

    def _adopt(self, folder: Path) -> None:
        if self._watch(folder.name, None):
            return
        cause = _ending(folder).cause
        if cause is Cause.NODE_FAULT:
            self.release(folder.name)  # It never began, so it may be started again.
        elif cause is Cause.LOST:
            _kill_orphans(folder)

    def _watch(self, name: str, process: subprocess.Popen[bytes] | None) -> bool:
        run = self._runs[name] = _Run(None, process)
        with suppress(OSError, ValueError):
            run.confinement = Confinement(
                **json.loads((self._folder / name / _CONFINEMENT).read_text())
            )
        # With nobody reading, the pipe refuses to open.
        with suppress(OSError):
            run.control = os.open(
                self._folder / name / supervisor.CONTROL, os.O_WRONLY | os.O_NONBLOCK
            )
            self._loop.add_reader(run.control, self._on_end, name)
        if process and run.control is None:
            self._loop.call_soon(self._on_end, name)
        return run.control is not None

    def _unwatch(self, run: _Run) -> None:
        if run.control is not None:
            self._loop.remove_reader(run.control)
            os.close(run.control)
            run.control = None
        if run.process:
            self._close_output(run.process)

    def _close_output(self, process: subprocess.Popen[bytes]) -> None:
        if process.stdout and not process.stdout.closed:
            self._loop.remove_reader(process.stdout)
            process.stdout.close()

    def _on_ready(self, name: str, process: subprocess.Popen[bytes]) -> None:
        self._close_output(process)
        if (self._folder / name / supervisor.STATUS).exists():
            self._started(name)

    def _on_end(self, name: str) -> None:
        run, folder = self._runs[name], self._folder / name
        self._unwatch(run)
        if run.process:
            run.process.wait()
        if _ending(folder).cause is Cause.LOST:
            _kill_orphans(folder)
        if run.released:
            self.release(name)
        else:
            self.report(name)


def _spawn(folder: Path, order: Order) -> subprocess.Popen[bytes]:
    encode, held = os.fsencode, order.confinement
    written = {
        "argv": [encode(word) for word in argv_of(order.command)],
        "workdir": encode(order.workdir),
        "env": {encode(k): encode(v) for k, v in (order.env | {RUN_MARK: str(folder)}).items()},
        "files": {encode(k): encode(v) for k, v in order.env_files.items()},
        "log": encode(order.log),
        "label": f"{order.role} {order.replica}".encode(),
        "grace": order.grace,
        "confinement": for_supervisor(held),
        "tied_to": order.tied_to,
        "account": order.account,
        "time_limit": order.time_limit,
        "warning": order.warning and (int(order.warning[0]), order.warning[1]),
        "inherited": order.inherited,
        "mps": order.mps,
        "container": order.container,
        "memory": (held.has_memory_limit, held.memory),
    }
    folder.mkdir()
    (folder / supervisor.ORDER).write_bytes(marshal.dumps(written))
    _write_confinement(folder, held)
    if order.address:
        (folder / _ADDRESS).write_text(order.address)
    os.mkfifo(folder / supervisor.CONTROL)
    # Opened here and handed over, so the supervisor is known to be alive from its first instant.
    with (folder / supervisor.CONTROL).open("r+b", buffering=0) as control:
        return subprocess.Popen(
            [sys.executable, "-I", "-S", supervisor.__file__, folder],
            stdin=control,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            cwd="/",
            env={k: v for k, v in os.environ.items() if not k.startswith("TIDECELL_")},
            start_new_session=True,
        )


def for_supervisor(held: Confinement) -> tuple[list[str], int, int, list[int]]:
    return sorted({*held.groups.values()}), held.oom_score, held.nice, held.cpus


def _write_confinement(folder: Path, held: Confinement) -> None:
    (folder / _CONFINEMENT).write_text(json.dumps(asdict(held)))


def _ending(folder: Path) -> Exited:
    status = folder / supervisor.STATUS
    try:
        words, at = status.read_bytes().decode(errors="replace").split(), status.stat().st_mtime
    except OSError:
        return Exited(folder.name, Cause.NODE_FAULT if folder.exists() else Cause.LOST, None)
    try:
        if words[0] == Cause.STOPPED and (folder / _OVER_DISK).exists():
            return Exited(folder.name, Cause.OVER_DISK, int(words[1]), at)
        return Exited(folder.name, Cause(words[0]), int(words[1]), at, supervisor.KILLED in words)
    except (IndexError, ValueError):
        return Exited(folder.name, Cause.LOST, None, at)


def _kill_orphans(folder: Path) -> None:
    """A supervisor that was killed leaves its tree behind, known only by its environment."""
    killed: set[psutil.Process] = set()
    while found := {p for p in psutil.process_iter() if _mark_of(p) == str(folder)} - killed:
        killed |= found
        with suppress(OSError):
            os.utime(folder / supervisor.STATUS)  # The run has lived until now.
        for process in found:
            with suppress(psutil.Error):
                process.kill()
    # Their groups can be removed only once they have gone.
    psutil.wait_procs(list(killed), timeout=0.2)


def _mark_of(process: psutil.Process) -> str | None:
    try:
        return process.environ().get(RUN_MARK)
    except (psutil.Error, OSError):
        return None
