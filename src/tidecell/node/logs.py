"""The log that a job's supervisors share.

Each line is `TIME ROLE REPLICA STREAM F|P TEXT`. `F` ends a line of the output, and `P` does not.
`G` marks a gap, and its text says why output is missing there. A zero byte marks a gap too, since
a full disk can take nothing else.
"""

import ctypes
import os
import re
import time
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from shutil import disk_usage
from typing import BinaryIO

from tidecell.node.disks import is_disk_full

_PAGE_BYTES = 2**20
_BLOCK = 2**17
_PUNCH_HOLE = 0x03  # And keep the size.
_ENTRY = re.compile(
    rb"^[0-9.]+ ([\w.-]+) ([0-9]{1,9}) (stdout|stderr) ([FPG]) (.*)\n", re.MULTILINE
)
_LINE = re.compile(rb"[^\0\n][^\n]*\n|\0+\n?|\n")

_TRIMMED = "output is missing here: the log was trimmed to its last log_limit"
_UNCOPIED = "output is missing here: its node trimmed it before this server had copied it"
_DAMAGED = "output is missing here: the disk was full, or the log is damaged"

_Entry = tuple[bytes, ...]  # A role, a replica, a stream, a tag and the text.


@dataclass(slots=True)
class Output:
    """Some bytes that one replica wrote."""

    role: str
    replica: int
    stream: str
    data: bytes
    gap: bool = False  # Then `data` is Tidecell's own line about what is missing here.


@dataclass(slots=True)
class Excerpt:
    """A stretch of a log, and where to read on from."""

    outputs: list[Output]
    end: int  # The offset to go on from.
    more: bool = False
    start: int = 0  # The offset that it was read from.
    exists: bool = True


@dataclass(slots=True, frozen=True)
class Part:
    """Which of a log's output is wanted. Its gaps always are, since they may be anyone's."""

    role: str | None = None
    replica: int | None = None
    tail: int | None = None  # Then reading begins so many lines before the end.

    def has(self, entry: _Entry) -> bool:
        is_role = self.role is None or entry[0] == self.role.encode()
        return is_role and (self.replica is None or int(entry[1]) == self.replica)


WHOLE = Part()


def gap(text: str, role: str = "main", replica: int = 0) -> Output:
    return Output(role, replica, "stderr", f"tidecell: {text}\n".encode(), gap=True)


def read_log(path: Path, offset: int, part: Part = WHOLE) -> Excerpt:
    """A negative offset counts from the end."""
    try:
        with path.open("rb", buffering=0) as file:
            if part.tail is not None:
                offset = _start_of_tail(file, part, part.tail)
            elif offset < 0 and (offset := max(0, file.seek(0, os.SEEK_END) + offset)):
                offset = file.seek(offset - 1) + len(file.readline(_PAGE_BYTES))
            kept = _seek_kept(file, offset)
            page = file.read(_PAGE_BYTES)
            # Trimming meanwhile would have put zeros in place of part of the page.
            while (later := _seek_kept(file, kept)) != kept:
                kept, page = later, file.read(_PAGE_BYTES)
    except FileNotFoundError:
        return Excerpt([], max(0, offset), exists=False)
    more = len(page) == _PAGE_BYTES
    whole = page.rfind(b"\n") + 1
    whole = len(page) - len(page[whole:].lstrip(b"\0"))
    # No entry fills a page, so a full page without a line end is damage to step over.
    whole = whole or len(page) * more
    entries = _entries(page[:whole])
    if part.role is not None or part.replica is not None:
        entries = [each for each in entries if each[3] == b"G" or part.has(each)]
    outputs = _outputs(entries)
    if kept != offset:
        outputs.insert(0, gap(_TRIMMED))
    return Excerpt(outputs, kept + whole, more, offset)


def _start_of_tail(file: BinaryIO, part: Part, lines: int) -> int:
    """The offset of the part's last lines, or 0 if it has no more than those."""
    first, end, is_last = _seek_kept(file, 0), file.seek(0, os.SEEK_END), True
    while end > first:
        start = file.seek(max(first, end - _PAGE_BYTES))
        page = file.read(end - start)
        # The page's first entry may have begun before it, so that goes with the page before.
        cut = page.find(b"\n", 0, -1) + 1 if start > first else 0
        for match in reversed(list(_ENTRY.finditer(page, cut))):
            # The last line counts even if it is unfinished.
            if part.has(match.groups()) and (is_last or match[4] != b"P"):
                if not lines:
                    return start + match.end()
                lines, is_last = lines - 1, False
        end = start + cut
    return 0


