"""Sending each gang's addresses to the nodes that it runs on, whenever they change."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from tidecell.backends.addresses import AddressBook
from tidecell.backends.ray.links import GoneError, Link
from tidecell.backends.tasks import Tasks
from tidecell.messages.records import WorkloadRecord

_GATHER = 0.1  # A gang's replicas start in a burst.


class Announcer:
    """A node has one call under way for each job, so the latest addresses arrive last."""

    def __init__(self, links: dict[str, Link], tasks: Tasks) -> None:
        self._links, self._tasks, self._book = links, tasks, AddressBook()
        self._sending: set[tuple[int, str]] = set()

    def announce(self, records: Sequence[WorkloadRecord]) -> None:
        for record in self._book.changed(records):
            for key in {(record.id, each.node) for each in record.replicas} - self._sending:
                self._sending.add(key)
                self._tasks.start(self._send(*key))

    async def _send(self, workload: int, node: str) -> None:
        sent = None
        try:
            await asyncio.sleep(_GATHER)
            with suppress(GoneError):
                while (latest := self._book.told.get(workload)) and latest is not sent:
                    if link := self._links.get(node):
                        await link.call("announce", workload, latest)
                    sent = latest
                    await asyncio.sleep(_GATHER)
        finally:
            self._sending.discard((workload, node))
