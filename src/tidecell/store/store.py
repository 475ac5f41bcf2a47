"""Records and events, written in one transaction for each batch."""

import hashlib
import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from secrets import token_hex
from typing import Any, TypeVar, get_args

from pydantic import TypeAdapter
from sqlalchemy import (
    Column,
    Connection,
    Engine,
    Select,
    bindparam,
    func,
    insert,
    or_,
    select,
    update,
)
from sqlalchemy.exc import SQLAlchemyError

from tidecell.messages.access import Access, Deed
from tidecell.messages.events import Decision, Event, Gauge, Notice
from tidecell.messages.governance import Governance
from tidecell.messages.metering import Mark, MarkKind, Query, Sum, Use
from tidecell.messages.records import Changes, Conditions, Learned, Snapshot, WorkloadRecord
from tidecell.messages.services import EventRecord
from tidecell.messages.states import FINISHED, State
from tidecell.specs import Configuration, Job, NodeType
from tidecell.store import metering
from tidecell.store import services as serving
from tidecell.store.database import migrate
from tidecell.store.rows import within
from tidecell.store.schema import (
    audit,
    documents,
    environments,
    events,
    marks,
    service_environments,
    services,
    singletons,
    uses,
    workloads,
)
from tidecell.store.services import Deployed

Rows = TypeVar("Rows", bound=Select[*tuple[Any, ...]])

UNFINISHED = tuple(state for state in State if state not in FINISHED)


class StoreError(Exception):
    """The database could not be read or written. A commit that raises this changed nothing."""


@dataclass(slots=True)
class Submitted:
    """A document as its user wrote it, and the ids of the jobs that it stands for."""

    job: Job
    ids: range
    environment: dict[str, str] | None


@dataclass(slots=True)
class Discovery:
    """The hardware that the configuration was last made to match."""

    node_type: NodeType
    missing_gpus: tuple[int, ...] = ()  # Marked broken because they were no longer found.
    uuids: tuple[str, ...] = ()


@dataclass(slots=True)
class Calendar:
    events: list[EventRecord]


@dataclass(slots=True)
class Commit:
    changes: Changes = field(default_factory=lambda: Changes([]))
    events: list[Event] = field(default_factory=list)
    submitted: list[Submitted] = field(default_factory=list)
    deployed: list[Deployed] = field(default_factory=list)
    history: list[list[Gauge]] = field(default_factory=list)  # Imported, each in order.
    deleted: list[int] = field(default_factory=list)
    learned: Learned | None = None
    discovery: Discovery | None = None
    access: Access | None = None
    governance: Governance | None = None
    uses: list[Use] = field(default_factory=list)
    marks: list[Mark] = field(default_factory=list)
    days: list[tuple[int, Sum]] = field(default_factory=list)
    deeds: list[Deed] = field(default_factory=list)
    forget_before: float | None = None


@dataclass(slots=True)
class JobFilter:
    id: int | None = None
    document: int | None = None
    tenant: str | None = None  # With its descendants.
    states: Collection[State] = ()
    containing: str = ""  # In its name, in any case.


_RECORD = TypeAdapter(WorkloadRecord)
_EVENTS: dict[str, TypeAdapter[Any]] = {t.__name__: TypeAdapter(t) for t in get_args(Event)}
_SINGLETONS: dict[str, TypeAdapter[Any]] = {
    kind.__name__: TypeAdapter(kind)
    for kind in (Configuration, Conditions, Learned, Discovery, Calendar, Access, Governance)
}


