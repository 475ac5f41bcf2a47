"""Folding events into what each job did."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field
from operator import attrgetter

from tidecell.messages import events
from tidecell.messages.states import Outcome


@dataclass(slots=True)
class JobEntry:
    """The totals of one job."""

    name: str
    tenant: str
    started_at: float | None = None
    finished_at: float | None = None
    outcome: Outcome | None = None
    reason: str = ""  # Why it ended, unless it succeeded.
    stops: int = 0
    shrinks: int = 0
    gpu_seconds_seated: float = 0.0
    gpu_seconds_borrowed: float = 0.0
    running_since: float | None = None


@dataclass(slots=True)
class Stay:
    """One replica's uninterrupted time on one node."""

    job: JobEntry
    began: events.StayBegan
    since: float  # When it last became a seat or a loan.
    on_loan: bool
    end: float | None = None
    outcome: Outcome | None = None


@dataclass(slots=True)
class Eviction:
    """One time that a workload was stopped or shrunk for another."""

    time: float
    tenant: str
    cause: str
    stopped: bool  # As against shrunk.
    name: str
    claimant: int | None


def eviction_in(event: events.Decision) -> Eviction | None:
    if event.outcome not in (Outcome.PREEMPTED, Outcome.SHRUNK, Outcome.LOST):
        return None
    cause, facts = (event.reason.code, event.reason.facts) if event.reason else ("", {})
    stopped, claimant = event.kind in ("stopped", "finished"), facts.get("claimant")
    by = claimant if isinstance(claimant, int) else None
    return Eviction(event.time, event.tenant, cause, stopped, event.name, by)


Span = tuple[float, float, float]  # Start, end and GPUs.


@dataclass(slots=True)
class Ledger:
    """All that a stream of events says of jobs and services."""

    jobs: dict[int, JobEntry] = field(default_factory=dict)
    stays: list[Stay] = field(default_factory=list)  # In the order that they began.
    evictions: list[Eviction] = field(default_factory=list)
    alerts: list[events.Notice] = field(default_factory=list)
    spans: dict[tuple[str, bool], list[Span]] = field(default_factory=dict)  # By tenant, and loan.
    gauges: dict[int, list[events.Gauge]] = field(default_factory=dict)  # By service.
    _open: dict[str, Stay] = field(default_factory=dict)

    def record(self, event: events.Event) -> None:
        if isinstance(event, events.Decision):
            self._decided(event)
        elif isinstance(event, events.StayBegan):
            stay = Stay(self.jobs[event.workload], event, event.time, event.on_loan)
            self._open[event.attempt] = stay
            self.stays.append(stay)
        elif isinstance(event, events.StayEnded):
            stay = self._open.pop(event.attempt)
            self._charge(stay, event.time)
            stay.end, stay.outcome = event.time, event.outcome
        elif isinstance(event, events.StayChanged):
            stay = self._open[event.attempt]
            self._charge(stay, event.time)
            stay.on_loan = event.on_loan
        elif isinstance(event, events.Gauge):
            self.gauges.setdefault(event.workload, []).append(event)
        elif event.alert:
            self.alerts.append(event)

    def history(self, service: int, start: float, end: float) -> list[events.Gauge]:
        gauges, time = self.gauges.get(service, []), attrgetter("time")
        return gauges[bisect_left(gauges, start, key=time) : bisect_right(gauges, end, key=time)]

    def _decided(self, event: events.Decision) -> None:
        if event.kind == "submitted":
            self.jobs[event.workload] = JobEntry(event.name, event.tenant)
            return
        job = self.jobs[event.workload]
        if event.kind == "started":
            job.running_since = event.time
            job.started_at = event.time if job.started_at is None else job.started_at
        elif event.kind in ("stopped", "shrank", "finished"):
            self._interrupted(job, event)
        elif event.kind == "replica_lost" and (eviction := eviction_in(event)):
            self.evictions.append(eviction)
        if event.kind == "finished":
            job.finished_at, job.outcome = event.time, event.outcome
            job.reason = event.reason.message if event.reason else ""

    def _interrupted(self, job: JobEntry, event: events.Decision) -> None:
        since, stopped = job.running_since, event.kind != "shrank"
        job.running_since = None if stopped else since
        if since is None or not (eviction := eviction_in(event)):
            return
        if since == event.time:
            # A start that is withdrawn in the same instant never happened.
            if event.kind == "stopped" and job.started_at == since:
                job.started_at = None
            return
        job.stops += stopped
        job.shrinks += not stopped
        self.evictions.append(eviction)

    def _charge(self, stay: Stay, time: float) -> None:
        gpus, job = stay.began.gpu / 1000, stay.job
        if gpus and time > stay.since:
            self.spans.setdefault((job.tenant, stay.on_loan), []).append((stay.since, time, gpus))
            if stay.on_loan:
                job.gpu_seconds_borrowed += gpus * (time - stay.since)
            else:
                job.gpu_seconds_seated += gpus * (time - stay.since)
        stay.since = time
