"""`tidecell.stop_requested`."""

import signal
from functools import cache
from types import FrameType


def stop_requested() -> bool:
    """Whether this process has been asked to stop, so that it should save and exit.

    The first call, which must be from the main thread, makes SIGTERM set this in place of killing
    the process. A handler that was there already is still called.
    """
    return bool(_requests())


@cache
def _requests() -> list[int]:
    received: list[int] = []

    def note(number: int, frame: FrameType | None) -> None:
        received.append(number)
        if callable(before):
            before(number, frame)

    before = signal.getsignal(signal.SIGTERM)
    signal.signal(signal.SIGTERM, note)
    return received
