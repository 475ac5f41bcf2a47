"""A state folder whose database is missing, damaged or older than it."""

import shutil
import signal
import sqlite3
from contextlib import closing

import psycopg
import pytest

from tests.live import PATIENCE, is_gone, pid_in, until_exists
from tests.store.test_store import submitting
from tidecell.specs import InputError, Job
from tidecell.store import Store, postgresql_at, sqlite_at
from tidecell.store.folders import begin_in, checked_engine_for

PAGE = 4096


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def overwrite(file, offset, data):
    with file.open("r+b") as opened:
        opened.seek(offset)
        opened.write(data)


def zero_a_page_of_bills(file):
    with closing(sqlite3.connect(file)) as database:
        (page,) = database.execute(
            "SELECT rootpage FROM sqlite_master WHERE name = 'days'"
        ).fetchone()
    overwrite(file, (page - 1) * PAGE, bytes(PAGE))


def put_back(file):
    shutil.copy(file.parent.with_name("copy"), file)


def put_back_before_commits_were_counted(file):
    put_back(file)
    file.with_name("commits").unlink()


def replace_by_another(file):
    file.unlink()
    with closing(Store(sqlite_at(file))) as other:
        other.identity()


@pytest.mark.parametrize(
    ("harm", "fault"),
    [
        (lambda file: file.unlink(), "is missing"),
        (lambda file: file.write_bytes(b""), "is empty"),
        (lambda file: file.write_bytes(file.read_bytes()[: -2 * PAGE]), "is damaged"),
        (lambda file: file.write_text("text" * 100), "is damaged"),
        (lambda file: overwrite(file, file.read_bytes().index(b'"second"'), bytes(4)), "damaged"),
        (zero_a_page_of_bills, "is damaged"),
        (put_back, "is older"),
        (put_back_before_commits_were_counted, "has workload 2"),
        (replace_by_another, "was replaced"),
    ],
)
def test_a_database_that_is_not_whole_is_refused_with_nothing_changed(tmp_path, harm, fault):
    folder = tmp_path / "state"
    for id_, name in enumerate(("first", "second"), 1):
        (folder / f"jobs/{id_}").parent.mkdir(parents=True, exist_ok=True)
        if id_ == 2:
            shutil.copy(folder / "tidecell.db", tmp_path / "copy")
        with closing(Store(checked_engine_for(folder, None))) as store:
            begin_in(folder, store)
            store.commit(submitting(Job(name=name), id_))
        (folder / f"jobs/{id_}").mkdir()
    harm(folder / "tidecell.db")
    before = contents(folder)
    with pytest.raises(InputError, match=f"{fault}.*`tidecell restore"):
        checked_engine_for(folder, None)
    assert contents(folder) == before


def test_a_new_folder_gives_no_job_a_checkpoint_that_the_old_one_left_beside_it(tmp_path):
    for name in ("state", "state.open/checkpoint-7-ann"):
        (tmp_path / name).mkdir(parents=True)
    with closing(Store(checked_engine_for(tmp_path / "state", None))) as store:
        begin_in(tmp_path / "state", store)
        assert store.last_id() == 7


def test_work_outlasts_a_lost_database_and_the_remedy_adopts_it(live, database, postgresql):
    live.env |= {"TIDECELL_DATABASE": database} if database else {}
    live.up().finished(live.submit("done", "echo kept"))
    live.reaches(live.submit("runs", f"echo $$ > pid; {until_exists('go')}"), "running")
    live.cli("backup", "saved.zip")
    late = live.finished(live.submit("late", "echo secret"))["id"]
    live.down(signal.SIGKILL)
    if database:
        with psycopg.connect(database) as connection:
            connection.execute("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
    else:
        (live.state / "tidecell.db-wal").unlink()

    (live.state / "url").unlink()
    before = contents(live.state)
    assert "tidecell restore" in " ".join(live.cli("up", code=2).stderr.split())
    assert "not a whole backup" in live.cli("restore", live.write("text"), code=2).stderr
    assert contents(live.state) == before
    assert not is_gone(pid_in(live.folder / "pid"))

    live.cli("restore", "saved.zip")
    live.up()
    (live.folder / "go").touch()
    assert (live.finished("runs")["starts"], live.client.logs("done")) == (1, "kept\n")
    new = live.finished(live.submit("new", "true"))["id"]
    assert (new > late, live.client.logs(new)) == (True, "")


def test_an_older_copy_is_taken_by_way_of_a_backup(live):
    live.up().finished(live.submit("old", "true"))
    live.down()
    older = (live.state / "tidecell.db").read_bytes()
    live.up().client.pause()
    live.down()
    (live.state / "tidecell.db").write_bytes(older)
    assert "back it up and restore that" in " ".join(live.cli("up", code=2).stderr.split())
    live.cli("backup", "saved.zip")
    assert "moved the database" in live.cli("restore", "saved.zip").stdout
    assert live.up().state_of("old") == "succeeded"


def test_a_damaged_database_does_not_replace_a_backup(live):
    live.state.mkdir()
    Store(sqlite_at(live.state / "tidecell.db")).close()
    zero_a_page_of_bills(live.state / "tidecell.db")
    assert "damaged" in live.cli("backup", live.write("good", "saved.zip"), code=1).stderr
    assert (live.folder / "saved.zip").read_text() == "good"


def test_a_backup_of_an_emptied_database_leaves_its_write_ahead_log(live):
    live.state.mkdir()
    (live.state / "tidecell.db").touch()
    (live.state / "tidecell.db-wal").write_text("the latest commits")
    before = contents(live.state)
    refusal = live.cli("backup", "saved.zip", code=2).stderr
    assert contents(live.state) == before
    assert "is empty" in refusal


def test_a_server_whose_database_goes_back_stops_and_ends_nothing(live, postgresql):
    url = postgresql.new_database()
    live.up("--database", url).reaches(live.submit("runs", "echo $$ > pid; sleep 600"), "running")
    engine = postgresql_at(url)
    with engine.begin() as connection:
        connection.exec_driver_sql("UPDATE progress SET commits = 0")
    engine.dispose()
    assert live.http("POST", "/v1/pause").status_code == 503
    assert live.server.wait(PATIENCE) == 1
    assert "`tidecell restore`" in live.printed()
    assert not is_gone(pid_in(live.folder / "pid"))