def size_of(path: Path) -> int | None:
    """It only ever grows. None if a full disk keeps it from growing."""
    if is_disk_full(path.parent):
        return None
    return path.stat().st_size if path.exists() else 0


def _entries(lines: bytes) -> list[_Entry]:
    """With a gap in place of whatever is not an entry."""
    entries: list[_Entry] = _ENTRY.findall(lines)
    if not lines or (len(entries) == lines.count(b"\n") and lines.endswith(b"\n")):
        return entries
    damage = b"main", b"0", b"stderr", b"G", _DAMAGED.encode()
    matches = map(_ENTRY.match, _LINE.findall(lines if b"\n" in lines else b"\0"))
    return [match.groups() if match else damage for match in matches]


def _outputs(entries: list[_Entry]) -> list[Output]:
    outputs = []
    for (role, replica, stream, is_gap), run in groupby(entries, lambda e: (*e[:3], e[3] == b"G")):
        if is_gap:
            outputs.append(gap(next(run)[4].decode(errors="replace"), role.decode(), int(replica)))
        else:
            data = b"".join(text + b"\n" * (tag == b"F") for *_, tag, text in run)
            outputs.append(Output(role.decode(), int(replica), stream.decode(), data))
    return outputs


def trim(path: Path, most: int, unread: int | None = None) -> None:
    """Free the disk under all but its end. Offsets stay as they were, and writers never notice.

    What a follower has yet to read, from the offset `unread` on, is spared until it takes more of
    the disk than is left free.
    """
    with suppress(FileNotFoundError):
        status = path.stat()
        taken, end = status.st_blocks * 512, status.st_size - most
        if unread is not None and min(taken, status.st_size - unread) < disk_usage(path).free:
            end = min(end, unread)
        if taken > most + _PAGE_BYTES and end >= _BLOCK:
            with path.open("r+b") as file:
                span = ctypes.c_int64(0), ctypes.c_int64(end // _BLOCK * _BLOCK)
                ctypes.CDLL(None).fallocate(file.fileno(), _PUNCH_HOLE, *span)


def _seek_kept(file: BinaryIO, offset: int) -> int:
    """To the offset, or else to the first whole entry that trimming has left."""
    with suppress(OSError):  # It is at the end.
        if (kept := file.seek(offset, os.SEEK_DATA)) > offset:
            return kept + len(file.readline(_PAGE_BYTES))
    return file.seek(offset)


def whole_entries(path: Path, offset: int, most: int) -> tuple[bytes, int]:
    """Some to copy, with a gap for any that were trimmed, and the offset to go on from."""
    try:
        with path.open("rb", buffering=0) as file:
            kept = _seek_kept(file, offset)
            data = file.read(most)
    except FileNotFoundError:
        return b"", offset
    whole = data[: data.rfind(b"\n") + 1] or (data if len(data) == most else b"")
    return _gap_entry("main 0", _UNCOPIED) * (kept > offset) + whole, kept + len(whole)


def note(path: Path, label: str, text: str) -> None:
    """A line of Tidecell's own, as if the replica with that role and index had written it."""
    lines = f"tidecell: {text}".splitlines()
    entries = "".join(f"{time.time():.3f} {label} stderr F {line}\n" for line in lines)
    append(path, entries.encode(errors="replace"))


def note_gap(path: Path, label: str, why: str) -> None:
    append(path, _gap_entry(label, why))


def _gap_entry(label: str, why: str) -> bytes:
    return f"{time.time():.3f} {label} stderr G {why}\n".encode(errors="replace")


def append(path: Path, entries: bytes) -> None:
    """It makes the log even with no entries, so that a missing log is always a lost one."""
    with suppress(OSError):  # A full disk costs output, not the work.
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a+b", buffering=0) as log:
            size = log.tell()
            with suppress(OSError):
                if log.write(entries) == len(entries):
                    return
            log.truncate(size)
            if not size or os.pread(log.fileno(), 1, size - 1) != b"\0":
                log.truncate(size + 1)  # The zero byte is a hole, which needs no room.
