"""Copying pods' output to the server, where it outlives them."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from tidecell.backends.kubernetes.client.api import Api, ApiError, UnreachableError
from tidecell.backends.kubernetes.client.objects import Key, path_of, timestamp
from tidecell.backends.kubernetes.vocabulary import MAIN_CONTAINER
from tidecell.node import logs

_FIRST_PAUSE, _LONGEST_PAUSE = 0.2, 10.0
_LONGEST_STAMP = 64
_LAST_TRIES = 5
_LONGEST_SILENCE = 30.0  # Of a kubelet, once its pod has ended.

_ROTATED = "output may be missing here: the kubelet rotated the pod's log before it was copied"
_UNCOPIED = "output may be missing here: the end of the pod's log could not be copied"


@dataclass(slots=True)
class Transcript:
    """One attempt's part of a workload's log. See `node.logs` for the format."""

    home: Path
    attempt: str
    label: str  # Its role and its replica.

    @property
    def cursor(self) -> Path:
        return self.home / f"copied-{self.attempt}"

    def note(self, text: str) -> None:
        logs.note(self.home / "log", self.label, text)

    def note_gap(self, why: str) -> None:
        logs.note_gap(self.home / "log", self.label, why)

    def entry(self, written: float, data: bytes) -> bytes:
        tail = b"F " + data if data.endswith(b"\n") else b"P " + data + b"\n"
        return f"{written:.3f} {self.label} stdout ".encode() + tail

    def append(self, entries: list[bytes]) -> None:
        logs.append(self.home / "log", b"".join(entries))


class Copier:
    """Its place is the time of the last line, and the bytes that were written at that time."""

    def __init__(self, api: Api, pod: Key, transcript: Transcript) -> None:
        self.has_ended = asyncio.Event()  # Set it, and `run` returns once it has read the rest.
        self.is_following = False  # Its kubelet's latest answer was no error.
        self._api = api
        self._pod = pod
        self._transcript = transcript
        self._time, self._bytes = 0.0, 0
        self._is_cut_off = True  # Its latest read did not reach the end of the stream.
        transcript.append([])
        with suppress(OSError, ValueError):
            stamp, count = transcript.cursor.read_text().split()
            self._time, self._bytes = float(stamp), int(count)

    async def run(self) -> None:
        pause = _FIRST_PAUSE
        while not self.has_ended.is_set():
            try:
                await self._read(follow=True)
                pause = _FIRST_PAUSE
            except (ApiError, UnreachableError):
                self.is_following = False
            with suppress(TimeoutError):
                await asyncio.wait_for(self.has_ended.wait(), pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
        for tries in range(_LAST_TRIES):
            try:
                await self._read(follow=False)
                return
            except (ApiError, UnreachableError) as error:
                if isinstance(error, ApiError) and not error.may_pass:
                    break
                await asyncio.sleep(_FIRST_PAUSE * 2**tries)
        if self._is_cut_off:
            self._transcript.note(_UNCOPIED)

    async def finish(self, running: asyncio.Task[None]) -> None:
        """Waits for `run` to read the rest, for as long as it gets further."""
        self.has_ended.set()
        place = None
        while not running.done() and place != (place := (self._time, self._bytes)):
            await asyncio.wait([running], timeout=_LONGEST_SILENCE)
        if running.cancel():
            self._transcript.note(_UNCOPIED)

    async def _read(self, follow: bool) -> None:
        query = {"container": MAIN_CONTAINER, "timestamps": "true", "follow": str(follow).lower()}
        query |= {"sinceTime": timestamp(self._time)} if self._time else {}
        # It begins at a whole second, so some of it was copied before.
        repeated: int | None = self._bytes
        is_resuming = bool(self._time)
        async with self._api.stream(path_of(self._pod, "log"), query, None) as answer:
            lines, self._is_cut_off, self.is_following = Lines(), True, True
            async for chunk in answer.iter_any():
                await self._api.leader_guard.holds()  # The log may be shared with the next server.
                entries = []
                for written, data in lines.split(chunk):
                    # A kubelet serves only its newest file, which then lacks the last line copied.
                    if is_resuming and written > self._time:
                        self._transcript.note_gap(_ROTATED)
                    is_resuming = False
                    if repeated is not None and written <= self._time:
                        skipped = len(data) if written < self._time else min(repeated, len(data))
                        repeated -= skipped * (written == self._time)
                        data = data[skipped:]
                    if data:
                        repeated = None
                        self._bytes = len(data) + self._bytes * (written == self._time)
                        self._time = written
                        entries.append(self._transcript.entry(written, data))
                self._transcript.append(entries)
                with suppress(OSError):
                    self._transcript.cursor.write_text(f"{self._time!r} {self._bytes}")
        self._is_cut_off = False


class Lines:
    """A kubelet puts a time before each line. A line may come in parts, such as a progress bar."""

    def __init__(self) -> None:
        self._rest = b""
        self._written = 0.0
        self._is_within = False

    def split(self, chunk: bytes) -> list[tuple[float, bytes]]:
        *whole, last = (self._rest + chunk).split(b"\n")
        parts, self._rest = [line + b"\n" for line in whole], b""
        if b" " in last or len(last) > _LONGEST_STAMP or (self._is_within and not whole):
            parts.append(last)
        else:
            self._rest = last
        found = []
        for part in parts:
            stamp, _, text = part.partition(b" ")
            data = part
            if not self._is_within:
                with suppress(ValueError):  # The kubelet's own remarks have no time.
                    written, data = datetime.fromisoformat(stamp.decode()).timestamp(), text
                    # Stdout and stderr are stamped apart, so times can go back.
                    self._written = max(self._written, written)
            self._is_within = not part.endswith(b"\n")
            found += [(self._written, data[i : i + 2**16]) for i in range(0, len(data), 2**16)]
        return found
