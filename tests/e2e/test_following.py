"""Followers of logs that are longer than `log_limit`."""

import os
import signal

import pytest

from tests.live import PATIENCE, eventually, until_exists

SMALL_LOGS = "{kind: Settings, sample_every: 0.1s, log_limit: 1Mi}"
LINES = 40_000
CHATTY = f"seq -f %0100.0f {LINES}"
ALL = "".join(f"{n + 1:0100}\n" for n in range(LINES))


def is_trimmed(live, job):
    return (live.state / f"jobs/{job}/log").stat().st_blocks * 512 < 3 * 2**20


def let_logs_be_trimmed(live):
    """Until the log of a job that nobody follows has been, and then that of a later one."""
    for _ in range(2):
        job = live.submit("unfollowed", f"{CHATTY}; sleep 600")
        live.writes(job, ALL[-101:])
        eventually(lambda job=job: is_trimmed(live, job))
        live.client.cancel(job)
        live.finished(job)


def test_a_run_whose_reader_pauses_over_a_restart_loses_nothing_of_an_array(live):
    live.up().apply(SMALL_LOGS)
    script = f"{CHATTY}; {until_exists('go')}"
    run = live.spawn("run", "--array", 2, "--cpu", 0.01, "sh", "-c", script)
    first = os.read(run.stdout.fileno(), 1).decode()
    run.send_signal(signal.SIGSTOP)
    let_logs_be_trimmed(live)
    live.down(signal.SIGKILL)
    let_logs_be_trimmed(live.up())
    (live.folder / "go").touch()
    run.send_signal(signal.SIGCONT)
    rest, said = run.communicate(timeout=PATIENCE)
    assert (first + rest == 2 * ALL, run.returncode) == (True, 0), said
    eventually(lambda: is_trimmed(live, 1) and is_trimmed(live, 2))


def test_a_run_that_did_miss_output_says_where_and_does_not_exit_0(shared, tmp_path):
    script = f"printf before; {until_exists(tmp_path / 'go')}; echo after"
    run = shared.spawn("run", "--name", "damaged", "sh", "-c", script)
    assert os.read(run.stdout.fileno(), 6) == b"before"
    with (shared.state / f"jobs/{shared.client.job('damaged')['id']}/log").open("ab") as log:
        log.write(b"\0")
    (tmp_path / "go").touch()
    rest, said = run.communicate(timeout=PATIENCE)
    assert (rest, run.returncode, shared.state_of("damaged")) == ("after\n", 1, "succeeded")
    assert "tidecell: output is missing here" in said
    before, mark, after = shared.cli("logs", "damaged").stdout.splitlines()
    assert (before, mark[:32], after) == ("before", "tidecell: output is missing here", "after")


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_pipe_that_does_not_block_loses_nothing(shared, unbuffered):
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    env = shared.env | {"PYTHONUNBUFFERED": unbuffered}
    run = shared.spawn("run", "sh", "-c", CHATTY, stdout=writer, env=env)
    os.close(writer)
    with os.fdopen(reader) as pipe:
        assert (pipe.read() == ALL, run.wait(PATIENCE)) == (True, 0)
