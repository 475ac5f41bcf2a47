"""The process that runs one machine's Ray: `python -m ...keeper FOLDER`.

It outlives the server, and Ray's processes end with it. On a machine that joined, it waits for a
head that has gone, and joins again.
"""

import asyncio
import fcntl
import logging
import os
import shutil
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import psutil

from tidecell.backends.ray.machines import checks, member
from tidecell.backends.ray.machines.enrolment import enrol
from tidecell.backends.ray.machines.member import Member, Running, Settings
from tidecell.backends.ray.machines.starting import QUIET, keeper_command
from tidecell.node.accounts import open_folder
from tidecell.node.gpus import Gpus
from tidecell.node.machine import describe_machine
from tidecell.node.private_ray import start_node
from tidecell.specs import InputError

_LOOK_EVERY, _TRY_AGAIN = 0.5, 3.0
_LOCK_TRIES = 4
_OBJECT_STORE = 2**29  # Only uploads and pieces of files pass through it.
_TUNING = {
    # The node's one actor is all that Ray runs here, and services inherit its priority.
    "RAY_worker_niceness": "0",
    "RAY_worker_oom_score_adjustment": "0",
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}

_log = logging.getLogger("tidecell")


def main(own: Member) -> None:
    environment = dict(os.environ)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    os.umask(0o022)  # Jobs of other accounts read the datasets.
    if not os.geteuid():
        os.setgroups([])  # Or a thread that acts for an account would keep root's.
    with _locked(own):
        if not own.exists() or _run(own, settings := own.settings()):
            return
        if not settings.head:
            sys.exit(1)  # The next `tidecell up` starts another head.
        time.sleep(_TRY_AGAIN)
    os.execve(sys.executable, keeper_command(own), environment)  # Ray starts once in a process.


def _run(own: Member, settings: Settings) -> bool:
    """Until it is asked to stop, which gives True, or Ray ends."""
    listener = None
    if settings.head:
        gpus, running = _await_admission(own, settings)
    else:
        gpus, running, listener = _become_head(own, settings)
    with _rays_folder(own) as folder:
        _set_environment(own, settings, folder)
        try:
            node = _start(settings, gpus, running, folder)
        except Exception:  # Ray has no error of its own for this.
            _log.exception("Ray did not start")
            for child in psutil.Process().children():
                child.kill()
            return False
        # With no head to tell of their raylet's end, its agents would linger for minutes.
        agents = [each for child in psutil.Process().children() for each in child.children()]
        try:
            return asyncio.run(_watch(own, node, running, listener))
        finally:
            node.kill_all_processes(check_alive=False, allow_graceful=True)
            for each in agents:
                with suppress(psutil.Error):
                    each.kill()


@contextmanager
def _locked(own: Member) -> Iterator[None]:
    with own.lock.open("a") as lock:
        for _ in range(_LOCK_TRIES):  # A command holds it for an instant, to see if a keeper does.
            with suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            time.sleep(_LOOK_EVERY)
        else:
            raise InputError("Ray is being run on this machine already")
        lock.truncate(0)
        own.publish(None)
        print(os.getpid(), file=lock, flush=True)
        yield


def _await_admission(own: Member, settings: Settings) -> tuple[Gpus, Running]:
    """After a reboot the head, the clock or the GPUs' driver may not be ready yet."""
    told = ""
    while True:
        try:
            gpus = checks.checked_gpus(settings.fake_gpus)
            return gpus, enrol(own, settings, own.read(member.TOKEN))
        except InputError as error:
            if str(error) != told:
                _log.warning("%s. Trying again", told := str(error))
        time.sleep(_TRY_AGAIN)


