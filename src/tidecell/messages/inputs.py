"""What the core can be told."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from tidecell.messages.dependencies import Awaited, Expectations
from tidecell.messages.forecasts import ForecastState
from tidecell.messages.guests import Guest, PodName, PriorityClass
from tidecell.messages.health import Verdict
from tidecell.messages.reasons import Reason
from tidecell.messages.records import Held, WorkloadRecord
from tidecell.messages.signals import NodeSignals
from tidecell.messages.spreading import Spreading
from tidecell.messages.states import NodeState
from tidecell.messages.traffic import Histogram
from tidecell.specs import Configuration, Event, Function, Job, Service


@dataclass(slots=True)
class Submission:
    """One job, under the permanent id that the caller chose."""

    id: int
    job: Job
    after: tuple[int, ...] = ()  # The unfinished jobs that it runs after.
    array: str | None = None
    array_index: int | None = None
    online: bool = False
    guest: Guest | None = None
    priority_class: PriorityClass | None = None
    unrecallable: str = ""
    counts_as: int = 1  # Against `max_queued`. A job that was promised has been counted already.
    expects: Expectations | None = None  # Of the jobs in `after`.


@dataclass(slots=True)
class Deployment:
    """A new service under the id that the caller chose, or a change to the one with that id."""

    id: int
    document: Service | Function
    port: int | None = None


@dataclass(slots=True)
class Apply:
    """Jobs, a new configuration, services and events: all of it or none."""

    submissions: tuple[Submission, ...] = ()
    configuration: Configuration | None = None
    deployments: tuple[Deployment, ...] = ()
    events: tuple[Event, ...] = ()
    # Documents that are only checked, each with its first id. Their jobs are submitted later.
    promised: tuple[tuple[int, Job], ...] = ()


@dataclass(slots=True)
class Cancel:
    """End a job, whether it waits or runs."""

    workload: int
    reason: Reason | None = None  # If it is not the job that was named.


@dataclass(slots=True)
class Revision:
    """A new document for an unfinished job."""

    workload: int
    job: Job
    awaited: Awaited | None = None  # If its dependencies have changed.


@dataclass(slots=True)
class Update:
    """Change all of these jobs, or none."""

    revisions: tuple[Revision, ...]
    reason: Reason


@dataclass(slots=True)
class Hold:
    """Keep a job out of the queue, and first stop it if it runs."""

    workload: int
    held: Held = field(default_factory=Held)


@dataclass(slots=True)
class Release:
    """Let a held job into the queue."""

    workload: int


@dataclass(slots=True)
class Requeue:
    """Stop a job that runs, and queue it again."""

    workload: int


@dataclass(slots=True)
class Rerun:
    """Queue all of these finished jobs again, or none. Each keeps its id."""

    submissions: tuple[Submission, ...]
    earlier: tuple[WorkloadRecord, ...]  # As each of them finished.
    reason: Reason | None = None


@dataclass(slots=True)
class Started:
    """A launched replica is running."""

    attempt: str
    address: str | None = None


@dataclass(slots=True)
class Checkpointed:
    """A job has written to its checkpoint folder. It is ignored if the job has finished since."""

    workload: int


CANNOT_START = 126  # The exit code, as a shell gives it, of what could not be run.


class Cause(StrEnum):
    """Why a replica exited."""

    EXITED = "exited"  # By itself, with an exit code. A missing command or folder is this too.
    STOPPED = "stopped"  # After Tidecell signalled it, whatever its code.
    TIMED_OUT = "timed_out"  # Its node stopped it at its time limit.
    LOST = "lost"  # It is gone, and nobody knows how it ended.
    NODE_FAULT = "node_fault"  # The node could not launch it.
    OVER_MEMORY = "over_memory"  # The kernel killed it, and it had booked less or nothing.
    OUT_OF_MEMORY = "out_of_memory"  # The kernel killed it, though it was within its booking.
    OVER_DISK = "over_disk"  # Its node killed it, since its folders held more than its `disk`.
    NO_IMAGE = "no_image"  # Its node turned out not to have the image that it had pulled.
    REFUSED = "refused"  # Its pod could not be bound, through no fault of the node.
    REMOVED = "removed"  # Someone else deleted a guest's pod.


@dataclass(slots=True)
class Exited:
    """A replica has gone, and its hardware is free."""

    attempt: str
    cause: Cause = Cause.EXITED
    code: int | None = 0
    at: float | None = None  # When it really ended, if that is known. The news may come late.
    killed: bool = False  # It was still running at the end of its grace.


@dataclass(slots=True)
class Reconcile:
    """Every attempt that the back end still answers for, those it has yet to launch included."""

    attempts: frozenset[str]


@dataclass(slots=True)
class SetHealth:
    """Mark a node, or some GPUs of it, as broken or as mended."""

    node: str
    broken: bool
    gpus: tuple[int, ...] = ()


@dataclass(slots=True)
class Cordon:
    """Place nothing new on a node. With `drain`, also move what may be moved."""

    node: str
    drain: bool = False


@dataclass(slots=True)
class Uncordon:
    """Let work start on a node again."""

    node: str


@dataclass(slots=True)
class Checked:
    """The check command has run on a node."""

    node: str
    verdict: Verdict
    asked: int = 0  # The node's `checks_asked` when it began.


@dataclass(slots=True)
class Hung:
    """A job has written nothing for its `max_silence`."""

    workload: int
    start: int  # Which of its runs, counting from 1.


@dataclass(slots=True)
class SetPaused:
    """Stop or resume all evictions."""

    paused: bool


@dataclass(slots=True)
class HoldBack:
    """These tenants' P2 and P3 jobs wait, but for those that have started before."""

    tenants: frozenset[str]


