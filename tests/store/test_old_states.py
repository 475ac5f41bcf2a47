"""State folders as each release wrote them. Their tokens were never used for anything else."""

import json
import shutil
import sqlite3
from contextlib import closing

import pytest

from tests.store.make_state import STATES, answers_of


def as_far_as(new, old):
    """Without the keys and the last items that have been added since."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: as_far_as(new[key], old[key]) for key in old.keys() & new.keys()}
    if isinstance(old, list) and isinstance(new, list):
        return [as_far_as(*pair) for pair in zip(new, old, strict=False)]
    return new


@pytest.mark.parametrize("kept", sorted(STATES.iterdir()), ids=lambda path: path.name)
def test_an_old_state_folder_opens_whole_and_its_work_goes_on(live, kept):
    shutil.copytree(kept / "files", live.state)
    with closing(sqlite3.connect(live.state / "tidecell.db")) as database:
        database.executescript((kept / "tidecell.sql").read_text())
    expected = json.loads((kept / "expected.json").read_text())
    client = live.up(gpus=4).client

    old = expected["answers"]
    assert as_far_as(answers_of(client, expected["month"]), old) == old
    bearer = {"Authorization": f"Bearer {expected['token']}"}
    assert live.http("GET", "/v1/jobs/waits", headers=bearer).is_success
    client.uncordon("local")
    assert live.finished("then")["state"] == "succeeded"
    assert client.logs("waits") == "from-the-past\n"
    assert live.submit("new", tenant="lab/a") > max(job["id"] for job in old["jobs"])
