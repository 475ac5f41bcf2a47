import asyncio
import os
import shutil
import signal
import sys
import time

import psutil
import pytest

from tests.live import is_gone, pid_in, soon, until_exists
from tidecell.messages.inputs import Cause

pytestmark = pytest.mark.anyio


async def test_a_command_gives_its_code_and_both_streams(machine):
    machine.start("echo out; printf err >&2; exit 7")
    assert await machine.ending() == (Cause.EXITED, 7)
    assert (machine.output(), machine.output("stderr")) == (b"out\n", b"err")


async def test_output_of_any_bytes_and_size_is_kept_exactly(machine):
    data = os.urandom(3 * 2**20) + b"x" * 2**21
    (machine.folder / "data").write_bytes(data)
    machine.start(("cat", "data"))
    await machine.ending()
    assert machine.output() == data


async def test_death_by_a_signal_has_the_code_that_a_shell_gives(machine):
    machine.start("kill -SEGV $$")
    assert await machine.ending() == (Cause.EXITED, 128 + signal.SIGSEGV)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"command": ("no-such-program",)}, b"cannot run no-such-program"),
        ({"command": "true", "workdir": "/no/such"}, b"cannot enter the folder /no/such"),
        ({"command": "true", "env_files": {"KEY": "absent"}}, b"cannot read KEY from absent"),
    ],
)
async def test_what_is_missing_is_the_jobs_own_failure(machine, fields, message):
    machine.start(**fields)
    assert await machine.ending() == (Cause.EXITED, 127)
    assert message in machine.output("stderr")


async def test_a_stop_lets_the_command_save_even_behind_a_shell(machine):
    (machine.folder / "train.py").write_text(
        "import signal, time\n"
        "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])\n"
        "print('ready', flush=True)\n"
        "signal.sigwait([signal.SIGTERM]); time.sleep(0.2); print('saved')\n"
    )
    machine.start(f"{sys.executable} train.py; true")
    await soon(machine.output)
    machine.runs.stop("r", 600)
    assert (await machine.ending())[0] is Cause.STOPPED
    assert machine.output() == b"ready\nsaved\n"


async def test_a_stop_kills_a_daemon_that_ignores_sigterm(machine):
    machine.start("""(setsid env -i sh -c 'trap "" TERM; echo $$ > pid; sleep 600' &); sleep 600""")
    daemon = pid_in(machine.folder / "pid")
    machine.runs.stop("r", 600)
    machine.runs.stop("r", 0.1)
    assert (await machine.ending())[0] is Cause.STOPPED
    assert machine.endings["r"].killed
    assert is_gone(daemon)


async def test_what_a_command_leaves_behind_ends_with_it(machine):
    machine.start("setsid sleep 600 & echo $! > pid", grace=1)
    assert await machine.ending() == (Cause.EXITED, 0)
    assert is_gone(pid_in(machine.folder / "pid"))


async def test_a_run_is_adopted_and_never_started_twice(machine):
    command = f"echo once; {until_exists('go')}; exit 4"
    machine.start(command)
    await soon(lambda: machine.started)
    machine.runs.close()
    machine.open()
    machine.start(command)
    (machine.folder / "go").touch()
    assert await machine.ending() == (Cause.EXITED, 4)
    assert machine.output() == b"once\n"


async def test_a_run_that_was_prepared_but_never_began_can_be_started(machine):
    (machine.folder / "runs" / "r").mkdir()
    os.mkfifo(machine.folder / "runs" / "r" / "control")
    machine.open()
    machine.start("true")
    assert await machine.ending() == (Cause.EXITED, 0)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
async def test_ending_the_supervisor_loses_the_run_and_leaves_no_orphan(machine, number):
    machine.start("echo $$ > pid; exec sleep 600")
    pid = pid_in(machine.folder / "pid")
    psutil.Process(pid).parent().send_signal(number)
    assert (await machine.ending())[0] is Cause.LOST
    await soon(lambda: is_gone(pid))