@dataclass(slots=True)
class Fetched:
    """A fetch of a dataset has ended."""

    node: str
    dataset: str
    succeeded: bool = True
    # The command whose data a node has got without being asked, in place of a copy that it lost.
    replaced: str | tuple[str, ...] | None = None


@dataclass(slots=True)
class Uncached:
    """A node has evicted a dataset that it had fetched, or has found it damaged."""

    node: str
    dataset: str
    is_damaged: bool = False


@dataclass(slots=True)
class Pulled:
    """A pull of an image has ended."""

    node: str
    reference: str  # That of the `Pull`.
    pinned: str = ""
    image_id: str = ""
    size: int = 0
    fault: str = ""
    is_nodes_fault: bool = False  # It could pull no image at all.


@dataclass(slots=True)
class Probed:
    """Whether a service's replica answers. It is told only when that changes."""

    attempt: str
    answers: bool


@dataclass(slots=True)
class ReplicaSample:
    """What one replica did since the sample before. None is a figure that is missing."""

    attempt: str
    load: float | None = None
    requests: float = 0.0
    errors: float = 0.0
    p99: float | None = None
    quota: float = 1.0  # The part of what it has booked that it may use just now.
    p95: float | None = None
    latencies: Histogram = field(default_factory=dict)
    in_flight: float = 0.0  # The mean of its open requests or connections, at the gateway.


@dataclass(slots=True)
class Sampled:
    """`load` is all of the service's `scale_on` signal, also what no replica took."""

    service: int
    load: float | None
    p99: float | None = None
    replicas: tuple[ReplicaSample, ...] = ()
    p95: float | None = None
    fault: str | None = None  # Why its own metrics could not be read.


@dataclass(slots=True)
class Trained:
    """A forecast that was learned elsewhere, from imported history."""

    service: int
    state: ForecastState


@dataclass(slots=True)
class Scale:
    """Set a service's size by hand, or to the size that its Deployment was found to have."""

    service: int
    replicas: int
    found: bool = False  # That is how many its Deployment has, and nobody's wish.


@dataclass(slots=True)
class StartSession:
    """Give a session a place on one of a service's replicas."""

    service: int
    session: str
    max_length: float | None = None  # If it is shorter than the service's.


@dataclass(slots=True)
class EndSession:
    """Free a session's place."""

    service: int
    session: str


