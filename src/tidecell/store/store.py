"""The one door to the database: a transaction for each batch, and one for each question."""

from collections.abc import Callable
from pathlib import Path
from secrets import token_hex
from typing import Concatenate, ParamSpec, TypeVar

from sqlalchemy import Connection, Engine, func, select

from tidecell.messages.access import Access, Deed
from tidecell.messages.events import Decision, Gauge, Notice
from tidecell.messages.governance import Governance
from tidecell.messages.metering import Mark, MarkKind, Query, Sum, Use
from tidecell.messages.records import Conditions, Learned, Snapshot, WorkloadRecord
from tidecell.specs import Configuration, Job
from tidecell.store import answers, environments, events, jobs, metering, schema, services, sessions
from tidecell.store.commits import Answer, ClockSetting, Commit, Discovery, Session, Startup
from tidecell.store.database import is_shared, reading, writing
from tidecell.store.jobs import JobFilter
from tidecell.store.lease import Lease
from tidecell.store.migrating import migrate, take_turn
from tidecell.store.progress import Progress, noted_in, read_commits
from tidecell.store.rows import UNFINISHED
from tidecell.store.singletons import (
    Calendar,
    SpentIds,
    first_word,
    read_singleton,
    write_singletons,
)

P = ParamSpec("P")
T = TypeVar("T")


