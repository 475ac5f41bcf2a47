"""A full disk, a lost database and a jump of the clock, under a real server."""

import subprocess
from contextlib import suppress

import pytest

from tests.live import PATIENCE, eventually, is_gone, pid_in, until_exists
from tests.postgresql import PASSWORD, Line
from tests.rays import need_offline
from tidecell import ServerError

# Only this process sees the jump, which is so many seconds as the file says.
ON_ITS_OWN_CLOCK = """
import pathlib, time
true_time = time.time
time.time = lambda: true_time() + float(pathlib.Path("{file}").read_text())
"""


def alerts(live, code):
    reasons = (each["reason"] for each in live.client.decisions())
    return [each["message"] for each in reasons if each and each["code"] == code]


def start_two(live):
    """One that stays, and one that ends with code 3 once there is a file `go`."""
    live.submit("stays", "echo $$ > stays.pid; exec sleep 600", gpu=1, time_limit="10m")
    live.submit("ends", f"echo $$ > ends.pid; {until_exists('go')}; echo bye; exit 3", gpu=1)
    for name in ("stays", "ends"):
        live.reaches(name, "running")


def end_one(live):
    (live.folder / "go").touch()
    eventually(lambda: is_gone(pid_in(live.folder / "ends.pid")))


def assert_recovered(live):
    assert live.finished("ends")["exit_code"] == 3
    assert live.finished(live.submit("after", "true", gpu=1))["state"] == "succeeded"
    assert (live.state_of("stays"), live.client.job("stays")["starts"]) == ("running", 1)
    assert not is_gone(pid_in(live.folder / "stays.pid"))
    assert "Traceback" not in live.printed()


@pytest.fixture
def small_disk(live):
    need_offline()  # For its mount namespace.
    live.state.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=16m,mode=700", "tmpfs", live.state]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("only root can mount a small disk")
    yield live.state / "filler"
    live.close()
    subprocess.run(["umount", "--lazy", live.state], check=True)


def fill(file):
    with suppress(OSError), file.open("wb", buffering=0) as filler:
        while True:
            filler.write(bytes(2**16))


def test_a_full_disk_is_an_alert_and_costs_no_job(live, small_disk, database):
    start_two(live.up(*(["--database", database] if database else [])))
    fill(small_disk)
    eventually(lambda: f"alert: the disk of {live.state} is full" in live.printed())
    end_one(live)
    if database:
        live.reaches(live.submit("meanwhile", "true", gpu=1), "starting")
    else:
        refused = live.cli("run", "-d", "--", "true", code=1).stderr
        assert "disk is full; nothing was changed" in refused

    small_disk.unlink()
    eventually(lambda: alerts(live, "disk_full" if database else "store_failed"))
    assert_recovered(live)
    others = live.client.jobs()[2:]
    assert {(job["state"], job["starts"]) for job in others} == {("succeeded", 1)}
    assert len(others) == 1 + bool(database)


def test_a_lost_database_is_an_alert_and_costs_no_job(live, postgresql):
    line = Line(postgresql, postgresql.new_database())
    start_two(live.up("--database", line.url))
    line.is_cut = True
    end_one(live)
    with pytest.raises(ServerError, match=r"the database failed: .*; nothing was changed"):
        live.submit("refused")
    eventually(lambda: "alert: the database failed" in live.printed())

    line.is_cut = False
    eventually(lambda: alerts(live, "store_failed"))
    postgresql.stop()
    postgresql.start()
    eventually(lambda: live.http("GET", "/v1/status").is_success)
    assert_recovered(live)
    assert [job["name"] for job in live.client.jobs()] == ["stays", "ends", "after"]
    assert PASSWORD not in live.printed()
    line.close()


def test_jumps_of_the_clock_are_alerts_and_count_for_nothing(live):
    offset, year = live.folder / "offset", 365 * 86400

    def jump_to(seconds):
        live.write(str(seconds), "offset.new").replace(offset)

    jump_to(0)
    start_two(live.patch(ON_ITS_OWN_CLOCK.format(file=offset)).up())
    jump_to(year)
    live.reaches(live.submit("brief", time_limit=1), "failed")
    live.down()
    jump_to(-3600)
    live.up()
    assert live.finished(live.submit("brief", time_limit=1))["outcome"] == "timed_out"
    forward, back = alerts(live, "clock_jumped")
    assert "forward by 365d" in forward
    assert "back by 365d" in back

    end_one(live)
    assert_recovered(live)
    assert 2 < live.client.job("stays")["run_time"] < 2 * PATIENCE
    assert live.client.decisions("stays")[0]["kind"] == "submitted"


def test_a_database_serves_one_folder_and_its_password_goes_no_further(live, postgresql):
    url = postgresql.new_database()
    secret = live.env | {"TIDECELL_DATABASE": url, "PGPASSWORD": PASSWORD}
    plain, live.env = live.env, secret
    live.up(live.write("{kind: Job, name: env, command: 'env; cat /proc/$PPID/environ'}"))
    live.finished("env")
    assert "PATH=" in live.client.logs("env")
    assert PASSWORD not in live.client.logs("env") + live.printed()

    def refusal(*arguments, code=2, env=secret):
        told = live.cli("up", *arguments, code=code, env=env).stderr
        assert PASSWORD not in told
        return told

    assert "belongs to another state folder" in refusal("--state", "second")
    live.down()
    assert "keeps its state in PostgreSQL" in refusal(env=plain)
    assert "belongs to another database" in refusal("--database", postgresql.new_database())
    wrong = url.replace(PASSWORD, f"{PASSWORD}-not")
    assert "password authentication failed" in refusal("--database", wrong, code=1)
