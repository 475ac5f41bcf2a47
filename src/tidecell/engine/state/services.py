"""A service in the engine. Each of its replicas is a workload of its own: a *member*."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from tidecell.messages.mentions import OTHERS_WORK, mention
from tidecell.messages.services import Member, ServiceRecord
from tidecell.messages.status import MemberStatus

if TYPE_CHECKING:
    from tidecell.engine.state.queues import Queue
    from tidecell.engine.state.workloads import Workload


class Standing(NamedTuple):
    """All that members are counted by. Whoever changes any of it must call `Fleet.recount`."""

    revision: int
    is_placed: bool
    is_on_loan: bool
    is_ready: bool
    is_host: bool  # It has sessions.
    is_closing: bool
    is_replacement: bool
    speed: float  # Of its node.


@dataclass(slots=True)
class Census:
    """The members of one revision, or of all."""

    members: int = 0
    placed: int = 0
    loans: int = 0
    ready: int = 0
    hosts: int = 0
    speed: float = 0.0  # Summed over those that are placed.

    def add(self, standing: Standing, count: int) -> None:
        self.members += count
        self.placed += count * standing.is_placed
        self.loans += count * standing.is_on_loan
        self.ready += count * standing.is_ready
        self.hosts += count * standing.is_host
        self.speed += count * standing.speed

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
        self.indexes: set[int] = set()  # Those of its members, and of those that are leaving.
        self.is_ranked = True  # Whether each member's rank is its place in `members`.
        # Ready members as the name service last told of them, each with its strength.
        self.listed: dict[Workload, tuple[MemberStatus, float]] = {}
        self._standings: dict[Workload, Standing] = {}  # As they were last counted.
        self._counts = Counter[Standing]()
        self._stale: set[Workload] = set()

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

    def replacements(self) -> list[tuple[Workload, Member]]:
        """The members that are to take over from others, oldest first."""
        has_any = any(each.is_replacement for each in self.standings())
        return [each for each in self.members.items() if each[1].replaces] if has_any else []

    def file(self, workload: Workload) -> None:
        """Put a member in `members` or `leaving`, as its record says, or drop one that finished."""
        record, member = workload.record, workload.record.member
        assert member
        self.leaving.pop(workload, None)
        if self.members.pop(workload, None) or workload.rank != len(self.members):
            self.is_ranked = False
        if record.finished_at is None:
            (self.leaving if record.outcome else self.members)[workload] = member
            self.indexes.add(member.index)
        else:
            self.indexes.remove(member.index)
        self.recount(workload)

    def recount(self, workload: Workload) -> None:
        """A member's `Standing`, place or sessions may have changed."""
        self._stale.add(workload)
        self.listed.pop(workload, None)

    def standings(self) -> Counter[Standing]:
        """How many members have each. It costs only those that changed. Do not change it."""
        counts, known = self._counts, self._standings
        while self._stale:
            if old := known.pop(workload := self._stale.pop(), None):
                counts[old] -= 1
                if not counts[old]:
                    del counts[old]
            if member := self.members.get(workload):
                new = known[workload] = standing_of(workload, member)
                counts[new] += 1
        return counts

    def census(self) -> tuple[Census, dict[int, Census]]:
        total, each = Census(), {revision.number: Census() for revision in self.record.revisions}
        # They are sorted, so that a restart changes no rounding in the sum of speeds.
        for standing, count in sorted(self.standings().items()):
            total.add(standing, count)
            each[standing.revision].add(standing, count)
        return total, each


def standing_of(workload: Workload, member: Member) -> Standing:
    replica = next(iter(workload.replicas), None)
    return Standing(
        member.revision,
        is_placed=replica is not None,
        is_on_loan=bool(replica and not replica.cell),
        is_ready=member.ready,
        is_host=bool(member.sessions),
        is_closing=member.is_closing,
        is_replacement=bool(member.replaces),
        speed=replica.node.model.speed if replica else 0.0,
    )
