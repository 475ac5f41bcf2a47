"""What the store keeps, so that the core can be rebuilt exactly. A new field needs a default."""

from dataclasses import dataclass, field, fields, replace
from operator import attrgetter

from tidecell.messages.access import UserRole
from tidecell.messages.dependencies import Awaited, Expectations
from tidecell.messages.forecasts import ForecastState
from tidecell.messages.guests import Guest, PriorityClass
from tidecell.messages.health import CheckState, NodeHistory
from tidecell.messages.images import Images
from tidecell.messages.reasons import Reason
from tidecell.messages.services import EventRecord, Member, ServiceRecord
from tidecell.messages.signals import Baseline
from tidecell.messages.states import NodeState, Outcome, Phase, State
from tidecell.specs import Configuration, Job


@dataclass(slots=True)
class SeatPart:
    """What a replica that spans several cells takes of one, which is named as in a `Seat`."""

    cell_gpus: int
    cell_offset: int
    cell_number: int
    amounts: tuple[int, ...]  # CPU, memory and the rest, in the order of the node type's.


@dataclass(slots=True)
class Seat:
    """With the replica's node and GPUs, this is the whole binding."""

    commons: str  # The owning tenant; empty for the root.
    cell_gpus: int
    cell_offset: int  # Its first GPU, counting in the order of the node's cells.
    cell_number: int | None = None  # Among the commons' cells of that kind. Ties are broken by it.
    parts: tuple[SeatPart, ...] = ()  # If it spans cells. The fields above then name none.


@dataclass(slots=True)
class ReplicaRecord:
    """Where one replica is, and how far it has got."""

    attempt: str
    role: str
    index: int
    node: str
    gpus: tuple[int, ...]
    phase: Phase
    seat: Seat | None = None
    launched_at: float | None = None
    kill_at: float | None = None
    outcome: Outcome | None = None  # Why it is being stopped.
    address: str | None = None  # Where a service's replica listens.
    grace: float = 0.0  # That it was given when it was told to stop.


@dataclass(slots=True, frozen=True)
class Held:
    """That somebody keeps a job out of the queue."""

    by: str = ""  # Empty for whoever runs the server.
    needs: UserRole = UserRole.MEMBER  # The least role that may release it.

    def is_firmer_than(self, other: "Held") -> bool:
        return list(UserRole).index(self.needs) > list(UserRole).index(other.needs)


@dataclass(slots=True, frozen=True)
class Setbacks:
    """The replicas that a run has lost and has gone on without. Keys are `ROLE/INDEX`."""

    crashes: dict[str, int] = field(default_factory=dict)  # In a row, each soon after a launch.
    replacing: dict[str, float] = field(default_factory=dict)  # Each with the end of its back-off.
    vacant: tuple[tuple[str, int], ...] = ()  # Those of them that need a new place.
    given_up: tuple[tuple[str, int], ...] = ()