class Store:
    """One writer calls `commit`. Any thread may read."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        with self._transaction() as connection:
            migrate(connection)

    def close(self) -> None:
        self._engine.dispose()

    def commit(self, commit: Commit) -> None:
        changes = commit.changes
        calendar = None if changes.calendar is None else Calendar(changes.calendar)
        parts = (changes.configuration, changes.conditions, commit.learned, commit.discovery)
        with self._transaction() as connection:
            for part in filter(None, (*parts, calendar, commit.access, commit.governance)):
                name = type(part).__name__
                connection.execute(singletons.delete().where(singletons.c.name == name))
                body = _SINGLETONS[name].dump_json(part).decode()
                connection.execute(insert(singletons), {"name": name, "body": body})
            _write_documents(connection, commit.submitted)
            _write_records(
                connection, [r for r in changes.workloads if not r.member], commit.submitted
            )
            _write_serving(connection, commit)
            if commit.deleted:
                hide = update(workloads).where(workloads.c.id == bindparam("key"))
                connection.execute(hide, [{"key": id_, "deleted": True} for id_ in commit.deleted])
            if rows := [_event_row(each) for each in commit.events if not isinstance(each, Gauge)]:
                connection.execute(insert(events), rows)
            metering.write_days(connection, commit.days)
            metering.write_metering(connection, commit.uses, commit.marks)
            if commit.deeds:
                connection.execute(insert(audit), [asdict(each) for each in commit.deeds])
            if commit.forget_before is not None:
                _forget(connection, commit.forget_before)

    def snapshot(self) -> Snapshot:
        with self._transaction() as connection:
            records, members = serving.read_services(connection)
        return Snapshot(
            self._singleton(Configuration) or Configuration(),
            self._singleton(Conditions) or Conditions(),
            self._singleton(Learned) or Learned(),
            self.jobs(JobFilter(states=UNFINISHED)) + members,
            records,
            (self._singleton(Calendar) or Calendar([])).events,
        )

    def discovery(self) -> Discovery | None:
        found: Discovery | None = self._singleton(Discovery)
        return found

    def access(self) -> Access:
        return self._singleton(Access) or Access()

    def governance(self) -> Governance:
        return self._singleton(Governance) or Governance()

    def deeds(self, after: int, limit: int) -> list[tuple[int, Deed]]:
        query = select(audit).where(audit.c.id > after).order_by(audit.c.id).limit(limit)
        with self._transaction() as connection:
            return [(id_, Deed(*rest)) for id_, *rest in connection.execute(query)]

    def unfinished_uses(self) -> list[Use]:
        with self._transaction() as connection:
            return metering.read_unfinished(connection)

    def has_used(self, tenant: str) -> bool:
        return bool(self._value(select(uses.c.kind).where(within(uses.c.tenant, tenant)).limit(1)))

    def sums(self, query: Query) -> list[Sum]:
        with self._transaction() as connection:
            return metering.read_sums(connection, query)

    def sum_days(self, before: float) -> list[tuple[int, Sum]]:
        """For a commit's `days`."""
        with self._transaction() as connection:
            return metering.sum_days(connection, before)

    def marks(self, kind: MarkKind, start: float, end: float, tenant: str) -> list[Mark]:
        with self._transaction() as connection:
            return metering.read_marks(connection, kind, start, end, tenant)

    def identity(self) -> str:
        """It tells what this store started on a platform from what another did."""
        return self._first("Identity", token_hex(3))

    def backend(self, chosen: str) -> str:
        """The one that its work runs on, which is the one that it was first used with."""
        return self._first("Backend", chosen)

    def last_id(self) -> int:
        return max(self._value(select(func.max(t.c.id))) or 0 for t in (workloads, services))

    def count_services(self) -> int:
        return self._value(select(func.count()).where(~services.c.finished)) or 0

    def gauges(self, service: int, start: float, end: float) -> list[Gauge]:
        with self._transaction() as connection:
            return serving.read_gauges(connection, service, start, end)

    def peaks(self, service: int, start: float, step: float) -> list[Gauge]:
        """From then on, the most of each figure in each step of time."""
        with self._transaction() as connection:
            return serving.read_peaks(connection, service, start, step)

    def first_measured(self, service: int) -> float | None:
        with self._transaction() as connection:
            return serving.first_measured(connection, service)

    def unfinished_ids(self) -> list[int]:
        with self._transaction() as connection:
            return list(
                connection.scalars(select(workloads.c.id).where(workloads.c.state.in_(UNFINISHED)))
            )

    def count_unfinished(self) -> int:
        return self._value(select(func.count()).where(workloads.c.state.in_(UNFINISHED))) or 0

    def jobs(
        self, wanted: JobFilter, after: int = 0, limit: int | None = None, backwards: bool = False
    ) -> list[WorkloadRecord]:
        column = workloads.c
        query = select(column.document, column.name, column.record).where(~column.deleted)
        query = _stretch(query, column.id, after, backwards).limit(limit)
        if wanted.containing:
            query = query.where(column.name.icontains(wanted.containing, autoescape=True))
        if wanted.id is not None:
            query = query.where(column.id == wanted.id)
        if wanted.document is not None:
            query = query.where(column.document == wanted.document)
        if wanted.tenant is not None:
            query = query.where(within(column.tenant, wanted.tenant))
        if wanted.states:
            query = query.where(column.state.in_(wanted.states))
        with self._transaction() as connection:
            rows = connection.execute(query).all()
            used = documents.c.id.in_(select(query.subquery().c.document))
            bodies = connection.execute(select(documents.c.id, documents.c.body).where(used))
            jobs = {id_: Job.model_validate_json(body) for id_, body in bodies}
        return [_record(jobs[document], name, record) for document, name, record in rows]

    def latest_named(self, name: str, scope: str = "") -> dict[str, JobFilter]:
        """For each tenant that has used the name, its latest job or array of that name."""
        column = workloads.c
        named = or_(column.name == name, column.array_name == name) & within(column.tenant, scope)
        latest = select(func.max(column.id)).where(named, ~column.deleted).group_by(column.tenant)
        query = select(column.tenant, column.id, column.document, column.name)
        with self._transaction() as connection:
            rows = connection.execute(query.where(column.id.in_(latest))).all()
        return {
            tenant: JobFilter(id=id_) if own_name == name else JobFilter(document=document)
            for tenant, id_, document, own_name in rows
        }

    def recent_names(self, count: int, scope: str = "") -> set[str]:
        name = func.coalesce(workloads.c.array_name, workloads.c.name)
        query = select(name).where(~workloads.c.deleted, within(workloads.c.tenant, scope))
        query = query.order_by(workloads.c.id.desc())
        with self._transaction() as connection:
            return set(connection.scalars(query.limit(count)))

    def document_of(self, workload: int) -> Job:
        query = select(documents.c.body).join(workloads).where(workloads.c.id == workload)
        return Job.model_validate_json(self._value(query))

    def environment_of(self, workload: int, revision: int | None = None) -> dict[str, str] | None:
        """A job's, or that of a service's revision."""
        query = select(environments.c.body)
        if revision is None:
            joined = environments.join(documents).join(workloads)
            query = query.select_from(joined).where(workloads.c.id == workload)
        else:
            column = service_environments.c
            query = query.select_from(service_environments.outerjoin(environments))
            query = query.where(column.service == workload, column.revision <= revision)
            query = query.order_by(column.revision.desc()).limit(1)
        body = self._value(query)
        return None if body is None else dict(json.loads(body))

    def story(
        self, workload: int | None, after: int, limit: int, scope: str = "", backwards: bool = False
    ) -> list[tuple[int, Decision | Notice]]:
        """Decisions and notices in order, each with its number: one workload's, or all."""
        column = events.c
        told = column.type.in_([Decision.__name__, Notice.__name__])
        query = select(column.id, column.type, column.body).where(told)
        query = query.where(within(column.tenant, scope))
        if workload is not None:
            query = query.where(column.workload == workload)
        with self._transaction() as connection:
            rows = connection.execute(
                _stretch(query, column.id, after, backwards).limit(limit)
            ).all()
        return [(id_, _EVENTS[type_].validate_json(body)) for id_, type_, body in rows]

    def decisions_between(self, start: float, end: float) -> list[Decision]:
        column, name = events.c, Decision.__name__
        query = select(column.body).where(column.type == name, column.time.between(start, end))
        with self._transaction() as connection:
            return [_EVENTS[name].validate_json(body) for body in connection.scalars(query)]

    def _first(self, name: str, value: str) -> str:
        with self._transaction() as connection:
            body = connection.scalar(select(singletons.c.body).where(singletons.c.name == name))
            if body is None:
                connection.execute(insert(singletons), {"name": name, "body": json.dumps(value)})
        return value if body is None else str(json.loads(body))

    def _singleton(self, kind: type) -> Any:
        body = self._value(select(singletons.c.body).where(singletons.c.name == kind.__name__))
        return None if body is None else _SINGLETONS[kind.__name__].validate_json(body)

    def _value(self, query: Select[Any]) -> Any:
        with self._transaction() as connection:
            return connection.scalar(query)

    @contextmanager
    def _transaction(self) -> Iterator[Connection]:
        try:
            with self._engine.begin() as connection:
                yield connection
        except SQLAlchemyError as error:
            raise StoreError(f"the database failed: {getattr(error, 'orig', error)}") from error


