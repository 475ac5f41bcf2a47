"""Placement groups for Ray programs. Each bundle is a replica, and nothing is run in it."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from math import inf
from typing import Any

from ray.exceptions import RayError

from tidecell.backends.protocol import Tell
from tidecell.backends.ray import groups, internals
from tidecell.backends.ray.holds import CPU, GPU, Share, gpu_ids_in
from tidecell.backends.ray.links import Link
from tidecell.backends.ray.membership import Membership
from tidecell.backends.tasks import Tasks
from tidecell.messages.actions import Launch, Stop
from tidecell.messages.inputs import Cancel, Cause, Exited, Started
from tidecell.messages.records import ReplicaRecord, WorkloadRecord
from tidecell.messages.states import FINISHED
from tidecell.specs import Resources

_TIME_TO_PLACE = 5.0
_LOOK_EVERY, _LOOK_WHILE_STOPPING = 1.0, 0.05
_CLOCKS_DIFFER = 60.0

_log = logging.getLogger(__name__)


@dataclass(slots=True, eq=False)
class _Grant:
    """One group: a job's minimum, or one further bundle."""

    bundles: list[tuple[ReplicaRecord, dict[str, float]]]
    group: Any = None
    remove_at: float = inf
    is_stopping: asyncio.Event = field(default_factory=asyncio.Event)
    told: list[Started] | list[Exited] = field(default_factory=list)

    def stop(self, grace: float) -> None:
        self.remove_at = min(self.remove_at, time.monotonic() + grace)
        self.is_stopping.set()


