"""Where `srun` sends its tasks' output, and from where they get their input."""

import os
import select
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from tidecell.slurm.arguments import Options
from tidecell.slurm.patterns import file_name
from tidecell.slurm.running.batch import open_output
from tidecell.slurm.running.wire import CHUNK, STDERR, STDIN, STDOUT, BrokenError, Chunk, Wire
from tidecell.specs.errors import InputError

_LONGEST_HELD = 1024  # Of a line that has not ended, as in Slurm.


class Outputs:
    """Several tasks' lines are kept whole. Any thread may write."""

    def __init__(
        self, options: Options, folder: str, tasks: Mapping[int, Mapping[str, str]]
    ) -> None:
        """`tasks` has the variables of each, by rank."""
        self._width = len(str(len(tasks) - 1)) if "label" in options else 0
        self._by_lines = bool(self._width) or (len(tasks) > 1 and "unbuffered" not in options)
        self._held: dict[tuple[int, int], bytes] = {}
        self._files: dict[tuple[int, int], int | None] = {}
        self._lock = threading.Lock()
        opened: dict[str, int] = {}
        patterns = {
            STDOUT: options.get("output"),
            STDERR: options.get("error", options.get("output")),
        }
        for stream, pattern in patterns.items():
            for rank, variables in tasks.items():
                if pattern in (None, "all", str(rank)):
                    self._files[stream, rank] = stream
                elif not pattern or pattern == "none" or pattern.isdecimal():
                    self._files[stream, rank] = None
                else:
                    if (name := file_name(pattern, variables)) not in opened:
                        is_again = "SLURM_RESTART_COUNT" in variables
                        appends = options.get("open-mode", "a" * is_again).lower().startswith("a")
                        opened[name] = open_output(Path(folder, name), appends)
                    self._files[stream, rank] = opened[name]

    def write(self, chunk: Chunk) -> None:
        key, data = (chunk.stream, chunk.rank), chunk.data
        with self._lock:
            if self._by_lines:
                data = self._held.pop(key, b"") + data
                if len(rest := data.rpartition(b"\n")[2]) < _LONGEST_HELD:
                    data, self._held[key] = data[: len(data) - len(rest)], rest
            self._put(key, data)

    def finish(self, rank: int) -> None:
        with self._lock:
            for key in ((STDOUT, rank), (STDERR, rank)):
                self._put(key, self._held.pop(key, b""))

    def _put(self, key: tuple[int, int], data: bytes) -> None:
        if self._width and data:
            lines = data.removesuffix(b"\n").split(b"\n")
            data = b"".join(b"%*d: %s\n" % (self._width, key[1], line) for line in lines)
        while data and (file := self._files[key]) is not None:
            try:
                data = data[os.write(file, data) :]
            except BlockingIOError:  # Another program has made the pipe non-blocking.
                select.select([], [file], [])


class Input:
    """By default `srun`'s own goes to every task."""

    def __init__(self, options: Options, folder: str, variables: Mapping[str, str]) -> None:
        self._stated = "0" if "pty" in options else options.get("input", "all")
        self._file = 0
        if self._stated not in ("all", "none") and not self._stated.isdecimal():
            if "%t" in self._stated or "%n" in self._stated.lower():
                raise InputError("an --input for each task or node is not supported by Tidecell")
            try:
                self._file = os.open(Path(folder, file_name(self._stated, variables)), os.O_RDONLY)
            except OSError as error:
                raise InputError(f"cannot read {error.filename}: {error.strerror}") from None

    def goes_to(self, rank: int) -> bool:
        return self._stated == str(rank) if self._stated.isdecimal() else self._stated != "none"

    def feed(self, wires: list[Wire]) -> None:
        while wires:
            data = b""
            with suppress(OSError):  # A terminal refuses a reader in the background.
                select.select([self._file], [], [])
                data = os.read(self._file, CHUNK)
            for wire in list(wires):
                try:
                    wire.send_chunk(Chunk(STDIN, 0, data))
                except BrokenError:
                    wires.remove(wire)
            if not data:
                return
