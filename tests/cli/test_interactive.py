import os
import select
import termios
from contextlib import suppress
from pathlib import Path

import pytest

from tests.live import PATIENCE, eventually


@pytest.fixture
def shell(shared):
    """`tidecell run -it` on a terminal, with a way to type and to wait for what it shows."""
    ours, theirs = os.openpty()
    termios.tcsetwinsize(ours, (31, 97))
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    options = "--name", "sh", "--gpu", 2, "--profile", "rl-training"
    process = shared.spawn("run", "-it", *options, "--", "sh", **streams)
    shown = bytearray()

    def shows(text):
        with suppress(OSError):
            while select.select([ours], [], [], 0)[0]:
                shown.extend(os.read(ours, 4096))
        return text.encode() in shown

    def types(keys, answer):
        os.write(ours, keys.encode())
        eventually(lambda: shows(answer))

    process.types = types
    eventually(lambda: not termios.tcgetattr(theirs)[3] & termios.ICANON)
    yield process
    assert termios.tcgetattr(theirs)[3] & termios.ICANON
    os.close(ours)
    os.close(theirs)


def test_a_shell_has_its_gpus_and_a_terminal_and_gives_its_exit_code(shared, shell):
    spec = shared.client.job("sh")["spec"]
    assert (str(spec["replicas"]), spec["retries"]) == ("1", 0)
    shell.types("echo gpus=$CUDA_VISIBLE_DEVICES $(stty size)\n", "gpus=0,1 31 97")
    shell.types("sh -c 'echo nap$((1 + 1)); exec sleep 600'\n", "nap2")
    shell.types("\x03", "^C")
    shell.types("exit 7\n", "exit 7")
    assert shell.wait(PATIENCE) == 7


def test_an_evicted_shell_is_told_why_and_is_not_resumed(shared, shell):
    shared.submit("urgent", gpu=2, priority="P0")
    shell.types("", "gave way to urgent")
    assert shell.wait(PATIENCE)
    assert shared.state_of("sh") == "cancelled"


def test_it_needs_a_terminal(shared):
    with Path(os.devnull).open() as nothing:
        assert "needs a terminal" in shared.cli("run", "-it", stdin=nothing, code=2).stderr
