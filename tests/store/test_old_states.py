"""State folders as each release wrote them. Their tokens were never used for anything else."""

import json
import shutil
import signal
import sqlite3
from contextlib import closing

import pytest

from tests.live import eventually, is_gone, pid_in, until_exists
from tests.store.make_state import STATES, answers_of

AT_START = f"""
{{kind: Job, name: done, command: echo done >> ran, array: 2}}
---
{{kind: Job, name: deleted, command: echo deleted >> ran, profile: rl-training}}
---
{{kind: Job, name: goes-on, resources: {{gpu: 1}},
 command: "echo before; {until_exists("go")}; echo after"}}
---
{{kind: Job, name: ends, resources: {{gpu: 1}},
 command: "echo $PPID > supervisor; {until_exists("end")}; exit 7"}}
---
{{kind: Job, name: is-stopped, resources: {{gpu: 1}},
 command: "trap 'echo saved; exit' TERM; echo ready; sleep 600 & wait"}}
---
{{kind: Job, name: waits, command: echo waits >> ran, after: goes-on, resources: {{gpu: 3}}}}
"""


def as_far_as(new, old):
    """Without the keys and the last items that have been added since."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: as_far_as(new[key], old[key]) for key in old.keys() & new.keys()}
    if isinstance(old, list) and isinstance(new, list):
        return [as_far_as(*pair) for pair in zip(new, old, strict=False)]
    return new


def unpack(kept, live):
    shutil.copytree(kept / "files", live.state)
    with closing(sqlite3.connect(live.state / "tidecell.db")) as database:
        database.executescript((kept / "tidecell.sql").read_text())
    return json.loads((kept / "expected.json").read_text())


def assert_whole(live, expected):
    client, old = live.client, expected["answers"]
    assert as_far_as(answers_of(client, expected["month"]), old) == old
    bearer = {"Authorization": f"Bearer {expected['token']}"}
    assert live.http("GET", "/v1/jobs/waits", headers=bearer).is_success
    ended = sorted((j["finished_at"], j["id"]) for j in old["jobs"] if j["finished_at"])
    assert [job["id"] for job in client.jobs(recent=99)] == [id_ for _, id_ in reversed(ended)]
    for job in old["jobs"]:
        assert job["id"] in [each["id"] for each in client.jobs(user=job["owner"] or "(owner)")]
    client.uncordon("local")
    assert live.finished("then")["state"] == "succeeded"
    assert client.logs("waits") == "from-the-past\n"
    assert live.submit("new", tenant="lab/a") > max(job["id"] for job in old["jobs"])


@pytest.mark.parametrize("kept", sorted(STATES.iterdir()), ids=lambda path: path.name)
def test_an_old_state_folder_opens_whole_and_its_work_goes_on(live, kept):
    expected = unpack(kept, live)
    assert_whole(live.up(gpus=4), expected)


@pytest.mark.parametrize("kept", sorted(STATES.iterdir()), ids=lambda path: path.name)
def test_an_old_backup_is_restored_whole(live, kept, database):
    expected = unpack(kept, live)
    (live.state / "tidecell.db").unlink()
    live.env |= {"TIDECELL_DATABASE": database} if database else {}
    live.cli("restore", kept / "backup.zip")
    assert_whole(live.up(gpus=4), expected)


def test_an_upgrade_adopts_what_the_last_release_runs_and_repeats_nothing(live, released):
    current, live.program, file = live.program, released, live.write(AT_START)
    live.up(file, gpus=3)
    eventually(lambda: len(live.client.jobs(states=["succeeded"])) == 3)
    live.http("DELETE", "/v1/jobs/deleted").raise_for_status()
    supervisor = pid_in(live.folder / "supervisor")
    eventually(lambda: len(live.client.jobs(states=["running"])) == 3)
    live.down(signal.SIGKILL)
    (live.folder / "end").touch()
    eventually(lambda: is_gone(supervisor))

    live.program = current
    live.up(file, gpus=3)
    assert live.finished("ends")["exit_code"] == 7
    live.writes("is-stopped", "ready")
    assert [live.state_of(job) for job in ("goes-on", "waits")] == ["running", "waiting"]
    live.client.cancel("is-stopped")
    (live.folder / "go").touch()
    assert live.finished("waits")["state"] == "succeeded"
    assert live.client.logs("goes-on") == "before\nafter\n"
    assert "saved" in live.client.logs("is-stopped")
    assert [job["starts"] for job in live.client.jobs()] == [1] * 6
    assert sorted((live.folder / "ran").read_text().split()) == ["deleted", "done", "done", "waits"]
