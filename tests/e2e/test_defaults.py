"""What a job gets, and what becomes of it, when its user has set nothing special."""

import os
import resource
import signal
import subprocess
import sys
import time

import pytest

from tests.live import TWO_TENANTS, eventually, is_gone, pid_in, until_exists
from tidecell import InputError
from tidecell.node import watcher

LOCAL = "{kind: Nodes, names: local, type: big}"


def test_a_command_inherits_what_it_would_from_the_submitters_shell(shared):
    def as_its_shell_has_it():
        os.umask(0o077)
        os.nice(3)
        resource.setrlimit(resource.RLIMIT_NOFILE, (777, 777))

    script = "echo $OMP_NUM_THREADS; ulimit -n; touch private; stat -c %a private; nice"
    env = shared.env | {"OMP_NUM_THREADS": "7"}
    ran = shared.cli("run", "--", "sh", "-c", script, env=env, preexec_fn=as_its_shell_has_it)
    *inherited, nice = ran.stdout.split()
    assert inherited == ["7", "777", "600"]
    assert int(nice) >= 3


def test_a_command_ignores_no_signal_that_its_server_was_told_to(live):
    live.server = live.spawn("up", preexec_fn=lambda: signal.signal(signal.SIGUSR1, signal.SIG_IGN))
    eventually((live.state / "url").exists)
    ran = live.cli("run", "--", "grep", "SigIgn", "/proc/self/status")
    ignored = int(ran.stdout.split()[1], 16)
    # glibc keeps two signals for itself, which no program can reset, and make ignores one of them.
    assert [number for number in signal.valid_signals() if ignored >> (number - 1) & 1] == []


def test_workers_divide_the_cpus_and_a_job_passes_its_own_share_on_to_nobody(live):
    live.env.pop("OMP_NUM_THREADS", None)
    live.up().apply("{kind: NodeType, name: big, cpu: 64, memory: 1Gi}\n---\n" + LOCAL)
    show = "echo $OMP_NUM_THREADS"

    def threads(script, *options):
        return live.cli("run", "--cpu", 8, *options, "--", "sh", "-c", script).stdout.split()

    assert threads(show) == ["8"]
    assert threads(show, "--gpu", 2) == ["4"]
    assert threads(f"{show} # torchrun --nproc_per_node=4 train.py") == ["2"]
    assert threads(f"{show} # torchrun --nproc 2 train.py") == ["4"]
    assert threads(f"{show} # torchrun --nproc-per-node auto train.py") == ["1"]
    assert threads(f"{show} # mpirun --bind-to none -np 4 solver") == ["2"]
    assert threads(f"tidecell run --cpu 3 -- sh -c '{show}'") == ["3"]


def test_a_node_takes_only_so_many_replicas_whatever_they_book(live):
    live.up()
    for declared in ("", "{kind: NodeType, name: big, cpu: 1, memory: 1Gi, custom: {ssd: 1}}"):
        if declared:
            live.apply(f"{declared}\n---\n{LOCAL}")
        with pytest.raises(InputError, match=r"can never run.*room for \d{3,4}\b"):
            live.client.dry_run("true", cpu=0, replicas=20_000)


def test_with_no_server_a_time_limit_holds_and_ends_keep_their_times(live):
    live.up().submit("ends", f"echo $PPID > ends; {until_exists('go')}")
    live.submit("limited", "echo $PPID > limited; sleep 600", time_limit=3)
    supervisors = [pid_in(live.folder / name) for name in ("ends", "limited")]
    live.down(signal.SIGKILL)
    (live.folder / "go").touch()
    eventually(lambda: all(map(is_gone, supervisors)))
    ended = time.time()
    time.sleep(1.1)  # News that is under a second old counts as of now.
    live.up()
    ends, limited = map(live.finished, ("ends", "limited"))
    assert (ends["state"], limited["outcome"]) == ("succeeded", "timed_out")
    assert max(ends["finished_at"], limited["finished_at"]) <= ended
    assert ends["run_time"] == pytest.approx(ends["finished_at"] - ends["started_at"])


def test_a_job_that_removes_its_run_folder_runs_once(shared):
    job = shared.finished(shared.submit("tidy", "rm -rf $TIDECELL_RUN_DIR; true"))
    assert (job["state"], job["starts"]) == ("succeeded", 1)


def test_a_borrower_is_told_its_cap_and_its_story_has_the_kill(live):
    live.up().apply(TWO_TENANTS + "---\n{kind: Settings, max_loan_grace: 0.2s}")
    options = ["--name", "slow", "--tenant", "lab/a", "--gpu", 2, "--cpu", 0.1, "--grace", "90s"]
    command = ["--", "sh", "-c", "trap '' TERM; echo ready; sleep 600"]
    assert "borrow: true accepts that" in live.cli("run", "-d", *options, *command, code=2).stderr
    told = live.cli("run", "-d", "--borrow", *options, *command).stderr
    assert "on loan its grace is 0.2s, not 1m30s" in told
    live.writes("slow", "ready")
    live.finished(live.submit("owner", "true", tenant="lab/b", gpu=1))
    described = " ".join(live.cli("describe", "slow").stdout.split())
    assert "on loan 0.2s" in described.replace("_", " ").replace(":", "")
    assert "was killed at the end of its grace" in described


def test_adopting_needs_no_pidfd_open_in_python(tmp_path):
    """The Python that conda ships lacks it."""
    script = "import os, runpy; del os.pidfd_open\n"
    script += f"runpy.run_path({watcher.__file__!r}, None, '__main__')"
    env = {"TIDECELL_RUN_DIR": str(tmp_path), "TIDECELL_HOST": "127.0.0.1", "PORT": "0"}
    with subprocess.Popen(["sleep", "600"]) as game:
        command = [sys.executable, "-I", "-S", "-c", script, "pid", str(game.pid)]
        with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as watching:
            first = watching.stdout.readline()
            game.kill()
            second = watching.stdout.readline()
            watching.kill()
    assert "watching process" in first
    assert "has exited" in second
