"""What a node measures. None is a signal that is missing, which is never taken for zero."""

from dataclasses import dataclass, field

GPU_SHARES, IMAGES, IMAGE_GPUS = "GPU shares", "Images", "GPUs in images"  # The names of checks.


@dataclass(slots=True)
class ReplicaSignals:
    """Means since the sample before. Traffic is in bytes a second, both ways."""

    attempt: str
    cpu: float | None = None  # In CPUs.
    memory: int | None = None
    run_queue_delay: float | None = None  # Seconds that it waited for a CPU, for each that it ran.
    network: float | None = None
    disk: float | None = None
    cpi: float | None = None
    cache_misses: float | None = None  # For each thousand instructions.
    memory_bandwidth: float | None = None
    cpu_wait: float | None = None  # Of a job: how many of its threads were waiting for a CPU.


@dataclass(slots=True)
class GpuSignals:
    """One sample of one GPU."""

    gpu: int
    busy: float | None = None
    memory_busy: float | None = None  # The share of the time that its memory was read or written.
    memory_used: int | None = None
    outside_memory: int | None = None  # Held by processes that Tidecell did not start.
    fault: str | None = None  # A fatal one.
    work_may_finish: bool = False  # Despite that fault, what runs on it is safe.


@dataclass(slots=True)
class NodeSignals:
    """Pressure is the share of the time that some task was stalled."""

    node: str
    cpu_model: str = ""
    cpu_pressure: float | None = None
    memory_pressure: float | None = None
    io_pressure: float | None = None
    memory_total: int | None = None
    memory_available: int | None = None
    network: float | None = None
    disk: float | None = None
    can_throttle: bool = True
    can_limit_memory: bool = True
    can_harvest: bool = True
    replicas: list[ReplicaSignals] = field(default_factory=list)
    gpus: list[GpuSignals] = field(default_factory=list)
    outside_cpu: float | None = None  # The CPUs that processes other than replicas use.


@dataclass(slots=True)
class Usual:
    """The running mean and variance of one signal's logarithm."""

    count: int = 0
    mean: float = 0.0
    variance: float = 0.0


@dataclass(slots=True)
class Baseline:
    """How one revision of a service behaves on one CPU model while nothing is wrong."""

    service: int
    revision: int
    cpu_model: str
    signals: dict[str, Usual] = field(default_factory=dict)


@dataclass(slots=True)
class ReplicaReading:
    """A replica's signals, with what the core knows of it."""

    workload: int
    name: str
    tenant: str
    replica: int
    online: bool
    signals: ReplicaSignals
    p95: float | None = None
    p99: float | None = None
    memory_trend: float | None = None  # Bytes a second.
    quota: float | None = None  # The CPUs that it is held to.


@dataclass(slots=True)
class NodeReading:
    """A node's latest sample, as users are shown it."""

    time: float
    signals: NodeSignals  # With no replicas, since those are listed beside it.
    replicas: list[ReplicaReading]
    memory_trend: float | None = None  # Of what is available.


@dataclass(slots=True)
class Check:
    """Whether a node enforces or measures something, and how, or what would make it."""

    name: str
    works: bool
    detail: str
