"""The figures for a set of jobs: a tenant's, a size's or a whole cluster's."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from math import ceil, fsum
from typing import TypeVar

from tidecell.ledger.serving import ServiceTotals

_Key = TypeVar("_Key", bound=Hashable)


@dataclass(slots=True)
class JobFigures:
    """Times are in seconds. Only a job that succeeded has a wait."""

    job: str
    tenant: str
    priority: str
    gpu: float  # At its most replicas.
    submit: float
    duration: float
    start: float | None
    end: float | None
    wait: float | None
    outcome: str
    stops: int
    shrinks: int
    gpu_hours_seated: float
    gpu_hours_borrowed: float
    reason: str
    gpu_hours_lost: float  # The work that stops and faults threw away.
    goodput: float | None = None  # The share of its time that was not waiting, restarting or lost.


@dataclass(slots=True)
class Totals:
    """The counts, waits and GPU hours of some jobs."""

    jobs: int
    succeeded: int
    mean_wait: float | None
    median_wait: float | None
    p95_wait: float | None
    max_wait: float | None
    stops: int
    shrinks: int
    gpu_hours_seated: float
    gpu_hours_borrowed: float
    gpu_hours_lost: float


def percentile(ordered: Sequence[float], fraction: float) -> float | None:
    return ordered[ceil(fraction * len(ordered)) - 1] if ordered else None


def totals_of(jobs: Sequence[JobFigures]) -> Totals:
    waits = sorted(job.wait for job in jobs if job.wait is not None)

    return Totals(
        jobs=len(jobs),
        succeeded=len(waits),
        mean_wait=round(fsum(waits) / len(waits), 3) if waits else None,
        median_wait=percentile(waits, 0.5),
        p95_wait=percentile(waits, 0.95),
        max_wait=percentile(waits, 1),
        stops=sum(job.stops for job in jobs),
        shrinks=sum(job.shrinks for job in jobs),
        gpu_hours_seated=round(fsum(job.gpu_hours_seated for job in jobs), 3),
        gpu_hours_borrowed=round(fsum(job.gpu_hours_borrowed for job in jobs), 3),
        gpu_hours_lost=round(fsum(job.gpu_hours_lost for job in jobs), 3),
    )


def totals_by(jobs: Iterable[JobFigures], key: Callable[[JobFigures], _Key]) -> dict[_Key, Totals]:
    groups: dict[_Key, list[JobFigures]] = {}
    for job in jobs:
        groups.setdefault(key(job), []).append(job)
    return {name: totals_of(group) for name, group in groups.items()}


@dataclass(slots=True)
class Summary:
    """`utilization` is the part of all GPU time, from `start` to `end`, that work held."""

    nodes: int
    gpus: int
    start: float
    end: float
    utilization: float
    outcomes: dict[str, int]
    cluster: Totals
    tenants: dict[str, Totals]
    services: dict[str, ServiceTotals]
