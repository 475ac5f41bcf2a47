"""How the time and memory of `tidecell simulate` grow with its trace."""

import random
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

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


def trace(jobs, nodes):
    """Half the tenants submit twice as much as the others, and so must borrow."""
    rng, now = random.Random(0), 0.0
    rate = LOAD * 8 * nodes / (MEAN_DURATION * sum(SIZES) / len(SIZES))
    tenants = [*range(TENANTS), *range(TENANTS // 2)]
    yield "job,tenant,submit,duration,gpu\n"
    for job in range(jobs):
        now += rng.expovariate(rate)
        duration = 1 + rng.expovariate(1 / MEAN_DURATION)
        yield f"j{job},t{rng.choice(tenants)},{now:.0f},{duration:.0f},{rng.choice(SIZES)}\n"


def measure(jobs, nodes):
    """CPU seconds and peak MiB of the whole command."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "cluster.yaml").write_text(cluster(nodes))
        (folder / "trace.csv").write_text("".join(trace(jobs, nodes)))
        arguments = ("simulate", "cluster.yaml", "--trace", "trace.csv", "--out", "out")
        printed = subprocess.check_output(
            [sys.executable, "-c", MEASURED, *arguments], cwd=folder, text=True
        )
    assert f"({jobs:,} succeeded)" in printed
    return tuple(map(float, printed.splitlines()[-1].split()))


def usual(jobs, nodes):
    return [
        median(each) for each in zip(*(measure(jobs, nodes) for _ in range(REPEATS)), strict=True)
    ]


def main():
    idle, small = usual(1, NODES), usual(JOBS, NODES)
    print(f"{JOBS:,} jobs on {8 * NODES:,} GPUs: {small[0]:.1f} s of CPU, {small[1]:,.0f} MiB")
    for how, nodes in (("over ten times as long", NODES), ("on ten times the GPUs", 10 * NODES)):
        large = usual(10 * JOBS, nodes)
        whole = [big / little for big, little in zip(large, small, strict=True)]
        net = [(b - i) / (s - i) for b, s, i in zip(large, small, idle, strict=True)]
        print(
            f"ten times the jobs, {how}: {whole[0]:.1f} times the time (12) and {whole[1]:.1f} "
            f"times the memory (12); less start-up, {net[0]:.1f} and {net[1]:.1f}"
        )
