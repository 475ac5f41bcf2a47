"""The preStop hook, on real process trees, followed by the signal that a kubelet sends."""

import os
import signal
import subprocess
from contextlib import suppress
from secrets import token_hex

import pytest

from tests.live import PATIENCE, eventually
from tidecell.backends.kubernetes.pods.scripts import pre_stop_command

# It saves if it was asked once, and its helper, which would obey a signal, is still there.
SAVER = """
import signal, subprocess, time
asked = []
signal.signal(signal.SIGTERM, lambda *_: asked.append(1))
helper = subprocess.Popen("trap exit TERM; touch ready; sleep 600 & wait", shell=True)
while not asked:
    time.sleep(0.01)
time.sleep(0.3)
print("saved" if asked == [1] and helper.poll() is None else "lost", flush=True)
"""
WAITS = "import os, signal; signal.signal(15, lambda *_: 0); os.system('python saver.py')"
# As torchrun does, it sets a variable for its workers and passes a signal on to their groups.
LAUNCHES = (
    "import os, signal, subprocess; signal.signal(15, lambda *_: os.killpg(0, 9)); "
    "subprocess.run('TORCHELASTIC_RUN_ID=1 exec python saver.py', shell=True)"
)
SHAPES = {
    "alone": "exec python saver.py",
    "behind two shells": "bash -c 'python saver.py; echo went on'; echo went on",
    "in a pipeline": "python saver.py | cat",
    "under a trap that forwards": "trap 'kill $!; wait' TERM; python saver.py & wait",
    "under timeout": "timeout --foreground 600 python saver.py",
    "under a script that waits": f'exec python -c "{WAITS}"',
    "under a launcher": f'exec python -c "{LAUNCHES}"',
}


def stopped(folder, command, shell="/bin/sh"):
    """What it printed before its first process exited, since a container ends with that."""
    (folder / "saver.py").write_text(SAVER)
    env = os.environ | {"TIDECELL_POD": token_hex()}
    with (folder / "out").open("w") as out:
        first = subprocess.Popen(
            command, shell=True, cwd=folder, env=env, stdout=out, start_new_session=True
        )
    try:
        eventually((folder / "ready").exists)
        hook = [shell, *pre_stop_command(env["TIDECELL_POD"])[1:]]
        with subprocess.Popen(hook, env=env) as running:
            try:
                eventually(lambda: running.poll() is not None or first.poll() is not None)
                first.terminate()
                first.wait(PATIENCE)
            finally:
                running.kill()
        return (folder / "out").read_text()
    finally:
        with suppress(ProcessLookupError):
            os.killpg(first.pid, signal.SIGKILL)
        first.wait()


@pytest.mark.parametrize("shape", SHAPES)
def test_a_saving_program_is_told_once_and_keeps_its_helpers(tmp_path, shape):
    assert stopped(tmp_path, SHAPES[shape]) == "saved\n"


@pytest.mark.parametrize("shell", ["/bin/sh", "bash"])
def test_a_script_behind_a_shell_saves_in_its_trap_and_keeps_its_helpers(tmp_path, shell):
    save = "sleep 0.3 && kill -0 $! && echo saved; exit"
    script = f"trap '{save}' TERM; sleep 600 & sh -c 'touch ready; sleep 600'"
    (tmp_path / "train.sh").write_text(script)
    assert stopped(tmp_path, "sh train.sh; echo went on", shell) == "saved\n"


def test_a_tree_that_handles_nothing_ends_at_once(tmp_path):
    assert stopped(tmp_path, "sleep 600 & touch ready; sleep 600 | cat; echo went on") == ""
