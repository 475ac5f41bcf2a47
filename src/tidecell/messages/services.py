"""What the store keeps of services and of the calendar. A new field needs a default."""

from dataclasses import dataclass, field, replace

from tidecell.messages.reasons import Reason
from tidecell.specs import Event, Service
from tidecell.specs.services import Online


@dataclass(slots=True)
class Member:
    """What makes a workload of one replica a part of a service."""

    service: int
    revision: int
    index: int
    not_before: float = 0.0  # It keeps its place through a back-off.
    replaces: int | None = None  # The member that leaves once this one is ready.
    answers: bool = False  # The last word of its probe.
    ready: bool = False
    was_ready: bool = False
    silent_since: float | None = None
    # When each ends at the latest, by id. Copies of the record share it, so it is only replaced.
    sessions: dict[str, float] = field(default_factory=dict)
    has_hosted: bool = False  # It has had a session.
    is_closing: bool = False  # It takes no more sessions, and stops after its last.


@dataclass(slots=True)
class Revision:
    """One way of running a service's replicas. A change to that makes a new one."""

    number: int
    service: Service
    wanted: int = 0
    crashes: int = 0  # In a row.
    crashed_at: float = 0.0
    faulty: bool = False  # It was rolled back.
    created_at: float = 0.0


@dataclass(slots=True)
class Progress:
    """How far a rollout has got."""

    candidate: int
    share: float
    reached_at: float | None = None  # When that share was all ready.
    requests: float = 0.0
    errors: float = 0.0


@dataclass(slots=True)
class ServiceRecord:
    """All that is stored of a service, apart from its replicas."""

    id: int
    document: Online
    pool: str
    submitted_at: float
    port: int | None = None  # At the gateway.
    revisions: list[Revision] = field(default_factory=list)
    stable: int = 1
    last_revision: int = 1
    rollout: Progress | None = None
    rolled_back: bool = False  # So applying the same document tries again.
    loaded_version: str | None = None  # By an event. It stands until the document names another.
    size: int = 0  # What scaling, or its owner, asks for.
    wanted: int = 0  # That, or what an event asks for.
    reason: Reason | None = None  # Why that many.
    last_fault: Reason | None = None
    short: bool = False  # Of seats.
    start_time: float = 0.0  # How long its last replica took to be ready.
    serial: int = 0  # The members that it has had.
    deleted: bool = False
    finished_at: float | None = None

    def revision(self, number: int) -> Revision:
        return next(revision for revision in self.revisions if revision.number == number)

    @property
    def protocol(self) -> str:
        """What callers are to speak. After a rollback that is not what the document says."""
        number = self.rollout.candidate if self.rollout else self.stable
        return self.revision(number).service.protocol

    def copy(self) -> "ServiceRecord":
        revisions = [replace(revision) for revision in self.revisions]
        return replace(self, revisions=revisions, rollout=self.rollout and replace(self.rollout))


@dataclass(slots=True)
class Step:
    """What one occurrence of an event does to one service, and when. Times are the core's."""

    service: str
    grow_at: float
    load_at: float | None  # When the version that it names begins to roll out.
    start: float
    end: float
    shrink_at: float


@dataclass(slots=True)
class EventRecord:
    """An event, with what has been approved and loaded for it."""

    event: Event
    applied_at: float  # A Unix time.
    services: dict[str, str]  # For each name in the event, the TENANT/NAME that it meant.
    approved: dict[str, int] | None = None  # The replicas booked for each name.
    loaded: dict[str, str] = field(default_factory=dict)  # The version that each name was given.
    changed_at: float | None = None  # When its schedule or services last changed; a Unix time.
    past: list[tuple[int, Step]] = field(default_factory=list)  # What had begun by then.
