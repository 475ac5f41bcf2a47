"""Who is told of a stop, in each shape of process tree."""

import pytest

from tests.live import is_gone, soon
from tidecell.messages.inputs import Cause

pytestmark = pytest.mark.anyio

# It saves only if each helper is still alive a while after the request, and it was asked once.
SAVER = """
import os, signal, subprocess, sys, time
from pathlib import Path

def is_alive(pid):
    stat = Path(f"/proc/{pid}/stat")
    return stat.exists() and stat.read_text().split()[2] not in "ZT"

name, *commands = sys.argv[1:]
asked = []
signal.signal(signal.SIGTERM, lambda *_: asked.append(1))
for command in commands:
    subprocess.Popen(command, shell=True)
while len(list(Path().glob("helper-*"))) < int(Path("helpers").read_text()):
    time.sleep(0.01)
Path(f"ready-{name}").touch()
while not asked:
    time.sleep(0.01)
Path(f"asked-{name}").touch()
while len(list(Path().glob("asked-*"))) < len(list(Path().glob("ready-*"))):
    time.sleep(0.01)
time.sleep(float(Path("seconds").read_text()))
assert all(is_alive(path.name[7:]) for path in Path().glob("helper-*"))
assert subprocess.run("sleep 0.1", shell=True).returncode == 0
assert len(asked) == 1
print("saved", flush=True)
"""
HELPER = """
import os, signal, socket, sys, time
if "handles" in sys.argv:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
if "listens" in sys.argv:
    server = socket.create_server(("127.0.0.1", 0))
open(f"helper-{os.getpid()}", "w").close()
time.sleep(600)
"""
LAUNCHER = """
import os, signal, subprocess, sys
command = [sys.executable, "saver.py", "a", "python helper.py handles"]
if "waits" in sys.argv:
    signal.signal(signal.SIGTERM, lambda *_: None)
if "shell" in sys.argv:
    command = ["sh", "-c", '"$@"; echo went on', "sh", *command]
if "kills" in sys.argv:
    signal.signal(signal.SIGTERM, lambda *_: os.killpg(0, signal.SIGKILL))
    os.environ["TORCHELASTIC_RUN_ID"] = "1"
if "relays" in sys.argv:
    for line in subprocess.Popen(command, stdout=subprocess.PIPE, text=True).stdout:
        print(line, end="", flush=True)
else:
    subprocess.run(command)
"""
WITH_WORKER = "python saver.py a 'python helper.py handles'"
SHAPES = {
    "alone": f"exec {WITH_WORKER}",
    "behind a shell": f"{WITH_WORKER}; echo went on",
    "behind two shells": f'bash -c "{WITH_WORKER}; echo went on"; echo went on',
    "with a helper in a session of its own": "python saver.py a 'setsid python helper.py'",
    "beside a background helper": "python helper.py & python saver.py a; echo went on",
    "beside a daemon": "(setsid python helper.py &); python saver.py a",
    "beside a server": "python helper.py handles listens & python saver.py a; true",
    "in a pipeline": f"{WITH_WORKER} | cat | sort",
    "in the background": f"{WITH_WORKER} & wait",
    "under a trap that does not forward": f"trap : TERM; {WITH_WORKER}",
    "under a trap that forwards": f"trap 'kill $!; wait' TERM; {WITH_WORKER} & wait",
    "under a trap that cleans up": f"bash -c \"trap 'kill 0' EXIT; {WITH_WORKER}; true\"",
    "under timeout": f"timeout 600 {WITH_WORKER}",
    "under a script that waits": "exec python launcher.py waits",
    "behind a shell that a script waits for": "exec python launcher.py waits shell",
    "under make": f'echo "all:; @{WITH_WORKER}" > Makefile; exec make',
    "under a script that relays its output": "exec python launcher.py relays",
    "under a launcher that signals whole groups": "exec python launcher.py kills",
}


async def stopped_when_ready(machine, command, helpers=1, savers=1, grace=600, saves_for=0.3):
    for name, text in {"saver": SAVER, "helper": HELPER, "launcher": LAUNCHER}.items():
        (machine.folder / f"{name}.py").write_text(text)
    (machine.folder / "helpers").write_text(str(helpers))
    (machine.folder / "seconds").write_text(str(saves_for))
    machine.start(command)
    await soon(lambda: len(list(machine.folder.glob("ready-*"))) == savers)
    machine.runs.stop("r", grace)
    assert (await machine.ending())[0] is Cause.STOPPED
    assert all(is_gone(int(path.name[7:])) for path in machine.folder.glob("helper-*"))
    return machine.output()


