"""Slurm's commands, each timed as a whole program against a real server."""

import asyncio
import subprocess
from itertools import count
from statistics import median

from benchmarks.server import serving, submit_many, timed
from tests.slurm_site import Site

RUNS, MANY = 21, 10_000
SCRIPT = "#!/bin/bash\n#SBATCH -J train --gres=gpu:1 -c 1 --mem=1G -t 60 -p default\nsleep 3600\n"


def main():
    with serving() as live:
        site = Site(live)
        site.write("train.sh", SCRIPT)

        def took(*command):
            def run():
                quiet = {"stdout": subprocess.DEVNULL, "check": True}
                subprocess.run(command, env=site.env, cwd=site.folder, **quiet)

            return median(timed(run) for _ in range(RUNS))

        # The first jobs to come take every GPU, so that no other starts while the clock runs.
        live.reaches(live.submit("first", gpu=8, cpu=1), "running")
        print(f"`sbatch`: {took('sbatch', 'train.sh'):.3f} s (under 0.25)")
        print(f"`squeue` with {RUNS + 1} jobs: {took('squeue'):.3f} s (under 0.25)")
        asyncio.run(submit_many(live, count(RUNS + 1), MANY))
        assert len(site.out("squeue -h").splitlines()) == MANY
        print(f"`squeue` with {MANY:,} jobs: {took('squeue'):.2f} s (under 1)")
        print(f"`sbatch` beside them: {took('sbatch', 'train.sh'):.3f} s (under 0.25)")
