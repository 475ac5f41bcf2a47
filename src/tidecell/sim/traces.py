"""Reading the jobs of a trace."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from tidecell.sim import memory
from tidecell.sim.sheets import MAX_ROWS
from tidecell.sim.tables import Place, Row, Table
from tidecell.sim.timeline import Time, Timeline
from tidecell.specs import Configuration, Job, Resources
from tidecell.specs.base import check_name
from tidecell.specs.errors import quote
from tidecell.specs.jobs import DEPENDENCY_KEYS
from tidecell.specs.quantities import parse_seconds
from tidecell.specs.reading.faults import first_fault

_MOST_REMEMBERED = 10_000
_EVERY = "checkpoint_every"
_RESOURCE_COLUMNS = [name for name in Resources.model_fields if name != "custom"]
_COUNTS_AND_TIMES = ["replicas", "array", "array_limit", "time_limit", "max_wait", "deadline"]
_JOB_COLUMNS = [
    *(
        "tenant",
        "priority",
        "pool",
        "strategy",
        "within",
        "segment",
        "segment_within",
        "selector",
        "datasets",
        "borrow",
        "resumable",
        *DEPENDENCY_KEYS,
    ),
    *_COUNTS_AND_TIMES,
]


@dataclass(slots=True, eq=False)
class Arrival:
    """A job, when it is submitted and how long it runs."""

    job: Job
    submit: float
    duration: float
    array: str | None = None
    array_index: int | None = None
    # For each name that it runs after: the key that has that name, and the jobs that it means.
    after: list[tuple[str, list["Arrival"]]] = field(default_factory=list)
    checkpoint_every: float | None = None  # None for that of the whole simulation.


class Trace:
    """Each of the `templates` gives the defaults for the row of the same name."""

    def __init__(
        self, path: Path, configuration: Configuration, templates: list[Job], timeline: Timeline
    ) -> None:
        self._timeline, self._templates = timeline, {job.name: job for job in templates}
        types = configuration.node_types.values()
        self._custom = sorted({name for kind in types for name in kind.custom})
        self._declared = configuration.tenant_names()
        self._tenants = {name.lower(): name for name in sorted(self._declared)}
        amounts = [*self._custom, *_RESOURCE_COLUMNS]
        numbers = {"submit", "duration", _EVERY, *_COUNTS_AND_TIMES, *amounts} - {"gpu_model"}
        optional = [*amounts, *_JOB_COLUMNS, _EVERY]
        table = Table(path, ("job", "submit", "duration"), optional, numbers)
        table.check_room("jobs", memory.JOB)
        self.notes = table.notes()
        self._rows: list[tuple[Place, Job, Time, float, float | None]] = []
        # Traces repeat a few requests many times, so each is checked once.
        checked: dict[object, tuple[Job, int]] = {}
        jobs = taken = 0
        for row in table:
            submit, duration = timeline.read(row, "submit"), row.read("duration", parse_seconds)
            name = row.read("job", check_name)
            del row.cells["job"], row.cells["submit"], row.cells["duration"]
            every = row.read(_EVERY, parse_seconds) if _EVERY in row.cells else None
            row.cells.pop(_EVERY, None)
            is_special = name in self._templates or "array" in row.cells
            if (key := (name if is_special else None, *row.cells.items())) not in checked:
                job = self._job(row, name)
                if len(checked) == _MOST_REMEMBERED:
                    checked.clear()
                checked[key] = job, job.size
            job, size = checked[key]
            if (jobs := jobs + size) > MAX_ROWS:
                raise row.place.fault(f"with its arrays, a trace has at most {MAX_ROWS:,} jobs")
            taken += size * (memory.JOB + (job.most_replicas - 1) * memory.FURTHER_REPLICA)
            if taken > memory.room():
                things = "jobs like those so far, with their arrays and replicas,"
                raise row.place.fault(memory.too_many(things, -(-taken // jobs)))
            named = job.model_copy(update={"name": name})
            self._rows.append((row.place, named, submit, duration, every))

    def arrivals(self) -> list[Arrival]:
        """In order of submission. Call this only once every table of the timeline has been read."""
        seconds, arrivals = self._timeline.seconds, list[Arrival]()
        named: dict[tuple[str, str], tuple[Place, list[Arrival]]] = {}

        def claim_name(place: Place, job: Job, members: list[Arrival]) -> None:
            other = named.setdefault((job.tenant, job.name), (place, members))[0]
            if other is not place:
                raise place.fault(f"job {job.name} is on line {other.line} too; names must differ")

        rows = sorted(self._rows, key=lambda row: seconds(row[2]))
        for place, job, submit, duration, every in rows:
            after: list[tuple[str, list[Arrival]]] = []
            for key, name in job.dependencies:
                if (job.tenant, name) not in named:
                    raise place.fault(
                        f"{key}: tenant {job.tenant} submits no {quote(name)} before this job"
                    )
                after.append((key, named[job.tenant, name][1]))
            array = job.name if job.array else None
            members = [
                Arrival(member, seconds(submit), duration, array, index, after, every)
                for index, member in job.members()
            ]
            claim_name(place, job, members)
            for member in members if array else ():
                claim_name(place, member.job, [member])
            arrivals += members
        return arrivals

    def _job(self, row: Row, name: str) -> Job:
        template, fault = self._templates.get(name), row.place.fault
        data: dict[str, Any] = template.model_dump(exclude_unset=True) if template else {}
        for column, text in row.cells.items():
            if column in _RESOURCE_COLUMNS:
                data.setdefault("resources", {})[column] = text
            elif column == "selector":
                pairs = [pair.partition("=") for pair in text.replace(",", " ").split()]
                if not all(key and equals for key, equals, _ in pairs):
                    raise fault(f"selector: {quote(text)} is not labels such as zone=a")
                data[column] = {key: value for key, _, value in pairs}
            elif column in _JOB_COLUMNS:
                data[column] = (
                    text.replace(" ", ",") if column in (*DEPENDENCY_KEYS, "datasets") else text
                )
            else:
                data.setdefault("resources", {}).setdefault("custom", {})[column] = text
        if data.get("resumable") is None:
            data["resumable"] = True  # A trace does not tell who wrote checkpoints (rule 6).
        try:
            job = Job.model_validate(data | {"name": name})
        except ValidationError as error:
            raise fault(first_fault(error, data)[1].removeprefix("resources.")) from None
        meant = self._tenants.get(job.tenant.lower().rstrip("."))
        if meant and job.tenant not in self._declared:
            raise fault(f"tenant: there is no {job.tenant!r}; did you mean {meant!r}?")
        return job
