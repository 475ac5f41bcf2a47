"""A simulation's inputs: the jobs of a trace, failures of hardware, and services' traffic."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from tidecell.sim.series import Reading, Series, read_series
from tidecell.sim.tables import Moment, Row, Table, Timeline
from tidecell.specs import Configuration, Event, Function, InputError, Job, Resources, Service
from tidecell.specs.base import Name
from tidecell.specs.errors import quote, suggest
from tidecell.specs.faults import first_fault
from tidecell.specs.files import Documents
from tidecell.specs.hostlists import expand_hosts

_RESOURCE_COLUMNS = [name for name in Resources.model_fields if name != "custom"]
_JOB_COLUMNS = [
    *("tenant", "priority", "pool", "replicas", "strategy", "within", "selector", "datasets"),
    *("borrow", "time_limit", "max_wait", "deadline", "array", "after"),
]
_NAME = TypeAdapter[str](Name)


@dataclass(slots=True, eq=False)
class Arrival:
    job: Job
    submit: float
    duration: float
    array: str | None = None
    array_index: int | None = None
    after: list["Arrival"] = field(default_factory=list)


@dataclass(slots=True)
class Failure:
    node: str
    gpus: tuple[int, ...]  # With none, the whole node.
    start: float
    end: float | None


@dataclass(slots=True)
class Inputs:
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
    """A Job document gives the defaults for the trace's row of the same name."""
    timeline, notes, jobs = Timeline(), list[str](), documents.jobs
    readings: dict[str, Reading] = {}
    for name, path in traffic:
        if (key := _service_named(name, documents)) in readings:
            raise InputError(f"--traffic: service {name} is given twice")
        readings[key] = read_series(path, timeline)
        notes += readings[key].notes
    rows = list(_job_rows(trace, configuration, jobs, timeline, notes)) if trace else []
    broken = list(_failure_rows(failures, configuration, timeline, notes)) if failures else []
    traced = {job.name for _, job, _, _ in rows}
    notes += [
        f"Job {job.name} has no row in the trace, so it is not run"
        for job in jobs
        if job.name not in traced
    ]
    if declared := {tenant.name for tenant in configuration.tenants}:
        for tenant in sorted({job.tenant for _, job, _, _ in rows} - declared):
            if not any(name.startswith(f"{tenant}/") for name in declared):
                notes.append(f"tenant {tenant} is not declared, so it owns nothing")
    rows.sort(key=lambda each: timeline.seconds(each[2]))
    return Inputs(
        _arrivals(rows, timeline),
        [
            Failure(
                node, gpus, timeline.seconds(start), None if end is None else timeline.seconds(end)
            )
            for node, gpus, start, end in broken
        ],
        notes + timeline.notes(),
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


_JobRow = tuple[Row, Job, Moment, float]


def _job_rows(
    path: Path, configuration: Configuration, jobs: list[Job], timeline: Timeline, notes: list[str]
) -> Iterator[_JobRow]:
    custom = sorted({name for kind in configuration.node_types.values() for name in kind.custom})
    table = Table(path, ("job", "submit", "duration"), (*custom, *_JOB_COLUMNS, *_RESOURCE_COLUMNS))
    notes += table.notes()
    templates = {job.name: job for job in jobs}
    # Traces repeat a few requests many times, so each is checked once.
    checked: dict[object, Job] = {}
    for row in table:
        submit, duration = timeline.read(row, "submit"), row.seconds("duration")
        try:
            name = _NAME.validate_python(row.required("job"))
        except ValidationError as error:
            raise row.fault(f"job: {first_fault(error, None)[1]}") from None
        del row.cells["job"], row.cells["submit"], row.cells["duration"]
        key = (name if name in templates or "array" in row.cells else None, *row.cells.items())
        if key not in checked:
            checked[key] = _job(row, name, templates.get(name), custom)
        row.cells = {}
        yield row, checked[key].model_copy(update={"name": name}), submit, duration


def _job(row: Row, name: str, template: Job | None, custom: list[str]) -> Job:
    data: dict[str, Any] = template.model_dump(exclude_unset=True) if template else {"name": name}
    for column, text in row.cells.items():
        if column in _RESOURCE_COLUMNS:
            data.setdefault("resources", {})[column] = text
        elif column == "selector":
            pairs = [pair.partition("=") for pair in text.replace(",", " ").split()]
            if not all(key and equals for key, equals, _ in pairs):
                raise row.fault(f"selector: {quote(text)} is not labels such as zone=a")
            data[column] = {key: value for key, _, value in pairs}
        elif column in _JOB_COLUMNS:
            data[column] = text.replace(" ", ",") if column in ("after", "datasets") else text
        elif column in custom:
            data.setdefault("resources", {}).setdefault("custom", {})[column] = text
    try:
        return Job.model_validate(data)
    except ValidationError as error:
        raise row.fault(first_fault(error, data)[1].removeprefix("resources.")) from None


def _arrivals(rows: list[_JobRow], timeline: Timeline) -> list[Arrival]:
    arrivals: list[Arrival] = []
    named: dict[tuple[str, str], tuple[Row, list[Arrival]]] = {}

    def claim_name(row: Row, job: Job, members: list[Arrival]) -> None:
        other = named.setdefault((job.tenant, job.name), (row, members))[0]
        if other is not row:
            raise row.fault(f"job {job.name} is on line {other.line} too; names must differ")

    for row, job, submit, duration in rows:
        after: list[Arrival] = []
        for name in job.after:
            if (job.tenant, name) not in named:
                raise row.fault(
                    f"after: tenant {job.tenant} submits no {quote(name)} before this job"
                )
            after += named[job.tenant, name][1]
        array = job.name if job.array else None
        members = [
            Arrival(member, timeline.seconds(submit), duration, array, index, after)
            for index, member in job.members()
        ]
        claim_name(row, job, members)
        for member in members if array else ():
            claim_name(row, member.job, [member])
        arrivals += members
    return arrivals


def _failure_rows(
    path: Path, configuration: Configuration, timeline: Timeline, notes: list[str]
) -> Iterator[tuple[str, tuple[int, ...], Moment, Moment | None]]:
    table = Table(path, ("node", "start"), ("end", "gpus"))
    notes += table.notes()
    for row in table:
        start = timeline.read(row, "start")
        end = timeline.read(row, "end") if "end" in row.cells else None
        if end is not None and timeline.seconds(end) <= timeline.seconds(start):
            raise row.fault("end must be later than start")
        try:
            nodes = expand_hosts(row.required("node"))
        except ValueError as error:
            raise row.fault(f"node: {error}") from None
        for node in nodes:
            yield node, _gpus(row, node, configuration), start, end


def _gpus(row: Row, node: str, configuration: Configuration) -> tuple[int, ...]:
    if node not in configuration.nodes:
        raise row.fault(f"there is no node {quote(node)}{suggest(node, configuration.nodes)}")
    count = configuration.node_types[configuration.nodes[node].type].gpu
    words = row.cells.get("gpus", "").replace(",", " ").split()
    for word in words:
        if word not in map(str, range(count)):
            raise row.fault(
                f"gpus: {node} has {count} GPUs, counted from 0, so no GPU {quote(word)}"
            )
    return tuple(sorted(set(map(int, words))))
