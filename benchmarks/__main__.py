"""Prints each figure, with its target in brackets. docs/benchmarks.md gives the method."""

import argparse

from benchmarks import (
    billing,
    colocation,
    console,
    core,
    kubernetes,
    on_ray,
    protocols,
    reading,
    release,
    scaling,
    server,
    serving,
    sessions,
    slurm,
    stalls,
    takeover,
    tides,
    topology,
    training,
)
from tidecell.cli import collect_garbage_seldom

PARTS = {
    "core": core,
    "release": release,
    "topology": topology,
    "scaling": scaling,
    "reading": reading,
    "server": server,
    "slurm": slurm,
    "stalls": stalls,
    "takeover": takeover,
    "serving": serving,
    "protocols": protocols,
    "sessions": sessions,
    "tides": tides,
    "colocation": colocation,
    "kubernetes": kubernetes,
    "ray": on_ray,
    "training": training,
    "billing": billing,
    "console": console,
}

parser = argparse.ArgumentParser(prog="python -m benchmarks")
parser.add_argument("part", nargs="?", choices=PARTS, help="all of them, if none is given")
chosen = parser.parse_args().part
collect_garbage_seldom()
for name in [chosen] if chosen else PARTS:
    PARTS[name].main()
