"""What one batch asks the store to write."""

from copy import copy
from dataclasses import dataclass, field, fields
from typing import Literal

from tidecell.messages.access import Access, Deed
from tidecell.messages.dependencies import Expectations
from tidecell.messages.events import Event, Gauge
from tidecell.messages.governance import Governance
from tidecell.messages.metering import Mark, Sum, Use
from tidecell.messages.notices import Sent
from tidecell.messages.reasons import Reason
from tidecell.messages.records import Changes, Learned
from tidecell.specs import Job, NodeType


@dataclass(slots=True)
class Submitted:
    """A document as its user wrote it, and the ids of the jobs that it stands for."""

    job: Job
    ids: range
    environment: dict[str, str] | None
    document: int | None = None  # Its first id, if it is stored already and these are a slice.


@dataclass(slots=True)
class Backlog:
    """The jobs that a large request has yet to submit, cancel or delete, by their ids."""

    kind: Literal["submit", "cancel", "delete"]
    first: int
    last: int
    stems: dict[str, list[str]]  # Their names without indexes, by tenant.
    after: dict[int, list[int]] = field(default_factory=dict)  # By each document's first id.
    dependents: list[int] = field(default_factory=list)  # They are cancelled first, for `reason`.
    reason: Reason | None = None
    expects: dict[int, Expectations] = field(default_factory=dict)  # Of the jobs in `after`.

    def overlaps(self, ids: range) -> bool:
        return ids.start <= self.last and self.first < ids.stop


@dataclass(slots=True)
class Owed:
    """The backlog, or that there is none."""

    backlog: Backlog | None = None


@dataclass(slots=True)
class Deployed:
    """The environment of whoever applied a revision."""

    service: int
    revision: int
    environment: dict[str, str] | None


@dataclass(slots=True)
class Discovery:
    """The hardware that the configuration was last made to match."""

    node_type: NodeType
    missing_gpus: tuple[int, ...] = ()  # Marked broken because they were no longer found.
    uuids: tuple[str, ...] = ()


@dataclass(slots=True)
class ClockSetting:
    """The clock that the stored times are on. Within one boot, only a jump changes it."""

    boot: str
    booted_at: float


@dataclass(slots=True)
class Answer:
    """What a user's request with an idempotency key was answered."""

    user: str
    key: str
    fingerprint: str  # Of the request.
    body: str
    expires_at: float


@dataclass(slots=True)
class Session:
    """A browser's sign-in. It holds the SHA-256 of each secret, and not the secret."""

    cookie: str
    key: str
    token: str
    expires_at: float


@dataclass(slots=True)
class Applied:
    """A document as `up` last applied it."""

    digest: str  # Of all but its workdir.
    server: str
    workdir: str = ""
    relative_workdir: str = ""  # To its file, which a standby may keep elsewhere.
    job: int | None = None  # The first, of an array.


@dataclass(slots=True)
class Startup:
    """What `up` has applied from the files that it was given."""

    applied: dict[str, Applied] = field(default_factory=dict)
    unrecorded_through: int = 0  # Jobs up to this id are from before that was recorded.


@dataclass(slots=True)
class Commit:
    """All that is written in one transaction."""

    changes: Changes = field(default_factory=lambda: Changes([]))
    events: list[Event] = field(default_factory=list)
    submitted: list[Submitted] = field(default_factory=list)
    deployed: list[Deployed] = field(default_factory=list)
    # For the documents of these jobs, which are run again and have lost their own.
    environments: list[tuple[int, dict[str, str] | None]] = field(default_factory=list)
    history: list[list[Gauge]] = field(default_factory=list)  # Imported, each in order.
    deleted: list[int] = field(default_factory=list)
    learned: Learned | None = None
    discovery: Discovery | None = None
    access: Access | None = None
    governance: Governance | None = None
    clock: ClockSetting | None = None
    uses: list[Use] = field(default_factory=list)
    marks: list[Mark] = field(default_factory=list)
    days: list[tuple[int, Sum]] = field(default_factory=list)
    deeds: list[Deed] = field(default_factory=list)
    answers: list[Answer] = field(default_factory=list)
    sessions_begun: list[Session] = field(default_factory=list)
    sessions_ended: list[str] = field(default_factory=list)
    startup: Startup | None = None
    forget_before: float | None = None
    owed: Owed | None = None
    sent: list[Sent] = field(default_factory=list)

    def copy(self) -> "Commit":
        """One that keeps its lists as they are now."""
        twin = copy(self)
        for each in fields(self):
            if isinstance(part := getattr(self, each.name), list):
                setattr(twin, each.name, list(part))
        return twin
