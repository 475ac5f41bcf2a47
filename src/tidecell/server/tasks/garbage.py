"""When the server looks for garbage among its old objects.

A full collection walks the whole core, and nobody is answered meanwhile. Python makes one whenever
the heap has grown by a quarter, as it does during any large submission. The server makes one only
when its memory has doubled for the jobs that it has, which takes several replaced cores.
"""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_YOUNG = 50_000  # So many new objects are walked in about 20 ms.
_NEVER = 2**31 - 1
_FIXED_COST = 15_000  # The modules take as much memory as so many jobs.


def take_over_collections() -> None:
    gc.set_threshold(_YOUNG, 0, _NEVER)


@contextmanager
def making_old_objects() -> Iterator[None]:
    """For building a core, in which a collection would walk everything and find nothing."""
    gc.disable()
    try:
        yield
        if gc.get_count()[0] > _YOUNG:
            # Thawing puts all that is frozen in the oldest generation, without walking it.
            gc.freeze()
            gc.unfreeze()
    finally:
        gc.enable()


class Collector:
    """Makes the full collections that `take_over_collections` has turned off."""

    def __init__(self, workloads: int) -> None:
        self._usual = _blocks_for_each(workloads)

    def collect_if_due(self, workloads: int) -> None:
        if _blocks_for_each(workloads) > 2 * self._usual:
            gc.collect()
            self._usual = _blocks_for_each(workloads)


def _blocks_for_each(workloads: int) -> float:
    return sys.getallocatedblocks() / (workloads + _FIXED_COST)
