"""The CPU's own counts of cycles, instructions and cache misses, where it lets us have them."""

import ctypes
import os
import platform
import resource
import struct
from collections.abc import Iterable

Event = tuple[int, int]  # A type and a config, as perf_event_open takes them.

HARDWARE: tuple[Event, ...] = ((0, 0), (0, 1), (0, 3))  # Cycles, instructions, cache misses.

_SYSCALL = {"x86_64": 298, "aarch64": 241}.get(platform.machine(), -1)
_WITH_TIMES = 3
_INHERITED_BY_USER_CODE = 1 << 1 | 1 << 5 | 1 << 6  # inherit, exclude_kernel, exclude_hv
_CLOSE_ON_EXEC = 8
_MAX_THREADS = 64
_OPEN_FILES = 65536

_libc = ctypes.CDLL(None, use_errno=True)


class Counters:
    """Of these threads, and all that they start later. Raises OSError if there are none."""

    def __init__(self, threads: Iterable[int], events: tuple[Event, ...] = HARDWARE) -> None:
        self._files: list[list[int]] = [[] for _ in events]
        try:
            for thread in list(threads)[:_MAX_THREADS]:
                for files, event in zip(self._files, events, strict=True):
                    files.append(_open(event, thread))
        except OSError:
            self.close()
            raise

    def totals(self) -> list[float]:
        """Scaled up for the time that a counter was lent to someone else."""
        counts = ([struct.unpack("=QQQ", os.read(file, 24)) for file in own] for own in self._files)
        return [
            sum(n * enabled / running for n, enabled, running in own if running) for own in counts
        ]

    def close(self) -> None:
        for files in self._files:
            while files:
                os.close(files.pop())


def why_missing(events: tuple[Event, ...] = HARDWARE) -> str | None:
    try:
        Counters([0], events).close()
    except PermissionError:
        return "kernel.perf_event_paranoid is above 2, or a sandbox forbids perf_event_open"
    except OSError:
        return "this CPU, or virtual machine, has no counters"
    return None


def allow_open_files() -> None:
    """Each counter of each thread is one, and a server also holds one for each replica."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))


def _open(event: Event, thread: int) -> int:
    fields = (event[0], 64, event[1], 0, 0, _WITH_TIMES, _INHERITED_BY_USER_CODE)
    attributes = ctypes.create_string_buffer(struct.pack("=IIQQQQQ16x", *fields))
    arguments = map(ctypes.c_long, (thread, -1, -1, _CLOSE_ON_EXEC))
    file: int = _libc.syscall(ctypes.c_long(_SYSCALL), attributes, *arguments)
    if file < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return file
