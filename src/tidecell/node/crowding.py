"""Whether batch work would starve if it ran only in idle time.

Idle priority is the best protection for a service, but the kernel cannot apply it towards services
alone: it puts batch work behind every other process too.
"""

from collections.abc import Mapping

from tidecell.messages.signals import NodeSignals
from tidecell.node.isolation import Confinement

_CALM_SAMPLES = 6
_LEAST_RIVAL = 0.25  # In CPUs.
_STARVED = 10  # Seconds that it waits for a CPU, for each that it runs.


class Crowding:
    """A running judgement of that, from the machine's samples."""

    def __init__(self) -> None:
        self._samples_left = 1  # The machine counts as crowded until it has been measured.

    @property
    def is_crowded(self) -> bool:
        return self._samples_left > 0

    def observe(self, signals: NodeSignals, held: Mapping[str, Confinement], cpus: int) -> None:
        if signals.outside_cpu is None:
            return
        room, rivals, ran, waited = float(cpus), signals.outside_cpu, 0.0, 0.0
        for each in signals.replicas:
            if held[each.attempt].online:
                room -= each.cpu or 0.0
            elif held[each.attempt].batch:
                ran, waited = ran + (each.cpu or 0.0), waited + (each.cpu_wait or 0.0)
            else:
                rivals += each.cpu or 0.0
        # Work that is pinned to a few CPUs can starve on a machine that is mostly idle.
        starves = waited > _STARVED * ran and ran < _LEAST_RIVAL
        if rivals <= _LEAST_RIVAL:
            self._samples_left = 0
        elif rivals > room / 2 or starves:
            self._samples_left = _CALM_SAMPLES
        else:  # It may be only batch work's weight that holds the rivals down.
            self._samples_left = max(0, self._samples_left - 1)