class Grants:
    """The placement groups that have been granted."""

    def __init__(self, membership: Membership, tasks: Tasks, tell: Tell) -> None:
        self.attempts: dict[str, _Grant] = {}
        self._membership = membership
        self._tasks = tasks
        self._tell = tell
        self._drivers: dict[int, tuple[str, float]] = {}  # By job, with when it asked.
        self._found: dict[str, Any] = {}  # An earlier server's groups, by their first attempts.

    def adopt(self, found: dict[str, Any], records: list[WorkloadRecord]) -> None:
        """Before any node is filled, lest what was granted be taken for others' use."""
        self._found = found
        for record in records:
            self.stored(record)
        self._tasks.start(asyncio.to_thread(groups.remove, list(self._found.values())))
        self._found = {}

    def stored(self, record: WorkloadRecord) -> None:
        if not record.job.driver:
            return
        # The first, since a jump of the clock moves the record's time but not Ray's.
        self._drivers.setdefault(record.id, (record.job.driver, record.submitted_at))
        if record.state in FINISHED:
            del self._drivers[record.id]
        roles = record.job.all_roles()
        new = [r for r in record.replicas if r.attempt and r.attempt not in self.attempts]
        new.sort(key=lambda replica: (list(roles).index(replica.role), replica.index))
        least = [r for r in new if roles[r.role].replicas.low]
        for replicas in filter(None, (least, *([r] for r in new if r not in least))):
            grant = _Grant([(r, bundle_of(roles[r.role].resources)) for r in replicas])
            self.attempts |= dict.fromkeys((replica.attempt for replica in replicas), grant)
            grant.group = self._found.pop(replicas[0].attempt, None)
            if grant.group:
                self._count(grant)
            was_given = any(replica.address or replica.outcome for replica in replicas)
            self._tasks.start(self._keep(grant, may_create=not was_given))

    def launch(self, launch: Launch) -> None:
        """Its group is made once it is stored, so this only tells again."""
        for message in self.attempts[launch.attempt].told:
            self._tell(message)

    def stop(self, stop: Stop) -> None:
        self.attempts[stop.attempt].stop(stop.grace)

    def survey(self) -> set[str]:
        for grant in set(self.attempts.values()):
            for message in grant.told:
                self._tell(message)
        return set(self.attempts)

    def release(self, attempt: str) -> None:
        self.attempts.pop(attempt).stop(0.0)

    async def watch_drivers(self) -> None:
        while True:
            await asyncio.sleep(_LOOK_EVERY)
            if drivers := dict(self._drivers):
                with suppress(RayError):
                    jobs = await asyncio.to_thread(internals.jobs)
                    began = {j["JobID"]: j["StartTime"] / 1000 for j in jobs if not j["IsDead"]}
                    for job, (driver, asked_at) in drivers.items():
                        # A Ray that was restarted gives the same ids to new drivers.
                        if began.get(driver, inf) > asked_at + _CLOCKS_DIFFER:
                            self._driver_died(job)

    def _driver_died(self, job: int) -> None:
        self._tell(Cancel(job))
        for attempt, grant in self.attempts.items():
            if attempt.startswith(f"{job}."):
                grant.stop(0.0)

    async def _keep(self, grant: _Grant, may_create: bool) -> None:
        """However that goes, it ends with no group and with its exits told."""
        cause = Cause.REFUSED if may_create else Cause.LOST
        try:
            if grant.group or (may_create and await self._create(grant)):
                cause, where = Cause.LOST, grant.group.id.hex()
                numbered = enumerate(grant.bundles)
                self._say(grant, [Started(r.attempt, f"{where}:{i}") for i, (r, _) in numbered])
                await self._until_over(grant)
        except Exception as error:
            _log.warning("cannot give %s its group: %r", grant.bundles[0][0].attempt, error)
            await asyncio.sleep(_LOOK_EVERY)  # It is planned again at once.
        while grant.group:
            try:
                await self._take_back(grant)
            except RayError:
                await asyncio.sleep(_LOOK_EVERY)
        cause = Cause.STOPPED if grant.is_stopping.is_set() else cause
        self._say(grant, [Exited(replica.attempt, cause, None) for replica, _ in grant.bundles])

    async def _until_over(self, grant: _Grant) -> None:
        """Its program may remove it sooner than it must."""
        while time.monotonic() < grant.remove_at:
            with suppress(RayError):
                if not await asyncio.to_thread(groups.is_placed, grant.group):
                    return
            if grant.is_stopping.is_set():
                await asyncio.sleep(_LOOK_WHILE_STOPPING)
            with suppress(TimeoutError):
                await asyncio.wait_for(grant.is_stopping.wait(), _LOOK_EVERY)

    async def _create(self, grant: _Grant) -> bool:
        """Whether it is fit to give. Ray passes nothing from group to group, so holds go first."""
        nodes, every = {replica.node for replica, _ in grant.bundles}, self._membership.links
        while any(node in every and not every[node].description for node in nodes):
            if grant.is_stopping.is_set():
                return False
            await asyncio.sleep(_LOOK_WHILE_STOPPING)
        async with self._nodes_of(grant) as links:
            if links.keys() != nodes or grant.is_stopping.is_set():
                return False
            freed, booked = [], {name: _booked_ids(grant, link) for name, link in links.items()}
            # All that can fail comes first, since a hold that is given up is in no list.
            await asyncio.gather(*(links[n].holds.gpu_ids() for n in links if booked[n]))
            for name, link in links.items():
                own = [bundle for replica, bundle in grant.bundles if replica.node == name]
                amounts = {key: sum(b.get(key, 0) for b in own) for each in own for key in each}
                freed += link.holds.give_up(amounts, booked[name])
            name = f"{self._membership.prefix} grant {grant.bundles[0][0].attempt}"
            node_ids = [links[replica.node].node.id for replica, _ in grant.bundles]

            def swap() -> list[Any]:
                groups.remove(freed)
                group = groups.create(name, [bundle for _, bundle in grant.bundles], node_ids)
                return groups.keep_ready([group], _TIME_TO_PLACE)

            await self._membership.leader_guard.holds()
            grant.group = next(iter(await asyncio.to_thread(swap)), None)
            if not grant.group:
                return False
            self._count(grant)
        return await _has_only(grant, booked) and not grant.is_stopping.is_set()

    async def _take_back(self, grant: _Grant) -> None:
        async with self._nodes_of(grant) as links:
            await self._membership.leader_guard.holds()
            await asyncio.to_thread(groups.remove, [grant.group])
            grant.group = None
            for replica, _ in grant.bundles:
                if link := links.get(replica.node):
                    link.holds.granted.pop(replica.attempt, None)

    @asynccontextmanager
    async def _nodes_of(self, grant: _Grant) -> AsyncIterator[dict[str, Link]]:
        """With their holds to itself. What is free afterwards is held again."""
        every = self._membership.links
        links = {n: every[n] for n in sorted({r.node for r, _ in grant.bundles}) if n in every}
        async with AsyncExitStack() as stack:
            for link in links.values():
                await stack.enter_async_context(link.holds.lock)
            yield links
            with suppress(RayError, TimeoutError):
                await asyncio.gather(*map(self._membership.settle, links.values()))

    def _count(self, grant: _Grant) -> None:
        for replica, bundle in grant.bundles:
            if link := self._membership.links.get(replica.node):
                link.holds.granted[replica.attempt] = Share(bundle, replica.gpus)

    def _say(self, grant: _Grant, messages: list[Started] | list[Exited]) -> None:
        grant.told = messages
        for message in messages:
            self._tell(message)


def _booked_ids(grant: _Grant, link: Link) -> list[str]:
    gpus = {gpu for r, _ in grant.bundles if r.node == link.name for gpu in r.gpus}
    numbers = link.description.gpu_ids if link.description else {}
    return [id_ for id_, gpu in numbers.items() if gpu in gpus]


async def _has_only(grant: _Grant, booked: dict[str, list[str]]) -> bool:
    """Ray gives any GPU that is free, and someone may just have freed another."""

    async def has_only(index: int, replica: ReplicaRecord) -> bool:
        ids = await gpu_ids_in(grant.group, index, len(replica.gpus))
        return set(ids) <= set(booked[replica.node])

    checks = (has_only(index, r) for index, (r, _) in enumerate(grant.bundles) if r.gpus)
    return all(await asyncio.gather(*checks))


def bundle_of(resources: Resources) -> dict[str, float]:
    stated = {CPU: resources.cpu, GPU: resources.gpu, "memory": resources.memory}
    return {name: float(amount) for name, amount in (stated | resources.custom).items() if amount}