def _stretch(query: Rows, id_: Column[int], after: int, backwards: bool) -> Rows:
    """From the first or the last, unless there is an id to go on from."""
    if after:
        query = query.where(id_ < after if backwards else id_ > after)
    return query.order_by(id_.desc() if backwards else id_)


def _write_documents(connection: Connection, submitted: list[Submitted]) -> None:
    digests = _write_environments(connection, [each.environment for each in submitted])
    rows = [
        {"id": s.ids[0], "kind": s.job.kind, "body": s.job.model_dump_json(), "environment": digest}
        for s, digest in zip(submitted, digests, strict=True)
    ]
    if rows:
        connection.execute(insert(documents), rows)


def _write_serving(connection: Connection, commit: Commit) -> None:
    serving.write_services(connection, commit.changes.services)
    serving.write_members(connection, [each for each in commit.changes.workloads if each.member])
    serving.write_gauges(connection, [each for each in commit.events if isinstance(each, Gauge)])
    for history in commit.history:
        serving.write_history(connection, history)
    digests = _write_environments(connection, [each.environment for each in commit.deployed])
    for each, digest in zip(commit.deployed, digests, strict=True):
        row = {"service": each.service, "revision": each.revision, "environment": digest}
        connection.execute(insert(service_environments), row)


def _write_environments(
    connection: Connection, given: list[dict[str, str] | None]
) -> list[str | None]:
    bodies = [None if each is None else json.dumps(each, sort_keys=True) for each in given]
    digests = {body: hashlib.sha256(body.encode()).hexdigest() for body in bodies if body}
    for body, digest in digests.items():
        if not connection.scalar(select(func.count()).where(environments.c.digest == digest)):
            connection.execute(insert(environments), {"digest": digest, "body": body})
    return [digests[body] if body else None for body in bodies]


