"""What a simulation found, and its figures for each job and for the whole."""

from collections import Counter
from dataclasses import dataclass, field
from operator import attrgetter

from tidecell.ledger import JobEntry, Ledger
from tidecell.ledger.figures import JobFigures, Summary, totals_by, totals_of
from tidecell.ledger.meter import Meter
from tidecell.ledger.reviews import Review
from tidecell.ledger.serving import serving_totals
from tidecell.messages.states import Outcome
from tidecell.sim.traces import Arrival
from tidecell.specs import Configuration


@dataclass(slots=True)
class Result:
    """All that happened in one simulation."""

    arrivals: list[Arrival]
    ledger: Ledger = field(default_factory=Ledger)
    ids: dict[Arrival, int] = field(default_factory=dict)
    skipped: dict[Arrival, str] = field(default_factory=dict)  # With the reason.
    stranded: dict[Arrival, str] = field(default_factory=dict)  # Left waiting when all else ended.
    lost: dict[Arrival, float] = field(default_factory=dict)  # Seconds of work thrown away.
    useful: dict[Arrival, float] = field(default_factory=dict)  # Seconds of running that counted.
    services: dict[int, str] = field(default_factory=dict)
    reviews: list[Review] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    start: float = 0.0
    end: float = 0.0
    epoch: float = 0.0
    meter: Meter = field(default_factory=Meter)


def figures_of(arrival: Arrival, result: Result) -> JobFigures:
    job = arrival.job
    entry = result.ledger.jobs.get(result.ids.get(arrival, 0)) or JobEntry(job.name, job.tenant)
    wait = None
    if entry.outcome is Outcome.SUCCEEDED and entry.finished_at is not None:
        wait = max(0.0, round(entry.finished_at - arrival.submit - arrival.duration, 6))
    goodput = None
    if entry.finished_at is not None and entry.finished_at > arrival.submit:
        goodput = round(result.useful.get(arrival, 0.0) / (entry.finished_at - arrival.submit), 4)
    gpu = sum(role.replicas.high * role.resources.gpu for role in job.roles.values() or (job,))
    return JobFigures(
        job=job.name,
        tenant=job.tenant,
        priority=job.priority,
        gpu=round(gpu, 3),
        submit=arrival.submit,
        duration=arrival.duration,
        start=entry.started_at,
        end=entry.finished_at,
        wait=wait,
        outcome=entry.outcome or ("skipped" if arrival in result.skipped else "waiting"),
        stops=entry.stops,
        shrinks=entry.shrinks,
        gpu_hours_seated=round(entry.gpu_seconds_seated / 3600, 6),
        gpu_hours_borrowed=round(entry.gpu_seconds_borrowed / 3600, 6),
        reason=result.stranded.get(arrival) or entry.reason or result.skipped.get(arrival, ""),
        gpu_hours_lost=round(gpu * result.lost.get(arrival, 0.0) / 3600, 6),
        goodput=goodput,
    )


def summary_of(configuration: Configuration, jobs: list[JobFigures], result: Result) -> Summary:
    gpus = sum(configuration.node_types[node.type].gpu for node in configuration.nodes.values())
    start, ledger = result.start, result.ledger
    end = max((job.end for job in jobs if job.end is not None), default=start)
    end = result.end if result.services else end
    cluster, capacity = totals_of(jobs), gpus * (end - start) / 3600
    used = (
        sum(job.gpu_seconds_seated + job.gpu_seconds_borrowed for job in ledger.jobs.values())
        / 3600
    )
    services = {
        key: serving_totals(ledger.gauges.get(id_, ()), start, ledger.jobs[id_].finished_at or end)
        for id_, key in result.services.items()
    }
    return Summary(
        nodes=len(configuration.nodes),
        gpus=gpus,
        start=start,
        end=end,
        utilization=round(min(1.0, used / capacity), 4) if capacity else 0.0,
        outcomes=dict(sorted(Counter(str(job.outcome) for job in jobs).items())),
        cluster=cluster,
        tenants=dict(sorted(totals_by(jobs, attrgetter("tenant")).items())),
        services=services,
    )
