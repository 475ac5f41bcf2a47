"""What the server does for each back end as it starts and stops."""

import asyncio
import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path

from tidecell.backends import Backend, Tell
from tidecell.backends.leader_guard import LeaderGuard
from tidecell.backends.local import LocalBackend
from tidecell.backends.ray.machines import starting
from tidecell.backends.ray.machines.member import Member
from tidecell.backends.sources import Sources
from tidecell.node.gpus import Gpus, find_gpus, numbered_as, pretend_gpus
from tidecell.node.ports import HOST
from tidecell.server.batch import Batch
from tidecell.server.discovery import adopt_hardware
from tidecell.server.writer import Writer
from tidecell.specs import InputError, NodeType
from tidecell.specs.quantities import (
    format_resource,
    format_seconds,
    format_size,
    plural,
    thousandths,
)
from tidecell.store import Store

_log = logging.getLogger(__name__)


@dataclass(slots=True)
class Choice:
    """The back end that `up` was asked for, with its options."""

    backend: str = "local"
    fake_gpus: int | None = None
    kubeconfig: Path | None = None
    ray_address: str | None = None
    ray_labels: dict[str, str] = field(default_factory=dict)
    checkpoints: Path | None = None
    gateway_host: str = HOST
    head: starting.HeadOptions = field(default_factory=starting.HeadOptions)
    prints_invitation: bool = True


class Platform(ABC):
    """The steps of starting and stopping one kind of back end."""

    sources: Sources | None = None  # Of configuration. It can be read once the platform is open.

    @abstractmethod
    def connect(self, tell: Tell) -> Backend: ...

    @abstractmethod
    async def open(self, writer: Writer) -> None:
        """Before the writer runs."""

    def adopt(self, batch: Batch) -> None:
        """The writer's first step, so that nothing is placed on hardware that has gone."""
        return  # A reconciler does that in every batch.

    def hint(self, error: InputError) -> str:
        """To follow the refusal of a file that the server was started with."""
        return ""

    def begin(self) -> None:
        """Those files are applied."""
        return

    @abstractmethod
    async def close(self, is_torn_down: bool) -> None: ...


def platform_for(choice: Choice, folder: Path, store: Store, leader_guard: LeaderGuard) -> Platform:
    """It changes nothing yet, so a standby does this before it waits."""
    if choice.backend == "kubernetes":
        return _Kubernetes(folder, store, choice.kubeconfig, leader_guard)
    if choice.backend == "ray":
        return _Ray(folder, store, choice, leader_guard)
    return _Local(folder, store, choice.fake_gpus, choice.gateway_host)


class _Local(Platform):
    def __init__(self, folder: Path, store: Store, fake_gpus: int | None, host: str) -> None:
        self._folder = folder
        # A replica's address is HOST:PORT everywhere, with no place for IPv6.
        self._public_host = HOST if ":" in host else host
        self._gpus = find_gpus() if fake_gpus is None else pretend_gpus(fake_gpus)
        stored = self._stored = store.discovery()
        is_changed = stored and stored.uuids and stored.uuids != self._gpus.uuids
        if (
            stored
            and is_changed
            and ("" in self._gpus.uuids or any(w.replicas for w in store.snapshot().workloads))
        ):
            # The core knows replicas' GPUs by number, and a card that has failed tells no wiring.
            self._gpus = numbered_as(self._gpus, stored.uuids, stored.node_type)

    def connect(self, tell: Tell) -> Backend:
        self._backend = LocalBackend(self._folder, self._gpus, tell, self._public_host)
        return self._backend

    async def open(self, writer: Writer) -> None:
        _log.info(_describe(self._backend.hardware.found, self._gpus))

    def adopt(self, batch: Batch) -> None:
        adopt_hardware(batch, self._backend.hardware, self._gpus.uuids, self._stored)

    def hint(self, error: InputError) -> str:
        lacks = "gpu" in str(error).lower() and not self._backend.hardware.found.gpu
        return " (no GPU was found; --fake-gpus N pretends)" if lacks else ""

    async def close(self, is_torn_down: bool) -> None:
        self._backend.close()


