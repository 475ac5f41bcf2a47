"""Writing down each step's start and end, on the first node."""

import os
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress

from tidecell.slurm.accounting import StepRecord, Usage
from tidecell.slurm.jobs import printable
from tidecell.slurm.running.bookings import Share
from tidecell.slurm.running.variables import Node

_MOST_REMEMBERED = 1000  # The agent's memory counts against the job's.


class StepLog:
    """It remembers the latest for the job's own `sacct`, whose token reads no logs."""

    def __init__(self) -> None:
        self._latest: dict[str, StepRecord] = {}
        self._lock = threading.Lock()

    def begin(self, id_: str, name: str, shares: list[Share], nodes: Sequence[Node]) -> StepRecord:
        gpus = (nodes[each.node].gpus if each.gpus is None else each.gpus for each in shares)
        record = StepRecord(
            id=id_,
            restarts=int(os.environ["TIDECELL_RESTARTS"]),
            name=printable(name),
            nodes=[nodes[each.node].name for each in shares],
            tasks=sum(each.tasks for each in shares),
            cpus=sum(each.cpus for each in shares),
            gpus=sum(map(len, gpus)),
            began_at=round(time.time(), 3),
        )
        self._write(record)
        return record

    def end(self, record: StepRecord, status: int | None, usages: list[Usage]) -> None:
        self._write(record.ended(round(time.time(), 3), status, usages))

    def latest(self) -> list[StepRecord]:
        with self._lock:
            return list(self._latest.values())

    def _write(self, record: StepRecord) -> None:
        with self._lock, suppress(OSError):
            self._latest[record.id] = record
            if len(self._latest) > _MOST_REMEMBERED:
                del self._latest[next(iter(self._latest))]
            sys.stdout.buffer.write(record.line())
            sys.stdout.buffer.flush()
