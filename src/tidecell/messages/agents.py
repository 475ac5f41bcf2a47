"""What the server and the agent on a Kubernetes node tell each other."""

from dataclasses import dataclass, field

from tidecell.messages.signals import Check, NodeSignals

AGENT_PORT = 9471
AGENT_PATIENCE = 60.0  # Seconds without a roster, after which an agent lifts all that it holds.
MAX_ROSTER_BYTES = 2**20


@dataclass(slots=True)
class CheckpointPlace:
    """Where a pod's checkpoint folder is."""

    mount: str  # In the pod.
    on_node: str | None  # Under the agent's own folder of checkpoints, if it is there.
    since: float  # A volume of the user's may hold older files, which are not this job's.


@dataclass(slots=True)
class HostedPod:
    """A pod that the agent is to measure, and perhaps to hold to a quota."""

    attempt: str
    uid: str
    online: bool
    batch: bool  # It gives way to online pods on its node.
    cpu_request: float
    cpu_limit: float | None  # What the kubelet holds the whole pod to.
    quota: float | None = None  # The CPUs that the core holds it to.
    gpus: list[int] = field(default_factory=list)  # Empty unless Tidecell picked them.
    memory: int | None = None  # What the core has booked for it.
    checkpoints: CheckpointPlace | None = None  # Set until its job is seen to have written one.


@dataclass(slots=True)
class Roster:
    """The body of `POST /sample`: every pod that the core has on the node."""

    pods: list[HostedPod]
    set_aside: list[int] = field(default_factory=list)  # GPUs that may need a reset.


@dataclass(slots=True)
class AgentReport:
    """The agent's answer to a roster."""

    signals: NodeSignals
    checks: list[Check]
    levels: dict[str, list[list[int]]]  # The GPUs in each cell.
    checkpointed: list[str] = field(default_factory=list)  # Attempts.
