"""One machine's part in hosting: it starts, stops and measures replicas, and fetches datasets."""

import logging
import os
import signal
import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from importlib.resources import files
from pathlib import Path

from tidecell.messages.actions import Launch
from tidecell.messages.inputs import Cause, Exited, Fetched, Started, Uncached
from tidecell.messages.signals import Check, NodeSignals
from tidecell.node.cgroups import label_of
from tidecell.node.commands import command_of
from tidecell.node.containers.container import LAYER
from tidecell.node.containers.images import ImageStore
from tidecell.node.containers.orders import in_image
from tidecell.node.datasets.caches import Caches
from tidecell.node.datasets.fetches import Fetches
from tidecell.node.disks import DiskWatch, with_disk_limit
from tidecell.node.gpu_sharing import gpu_variables, instances_for, shared_card
from tidecell.node.gpus import Gpus
from tidecell.node.host import Host
from tidecell.node.measuring.checker import Checker
from tidecell.node.runs import Order, Runs
from tidecell.specs import FromFile, FromSecret, inheritance
from tidecell.specs.services import RUNNER_VARIABLE

_RUNNER = files("tidecell.node") / "runner.py"

_log = logging.getLogger(__name__)


@dataclass(slots=True)
class Site:
    """What a back end has arranged for one replica."""

    variables: dict[str, str | FromFile | FromSecret]
    addresses: dict[str, list[str]]  # Of its gang.
    host: str
    port: int
    workdir: str | None
    checkpoint: Path
    log: Path
    peers: Path  # The file with its gang's present addresses.
    is_copy: bool = False  # Its workdir is its own copy of an uploaded folder.
    has_shared_storage: bool = False  # For its checkpoints, which then take none of this disk.


class Station:
    """Build it inside the event loop. It adopts whatever an earlier one left in `folder`."""

    def __init__(
        self,
        node: str,
        folder: Path,
        gpus: Gpus,
        tell: Callable[[Started | Exited | Fetched | Uncached], None],
        tied_to: int = 0,
        datasets: Path | None = None,
        environment: Mapping[str, str] = os.environ,
    ) -> None:
        self.attempts: Runs = Runs(
            folder / "running/attempts",
            lambda attempt: tell(Started(attempt, self.attempts.address_of(attempt))),
            self._exited,
        )
        self.checker = Checker(folder, tied_to)
        self.images = ImageStore(label_of(folder), environment)
        self._node = node
        self._folder = folder
        self._gpus = gpus
        self._tell = tell
        self._tied_to = tied_to
        self.caches = Caches(
            datasets or folder / "datasets",
            folder / "caches",
            self.attempts,
            lambda name: tell(Uncached(node, name)),
        )
        self._host = Host(node, folder, gpus, self.attempts)
        self._disks = DiskWatch(self.attempts)
        self.fetches = Fetches(
            folder, self.caches, tied_to, lambda name, ok: tell(Fetched(node, name, ok))
        )

    def start(self, launch: Launch, arrange: Callable[[], Site]) -> None:
        try:
            if self.caches.has_lost(launch.job.datasets):  # So it is placed again, and fetches.
                self._tell(Exited(launch.attempt, Cause.LOST, None))
                return
            self.caches.drop_failed(launch.job.datasets)
            order = self._order(launch, site := arrange())
            if launch.job.runtime:
                order = in_image(order, launch, site.workdir, self.images, self._gpus)
            self.attempts.start(launch.attempt, order)
            self.caches.began(launch.attempt, launch.job.datasets)
            if launch.revision:
                self._rearrange()
        except OSError as error:
            _log.error("cannot launch %s (%d): %s", launch.job.name, launch.workload, error)
            self._tell(Exited(launch.attempt, Cause.NODE_FAULT, None))

    def survey(self) -> set[str]:
        self.fetches.runs.survey()
        self.caches.report()
        return self.attempts.survey()

    def throttle(self, quotas: dict[str, float]) -> None:
        try:
            self._host.throttle(quotas)
        except OSError as error:
            _log.error("cannot set a CPU quota: %s", error)

    async def measure(self, set_aside: Collection[int]) -> NodeSignals:
        self._disks.look()
        return await self._host.measure(set_aside)

    def checks(self) -> list[Check]:
        return self._host.checks()

    def close(self) -> None:
        """Replicas go on."""
        self.throttle({})  # Nobody would be left to lift a quota.
        self._host.close()
        self._disks.close()
        self.images.close()
        self.attempts.close()
        self.fetches.close()
        self.checker.close()

    def _order(self, launch: Launch, site: Site) -> Order:
        taken = {uuid for each in self.attempts.confinements().values() for uuid in each.mig}
        instances = instances_for(launch, self._gpus, taken)
        site.checkpoint.mkdir(parents=True, exist_ok=True)
        workdir = site.workdir or str(site.checkpoint)
        variables = site.variables | {
            "PWD": workdir,
            **gpu_variables(launch, self._gpus, instances, self._host.faulty_gpus),
            "TIDECELL_PORT": str(site.port),
            "TIDECELL_HOST": site.host,
            "TIDECELL_NODE": launch.node,
            "TIDECELL_PYTHON": sys.executable,
            "TIDECELL_CHECKPOINT_DIR": str(site.checkpoint),
            "TIDECELL_DATASETS_DIR": str(self.caches.folder),
        }
        if launch.revision:
            variables |= {"PORT": str(site.port), RUNNER_VARIABLE: str(_RUNNER)}
        else:
            variables["TIDECELL_PEERS_FILE"] = str(site.peers)
        inherited = inheritance.decoded(variables.pop(inheritance.VARIABLE, None))
        card, before = shared_card(launch, self._gpus), launch.job.warn_before
        held = with_disk_limit(
            replace(self._host.confine(launch), mig=instances),
            launch,
            workdir if site.is_copy else None,
            None if site.has_shared_storage else site.checkpoint,
        )
        return Order(
            command_of(launch, site.addresses),
            workdir,
            {name: value for name, value in variables.items() if isinstance(value, str)},
            site.log,
            launch.label,
            launch.replica,
            launch.job.grace,
            {name: value.file for name, value in variables.items() if isinstance(value, FromFile)},
            f"{site.host}:{site.port}",
            held,
            self._tied_to,
            None if launch.adopt else launch.job.account,  # The watcher is our own program.
            launch.time_left,
            inherited,
            (str(self._folder / "running/mps" / card), card) if card else None,
            None if before is None else (getattr(signal, f"SIG{launch.job.warn_signal}"), before),
        )

    def _exited(self, exited: Exited) -> None:
        if (self.attempts.folder_of(exited.attempt) / LAYER).exists():
            self.images.remove_container(exited.attempt)
        self._rearrange()
        self.caches.touch(exited.attempt)
        self._tell(replace(exited, cause=self._host.cause_of(exited.attempt, exited.cause)))

    def _rearrange(self) -> None:
        try:
            self._host.rearrange()
        except OSError as error:
            _log.error("cannot put jobs behind services: %s", error)