@dataclass(slots=True)
class WorkloadRecord:
    """All that is stored of a job, or of one replica of a service."""

    id: int
    job: Job
    pool: str
    submitted_at: float
    after: tuple[int, ...] = ()
    array: str | None = None
    array_index: int | None = None
    online: bool = False
    member: Member | None = None
    state: State = State.WAITING
    outcome: Outcome | None = None  # Set once it is bound to finish.
    exit_code: int | None = None
    reason: Reason | None = None  # Why it last stopped, shrank or finished.
    observed: Reason | None = None  # What a pool that only observes last would have done for it.
    started_at: float | None = None  # Its first start.
    finished_at: float | None = None
    running_since: float | None = None
    run_time: float = 0.0  # Before `running_since`.
    resized_at: float | None = None
    waiting_since: float = 0.0
    served_at: float | None = None  # When it last got seats without evicting for fairness.
    first_since: float | None = None  # Since when it has been first in its tenant's queue.
    promoted: bool = False
    blocked_since: float | None = None  # And first among those that want the same hardware.
    # What that was at its start, if it had long been first and is too large for its cells.
    turn_from: float | None = None
    shielded_until: float = 0.0
    attempts: int = 0
    starts: int = 0
    evictions: int = 0
    failures: int = 0
    done: tuple[tuple[str, int], ...] = ()  # Replicas that have succeeded in this run.
    awaits: tuple[str, ...] = ()  # Attempts elsewhere that must exit before it launches.
    replicas: tuple[ReplicaRecord, ...] = ()
    kept_off: tuple[tuple[str, float], ...] = ()  # Nodes, each until a time.
    guest: Guest | None = None
    alerted_for: float | None = None  # The `waiting_since` of the wait that was an alert.
    cut_short: bool = False  # This run lost a replica whose work no other will take over.
    unfinished: tuple[str, ...] = ()  # Stopped attempts that end the job if they all succeed.
    shrank_at: tuple[tuple[str, float], ...] = ()  # When each role last gave up work.
    first_at_limits: tuple[str, ...] = ()  # The tenants at whose limits it is first in line.
    losses: int = 0  # Runs in a row that were lost soon after their start.
    not_before: float = 0.0  # When its back-off after the last of those ends.
    priority_class: PriorityClass | None = None  # A guest's.
    unrecallable: str = ""  # Why a loan to it could not be called back, if that is so.
    checkpointed_at: float | None = None  # When it was first seen to have written a checkpoint.
    failed_on: tuple[str, ...] = ()  # The latest nodes, which its next run avoids if it can.
    segment_level: str = ""  # The lowest above the node when it came, if it has segments.
    hangs: int = 0
    lost_time: float = 0.0  # Of its run time: starting, and what it would lose though resumable.
    earlier_time: float = 0.0  # The run time before its latest run.
    expects: Expectations | None = None  # Of the jobs in `after`.
    has_turn: bool = False  # It is one of the jobs that its array's limit lets in.
    held: Held | None = None
    delayed_until: float | None = None  # Until its `delay` is over.
    changed: tuple[str, ...] = ()  # The keys of `job` that may differ from what was submitted.
    limit_changed: bool = False  # In this run, so a node may still have the old time limit.
    setbacks: Setbacks | None = None  # Of this run.

    def copy(self, replicas: tuple[ReplicaRecord, ...]) -> "WorkloadRecord":
        """With those replicas. It is several times as quick as `replace`."""
        twin = WorkloadRecord(*_values_of(self))
        twin.replicas, twin.member = replicas, self.member and replace(self.member)
        return twin

    def changed_with(self, job: Job) -> tuple[str, ...]:
        """What `changed` is once that document has taken the place of its own."""
        keys = (key for key, value in job if value != getattr(self.job, key))
        return tuple(sorted({*self.changed, *keys}))

    @property
    def awaited(self) -> Awaited:
        return Awaited(self.after, self.expects)

    def is_resumable(self, assumed: bool) -> bool:
        """Whether a stop would cost it little (rule 6). `assumed` is for a job that does not say.

        A service's replica is replaced. A pod that something else made ends when it is stopped.
        """
        if self.member or self.guest:
            return self.member is not None
        if self.job.resumable is not None:
            return self.job.resumable
        return assumed or self.checkpointed_at is not None

    def goodput(self, now: float, assumed: bool) -> float | None:
        """The share of its time that was neither waiting, starting nor lost. It is an estimate."""
        total = (now if self.finished_at is None else self.finished_at) - self.submitted_at
        if total <= 0:
            return None
        is_running = self.running_since is not None and self.state is State.RUNNING
        ran = self.run_time + (now - (self.running_since or 0.0) if is_running else 0.0)
        lost = self.lost_time
        if not self.is_resumable(assumed):
            is_kept = self.outcome in (Outcome.SUCCEEDED, Outcome.CANCELLED, Outcome.TIMED_OUT)
            lost = max(lost, self.earlier_time) if is_running or is_kept else ran
        return round(min(1.0, max(0.0, (ran - lost) / total)), 4)

    @property
    def lent_job(self) -> Job:
        """Its job as lending reads it. A pod keeps its grace at every priority."""
        job = self.job
        if self.unrecallable and job.borrow is None:
            return job.model_copy(update={"borrow": False})
        if self.guest and job.priority == "P3":
            return job.model_copy(update={"priority": "P2"})
        return job

    @property
    def whole(self) -> int:
        """The job itself, or the service that it is a replica of."""
        return self.member.service if self.member else self.id


_values_of = attrgetter(*(each.name for each in fields(WorkloadRecord)))


