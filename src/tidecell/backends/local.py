"""Replicas as processes of this machine."""

import asyncio
import logging
import os
import shutil
import sys
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from secrets import token_hex

from tidecell.backends.environment import inheritable, variables_of
from tidecell.backends.local_hardware import NODE, LocalHardware
from tidecell.backends.processes import refuse_pods
from tidecell.backends.protocol import AnyKind, Tell
from tidecell.messages.actions import CancelFetch, Fetch, Launch, Stop, Throttle
from tidecell.messages.inputs import Cause, Exited, Fetched, Started
from tidecell.messages.signals import Check, NodeSignals
from tidecell.node import watcher
from tidecell.node.gpu_sharing import gpu_variables, instances_for
from tidecell.node.gpus import Gpus
from tidecell.node.host import Host
from tidecell.node.logs import Excerpt, read_log
from tidecell.node.machine import describe_machine
from tidecell.node.ports import HOST, Ports
from tidecell.node.runs import Order, Runs
from tidecell.specs import Configuration, FromFile
from tidecell.specs.services import RUNNER_VARIABLE

_RUNNER = files("tidecell.node") / "runner.py"

_log = logging.getLogger(__name__)


class LocalBackend:
    """Build it inside the event loop. It adopts whatever an earlier one left in `folder`."""

    def __init__(self, folder: Path, gpus: Gpus, tell: Tell) -> None:
        self.hardware = LocalHardware(describe_machine(gpus, folder))
        self.steward = None
        self._folder = folder
        self._gpus = gpus
        self._tell = tell
        self._ports = Ports()
        self._queued: dict[str, tuple[Launch, dict[str, str] | None]] = {}
        self._launching: asyncio.Handle | None = None
        self._attempts = Runs(
            folder / "running/attempts",
            lambda attempt: tell(Started(attempt, self._attempts.address_of(attempt))),
            self._exited,
        )
        self._host = Host(NODE, folder, gpus, self._attempts)
        self._fetches = Runs(folder / "running/fetches", lambda _: None, self._fetched)

    def admit(self, document: AnyKind, configuration: Configuration) -> AnyKind:
        refuse_pods(document)
        return document

    def launch(self, launch: Launch, environment: dict[str, str] | None) -> None:
        if launch.attempt in self._attempts:
            self._attempts.report(launch.attempt)
        else:
            self._queued[launch.attempt] = launch, environment
            self._schedule()

    def stop(self, stop: Stop) -> None:
        if stop.attempt in self._attempts:
            self._attempts.stop(stop.attempt, stop.grace)
        else:
            self._queued.pop(stop.attempt, None)
            self._tell(Exited(stop.attempt, Cause.STOPPED, None))

    def fetch(self, fetch: Fetch) -> None:
        name = fetch.dataset.name
        cache, log = self._folder / "datasets" / name, self._folder / "fetches" / f"{name}.log"
        env = inheritable(os.environ) | {"TIDECELL_DATASET": name, "CUDA_VISIBLE_DEVICES": ""}
        try:
            cache.mkdir(parents=True, exist_ok=True)
            log.parent.mkdir(exist_ok=True)
            order = Order(fetch.dataset.fetch or "true", str(cache), env, log, "fetch")
            # The suffix tells it from a cancelled fetch that has yet to die.
            self._fetches.start(self._fetch_of(name) or f"{name}@{token_hex(4)}", order)
        except OSError as error:
            _log.error("cannot fetch %s: %s", name, error)
            self._tell(Fetched(NODE, name, succeeded=False))

    def cancel_fetch(self, cancel: CancelFetch) -> None:
        if run := self._fetch_of(cancel.dataset):
            self._fetches.release(run)

    def survey(self) -> frozenset[str]:
        self._fetches.survey()
        return frozenset(self._attempts.survey() | self._queued.keys())

    def release(self, attempt: str) -> None:
        self._queued.pop(attempt, None)
        self._attempts.release(attempt)

    def read_log(self, workload: int, offset: int) -> Excerpt:
        return read_log(self._home(workload) / "log", offset)

    def throttle(self, throttle: Throttle) -> None:
        try:
            self._host.throttle(throttle.quotas)
        except OSError as error:
            _log.error("cannot set a CPU quota: %s", error)

    async def measure(self) -> list[NodeSignals]:
        return [await self._host.measure()]

    def checks(self, node: str) -> list[Check]:
        return self._host.checks()

    def checkpoint_dir(self, workload: int) -> str:
        return str(self._home(workload) / "checkpoint")

    def discard(self, workload: int) -> None:
        shutil.rmtree(self._home(workload), ignore_errors=True)

    def close(self) -> None:
        """Replicas go on, and those not yet launched are left to the next server."""
        if self._launching:
            self._launching.cancel()
        # Nobody would be left to lift a quota.
        self.throttle(Throttle(NODE, {}))
        self._attempts.close()
        self._fetches.close()

    def _home(self, workload: int) -> Path:
        return self._folder / "jobs" / str(workload)

    def _schedule(self) -> None:
        # One launch for each turn of the loop, so that a large gang holds up no request.
        if self._queued and not self._launching:
            self._launching = asyncio.get_running_loop().call_soon(self._launch_next)

    def _launch_next(self) -> None:
        self._launching = None
        if not self._queued:
            return
        launch, environment = self._queued.pop(next(iter(self._queued)))
        self._schedule()
        try:
            self._attempts.start(launch.attempt, self._order(launch, environment))
            if launch.revision:
                self._rearrange()
        except OSError as error:
            _log.error("cannot launch %s (%d): %s", launch.job.name, launch.workload, error)
            self._tell(Exited(launch.attempt, Cause.NODE_FAULT, None))

    def _order(self, launch: Launch, environment: dict[str, str] | None) -> Order:
        job, home = launch.job, self._home(launch.workload)
        taken = {uuid for each in self._attempts.confinements().values() for uuid in each.mig}
        instances = instances_for(launch, self._gpus, taken)
        checkpoint = self.checkpoint_dir(launch.workload)
        Path(checkpoint).mkdir(parents=True, exist_ok=True)
        port, addresses = self._ports_of(launch)
        workdir = job.workdir or checkpoint
        variables = variables_of(launch, environment, addresses) | {
            "PWD": workdir,
            **gpu_variables(launch, self._gpus, instances),
            "TIDECELL_PORT": str(port),
            "TIDECELL_HOST": HOST,
            "TIDECELL_CHECKPOINT_DIR": checkpoint,
            "TIDECELL_DATASETS_DIR": str(self._folder / "datasets"),
        }
        if launch.revision:
            variables |= {"PORT": str(port), RUNNER_VARIABLE: str(_RUNNER)}
        command = job.all_roles()[launch.role].command or job.command
        if launch.adopt:
            command = (sys.executable, "-I", "-S", watcher.__file__, *launch.adopt.target())
        assert command
        return Order(
            command,
            workdir,
            {name: value for name, value in variables.items() if isinstance(value, str)},
            home / "log",
            f"r{launch.revision}" if launch.revision else launch.role,
            launch.replica,
            job.grace,
            {name: value.file for name, value in variables.items() if isinstance(value, FromFile)},
            f"{HOST}:{port}" if launch.revision else None,
            replace(self._host.confine(launch), mig=instances),
        )

    def _ports_of(self, launch: Launch) -> tuple[int, dict[str, list[str]]]:
        """Its own port, and the addresses of its gang."""
        if launch.revision:
            return self._ports.free(), {}
        counts = {role: len(nodes) for role, nodes in launch.peers.items()}
        counts[launch.role] = max(counts[launch.role], launch.replica + 1)
        file = self._home(launch.workload) / "ports.json"
        ports = self._ports.assign(file, launch.restarts, counts)
        addresses = {
            role: [f"{HOST}:{port}" for port in ports[role][:count]]
            for role, count in counts.items()
        }
        return ports[launch.role][launch.replica], addresses

    def _exited(self, attempt: str, cause: Cause, code: int | None) -> None:
        self._rearrange()
        self._tell(Exited(attempt, cause, code))

    def _rearrange(self) -> None:
        try:
            self._host.rearrange()
        except OSError as error:
            _log.error("cannot put jobs behind services: %s", error)

    def _fetch_of(self, dataset: str) -> str | None:
        return next((run for run in self._fetches.names() if run.startswith(f"{dataset}@")), None)

    def _fetched(self, run: str, cause: Cause, code: int | None) -> None:
        self._fetches.release(run)
        self._tell(Fetched(NODE, run.partition("@")[0], cause is Cause.EXITED and code == 0))
