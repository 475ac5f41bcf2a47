"""Making a node ready for a replica: its folder, its runtime environment and its checkpoints."""

import asyncio
import json
import os
import pwd
import shutil
import stat
import threading
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import ray

from tidecell.backends.archives import Archives
from tidecell.backends.ray.carrying import Carrier
from tidecell.backends.ray.folders import Folders
from tidecell.backends.ray.protocol import NODE_ID, RAY_TOKEN, RENDEZVOUS, Errand, Sources
from tidecell.backends.ray.versions import CHECKPOINT, folder_name
from tidecell.messages.actions import Launch
from tidecell.node import addresses, logs
from tidecell.node.accounts import give_folder, give_tree, write_private
from tidecell.node.station import Site
from tidecell.node.workdirs import unpack
from tidecell.specs import InputError

_MOST_FILLING = 32
_PATHS = ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH")
_FROM_AN_ENVIRONMENT = (*_PATHS, "VIRTUAL_ENV", "CONDA_PREFIX", "CONDA_DEFAULT_ENV")


class Sites:
    """`work/ATTEMPT` is the folder of a service's replica, or a link to that of a job's."""

    def __init__(
        self, folder: Path, identity: str, host: str, archives: Archives, folders: Folders
    ) -> None:
        self._folder = folder
        self._identity = identity
        self._host = host
        self._archives = archives
        self._folders = folders
        self._filling: dict[str, asyncio.Future[None]] = {}
        # These wait for other nodes, whose answers need the threads of the usual pool.
        self._threads = ThreadPoolExecutor(_MOST_FILLING)
        self._keepers: dict[str, Any] = {}
        self._work = folders.root / "work"
        for each in (folder / "logs", self._work):
            each.mkdir(exist_ok=True)

    def log_of(self, attempt: str) -> Path:
        return self._folder / "logs" / attempt

    def note(self, launch: Launch, text: str) -> None:
        logs.note(self.log_of(launch.attempt), f"{launch.label} {launch.replica}", text)

    async def prepare(self, errand: Errand) -> Site:
        launch, variables = errand.launch, dict(errand.variables)
        job, workdir = launch.job, launch.job.users_folder
        if job.account:
            self._check_account(job.account)
        if not job.has_image:
            # The submitter's own programs may not be on this node.
            variables["PATH"] = _joined(variables.get("PATH"), os.environ.get("PATH"))
        upload = partial(self._unpack, job.archive) if job.archive else None
        if job.runtime_env:
            found, folder = await self._runtime_env(launch)
            variables |= {
                name: _joined(found.pop(name, ""), variables.get(name)) for name in _PATHS
            }
            variables = {
                name: value for name, value in variables.items() if value or name not in _PATHS
            }
            variables |= found
            if "working_dir" in job.runtime_env:  # Ray removes its own copy once it is unused.
                upload = partial(_copy_folder, folder)
        home = self._folders.home(launch.workload)
        peers = home / addresses.FILE
        if upload:
            workdir = str(place := self._work / launch.attempt)
            if not launch.revision:
                place.symlink_to(workdir := str(home / folder_name(launch.role, launch.replica)))
        abandoned = threading.Event()
        filling = asyncio.get_running_loop().run_in_executor(
            self._threads, self._fill, errand, upload, abandoned
        )
        self._filling[launch.attempt] = filling
        try:
            await asyncio.shield(filling)
        finally:
            abandoned.set()
        if errand.checkpoints:
            home = Path(errand.checkpoints, self._identity, str(launch.workload))
            if not launch.revision:
                self._mark(launch, home)
        _make_private(home / CHECKPOINT, job.account, is_shared=bool(errand.checkpoints))
        files = home / CHECKPOINT, self.log_of(launch.attempt), peers
        site = Site(variables, errand.addresses, self._host, errand.port, workdir, *files)
        site.is_copy, site.has_shared_storage = bool(upload), bool(errand.checkpoints)
        return site

    def joining(self, workload: int, start: int) -> dict[str, str]:
        """What the replicas of that start were given in order to meet, if any was launched here."""
        with suppress(OSError, ValueError):
            return dict(json.loads((self._folders.home(workload) / f"joining-{start}").read_text()))
        return {}

    async def catch_up(self, workload: int, sources: Sources) -> None:
        """Give the running replicas of a job what its other replicas have written."""

        def bring_all() -> None:
            carrier = Carrier(self._folders, workload, sources, threading.Event(), lambda _: None)
            for each in self._folders.of(workload):
                if each.path.name == CHECKPOINT or self._is_in_use(each.path):
                    with suppress(OSError):
                        carrier.bring(each, is_running=True)

        await asyncio.get_running_loop().run_in_executor(self._threads, bring_all)

    async def release(self, attempt: str) -> None:
        self._keepers.pop(attempt, None)
        # A thread cannot be cancelled, and would leave its folder behind.
        if filling := self._filling.pop(attempt, None):
            await asyncio.gather(filling, return_exceptions=True)
        self.log_of(attempt).unlink(missing_ok=True)
        await asyncio.to_thread(self._vacate, self._work / attempt)

    def sweep(self, kept: Collection[str]) -> None:
        for path in self._work.iterdir():
            if path.name not in kept:
                self._vacate(path)
        for path in (self._folder / "logs").iterdir():
            if path.name not in kept:
                path.unlink()
        for path in self._folders.root.glob("jobs/*/*.staged"):
            shutil.rmtree(path, ignore_errors=True)

    def _fill(
        self, errand: Errand, upload: Callable[[Path], None] | None, abandoned: threading.Event
    ) -> None:
        """With the uploaded files, and then with what the job has written so far. It blocks."""
        launch = errand.launch
        if launch.revision:
            if upload:
                with TemporaryDirectory(dir=self._work) as staged:
                    upload(copy := Path(staged, "upload"))
                    _make_private(copy, launch.job.account)
                    give_tree(copy, like=copy)
                    copy.rename(self._work / launch.attempt)
            return
        home, own = self._folders.home(launch.workload), []
        home.mkdir(parents=True, exist_ok=True)
        needs = {RENDEZVOUS: launch.job.needs_rendezvous, RAY_TOKEN: launch.job.ray}
        given = errand.variables.items()
        if joining := {name: v for name, v in given if needs.get(name) and isinstance(v, str)}:
            write_private(home / f"joining-{launch.restarts}", json.dumps(joining))
        if not errand.checkpoints:
            own.append(self._folders.at(home / CHECKPOINT))
            own[-1].begin(launch.restarts, None, launch.job.account)
        if upload:
            own.append(self._folders.at(home / folder_name(launch.role, launch.replica)))
            with TemporaryDirectory(".staged", dir=home) as staged:
                upload(copy := Path(staged, "upload"))
                copy.chmod(0o700)
                Path(staged).chmod(0o711)  # The job's account moves its files out of there.
                own[-1].begin(launch.restarts, copy, launch.job.account)
        if sources := errand.sources:
            note = partial(self.note, launch)
            carrier = Carrier(self._folders, launch.workload, sources, abandoned, note)
            for each in own:
                carrier.bring(each)

    def _check_account(self, account: str) -> None:
        """These are no faults of the node, which runs other accounts' work well."""
        try:
            pwd.getpwnam(account)
        except KeyError:
            raise InputError(f"{self._folders.node} has no account {account}") from None
        for each in self._work.parents:
            if not each.stat().st_mode & stat.S_IXOTH:
                raise InputError(f"{account} cannot pass through {each} on {self._folders.node}")

    def _vacate(self, place: Path) -> None:
        if place.is_symlink():
            with suppress(FileNotFoundError):  # A repeated release may be doing the same.
                folder = self._folders.at(place.readlink())
                place.unlink()
                # The replica's next start may have taken the folder already.
                folder.prune(partial(self._is_in_use, folder.path))
        else:
            shutil.rmtree(place, ignore_errors=True)

    def _is_in_use(self, folder: Path) -> bool:
        for each in self._work.iterdir():
            with suppress(FileNotFoundError):  # Another replica has just been released.
                if each.resolve() == folder.resolve():
                    return True
        return False

    def _unpack(self, digest: str, target: Path) -> None:
        unpack(self._archives.read(digest), target)

    def _mark(self, launch: Launch, home: Path) -> None:
        """Each start leaves a mark, by which the next can tell whether it sees the same folder."""
        home.mkdir(parents=True, exist_ok=True)
        (home / f"start-{launch.restarts}").touch()
        if launch.restarts and not (home / f"start-{launch.restarts - 1}").exists():
            cause = f"{home} is not shared"
            self.note(launch, f"{launch.node} cannot see the job's last checkpoints: {cause}")

    async def _runtime_env(self, launch: Launch) -> tuple[dict[str, str], str]:
        """Ray builds it for an actor, and keeps it for as long as that lives."""
        wanted: dict[str, Any] = launch.job.runtime_env
        here = {NODE_ID: ray.get_runtime_context().get_node_id()}
        options = {"num_cpus": 0, "runtime_env": wanted, "label_selector": here}
        keeper = self._keepers[launch.attempt] = _keeper().options(**options).remote()
        variables, folder = await keeper.look.remote()
        changed = {name for name in _FROM_AN_ENVIRONMENT if variables.get(name) != os.getenv(name)}
        names = changed | set(wanted.get("env_vars", ()))
        return {name: variables[name] for name in names if name in variables}, folder


def _make_private(folder: Path, account: str | None, is_shared: bool = False) -> None:
    """On shared storage, a folder with no account is left as open as its admin has arranged."""
    if account or not is_shared:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        folder.chmod(0o700)
    if account:
        give_folder(folder, account)


def _copy_folder(source: str, target: Path) -> None:
    shutil.copytree(source, target, symlinks=True)


def _keeper() -> Any:
    # Made here so that it is sent whole: its environment need not have Tidecell in it.
    class Keeper:
        def look(self) -> tuple[dict[str, str], str]:
            return dict(os.environ), os.getcwd()  # noqa: PTH109

    return ray.remote(Keeper)


def _joined(*paths: object) -> str:
    folders = (folder for each in paths if isinstance(each, str) for folder in each.split(":"))
    return ":".join(dict.fromkeys(filter(None, folders)))
