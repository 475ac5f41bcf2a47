import asyncio
import os
import sqlite3
from collections import Counter
from contextlib import closing

import pytest

from tests.live import is_gone, kill_replicas, pid_in, soon, until_exists
from tidecell.backends.local import LocalBackend
from tidecell.messages.actions import Launch
from tidecell.messages.events import StayEnded
from tidecell.messages.inputs import Apply, Exited
from tidecell.node.gpus import pretend_gpus
from tidecell.server import writer
from tidecell.server.api import changes
from tidecell.server.discovery import adopt_hardware
from tidecell.specs import InputError, Job, Tenant
from tidecell.store import JobFilter, Store, sqlite_at

pytestmark = pytest.mark.anyio


class Rig:
    """A writer with a real store and real processes, whose notices a test can drop."""

    def __init__(self, folder):
        self.folder, self.events, self.exits_to_drop = folder, [], 0
        self.store = Store(sqlite_at(folder / "db"))

    async def start(self):
        self.writer = writer.Writer(self.store, self._connect, self.events.extend)
        self._task = asyncio.create_task(self.writer.run())
        hardware, stored = self.writer.backend.hardware, self.store.discovery()
        await self.writer.perform(lambda batch: adopt_hardware(batch, hardware, (), stored))

    def stop(self):
        self._task.cancel()
        self.writer.backend.close()

    def _connect(self, tell):
        def unreliably(message):
            if isinstance(message, Exited) and self.exits_to_drop:
                self.exits_to_drop -= 1
            else:
                tell(message)

        return LocalBackend(self.folder, pretend_gpus(1), unreliably)

    async def submit(self, name, command, **fields):
        job = Job(name=name, command=command, workdir=str(self.folder), **fields)
        return (await changes.submit(self.writer, job, dict(os.environ), False)).documents[0].id

    def sql(self, statement):
        with closing(sqlite3.connect(self.folder / "db")) as connection:
            connection.execute(statement)

    def break_commits(self):
        self.sql("CREATE TRIGGER f BEFORE INSERT ON events BEGIN SELECT RAISE(ABORT, 'full'); END")

    def states(self):
        return {record.job.name: record.state for record in self.store.jobs(JobFilter())}


@pytest.fixture
async def rig(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "RECONCILE_EVERY", 0.05)
    monkeypatch.setattr(writer, "RETRY_AFTER", 0.05)
    rig = Rig(tmp_path)
    await rig.start()
    yield rig
    rig.stop()
    rig.store.close()
    kill_replicas(tmp_path)


async def test_a_failed_commit_acknowledges_nothing_and_launches_nothing(rig):
    rig.break_commits()
    with pytest.raises(writer.UnavailableError, match="full"):
        await rig.submit("job", "echo refused >> ran")
    rig.sql("DROP TRIGGER f")
    assert await rig.submit("job", "echo accepted >> ran") == 1
    await soon(lambda: rig.states() == {"job": "succeeded"})
    assert (rig.folder / "ran").read_text() == "accepted\n"


async def test_an_exit_is_kept_until_it_can_be_stored(rig, caplog):
    await rig.submit("job", f"echo once >> ran; {until_exists('go')}; exit 5")
    await soon(lambda: rig.states() == {"job": "running"})
    rig.break_commits()
    (rig.folder / "go").touch()
    await soon(lambda: "running jobs are untouched" in caplog.text)
    rig.sql("DROP TRIGGER f")
    await soon(lambda: rig.states() == {"job": "failed"})
    assert rig.store.jobs(JobFilter())[0].exit_code == 5
    assert (rig.folder / "ran").read_text() == "once\n"


async def test_a_lost_notice_of_an_exit_frees_the_gpu_once(rig):
    rig.exits_to_drop = 1
    await rig.submit("first", "true", resources={"gpu": 1})
    await rig.submit("second", "true", resources={"gpu": 1})
    await soon(lambda: rig.states() == {"first": "succeeded", "second": "succeeded"})
    assert rig.exits_to_drop == 0
    assert [event.attempt for event in rig.events if isinstance(event, StayEnded)] == ["1.1", "2.1"]


