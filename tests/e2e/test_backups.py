import zipfile

import pytest

from tests.live import TWO_TENANTS, Live


@pytest.fixture
def other(tmp_path):
    (tmp_path / "other").mkdir()
    other = Live(tmp_path / "other")
    yield other
    other.close()


def test_a_backup_of_a_running_server_is_restored_into_the_other_database(
    live, other, database, postgresql
):
    for server, url in ((live, database), (other, not database and postgresql.new_database())):
        server.env |= {"TIDECELL_DATABASE": url} if url else {}
    live.up(live.write(TWO_TENANTS))
    token = live.user("ann", tenant="lab/a").token
    live.finished(live.submit("done", "exit 4", tenant="lab/a"))
    live.reaches(
        live.submit("runs", "test $TIDECELL_RESTARTS = 1 || sleep 600", tenant="lab/b"), "running"
    )
    live.submit("waits", "echo $PATH", tenant="lab/b", after="runs")
    archive = live.state / "archives" / ("a" * 64)
    archive.parent.mkdir()
    archive.write_text("a folder")
    saving, file = live.spawn("backup", "saved.zip"), live.folder / "saved.zip"
    while saving.poll() is None:
        live.finished(live.submit("meanwhile", "true", tenant="lab/a"))
    assert (saving.returncode, file.stat().st_mode & 0o777) == (0, 0o600)
    last = live.submit("too-late", tenant="lab/a")

    other.cli("restore", file)
    assert "restore into a" in other.cli("restore", file, code=2).stderr
    other.up()
    assert other.client.job("done") | {"checkpoint_dir": ""} == live.client.job("done") | {
        "checkpoint_dir": ""
    }
    assert other.client.decisions("done") == live.client.decisions("done")
    assert other.http("GET", "/v1/jobs", headers={"Authorization": f"Bearer {token}"}).is_success
    for name in ("token", archive.relative_to(live.state)):
        assert (other.state / name).read_text() == (live.state / name).read_text()
    assert other.finished("waits")["state"] == "succeeded"
    assert other.client.logs("waits").strip() == live.env["PATH"]
    assert other.submit("new", tenant="lab/a") > last


def test_what_is_no_backup_or_is_too_new_is_refused_and_leaves_nothing(live):
    assert "no server has kept" in live.cli("backup", "saved.zip", code=2).stderr
    with zipfile.ZipFile(live.folder / "newer.zip", "w") as newer:
        newer.writestr("schema", "999")
    for file, fault in (
        (live.write("text"), "not a whole backup"),
        ("newer.zip", "newer Tidecell"),
    ):
        assert fault in live.cli("restore", file, code=2).stderr
    assert not list(live.state.glob("*.db*"))
