"""A service in the engine. Each of its replicas is a workload of its own: a *member*."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tidecell.messages.mentions import OTHERS_WORK, mention
from tidecell.messages.services import Member, ServiceRecord

if TYPE_CHECKING:
    from tidecell.engine.state.queues import Queue
    from tidecell.engine.state.workloads import Workload


@dataclass(slots=True)
class Census:
    """The members of one revision, or of all."""

    members: int = 0
    placed: int = 0
    loans: int = 0
    ready: int = 0
    speed: float = 0.0  # Summed over those that are placed.

    @property
    def mean_speed(self) -> float:
        return self.speed / self.placed if self.placed else 1.0


class Fleet:
    """A service and its members."""

    def __init__(self, record: ServiceRecord, queue: Queue) -> None:
        self.record = record
        self.service = record.document.as_service()
        self.queue = queue
        self.members: dict[Workload, Member] = {}  # Oldest first.
        self.leaving: dict[Workload, Member] = {}  # Ended, and yet to exit.
        self.ended: list[Workload] = []  # Members whose end has yet to be told and made up for.
        self.drained: set[Workload] = set()  # Closing members that are on draining nodes.
        self.booked = 0  # The replicas that it has seats booked for just now.
        self.busyness: dict[str, int] = {}  # By attempt, at the last sample. The idle have none.

    def __str__(self) -> str:
        return self.service.key

    def __format__(self, _: str) -> str:
        return self.mention(self.service.key)

    def mention(self, name: str, otherwise: str = OTHERS_WORK) -> str:
        """A name that is only for those who may see this service."""
        namespace = (self.service.deployment or "").partition("/")[0]
        return mention(name, self.service.tenant, otherwise, namespace)

    def peers_of(self, workload: Workload) -> list[Workload]:
        """The members of its revision, which a strategy keeps it apart from."""
        assert workload.record.member
        revision = workload.record.member.revision
        return [other for other, member in self.members.items() if member.revision == revision]

    def census(self) -> tuple[Census, dict[int, Census]]:
        each = {revision.number: Census() for revision in self.record.revisions}
        for workload, member in self.members.items():
            count = each[member.revision]
            count.members += 1
            count.ready += member.ready
            for replica in workload.replicas:
                count.placed += 1
                count.loans += not replica.cell
                count.speed += replica.node.model.speed
        total = Census()
        for count in each.values():
            total.members += count.members
            total.placed += count.placed
            total.loans += count.loans
            total.ready += count.ready
            total.speed += count.speed
        return total, each