async def test_releasing_a_live_run_kills_it_without_a_report(machine):
    machine.start("echo $$ > pid; exec sleep 600")
    pid = await asyncio.to_thread(pid_in, machine.folder / "pid")
    machine.runs.release("r")
    await soon(lambda: not machine.runs.survey())
    assert is_gone(pid)
    assert not machine.endings
    assert not list((machine.folder / "runs").iterdir())


async def test_a_run_that_ends_unwatched_keeps_the_time_of_its_end(machine):
    machine.start(f"echo $PPID > pid; {until_exists('go')}")
    supervisor = pid_in(machine.folder / "pid")
    machine.runs.close()
    before = time.time()
    (machine.folder / "go").touch()
    await soon(lambda: is_gone(supervisor))
    after = time.time()
    await asyncio.sleep(0.1)
    machine.open()
    machine.runs.survey()
    assert before - 0.02 <= machine.endings["r"].at <= after  # Files' times are coarse.


async def test_a_time_limit_holds_with_no_server_and_gives_the_grace(machine):
    machine.start("trap 'echo saved; exit 0' TERM; sleep 600", time_limit=1.0, grace=600)
    assert await machine.ending() == (Cause.TIMED_OUT, 0)
    assert machine.output() == b"saved\n"


async def test_a_warning_of_the_time_limit_waits_for_a_program_that_handles_it(machine):
    inner = 'trap "echo warned; exit 4" USR2; sleep 600 & wait'
    command = f"sleep 1.2; bash -c '{inner}'; exit $?"
    machine.start(command, time_limit=600, warning=(signal.SIGUSR2, 600))
    assert await machine.ending() == (Cause.EXITED, 4)
    assert machine.output() == b"warned\n"


async def test_a_command_that_removes_its_run_folder_keeps_its_exit_code(machine):
    machine.start(f"{until_exists('go')}; rm -r $TIDECELL_RUN_DIR; exit 3")
    await soon(lambda: machine.started)
    (machine.folder / "go").touch()
    assert await machine.ending() == (Cause.EXITED, 3)


async def test_a_run_whose_folder_was_removed_is_still_adopted(machine):
    machine.start(f"echo $PPID > pid; {until_exists('go')}; exit 3")
    supervisor = pid_in(machine.folder / "pid")
    await soon(lambda: machine.started)
    machine.runs.close()
    shutil.rmtree(machine.folder / "runs/r")
    os.kill(supervisor, signal.SIGCHLD)  # It looks whenever it wakes.
    await soon((machine.folder / "runs/r/status").exists)
    machine.open()
    (machine.folder / "go").touch()
    assert await machine.ending() == (Cause.EXITED, 3)


async def test_a_run_is_killed_when_the_process_that_it_is_tied_to_ends(machine):
    node = await asyncio.create_subprocess_exec("sleep", "600")
    machine.start("exec sleep 600", tied_to=node.pid)
    await soon(lambda: machine.started)
    node.kill()
    assert (await machine.ending())[0] is Cause.LOST


async def test_output_that_could_not_be_written_leaves_a_mark(machine):
    machine.start(f"echo $PPID > pid; {until_exists('a')}; echo lost; {until_exists('b')}; echo on")
    supervisor = psutil.Process(pid_in(machine.folder / "pid"))
    usual = supervisor.rlimit(psutil.RLIMIT_FSIZE)
    supervisor.rlimit(psutil.RLIMIT_FSIZE, (9, usual[1]))  # As a full disk does, it cuts a line.
    (machine.folder / "a").touch()
    await soon(lambda: (machine.folder / "log").stat().st_size)
    supervisor.rlimit(psutil.RLIMIT_FSIZE, usual)
    (machine.folder / "b").touch()
    await machine.ending()
    assert machine.output() == b"on\n"
    assert machine.output("stderr").startswith(b"tidecell: output is missing here")