async def test_reconciling_loses_nothing_that_is_in_flight(rig, monkeypatch):
    monkeypatch.setattr(writer, "RECONCILE_EVERY", 0.0)
    await rig.submit("many", "true", array=20, resources={"cpu": 0.01})
    await soon(lambda: not rig.store.count_unfinished())
    assert [e.outcome for e in rig.events if isinstance(e, StayEnded)] == ["succeeded"] * 20


async def test_one_refusal_does_not_spoil_its_batch(rig):
    asked = [rig.submit(name, "sleep 600") for name in ("a", "a", "b")]
    first, second, third = await asyncio.gather(*asked, return_exceptions=True)
    assert (first, third) == (1, 2)
    assert isinstance(second, InputError)


async def test_a_dependency_submitted_in_the_same_instant_is_found(rig):
    await asyncio.gather(rig.submit("a", "sleep 600"), rig.submit("b", "true", after="a"))
    assert rig.store.jobs(JobFilter(id=2))[0].after == (1,)


async def test_a_launch_that_was_stored_but_never_sent_is_sent_by_the_next_writer(rig):
    rig.writer.backend.launch = lambda *_: None
    await rig.submit("job", "echo once >> ran")
    rig.stop()
    await rig.start()
    await soon(lambda: rig.states() == {"job": "succeeded"})
    assert rig.store.jobs(JobFilter())[0].starts == 1
    assert (rig.folder / "ran").read_text() == "once\n"


async def test_an_attempt_that_the_books_do_not_know_is_killed(rig):
    rig.stop()
    backend = LocalBackend(rig.folder, pretend_gpus(1), lambda _: None)
    job = Job(name="stale", command="echo $$ > pid; exec sleep 600", workdir=str(rig.folder))
    backend.launch(Launch("9.1", 9, job, "main", 0, "local", (), 0, 0, 0, None, {"main": []}), None)
    pid = await asyncio.to_thread(pid_in, rig.folder / "pid")
    backend.close()
    await rig.start()
    await soon(lambda: is_gone(pid) and not rig.writer.backend.survey())


async def test_a_request_that_raises_is_refused_and_stops_nothing(rig):
    for _ in range(10):
        with pytest.raises(writer.UnavailableError, match="ZeroDivisionError"):
            await rig.writer.perform(lambda _: 1 / 0)
    assert await rig.submit("job", "true") == 1


async def test_no_request_waits_for_a_writer_that_has_ended(rig):
    rig.writer.backend.survey = lambda: 1 / 0
    await soon(rig._task.done)
    assert isinstance(rig._task.exception(), ZeroDivisionError)
    with pytest.raises(writer.UnavailableError, match="ZeroDivisionError"):
        await rig.submit("job", "true")


async def test_a_deleted_tenant_is_not_brought_back_by_its_past_usage(rig):
    def configure(change):
        def apply(batch):
            batch.accept(Apply(configuration=change(batch.core.configuration)))

        return rig.writer.perform(apply)

    await configure(lambda old: old.applying([Tenant(name="gone")]))
    await rig.submit("job", "true", tenant="gone")
    await soon(lambda: rig.states() == {"job": "succeeded"})
    rig.writer.store_learned()
    await configure(lambda old: old.without("Tenant", "gone"))
    assert "gone" not in {each.tenant for each in rig.store.snapshot().learned.usage}


async def test_a_burst_that_arrives_over_several_turns_shares_few_batches(rig):
    answers = []
    for _ in range(60):
        answers += [rig.writer.perform(lambda batch: batch) for _ in range(2)]
        await asyncio.sleep(0)
    sizes = Counter(map(id, await asyncio.gather(*answers)))
    assert len(sizes) <= 4
    assert max(sizes.values()) < 60
