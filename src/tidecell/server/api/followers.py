"""Clients that follow logs, and how far each has read, so that trimming takes nothing from them."""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

_GRACE = 30.0  # For a follower with no connection to make one, or to read on.
_GRACE_AFTER_RESTART = 900.0  # Longer, since a suspended process cannot connect again.
_PROBE_EVERY = 2.0


@dataclass(slots=True)
class _Follower:
    # It reads an array's logs in turn. For the id of the last, these are the id of the one that it
    # has reached and its offset in that.
    places: dict[int, tuple[int, int]] = field(default_factory=dict)
    connections: int = 0
    expires: float = 0.0


class Followers:
    """A file keeps them over a restart. Use it only in the event loop."""

    def __init__(self, folder: Path) -> None:
        self._file = folder / "followers.json"
        self._followers: dict[str, _Follower] = {}
        self._closing = asyncio.Event()
        self._saved = "{}"
        with suppress(OSError, ValueError):
            self._saved = self._file.read_text()
            for key, kept in json.loads(self._saved).items():
                places = {last: (first, offset) for last, first, offset in kept}
                self._followers[key] = _Follower(places, 0, time.monotonic() + _GRACE_AFTER_RESTART)

    def expect(self, key: str, workloads: range) -> None:
        """It will read each of their logs from the start."""
        self._renewed(key).places.setdefault(workloads[-1], (workloads[0], 0))
        self._save()

    def reach(self, key: str, workload: int, offset: int | None) -> None:
        """It has read the log up to that offset, or with None all that there will be."""
        places = self._renewed(key).places
        last = next((end for end, (first, _) in places.items() if first <= workload <= end), None)
        if last is not None:
            del places[last]
        if offset is not None:
            places[last or workload] = workload, offset
        elif last is not None and workload < last:
            places[last] = workload + 1, 0
        if last is None or offset is None:
            self._save()

    async def stay(self, key: str) -> AsyncIterator[bytes]:
        """An answer that never ends. Its writes find out a connection that has silently broken."""
        follower = self._renewed(key)
        follower.connections += 1
        try:
            while not self._closing.is_set():
                yield b"\n"
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._closing.wait(), _PROBE_EVERY)
        finally:
            follower.connections -= 1
            self._renewed(key)

    def unread(self) -> "Unread":
        """It forgets the followers that have vanished."""
        now = time.monotonic()
        self._followers = {
            key: each
            for key, each in self._followers.items()
            if each.connections or each.expires > now
        }
        self._save()
        return Unread([row for each in self._followers.values() for row in _rows(each)])

    def close(self) -> None:
        self._closing.set()

    def _renewed(self, key: str) -> _Follower:
        follower = self._followers.setdefault(key, _Follower())
        follower.expires = time.monotonic() + _GRACE
        return follower

    def _save(self) -> None:
        text = json.dumps({key: _rows(f) for key, f in self._followers.items() if f.places})
        if text != self._saved:
            with suppress(OSError):  # On a full disk, nothing is spared for a follower anyway.
                (draft := self._file.with_suffix(".new")).write_text(text)
                draft.replace(self._file)
                self._saved = text


@dataclass(frozen=True, slots=True)
class Unread:
    """What followers had yet to read at one moment. Any thread may use it."""

    rows: list[tuple[int, int, int]]

    def reached(self) -> set[int]:
        return {first for _, first, _ in self.rows}

    def offset_in(self, workload: int) -> int | None:
        """None if nobody follows its log."""
        offsets = (
            offset if workload == first else 0
            for last, first, offset in self.rows
            if first <= workload <= last
        )
        return min(offsets, default=None)


def _rows(follower: _Follower) -> list[tuple[int, int, int]]:
    return [(last, first, offset) for last, (first, offset) in follower.places.items()]
