"""The order in which the kernel kills replicas when the machine's memory runs out.

The kernel picks the process whose memory, in thousandths of the machine's, plus its `oom_score_adj`
is greatest. Taking a replica's booking off that adjustment ranks it by how far it is over.
"""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tidecell.node.isolation import Confinement
from tidecell.node.measuring import processes

_MOST = 1000
# What is taken off for a job that is within its booking.
_CREDITS = {"P0": 150, "P1": 100, "P2": 50, "P3": 0}
# A service is left out of the ranking until it is this far over, and then this is taken off.
_SERVICE_CREDIT = 100


@dataclass(slots=True)
class Footprint:
    """The memory of one replica: in all, and in its largest process."""

    used: int = 0
    largest: int = 0  # Of one process, which is all that the kernel compares.


def score_of(held: Confinement, footprint: Footprint, total: int) -> int:
    """It may be over the kernel's maximum."""
    # Pages that processes share may be counted more than once, but a limit is never passed.
    used = min(footprint.used, held.memory) if held.has_memory_limit else footprint.used
    over = _MOST * (used - held.memory) / total
    if held.online and over <= _SERVICE_CREDIT:
        return 0
    credit = _SERVICE_CREDIT if held.online else 0 if over > 0 else _CREDITS[held.priority]
    unseen = max(0, used - footprint.largest)
    return max(0, _MOST - credit + round(_MOST * (unseen - held.memory) / total))


def scores_of(
    held: Mapping[str, Confinement], footprints: Mapping[str, Footprint], total: int
) -> dict[str, int]:
    scores = {attempt: score_of(held[attempt], each, total) for attempt, each in footprints.items()}
    excess = max([_MOST, *scores.values()]) - _MOST
    return {attempt: max(0, score - excess) for attempt, score in scores.items()}


def put_in_order(
    held: Mapping[str, Confinement],
    used: Mapping[str, int],
    pids: Mapping[str, Collection[int]],
    total: int,
) -> None:
    """Adopted processes are never changed, nor replicas whose booking was not recorded."""
    footprints = {
        attempt: Footprint(amount, _largest_of(pids[attempt]))
        for attempt, amount in used.items()
        if held[attempt].priority and not held[attempt].adopts
    }
    for attempt, score in scores_of(held, footprints, total).items():
        for pid in pids[attempt]:
            file = f"/proc/{pid}/oom_score_adj"
            if processes.read(file) != b"%d\n" % score:
                with suppress(OSError):
                    Path(file).write_text(str(score))


def _largest_of(pids: Collection[int]) -> int:
    return max((each.resident for each in map(processes.process_of, pids) if each), default=0)
