"""All that a simulation is given, on one clock: jobs, failures, services and their traffic."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tidecell.sim.failures import Failure, Failures
from tidecell.sim.series import Reading, Series, read_series
from tidecell.sim.timeline import Timeline
from tidecell.sim.traces import Arrival, Trace
from tidecell.specs import Configuration, Event, Function, InputError, QuotaRequest, Service
from tidecell.specs.errors import quote, suggest
from tidecell.specs.files import Documents
from tidecell.specs.tenants import lineage_of


@dataclass(slots=True)
class Inputs:
    """The traces of one simulation."""

    arrivals: list[Arrival]  # In order of submission.
    failures: list[Failure]
    notes: list[str]
    services: list[tuple[Service | Function, Series]]  # With its traffic, if it has any.
    events: list[Event]
    epoch: float

    @property
    def start(self) -> float:
        firsts = [series[0][0] for _, series in self.services if series]
        return min([*firsts, *(arrival.submit for arrival in self.arrivals[:1])], default=0.0)


def read_inputs(
    configuration: Configuration,
    documents: Documents,
    trace: Path | None,
    failures: Path | None,
    traffic: Sequence[tuple[str, Path]] = (),
) -> Inputs:
    timeline = Timeline()
    readings: dict[str, Reading] = {}
    for name, path in traffic:
        if (key := _service_named(name, documents)) in readings:
            raise InputError(f"--traffic: service {name} is given twice")
        readings[key] = read_series(path, timeline)
    jobs = Trace(trace, configuration, documents.jobs, timeline) if trace else None
    broken = Failures(failures, configuration, timeline) if failures else None
    arrivals = jobs.arrivals() if jobs else []
    notes = [note for table in (*readings.values(), jobs, broken) if table for note in table.notes]
    return Inputs(
        arrivals,
        list(broken or ()),
        notes + _unmatched(configuration, documents, arrivals) + timeline.check(),
        [(s, readings[s.key].series() if s.key in readings else []) for s in documents.services],
        documents.events,
        timeline.epoch,
    )


def _service_named(name: str, documents: Documents) -> str:
    found = [each.key for each in documents.services if name in (each.name, each.key)]
    if len(found) != 1:
        hint = suggest(name, [each.name for each in documents.services])
        cause = f"could be any of {', '.join(found)}" if found else f"is not a service{hint}"
        raise InputError(f"--traffic: {quote(name)} {cause}")
    return found[0]


def _unmatched(
    configuration: Configuration, documents: Documents, arrivals: list[Arrival]
) -> list[str]:
    """Notes on documents that nothing uses, and on tenants that have no document."""
    traced = {arrival.array or arrival.job.name for arrival in arrivals}
    notes = [
        f"Job {job.name} has no row in the trace, so it is not run"
        for job in documents.jobs
        if job.name not in traced
    ]
    if declared := {name for each in configuration.tenants for name in lineage_of(each.name)}:
        strangers = sorted({arrival.job.tenant for arrival in arrivals} - declared)
        notes += [f"tenant {name} is not declared, so it owns nothing" for name in strangers]
    if any(isinstance(each, QuotaRequest) for each in documents.items):
        notes.append("a QuotaRequest has no effect, since nobody is there to approve it")
    return notes
