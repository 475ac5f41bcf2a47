"""Starting and stopping a machine's keeper, for `up`, `join` and `leave`."""

import os
import re
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from tidecell.backends.ray.machines.member import Member, Running, Settings, files_beside
from tidecell.specs import InputError

# With these Ray reports no statistics, and does not look for its address by way of the internet.
QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL": "minor",
}

_TIME_TO_START, _TIME_TO_STOP, _LOOK_EVERY = 180.0, 30.0, 0.1
_KEPT = ("TIDECELL_CGROUP",)


@dataclass(slots=True)
class HeadOptions:
    """What `up` was told of the head. What it was not told stays as it was."""

    address: str | None = None
    port: int | None = None
    labels: dict[str, str] = field(default_factory=dict)
    fake_gpus: int | None = None

    def stated(self) -> dict[str, object]:
        given = {"address": self.address, "port": self.port, "fake_gpus": self.fake_gpus}
        stated = given | {"labels": self.labels or None}
        return {key: value for key, value in stated.items() if value is not None}


def wants_head(state: Path, options: HeadOptions, has_had_nodes: bool) -> bool:
    """Whether `up` with no --ray-address runs its own Ray, and does not look for another's."""
    if options.stated() or Member.head_of(state).exists():
        return True
    # Nodes from before were those of another Ray, which may only be slow to start.
    if has_had_nodes or os.environ.get("RAY_ADDRESS"):
        return False
    return not any(each.info["name"] == "raylet" for each in psutil.process_iter(["name"]))


def start_head(state: Path, options: HeadOptions) -> Running:
    """Or find the one that an earlier server left running."""
    head, stated = Member.head_of(state), options.stated()
    before = head.settings() if head.exists() else None
    if before and stated.get("port") == 0:
        del stated["port"]  # One was picked already.
    settings = before or Settings(name=host_name(), files=files_beside(state))
    settings = settings.model_copy(update=stated | {"files": files_beside(state)})
    if head.keeper() and settings != before:
        raise InputError(
            "Ray's head runs with another --advertise, --join-port, --label or --fake-gpus, and a "
            "change would end all work. Leave those out, or first stop it with --tear-down"
        )
    head.keep(settings)
    return start(head)


def start(own: Member) -> Running:
    """In the background, unless it runs. Returns once Ray does."""
    process, offset = None, own.log.stat().st_size if own.log.exists() else 0
    give_up_at = time.monotonic() + _TIME_TO_START
    while not (running := own.running()):
        if not (process or own.keeper()):
            with own.log.open("a") as log:
                process = subprocess.Popen(
                    keeper_command(own),
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    cwd="/",
                    env=keeper_environment(),
                    start_new_session=True,
                )
        if (process and process.poll() is not None) or time.monotonic() > give_up_at:
            said = own.log.read_bytes()[offset:].decode(errors="replace").strip()
            why = said.rpartition("\n")[2] or "it did not answer"
            raise InputError(f"Ray did not start: {why} (see {own.log})")
        time.sleep(_LOOK_EVERY)
    return running


def stop(own: Member) -> None:
    """Its replicas end with its Ray."""
    with suppress(psutil.NoSuchProcess):
        if pid := own.keeper():
            (keeper := psutil.Process(pid)).terminate()
            kill_at = time.monotonic() + _TIME_TO_STOP
            while own.keeper() == pid:
                if time.monotonic() > kill_at:
                    keeper.kill()
                time.sleep(_LOOK_EVERY)


def keeper_command(own: Member) -> list[str]:
    return [sys.executable, "-P", "-m", f"{__package__}.keeper", str(own.folder)]


def keeper_environment() -> dict[str, str]:
    """Without the server's secrets, and without the socket on which systemd hears of it."""
    private = ("TIDECELL_", "PGPASSWORD", "NOTIFY_SOCKET")
    return {k: v for k, v in os.environ.items() if k in _KEPT or not k.startswith(private)}


@contextmanager
def as_driver(own: Member) -> Iterator[None]:
    """Import Ray and connect inside this. Jobs must not inherit the variables, so they go again."""
    before = dict(os.environ)
    os.environ.pop("RAY_AUTH_TOKEN", None)
    os.environ.update(QUIET | own.credentials())
    try:
        yield
    finally:
        os.environ.update(before)
        for name in (QUIET | own.credentials()).keys() - before.keys():
            del os.environ[name]


def host_name() -> str:
    return re.sub(r"[^A-Za-z0-9._-]", "-", socket.gethostname()).lstrip("._-")[:100] or "node"
