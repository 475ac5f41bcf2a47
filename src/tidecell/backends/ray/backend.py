"""The Ray back end: its parts, and each node's conversation with its actor."""

import asyncio
import logging
import os
import shutil
import socket
import time
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import starmap
from math import inf
from pathlib import Path

import ray
from ray.exceptions import RayError

from tidecell.backends.admission import refuse_foreign, with_head
from tidecell.backends.archives import Archives
from tidecell.backends.images import with_runtime
from tidecell.backends.leader_guard import LeaderGuard
from tidecell.backends.protocol import AnyKind, CoreHandle, Machines, Tell
from tidecell.backends.ray.admission import check
from tidecell.backends.ray.announcer import Announcer
from tidecell.backends.ray.datasets.spreader import Spreader
from tidecell.backends.ray.downloads import Download
from tidecell.backends.ray.grants import Grants
from tidecell.backends.ray.internals import ray_constants, services
from tidecell.backends.ray.links import FOREIGN, GoneError, Link
from tidecell.backends.ray.machines.member import Member
from tidecell.backends.ray.membership import Membership
from tidecell.backends.ray.protocol import NAMESPACE
from tidecell.backends.ray.replicas import Replicas
from tidecell.backends.ray.tunnels import open_tunnel
from tidecell.backends.tasks import Tasks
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
from tidecell.messages.inputs import Pulled
from tidecell.messages.records import ReplicaRecord, Snapshot, WorkloadRecord
from tidecell.messages.signals import Check, NodeSignals
from tidecell.messages.states import FINISHED, State
from tidecell.messages.status import RunningJob
from tidecell.messages.tunnels import Destination, Tunnel
from tidecell.node.checkpoints import with_checkpoints
from tidecell.node.logs import WHOLE, Excerpt, Part, read_log, size_of
from tidecell.node.ports import Ports
from tidecell.node.rendezvous_host import RendezvousHost
from tidecell.specs import Configuration, HealthCheck, InputError, Runnable
from tidecell.transfer.selection import Selection

_TIME_TO_GREET, _TIME_TO_MEASURE, _TIME_TO_ANSWER = 60.0, 5.0, 30.0
_TIME_TO_CONNECT, _TRY_AGAIN = 5.0, 0.5
_SWEEP_EVERY = 3600.0
_KEEP_FOR_RERUNS = 6 * 86400.0  # Beyond the day for which any upload is kept.

_log = logging.getLogger(__name__)


def connect_to(address: str) -> None:
    """It blocks, and must be called from the main thread."""
    if "://" in address or address == "local":
        raise InputError("--ray-address is `auto`, or the HOST:PORT of a running cluster's head")
    ray_constants.NUM_REDIS_GET_RETRIES = 1  # Else Ray tries a wrong address for minutes.
    try:
        found = services.canonicalize_bootstrap_address(address) or address
        host, _, port = found.rpartition(":")
        socket.create_connection((host.strip("[]"), int(port)), _TIME_TO_CONNECT).close()
        ray.init(found, namespace=NAMESPACE, log_to_driver=False, configure_logging=False)
    except (OSError, OverflowError, RuntimeError, ValueError, RayError) as error:
        why = getattr(error, "strerror", None) or error
        raise InputError(f"cannot join the Ray cluster at {address}: {why}") from None


def _has_copies(work: Runnable) -> bool:
    """Whether each replica runs in a copy of its folder."""
    return bool(work.archive) or "working_dir" in work.runtime_env


