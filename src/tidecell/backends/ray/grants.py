"""Placement groups for Ray programs. Each bundle is a replica, and nothing is run in it."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from math import inf
from typing import Any

import ray._private.state
from ray.exceptions import RayError

from tidecell.backends.chores import Chores
from tidecell.backends.protocol import Tell
from tidecell.backends.ray import groups
from tidecell.backends.ray.holds import CPU, GPU
from tidecell.backends.ray.links import Link
from tidecell.backends.ray.membership import Membership
from tidecell.messages.actions import Launch, Stop
from tidecell.messages.inputs import Cancel, Cause, Exited, Started
from tidecell.messages.records import ReplicaRecord, WorkloadRecord
from tidecell.messages.states import FINISHED
from tidecell.specs import Resources

_TIME_TO_PLACE = 5.0
_LOOK_EVERY, _LOOK_WHILE_STOPPING = 1.0, 0.05


@dataclass(slots=True, eq=False)
class _Grant:
    """One group: a job's minimum, or one further bundle."""

    bundles: list[tuple[ReplicaRecord, dict[str, float]]]
    group: Any = None
    remove_at: float = inf
    told: list[Started] | list[Exited] = field(default_factory=list)


class Grants:
    def __init__(self, membership: Membership, chores: Chores, tell: Tell) -> None:
        self.attempts: dict[str, _Grant] = {}
        self._membership = membership
        self._chores = chores
        self._tell = tell
        self._drivers: dict[int, str] = {}  # By job.
        self._found: dict[str, Any] = {}  # An earlier server's groups, by their first attempts.

    def adopt(self, found: dict[str, Any], records: list[WorkloadRecord]) -> None:
        """Before any node is filled, lest what was granted be taken for others' use."""
        self._found = found
        for record in records:
            self.stored(record)
        self._chores.start(asyncio.to_thread(groups.remove, list(self._found.values())))
        self._found = {}

    def stored(self, record: WorkloadRecord) -> None:
        if not record.job.driver:
            return
        self._drivers[record.id] = record.job.driver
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
            self._chores.start(self._keep(grant, may_create=not was_given))

    def launch(self, launch: Launch) -> None:
        """Its group is made once it is stored, so this only tells again."""
        for message in self.attempts[launch.attempt].told:
            self._tell(message)

    def stop(self, stop: Stop) -> None:
        grant = self.attempts[stop.attempt]
        grant.remove_at = min(grant.remove_at, time.monotonic() + stop.grace)

    def survey(self) -> set[str]:
        for grant in set(self.attempts.values()):
            for message in grant.told:
                self._tell(message)
        return set(self.attempts)

    def release(self, attempt: str) -> None:
        self.attempts.pop(attempt).remove_at = 0.0

    async def watch_drivers(self) -> None:
        while True:
            await asyncio.sleep(_LOOK_EVERY)
            if drivers := dict(self._drivers):
                with suppress(RayError):
                    jobs = await asyncio.to_thread(ray._private.state.jobs)
                    alive = {job["JobID"] for job in jobs if not job["IsDead"]}
                    for job in (job for job, driver in drivers.items() if driver not in alive):
                        self._driver_died(job)

    def _driver_died(self, job: int) -> None:
        self._tell(Cancel(job))
        for attempt, grant in self.attempts.items():
            if attempt.startswith(f"{job}."):
                grant.remove_at = 0.0

    async def _keep(self, grant: _Grant, may_create: bool) -> None:
        cause = Cause.LOST
        try:
            if not grant.group and may_create:
                await self._create(grant)
                cause = Cause.LOST if grant.group else Cause.REFUSED
            if grant.group:
                where = grant.group.id.hex()
                started = [
                    Started(r.attempt, f"{where}:{i}") for i, (r, _) in enumerate(grant.bundles)
                ]
                self._say(grant, started)
                await self._until_over(grant)
                await self._take_back(grant)
        except (RayError, TimeoutError):
            cause = Cause.REFUSED
        cause = Cause.STOPPED if grant.remove_at < inf else cause
        self._say(grant, [Exited(replica.attempt, cause, None) for replica, _ in grant.bundles])

    async def _until_over(self, grant: _Grant) -> None:
        """Its program may remove it sooner than it must."""
        looked_at = 0.0
        while (now := time.monotonic()) < grant.remove_at:
            if now > looked_at + _LOOK_EVERY or grant.remove_at < inf:
                looked_at = now
                with suppress(RayError):
                    if not await asyncio.to_thread(groups.is_placed, grant.group):
                        return
            await asyncio.sleep(_LOOK_WHILE_STOPPING)

    async def _create(self, grant: _Grant) -> None:
        """Ray cannot pass resources from one group to another, so the holds go first."""
        async with self._nodes_of(grant) as links:
            described = [link.description for link in links.values() if link.description]
            if len(described) < len({replica.node for replica, _ in grant.bundles}):
                await asyncio.sleep(_LOOK_EVERY)
                return
            freed = []
            for name, link in links.items():
                assert link.description
                own = [(r, bundle) for r, bundle in grant.bundles if r.node == name]
                gpus, numbers = {gpu for r, _ in own for gpu in r.gpus}, link.description.gpu_ids
                ids = (
                    [i for i in await link.holds.gpu_ids() if numbers.get(i) in gpus]
                    if gpus
                    else []
                )
                amounts = {key: sum(b.get(key, 0) for _, b in own) for _, b in own for key in b}
                freed += link.holds.give_up(amounts, ids)
            name = f"{self._membership.prefix} grant {grant.bundles[0][0].attempt}"
            node_ids = [links[replica.node].node.id for replica, _ in grant.bundles]

            def swap() -> list[Any]:
                groups.remove(freed)
                group = groups.create(name, [bundle for _, bundle in grant.bundles], node_ids)
                return groups.keep_ready([group], _TIME_TO_PLACE)

            grant.group = next(iter(await asyncio.to_thread(swap)), None)
            if grant.group:
                self._count(grant)

    async def _take_back(self, grant: _Grant) -> None:
        async with self._nodes_of(grant) as links:
            await asyncio.to_thread(groups.remove, [grant.group])
            for replica, _ in grant.bundles:
                if link := links.get(replica.node):
                    link.holds.granted.pop(replica.attempt, None)
                    link.granted_gpus.pop(replica.attempt, None)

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
                link.holds.granted[replica.attempt] = bundle
                link.granted_gpus[replica.attempt] = replica.gpus

    def _say(self, grant: _Grant, messages: list[Started] | list[Exited]) -> None:
        grant.told = messages
        for message in messages:
            self._tell(message)


def bundle_of(resources: Resources) -> dict[str, float]:
    stated = {CPU: resources.cpu, GPU: resources.gpu, "memory": resources.memory}
    return {name: float(amount) for name, amount in (stated | resources.custom).items() if amount}
