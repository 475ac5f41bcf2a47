"""A command of Tidecell's on a terminal, as a user would run it."""

import os
import select
import signal
import termios
from contextlib import suppress

from tests.live import PATIENCE, eventually


class Terminal:
    def __init__(self, live, *arguments, **options):
        self._ours, self._theirs = os.openpty()
        termios.tcsetwinsize(self._ours, (31, 97))
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), self._theirs)
        self.process = live.spawn(*arguments, **streams | options)
        self.shown = b""

    def __enter__(self):
        eventually(lambda: self.is_raw() or self.process.poll() is not None)
        return self

    def __exit__(self, *_):
        print(self.shown.decode(errors="replace"))  # Pytest shows it if the test failed.
        os.close(self._ours)
        os.close(self._theirs)

    def is_raw(self):
        return not termios.tcgetattr(self._theirs)[3] & termios.ICANON

    def types(self, keys, answer=""):
        os.write(self._ours, keys.encode())
        eventually(lambda: self.shows(answer) or self.process.poll() is not None)
        assert self.shows(answer)

    def shows(self, text):
        with suppress(OSError):
            while select.select([self._ours], [], [], 0)[0]:
                self.shown += os.read(self._ours, 4096)
        return text.encode() in self.shown

    def resize(self, rows, columns):
        termios.tcsetwinsize(self._ours, (rows, columns))
        self.process.send_signal(signal.SIGWINCH)

    def exit_code(self):
        """It must leave the terminal as it found it."""
        code = self.process.wait(PATIENCE)
        assert not self.is_raw()
        return code
