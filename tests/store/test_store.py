import json
from dataclasses import replace

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import MetaData, event
from sqlalchemy.schema import CreateColumn

from tests.harness import Dataset, World, nodes, owns
from tidecell.messages.access import Deed
from tidecell.messages.events import Decision, Gauge, Notice
from tidecell.messages.metering import Mark
from tidecell.messages.reasons import Reason
from tidecell.messages.records import Changes, WorkloadRecord
from tidecell.messages.states import State
from tidecell.specs import InputError, Job
from tidecell.store import Commit, JobFilter, Store, StoreError, Submitted
from tidecell.store.migrating import LATEST, migrate, run_migrations, schema_of
from tidecell.store.schema import metadata


def submitting(job, first, environment=None):
    members = job.members()
    records = [
        WorkloadRecord(first + i, member, "default", 0.0, array=job.array and job.name)
        for i, (_, member) in enumerate(members)
    ]
    submitted = Submitted(job, range(first, first + len(members)), environment)
    return Commit(Changes(records), submitted=[submitted])


def test_the_migrations_build_the_schema_that_the_code_uses(engine):
    with engine.begin() as connection:
        run_migrations(connection, "head")
        assert compare_metadata(MigrationContext.configure(connection), metadata) == []
        assert schema_of(connection) == LATEST


def test_a_new_database_has_what_the_migrations_would_make(engine):
    def contents(connection):
        found = MetaData()
        found.reflect(connection)
        return {
            name: (
                sorted(str(CreateColumn(each).compile(connection)) for each in table.c),
                sorted(str(each.name) for each in (*table.constraints, *table.indexes)),
                [dict(row) for row in connection.execute(table.select()).mappings()],
            )
            for name, table in found.tables.items()
        }

    with engine.connect() as connection:
        connection.begin()  # Or Alembic would commit.
        run_migrations(connection, "head")
        migrated = contents(connection)
        connection.rollback()
        assert contents(connection) == {}
        migrate(connection)
        assert contents(connection) == migrated


def test_a_newer_schema_is_refused(engine):
    Store(engine)
    with engine.begin() as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '999'")
    with pytest.raises(InputError, match="newer Tidecell"):
        Store(engine)


def test_a_busy_cluster_comes_back_exactly(engine):
    data = Dataset(name="d", size="3GB")
    world = World(
        nodes(2, 4), owns("a", 1), owns("b", 1, limit={"gpu": 6}), data, prompt_exits=False
    )
    world.submit("wide", tenant="a", gpu=1, replicas="2..8", env={"K": {"file": "k"}})
    world.submit("owner", tenant="b", gpu=0.5, memory="1GB", time_limit="1h", datasets="d")
    world.submit("later", tenant="b", after="owner", roles={"x": {"command": ["a", "b"]}})
    world.break_node("n1", 0)
    snapshot, store = world.core.snapshot(), Store(engine)
    submitted = [Submitted(r.job, range(r.id, r.id + 1), None) for r in snapshot.workloads]
    changes = Changes(snapshot.workloads, snapshot.configuration, snapshot.conditions)
    changes.histories = {"n1": snapshot.histories["n1"], "gone": None}
    store.commit(Commit(changes, world.events, submitted, learned=snapshot.learned))
    assert Store(engine).snapshot() == snapshot
    told = [event for event in world.events if isinstance(event, Decision | Notice)]
    assert [event for _, event in store.story(None, 0, 1000)] == told


def test_a_record_is_stored_without_its_defaults_but_with_a_key_changed_back_to_one(engine):
    store, commit = Store(engine), submitting(Job(name="a", priority="P1"), 1)
    store.commit(commit)
    with engine.connect() as connection:
        body = connection.exec_driver_sql("SELECT record FROM workloads").scalar()
    assert json.loads(body) == {"id": 1, "pool": "default", "submitted_at": 0.0}
    [record] = commit.changes.workloads
    changed = replace(record, job=Job(name="a"), changed=("priority",), exit_code=0)
    store.commit(Commit(Changes([changed])))
    assert store.record_of(1) == changed


def test_an_unfinished_job_is_found_by_what_it_says_in_any_order(engine):
    store, env = Store(engine), {"A": "1", "B": "2"}
    same, array = Job(name="same", env=env), Job(name="array", array=2)
    for first, job in ((1, same), (2, Job(name="other")), (3, array)):
        store.commit(submitting(job, first))
    reordered = Job(name="same", env=dict(reversed(env.items())))
    unlike = Job(name="other", retries=1), Job(name="other", tenant="b"), Job(name="array-0")
    assert store.find_unfinished([reordered, array, *unlike]) == {1: same, 3: array}


def test_a_commit_that_fails_part_way_leaves_nothing(engine):
    store, commit = Store(engine), submitting(Job(name="a"), 1)
    store.commit(commit)
    clash = submitting(Job(name="b"), 2, {"SECRET": "hunter2"})
    clash.changes.workloads[0] = replace(clash.changes.workloads[0], id=1)
    clash.submitted.append(Submitted(Job(name="c"), range(1, 2), None))
    with pytest.raises(StoreError) as failure:
        store.commit(clash)
    assert "hunter2" not in str(failure.value)
    with engine.connect() as connection:
        assert connection.exec_driver_sql("SELECT count(*) FROM environments").scalar() == 0
    assert [record.job.name for record in store.jobs(JobFilter())] == ["a"]


