"""Whether this machine can run images, and give them GPUs."""

import shutil
from contextlib import suppress
from pathlib import Path

from tidecell.messages.signals import IMAGE_GPUS, IMAGES, Check
from tidecell.node.containers.container import PODMAN
from tidecell.node.gpus import Gpus

NO_PODMAN = "Podman is not installed; install version 4.1 or later, as with `apt install podman`"

_KIND = "nvidia.com/gpu"
_CDI_FOLDERS = (Path("/etc/cdi"), Path("/var/run/cdi"))
_NO_CDI = (
    "Podman knows no GPUs; install NVIDIA's Container Toolkit, and as root run "
    "`nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml`"
)


def has_podman() -> bool:
    return shutil.which(PODMAN) is not None


def gpu_devices(gpus: Gpus) -> list[str]:
    """All the GPUs, so that they keep their numbers and CUDA_VISIBLE_DEVICES picks as usual."""
    return [] if gpus.pretended and not _has_cdi() else [f"{_KIND}=all"]


def image_checks(gpus: Gpus) -> list[Check]:
    if not has_podman():
        return [Check(IMAGES, False, NO_PODMAN)]
    checks = [Check(IMAGES, True, "Podman")]
    if gpus.uuids or gpus.mig:
        has_cdi = _has_cdi()
        checks.append(Check(IMAGE_GPUS, has_cdi, "CDI" if has_cdi else _NO_CDI))
    return checks


def _has_cdi() -> bool:
    """Whether a Container Device Interface file describes NVIDIA's GPUs."""
    for file in (file for folder in _CDI_FOLDERS for file in folder.glob("*")):
        with suppress(OSError):
            if file.suffix in (".json", ".yaml") and _KIND.encode() in file.read_bytes():
                return True
    return False
