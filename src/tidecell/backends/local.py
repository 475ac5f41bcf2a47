"""Replicas as processes of this machine."""

import asyncio
import os
import shutil
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path

from tidecell.backends.addresses import AddressBook
from tidecell.backends.admission import refuse_foreign, with_head
from tidecell.backends.environment import inheritable, ray_token, variables_of
from tidecell.backends.images import with_runtime
from tidecell.backends.local_hardware import NODE, LocalHardware
from tidecell.backends.protocol import AnyKind, Tell
from tidecell.backends.ranks import Rendezvous
from tidecell.messages.actions import (
    CancelFetch,
    Fetch,
    Launch,
    Limit,
    Pull,
    RemoveImage,
    Stop,
    Throttle,
)
from tidecell.messages.health import Verdict
from tidecell.messages.inputs import Cause, Exited
from tidecell.messages.records import ReplicaRecord, WorkloadRecord
from tidecell.messages.signals import Check, NodeSignals
from tidecell.messages.status import RunningJob
from tidecell.messages.tunnels import Destination, Tunnel
from tidecell.node.accounts import give_folder, open_folder
from tidecell.node.addresses import FILE, write_addresses
from tidecell.node.checkpoints import with_checkpoints
from tidecell.node.containers.runtime import image_checks
from tidecell.node.disks import LOOK_FOR_ROOM_EVERY, is_disk_full
from tidecell.node.downloads import pack_as
from tidecell.node.gpus import Gpus
from tidecell.node.logs import WHOLE, Excerpt, Part, read_log, size_of
from tidecell.node.machine import describe_machine
from tidecell.node.ports import HOST, Ports
from tidecell.node.rendezvous_host import RendezvousHost
from tidecell.node.station import Site, Station
from tidecell.node.tunnels import open_tunnel
from tidecell.specs import Configuration, HealthCheck
from tidecell.specs.places import beside_state, home_in
from tidecell.transfer.selection import Selection


