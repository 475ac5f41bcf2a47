"""How the time and memory of `tidecell simulate` grow with its trace."""

import random
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

JOBS, NODES, TENANTS = 10_000, 64, 8
REPEATS = 3
SIZES = (1, 1, 1, 2, 4, 8)
MEAN_DURATION, LOAD = 3600, 0.8

# The process measures itself, since a child's ru_maxrss starts from its parent's.
MEASURED = """\
import time
from tidecell.cli import main
try:
    main()
finally:
    peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
    print(time.process_time(), int(peak.split()[1]) / 1024)
"""


def cluster(nodes):
    share = f"guarantee: {{cell: node, count: {nodes // TENANTS}}}"
    return "\n---\n".join(
        [
            "kind: NodeType\nname: t\ncpu: 96\nmemory: 1Ti\ngpu: 8\nlevels: {switch: 2, numa: 4}",
            f"kind: Nodes\nnames: n[1-{nodes}]",
            *(f"kind: Tenant\nname: t{tenant}\n{share}" for tenant in range(TENANTS)),
        ]
    )


def trace(jobs, nodes, copies=1):
    """Half the tenants submit twice as much as the others, and so must borrow."""
    rate = LOAD * 8 * nodes / (MEAN_DURATION * sum(SIZES) / len(SIZES))
    tenants, now = [*range(TENANTS), *range(TENANTS // 2)], 0.0
    yield "job,tenant,submit,duration,gpu\n"
    for copy in range(copies):
        rng = random.Random(0)
        for job in range(jobs):
            now += rng.expovariate(rate)
            times = f"{now:.0f},{1 + rng.expovariate(1 / MEAN_DURATION):.0f}"
            yield f"j{copy}-{job},t{rng.choice(tenants)},{times},{rng.choice(SIZES)}\n"


def measure(jobs, nodes, copies=1):
    """CPU seconds and peak MiB of the whole command."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "cluster.yaml").write_text(cluster(nodes))
        (folder / "trace.csv").write_text("".join(trace(jobs, nodes, copies)))
        arguments = ("simulate", "cluster.yaml", "--trace", "trace.csv", "--out", "out")
        printed = subprocess.check_output(
            [sys.executable, "-c", MEASURED, *arguments], cwd=folder, text=True
        )
    assert f"({jobs * copies:,} succeeded)" in printed
    return tuple(map(float, printed.splitlines()[-1].split()))


def main():
    cases = ((1, NODES), (JOBS, NODES), (JOBS, NODES, 10), (10 * JOBS, 10 * NODES))
    # In turns, so that a busy spell of the machine falls on all of them.
    rounds = [[measure(*case) for case in cases] for _ in range(REPEATS)]
    idle, small, long, wide = np.median(rounds, axis=0)
    print(f"{JOBS:,} jobs on {8 * NODES:,} GPUs: {small[0]:.1f} s of CPU, {small[1]:,.0f} MiB")
    for how, large in (("that trace ten times over", long), ("ten times the jobs and GPUs", wide)):
        whole, net = large / small, (large - idle) / (small - idle)
        print(
            f"{how}: {whole[0]:.1f} times the time (12) and {whole[1]:.1f} times the memory (12); "
            f"less start-up, {net[0]:.1f} and {net[1]:.1f}"
        )
