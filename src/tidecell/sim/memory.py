"""How much input fits in memory, since a simulation keeps every job and sample until its report."""

import os
import resource
from contextlib import suppress
from functools import cache
from pathlib import Path

# The bytes that each takes at the peak of a run. `benchmarks/reading.py` checks them.
JOB = 6 * 2**10
FURTHER_REPLICA = 2 * 2**10
SLURM_JOB = 2 * 2**10
SAMPLE = FAILURE = 2**10

PROGRAM = 512 * 2**20
_LEAST_ROOM = 64 * 2**20


def room() -> int:
    """The bytes that one table may take."""
    return max(_LEAST_ROOM, _memory() - PROGRAM)


def too_many(things: str, each: int) -> str:
    memory = f"the {_memory() / 2**30:.1f} GiB of memory that this process may use"
    return f"at most {room() // each:,} {things} fit in {memory}; split the file, or give it more"


@cache
def _memory() -> int:
    """The machine's, unless `ulimit` or a container allows less."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    limits += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            for group in (Path(path), *Path(path).parents):
                with suppress(OSError, ValueError):
                    limits.append(
                        int(Path(f"/sys/fs/cgroup/{controllers}{group}/{name}").read_text())
                    )
    return min(limit for limit in limits if limit > 0)
