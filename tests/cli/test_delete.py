"""`tidecell delete`, where it removes what work has written."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.live import PATIENCE
from tidecell import InputError

SAVES = "echo saved > $TIDECELL_CHECKPOINT_DIR/model; echo done"


def answering(live, answer, *arguments):
    """Its exit code and what it said, on a terminal at which that was typed."""
    ours, theirs = os.openpty()
    try:
        os.write(ours, answer)
        process = live.spawn("delete", *arguments, stdin=theirs)
        said = process.communicate(timeout=PATIENCE)[1]
    finally:
        os.close(ours)
        os.close(theirs)
    return process.returncode, said


def test_a_dry_run_tells_and_a_terminal_asks_before_checkpoints_go(shared):
    shared.writes(job := shared.submit("kept", f"{SAVES}; sleep 600"), "done")
    folder = Path(shared.client.job(job)["checkpoint_dir"])
    told = shared.cli("delete", "job", "kept", "--dry-run").stdout
    assert f"which is cancelled; its log; its checkpoints in {folder}" in told

    code, said = answering(shared, b"\n", "job", "kept")
    assert (code, str(folder) in said, shared.state_of(job)) == (1, True, "running")
    shared.clear()
    assert shared.http("DELETE", f"/v1/jobs/{job}?dry_run=true").json()["jobs"] == [job]
    assert (folder / "model").exists()
    assert answering(shared, b"y\n", "job", "kept")[0] == 0
    assert not folder.exists()


def test_it_does_not_ask_with_yes_or_without_a_terminal(shared):
    jobs = [shared.submit(name, "true") for name in ("flagged", "scripted")]
    assert answering(shared, b"n\n", "job", "flagged", "--yes") == (0, "")
    shared.cli("delete", "job", "scripted", stdin=subprocess.DEVNULL)
    assert not {each["id"] for each in shared.client.jobs()} & set(jobs)


def test_a_member_deletes_only_their_own_work(live):
    live.up().apply("{kind: Settings, share_account: true}")
    ann, bob = (live.user(name, tenant="lab") for name in ("ann", "bob"))
    boss = live.user("boss", tenant="lab", role="tenant-admin")
    service = {"kind": "Service", "name": "web", "command": "sleep 600", "drain": 0}
    ann.apply(live.write(json.dumps(service | {"resources": {"cpu": 0.01}})))
    for name in ("first", "second"):
        ann.submit("sleep 600", name=name, cpu=0.01)
    ann.cancel("second")

    for kind, name in (("job", "first"), ("job", "second"), ("service", "web")):
        with pytest.raises(InputError, match="is ann's"):
            bob.delete(kind, name)
        assert live.http("DELETE", f"/v1/{kind}s/{name}", headers=bob.headers).status_code == 403
    assert ann.job("first")["outcome"] is None
    assert answering(live, b"no\n", "service", "web")[0] == 1
    live.http("DELETE", "/v1/services/web?dry_run=true").raise_for_status()
    assert ann.service("web")["state"] != "stopping"

    changed = live.write(json.dumps(service | {"tenant": "lab", "resources": {"cpu": 0.02}}))
    assert bob.apply(changed)["documents"][0]["result"] == "changed"
    with pytest.raises(InputError, match="is ann's"):
        bob.delete("service", "web")
    assert live.client.apply(changed)["documents"][0]["result"] == "unchanged"

    ann.delete("job", "first")
    boss.delete("job", "second")
    ann.delete("service", "web")
    assert (ann.jobs(), ann.services()) == ([], [])
