"""What happened, in order. Stories, usage and reports are all derived from these."""

from dataclasses import dataclass
from typing import Literal

from tidecell.messages.reasons import Reason
from tidecell.messages.states import Outcome

DecisionKind = Literal[
    "submitted",
    "started",
    "grew",
    "shrank",
    "stopped",
    "seated",
    "unseated",
    "promoted",
    "fetching",
    "observed",
    "finished",
    "scaled",
    "ready",
    "short",
    "replica_lost",
    "moving",
    "rollout",
    "held",
    "disturbed",
    "recovered",
    "throttled",
    "restored",
    "spared",
    "killed",
    "replaced",
    "updated",
    "put_on_hold",
    "released",
    "rerun",
]
Loss = Literal["nothing", "some", "all"]  # Of a replica's work, if it is evicted.


@dataclass(slots=True)
class Decision:
    """A step in one workload's story."""

    time: float
    workload: int
    name: str
    tenant: str
    kind: DecisionKind
    reason: Reason | None = None
    outcome: Outcome | None = None  # Set when it stopped, shrank or finished.
    replicas: int = 0  # How many it has afterwards.
    loans: int = 0  # How many of those are on loan.
    nodes: tuple[str, ...] = ()  # Where the replicas that came or went are.
    online: bool = False  # It is about a service, and `replicas` is how many that wants.
    priority: str = ""  # A job's.
    waited: float = 0.0  # If it started: since it was submitted, unblocked or stopped.


@dataclass(slots=True)
class StayBegan:
    """A replica was launched. Amounts are thousandths of a GPU or CPU, and bytes."""

    time: float
    workload: int
    attempt: str
    role: str
    replica: int
    node: str
    gpus: tuple[int, ...]
    gpu: int
    gpu_memory: int
    cpu: int
    memory: int
    on_loan: bool
    tenant: str = ""
    name: str = ""
    priority: str = ""
    gpu_model: str = ""
    has_image: bool = False
    dataset_bytes: int = 0
    loses: Loss = "some"


@dataclass(slots=True)
class StayChanged:
    """A running replica's loan became a seat, or the reverse, or its priority changed."""

    time: float
    workload: int
    attempt: str
    on_loan: bool
    priority: str = ""  # If that has changed, and then `loses` is new too.
    loses: Loss = "some"


@dataclass(slots=True)
class StayEnded:
    """A replica has exited."""

    time: float
    workload: int
    attempt: str
    outcome: Outcome
    code: int | None


@dataclass(slots=True)
class Notice:
    """A change to the cluster itself. An alert needs an admin's attention."""

    time: float
    reason: Reason
    alert: bool = False


@dataclass(slots=True)
class Gauge:
    """Where a service stands, until its next gauge. Loads are in its `scale_on` signal."""

    time: float
    workload: int
    load: float | None
    forecast: float | None = None  # What had been expected for now.
    capacity: float | None = None  # Of one replica.
    p99: float | None = None
    wanted: int | None = None  # These are None in imported history.
    booked: int | None = None  # By events.
    running: int | None = None
    ready: int | None = None


Event = Decision | StayBegan | StayChanged | StayEnded | Notice | Gauge
