"""The log that a job's supervisors share.

Each line is `TIME ROLE REPLICA STREAM F|P TEXT`. `F` ends a line of the output, and `P` does not.
"""

import re
import time
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

_PAGE_BYTES = 2**20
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
    try:
        with path.open("rb") as file:
            file.seek(offset)
            page = file.read(_PAGE_BYTES)
    except FileNotFoundError:
        return Excerpt([], offset)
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