class _Kubernetes(Platform):
    def __init__(
        self, folder: Path, store: Store, kubeconfig: Path | None, leader_guard: LeaderGuard
    ) -> None:
        with _extra("kubernetes"):
            from tidecell.backends.kubernetes.client.api import Api
            from tidecell.backends.kubernetes.leader_label import LeaderLabel
            from tidecell.backends.kubernetes.lease import ClusterLease
        self._folder, self._api, self._identity = (
            folder,
            Api(kubeconfig, leader_guard),
            store.identity(),
        )
        self._lease = ClusterLease(Api(kubeconfig), leader_guard, folder, self._identity)
        pod = os.environ.get("TIDECELL_POD_NAME")
        self._label = LeaderLabel(self._api, pod) if pod else None

    def connect(self, tell: Tell) -> Backend:
        from tidecell.backends.kubernetes.backend import KubernetesBackend

        self._backend = KubernetesBackend(self._folder, self._api, self._identity, tell)
        self.sources = self._backend.config_maps
        return self._backend

    async def open(self, writer: Writer) -> None:
        await self._lease.take()
        nodes = await self._backend.open(writer.wake)
        _log.info("the cluster at %s has %s", self._api.url, plural(nodes, "node"))

    def begin(self) -> None:
        self._backend.begin()
        if self._label:
            self._label.take()

    async def close(self, is_torn_down: bool) -> None:
        if self._label:
            await self._label.close()
        await self._backend.close()
        await self._lease.give_up()


class _Ray(Platform):
    def __init__(
        self, folder: Path, store: Store, choice: Choice, leader_guard: LeaderGuard
    ) -> None:
        self._folder, self._store, self._choice = folder, store, choice
        self._leader_guard = leader_guard
        self._head: Member | None = None  # Unless the Ray is somebody else's.
        if choice.ray_address:
            _connect_to_ray(choice.ray_address)
        elif starting.wants_head(folder, choice.head, bool(store.snapshot().configuration.nodes)):
            self._start_head()
        else:
            try:
                _connect_to_ray("auto")
            except InputError as error:
                advice = "With --advertise ADDRESS, Tidecell starts a Ray of its own"
                raise InputError(f"{str(error).rstrip('.')}. {advice}") from None

    def _start_head(self) -> None:
        with _extra("ray"):
            version("ray")
        self._head = Member.head_of(self._folder)
        is_new = not self._head.keeper()
        self._running = starting.start_head(self._folder, self._choice.head)
        with starting.as_driver(self._head):
            _connect_to_ray(self._running.ray_address)
        if is_new and self._store.count_unfinished():
            from tidecell.backends.ray.nodes import await_nodes

            await_nodes(self._store.snapshot().configuration.nodes.keys())

    def connect(self, tell: Tell) -> Backend:
        from tidecell.backends.ray.backend import RayBackend

        choice, identity = self._choice, self._store.identity()
        self._backend = RayBackend(
            self._folder, identity, choice.ray_labels, choice.checkpoints, self._leader_guard, tell
        )
        if self._head:
            self._backend.lead(self._head, self._running.address)
        return self._backend

    async def open(self, writer: Writer) -> None:
        links = await self._backend.open(self._store.snapshot(), writer.wake)
        held = sum(not link.fault for link in links)
        _log.info("holding %s of the Ray cluster", plural(held, "node"))

    async def close(self, is_torn_down: bool) -> None:
        await self._backend.close(give_back=is_torn_down)
        if is_torn_down and self._head:
            import ray

            ray.shutdown()
            await asyncio.to_thread(starting.stop, self._head)

    def begin(self) -> None:
        if self._head and self._choice.prints_invitation:
            from tidecell.backends.ray.machines.invitations import LIFETIME, invite

            _log.info("to add a machine, run this on it within %s:", format_seconds(LIFETIME))
            _log.info("tidecell join %s", invite(self._head, self._running.address))
        elif self._head:
            _log.info("`tidecell invite` prints the line that adds a machine")


def _connect_to_ray(address: str) -> None:
    with _extra("ray"):
        from tidecell.backends.ray.backend import connect_to
    connect_to(address)


@contextmanager
def _extra(name: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise InputError(f"{error}; install Tidecell with its extra [{name}]") from None


def _describe(found: NodeType, gpus: Gpus) -> str:
    if gpus.pretended:
        cards = f"{plural(found.gpu, 'pretended GPU')}, scheduled as if real"
    elif found.gpu:
        cards = f"{plural(found.gpu, f'{found.gpu_model} GPU')} of {format_size(found.gpu_memory)}"
    else:
        cards = f"no GPU (NVML says: {gpus.fault})" if gpus.fault else "no GPU"
    cpu, memory = format_resource("cpu", thousandths(found.cpu)), format_size(found.memory)
    return f"this machine, of type {found.name}, has {cpu}, {memory} of memory and {cards}"
