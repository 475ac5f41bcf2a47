"""Joining this process's streams, terminal and signals to a command inside a replica."""

import os
import select
import signal
import sys
import termios
import threading
import time
import tty
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any

from tidecell.cli.terminal import Data
from tidecell.messages.tunnels import CHUNK
from tidecell.specs import InputError

if TYPE_CHECKING:
    from tidecell.client.client import Client
    from tidecell.client.processes import Process

# The user's own shell if the replica has it. The one who runs this may be on another machine.
SHELL = ["/bin/sh", "-c", 'exec "$(command -v "${SHELL:-bash}" || command -v bash || echo sh)"']

_PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
_TWICE_WITHIN = 1.0


def attach(
    client: "Client",
    job: int | str,
    command: Sequence[str],
    stdin: bool,
    has_terminal: bool,
    env: dict[str, str],
    **options: Any,
) -> tuple[int, Data]:
    """The command's exit code, and where it ran."""
    if has_terminal and stdin:
        need_terminal()
    if has_terminal:
        env = {"TERM": os.environ.get("TERM", "xterm")} | env
    size = _size() if has_terminal else None
    with ExitStack() as stack:
        process = client.spawn(job, command, env=env, stdin=stdin, terminal=size, **options)
        stack.enter_context(process)
        if has_terminal:
            _handle(stack, signal.SIGWINCH, lambda _: process.resize(*_size()))
        if has_terminal and stdin:
            stack.callback(_restore, termios.tcgetattr(0))
            tty.setraw(0, termios.TCSANOW)
        else:
            _pass_signals_on(stack, process)
        for number in (signal.SIGHUP, *[signal.SIGTERM] * (has_terminal and stdin)):
            _handle(stack, number, lambda number: sys.exit(128 + number))
        if stdin:
            threading.Thread(target=_feed, args=[process, has_terminal], daemon=True).start()
        try:
            for stream, data in process:
                _write(2 if stream == "stderr" else 1, data)
        except BrokenPipeError:
            return 128 + signal.SIGPIPE, process.place
        return process.wait(), process.place


def need_terminal() -> None:
    if not os.isatty(0):
        raise InputError("-it needs a terminal")


def _pass_signals_on(stack: ExitStack, process: "Process") -> None:
    interrupted_at = -_TWICE_WITHIN

    def pass_on(number: int) -> None:
        nonlocal interrupted_at
        if number == signal.SIGINT:
            # The way out from a command that ignores it.
            if time.monotonic() < interrupted_at + _TWICE_WITHIN:
                raise KeyboardInterrupt
            interrupted_at = time.monotonic()
        process.send_signal(number)

    for number in _PASSED_ON:
        _handle(stack, number, pass_on)


def _handle(stack: ExitStack, number: int, handler: Callable[[int], object]) -> None:
    """Unless it is ignored, as under `nohup`."""
    if signal.getsignal(number) != signal.SIG_IGN:
        stack.callback(signal.signal, number, signal.signal(number, lambda n, _: handler(n)))


def _feed(process: "Process", has_terminal: bool) -> None:
    with suppress(OSError):
        while select.select([0], [], []) and (data := os.read(0, CHUNK)) and process.write(data):
            continue
    if not has_terminal:
        process.close_input()
    elif not os.isatty(0):  # The terminal has gone, and may not have sent SIGHUP.
        process.close()


def _write(file: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(file, data) :]
        except BlockingIOError:  # Another program has made the pipe non-blocking.
            select.select([], [file], [])


def _size() -> tuple[int, int]:
    for file in (0, 1, 2):
        with suppress(termios.error):
            return termios.tcgetwinsize(file)
    return 24, 80


def _restore(settings: list[Any]) -> None:
    with suppress(termios.error):
        termios.tcsetattr(0, termios.TCSADRAIN, settings)
