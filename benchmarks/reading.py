"""Reading YAML, and tables just within the limits that a small memory sets."""

import os
import resource
import subprocess
import tempfile
import time
from datetime import datetime, timedelta
from pathlib import Path

from tests.live import TIDECELL
from tidecell.sim import memory
from tidecell.sim.sheets import MAX_TABLE_BYTES
from tidecell.specs.files import read_documents

MEMORY = 2**30
CLUSTER = """
{kind: NodeType, name: t, cpu: 64, memory: 512Gi, gpu: 8}
---
{kind: Nodes, names: "n[0-7]"}
"""
SERVICE = "{kind: Service, name: bots, replicas: 1..8, capacity: 100, resources: {gpu: 1}}"
JOB = """---
kind: Job
name: j{0}
tenant: default
command: python train.py --seed {0}
resources:
  gpu: 1
  cpu: 4
  memory: 8Gi
env:
  SEED: {0}
time_limit: 2h
"""


def record(n):
    time_ = (datetime(2027, 1, 1) + timedelta(seconds=10 * n)).isoformat()
    return f"{n + 1}|a{n % 10}|{time_}|{time_}|00:01:00|cpu=4,gres/gpu=1,mem=8G|g{n % 8}|train-{n}"


TRACE = "simulate cluster.yaml --out out --trace table"
TABLES = {  # The command, the memory for a row, the header and the rows.
    "jobs that all differ": (
        TRACE,
        memory.JOB,
        "job,submit,duration,gpu,time_limit",
        lambda n: f"job-{n},{10 * n},{10 + n % 200},1,{1000 + n}",
    ),
    "gangs of 16": (
        TRACE,
        memory.JOB + 15 * memory.FURTHER_REPLICA,
        "job,submit,duration,gpu,replicas",
        lambda n: f"job-{n},{10 * n},20,1,16",
    ),
    "samples of traffic": (
        "simulate cluster.yaml service.yaml --out out --traffic bots=table",
        memory.SAMPLE,
        "timestamp,value",
        lambda n: f"{10 * n},{100 + n * 37 % 100}",
    ),
    "jobs from sacct": (
        "import sacct table",
        memory.SLURM_JOB,
        "JobID|Account|Submit|Start|Elapsed|AllocTRES|NodeList|JobName",
        record,
    ),
}


def run_within_memory(command, folder):
    process = subprocess.Popen(
        [TIDECELL, *command.split()],
        cwd=folder,
        stdout=subprocess.DEVNULL,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY)),
    )
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return usage


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "jobs.yaml").write_text("".join(map(JOB.format, range(5000))))
        began = time.process_time()
        read_documents([folder / "jobs.yaml"])
        print(f"5,000 jobs in YAML: {time.process_time() - began:.1f} s")
        (folder / "cluster.yaml").write_text(CLUSTER)
        (folder / "service.yaml").write_text(SERVICE)
        for what, (command, each, header, row) in TABLES.items():
            rows, separator = (MEMORY - memory.PROGRAM) // each, "|" if "|" in header else ","
            padding = "x" * (MAX_TABLE_BYTES // rows - len(row(rows)) - 3)
            with (folder / "table").open("w") as table:
                table.write(f"{header}{separator}comment\n")
                table.writelines(f"{row(n)}{separator}{padding}\n" for n in range(rows))
            size, usage = (folder / "table").stat().st_size, run_within_memory(command, folder)
            print(
                f"{rows:,} {what} in {size / 2**20:.0f} MiB: {usage.ru_utime:.0f} s, "
                f"{usage.ru_maxrss / 2**10:.0f} MiB at the peak (under {MEMORY // 2**20:,})",
                flush=True,
            )
