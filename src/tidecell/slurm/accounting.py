"""The records of a job's steps, which its first agent writes to the job's log for `sacct`.

A request would not do, since the server may be away, and a cancelled job can no longer be changed.
"""

import json
from base64 import b64decode
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from tidecell.slurm.api import Api

BATCH = "batch"

_MARK = b"step "


class Usage(NamedTuple):
    """Of one task and the descendants that it waited for. Memory is its largest process's."""

    user_time: float
    system_time: float
    memory: int


class StepRecord(NamedTuple):
    """Until it has ended, it has nothing from `ended_at` on."""

    id: str
    restarts: int
    name: str
    nodes: list[str]
    tasks: int
    cpus: int
    gpus: int
    began_at: float
    ended_at: float | None = None
    status: int | None = None  # Negative for a signal. None if `srun` was killed.
    user_time: float = 0.0
    system_time: float = 0.0
    most_memory: int = 0
    mean_memory: int = 0

    def ended(self, now: float, status: int | None, usages: list[Usage]) -> "StepRecord":
        return self._replace(
            ended_at=now,
            status=status,
            user_time=round(sum(each.user_time for each in usages), 3),
            system_time=round(sum(each.system_time for each in usages), 3),
            most_memory=max((each.memory for each in usages), default=0),
            mean_memory=sum(each.memory for each in usages) // max(1, len(usages)),
        )

    def line(self) -> bytes:
        usual = self._field_defaults.items()
        stated = dict(each for each in self._asdict().items() if each not in usual)
        return b"%s%s\n" % (_MARK, json.dumps(stated).encode())


def steps_in_log(api: Api, job: int, restarts: int) -> list[StepRecord]:
    """Those of one start."""
    parts, page = [], {"next": 0, "more": True}
    while page["more"]:
        page = answer = api.get(f"/jobs/{job}/logs", replica=0, cursor=page["next"])
        parts += [b64decode(each["data"]) for each in answer["items"] if each["stream"] == "stdout"]
    return steps_in(b"".join(parts).splitlines(), restarts)


def steps_in(lines: Iterable[bytes], restarts: int) -> list[StepRecord]:
    found = {}
    for line in lines:
        with suppress(TypeError, ValueError):  # A log that was trimmed has a part of a line.
            record = StepRecord(**json.loads(line.removeprefix(_MARK)))
            if record.restarts == restarts:
                found[record.id] = record
    return list(found.values())
