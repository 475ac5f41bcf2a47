"""The variables that give a replica its GPUs: whole, as a share under MPS, or as MIG instances."""

import errno
import os
import shutil
from collections.abc import Collection
from contextlib import suppress
from math import ceil
from pathlib import Path

import psutil

from tidecell.messages.actions import Launch
from tidecell.node import mps
from tidecell.node.gpus import Gpus

_NO_DAEMON = "/dev/null"  # CUDA finds no daemon in such a folder, and does without MPS.


def is_mps_on() -> bool:
    """An admin turns it on by starting NVIDIA's control daemon."""
    pid = Path(os.environ.get(mps.PIPES, "/tmp/nvidia-mps"), f"{mps.CONTROL}.pid")
    with suppress(OSError, ValueError):
        return psutil.pid_exists(int(pid.read_text())) and bool(shutil.which(mps.CONTROL))
    return False


def shared_card(launch: Launch, gpus: Gpus) -> str | None:
    """The UUID of the card that it is to share under MPS."""
    is_share = launch.gpus and launch.gpu_share < 1000 and not launch.adopt
    return gpus.uuids[launch.gpus[0]] if is_share and gpus.uuids and is_mps_on() else None


def instances_for(launch: Launch, gpus: Gpus, taken: Collection[str]) -> list[str]:
    """The MIG instances that its custom resources ask for."""
    chosen = []
    for name, count in launch.job.all_roles()[launch.role].resources.custom.items():
        free = [uuid for uuid in gpus.mig.get(name, ()) if uuid not in taken][:count]
        if name in gpus.mig and len(free) < count:
            raise OSError(errno.ENODEV, f"an instance of {name} is missing")
        chosen += free
    return chosen


def gpu_variables(
    launch: Launch, gpus: Gpus, instances: list[str], faulty: Collection[int] = ()
) -> dict[str, str]:
    """A share's supervisor then points it at its card's own daemon."""
    for gpu in launch.gpus:
        if gpu >= len(gpus.devices) or gpus.devices[gpu] < 0 or gpus.uuids[gpu : gpu + 1] == ("",):
            raise OSError(errno.ENODEV, f"GPU {gpu} is missing")
    # Some programs take only numbers. CUDA's are sure only up to a card that is split or failed.
    doubtful = [gpus.first_doubtful, *(gpus.devices[gpu] for gpu in faulty)]
    last = max((gpus.devices[gpu] for gpu in launch.gpus), default=-1)
    by_uuid = instances or any(each is not None and 0 <= each < last for each in doubtful)
    visible = [
        *(str((gpus.uuids if by_uuid else gpus.devices)[g]) for g in launch.gpus),
        *instances,
    ]
    variables = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": ",".join(visible)}
    if visible and not gpus.pretended and is_mps_on():
        variables[mps.PIPES] = _NO_DAEMON
    if shared_card(launch, gpus):
        variables["CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"] = str(ceil(launch.gpu_share / 10))
        if launch.gpu_memory:
            variables["CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"] = f"0={launch.gpu_memory >> 20}MB"
    return variables
