"""Printing. It is all plain text, so nothing that a user wrote is taken for markup or control."""

import json
import select
import sys
import time
from collections.abc import Iterable, Sequence
from typing import Any

from tidecell.cli.screen.fitting import EMPTY, Rows, lines_of, without_lesser

Data = dict[str, Any]

_LONGEST_LINE = 2**22  # A labelled line is broken there, so that memory stays bounded.


def printable(text: object) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def say(text: str) -> None:
    print(printable(text))


def note(text: str) -> None:
    """Tidecell's own words, apart from a command's results."""
    print(f"tidecell: {printable(text)}", file=sys.stderr, flush=True)


def print_json(data: object) -> None:
    print(json.dumps(data, indent=2))


def cells_of(rows: Iterable[Sequence[object]]) -> Rows:
    return [[EMPTY if cell in (None, "") else printable(cell) for cell in row] for row in rows]


def print_table(
    rows: Iterable[Sequence[object]], indent: str = "", lesser: Sequence[str] | None = None
) -> None:
    """With `lesser`, the first row is a header, and those columns and empty ones may give way."""
    cells = cells_of(rows)
    for line in lines_of(cells if lesser is None else without_lesser(cells, lesser), indent):
        print(line)


def clock(seconds: float, zone: bool = False) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S" + " %Z" * zone, time.localtime(seconds))


def title(job: Data) -> str:
    return f"{job['tenant']}/{job['name']} ({job['id']})"


class Relay:
    """Passes a job's output on, with each line labelled if several replicas write."""

    def __init__(self, workload: Data, keep_streams: bool, is_one: bool = False) -> None:
        spec = workload["spec"]
        self._roles = bool(spec.get("roles", True))  # A service's are its revisions.
        self._labelled = not is_one and (self._roles or spec["replicas"] != "1")
        self._keep_streams = keep_streams
        self._unfinished: dict[tuple[str, str], bytes] = {}
        self._is_within_line = False
        self.has_gaps = False

    def write(self, piece: Data) -> None:
        data, stream = piece["data"], piece["stream"]
        if piece.get("gap"):
            self.has_gaps = True
            self.finish()
            data = b"\n" * self._is_within_line + data
        elif self._labelled:
            label = (
                f"[{piece['role']} {piece['replica']}] "
                if self._roles
                else f"[{piece['replica']}] "
            )
            lines = (self._unfinished.pop((label, stream), b"") + data).splitlines(keepends=True)
            if lines and not lines[-1].endswith((b"\n", b"\r")):
                if len(lines[-1]) < _LONGEST_LINE:
                    self._unfinished[label, stream] = lines.pop()
                else:
                    lines[-1] += b"\n"
            data = b"".join(label.encode() + line for line in lines)
        self._send(stream, data)

    def finish(self) -> None:
        for (label, stream), rest in self._unfinished.items():
            self._send(stream, label.encode() + rest + b"\n")
        self._unfinished.clear()

    def _send(self, stream: str, data: bytes) -> None:
        target = sys.stderr if stream == "stderr" and self._keep_streams else sys.stdout
        self._is_within_line = not data.endswith(b"\n") if data else self._is_within_line
        # Another program may have made the pipe non-blocking, and then a write can be partial.
        while True:
            try:
                data = data[target.buffer.write(data) or 0 :]
                target.buffer.flush()
                if not data:
                    return
            except BlockingIOError as error:
                data = data[getattr(error, "characters_written", 0) :]
            select.select([], [target], [])
