"""The CPU and memory that this process may use, and the node type that they make with its GPUs."""

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from tidecell.node.gpus import Gpus
from tidecell.specs import NodeType
from tidecell.specs.hardware import PODS

_MI, _GI = 2**20, 2**30
# Each replica has processes and open files, whatever it books, so a node takes only so many.
_REPLICAS, _REPLICAS_PER_CPU = 500, 4


def describe_machine(gpus: Gpus, disk_at: Path, root: Path = Path("/")) -> NodeType:
    cpus = [float(len(os.sched_getaffinity(0)))]
    for group in _control_groups(root):
        quota = _numbers(group / "cpu.max") or (
            _numbers(group / "cpu.cfs_quota_us") + _numbers(group / "cpu.cfs_period_us")
        )
        if len(quota) == 2 and quota[0] > 0:
            cpus.append(quota[0] / quota[1])
    count = len(gpus.devices)
    return NodeType(
        name=f"{count}x{gpus.model.lower()}" if count else "cpu",
        cpu=round(min(cpus), 3),
        memory=min([psutil.virtual_memory().total, *_memory_limits(root)]) // _MI * _MI,
        disk=shutil.disk_usage(disk_at).total // _GI * _GI,
        gpu=count,
        gpu_model=gpus.model,
        gpu_memory=gpus.memory // _MI * _MI,
        levels=dict(gpus.levels),
        custom={name: len(instances) for name, instances in gpus.mig.items()}
        | {PODS: max(_REPLICAS, _REPLICAS_PER_CPU * int(min(cpus)))},
    )


def killable_memory() -> int:
    """What the kernel measures processes against, when it chooses one to kill for memory."""
    whole = psutil.virtual_memory().total + psutil.swap_memory().total
    return min([whole, *_memory_limits(Path("/"))])


def _memory_limits(root: Path) -> Iterator[int]:
    for group in _control_groups(root):
        yield from _numbers(group / "memory.max") + _numbers(group / "memory.limit_in_bytes")


def _control_groups(root: Path) -> Iterator[Path]:
    """This process's groups, of version 1 or 2, and their ancestors, whose limits bind it too."""
    with suppress(FileNotFoundError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            group = Path(path.lstrip("/"))
            for each in (group, *group.parents):
                yield root / "sys/fs/cgroup" / controllers / each


def _numbers(file: Path) -> list[int]:
    """Nothing for a file that is missing, or that says `max`."""
    try:
        return [int(word) for word in file.read_text().split()]
    except (OSError, ValueError):
        return []
