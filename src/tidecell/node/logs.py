"""The log that a job's supervisors share.

Each line is `TIME ROLE REPLICA STREAM F|P TEXT`. `F` ends a line of the output, and `P` does not.
"""

import ctypes
import os
import re
import time
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import BinaryIO

_PAGE_BYTES = 2**20
_BLOCK = 2**17
_PUNCH_HOLE = 0x03  # And keep the size.
_ENTRY = re.compile(rb"^[0-9.]+ ([\w.-]+) ([0-9]{1,9}) (stdout|stderr) ([FP]) (.*)\n", re.MULTILINE)


@dataclass(slots=True)
class Output:
    role: str
    replica: int
    stream: str
    data: bytes


@dataclass(slots=True)
class Excerpt:
    outputs: list[Output]
    end: int  # The offset to go on from.
    more: bool = False


def read_log(path: Path, offset: int) -> Excerpt:
    """A negative offset counts from the end."""
    try:
        with path.open("rb", buffering=0) as file:
            if offset < 0 and (offset := max(0, file.seek(0, os.SEEK_END) + offset)):
                offset = file.seek(offset - 1) + len(file.readline(_PAGE_BYTES))
            offset = _seek_kept(file, offset)
            page = file.read(_PAGE_BYTES)
    except FileNotFoundError:
        return Excerpt([], max(0, offset))
    outputs = [
        Output(
            role.decode(),
            int(replica),
            stream.decode(),
            b"".join(text + b"\n" * (tag == b"F") for *_, tag, text in entries),
        )
        for (role, replica, stream), entries in groupby(_ENTRY.findall(page), lambda e: e[:3])
    ]
    more = len(page) == _PAGE_BYTES
    whole = page.rfind(b"\n") + 1
    # No entry fills a page, so a full page without a line end is damage to step over.
    return Excerpt(outputs, offset + (whole or len(page) * more), more)


def trim(path: Path, most: int) -> None:
    """Free the disk under all but its end. Offsets stay as they were, and writers never notice."""
    with suppress(FileNotFoundError):
        status = path.stat()
        if status.st_blocks * 512 > most + _PAGE_BYTES and status.st_size > most:
            with path.open("r+b") as file:
                span = ctypes.c_int64(0), ctypes.c_int64((status.st_size - most) // _BLOCK * _BLOCK)
                ctypes.CDLL(None).fallocate(file.fileno(), _PUNCH_HOLE, *span)


def _seek_kept(file: BinaryIO, offset: int) -> int:
    """To the offset, or else to the first whole entry that trimming has left."""
    with suppress(OSError):  # It is at the end.
        if (kept := file.seek(offset, os.SEEK_DATA)) > offset:
            return kept + len(file.readline(_PAGE_BYTES))
    return file.seek(offset)


def whole_entries(path: Path, offset: int, most: int) -> bytes:
    try:
        with path.open("rb") as file:
            file.seek(offset)
            data = file.read(most)
    except FileNotFoundError:
        return b""
    return data[: data.rfind(b"\n") + 1] or (data if len(data) == most else b"")


def note(path: Path, label: str, text: str) -> None:
    """A line of Tidecell's own, as if the replica with that role and index had written it."""
    lines = f"tidecell: {text}".splitlines()
    entries = "".join(f"{time.time():.3f} {label} stderr F {line}\n" for line in lines)
    append(path, entries.encode(errors="replace"))


def append(path: Path, entries: bytes) -> None:
    with suppress(OSError):  # A full disk costs output, not the work.
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as log:
            log.write(entries)
