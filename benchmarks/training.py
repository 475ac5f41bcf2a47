"""How long the elastic example stands still when it is resized."""

import re
import tempfile
from contextlib import closing
from itertools import pairwise
from pathlib import Path
from statistics import median

from tests import training
from tests.live import Live, eventually
from tests.rays import is_offline

CYCLES = 3
_STEPS_BETWEEN_SAVES, _SAVE = 20, re.compile(r"^(\S+) .* saved step (\d+)", re.MULTILINE)


def main():
    if not is_offline():
        print("training is skipped: run it under tests/offline")
        return
    with tempfile.TemporaryDirectory() as folder, closing(Live(Path(folder))) as live:
        training.start(live)
        training.trains_on(live, 3)
        log = live.state / "jobs/1/log"
        eventually(lambda: len(saves_in(log)) > 2)
        stalls = {"3 to 1": [], "1 to 3": []}
        for _ in range(CYCLES):
            for found, replicas, size in zip(stalls.values(), (2, 0), (1, 3), strict=True):
                before = saves_in(log)[-1]
                live.client.scale("lobby", replicas)
                training.trains_on(live, size)
                found.append(time_lost(before, saves_in(log)))
    for name, found in stalls.items():
        each = ", ".join(f"{stall:.1f}" for stall in found)
        print(f"resize from {name}: median stall {median(found):.1f} s, of {each} (under 10)")


def saves_in(log):
    return [(float(time), int(step)) for time, step in _SAVE.findall(log.read_text())]


def time_lost(before, saves):
    """The time from a save before the resize to one after, less what those steps take anyway."""
    usual = min(
        (b[0] - a[0]) / (b[1] - a[1])
        for a, b in pairwise(saves)
        if b[1] - a[1] == _STEPS_BETWEEN_SAVES
    )
    return saves[-1][0] - before[0] - usual * (saves[-1][1] - before[1])
