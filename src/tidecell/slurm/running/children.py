"""The processes of the script and of tasks, with what they have used."""

import os
import subprocess
import threading
from contextlib import suppress

from tidecell.slurm.accounting import Usage


class Child:
    """Popen's own waiting would throw the usage away. Any thread may call it."""

    def __init__(self, process: "subprocess.Popen[bytes]") -> None:
        self.pid, self.usage = process.pid, Usage(0.0, 0.0, 0)
        self._process, self._lock = process, threading.Lock()

    def poll(self) -> int | None:
        """Its exit code, or less than 0 for a signal."""
        with self._lock:
            if self._process.returncode is None:
                pid, status, used = os.wait4(self.pid, os.WNOHANG)
                if pid:
                    self.usage = Usage(used.ru_utime, used.ru_stime, used.ru_maxrss * 1024)
                    self._process.returncode = os.waitstatus_to_exitcode(status)
            return self._process.returncode

    def wait(self) -> int:
        while (status := self.poll()) is None:
            with suppress(ChildProcessError):  # Another thread has just seen it exit.
                os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)
        return status

    def send_signal(self, number: int) -> None:
        with self._lock, suppress(PermissionError):
            if self._process.returncode is None:
                os.kill(self.pid, number)
