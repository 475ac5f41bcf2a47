"""Drawing a view again and again, until Ctrl-C."""

import io
import shutil
import time
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout, suppress

from tidecell.cli.terminal import say
from tidecell.client.errors import ServerError

EVERY = 2.0
_ENTER, _LEAVE, _HOME = "\x1b[?1049h\x1b[?25l", "\x1b[?25h\x1b[?1049l", "\x1b[H\x1b[J"


class _Screen(io.StringIO):
    def isatty(self) -> bool:
        return True


def keep_drawing(draw: Callable[[], None]) -> None:
    """`draw` prints the view. It fills the terminal, which is as it was afterwards."""
    print(_ENTER, end="")
    try:
        with suppress(KeyboardInterrupt):
            while True:
                print(_HOME + _drawn(draw), end="", flush=True)
                time.sleep(EVERY)
    finally:
        print(_LEAVE, end="", flush=True)


def _drawn(draw: Callable[[], None]) -> str:
    with redirect_stdout(_Screen()) as text, redirect_stderr(text):
        try:
            draw()
        except ServerError as error:
            say(f"{error}. Trying again.")
    width, height = shutil.get_terminal_size()
    lines = text.getvalue().splitlines()
    if len(lines) > height:
        lines[height - 1 :] = [f"and {len(lines) - height + 1:,} more lines"]
    return "\n".join(line[:width] for line in lines)
