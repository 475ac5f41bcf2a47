"""Noticing that a job has written nothing for its `max_silence`."""

import time

from tidecell.messages.inputs import Hung
from tidecell.server.writer import Writer
from tidecell.specs import Configuration


class Silences:
    """A new server counts from its own start, since it may not have all the output yet."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        # Each job's run and the size of its output, and since when they have been so.
        self._seen: dict[int, tuple[object, float]] = {}

    async def check(self, _: Configuration) -> None:
        writer, now, before = self._writer, time.monotonic(), self._seen
        self._seen = {}
        for job in writer.core.limited_in_silence():
            if (size := writer.backend.output_size(job)) is None:
                continue  # Output that cannot be seen is no silence.
            mark, since = before.get(job.id, (None, now))
            since = since if mark == (job.starts, size) else now
            self._seen[job.id] = (job.starts, size), since
            if now - since >= (job.job.max_silence or 0.0):
                writer.tell(Hung(job.id, job.starts))
