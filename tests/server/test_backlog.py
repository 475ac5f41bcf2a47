"""Large requests are done in slices, between which others are served, and are done whole."""

import asyncio
import signal
import sqlite3
from contextlib import closing

import pytest

from tests.harness import Nodes, NodeType, Tenant
from tests.live import eventually, pretending, soon
from tests.pretended import Pretended
from tidecell import InputError
from tidecell.messages.inputs import Cancel, SetPaused
from tidecell.server import backlog, batch, writer
from tidecell.server.api import changes
from tidecell.specs import Job
from tidecell.store import JobFilter, Store, sqlite_at

pytestmark = pytest.mark.anyio


class Rig:
    """A writer with a real store, whose long work stands still until the test lets it go on."""

    def __init__(self, folder):
        self.store = Store(sqlite_at(folder / "db"))
        self.writer = writer.Writer(self.store, Pretended().connect, lambda _: None)

    def apply(self, *documents):
        return asyncio.ensure_future(changes.apply(self.writer, documents, {"KEPT": "yes"}))

    def perform(self, step):
        return self.writer.perform(step)

    async def go_on(self, *requests):
        writer._REST_FOR = self.writer._rest_until = 0
        self.writer.wake()
        return await asyncio.gather(*requests, return_exceptions=True)

    def records(self):
        return {record.job.name: record for record in self.store.jobs(JobFilter())}


def job(name, **fields):
    return Job(name=name, command="x", resources={"gpu": 1}, **fields)


@pytest.fixture
async def rig(tmp_path, monkeypatch):
    monkeypatch.setattr(backlog, "SLICE", 3)
    monkeypatch.setattr(batch, "REBUILT_AT_ONCE", 0)
    monkeypatch.setattr(writer, "_WORK_FOR", 0)
    monkeypatch.setattr(writer, "_REST_FOR", 3600)
    rig = Rig(tmp_path)
    running = asyncio.create_task(rig.writer.run())
    await rig.apply(NodeType(name="n", cpu=8, memory="8Gi", gpu=1), Nodes(names="n1"))
    yield rig
    running.cancel()
    rig.store.close()


async def test_others_are_served_while_an_array_comes_in(rig):
    array = rig.apply(job("big", array=8))
    await soon(lambda: "big-0" in rig.records())
    assert (await rig.apply(job("small"))).documents[0].id == 9
    assert not array.done()
    await rig.go_on(array)
    assert list(rig.records()) == [*(f"big-{index}" for index in range(8)), "small"]


async def test_a_request_that_touches_the_array_sees_all_of_it(rig):
    await rig.apply(Tenant(name="default", max_queued=10))
    array = rig.apply(job("big", array=8))
    await soon(lambda: "big-0" in rig.records())
    others = job("big-7"), job("sum", after="big"), job("more", array=3), job("big", array=8)
    _, twin, _, more, again = await rig.go_on(array, *await _sent(rig, others))
    assert "already has an unfinished job named big-7" in str(twin)
    assert rig.records()["sum"].after == tuple(range(1, 9))
    assert "holds at most 10 jobs" in str(more)
    assert again.documents[0].result == "unchanged"


@pytest.mark.parametrize("name", ["big-7", "sum"])
async def test_a_name_or_a_dependency_alone_makes_a_request_wait(rig, name):
    array = rig.apply(job("big", array=8))
    await soon(lambda: "big-0" in rig.records())
    await rig.go_on(array, *await _sent(rig, [job(name, after="big" if name == "sum" else ())]))
    last = rig.records()[name]
    assert (last.array, len(last.after)) == (("big", 0) if name == "big-7" else (None, 8))


async def _sent(rig, jobs):
    requests = [rig.apply(each) for each in jobs]
    await asyncio.sleep(0)
    await rig.writer.perform(lambda _: None, leads=True)
    return requests


async def test_a_dependency_that_ends_meanwhile_ends_the_rest_too(rig):
    await rig.apply(job("first"))
    request = rig.apply(job("big", array=8, after="first"), job("sum", after="big"))
    await soon(lambda: "big-0" in rig.records())
    await rig.perform(lambda batch: batch.accept(Cancel(1)))
    await soon(lambda: rig.records()["first"].state == "cancelled")
    await rig.go_on(request)
    _, *rest = rig.records().values()
    assert [(r.state, r.reason.code) for r in rest] == [("cancelled", "dependency_failed")] * 9


async def test_a_large_array_is_deleted_in_slices_and_nothing_else_with_it(rig):
    array = job("big", array=20)
    await rig.go_on(rig.apply(job("before"), array, job("after")))
    writer._REST_FOR = 3600
    await rig.perform(lambda batch: backlog.delete(batch, list(range(2, 22)), array))
    rig.writer._rest_until = 0
    await soon(lambda: len(rig.records()) == 7)
    await rig.go_on(rig.writer.cleared())
    assert list(rig.records()) == ["before", "after"]


