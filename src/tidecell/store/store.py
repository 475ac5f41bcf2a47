"""The one way into the database: a transaction for each batch, and one for each question."""

from collections.abc import Callable
from pathlib import Path
from secrets import token_hex
from typing import Concatenate, ParamSpec, TypeVar

from sqlalchemy import Connection, Engine, func, select

from tidecell.messages.access import Access
from tidecell.messages.events import Gauge
from tidecell.messages.governance import Governance
from tidecell.messages.records import Conditions, Learned, Snapshot
from tidecell.specs import Configuration
from tidecell.store import (
    answers,
    environments,
    events,
    histories,
    jobs,
    listings,
    metering,
    notices,
    schema,
    services,
    sessions,
    singletons,
    summaries,
)
from tidecell.store.commits import Backlog, ClockSetting, Commit, Discovery, Owed, Startup
from tidecell.store.database import is_shared, reading, writing
from tidecell.store.jobs import JobFilter
from tidecell.store.lease import Lease
from tidecell.store.migrating import migrate, take_turn
from tidecell.store.progress import Progress, noted_in, read_commits
from tidecell.store.rows import UNFINISHED

P = ParamSpec("P")
T = TypeVar("T")


def _reading(
    query: Callable[Concatenate[Connection, P], T],
) -> Callable[Concatenate["Store", P], T]:
    """Makes a method of a query. It runs in a transaction of its own."""
    return lambda store, /, *args, **kwargs: store._read(query, *args, **kwargs)


class Store:
    """One writer calls `commit`. Any thread may read."""

    answer = _reading(answers.read_answer)
    unfinished_ids = _reading(jobs.read_unfinished_ids)
    count_unfinished = _reading(jobs.count_unfinished)
    latest_named = _reading(jobs.latest_named)
    recent_names = _reading(jobs.recent_names)
    document_of = _reading(jobs.read_document)
    ids_of = _reading(jobs.read_ids)
    listed = _reading(listings.read_listed)
    summarise = _reading(summaries.read_summaries)
    outcomes = _reading(jobs.read_outcomes)
    record_of = _reading(jobs.read_record)
    find_unfinished = _reading(jobs.find_unfinished)
    documents_between = _reading(jobs.read_documents_between)
    documents_named = _reading(jobs.read_documents_named)
    environment_of = _reading(environments.read_environment)
    count_services = _reading(services.count_services)
    gauges = _reading(services.read_gauges)
    peaks = _reading(services.read_peaks)
    first_measured = _reading(services.first_measured)
    story = _reading(events.read_story)
    latest_decisions = _reading(events.read_latest)
    decisions_between = _reading(events.read_decisions)
    last_event_time = _reading(events.last_event_time)
    deeds = _reading(events.read_deeds)
    unfinished_uses = _reading(metering.read_unfinished)
    has_used = _reading(metering.has_used)
    sums = _reading(metering.read_sums)
    means = _reading(metering.read_means)
    noticed_channels = _reading(notices.read_channels)
    topics = _reading(notices.read_topics)
    sum_days = _reading(metering.sum_days)
    marks = _reading(metering.read_marks)
    # These two come last, since they hide the modules of the same names.
    sessions = _reading(sessions.read_sessions)
    jobs = _reading(jobs.read_jobs)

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
        return self._read(singletons.read_singleton, Discovery)

    def access(self) -> Access:
        return self._read(singletons.read_singleton, Access) or Access()

    def governance(self) -> Governance:
        return self._read(singletons.read_singleton, Governance) or Governance()

    def clock(self) -> ClockSetting | None:
        return self._read(singletons.read_singleton, ClockSetting)

    def startup(self) -> Startup:
        return self._read(singletons.read_singleton, Startup) or Startup()

    def backlog(self) -> Backlog | None:
        return self._read(_backlog)

    def identity(self) -> str:
        """It tells what this store started on a platform from what another did."""
        return self._first("Identity", token_hex(3))

    def backend(self, chosen: str) -> str:
        """The one that its work runs on, which is the one that it was first used with."""
        return self._first("Backend", chosen)

    def job_key(self) -> str:
        """The secret that signs jobs' own tokens, which so outlast a restart or a takeover."""
        return self._first("JobKey", token_hex(32))

    def last_id(self) -> int:
        return self._read(last_id)

    def spend_ids(self, through: int) -> None:
        """No new workload gets one of these."""
        if through > self.last_id():
            with writing(self._engine) as connection:
                singletons.write_singletons(connection, singletons.SpentIds(through))

    def _first(self, name: str, word: str) -> str:
        with writing(self._engine) as connection:
            take_turn(connection)
            return singletons.first_word(connection, name, word)

    def _read(
        self, query: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        with reading(self._engine) as connection:
            return query(connection, *args, **kwargs)


def last_id(connection: Connection) -> int:
    spent = singletons.read_singleton(connection, singletons.SpentIds)
    tables = schema.workloads, schema.services
    given = (connection.scalar(select(func.max(table.c.id))) or 0 for table in tables)
    backlog = _backlog(connection)
    return max(spent.last if spent else 0, backlog.last if backlog else 0, *given)


def _backlog(connection: Connection) -> Backlog | None:
    return (singletons.read_singleton(connection, Owed) or Owed()).backlog


def _write(connection: Connection, commit: Commit) -> None:
    changes = commit.changes
    singletons.write_singletons(
        connection,
        changes.configuration,
        changes.conditions,
        None if changes.calendar is None else singletons.Calendar(changes.calendar),
        *(commit.learned, commit.discovery, commit.access, commit.governance, commit.clock),
        *(commit.startup, commit.owed),
    )
    histories.write_histories(connection, changes.histories)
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
    environments.renew_environments(connection, commit.environments)
    events.write_events(connection, commit.events)
    notices.write_notices(connection, changes.workloads, commit.events)
    notices.remove_sent(connection, commit.sent)
    events.write_deeds(connection, commit.deeds)
    metering.write_days(connection, commit.days)
    metering.write_metering(connection, commit.uses, commit.marks)
    if commit.forget_before is not None:  # No bill is made of any of this.
        events.forget_events(connection, commit.forget_before)
        notices.forget_notices(connection, commit.forget_before)
        metering.forget_marks(connection, commit.forget_before)
        services.thin_gauges(connection, commit.forget_before)
        if not _backlog(connection):  # Its jobs have no rows yet to show what they need.
            environments.forget_environments(connection)
        answers.forget_answers(connection)


def _snapshot(connection: Connection) -> Snapshot:
    records, members = services.read_services(connection)
    return Snapshot(
        singletons.read_singleton(connection, Configuration) or Configuration(),
        singletons.read_singleton(connection, Conditions) or Conditions(),
        singletons.read_singleton(connection, Learned) or Learned(),
        jobs.read_jobs(connection, JobFilter(states=UNFINISHED)) + members,
        records,
        (
            singletons.read_singleton(connection, singletons.Calendar) or singletons.Calendar([])
        ).events,
        histories.read_histories(connection),
    )