@dataclass(slots=True)
class DeleteService:
    """Stop all of a service's replicas, and forget it."""

    service: int


@dataclass(slots=True)
class Approve:
    """Book seats for so many replicas of each service that the event names."""

    event: str
    replicas: dict[str, int]


@dataclass(slots=True)
class DeleteEvent:
    """Take an event out of the calendar, and free its bookings."""

    event: str


@dataclass(slots=True)
class Welcome:
    """A guest. It runs once, since its pods cannot move."""

    job: Job
    guest: Guest
    online: bool
    since: float  # When its pods began to wait.
    service: int | None = None  # That has adopted it.
    node: str | None = None  # Where its one pod runs already.
    gpus: tuple[int, ...] = ()  # Those that it has there, if that is known.
    id: int = 0  # Chosen by the caller, unless it has a service.
    priority_class: PriorityClass | None = None
    unrecallable: str = ""  # Why a loan to it could not be called back, if that is so.


@dataclass(slots=True)
class Substitute:
    """A guest's replica was launched to hold a place for a pod, and that pod has now been made."""

    attempt: str
    pod: PodName


@dataclass(slots=True)
class Disown:
    """End a guest, and leave its pods as they are."""

    workload: int
    reason: Reason


@dataclass(slots=True)
class NodeReport:
    """What the platform says of a node, and how much of it others use."""

    node: str
    state: NodeState = "ready"
    gpus: int = 0
    amounts: dict[str, int] = field(default_factory=dict)
    which_gpus: tuple[int, ...] = ()  # If that is known.
    removed: bool = False  # On purpose, so that to lose it while it is empty is no fault.
    image_gpus_fault: str = ""  # Why work in an image cannot have its GPUs.


@dataclass(slots=True, frozen=True)
class NodeConstraint:
    """The nodes that a platform's own constraints keep some replicas off."""

    barred: frozenset[str] = frozenset()
    why: str = ""
    tied: bool = False  # Placing such a replica may change some constraint.
    # For some nodes, how many replicas they can take, of all the roles that have such a quota.
    quotas: dict[str, int] = field(default_factory=dict)
    spreading: Spreading = field(default_factory=Spreading)
    # What these replicas need beside them, and so do not evict: guests' pods by uid, and other
    # work by the id of its job or service.
    spared: frozenset[str | int] = frozenset()
    # For some nodes, the only GPUs that they may use, in sets that are of use only whole.
    gpu_sets: dict[str, tuple[tuple[int, ...], ...]] = field(default_factory=dict)


@dataclass(slots=True)
class Terms:
    """What a platform requires of one workload's placement and eviction."""

    constraints: tuple[int, ...] = ()  # For each role, by number.
    budget: str = ""  # The disruption budget that forbids evicting it just now.
    do_not_disrupt: bool = False  # It then gives way only to a guarantee or a booking.


@dataclass(slots=True)
class SetTerms:
    """What has changed. After the first, nothing is placed while any terms may be out of date."""

    constraints: dict[int, NodeConstraint | None] = field(default_factory=dict)  # None once unused.
    workloads: dict[int, Terms] = field(default_factory=dict)
    # Each tally's pods by node, with all that the core has placed. None once unused.
    tallies: dict[int, Mapping[str, int] | None] = field(default_factory=dict)


@dataclass(slots=True)
class Spared:
    """A budget refused to let these replicas of one workload be evicted."""

    attempts: tuple[str, ...]
    budget: str


Input = (
    Apply
    | Cancel
    | Update
    | Hold
    | Release
    | Requeue
    | Rerun
    | Started
    | Checkpointed
    | Exited
    | Reconcile
    | SetHealth
    | Cordon
    | Uncordon
    | Checked
    | Hung
    | SetPaused
    | HoldBack
    | Fetched
    | Uncached
    | Pulled
    | Probed
    | Sampled
    | NodeSignals
    | Trained
    | Scale
    | StartSession
    | EndSession
    | DeleteService
    | Approve
    | DeleteEvent
    | Welcome
    | Substitute
    | Disown
    | NodeReport
    | SetTerms
    | Spared
)
