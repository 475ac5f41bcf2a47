"""What the core keeps of each node's signals, and the figures that policies take from them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from statistics import fmean

from tidecell.engine.state.workloads import Replica
from tidecell.messages.inputs import Sampled
from tidecell.messages.signals import NodeReading, NodeSignals, ReplicaReading, ReplicaSignals
from tidecell.policies.interference import Detector, Figures
from tidecell.policies.restraint import Restraint
from tidecell.policies.slack import Slack, Trend

Measured = dict[Replica, ReplicaSignals]

_PRESSURES = ("cpu_pressure", "memory_pressure", "io_pressure")
_USES = ("cpu", "memory", "network", "disk", "memory_bandwidth")


@dataclass(slots=True)
class ReplicaWatch:
    """What one replica has used lately."""

    slack: Slack = field(default_factory=Slack)
    memory: Trend = field(default_factory=Trend)


@dataclass(slots=True)
class NodeWatch:
    """One node's recent samples and throttles. It is not stored, so a restart lifts every quota."""

    began: float
    reading: NodeReading | None = None
    replicas: dict[str, ReplicaWatch] = field(default_factory=dict)  # By attempt.
    detectors: dict[int, Detector] = field(default_factory=dict)  # By service.
    disturbed: dict[int, int] = field(default_factory=dict)  # Calm samples since, by service.
    restraint: Restraint = field(default_factory=Restraint)
    available: Trend = field(default_factory=Trend)
    quotas: dict[str, float] | None = None  # As last sent.
    short: list[int] = field(default_factory=lambda: [0, 0])  # Samples that harvest has been owed.
    samples: int = 0

    def take_in(self, now: float, signals: NodeSignals, measured: Measured) -> None:
        self.samples += 1
        self.available.add(now, signals.memory_available)
        self.replicas = {
            r.attempt: self.replicas.get(r.attempt) or ReplicaWatch() for r in measured
        }
        for replica, each in measured.items():
            self.replicas[replica.attempt].memory.add(now, each.memory)
            if (member := replica.workload.record.member) and member.was_ready:
                self.replicas[replica.attempt].slack.add(each.cpu, each.memory)

    def note(
        self, now: float, signals: NodeSignals, measured: Measured, samples: dict[int, Sampled]
    ) -> None:
        readings = []
        for replica, each in measured.items():
            workload, attempt = replica.workload, replica.attempt
            job, member = workload.record.job, workload.record.member
            served = served_by([replica], samples.get(workload.public_id)) if member else {}
            readings.append(
                ReplicaReading(
                    workload.public_id,
                    job.name,
                    job.tenant,
                    member.index if member else replica.index,
                    workload.online,
                    each,
                    served.get("p95"),
                    served.get("p99"),
                    self.replicas[attempt].memory.slope(),
                    (self.quotas or {}).get(attempt),
                )
            )
        self.reading = NodeReading(
            now, replace(signals, replicas=[]), readings, self.available.slope()
        )


def served_by(replicas: Iterable[Replica], sample: Sampled | None) -> Figures:
    """The worst latency and the mean load of these replicas, or else the service's latency."""
    if not sample:
        return {}
    attempts = {replica.attempt for replica in replicas}
    own = [each for each in sample.replicas if each.attempt in attempts]
    figures = _combined(own, ("p95", "p99"), max) or _combined([sample], ("p95", "p99"), max)
    return figures | _combined(own, ("load",), fmean)


def health_of(measured: Measured, signals: NodeSignals) -> Figures:
    """The figures that show whether one service's replicas on a node are being disturbed."""
    figures = _combined(measured.values(), ("run_queue_delay", "cpi", "cache_misses"), max)
    figures |= _combined(measured.values(), ("cpu",), fmean) | _combined([signals], _PRESSURES, max)
    busy = _busy_gpus(measured, signals)
    return figures | ({"own_gpu": max(busy)} if busy else {})


def use_of(measured: Measured, signals: NodeSignals) -> Figures:
    """What one job's replicas on a node use in all."""
    busy = _busy_gpus(measured, signals)
    return _combined(measured.values(), _USES, sum) | ({"gpu": max(busy)} if busy else {})


def _busy_gpus(replicas: Iterable[Replica], signals: NodeSignals) -> list[float]:
    own = {gpu for replica in replicas for gpu in replica.gpus()}
    return [each.busy for each in signals.gpus if each.gpu in own and each.busy is not None]


def _combined(
    items: Iterable[object], names: Iterable[str], combine: Callable[[list[float]], float]
) -> Figures:
    items = list(items)
    known = {n: [v for each in items if (v := getattr(each, n)) is not None] for n in names}
    return {name: combine(values) for name, values in known.items() if values}