def _become_head(own: Member, settings: Settings) -> tuple[Gpus, Running, socket.socket]:
    from tidecell.backends.ray.machines.admitting import make_credentials

    gpus = checks.checked_gpus(settings.fake_gpus)
    checks.check_address(address := settings.address or checks.own_address())
    try:
        listener = socket.create_server((address, settings.port))
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        message = f"cannot listen on port {settings.port}: {cause}; --join-port 0 picks one"
        raise InputError(message) from None
    # A port that was picked is kept, since the machines that have joined will come back to it.
    own.keep(settings.model_copy(update={"port": listener.getsockname()[1]}))
    make_credentials(own, address)
    return gpus, Running(address=address, ray_address=""), listener


@contextmanager
def _rays_folder(own: Member) -> Iterator[Path]:
    """Its path is short, since sockets go in it. The last one stays until now, for its logs."""
    link = own.folder / "session"
    if link.exists() and link.stat().st_uid == os.geteuid():
        shutil.rmtree(link.readlink(), ignore_errors=True)
    link.unlink(missing_ok=True)
    link.symlink_to(folder := Path(tempfile.mkdtemp(prefix="tidecell-ray-")))
    held = os.open(folder, os.O_RDONLY)
    fcntl.flock(held, fcntl.LOCK_SH)  # Then systemd-tmpfiles leaves its old files alone.
    try:
        yield folder
    finally:
        os.close(held)


def _set_environment(own: Member, settings: Settings, folder: Path) -> None:
    """Before Ray is imported. With a home of its own and that file, it probes no cloud."""
    (home := folder / "home").mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    opened = settings.files.parent
    open_folder(opened.with_name(opened.stem))
    for name in ("RAY_ADDRESS", "RAY_AUTH_TOKEN"):
        os.environ.pop(name, None)
    os.environ.setdefault("XDG_CONFIG_HOME", str(Path.home() / ".config"))  # For pip's settings.
    places = {
        member.FOLDER_VARIABLE: own.folder,
        member.FILES_VARIABLE: settings.files,
        member.HOME_VARIABLE: Path.home(),
        "HOME": home,
    }
    os.environ.update(_TUNING | QUIET | own.credentials() | {k: str(v) for k, v in places.items()})


def _start(settings: Settings, gpus: Gpus, running: Running, folder: Path) -> Any:
    machine = describe_machine(gpus, folder)
    has_real_gpus = not gpus.pretended and (gpus.devices or gpus.mig)
    head = {"include_dashboard": False, "no_monitor": True}
    return start_node(
        str(folder),
        ends_with_caller=True,
        node_name=settings.name,
        node_ip_address=running.address,
        labels=settings.labels,
        num_cpus=max(1, int(machine.cpu)),
        num_gpus=None if has_real_gpus else len(gpus.devices),
        resources={"TPU": 0},  # Else Ray may take a device for one, and ask Google's metadata.
        memory=machine.memory,
        object_store_memory=_OBJECT_STORE,
        include_log_monitor=False,
        **({"gcs_address": running.ray_address} if settings.head else head),
    )


async def _watch(own: Member, node: Any, running: Running, listener: socket.socket | None) -> bool:
    asked = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, asked.set)
    running.ray_address = node.gcs_address
    async with _door(own, node, listener):
        own.publish(running)
        _log.info("Ray runs at %s", running.address)
        while not (asked.is_set() or node.dead_processes()):
            await asyncio.sleep(_LOOK_EVERY)
        own.publish(None)
    _log.info("stopping" if asked.is_set() else "Ray has ended on this machine")
    return asked.is_set()


def _door(
    own: Member, node: Any, listener: socket.socket | None
) -> AbstractAsyncContextManager[None]:
    if not listener:
        return nullcontext()
    from tidecell.backends.ray.machines.admitting import admitting

    def nodes() -> dict[str, str]:
        rows = node.get_gcs_client().get_all_node_info(timeout=10).values()
        return {row.node_name: row.node_manager_address for row in rows if row.state == row.ALIVE}

    return admitting(own, listener, node.gcs_address, nodes)


if __name__ == "__main__":
    logging.basicConfig(format="%(asctime)s %(message)s", level=logging.INFO)
    try:
        main(Member(Path(sys.argv[1])))
    except InputError as error:
        sys.exit(str(error))
