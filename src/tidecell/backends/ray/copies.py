"""Copying an attempt's output into its workload's log once, wherever the server is killed."""

from contextlib import suppress
from pathlib import Path

from tidecell.node import logs

_WIDTH = 64


class Copy:
    """A cursor says how far it was, how far it is about to be, and the log's size by then."""

    def __init__(self, log: Path, attempt: str) -> None:
        self.offset = 0  # In the node's file.
        self._log = log
        self._cursor = log.with_name(f"copied-{attempt}")
        logs.append(log, b"")
        with suppress(OSError, ValueError):
            before, after, size = map(int, self._cursor.read_text().split())
            self.offset = after if self._size() >= size else before
            self._note(self.offset, 0)  # Others are about to add to the log.

    def append(self, entries: bytes, end: int) -> None:
        self._note(end, self._size() + len(entries))
        logs.append(self._log, entries)
        self.offset = end

    def note_loss(self, label: str, node: str) -> None:
        logs.note(self._log, label, f"its last output may be missing here, since {node} was lost")

    def close(self) -> None:
        with suppress(OSError):
            self._cursor.unlink()

    def _size(self) -> int:
        try:
            return self._log.stat().st_size
        except OSError:
            return 0

    def _note(self, after: int, size: int) -> None:
        with suppress(OSError):
            self._cursor.parent.mkdir(parents=True, exist_ok=True)
            self._cursor.touch()
            with self._cursor.open("r+") as file:  # In place, so that it is never emptied.
                file.write(f"{self.offset} {after} {size}".ljust(_WIDTH))
