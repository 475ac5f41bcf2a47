"""The rows of jobs: what was submitted, and each one's record."""

from collections.abc import Collection
from dataclasses import MISSING, dataclass, fields
from itertools import groupby
from typing import Any, TypeVar

from pydantic import TypeAdapter
from pydantic_core import from_json
from sqlalchemy import Connection, bindparam, func, insert, or_, select, update

from tidecell.messages.access import OWNER
from tidecell.messages.records import WorkloadRecord
from tidecell.messages.states import State
from tidecell.specs import Job
from tidecell.store.commits import Submitted
from tidecell.store.environments import write_environments
from tidecell.store.rows import UNFINISHED, UNSUCCESSFUL, Rows, stretch, within
from tidecell.store.schema import documents, workloads

T = TypeVar("T")

# A job's row leaves these out, since they would be nine tenths of it while it waits.
RECORD_DEFAULTS = {f.name: f.default for f in fields(WorkloadRecord) if f.default is not MISSING}

_RECORD = TypeAdapter(WorkloadRecord)
_STORED = [(f.name, f.default) for f in fields(WorkloadRecord) if f.name != "job"]
_UPDATE = update(workloads).where(workloads.c.id == bindparam("key"))
_AT_ONCE = 400  # An old SQLite takes 999 parameters.
_LARGEST_ID = 2**63 - 1


@dataclass(slots=True)
class JobFilter:
    """Which jobs to list."""

    id: int | None = None
    document: int | None = None
    tenant: str | None = None  # With its descendants.
    states: Collection[State] = ()
    ids: Collection[int] | None = None  # No more than a few hundred.
    containing: str = ""  # In its name, in any case.
    user: str | None = None  # Who submitted it.
    recent: bool = False  # Only those that have finished, the latest first.


def write_jobs(
    connection: Connection, submitted: list[Submitted], records: list[WorkloadRecord]
) -> None:
    _write_documents(connection, [each for each in submitted if each.document is None])
    document_of = {id_: each.document or each.ids[0] for each in submitted for id_ in each.ids}
    new: list[dict[str, Any]] = []
    changed: list[dict[str, Any]] = []
    for record in {record.id: record for record in records}.values():
        body = _record_body(record)
        row = {"state": record.state.value, "record": body, "finished_at": record.finished_at}
        if record.id in document_of:
            job = record.job
            names = {"name": job.name, "array_name": record.array, "tenant": job.tenant}
            keys = {"id": record.id, "document": document_of[record.id], "deleted": False}
            new.append(row | names | keys)
        else:
            changed.append(row | {"key": record.id})
    if new:
        connection.execute(insert(workloads), new)
    if changed:
        connection.execute(_UPDATE, changed)


def hide_jobs(connection: Connection, ids: list[int]) -> None:
    for _, run in groupby(enumerate(ids), lambda pair: pair[1] - pair[0]):
        consecutive = [id_ for _, id_ in run]
        chosen = workloads.c.id.between(consecutive[0], consecutive[-1])
        connection.execute(update(workloads).where(chosen).values(deleted=True))


def read_jobs(
    connection: Connection,
    wanted: JobFilter,
    after: int = 0,
    limit: int | None = None,
    backwards: bool = False,
) -> list[WorkloadRecord]:
    column = workloads.c
    query = matching(select(column.document, column.name, column.record), wanted)
    if wanted.recent:
        query = query.where(column.finished_at.is_not(None)).order_by(column.finished_at.desc())
    query = stretch(query, column.id, after, backwards or wanted.recent).limit(limit)
    rows = connection.execute(query).all()
    used = documents.c.id.in_(select(query.subquery().c.document))
    bodies = connection.execute(select(documents.c.id, documents.c.body).where(used))
    jobs = {id_: Job.model_validate_json(body) for id_, body in bodies}
    return [_record(jobs[document], name, record) for document, name, record in rows]


def read_ids(connection: Connection, wanted: JobFilter) -> list[int]:
    query = matching(select(workloads.c.id), wanted).order_by(workloads.c.id)
    return list(connection.scalars(query))


def read_outcomes(connection: Connection, ids: Collection[int]) -> dict[int, bool]:
    """Whether each of those finished jobs succeeded, deleted or not."""
    column = workloads.c
    span = min(ids, default=0), max(ids, default=0)
    setbacks = select(column.id).where(column.state.in_(UNSUCCESSFUL), column.id.between(*span))
    unsuccessful = set(connection.scalars(setbacks))
    return {id_: id_ not in unsuccessful for id_ in ids}


def read_record(connection: Connection, id_: int) -> WorkloadRecord:
    """Also of a job that was deleted."""
    query = select(workloads.c.name, workloads.c.record).where(workloads.c.id == id_)
    return _record(read_document(connection, id_), *connection.execute(query).one())


def read_unfinished_ids(connection: Connection) -> list[int]:
    return list(connection.scalars(select(workloads.c.id).where(workloads.c.state.in_(UNFINISHED))))


def count_unfinished(connection: Connection) -> int:
    return connection.scalar(select(func.count()).where(workloads.c.state.in_(UNFINISHED))) or 0


def latest_named(connection: Connection, name: str, scope: str = "") -> dict[str, JobFilter]:
    """For each tenant that has used the name, its latest job or array of that name."""
    column = workloads.c
    named = or_(column.name == name, column.array_name == name) & within(column.tenant, scope)
    latest = select(func.max(column.id)).where(named, ~column.deleted).group_by(column.tenant)
    query = select(column.tenant, column.id, column.document, column.name)
    rows = connection.execute(query.where(column.id.in_(latest)))
    return {
        tenant: JobFilter(id=id_) if own_name == name else JobFilter(document=document)
        for tenant, id_, document, own_name in rows
    }