async def test_the_many_jobs_that_run_after_a_cancelled_one_end_in_slices(rig):
    first = job("first")
    chain = first, job("big", array=8, after="first"), job("sum", after="big"), job("other")
    await rig.go_on(rig.apply(*chain))
    writer._REST_FOR = 3600
    ids = {name: record.id for name, record in rig.records().items()}
    own = range(ids["first"], ids["first"] + 1)
    assert await rig.perform(lambda batch: backlog.cancel(batch, own, first)) == [*own]
    await soon(lambda: rig.records()["sum"].state == "cancelled")
    assert rig.records()["big-0"].state == "waiting"
    await rig.go_on(rig.writer.cleared(own))
    causes = {name: each.reason and each.reason.message for name, each in rig.records().items()}
    assert (causes.pop("first"), causes.pop("other")) == ("it was cancelled", None)
    assert set(causes.values()) == {"it runs after first, which was cancelled"}


async def test_housekeeping_keeps_the_environment_of_jobs_that_are_yet_to_come(rig):
    request = rig.apply(job("a", array=4), job("b"))
    await soon(lambda: "a-0" in rig.records())
    await rig.perform(lambda batch: setattr(batch.commit, "forget_before", 0.0))
    await rig.go_on(request)
    assert rig.store.environment_of(5) == {"KEPT": "yes"}


async def test_jobs_come_and_go_while_a_configuration_is_applied(rig):
    await rig.apply(job("runs"), job("waits"))
    tenant = rig.apply(Tenant(name="default"))
    await soon(lambda: rig.writer._rebuild)
    pause = rig.perform(lambda batch: batch.accept(SetPaused(True)))
    await rig.apply(job("late"))
    await rig.perform(lambda batch: [batch.accept(Cancel(id_)) for id_ in (1, 2)])
    assert [tenant.done(), pause.done()] == [False, False]
    await rig.go_on(tenant, pause)
    await soon(lambda: rig.records()["late"].state == "running")
    stored = rig.store.snapshot()
    assert (len(stored.configuration.tenants), stored.conditions.paused) == (1, True)
    assert stored.workloads == rig.writer.core.snapshot().workloads


async def test_scheduling_goes_on_after_a_configuration_is_refused(rig):
    await rig.apply(job("runs"), job("waits"))
    greedy = rig.apply(Tenant(name="a", guarantee={"cell": "node", "count": 2}))
    assert isinstance((await rig.go_on(greedy))[0], InputError)
    await rig.perform(lambda batch: batch.accept(Cancel(1)))
    await soon(lambda: rig.records()["waits"].state == "running")


def test_a_server_that_is_killed_part_way_finishes_the_request_when_it_is_back(tmp_path):
    def sql(statement):
        with closing(sqlite3.connect(live.state / "tidecell.db", timeout=60)) as connection:
            return connection.execute(statement).fetchall()

    def counts():
        return dict(sql("SELECT state, count(*) FROM workloads GROUP BY state"))

    def killed_part_way(change, path, **request):
        """The database refuses the slice with job 700, so the server can get no further."""
        refusal = "BEGIN SELECT RAISE(ABORT, 'full'); END"
        sql(f"CREATE TRIGGER f BEFORE {change} ON workloads WHEN new.id = 700 {refusal}")
        assert "it may have been done" in live.http("POST", path, **request).text
        live.down(signal.SIGKILL)
        found = counts()
        sql("DROP TRIGGER f")
        live.start()
        return found

    with closing(pretending(tmp_path)) as live:
        live.start().apply(
            "{kind: NodeType, name: n, cpu: 8, memory: 8Gi, gpu: 1}\n---\n{kind: Nodes, names: n1}"
        )
        array = {"job": {"name": "big", "command": "x", "array": 1400, "resources": {"gpu": 1}}}
        headers = {"Authorization": f"Bearer {(live.state / 'token').read_text().strip()}"}
        request = {"json": array, "headers": headers | {"Idempotency-Key": "once"}}
        assert sum(killed_part_way("INSERT", "/v1/jobs", **request).values()) == 500
        assert sum(counts().values()) == 1400
        assert live.http("POST", "/v1/jobs", **request).json()["documents"][0]["id"] == 1
        assert killed_part_way("UPDATE", "/v1/jobs/big/cancel")["cancelled"] == 500
        eventually(lambda: counts() == {"cancelled": 1400})
        assert live.submit("next") == 1401


async def test_what_runs_after_any_end_outlives_a_dependency_that_ends_meanwhile(rig):
    await rig.apply(job("first"))
    request = rig.apply(job("big", array=8, after_failure="first"), job("sum", after_any="big"))
    await soon(lambda: "big-0" in rig.records())
    await rig.perform(lambda batch: batch.accept(Cancel(1)))
    await soon(lambda: rig.records()["first"].state == "cancelled")
    await rig.go_on(request)
    assert [r.job.name for r in rig.records().values() if r.outcome] == ["first"]
    await rig.perform(lambda batch: backlog.cancel(batch, range(2, 10), job("big", array=8)))
    await soon(lambda: not (rig.writer.backlog or rig.records()["sum"].after))
    assert not rig.records()["sum"].outcome
