"""The jobs that an export records, and an account of the records that are left out."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import TypeVar
from unicodedata import normalize

from tidecell.sim import memory
from tidecell.sim.slurm.export import Export
from tidecell.slurm import values
from tidecell.specs import InputError
from tidecell.specs.errors import quote
from tidecell.specs.hardware import MAX_GPUS_IN_NODE
from tidecell.specs.hostlists import count_hosts
from tidecell.specs.jobs import MAX_REPLICAS
from tidecell.specs.quantities import MAX_SECONDS, parse_count
from tidecell.specs.times.dates import AmbiguousDateError, parse_date

_T = TypeVar("_T")

_UNREADABLE = "unreadable"
_LONGEST_NAME = 200  # Only its start goes into a trace.

_ID = re.compile(r"[0-9]{1,12}(?:[_+][0-9]{1,12}|_\[.*)?(?P<step>\.[\w+]+)?", re.ASCII)
_UNSET = {"", "unknown", "none", "unlimited", "partition_limit", "invalid", "(null)"}
_NO_NODES = "none assigned"


@dataclass(slots=True)
class SlurmJob:
    """One job of an export."""

    id: str
    name: str
    account: str
    partition: str
    ready: datetime  # When it could first have started.
    start: datetime
    duration: float
    time_limit: float | None
    held: values.Tres
    asked_models: list[str]
    hosts: str

    @property
    def wait(self) -> float:
        return max(0.0, (self.start - self.ready).total_seconds())


@dataclass(slots=True)
class Skipped:
    """The records that were left out for one reason."""

    count: int
    line: int  # Of the first.
    detail: str


@dataclass(slots=True)
class History:
    """All that was read from an export."""

    jobs: list[SlurmJob] = field(default_factory=list)  # In the order that they became ready.
    skipped: dict[str, Skipped] = field(default_factory=dict)  # By reason.
    caveats: Counter[str] = field(default_factory=Counter)  # How many jobs each is true of.
    notes: list[str] = field(default_factory=list)


class _SkipError(Exception):
    def __init__(self, reason: str, detail: str = "") -> None:
        self.reason, self.detail = reason, detail


def read_history(path: Path, fields: str | None = None, each: int = memory.SLURM_JOB) -> History:
    """`each` is the memory that a job will take, with what the caller makes of it."""
    export = Export(path, fields)
    history, seen = History(notes=export.notes), set[tuple[str, datetime]]()
    clusters: set[str] = set()
    for line, cells in export:
        try:
            if cells is None:
                raise _SkipError(_UNREADABLE, f"it does not split into {len(export.fields)} fields")
            job, caveats = _job(_Fields(cells), export)
            if (job.id, job.start) in seen:
                raise _SkipError("repeats of an earlier record")
        except _SkipError as skip:
            first = Skipped(0, line, skip.detail)
            history.skipped.setdefault(skip.reason, first).count += 1
            continue
        except AmbiguousDateError as error:
            fix = "export it again with SLURM_TIME_FORMAT unset"
            raise InputError(f"{path}:{line}: {error}, or {fix}") from None
        if len(seen) >= memory.room() // each:
            raise InputError(f"{path}:{line}: {memory.too_many('jobs', each)}")
        seen.add((job.id, job.start))
        clusters.add(cells.get("cluster", ""))
        history.jobs.append(job)
        history.caveats.update(caveats)
    if len(clusters := clusters - {""}) > 1:
        names = quote(", ".join(sorted(clusters)))
        raise InputError(f"{path}: it has jobs of the clusters {names}; export one, with sacct -M")
    if not {"alloctres", "reqtres", "allocgres", "reqgres"}.intersection(export.fields):
        history.notes.append(f"{path}: it has no AllocTRES, so no job has GPUs")
    elif history.jobs and not any(job.held.gpu for job in history.jobs):
        history.notes.append(
            f"{path}: no job in it has GPUs, so all are taken for CPU jobs. Slurm records GPUs "
            "only if AccountingStorageTRES in slurm.conf lists gres/gpu"
        )
    _order_runs(history)
    history.jobs.sort(key=lambda job: (job.ready, len(job.id), job.id, job.start))
    return history


def _order_runs(history: History) -> None:
    """A requeued job has a record for each run, and none is ready until the one before ends."""
    for before, job in pairwise(sorted(history.jobs, key=lambda job: (job.id, job.start))):
        if before.id == job.id:
            ended = before.start + timedelta(seconds=before.duration)
            job.ready = min(job.start, max(job.ready, ended))
            history.caveats["ran again after a requeue; each run is a job of its own"] += 1


@dataclass(slots=True)
class _Fields:
    cells: dict[str, str]

    def text(self, name: str) -> str:
        return self.cells.get(name.lower(), "")

    def read(self, parse: Callable[[str], _T], *names: str) -> _T | None:
        """The first of these fields that is set."""
        for name in names:
            if (text := self.text(name)).lower() not in _UNSET:
                try:
                    return parse(text)
                except AmbiguousDateError as error:
                    # To skip it would leave only the days that happen to be unambiguous.
                    raise AmbiguousDateError(f"{name}: {error}") from None
                except ValueError as error:
                    raise _SkipError(_UNREADABLE, f"{name}: {error}") from None
        return None


def _job(fields: _Fields, export: Export) -> tuple[SlurmJob, list[str]]:
    """With what is true of it that the trace does not show."""
    id_ = fields.text("JobID") or fields.text("JobIDRaw")
    if not (match := _ID.fullmatch(id_)):
        raise _SkipError(_UNREADABLE, f"JobID: {quote(id_)} is not an id such as 123 or 123_4")
    if match["step"]:
        raise _SkipError("steps, which are parts of their jobs")
    moment = partial(_moment, export)
    submit, eligible, start, end = (
        fields.read(moment, name) for name in ("Submit", "Eligible", "Start", "End")
    )
    pending = "[" in id_ or fields.text("State").upper() == "PENDING"
    if start is None or pending or fields.text("NodeList").lower() == _NO_NODES:
        raise _SkipError("jobs that never started")
    if submit is None:
        raise _SkipError(_UNREADABLE, "Submit is not set")
    duration = _duration(fields, start, end)
    held, asked_models = _resources(fields)
    minutes = fields.read(parse_count, "TimelimitRaw")
    limit = fields.read(values.parse_duration, "Timelimit") or 60.0 * (minutes or 0)
    job = SlurmJob(
        id=id_,
        name=fields.text("JobName")[:_LONGEST_NAME],
        account=normalize("NFKC", fields.text("Account")).lower(),  # Slurm ignores its case.
        partition=fields.text("Partition"),
        ready=min(start, eligible or submit),
        start=start,
        duration=duration,
        time_limit=min(limit, MAX_SECONDS) or None,
        held=held,
        asked_models=asked_models,
        hosts=fields.read(_hosts, "NodeList") or "",
    )
    caveats = {
        "had not ended; each counts with its run time so far": "end" in fields.cells and not end,
        "waited for a dependency, a hold or a begin time; each arrives when it became eligible": (
            job.ready > submit
        ),
        "started before being submitted, as when the clocks go back": start < submit,
        "came from heterogeneous jobs; each part is scheduled by itself": "+" in id_,
    } | {f"held {name}, which is left out": True for name in held.others}
    return job, [caveat for caveat, applies in caveats.items() if applies]


def _duration(fields: _Fields, start: datetime, end: datetime | None) -> float:
    """Elapsed is best, since it leaves out suspensions and changes of the clocks."""
    duration: float | None = fields.read(parse_count, "ElapsedRaw")
    if duration is None:
        duration = fields.read(_elapsed, "Elapsed")
    if duration is None and end is not None:
        duration = (end - start).total_seconds()
    if duration is None:
        raise _SkipError("jobs that had not ended, and have no Elapsed")
    if not 0 <= duration <= MAX_SECONDS:
        raise _SkipError(_UNREADABLE, "End is before Start, or a century after it")
    if not duration:
        raise _SkipError("jobs that ran for less than a second")
    return duration


def _resources(fields: _Fields) -> tuple[values.Tres, list[str]]:
    """What it held, and the GPU models that it asked for."""
    asked = fields.read(values.parse_tres, "ReqTRES")
    held = fields.read(values.parse_tres, "AllocTRES", "ReqTRES") or values.Tres()
    held.nodes = (
        held.nodes
        or fields.read(values.parse_count, "AllocNodes", "NNodes")
        or fields.read(count_hosts, "NodeList")
        or 1
    )
    held.cpu = held.cpu or fields.read(values.parse_count, "AllocCPUS", "NCPUS", "ReqCPUS") or 0
    if not held.cpu:
        raise _SkipError(_UNREADABLE, "it holds no CPUs")
    if not held.memory:
        total = partial(values.parse_requested_memory, nodes=held.nodes, cpus=held.cpu)
        held.memory = fields.read(total, "ReqMem") or 0
    each, asked_models = fields.read(values.parse_gres, "ReqGRES") or (0, [])
    if not held.gpu:
        gres = fields.read(values.parse_gres, "AllocGRES")
        held.gpu, held.gpu_models = gres if gres and gres[0] else (each * held.nodes, asked_models)
    if not held.gpu and asked:  # Some sites' AllocTRES leaves them out.
        held.gpu, held.gpu_models = asked.gpu, asked.gpu_models
    if held.nodes > MAX_REPLICAS or held.gpu > min(MAX_REPLICAS, MAX_GPUS_IN_NODE * held.nodes):
        raise _SkipError("jobs with more nodes or GPUs than a job can have")
    return held, asked_models or (asked or held).gpu_models


def _moment(export: Export, text: str) -> datetime:
    """Seconds since 1970 are what SLURM_TIME_FORMAT=%s gives."""
    if re.fullmatch("[0-9]{9,10}", text):
        return datetime.fromtimestamp(int(text), UTC)
    try:
        moment = parse_date(text)
    except AmbiguousDateError:
        moment = parse_date(text, export.day_first)
    return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)


def _elapsed(text: str) -> float:
    if ":" not in text:  # Slurm would take it for minutes, but never prints it so.
        raise ValueError(f"{quote(text)} is not a duration such as 1-12:30:00")
    return values.parse_duration(text)


def _hosts(text: str) -> str:
    count_hosts(text)
    return text