@pytest.mark.parametrize("shape", SHAPES)
async def test_a_saving_program_is_told_once_and_keeps_its_helpers(machine, shape):
    assert await stopped_when_ready(machine, SHAPES[shape]) == b"saved\n", machine.output("stderr")


async def test_programs_side_by_side_are_told_together(machine):
    command = "cp saver.py other.py; python other.py a & python saver.py b; true"
    assert await stopped_when_ready(machine, command, helpers=0, savers=2) == b"saved\nsaved\n"


async def test_a_script_that_saves_in_its_trap_keeps_its_helpers(machine):
    save = "sleep 0.3 && kill -0 $! && echo saved; exit"
    command = f"trap '{save}' TERM; python helper.py & touch ready-a; sleep 600"
    assert await stopped_when_ready(machine, command) == b"saved\n"


async def test_a_script_whose_trap_waits_for_its_background_jobs_ends(machine):
    command = "trap 'wait; echo saved' TERM; sleep 600 & touch ready-a; wait"
    assert await stopped_when_ready(machine, command, grace=4) == b"saved\n"


async def test_a_background_job_that_a_trap_tells_in_its_own_way_has_time_to_save(machine):
    work = "touch ready-a; until [ -e stop ]; do sleep 0.05; done; sleep 1.5; echo saved"
    command = f"trap 'touch stop; wait' TERM; sh -c '{work}' & wait"
    assert await stopped_when_ready(machine, command) == b"saved\n"


@pytest.mark.parametrize(
    "command",
    [
        "sleep 600 & (setsid sleep 600 &); touch ready-a; sleep 600 | sleep 600",
        "python helper.py handles & until ls helper-*; do :; done >&2; touch ready-a; sleep 600",
        "touch ready-a; while true; do sleep 600 & sleep 0.01; done",
    ],
)
async def test_a_tree_that_saves_nothing_ends_without_waiting_for_its_grace(machine, command):
    assert await stopped_when_ready(machine, command) == b""
    assert not machine.endings["r"].killed


@pytest.mark.parametrize("method", ["fork", "spawn"])
async def test_every_process_that_asks_stop_requested_is_told(machine, method):
    (machine.folder / "actors.py").write_text(f"""
import multiprocessing, time, tidecell
def act(name):
    tidecell.stop_requested()
    open(f"ready-{{name}}", "w").close()
    while not tidecell.stop_requested():
        time.sleep(0.01)
    print("saved", flush=True)
if __name__ == "__main__":
    tidecell.stop_requested()
    actor = multiprocessing.get_context("{method}").Process(target=act, args=["a"])
    actor.start()
    act("b")
    actor.join(600)
""")
    assert await stopped_when_ready(machine, "python actors.py", savers=2) == b"saved\nsaved\n"


async def test_a_sweep_that_handles_nothing_is_not_kept_going_by_its_later_runs(machine):
    (machine.folder / "sweep.py").write_text("""
import os, signal, time
while True:
    reader, writer = os.pipe()
    if not os.fork():
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        open("ready-a", "w").close()
        signal.sigwait([signal.SIGTERM])
        os.close(writer)  # The next run begins while this one is still leaving.
        time.sleep(0.2)
        os._exit(0)
    os.close(writer)
    os.read(reader, 1)
""")
    await stopped_when_ready(machine, "exec python sweep.py", grace=10)
    assert not machine.endings["r"].killed


async def test_a_worker_that_exits_with_a_code_does_not_make_torchrun_end_a_savers_helpers(machine):
    (machine.folder / "torchrun.py").write_text("""
import os, signal, subprocess, time
signal.signal(signal.SIGTERM, lambda *_: None)
env = os.environ | {"TORCHELASTIC_RUN_ID": "1"}
waits = "import os, signal; signal.pthread_sigmask(0, [15]); os.mkdir('b'); signal.sigwait([15])"
quitter = subprocess.Popen(["python", "-c", waits + "; os.mkdir('c'); os._exit(143)"], env=env)
while not os.path.exists("b"):
    time.sleep(0.01)
saver = ["python", "saver.py", "a", "python helper.py handles"]
saver = subprocess.Popen(saver, env=env, start_new_session=True)
while not os.path.exists("c"):
    time.sleep(0.01)
time.sleep(0.7)  # The real one looks at its workers from time to time too.
if saver.poll() is None:
    os.killpg(saver.pid, signal.SIGTERM)
""")
    assert await stopped_when_ready(machine, "exec python torchrun.py", saves_for=1.2) == b"saved\n"
