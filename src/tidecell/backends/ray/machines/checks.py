"""What a machine must have in common with the head, and what its GPUs must be like."""

import os
import socket
import sys
import time
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import psutil
from pydantic import BaseModel, FiniteFloat

from tidecell.node.gpus import Gpus, find_gpus, pretend_gpus
from tidecell.specs import InputError
from tidecell.specs.quantities import format_seconds

_MOST_SKEW = 10.0  # A node dates its replicas' exits, which are billed.
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"


class Facts(BaseModel):
    """One machine, at one moment."""

    tidecell: str
    ray: str
    python: str
    is_root: bool
    clock: FiniteFloat


def own_facts() -> Facts:
    return Facts(
        tidecell=version("tidecell"),
        ray=version("ray"),
        python="{}.{}".format(*sys.version_info),
        is_root=os.geteuid() == 0,
        clock=time.time(),
    )


def mismatches(node: Facts, head: Facts) -> list[str]:
    """In words for whoever is at the node."""
    install = f"install tidecell[ray]=={head.tidecell}"
    versions = (
        ("Tidecell", node.tidecell, head.tidecell, install),
        ("Ray", node.ray, head.ray, f"install ray=={head.ray}"),
        ("Python", node.python, head.python, f"install Tidecell with Python {head.python}"),
    )
    found = [
        f"this machine has {what} {own} and the head has {its}, so {remedy}"
        for what, own, its, remedy in versions
        if own != its
    ]
    if abs(skew := node.clock - head.clock) > _MOST_SKEW:
        way = f"{format_seconds(round(abs(skew)))} {'ahead of' if skew > 0 else 'behind'}"
        found.append(
            f"this machine's clock is {way} the head's, so run `timedatectl set-ntp true` on both"
        )
    if head.is_root and not node.is_root:
        found.append("the head runs jobs as their submitters, so join as root")
    if node.is_root and not head.is_root:
        found.append("the head is not root, and all its jobs would be root here, so join as a user")
    return found


def checked_gpus(fake: int | None, root: Path = Path("/")) -> Gpus:
    """Raises InputError for a machine whose GPUs would go unused without a word."""
    if fake is not None:
        return pretend_gpus(fake)
    gpus, without = find_gpus(), "or give --fake-gpus 0 to go without its GPUs"
    if gpus.fault:
        raise InputError(f"NVIDIA's driver says: {gpus.fault}. Make nvidia-smi work, {without}")
    is_hidden = "CUDA_VISIBLE_DEVICES" in os.environ
    if not (gpus.devices or gpus.mig or is_hidden) and _has_a_card(root):
        raise InputError(f"this machine has an NVIDIA GPU and no driver. Install one, {without}")
    return gpus


def own_address(root: Path = Path("/")) -> str:
    """That of the default route's interface. Ray would ask the way to a public DNS server."""
    routes = [row.split() for row in (root / "proc/net/route").read_text().splitlines()[1:]]
    addresses = psutil.net_if_addrs()
    # The widest route comes first, and of those the one with the lowest metric.
    for interface, *_ in sorted(routes, key=lambda row: (int(row[7], 16), int(row[6]))):
        for each in addresses.get(interface, ()):
            if each.family == socket.AF_INET:
                return each.address
    return "127.0.0.1"


def check_address(address: str) -> None:
    try:
        socket.create_server((address, 0)).close()
    except OSError:
        raise InputError(f"{address} is not this machine's; give one with --advertise") from None


def _has_a_card(root: Path) -> bool:
    for device in root.glob("sys/bus/pci/devices/*"):
        with suppress(OSError):
            vendor, kind = ((device / name).read_text() for name in ("vendor", "class"))
            if vendor.startswith(_NVIDIA) and kind.startswith(_DISPLAY_CLASS):
                return True
    return False