def recent_names(connection: Connection, count: int, scope: str = "") -> set[str]:
    name = func.coalesce(workloads.c.array_name, workloads.c.name)
    query = select(name).where(~workloads.c.deleted, within(workloads.c.tenant, scope))
    return set(connection.scalars(query.order_by(workloads.c.id.desc()).limit(count)))


def read_document(connection: Connection, workload: int) -> Job:
    query = select(documents.c.body).join(workloads).where(workloads.c.id == workload)
    return Job.model_validate_json(connection.execute(query).scalar_one())


def find_unfinished(connection: Connection, jobs: list[Job]) -> dict[int, Job]:
    """By their first ids, those that were submitted just so and have an unfinished job."""
    column, by_name = workloads.c, {(job.tenant, job.name): job for job in jobs}
    own = column.document, column.tenant, func.coalesce(column.array_name, column.name)
    namesakes: dict[int, Job] = {}
    for names in _in_parts([job.name for job in jobs]):
        # The state is not left to the database, which would scan every unfinished job for it.
        named = or_(column.name.in_(names), column.array_name.in_(names))
        rows = connection.execute(select(*own, column.state).where(named).distinct()).all()
        for id_, tenant, name, state in rows:
            if state in UNFINISHED and (job := by_name.get((tenant, name))):
                namesakes[id_] = job
    found = {}
    for ids in _in_parts(sorted(namesakes)):
        query = select(documents.c.id, documents.c.body).where(documents.c.id.in_(ids))
        for id_, body in connection.execute(query).all():
            job = namesakes[id_]
            # Comparing texts is far quicker, but equal jobs may have their keys in another order.
            if body == _document_body(job) or Job.model_validate_json(body) == job:
                found[id_] = job
    return found


def read_documents_between(connection: Connection, first: int, last: int) -> list[tuple[int, Job]]:
    """Those that stand for the jobs with these ids, each with its own first id."""
    id_ = documents.c.id
    earliest = connection.scalar(select(func.max(id_)).where(id_ <= first))
    query = select(id_, documents.c.body).where(id_.between(earliest, last)).order_by(id_)
    return [(each, Job.model_validate_json(body)) for each, body in connection.execute(query)]


def read_documents_named(
    connection: Connection, tenant: str, name: str, through: int
) -> dict[int, Job]:
    """By their first ids, up to that one. Those of deleted jobs are among them."""
    column = workloads.c
    named = or_(column.name == name, column.array_name == name) & (column.tenant == tenant)
    used = documents.c.id.in_(select(column.document).where(named, column.id <= through))
    query = select(documents.c.id, documents.c.body).where(used).order_by(documents.c.id)
    return {id_: Job.model_validate_json(body) for id_, body in connection.execute(query)}


def matching(query: Rows, wanted: JobFilter) -> Rows:
    column = workloads.c
    query = query.where(~column.deleted)
    if wanted.containing:
        query = query.where(column.name.icontains(wanted.containing, autoescape=True))
    if wanted.id is not None:
        query = query.where(column.id == min(wanted.id, _LARGEST_ID))
    if wanted.ids is not None:
        query = query.where(column.id.in_(wanted.ids))
    if wanted.document is not None:
        query = query.where(column.document == wanted.document)
    if wanted.tenant is not None:
        query = query.where(within(column.tenant, wanted.tenant))
    if wanted.user is not None:
        owner = None if wanted.user == OWNER.name else wanted.user
        its = documents.c.id == column.document, documents.c.owner == owner
        query = query.where(select(documents.c.id).where(*its).exists())
    if wanted.states:
        query = query.where(column.state.in_(wanted.states))
    return query


def _write_documents(connection: Connection, submitted: list[Submitted]) -> None:
    digests = write_environments(connection, [each.environment for each in submitted])
    bodies = (_document_body(each.job) for each in submitted)
    rows = [
        {"id": each.ids[0], "kind": each.job.kind, "body": body, "environment": digest}
        | {"owner": each.job.owner}
        for each, body, digest in zip(submitted, bodies, digests, strict=True)
    ]
    if rows:
        connection.execute(insert(documents), rows)


def _in_parts(values: list[T]) -> list[list[T]]:
    return [values[start : start + _AT_ONCE] for start in range(0, len(values), _AT_ONCE)]


def _document_body(job: Job) -> str:
    # Reading defaults back would be most of a restart. So changing one needs a migration.
    return job.model_dump_json(exclude_defaults=True)


def _record_body(record: WorkloadRecord) -> str:
    stated: dict[str, Any] = {
        name: True for name, default in _STORED if getattr(record, name) != default
    }
    if record.changed:  # A job has its document's keys, but for those that have been changed since.
        stated["job"] = set(record.changed)
    return _RECORD.dump_json(record, include=stated).decode()


def _record(document: Job, name: str, body: str) -> WorkloadRecord:
    job = document.model_copy(update={"name": name, "array": None}) if document.array else document
    stored = from_json(body)
    if changes := stored.get("job"):
        job = Job.model_validate(job.model_dump(mode="json", exclude_defaults=True) | changes)
    stored["job"] = job
    return _RECORD.validate_python(stored)
