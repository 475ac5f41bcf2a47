"""Which workloads are heavy users of the network or the disk, so that no two of them meet."""

from collections.abc import Iterable
from hashlib import blake2b

from tidecell.messages.records import SeenTraffic
from tidecell.specs import Job

NETWORK, DISK = 1, 2

_MAX_KINDS = 5_000
_RISE, _FALL = 0.3, 0.02  # Traffic comes in bursts, so a lull says little.


class Traffic:
    """The network and disk rates that each kind of job has been seen to have."""

    def __init__(self, seen: Iterable[SeenTraffic], heavy_bits: int) -> None:
        self.seen = {each.kind: SeenTraffic(each.kind, each.network, each.disk) for each in seen}
        self._heavy = heavy_bits / 8

    def observe(self, job: Job, cpu: float, network: float | None, disk: float | None) -> None:
        kind = _kind_of(job)
        seen = self.seen[kind] = self.seen.pop(kind, SeenTraffic(kind))
        # Below one CPU, a little traffic would look like a great deal for each.
        if network is not None:
            seen.network = _towards(seen.network, network / max(1.0, cpu))
        if disk is not None:
            seen.disk = _towards(seen.disk, disk / max(1.0, cpu))
        if len(self.seen) > _MAX_KINDS:
            del self.seen[next(iter(self.seen))]

    def heavy_in(self, job: Job) -> int:
        """A mask of NETWORK and DISK."""
        seen = self.seen.get(_kind_of(job)) if self.seen else None
        if not seen:
            return 0
        network = NETWORK if seen.network >= self._heavy else 0
        return network | (DISK if seen.disk >= self._heavy else 0)


def _kind_of(job: Job) -> str:
    """Names differ from run to run, but the same command does the same work."""
    commands = [job.command, *(role.command for role in job.roles.values())]
    text = ascii((job.tenant, commands if any(commands) else job.name))
    return blake2b(text.encode(), digest_size=8).hexdigest()


def _towards(old: float, new: float) -> float:
    return round(old + (new - old) * (_RISE if new > old else _FALL))
