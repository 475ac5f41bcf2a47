import subprocess
import sys

import pytest

EXITS = "signal.signal(signal.SIGTERM, lambda *_: (print('theirs'), sys.exit(15)))"
ASKS = "tidecell.stop_requested()"


@pytest.mark.parametrize("steps", [(EXITS, ASKS), (ASKS, EXITS, ASKS)])
def test_a_librarys_handler_is_called_but_does_not_end_the_program_before_it_saves(steps):
    lines = ["import signal, sys, tidecell", *steps, "signal.raise_signal(signal.SIGTERM)"]
    program = "\n".join([*lines, f"print({ASKS})"])
    assert subprocess.check_output([sys.executable, "-c", program]) == b"theirs\nTrue\n"


def test_a_program_that_asks_can_still_end_the_children_that_it_forks():
    """A pool ends its workers with SIGTERM, and so does Python's exit its daemons."""
    program = f"""
import multiprocessing, time, tidecell
{ASKS}
forks = multiprocessing.get_context("fork")
began = forks.Event()
child = forks.Process(target=lambda: (began.set(), time.sleep(10)))
child.start()
began.wait()
child.terminate()
child.join()
print(child.exitcode, {ASKS})
"""
    assert subprocess.check_output([sys.executable, "-c", program]) == b"-15 False\n"
