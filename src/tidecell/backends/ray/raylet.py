"""What an actor takes from the raylet that started it, and what it undoes."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil

from tidecell.backends.environment import inheritable
from tidecell.backends.ray.machines.member import HOME_VARIABLE
from tidecell.messages.signals import Check
from tidecell.node.gpus import Gpus, find_gpus, pretend_gpus

_VISIBLE = "CUDA_VISIBLE_DEVICES"


def pid() -> int:
    return next((p.pid for p in psutil.Process().parents() if p.name() == "raylet"), os.getppid())


def environment() -> dict[str, str]:
    found = psutil.Process(pid()).environ()
    # A Ray that Tidecell started has a home of its own, where a command would find no credentials.
    home = {"HOME": found[HOME_VARIABLE]} if HOME_VARIABLE in found else {}
    return inheritable(found) | home


def gpus_of(count: int) -> tuple[Gpus, dict[str, int]]:
    """The GPUs that Ray counts here, and the number that each of its ids stands for."""
    listed = environment().get(_VISIBLE)
    ids = listed.split(",")[:count] if listed else [str(gpu) for gpu in range(count)]
    os.environ[_VISIBLE] = ",".join(ids)
    gpus = find_gpus()
    # A UUID names a real device, which must not be taken for another.
    if not (gpus.devices or gpus.mig or gpus.fault) and all(n.strip().isdecimal() for n in ids):
        gpus = replace(pretend_gpus(count), devices=tuple(map(int, ids)))
    uuids = gpus.uuids or ("",) * len(gpus.devices)
    return gpus, {
        name: gpu
        for name in ids
        for gpu, (device, uuid) in enumerate(zip(gpus.devices, uuids, strict=True))
        if name.strip() == str(device) or (name and uuid.startswith(name.strip()))
    }


def regain_priority() -> Check:
    """Ray makes its workers nice, and the first to be killed. Services would inherit both."""
    own, score = Path("/proc/self/oom_score_adj"), Path(f"/proc/{pid()}/oom_score_adj").read_text()
    nice = os.getpriority(os.PRIO_PROCESS, pid())
    with suppress(OSError):
        own.write_text(score)
    for thread in psutil.Process().threads():
        with suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, thread.id, nice)
    works = own.read_text() == score and os.getpriority(os.PRIO_PROCESS, 0) <= nice
    advice = "start Ray with RAY_worker_niceness=0 and RAY_worker_oom_score_adjustment=0"
    return Check("Services' priority", works, "that of the raylet" if works else advice)