class LocalBackend:
    """Build it inside the event loop. It adopts whatever an earlier one left in `folder`."""

    def __init__(self, folder: Path, gpus: Gpus, tell: Tell, public_host: str = HOST) -> None:
        self.hardware = LocalHardware(describe_machine(gpus, folder))
        self.reconciler = self.archives = self.machines = None
        self.name, self.can_switch_accounts = "local", os.geteuid() == 0
        self.can_extend_time_limits = True
        self._folder = folder
        self._gpus = gpus
        self._tell = tell
        self._public_host = public_host
        self._ports = Ports()
        self._addresses = AddressBook()
        self._queued: dict[str, tuple[Launch, dict[str, str] | None]] = {}
        self._launching: asyncio.Handle | None = None
        self._station = Station(
            NODE, folder, gpus, tell, datasets=beside_state(folder) / "datasets"
        )
        self._attempts = self._station.attempts
        self._rendezvous = RendezvousHost(folder / "running/meetings", HOST, self._ports)

    def admit(self, document: AnyKind, configuration: Configuration) -> AnyKind:
        refuse_foreign(document, "local")
        return with_head(with_runtime(document, lambda: [image_checks(self._gpus)]))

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

    def limit(self, limit: Limit) -> None:
        if limit.attempt in self._queued:
            self._queued[limit.attempt][0].time_left = limit.time_left
        else:
            self._attempts.limit(limit.attempt, limit.time_left)

    def announce(self, records: Sequence[WorkloadRecord]) -> None:
        for record in self._addresses.changed(records):
            with suppress(OSError):  # Then its replicas cannot be launched either.
                file = self._peers_file(record.id, record.job.account)
                write_addresses(file, self._addresses.told[record.id])

    def public_address(self, attempt: str) -> str | None:
        return None

    def fetch(self, fetch: Fetch) -> None:
        with suppress(OSError):  # Then the fetch fails too.
            open_folder(self._folder)
        self._station.fetches.start(fetch.dataset, inheritable(os.environ), fetch.keep)

    def cancel_fetch(self, cancel: CancelFetch) -> None:
        self._station.fetches.cancel(cancel.dataset)

    def pull(self, pull: Pull) -> None:
        self._station.images.pull(pull, self._tell)

    def remove_image(self, removal: RemoveImage) -> None:
        self._station.images.remove(removal.pinned)

    def survey(self) -> frozenset[str]:
        found = frozenset(self._station.survey() | self._queued.keys())
        self._rendezvous.keep_for(found)
        return found

    def release(self, attempt: str) -> None:
        self._queued.pop(attempt, None)
        self._attempts.release(attempt)
        self._rendezvous.keep_for(chain(self._attempts.names(), self._queued))

    def read_log(self, workload: int, offset: int, part: Part = WHOLE) -> Excerpt:
        return read_log(self._home(workload) / "log", offset, part)

    def throttle(self, throttle: Throttle) -> None:
        self._station.throttle(throttle.quotas)

    async def measure(self, set_aside: Mapping[str, Sequence[int]]) -> list[NodeSignals]:
        return [await self._station.measure(set_aside.get(NODE, ()))]

    def checks(self, node: str) -> list[Check]:
        return self._station.checks()

    async def run_check(self, node: str, check: HealthCheck, variables: dict[str, str]) -> Verdict:
        return await self._station.checker.run(check, inheritable(os.environ) | variables)

    def output_size(self, job: RunningJob) -> int | None:
        return size_of(self._home(job.id) / "log")

    def checkpoint_dir(self, workload: int, account: str | None) -> str:
        if account:
            return str(beside_state(self._folder) / f"checkpoint-{workload}-{account}")
        return str(self._home(workload) / "checkpoint")

    async def find_checkpoints(self, jobs: Sequence[RunningJob]) -> set[int]:
        folders = {each.id: Path(self.checkpoint_dir(each.id, each.job.account)) for each in jobs}
        return await asyncio.to_thread(with_checkpoints, folders)

    def read_files(
        self, record: WorkloadRecord, selection: Selection
    ) -> AsyncGenerator[bytes, None]:
        job = record.job
        workdir = None if selection.checkpoint else job.users_folder
        root = Path(workdir or self.checkpoint_dir(record.id, job.account))
        return pack_as(job.account, root, selection.path)

    async def open_tunnel(self, replica: ReplicaRecord, destination: Destination) -> Tunnel:
        return await open_tunnel(self._attempts, replica.attempt, destination)

    def discard(self, workload: int) -> None:
        others = beside_state(self._folder).glob(f"checkpoint-{workload}-*")
        for folder in (self._home(workload), *others):
            shutil.rmtree(folder, ignore_errors=True)
        with suppress(OSError):
            (beside_state(self._folder) / f"{workload}-{FILE}").unlink()

    def close(self) -> None:
        """Replicas go on, and those not yet launched are left to the next server."""
        if self._launching:
            self._launching.cancel()
        self._station.close()
        self._rendezvous.close()

    def _home(self, workload: int) -> Path:
        return home_in(self._folder, workload)

    def _peers_file(self, workload: int, account: str | None) -> Path:
        if account:
            return open_folder(self._folder) / f"{workload}-{FILE}"
        return self._home(workload) / FILE

    def _schedule(self) -> None:
        # One launch for each turn of the loop, so that a large gang holds up no request.
        if self._queued and not self._launching:
            self._launching = asyncio.get_running_loop().call_soon(self._launch_next)

    def _launch_next(self) -> None:
        self._launching = None
        if self._queued and is_disk_full(self._folder):
            # It would fail, and the node be cordoned for that.
            loop = asyncio.get_running_loop()
            self._launching = loop.call_later(LOOK_FOR_ROOM_EVERY, self._launch_next)
        elif self._queued:
            launch, environment = self._queued.pop(next(iter(self._queued)))
            self._schedule()
            self._station.start(launch, lambda: self._site(launch, environment))

    def _site(self, launch: Launch, environment: dict[str, str] | None) -> Site:
        home, rendezvous = self._home(launch.workload), None
        home.mkdir(parents=True, exist_ok=True)
        port, addresses = self._ports_of(launch)
        if launch.job.needs_rendezvous:
            address = self._rendezvous.address_for(launch.workload, home / "log")
            rendezvous = Rendezvous(address, HOST)
        variables = variables_of(launch, environment, addresses, rendezvous)
        variables |= ray_token(home) if launch.job.ray else {}
        checkpoint = Path(self.checkpoint_dir(launch.workload, launch.job.account))
        if launch.job.account:
            open_folder(self._folder)
            give_folder(checkpoint, launch.job.account)
        host = self._public_host if launch.is_called_directly else HOST
        log, peers = home / "log", self._peers_file(launch.workload, launch.job.account)
        return Site(
            variables, addresses, host, port, launch.job.users_folder, checkpoint, log, peers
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
