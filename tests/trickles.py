"""Work that never stops coming, to see whether it starves a job."""

import random
from itertools import count
from math import inf

from tidecell.messages.states import FINISHED


class Trickle:
    """Each stream is the fields of its jobs, and always has one waiting.

    A job runs for between a third of `longest` and all of it, and afresh after each stop.
    """

    def __init__(self, world, *streams, longest=1800, seed=0):
        self.world, self._streams, self._longest = world, streams, longest
        self._random, self._numbers = random.Random(seed), count()
        self._runs = {}  # How long each unfinished job runs, by name.
        self._latest = [None] * len(streams)
        self._top_up()

    def waiting(self):
        return [name for name in self._runs if self.world.state(name) == "waiting"]

    def flow(self, seconds, until=lambda: False):
        """Returns whether `until` came true in that time."""
        world = self.world
        end = world.now + seconds
        while not until():
            if world.now >= end:
                return False
            ends = self._ends()
            world.advance(min(end, world.core.next_timer() or inf, *ends.values()) - world.now)
            if over := [name for name, at in self._ends().items() if at <= world.now]:
                world.finish(*over)
            self._top_up()
        return True

    def lets_start(self, name, within):
        return self.flow(within, until=lambda: self.world.record(name).starts > 0)

    def _ends(self):
        records = {name: self.world.record(name) for name in self._runs}
        self._runs = {n: run for n, run in self._runs.items() if records[n].state not in FINISHED}
        began = {name: records[name].running_since for name in self._runs}
        return {name: at + self._runs[name] for name, at in began.items() if at is not None}

    def _top_up(self):
        is_short = True
        while is_short:
            is_short = False
            for number, fields in enumerate(self._streams):
                latest = self._latest[number]
                if latest is None or self.world.state(latest) != "waiting":
                    name = self._latest[number] = f"drop{next(self._numbers)}"
                    self._runs[name] = self._random.randint(self._longest // 3, self._longest)
                    self.world.submit(name, **fields)
                    is_short = True