def _write_records(
    connection: Connection, records: list[WorkloadRecord], submitted: list[Submitted]
) -> None:
    document_of = {id_: each.ids[0] for each in submitted for id_ in each.ids}
    new: list[dict[str, Any]] = []
    changed: list[dict[str, Any]] = []
    for record in {record.id: record for record in records}.values():
        body = _RECORD.dump_json(record, exclude={"job"}).decode()
        row = {"state": record.state.value, "record": body}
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
        connection.execute(update(workloads).where(workloads.c.id == bindparam("key")), changed)


def _record(document: Job, name: str, body: str) -> WorkloadRecord:
    job = document.model_copy(update={"name": name, "array": None}) if document.array else document
    return _RECORD.validate_python(json.loads(body) | {"job": job})


def _event_row(event: Event) -> dict[str, Any]:
    name = type(event).__name__
    return {
        "time": event.time,
        "type": name,
        "workload": None if isinstance(event, Notice) else event.workload,
        "tenant": _tenant_of(event),
        "body": _EVENTS[name].dump_json(event).decode(),
    }


def _tenant_of(event: Event) -> str | None:
    """A notice that names no tenant is only for those who see the whole cluster."""
    if isinstance(event, Notice):
        return str(event.reason.facts.get("tenant", "")) or None
    return event.tenant if isinstance(event, Decision) else None


def _forget(connection: Connection, before: float) -> None:
    """No bill is made of any of this."""
    # The last event stays, so that no number is given twice.
    last = select(func.max(events.c.id)).scalar_subquery()
    connection.execute(events.delete().where(events.c.time < before, events.c.id < last))
    connection.execute(marks.delete().where(marks.c.time < before))
    serving.thin_gauges(connection, before)
    unfinished = select(workloads.c.document).where(workloads.c.state.in_(UNFINISHED))
    spent = documents.c.environment.is_not(None), documents.c.id.not_in(unfinished)
    connection.execute(update(documents).where(*spent).values(environment=None))
    gone = select(services.c.id).where(services.c.finished)
    connection.execute(
        service_environments.delete().where(service_environments.c.service.in_(gone))
    )
    users = (table.c.environment for table in (documents, service_environments))
    unused = (environments.c.digest.not_in(select(each).where(each.is_not(None))) for each in users)
    connection.execute(environments.delete().where(*unused))
