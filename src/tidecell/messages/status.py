"""What the core reports about nodes, tenants and services. Amounts are GPUs, CPUs and bytes."""

from dataclasses import dataclass
from typing import Literal

from tidecell.messages.events import Gauge
from tidecell.messages.services import ServiceRecord, Step
from tidecell.specs import Job, Service

Place = Literal["seat", "loan", "leaving", "held"]


@dataclass(slots=True)
class NodeStatus:
    """One node, and how much of it is in use."""

    name: str
    type: str
    pool: str
    rack: str | None
    domains: dict[str, str]  # By level, largest first.
    labels: dict[str, str]
    state: str  # ready, cordoned, draining, checking, broken, unready or lost
    gpu: int
    gpu_seated: float
    gpu_lent: float
    gpu_held: float
    gpu_leaving: float  # Of work that was told to stop, where nothing else is placed yet.
    broken_gpus: list[int]
    quarantined_gpus: list[int]
    outside_gpus: list[int]  # Left to processes that Tidecell did not start.
    cpu: float
    cpu_used: float
    memory: int
    memory_used: int
    cpu_harvested: float  # Lent from what services have booked and are not using.
    memory_harvested: int
    owners: list[str]  # The tenants whose cells are bound here; the root is empty.
    datasets: list[str]


@dataclass(slots=True)
class TenantStatus:
    """A tenant with all its descendants."""

    name: str
    declared: bool
    weight: float
    gpu_guaranteed: int
    gpu_shortfall: int  # Guaranteed GPUs that are broken, cordoned or quarantined.
    gpu_limit: float | None
    gpu_seated: float
    gpu_borrowed: float
    gpu_lent: float  # Its idle cells' part in their pools' loans, since cells are virtual.
    running: int
    waiting: int


@dataclass(slots=True)
class MemberStatus:
    """One replica of a service. Only one that is ready has a weight."""

    replica: int
    revision: int
    version: str | None
    state: str  # waiting, warming, ready, closing, unanswering or draining
    attempt: str | None
    node: str | None
    gpus: list[int]
    on_loan: bool
    address: str | None
    weight: float
    sessions: int = 0


@dataclass(slots=True)
class SessionStatus:
    """One session, with the replica that it is on."""

    id: str
    replica: int
    attempt: str
    address: str | None
    ends_at: float


@dataclass(slots=True)
class ServiceStatus:
    """One service, with its replicas and its latest load."""

    record: ServiceRecord
    service: Service
    members: list[MemberStatus]
    gauge: Gauge


@dataclass(slots=True)
class Proposal:
    """An event's next step for a service, with the replicas that it would book or has."""

    service_id: int
    step: Step
    replicas: int | None
    basis: str
    suggested: int | None  # What approving it now would book.


@dataclass(slots=True)
class Waiter:
    """A job in a queue."""

    id: int
    name: str
    tenant: str
    pool: str
    priority: str
    gpu: float  # Of its minimum.
    since: float


@dataclass(slots=True)
class Occupant:
    """A replica on some GPUs of a node, or the room that is held there for one."""

    workload: int
    name: str
    tenant: str
    priority: str
    online: bool
    kind: Place
    gpus: tuple[int, ...]
    share: float  # Of each.


@dataclass(slots=True)
class RunningJob:
    """A job of which a back end is asked what it has written."""

    id: int
    job: Job
    submitted_at: float
    nodes: set[str]
    starts: int = 0
