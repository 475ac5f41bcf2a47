"""The processes of each replica, and their totals so far, from /proc."""

import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

_TICKS, _PAGE = os.sysconf("SC_CLK_TCK"), os.sysconf("SC_PAGE_SIZE")
_HOST_PID_NAMESPACE = "pid:[4026531836]"  # Fixed in the kernel.


@dataclass(slots=True)
class Process:
    """One process at one moment."""

    pid: int
    parent: int
    cpu: float  # Seconds, with the children that it has waited for.
    resident: int


class Trees:
    """The machine's processes at one moment, by parent."""

    def __init__(self) -> None:
        self._roots: set[int] = set()
        self._strangers: set[int] = set()  # No process ever joins a tree, so these are not read.

    def under(self, roots: Collection[int]) -> dict[int, list[Process]]:
        """Each root that still runs, followed by its descendants."""
        pids = {int(name) for name in os.listdir("/proc") if name.isdigit()}
        strangers = self._strangers & pids if self._roots.issuperset(roots) else set()
        known = {each.pid: each for each in map(process_of, pids - strangers) if each}
        children: dict[int, list[Process]] = {}
        for each in known.values():
            if each.pid not in roots:
                children.setdefault(each.parent, []).append(each)
        trees = {root: [known[root]] for root in roots if root in known}
        for tree in trees.values():
            for each in tree:
                tree += children.pop(each.pid, ())
        # One whose parent exited between two reads is looked at again.
        rest = (
            p
            for parent, own in children.items()
            for p in own
            if parent in known or parent in strangers or not parent
        )
        self._roots, self._strangers = set(roots), strangers | {each.pid for each in rest}
        return trees


def threads_of(pid: int) -> list[int]:
    try:
        return [int(name) for name in os.listdir(f"/proc/{pid}/task")]
    except OSError:
        return []


def schedules_of(pid: int) -> Iterator[tuple[int, tuple[int, int]]]:
    """Each thread, with the nanoseconds that it has run and has waited to."""
    for thread in threads_of(pid):
        if words := read(f"/proc/{pid}/task/{thread}/schedstat").split():
            yield thread, (int(words[0]), int(words[1]))


def disk_bytes_of(pid: int) -> int | None:
    """Read from and written to storage, with the children that it has waited for."""
    words = read(f"/proc/{pid}/io").split()
    return int(words[9]) + int(words[11]) if words else None


def sockets_of(pid: int) -> set[int] | None:
    """Their inodes, or None if this process may not see them."""
    try:
        names = os.listdir(f"/proc/{pid}/fd")
    except PermissionError:
        return None
    except OSError:
        return set()
    found = set()
    for name in names:
        try:
            target = os.readlink(f"/proc/{pid}/fd/{name}")
        except OSError:
            continue
        if target.startswith("socket:["):
            found.add(int(target[8:-1]))
    return found


def sees_all() -> bool:
    """Whether this process is in the machine's first namespace of process ids."""
    return str(Path("/proc/self/ns/pid").readlink()) == _HOST_PID_NAMESPACE


def read(path: str) -> bytes:
    """Nothing for a file that has gone or is closed to us. `open` would cost four times as much."""
    try:
        file = os.open(path, os.O_RDONLY)
        try:
            return os.read(file, 8192)
        finally:
            os.close(file)
    except OSError:
        return b""


def process_of(pid: int) -> Process | None:
    words = read(f"/proc/{pid}/stat").rpartition(b")")[2].split()
    if not words:
        return None
    return Process(pid, int(words[1]), sum(map(int, words[11:15])) / _TICKS, int(words[21]) * _PAGE)
