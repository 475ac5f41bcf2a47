"""What a job's agents are to do. It goes in the submitter's environment, which is never shown."""

import json
import zlib
from base64 import b64decode, b64encode
from collections.abc import MutableMapping
from hashlib import sha256
from itertools import count
from typing import NamedTuple

from tidecell.specs.errors import InputError

AGENT = 'exec "$TIDECELL_PYTHON" -EP -m tidecell.slurm.running.agent'
KILL_WAIT = 30.0  # From SIGTERM to SIGKILL, as in Slurm.

_PART = "SLURM_PLAN_{}"
_PART_SIZE, _MOST_PARTS = 100_000, 10  # Linux limits each variable, and all of them together.


class Plan(NamedTuple):
    """Without a script, the job only holds its nodes for `salloc` or `srun`."""

    secret: str
    server: dict[str, str]  # The variables that lead to it.
    # Slurm's, and those of the submitter that would not arrive as they are.
    variables: dict[str, str]
    tasks: int
    cpus: int  # On each node.
    signal: int | None
    signals_shell: bool
    grace: float
    earliest_warning: float  # Seconds from its start.
    script: str | None = None
    arguments: tuple[str, ...] = ()
    array: str | None = None
    input: str = "/dev/null"
    output: str = "/dev/null"
    error: str | None = None
    open_mode: str | None = None

    def key_for(self, job: int, restarts: int) -> bytes:
        """What a caller must prove that it has, to the agents of that start."""
        return sha256(f"{self.secret} {job} {restarts}".encode()).digest()

    def packed(self) -> dict[str, str]:
        text = b64encode(zlib.compress(json.dumps(self._asdict()).encode())).decode()
        if len(text) > _PART_SIZE * _MOST_PARTS:
            raise InputError("Batch script is too large: it must pack into 750 kB")
        starts = range(0, len(text), _PART_SIZE)
        return {_PART.format(n): text[at : at + _PART_SIZE] for n, at in enumerate(starts)}


def take_plan(environment: MutableMapping[str, str]) -> Plan | None:
    parts = []
    for number in count():
        if (part := environment.pop(_PART.format(number), None)) is None:
            break
        parts.append(part)
    return Plan(**json.loads(zlib.decompress(b64decode("".join(parts))))) if parts else None
