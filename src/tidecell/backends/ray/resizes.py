"""Keeping the nodes of an elastic job in step while replicas come and go.

torchrun then restarts every worker, and each loads the checkpoint from its own node.
"""

import asyncio
import time
from contextlib import suppress

from ray.exceptions import RayError

from tidecell.backends.ray.links import GoneError, Link
from tidecell.backends.ray.whereabouts import Whereabouts
from tidecell.backends.tasks import Tasks
from tidecell.messages.actions import Launch
from tidecell.messages.records import WorkloadRecord

_FOR, _EVERY = 120.0, 0.5


class Resizes:
    """The elastic jobs that are growing or shrinking."""

    def __init__(self, whereabouts: Whereabouts, links: dict[str, Link], tasks: Tasks) -> None:
        self._whereabouts = whereabouts
        self._links = links
        self._tasks = tasks
        self._resized: dict[int, WorkloadRecord] = {}  # Since their latest start.
        self._until: dict[int, float] = {}

    def stored(self, record: WorkloadRecord) -> None:
        before = self._resized.pop(record.id, None)
        if record.resized_at is None:
            return
        self._resized[record.id] = record
        if not before or _phases(before) != _phases(record):
            if record.id not in self._until:
                self._tasks.start(self._keep_in_step(record.id))
            self._until[record.id] = time.monotonic() + _FOR

    def is_growing(self, launch: Launch) -> bool:
        return launch.workload in self._resized

    async def _keep_in_step(self, workload: int) -> None:
        while (record := self._resized.get(workload)) and time.monotonic() < self._until[workload]:
            began, nodes = time.monotonic(), {r.node for r in record.replicas if not r.outcome}
            await asyncio.gather(*(self._catch_up(workload, node) for node in nodes))
            # A large job is looked at less often, so that this takes half of the time at most.
            await asyncio.sleep(max(_EVERY, time.monotonic() - began))
        del self._until[workload]

    async def _catch_up(self, workload: int, node: str) -> None:
        if (link := self._links.get(node)) and not link.fault:
            with suppress(GoneError, RayError):
                await link.try_call("catch_up", workload, self._whereabouts.sources(workload))


def _phases(record: WorkloadRecord) -> list[tuple[str, str]]:
    return [(each.attempt, each.phase) for each in record.replicas]
