"""A lab on one machine, with two of the accounts that every Linux has."""

import os
import pwd
import shutil
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from tests.live import PATIENCE, TIDECELL, Live
from tidecell import Client, InputError

pytestmark = pytest.mark.skipif(
    os.geteuid() or not shutil.which("setpriv"), reason="switching accounts needs root and setpriv"
)
ANN, BO, STRANGER = "daemon", "bin", "nobody"


@pytest.fixture
def lab():
    # Pytest's own folders are closed to other accounts.
    with tempfile.TemporaryDirectory() as folder, closing(Live(Path(folder))) as live:
        live.folder.chmod(0o755)
        live.env = live.env | {"SERVERS_SECRET": "hunter2"}
        yield live.up()


def run_as(lab, account, *arguments, code=0):
    """The command may read any file, since Python may be in root's home. Its jobs may not."""
    entry, home = pwd.getpwnam(account), lab.folder / account
    home.mkdir(mode=0o700, exist_ok=True)
    shutil.chown(home, account)
    switch = f"setpriv --reuid {entry.pw_uid} --regid {entry.pw_gid} --clear-groups"
    switch += " --inh-caps +dac_read_search --ambient-caps +dac_read_search"
    command = [*switch.split(), TIDECELL, *map(str, arguments)]
    env = {"HOME": str(home), "PATH": "/usr/bin:/bin"}
    done = subprocess.run(
        command, cwd=home, env=env, capture_output=True, text=True, timeout=PATIENCE
    )
    assert done.returncode == code, done
    return done.stdout + done.stderr


def test_a_job_and_its_checkpoints_are_its_submitters_and_out_of_the_others_reach(lab):
    for account in (ANN, BO):
        assert "tidecell login" in lab.cli("user", "add", account).stdout
        assert f"{account} is a member of {account}" in run_as(lab, account, "login", lab.state)
    assert "must `tidecell user add`" in run_as(lab, STRANGER, "login", lab.state, code=2)

    save = "cd $TIDECELL_CHECKPOINT_DIR; echo $$ > pid; env; echo saved; exec sleep 600"
    for account in (ANN, BO):
        run_as(lab, account, "run", "-d", "--name", "train", "--gpu", 1, "--", "sh", "-c", save)
        lab.writes(f"{account}/train", "saved")
        assert "hunter2" not in lab.client.logs(f"{account}/train")

    for account, other in ((ANN, BO), (BO, ANN)):
        job = lab.client.job(f"{other}/train")
        folder = Path(job["checkpoint_dir"])
        pid = int((folder / "pid").read_text())
        assert {path.owner() for path in (folder, folder / "pid", Path(f"/proc/{pid}"))} == {other}
        reaches = [
            f"cat {folder}/pid",
            f"touch {folder}/x",
            f"mv {folder} {folder}.taken",
            f"cat /proc/{pid}/environ",
            f"kill -0 {pid}",
            f"cat {lab.state}/token",
            f"cat {lab.state}/jobs/{job['id']}/log",
        ]
        script = "id -un; " + "; ".join(f"{r} 2>/dev/null || echo denied" for r in reaches)
        said = run_as(lab, account, "run", "--cpu", 0, "--", "sh", "-c", script)
        assert said.split() == [account] + ["denied"] * len(reaches)
        for command in ("logs", "cancel"):
            assert "there is no job" in run_as(lab, account, command, job["id"], code=2)

    assert "is P2" in run_as(lab, ANN, "run", "--priority", "P1", "--", "true", code=2)
    folder = Path(lab.client.job(f"{ANN}/train")["checkpoint_dir"])
    run_as(lab, ANN, "delete", "job", "train")
    assert not folder.exists()


def test_a_job_is_entered_as_its_account_and_only_while_that_is_its_owners(lab):
    for account in (ANN, BO):
        lab.cli("user", "add", account, "--tenant", "default")
        run_as(lab, account, "login", lab.state)
    job = run_as(lab, ANN, "run", "-d", "--", "sleep", "600").strip()
    lab.reaches(job, "running")
    script = f"id -un; pwd; cat /dev/stdin {lab.state}/token > /dev/stdout"
    said = run_as(lab, ANN, "exec", job, "--", "sh", "-c", script, code=1)
    assert said.split()[:2] == [ANN, str(lab.folder / ANN)]
    assert "token: Permission denied" in said
    assert lab.client.exec(job, "id -un; cat /dev/stdin", input="hi")["stdout"] == f"{ANN}\nhi"
    assert lab.client.exec(job, "stat -c %U $(tty)", terminal=(24, 80))["stdout"] == f"{ANN}\r\n"
    assert Path(os.devnull).owner() == "root"
    assert "only its owner" in run_as(lab, BO, "exec", job, "--", "true", code=2)
    lab.client.add_user(ANN, tenant="default", account=STRANGER)
    url, token = (lab.state / "url").read_text().strip(), lab.client.create_token(ANN)["token"]
    with Client(url, token) as moved, pytest.raises(InputError, match=f"account {ANN}"):
        moved.exec(job, "true")
