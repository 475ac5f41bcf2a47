"""A server in which something raises an error that nobody expected."""

import asyncio
import time

import pytest

from tests.live import PATIENCE, eventually, is_gone, pid_in
from tidecell.backends.leader_guard import LeaderGuard
from tidecell.backends.tasks import Tasks
from tidecell.server import leadership
from tidecell.server.supervision import Supervision
from tidecell.store import Store, postgresql_at

# The method raises for as long as there is a file `broken`.
WITH_A_FAULT = """
import os, pkgutil
import tidecell.server.writer
tidecell.server.writer.RECONCILE_EVERY = tidecell.server.writer.RETRY_AFTER = 0.1
for target in "{target}".split():
    owner, _, name = f"tidecell.{{target}}".rpartition(".")
    def faulty(*arguments, sound=getattr(owner := pkgutil.resolve_name(owner), name)):
        if os.path.exists("broken"):
            raise KeyError("a planted fault")
        return sound(*arguments)
    setattr(owner, name, faulty)
"""


def start_with_fault_in(live, target, *arguments):
    live.patch(WITH_A_FAULT.format(target=target))
    live.up(*arguments).reaches(live.submit("stays", "echo $$ > pid; sleep 600"), "running")
    (live.folder / "broken").touch()


def test_a_failure_to_release_is_logged_and_the_server_goes_on(live):
    start_with_fault_in(live, "backends.local.LocalBackend.release")
    for name in ("first", "second"):
        assert live.finished(live.submit(name, "true", gpu=2))["state"] == "succeeded"
    eventually(lambda: "a planted fault" in live.printed())
    (live.folder / "broken").unlink()
    eventually(lambda: len(list(live.state.glob("running/attempts/*"))) == 1)


def test_the_work_of_a_callback_or_a_task_that_failed_is_done_later(live):
    start_with_fault_in(live, "backends.local.is_disk_full server.api.quotas.next_due")
    live.submit("delayed", "true")
    for told in ("a callback failed", "a periodic task failed"):
        eventually(lambda told=told: told in live.printed())
    (live.folder / "broken").unlink()
    assert live.finished("delayed")["state"] == "succeeded"


@pytest.mark.parametrize(
    "target",
    ["backends.local.LocalBackend.survey", "server.services.gateway_link.GatewayLink.tend"],
)
def test_a_task_that_cannot_go_on_ends_the_server_and_frees_the_lease(live, postgresql, target):
    url = postgresql.new_database()
    start_with_fault_in(live, target, "--database", url)
    assert live.server.wait(PATIENCE) == 1
    assert "so the server stops" in live.printed()
    assert "a planted fault" in live.printed()
    assert not is_gone(pid_in(live.folder / "pid"))
    store = Store(postgresql_at(url))
    assert store.lease.look()[0].renewed_at is None
    store.close()


@pytest.mark.anyio
async def test_a_server_that_is_stuck_stops_renewing_its_lease(tmp_path, postgresql, monkeypatch):
    monkeypatch.setattr(leadership, "_RENEW_EVERY", 0.01)
    monkeypatch.setattr(leadership, "_STUCK_AFTER", 0.05)
    store = Store(postgresql_at(postgresql.new_database()))
    leader = leadership.Leadership(store.lease, tmp_path, LeaderGuard())
    await leader.win(None)
    leader.keep(deposed=list)

    def is_renewed():
        before = store.lease.look()[0]
        time.sleep(0.2)
        return store.lease.look()[0] != before

    eventually(lambda: not is_renewed())  # It blocks the event loop.
    await asyncio.to_thread(eventually, is_renewed)
    leader.give_up()
    store.close()


@pytest.mark.anyio
async def test_a_platforms_own_error_is_tried_again_and_any_other_stops_the_server():
    async def fail(error):
        raise error

    done, tasks = [], Tasks(TimeoutError)
    Supervision(lambda: done.append("stop"), lambda: done.append("repeat"))
    await asyncio.wait([tasks.start(fail(each)) for each in (TimeoutError, KeyError)])
    assert done == ["repeat", "stop"]
