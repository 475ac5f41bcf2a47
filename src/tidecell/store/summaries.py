"""A flat summary of each of many jobs, made from their rows without building their records.

Validating a document and a record takes several times as long as all of this.
"""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Literal

from pydantic_core import from_json
from sqlalchemy import Connection, or_, select
from typing_extensions import TypedDict

from tidecell.messages.events import StayBegan
from tidecell.messages.states import Outcome, State
from tidecell.specs import Job
from tidecell.specs.quantities import parse_range, parse_size
from tidecell.store.events import KEYS
from tidecell.store.jobs import RECORD_DEFAULTS, JobFilter, matching
from tidecell.store.rows import UNFINISHED, stretch
from tidecell.store.schema import documents, events, workloads

_Wait = Literal["release", "admin", "delay", "dependency", "turn"]

_DEFAULT_PRIORITY = Job.model_fields["priority"].default
_size, _range = lru_cache(1024)(parse_size), lru_cache(1024)(parse_range)


class JobSummary(TypedDict):
    """A job in brief. Its resources are what it states for each replica of its first role."""

    id: int
    name: str
    tenant: str
    owner: str | None
    state: State
    outcome: Outcome | None
    reason: str | None
    over_memory: bool
    exit_code: int | None
    priority: str
    pool: str
    array: str | None
    array_id: int | None
    array_index: int | None
    array_limit: int | None
    waits_for: _Wait | None
    delayed_until: float | None
    after: list[int]
    replicas: int
    nodes: list[str]
    gpu: float
    gpu_model: str
    cpu: float | None
    memory: int | None
    time_limit: float | None
    requeue: bool
    workdir: str | None
    submitted_at: float
    started_at: float | None
    finished_at: float | None
    run_time: float
    starts: int
    annotations: dict[str, str]


@dataclass(slots=True)
class SummaryFilter:
    """Which jobs to summarise."""

    jobs: JobFilter = field(default_factory=JobFilter)
    ids: Collection[int] = ()  # The id of an array's first job stands for all of them.
    since: float | None = None  # Leaves out those that finished before.


def read_summaries(
    connection: Connection, wanted: SummaryFilter, after: int, limit: int, now: float
) -> list[JobSummary]:
    column = workloads.c
    query = matching(
        select(column.document, column.name, column.tenant, column.record), wanted.jobs
    )
    if wanted.ids:
        query = query.where(or_(column.id.in_(wanted.ids), column.document.in_(wanted.ids)))
    if wanted.since is not None:
        query = query.where(or_(column.state.in_(UNFINISHED), column.finished_at >= wanted.since))
    query = stretch(query, column.id, after).limit(limit)
    rows = connection.execute(query).all()
    used = documents.c.id.in_(select(query.subquery().c.document))
    bodies = connection.execute(select(documents.c.id, documents.c.body).where(used)).all()
    jobs = {id_: from_json(body) for id_, body in bodies}
    found = [
        _summary(document, name, tenant, jobs[document], from_json(record), now)
        for document, name, tenant, record in rows
    ]
    _add_last_nodes(connection, [each for each in found if each["finished_at"] and each["starts"]])
    return found


def _summary(
    document: int, name: str, tenant: str, job: Any, record: Any, now: float
) -> JobSummary:
    """Documents and records are stored without their defaults."""
    record = RECORD_DEFAULTS | record
    job = job | record["job"] if "job" in record else job
    roles = list(job["roles"].values()) if job.get("roles") else [job]
    needs, reason = roles[0].get("resources", {}), record["reason"] or {}
    began, memory = record["running_since"], needs.get("memory")
    ran = now - began if began else record["run_time"] - record["earlier_time"]
    if not began and record["starts"] and record["outcome"]:
        began = (
            record["started_at"] if record["starts"] == 1 else (record["finished_at"] or now) - ran
        )
    return {
        "id": record["id"],
        "name": name,
        "tenant": tenant,
        "owner": job.get("owner"),
        "state": record["state"],
        "outcome": record["outcome"],
        "reason": reason.get("code"),
        "over_memory": reason.get("code") == "failed"
        and reason["facts"].get("resource") == "memory",
        "exit_code": record["exit_code"],
        "priority": job.get("priority", _DEFAULT_PRIORITY),
        "pool": record["pool"],
        "array": record["array"],
        "array_id": document if record["array"] else None,
        "array_index": record["array_index"],
        "array_limit": job.get("array_limit"),
        "waits_for": _awaited(job, record) if record["state"] == "waiting" else None,
        "delayed_until": record["delayed_until"],
        "after": list(record["after"]),
        "replicas": sum(_range(role.get("replicas", "1")).low for role in roles),
        "nodes": list(dict.fromkeys(each["node"] for each in record["replicas"])),
        "gpu": needs.get("gpu", 0.0),
        "gpu_model": needs.get("gpu_model", ""),
        "cpu": needs.get("cpu"),
        "memory": None if memory is None else _size(memory),
        "time_limit": job.get("time_limit"),
        "requeue": job.get("requeue", True),
        "workdir": job.get("workdir"),
        "submitted_at": record["submitted_at"],
        "started_at": began,
        "finished_at": record["finished_at"],
        "run_time": max(0.0, ran),
        "starts": record["starts"],
        "annotations": job.get("annotations", {}),
    }


def _awaited(job: Any, record: Any) -> _Wait | None:
    if held := record["held"]:
        return "release" if held["needs"] == "member" else "admin"
    if record["delayed_until"]:
        return "delay"
    if record["after"]:
        return "dependency"
    return "turn" if job.get("array_limit") and not record["has_turn"] else None


def _add_last_nodes(connection: Connection, finished: list[JobSummary]) -> None:
    """A finished job's record has no replicas, so its nodes are read from its story."""
    if not finished:
        return
    column, nodes = events.c, defaultdict[int, dict[tuple[str, int], str]](dict)
    for start in range(0, len(finished), 400):
        ids = [each["id"] for each in finished[start : start + 400]]
        query = select(column.workload, column.body).order_by(column.id)
        query = query.where(column.workload.in_(ids), column.type == KEYS[StayBegan])
        for id_, body in connection.execute(query):
            stay = from_json(body)
            nodes[id_][stay["role"], stay["replica"]] = stay["node"]
    for each in finished:
        each["nodes"] = list(dict.fromkeys(nodes[each["id"]].values()))
