"""Working something out in a forked copy of the server, which holds up nobody.

The child has the core as it was at that moment, at no cost of copying, and an interpreter lock of
its own. It may change the core as it likes, but has no files, so it cannot reach the store.
"""

import asyncio
import gc
import os
import pickle
import resource
import signal
import time
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Generic, NoReturn, TypeVar

from tidecell.messages.reasons import Reason, RefusedError
from tidecell.server.writer import UnavailableError
from tidecell.specs import InputError

T = TypeVar("T")

MOST_CPU_SECONDS = 60  # The kernel then kills the child, also one whose server has died.
_SEARCH_FOR = 5.0  # Seconds of CPU, for what an answer can do without.
_NICENESS = 2


def search_time() -> Callable[[], bool]:
    """Whether there is still time to look for a remedy or an estimate."""
    until = time.process_time() + _SEARCH_FOR
    return lambda: time.process_time() < until


class Fork(Generic[T]):
    """A child that works out one answer. Await `answer`, or else call `close`."""

    cpu_spent = 0.0  # By all children so far.

    def __init__(self, work: Callable[[], T]) -> None:
        reading, writing = os.pipe()
        self._pipe = os.fdopen(reading, "rb", buffering=0)
        try:
            # Python warns that another thread may hold a lock, but the child only computes.
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                self._pid = os.fork()
            if not self._pid:
                _be_the_child(work, writing)
        except OSError as error:
            self._pipe.close()
            raise UnavailableError(f"the server cannot work that out: {error.strerror}") from None
        finally:
            os.close(writing)

    async def answer(self) -> T:
        """Raises the InputError that the work did."""
        loop, reader = asyncio.get_running_loop(), asyncio.StreamReader()
        try:
            protocol = asyncio.StreamReaderProtocol(reader)
            transport, _ = await loop.connect_read_pipe(lambda: protocol, self._pipe)
            try:
                said = await reader.read()
            finally:
                transport.close()
        finally:
            self.close()
        try:
            answer: T
            answer, refusal, fault, cpu = pickle.loads(said)
        except (EOFError, pickle.UnpicklingError):
            message = f"working that out takes over {MOST_CPU_SECONDS} s, or too much memory"
            raise RefusedError(Reason("too_costly", message)) from None
        Fork.cpu_spent += cpu
        if fault:
            raise RuntimeError(f"a fork of the server failed:\n{fault}")
        if refusal:
            kind, arguments, fields = refusal
            error = kind.__new__(kind, *arguments)
            vars(error).update(fields)
            raise error
        return answer

    def close(self) -> None:
        if self._pid:
            os.kill(self._pid, signal.SIGKILL)
            # A large process takes a while to end.
            asyncio.get_running_loop().run_in_executor(None, os.waitpid, self._pid, 0)
            self._pid = 0
            self._pipe.close()


def _be_the_child(work: Callable[[], object], pipe: int) -> NoReturn:
    try:
        # If the server dies, its locks and sockets must not live on here.
        signal.set_wakeup_fd(-1)
        os.closerange(0, pipe)
        os.closerange(pipe + 1, os.sysconf("SC_OPEN_MAX"))
        gc.freeze()  # A collection would copy every page, and close files by their old numbers.
        _stay_small()
        answer = refusal = fault = None
        try:
            answer = work()
        except InputError as error:
            refusal = type(error), error.args, vars(error)
        except Exception:
            fault = traceback.format_exc()
        with os.fdopen(pipe, "wb") as file:
            file.write(pickle.dumps((answer, refusal, fault, time.process_time())))
    finally:
        os._exit(0)


def _stay_small() -> None:
    """The server comes first for CPU and memory."""
    os.nice(_NICENESS)
    with suppress(ValueError):  # The server's own limit is lower.
        resource.setrlimit(resource.RLIMIT_CPU, (MOST_CPU_SECONDS, MOST_CPU_SECONDS))
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