class RayBackend:
    """Build it inside the event loop once Ray is connected, and `open` it before any batch."""

    def __init__(
        self,
        folder: Path,
        identity: str,
        selector: dict[str, str],
        checkpoints: Path | None,
        leader_guard: LeaderGuard,
        tell: Tell,
    ) -> None:
        self.reconciler, self.name, self.can_switch_accounts = self, "ray", False
        self.archives = Archives(folder / "archives")
        self.can_extend_time_limits = True
        self.machines: Machines | None = None
        self._tell = tell
        self._checkpoints = checkpoints / identity if checkpoints else None
        self._loop = asyncio.get_running_loop()
        self._tasks = tasks = Tasks(RayError, TimeoutError)
        self._membership = Membership(identity, leader_guard, selector, tasks, self._attend)
        self._links, self.hardware = self._membership.links, self._membership.hardware
        host = ray.util.get_node_ip_address()
        self._rendezvous = RendezvousHost(folder / "running/meetings", host, Ports(host=host))
        shared = str(checkpoints) if checkpoints else None
        self._spreader = Spreader(self._links, tasks, tell)
        self._replicas = Replicas(
            folder,
            self._links,
            self.archives,
            self._rendezvous,
            shared,
            self._spreader,
            tasks,
            tell,
        )
        self._announcer = Announcer(self._links, tasks)
        self._grants = Grants(self._membership, tasks, tell)
        self._knows_records = asyncio.Event()
        self._archives_used: dict[int, str | None] = {}
        self._services_archives: set[str | None] = set()
        self._swept_at, self._booted_at = -inf, time.time() - time.monotonic()

    def lead(self, head: Member, address: str) -> None:
        """Say that this Ray is one that Tidecell started, with its head at that address."""
        from tidecell.backends.ray.machines.roster import Roster

        self.machines = Roster(head, address, self._links, self._replicas.whereabouts.awaited_on)
        # Every machine that joins a root head is root too, and no other account can reach its Ray.
        self.can_switch_accounts = os.geteuid() == 0

    async def open(self, snapshot: Snapshot, wake: Callable[[], None]) -> list[Link]:
        """`wake` asks for a batch. It waits a while for the nodes to be ready, and returns them."""
        self._membership.wake = wake
        self._grants.adopt(await self._membership.open(snapshot.configuration), snapshot.workloads)
        self.restored(snapshot)
        self._knows_records.set()
        self._tasks.start(self._membership.run())
        self._tasks.start(self._grants.watch_drivers())
        if self._membership.leader_guard.term:  # There may be a standby.
            self._tasks.start(self._replicas.spares.run(self._archives_needed))
        with suppress(TimeoutError):
            async with asyncio.timeout(_TIME_TO_GREET):
                while any(link.is_starting for link in self._links.values()):
                    await asyncio.sleep(0.02)
        if {link.fault for link in self._links.values()} == {FOREIGN}:
            raise InputError("a Tidecell with another state folder holds these nodes of Ray's")
        return list(self._links.values())

    async def close(self, give_back: bool) -> None:
        """Replicas go on and nodes stay held, unless they are given back to Ray."""
        await self._tasks.close()
        self._rendezvous.close()
        if give_back and self._membership.leader_guard.is_valid():
            await self._membership.give_back()

    def restored(self, snapshot: Snapshot) -> None:
        self._membership.restored()
        self._spreader.restored(snapshot)
        self._take(snapshot.workloads)

    def sync(self, core: CoreHandle) -> None:
        self._membership.sync(core)

    def stored(self, core: CoreHandle, records: list[WorkloadRecord]) -> None:
        self._take(records)
        self._spreader.follow(core.configuration)
        is_due = core.steady > self._swept_at + _SWEEP_EVERY
        if is_due or self._membership.leader_guard.term:
            revisions = (each for record in core.services() for each in record.revisions)
            self._services_archives = {each.service.archive for each in revisions}
        if is_due:
            self._swept_at = core.steady
            self.archives.sweep(self._archives_needed())
            # If the clock has jumped ahead, nothing is forgotten the sooner for it.
            now = min(time.time(), self._booted_at + time.monotonic())
            before = now - core.configuration.settings.history
            self._ask_all("forget", before, set(self._archives_used))

    def admit(self, document: AnyKind, configuration: Configuration) -> AnyKind:
        refuse_foreign(document, "ray")
        if isinstance(document, Runnable):
            check(document, self.archives)
        checks = (link.checks for link in self._links.values())
        return with_head(with_runtime(document, lambda: checks))

    def launch(self, launch: Launch, environment: dict[str, str] | None) -> None:
        if launch.job.driver:
            self._grants.launch(launch)
        else:
            self._replicas.launch(launch, environment)

    def stop(self, stop: Stop) -> None:
        (self._grants if stop.attempt in self._grants.attempts else self._replicas).stop(stop)

    def limit(self, limit: Limit) -> None:
        self._replicas.limit(limit)

    def announce(self, records: Sequence[WorkloadRecord]) -> None:
        self._announcer.announce(records)

    def public_address(self, attempt: str) -> str | None:
        return None

    def fetch(self, fetch: Fetch) -> None:
        self._spreader.fetch(fetch)

    def cancel_fetch(self, cancel: CancelFetch) -> None:
        self._spreader.cancel(cancel.node, cancel.dataset)

    def pull(self, pull: Pull) -> None:
        async def send() -> None:
            result = Pulled(pull.node, pull.reference, fault="it has left", is_nodes_fault=True)
            if link := self._links.get(pull.node):
                with suppress(GoneError):
                    result = await link.call("pull", pull)
            self._tell(result)

        self._tasks.start(send())

    def remove_image(self, removal: RemoveImage) -> None:
        self._tasks.start(self._ask(removal.node, "remove_image", removal.pinned))

    def survey(self) -> frozenset[str]:
        return frozenset(self._replicas.survey() | self._grants.survey())

    def release(self, attempt: str) -> None:
        (self._grants if attempt in self._grants.attempts else self._replicas).release(attempt)

    def read_log(self, workload: int, offset: int, part: Part = WHOLE) -> Excerpt:
        return read_log(self._replicas.home(workload) / "log", offset, part)

    def throttle(self, throttle: Throttle) -> None:
        self._tasks.start(self._ask(throttle.node, "throttle", throttle.quotas))

    async def measure(self, set_aside: Mapping[str, Sequence[int]]) -> list[NodeSignals]:
        links = [link for link in self._links.values() if not link.fault]
        samples = (self._measure(link, set_aside.get(link.name, ())) for link in links)
        return [each for each in await asyncio.gather(*samples) if each]

    def checks(self, node: str) -> list[Check]:
        link = self._links.get(node)
        fault = link.fault if link else "the node has left Ray"
        return [
            Check("Node actor", not fault, fault or "it answers"),
            *(link.checks if link else ()),
        ]

    async def run_check(self, node: str, check: HealthCheck, variables: dict[str, str]) -> Verdict:
        if (link := self._links.get(node)) and not link.fault:
            with suppress(GoneError, RayError, TimeoutError):
                asking = link.try_call("run_check", check, variables)
                verdict: Verdict = await asyncio.wait_for(asking, check.timeout + _TIME_TO_ANSWER)
                return verdict
        return Verdict("not_run", "its actor does not answer")

    def output_size(self, job: RunningJob) -> int | None:
        is_heard = all((link := self._links.get(node)) and not link.fault for node in job.nodes)
        # What a Ray program's own bundles write goes to that program.
        is_seen = is_heard and not job.job.driver
        return size_of(self._replicas.home(job.id) / "log") if is_seen else None

    def checkpoint_dir(self, workload: int, account: str | None) -> str:
        root = self._checkpoints or Path("(on each node) jobs")
        return str(root / str(workload) / "checkpoint")

    async def find_checkpoints(self, jobs: Sequence[RunningJob]) -> set[int]:
        if self._checkpoints:
            folders = {each.id: Path(self.checkpoint_dir(each.id, None)) for each in jobs}
            return await asyncio.to_thread(with_checkpoints, folders)
        by_node: dict[str, list[int]] = {}
        for each in jobs:
            for node in each.nodes:
                by_node.setdefault(node, []).append(each.id)
        return set().union(*await asyncio.gather(*starmap(self._checkpoints_on, by_node.items())))

    def read_files(
        self, record: WorkloadRecord, selection: Selection
    ) -> AsyncGenerator[bytes, None]:
        job, sources = record.job, self._replicas.whereabouts.sources(record.id)
        download = Download(self._links, record.id, sources)
        if not selection.checkpoint and job.users_folder and not _has_copies(job):
            return download.from_folder(
                job.users_folder, selection.path, job.account, is_shared=False
            )
        if selection.checkpoint or not _has_copies(job):  # With no workdir, it ran there.
            if self._checkpoints:
                root = self.checkpoint_dir(record.id, None)
                return download.from_folder(root, selection.path, job.account, is_shared=True)
            selection = replace(selection, checkpoint=True)
        return download.from_copies(selection)

    async def open_tunnel(self, replica: ReplicaRecord, destination: Destination) -> Tunnel:
        return await open_tunnel(self._links.get(replica.node), replica.attempt, destination)

    def discard(self, workload: int) -> None:
        shutil.rmtree(self._replicas.home(workload), ignore_errors=True)
        if self._checkpoints:
            shutil.rmtree(self._checkpoints / str(workload), ignore_errors=True)
        self._loop.call_soon_threadsafe(self._ask_all, "discard", workload)

    def _archives_needed(self) -> set[str]:
        return set(filter(None, (*self._archives_used.values(), *self._services_archives)))

    def _take(self, records: list[WorkloadRecord]) -> None:
        for record in records:
            (self._grants if record.job.driver else self._replicas).stored(record)
            self._archives_used[record.id] = record.job.archive
            if record.state in FINISHED:
                del self._archives_used[record.id]
                if record.job.archive:
                    has_succeeded = record.state is State.SUCCEEDED
                    self.archives.keep(record.job.archive, 0 if has_succeeded else _KEEP_FOR_RERUNS)
            else:
                self._replicas.spares.notice(record.job.archive)

    async def _attend(self, link: Link) -> None:
        await self._knows_records.wait()
        known = (0.0, 0)
        while True:
            try:
                if link.fault:
                    await link.greet()
                    self._set_fault(link, "")
                news = await asyncio.wait_for(
                    self._replicas.hear_from(link, known), _TIME_TO_ANSWER
                )
                known = news.version
                for each in news.evicted:
                    self._spreader.lost(each)
            except Exception as error:  # Nothing else would hear of its replicas.
                lines = str(error).strip().splitlines() or ["its actor does not answer"]
                self._set_fault(link, lines[-1])
                await asyncio.sleep(_TRY_AGAIN)

    def _set_fault(self, link: Link, fault: str) -> None:
        if fault == link.fault:
            return
        if fault:
            _log.warning("nothing new can start on %s: %s", link.name, fault)
        link.fault = fault
        self._membership.wake()

    async def _measure(self, link: Link, set_aside: Sequence[int]) -> NodeSignals | None:
        try:
            answer = await asyncio.wait_for(link.try_call("measure", set_aside), _TIME_TO_MEASURE)
        except (GoneError, RayError, TimeoutError):
            return None
        signals: NodeSignals = answer[0]
        before, link.checks = link.image_gpus_fault, answer[1]
        if link.image_gpus_fault != before:
            self._membership.wake()
        granted = link.holds.granted_gpus()
        for gpu in signals.gpus:
            gpu.outside_memory = 0 if gpu.gpu in granted else gpu.outside_memory
        return signals

    async def _checkpoints_on(self, node: str, jobs: list[int]) -> set[int]:
        if (link := self._links.get(node)) and not link.fault:
            with suppress(GoneError, RayError, TimeoutError):
                asking = link.try_call("find_checkpoints", jobs)
                return set(await asyncio.wait_for(asking, _TIME_TO_MEASURE))
        return set()

    def _ask_all(self, method: str, *arguments: object) -> None:
        for node, link in self._links.items():
            if link.description:
                self._tasks.start(self._ask(node, method, *arguments))

    async def _ask(self, node: str, method: str, *arguments: object) -> None:
        if link := self._links.get(node):
            with suppress(GoneError):
                await link.call(method, *arguments)