@dataclass(slots=True)
class NodeCondition:
    """What is known of a node beyond its declaration. The default is a healthy one."""

    broken: bool = False
    broken_gpus: tuple[int, ...] = ()
    cordoned: bool = False
    draining: bool = False
    launch_failures: int = 0
    outside_gpus: tuple[int, ...] = ()  # Processes that Tidecell did not start are using them.
    harvest: tuple[int, int] = (0, 0)  # Thousandths of a CPU and bytes, beyond its capacity.
    reported: NodeState = "ready"  # By the platform, whatever an admin has said.
    outside: dict[str, int] = field(default_factory=dict)  # What others use; `gpu` is a count.
    check: CheckState = ""
    checks_asked: int = 0  # How often a check has been asked for, since the last that counted.
    is_blamed: bool = False  # It was cordoned because jobs keep failing on it.

    @property
    def is_closed(self) -> bool:
        """Whether nothing new may start on it."""
        is_unchecked = self.check in ("awaited", "failed")
        return self.broken or self.cordoned or self.reported != "ready" or is_unchecked

    @property
    def is_draining(self) -> bool:
        return self.draining or self.check == "failed"

    @property
    def is_dead(self) -> bool:
        return self.broken or self.reported == "lost"

    @property
    def is_faulty(self) -> bool:
        """Whether all or part of it is out of service, as opposed to used by others."""
        return bool(self.broken or self.broken_gpus or self.cordoned or self.reported != "ready")


@dataclass(slots=True)
class Conditions:
    """The state of the cluster that no document declares."""

    paused: bool = False
    over_budget: list[str] = field(default_factory=list)  # Tenants whose new jobs are held back.
    nodes: dict[str, NodeCondition] = field(default_factory=dict)
    # The nodes of each tenant's guarantees above the node, and those that replace broken ones.
    guaranteed: dict[str, dict[str, list[str]]] = field(default_factory=dict)
    replacements: dict[str, str] = field(default_factory=dict)
    # Version 1 stored each tenant's racks instead, by pool, type and name.
    racks: dict[str, list[tuple[str, str, str]]] = field(default_factory=dict)
    caches: dict[str, list[str]] = field(default_factory=dict)  # Nodes that fetched each dataset.
    fetches: list[tuple[str, str]] = field(default_factory=list)  # In flight: node, dataset.
    failed_fetches: list[tuple[str, str]] = field(default_factory=list)
    images: Images = field(default_factory=Images)


@dataclass(slots=True)
class PastUsage:
    """A tenant's decayed share of a pool, as of `time`."""

    pool: str
    tenant: str
    direct: bool  # The tenant's own workloads, as against its whole subtree.
    share: float
    time: float
    served_at: float | None = None  # The latest of its own workloads', finished ones included.


@dataclass(slots=True)
class SeenRequest:
    """How often one request has been seen, which placement scores nodes by."""

    pool: str
    commons: str | None  # None is the pool's mix, which places loans.
    gpu: int
    gpu_memory: int | None
    cpu: int | None
    memory: int | None
    models: tuple[str, ...]
    weight: float
    share: float = 0.0  # Of the mix, when placement's scores were last worked out.
    fresh: int = 0  # The part of its weight that was seen since the mix was last reviewed.


@dataclass(slots=True)
class SeenTraffic:
    """The bytes a second, for each CPU, of a tenant's workloads that run one command."""

    kind: str
    network: float = 0.0
    disk: float = 0.0


@dataclass(slots=True)
class Learned:
    """It changes slowly and only guides choices, so it need not be stored at every step."""

    usage: list[PastUsage] = field(default_factory=list)
    requests: list[SeenRequest] = field(default_factory=list)
    forecasts: dict[int, ForecastState] = field(default_factory=dict)  # By service.
    traffic: list[SeenTraffic] = field(default_factory=list)
    baselines: list[Baseline] = field(default_factory=list)


@dataclass(slots=True)
class Snapshot:
    """All that a core is built from."""

    configuration: Configuration = field(default_factory=Configuration)
    conditions: Conditions = field(default_factory=Conditions)
    learned: Learned = field(default_factory=Learned)
    workloads: list[WorkloadRecord] = field(default_factory=list)  # Unfinished ones.
    services: list[ServiceRecord] = field(default_factory=list)
    calendar: list[EventRecord] = field(default_factory=list)
    histories: dict[str, NodeHistory] = field(default_factory=dict)


@dataclass(slots=True)
class Changes:
    """The parts of a snapshot that are new. Workloads that have just finished are here too."""

    workloads: list[WorkloadRecord]
    configuration: Configuration | None = None
    conditions: Conditions | None = None
    services: list[ServiceRecord] = field(default_factory=list)
    calendar: list[EventRecord] | None = None
    histories: dict[str, NodeHistory | None] = field(default_factory=dict)  # None is a deletion.
    only_sessions: set[int] = field(default_factory=set)  # Workloads with no other change.
