"""Stands in for a process that Tidecell adopts: `watcher.py pid|pid_file|unit VALUE`.

It says which process that is, and answers probes for as long as there is one. So it can be stopped
and started like any replica, while the process itself is never signalled.
"""

import os
import select
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

if __package__:
    from tidecell.node import supervisor
else:
    sys.path.append(str(Path(__file__).parent))
    import supervisor  # type: ignore[import-not-found,no-redef]

ADOPTED = "adopted"

_LOOK_EVERY = 2.0


def find(kind: str, value: str) -> int:
    if kind == "pid_file":
        value = Path(value).read_text(encoding="utf-8-sig").partition("\n")[0]
    elif kind == "unit":
        ask = ["systemctl", "show", "--property=MainPID", "--value", "--", value]
        value = subprocess.run(ask, stdout=subprocess.PIPE, text=True, check=True).stdout
    if not value.strip().isdecimal() or not 2 <= int(value) < 2**31:
        raise ValueError("it names no running process")
    return int(value)


def watch(pid: int) -> None:
    """Returns once the process has exited."""
    note, exits = Path(os.environ["TIDECELL_RUN_DIR"], ADOPTED), supervisor.open_process(pid)
    address = (os.environ["TIDECELL_HOST"], int(os.environ["PORT"]))
    try:
        if select.select([exits], [], [], 0)[0]:
            raise ProcessLookupError(0, "it has exited")
        with socket.create_server(address) as probes:
            note.write_text(str(pid))
            print(f"tidecell: watching process {pid}", flush=True)
            while exits not in select.select([exits, probes.fileno()], [], [])[0]:
                probes.accept()[0].close()
    finally:
        note.unlink(missing_ok=True)
        os.close(exits)


def main(kind: str, value: str) -> None:
    told = ""
    while True:
        try:
            watch(pid := find(kind, value))
            news = f"process {pid} has exited"
        except (OSError, ValueError, OverflowError, subprocess.SubprocessError) as error:
            news = f"cannot adopt {kind} {value}: {getattr(error, 'strerror', error)}"
        if news != told:
            print(f"tidecell: {(told := news)}", flush=True)
        # Whatever gets a bare id next is some other process.
        if kind == "pid":
            signal.pause()
        time.sleep(_LOOK_EVERY)


if __name__ == "__main__":
    main(*sys.argv[1:])
