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
