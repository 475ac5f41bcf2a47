"""Making a node ready for a replica: its folder, its runtime environment and its checkpoints."""

import asyncio
import os
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any

import ray

from tidecell.backends.archives import Archives
from tidecell.backends.ray.protocol import NODE_ID, Errand
from tidecell.messages.actions import Launch
from tidecell.node import logs
from tidecell.node.station import Site
from tidecell.node.workdirs import unpack

_PATHS = ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH")
_FROM_AN_ENVIRONMENT = (*_PATHS, "VIRTUAL_ENV", "CONDA_PREFIX", "CONDA_DEFAULT_ENV")


class Sites:
    def __init__(self, folder: Path, identity: str, host: str, archives: Archives) -> None:
        self._folder = folder
        self._identity = identity
        self._host = host
        self._archives = archives
        self._unpacking: dict[str, asyncio.Task[None]] = {}
        self._keepers: dict[str, Any] = {}
        for name in ("logs", "work"):
            (folder / name).mkdir(exist_ok=True)

    def log_of(self, attempt: str) -> Path:
        return self._folder / "logs" / attempt

    def note(self, launch: Launch, text: str) -> None:
        logs.note(self.log_of(launch.attempt), f"{launch.label} {launch.replica}", text)

    async def prepare(self, errand: Errand) -> Site:
        launch, variables = errand.launch, dict(errand.variables)
        job, workdir = launch.job, launch.job.workdir
        # The submitter's own programs may not be on this node.
        variables["PATH"] = _joined(variables.get("PATH"), os.environ.get("PATH"))
        if job.archive:
            workdir = str(self._folder / "work" / launch.attempt)
            unpacking = asyncio.to_thread(self._unpack, job.archive, Path(workdir))
            task = self._unpacking[launch.attempt] = asyncio.create_task(unpacking)
            await asyncio.shield(task)
        if job.runtime_env:
            found, folder = await self._runtime_env(launch)
            variables |= {
                name: _joined(found.pop(name, ""), variables.get(name)) for name in _PATHS
            }
            variables = {
                name: value for name, value in variables.items() if value or name not in _PATHS
            }
            variables |= found
            workdir = folder if "working_dir" in job.runtime_env else workdir
        shared = errand.checkpoints
        root = Path(shared, self._identity) if shared else self._folder / "jobs"
        home = root / str(launch.workload)
        if not launch.revision:
            self._mark(launch, home, is_shared=bool(shared))
        log = self.log_of(launch.attempt)
        return Site(
            variables, errand.addresses, self._host, errand.port, workdir, home / "checkpoint", log
        )

    async def release(self, attempt: str) -> None:
        self._keepers.pop(attempt, None)
        # A thread cannot be cancelled, and would leave its folder behind.
        if task := self._unpacking.pop(attempt, None):
            await asyncio.gather(task, return_exceptions=True)
        self.log_of(attempt).unlink(missing_ok=True)
        if (workdir := self._folder / "work" / attempt).exists():
            await asyncio.to_thread(shutil.rmtree, workdir, True)

    def sweep(self, kept: Collection[str]) -> None:
        for path in (self._folder / "work").iterdir():
            if path.name not in kept:
                shutil.rmtree(path, ignore_errors=True)
        for path in (self._folder / "logs").iterdir():
            if path.name not in kept:
                path.unlink()

    def _unpack(self, digest: str, target: Path) -> None:
        unpack(self._archives.read(digest), target)

    def _mark(self, launch: Launch, home: Path, is_shared: bool) -> None:
        """Each start leaves a mark, by which the next can tell whether it sees the same folder."""
        home.mkdir(parents=True, exist_ok=True)
        (home / f"start-{launch.restarts}").touch()
        if launch.restarts and not (home / f"start-{launch.restarts - 1}").exists():
            advice = f"{home} is not shared" if is_shared else "give `tidecell up` --checkpoints"
            self.note(launch, f"{launch.node} cannot see the job's last checkpoints: {advice}")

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


def _keeper() -> Any:
    # Made here so that it is sent whole: its environment need not have Tidecell in it.
    class Keeper:
        def look(self) -> tuple[dict[str, str], str]:
            return dict(os.environ), os.getcwd()  # noqa: PTH109

    return ray.remote(Keeper)


def _joined(*paths: object) -> str:
    folders = (folder for each in paths if isinstance(each, str) for folder in each.split(":"))
    return ":".join(dict.fromkeys(filter(None, folders)))
