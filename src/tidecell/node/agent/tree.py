"""The kubelet's control groups, as its cgroupfs and systemd drivers name them.

    kubepods/burstable/podUID/CONTAINER
    kubepods.slice/kubepods-burstable.slice/kubepods-burstable-podUID.slice/CONTAINER.scope

Guaranteed pods lie directly in `kubepods`. Pods are found by listing these folders, so no path is
ever made from a UID.
"""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from tidecell.node.cgroups import version_of

_TOP = re.compile(r"kubepods|(.+-)?kubepods\.slice")
_CLASS = re.compile(r"(?:.+-)?(burstable|besteffort)(?:\.slice)?")
_POD = re.compile(r"pod(?P<plain>.+)(?<!\.slice)|.+-pod(?P<escaped>[^-]+)\.slice")
_DEEPEST = 4  # A kubelet with a `cgroupRoot`, as in kind, puts `kubepods` further down.


class Qos(StrEnum):
    """A pod's quality-of-service class."""

    GUARANTEED = "guaranteed"
    BURSTABLE = "burstable"
    BEST_EFFORT = "besteffort"


@dataclass(slots=True)
class PodGroup:
    """One pod's control group."""

    path: Path  # The same under every controller.
    qos: Qos


class Tree:
    """The pods' control groups on one node."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.version = version_of(root)
        self.tops: list[Path] = []  # Two, if the kubelet's driver was changed without a reboot.
        self.pods: dict[str, PodGroup] = {}  # By UID, whoever scheduled them.
        self._mounts = {name: each for each in _folders(root) for name in each.name.split(",")}

    def refresh(self) -> None:
        mount = self.mount("cpu")
        self.tops, self.pods = _tops(mount), {}
        for top in self.tops:
            parents = [(top, Qos.GUARANTEED)]
            parents += [(g, Qos(m[1])) for g in _folders(top) if (m := _CLASS.fullmatch(g.name))]
            for parent, qos in parents:
                for group in _folders(parent):
                    if named := _POD.fullmatch(group.name):
                        uid = named["plain"] or named["escaped"].replace("_", "-")
                        self.pods[uid] = PodGroup(group.relative_to(mount), qos)

    def mount(self, controller: str) -> Path:
        if self.version == 2:
            return self.root
        return self._mounts.get(controller, self.root / controller)

    def folder(self, pod: PodGroup, controller: str = "cpu") -> Path:
        return self.mount(controller) / pod.path

    def containers(self, pod: PodGroup) -> list[Path]:
        return _folders(self.folder(pod))

    def members(self, pod: PodGroup) -> dict[str, list[int]]:
        """The processes that we can see in each of its groups that has some."""
        found = {}
        for folder, _, _ in os.walk(self.folder(pod)):
            with suppress(OSError):
                listed = map(int, Path(folder, "cgroup.procs").read_bytes().split())
                # Version 2 gives 0 for a process outside our PID namespace.
                if pids := [pid for pid in listed if pid]:
                    found[folder] = pids
        return found


def _tops(mount: Path) -> list[Path]:
    """Only the shallowest, since a pod may run a kubelet of its own."""
    level = [mount]
    for _ in range(_DEEPEST):
        level = [child for group in level for child in _folders(group)]
        if found := [group for group in level if _TOP.fullmatch(group.name)]:
            return found
    return []


def _folders(group: Path) -> list[Path]:
    try:
        with os.scandir(group) as entries:
            return sorted(Path(entry) for entry in entries if entry.is_dir())
    except OSError:
        return []