def test_an_environment_is_kept_once_for_all_who_share_it(engine):
    store, environment = Store(engine), {"LATIN": "caf\udce9"}
    store.commit(submitting(Job(name="a", array=50), 1, environment))
    store.commit(submitting(Job(name="b"), 51, environment))
    assert store.environment_of(37) == store.environment_of(51) == environment
    assert store.jobs(JobFilter(id=37))[0].job == Job(name="a-36")
    with engine.connect() as connection:
        assert connection.exec_driver_sql("SELECT count(*) FROM environments").scalar() == 1


def test_a_job_that_failed_keeps_its_environment_for_as_long_as_its_story(engine):
    store, failed = Store(engine), submitting(Job(name="a"), 1, {"KEPT": "1"})
    failed.changes.workloads[0].state = State.FAILED
    failed.events += [Decision(100, 1, "a", "default", "finished"), Notice(900, Reason("x", ""))]
    store.commit(failed)
    for before, environment in ((50, {"KEPT": "1"}), (150, None)):
        store.commit(Commit(forget_before=before))
        assert store.environment_of(1) == environment


def test_the_id_of_a_deleted_job_is_not_used_again(engine):
    store = Store(engine)
    store.commit(submitting(Job(name="a"), 1))
    store.commit(Commit(deleted=[1]))
    assert (store.jobs(JobFilter()), store.latest_named("a"), store.last_id()) == ([], {}, 1)


def test_a_tenant_filter_takes_descendants_and_no_lookalikes(engine):
    store = Store(engine)
    for id_, tenant in enumerate(["a_b", "a_b/c", "a_bc", "axb/c", "A_B/c"], 1):
        store.commit(submitting(Job(name="j", tenant=tenant), id_))
    assert [record.id for record in store.jobs(JobFilter(tenant="a_b"))] == [1, 2]


@pytest.mark.parametrize("odd", ["a\0b", "\udce9", "%", "\\"])
def test_any_text_or_number_can_be_asked_for_and_audited(engine, odd):
    store = Store(engine)
    store.commit(submitting(Job(name="Ab"), 1))
    store.commit(Commit(deeds=[Deed(0.0, odd, odd, odd, odd)]))
    assert len(store.deeds(0, 9)) == 1
    for wanted in (JobFilter(tenant=odd), JobFilter(containing=odd), JobFilter(id=10**30)):
        assert store.jobs(wanted) == []
    assert not any((store.latest_named(odd, odd), store.has_used(odd), store.story(1, 0, 9, odd)))
    assert store.jobs(JobFilter(containing="aB"), after=2**53, backwards=True)[0].id == 1


def test_a_read_of_several_statements_sees_one_moment(engine):
    store, finished = Store(engine), submitting(Job(name="a"), 1)
    store.commit(finished)
    finished.changes.workloads[0].state = State.SUCCEEDED
    pending = [Commit(finished.changes)]

    @event.listens_for(engine, "after_cursor_execute")
    def finish_it_meanwhile(_connection, _cursor, statement, *_):
        if "FROM workloads" in statement and pending:
            store.commit(pending.pop())

    waiting = JobFilter(states=[State.WAITING])
    assert [record.job.name for record in store.jobs(waiting)] == ["a"]
    assert store.jobs(waiting) == []


def gauge(time, load):
    return Gauge(time, 7, load, None, None, None, 2**40, 0, 1, 1)


def test_peaks_are_of_whole_steps(engine):
    store = Store(engine)
    store.commit(Commit(events=[gauge(t, load) for t, load in [(5, 1), (59, 9), (60, 2), (99, 3)]]))
    peaks = store.peaks(7, 10, 60)
    assert [(each.time, each.load, each.wanted) for each in peaks] == [
        (5, 9, 2**40),
        (60, 3, 2**40),
    ]


def test_forgetting_keeps_what_is_recent_or_needed_and_each_hours_peak(engine):
    store, done = Store(engine), submitting(Job(name="done"), 1, {"OLD": "1"})
    done.changes.workloads[0].state = State.SUCCEEDED
    store.commit(done)
    store.commit(submitting(Job(name="waits"), 2, {"NEEDED": "1"}))
    loads = [(100, 1), (3500, 5), (3700, 4), (7100, 2), (9000, 1), (9001, 2)]
    notices = [Notice(time, Reason("said", "")) for time in (1, 9000)]
    marks = [Mark(time, "wait", "a", "P2", 1) for time in (1, 9000)]
    store.commit(Commit(events=[*(gauge(*each) for each in loads), *notices], marks=marks))
    store.commit(Commit(forget_before=8000))
    assert [each.time for each in store.gauges(7, 0, 10**4)] == [3500, 3700, 9000, 9001]
    assert [notice for _, notice in store.story(None, 0, 9)] == notices[1:]
    assert store.marks("wait", 0, 10**4, "") == marks[1:]
    assert [store.environment_of(id_) for id_ in (1, 2)] == [None, {"NEEDED": "1"}]
    with engine.connect() as connection:
        assert connection.exec_driver_sql("SELECT count(*) FROM environments").scalar() == 1