class Store:
    """One writer calls `commit`. Any thread may read."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.lease = Lease(engine) if is_shared(engine) else None
        self._progress: Progress | None = None
        self.migrate()

    def note_progress_in(self, folder: Path) -> None:
        """From here on the folder records each commit, so that an older database is noticed."""
        # A standby's folder may know of commits that the database lost while it waited.
        _, noted = noted_in(folder) or ("", 0)
        self._progress = Progress(folder, self.identity(), max(noted, self._read(read_commits)))

    def migrate(self) -> None:
        with writing(self._engine) as connection:
            migrate(connection)

    def close(self) -> None:
        self._engine.dispose()

    def commit(self, commit: Commit) -> None:
        with writing(self._engine) as connection:
            if self.lease:
                self.lease.fence(connection)
            if self._progress:
                self._progress.count(connection)
            _write(connection, commit)
        if self._progress:
            self._progress.committed()

    def snapshot(self) -> Snapshot:
        if self.lease and self.lease.term:
            self.lease.await_own_commits()
        if self._progress:
            self._read(self._progress.check)
        return self._read(_snapshot)

    def discovery(self) -> Discovery | None:
        return self._read(read_singleton, Discovery)

    def access(self) -> Access:
        return self._read(read_singleton, Access) or Access()

    def governance(self) -> Governance:
        return self._read(read_singleton, Governance) or Governance()

    def clock(self) -> ClockSetting | None:
        return self._read(read_singleton, ClockSetting)

    def startup(self) -> Startup:
        return self._read(read_singleton, Startup) or Startup()

    def answer(self, user: str, key: str) -> Answer | None:
        return self._read(answers.read_answer, user, key)

    def sessions(self) -> list[Session]:
        return self._read(sessions.read_sessions)

    def identity(self) -> str:
        """It tells what this store started on a platform from what another did."""
        return self._first("Identity", token_hex(3))

    def backend(self, chosen: str) -> str:
        """The one that its work runs on, which is the one that it was first used with."""
        return self._first("Backend", chosen)

    def last_id(self) -> int:
        return self._read(last_id)

    def spend_ids(self, through: int) -> None:
        """No new workload gets one of these."""
        if through > self.last_id():
            with writing(self._engine) as connection:
                write_singletons(connection, SpentIds(through))

    def jobs(
        self, wanted: JobFilter, after: int = 0, limit: int | None = None, backwards: bool = False
    ) -> list[WorkloadRecord]:
        return self._read(jobs.read_jobs, wanted, after, limit, backwards)

    def unfinished_ids(self) -> list[int]:
        return self._read(jobs.read_unfinished_ids)

    def count_unfinished(self) -> int:
        return self._read(jobs.count_unfinished)

    def latest_named(self, name: str, scope: str = "") -> dict[str, JobFilter]:
        """For each tenant that has used the name, its latest job or array of that name."""
        return self._read(jobs.latest_named, name, scope)

    def recent_names(self, count: int, scope: str = "") -> set[str]:
        return self._read(jobs.recent_names, count, scope)

    def document_of(self, workload: int) -> Job:
        return self._read(jobs.read_document, workload)

    def documents_named(self, tenant: str, name: str, through: int) -> dict[int, Job]:
        """By their first ids, up to that one. Those of deleted jobs are among them."""
        return self._read(jobs.read_documents_named, tenant, name, through)

    def environment_of(self, workload: int, revision: int | None = None) -> dict[str, str] | None:
        """A job's, or that of a service's revision."""
        return self._read(environments.read_environment, workload, revision)

    def count_services(self) -> int:
        return self._read(services.count_services)

    def gauges(self, service: int, start: float, end: float) -> list[Gauge]:
        return self._read(services.read_gauges, service, start, end)

    def peaks(self, service: int, start: float, step: float) -> list[Gauge]:
        """From then on, the most of each figure in each step of time."""
        return self._read(services.read_peaks, service, start, step)

    def first_measured(self, service: int) -> float | None:
        return self._read(services.first_measured, service)

    def story(
        self, workload: int | None, after: int, limit: int, scope: str = "", backwards: bool = False
    ) -> list[tuple[int, Decision | Notice]]:
        """Decisions and notices in order, each with its number: one workload's, or all."""
        return self._read(events.read_story, workload, after, limit, scope, backwards)

    def decisions_between(self, start: float, end: float) -> list[Decision]:
        return self._read(events.read_decisions, start, end)

    def last_event_time(self) -> float | None:
        return self._read(events.last_event_time)

    def deeds(self, after: int, limit: int) -> list[tuple[int, Deed]]:
        return self._read(events.read_deeds, after, limit)

    def unfinished_uses(self) -> list[Use]:
        return self._read(metering.read_unfinished)

    def has_used(self, tenant: str) -> bool:
        return self._read(metering.has_used, tenant)

    def sums(self, query: Query) -> list[Sum]:
        return self._read(metering.read_sums, query)

    def sum_days(self, before: float) -> list[tuple[int, Sum]]:
        """For a commit's `days`."""
        return self._read(metering.sum_days, before)

    def marks(self, kind: MarkKind, start: float, end: float, tenant: str) -> list[Mark]:
        return self._read(metering.read_marks, kind, start, end, tenant)

    def _first(self, name: str, word: str) -> str:
        with writing(self._engine) as connection:
            take_turn(connection)
            return first_word(connection, name, word)

    def _read(
        self, query: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        with reading(self._engine) as connection:
            return query(connection, *args, **kwargs)


def last_id(connection: Connection) -> int:
    spent = read_singleton(connection, SpentIds)
    tables = schema.workloads, schema.services
    given = (connection.scalar(select(func.max(table.c.id))) or 0 for table in tables)
    return max(spent.last if spent else 0, *given)


def _write(connection: Connection, commit: Commit) -> None:
    changes = commit.changes
    write_singletons(
        connection,
        changes.configuration,
        changes.conditions,
        None if changes.calendar is None else Calendar(changes.calendar),
        *(commit.learned, commit.discovery, commit.access, commit.governance, commit.clock),
        commit.startup,
    )
    answers.write_answers(connection, commit.answers)
    sessions.write_sessions(connection, commit.sessions_begun, commit.sessions_ended)
    jobs.write_jobs(connection, commit.submitted, [r for r in changes.workloads if not r.member])
    jobs.hide_jobs(connection, commit.deleted)
    services.write_services(connection, changes.services)
    services.write_members(connection, [each for each in changes.workloads if each.member])
    services.write_gauges(connection, [each for each in commit.events if isinstance(each, Gauge)])
    for history in commit.history:
        services.write_history(connection, history)
    environments.write_deployed(connection, commit.deployed)
    events.write_events(connection, commit.events)
    events.write_deeds(connection, commit.deeds)
    metering.write_days(connection, commit.days)
    metering.write_metering(connection, commit.uses, commit.marks)
    if commit.forget_before is not None:  # No bill is made of any of this.
        events.forget_events(connection, commit.forget_before)
        metering.forget_marks(connection, commit.forget_before)
        services.thin_gauges(connection, commit.forget_before)
        environments.forget_environments(connection)
        answers.forget_answers(connection)


def _snapshot(connection: Connection) -> Snapshot:
    records, members = services.read_services(connection)
    return Snapshot(
        read_singleton(connection, Configuration) or Configuration(),
        read_singleton(connection, Conditions) or Conditions(),
        read_singleton(connection, Learned) or Learned(),
        jobs.read_jobs(connection, JobFilter(states=UNFINISHED)) + members,
        records,
        (read_singleton(connection, Calendar) or Calendar([])).events,
    )
