"""`tidecell cp`, on the local back end."""

import json
import os
import pwd
import tempfile
from pathlib import Path

import pytest

from tests.live import Live, until_exists
from tests.server.test_sessions import cookie_of, sign_in
from tidecell import InputError

WRITES = """
mkdir -p out/empty out/deep; echo model > out/deep/model.pt; ln -s deep/model.pt out/latest
ln -s ../.. out/up; mkfifo out/pipe; echo saved > $TIDECELL_CHECKPOINT_DIR/state
"""


@pytest.fixture
def work(tmp_path):
    (tmp_path / "work").mkdir()
    return tmp_path / "work"


def test_files_and_folders_come_from_its_folder_or_its_checkpoint_folder(shared, work, tmp_path):
    job = shared.finished(shared.submit("writer", WRITES, workdir=work))["id"]
    assert "3 files" in shared.cli("cp", "writer:out", "got", cwd=tmp_path).stdout
    got = tmp_path / "got"
    assert sorted(each.name for each in got.iterdir()) == ["deep", "empty", "latest", "up"]
    assert ((got / "latest").read_text(), str((got / "up").readlink())) == ("model\n", "../..")

    shared.client.cp(job, "out/latest", got / "empty")
    shared.client.cp(job, "state", got / "renamed")
    shared.client.cp(job, f"{shared.client.job(job)['checkpoint_dir']}/state", f"{got}/new/")
    assert not (got / "empty/latest").is_symlink()
    texts = [(got / name).read_text() for name in ("empty/latest", "renamed", "new/state")]
    assert texts == ["model\n", "saved\n", "saved\n"]

    refusals = {
        "../x": "outside",
        "/etc": "outside",
        "out/up/got": "leads out",
        "typo": "no 'typo'",
    }
    for path, said in refusals.items():
        with pytest.raises(InputError, match=said):
            shared.client.cp(job, path, tmp_path / "refused")
    assert not (tmp_path / "refused").exists()
    assert "JOB:PATH" in shared.cli("cp", "got", "writer:out", code=2).stderr


def test_the_consoles_cookie_fetches_no_file(shared, work):
    job = shared.finished(shared.submit("private", "echo secret > key", workdir=work))["id"]
    cookie = cookie_of(sign_in(shared, (shared.state / "token").read_text()))
    assert shared.http("GET", f"/v1/jobs/{job}", headers=cookie).is_success
    assert shared.http("GET", f"/v1/jobs/{job}/files?path=key", headers=cookie).status_code == 403
    assert b"secret" in shared.http("GET", f"/v1/jobs/{job}/files?path=key").content


def test_each_job_of_an_array_gets_a_folder(shared, work, tmp_path):
    script = (
        "cd $TIDECELL_CHECKPOINT_DIR; [ $TIDECELL_ARRAY_INDEX = 2 ] || echo $TIDECELL_JOB_NAME >n"
    )
    shared.submit("sweep", script, workdir=work, array=3)
    shared.client.wait("sweep")
    ran = shared.cli("cp", "--checkpoint", "sweep:n", tmp_path / "all", code=1)
    assert "sweep-2" in ran.stderr
    assert sorted(p.read_text() for p in tmp_path.glob("all/*/n")) == ["sweep-0\n", "sweep-1\n"]


def test_a_running_jobs_file_is_not_copied_onto_itself(shared, work):
    script = f"exec 3>log; echo one >&3; echo began; {until_exists('go')}; echo two >&3"
    shared.writes(job := shared.submit("running", script, workdir=work), "began")
    shared.client.cp(job, ".", work)
    (work / "go").touch()
    shared.finished(job)
    assert (work / "log").read_text() == "one\ntwo\n"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root switches accounts")
def test_a_root_server_gives_only_what_the_users_own_account_could_read(tmp_path):
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).chmod(0o755)
        (work := folder / "work").mkdir()
        os.chown(work, pwd.getpwnam("nobody").pw_uid, -1)
        (work / "roots").touch(0o600)
        live = Live(folder)
        try:
            live.up().apply(json.dumps({"kind": "Tenant", "name": "lab"}))
            ann = live.user("ann", tenant="lab", account="nobody")
            bob = live.user("bob", tenant="lab", account="daemon", role="tenant-admin")
            ann.wait(ann.submit("echo mine > own", name="anns", workdir=work, cpu=0.01)["id"])
            live.finished(live.submit("roots", "true", tenant="lab"))

            done = ann.cp("anns", ".", tmp_path)
            assert [each.name for each in tmp_path.iterdir()] == ["own"]
            assert done["missing"] == ["the job's account cannot read roots"]
            for user, job, path in (
                (ann, "anns", "roots"),
                (ann, "roots", "."),
                (bob, "anns", "."),
            ):
                with pytest.raises(InputError, match="account"):
                    user.cp(job, path, tmp_path / "refused")
        finally:
            live.close()
