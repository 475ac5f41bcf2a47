"""`tidecell.stop_requested`."""

import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from types import FrameType

_received: list[int] = []
_listener: int | None = None  # The process that has made the first call.


def stop_requested() -> bool:
    """Whether this process has been asked to stop, so that it should save and exit.

    The first call, which must be from the main thread, makes SIGTERM set this in place of killing
    the process. Any other handler is still called, but cannot end the process.
    """
    global _listener
    if _listener is None or threading.current_thread() is threading.main_thread():
        handler = signal.getsignal(signal.SIGTERM)
        # A library such as Ray may have put its own handler in the place of ours.
        if (_listener != os.getpid() or callable(handler)) and not isinstance(handler, _Handler):
            signal.signal(signal.SIGTERM, _Handler(handler))
        if _listener is None:
            _shelter_helpers()
        if _listener != os.getpid():
            _listener = os.getpid()
            _mark(True)
    return bool(_received)


class _Handler:
    def __init__(self, earlier: Callable[[int, FrameType | None], object] | int | None) -> None:
        self.earlier = earlier

    def __call__(self, number: int, frame: FrameType | None) -> None:
        _received.append(number)
        if callable(self.earlier):
            with suppress(SystemExit, KeyboardInterrupt):  # Ray's would exit before the save.
                self.earlier(number, frame)


def _shelter_helpers() -> None:
    if sys.platform == "linux":
        os.register_at_fork(after_in_child=_become_helper)
        if _is_under_torchrun():
            import multiprocessing

            for child in multiprocessing.active_children():
                with suppress(OSError):  # Only a child that is a plain fork can be moved.
                    os.setpgid(child.pid or 0, 0)


def _mark(is_caller: bool) -> None:
    """The supervisor tells every process that handles this signal, even a program's child."""
    if sys.platform == "linux":
        signal.signal(signal.SIGRTMAX - 1, (lambda *_: None) if is_caller else signal.SIG_DFL)


def _become_helper() -> None:
    _mark(False)
    # Pools and daemon processes are ended with SIGTERM, and their parent then waits for them.
    if isinstance(handler := signal.getsignal(signal.SIGTERM), _Handler):
        signal.signal(signal.SIGTERM, handler.earlier or signal.SIG_DFL)
    if _is_under_torchrun():
        os.setpgid(0, 0)


def _is_under_torchrun() -> bool:
    """To resize a job, torchrun signals each worker's process group. Helpers must be outside it."""
    return "TORCHELASTIC_RUN_ID" in os.environ
