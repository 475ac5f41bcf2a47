"""Control groups of version 1 or 2, only ever beneath the ones that this process started in.

There are two branches, for batch work and for the rest, with a leaf for each replica. A replica's
supervisor removes its leaf, and the branch with the last of them.
"""

import errno
import os
from collections.abc import Container
from contextlib import suppress
from hashlib import blake2b
from itertools import product
from pathlib import Path

# The files, by version.
QUOTA = {1: "cpu.cfs_quota_us", 2: "cpu.max"}
WEIGHT = {1: "cpu.shares", 2: "cpu.weight"}

_CONTROLLERS = ("cpu", "memory")
_OWN_LEAF = "tidecell-server"
_PERIOD = 100_000  # Microseconds.
_HINT = "try `systemd-run --user --scope -p Delegate=yes tidecell up`"


class Cgroups:
    def __init__(self, label: str, root: Path = Path("/"), only_look: bool = False) -> None:
        self.parents: dict[str, Path] = {}  # By controller, where groups can be made.
        self.faults = dict.fromkeys(_CONTROLLERS, "its controller is not mounted")
        self.has_idle = False
        self._label = label
        mount = root / "sys/fs/cgroup"
        self.version = version_of(mount)
        for controller, own in _own_groups(root, mount, self.version).items():
            try:
                self.parents[controller] = self._try(controller, own, only_look)
                del self.faults[controller]
            except OSError as error:
                hint = f"; {_HINT}" if self.version == 2 else ""
                self.faults[controller] = f"{own}: {error.strerror}{hint}"

    def make(self, name: str, batch: bool, weight: float | None, memory: int) -> dict[str, Path]:
        """A leaf, by controller. `weight` is in CPUs, or None to use only idle time."""
        leaves = {c: self._branch(c, batch) / name for c in self.parents}
        for leaf in set(leaves.values()):
            self._make_leaf(leaf)
        if cpu := leaves.get("cpu"):
            self.weigh(cpu, weight)
        if "memory" in leaves:
            leaf = leaves["memory"]
            if self.version == 2:
                _write(leaf / "memory.oom.group", 1)
            if memory:
                _write(
                    leaf / ("memory.max" if self.version == 2 else "memory.limit_in_bytes"), memory
                )
        return leaves

    def sweep(self, kept: Container[str]) -> None:
        """Remove the empty leaves of a server that died between making one and using it."""
        for controller, batch in product(self.parents, (True, False)):
            with suppress(FileNotFoundError):  # The last replica takes its branch away.
                for leaf in self._branch(controller, batch).glob("*/"):
                    if leaf.name not in kept:
                        remove(leaf)

    def set_quota(self, leaf: Path, cpus: float | None) -> None:
        _write(leaf / QUOTA[self.version], quota_text(self.version, cpus))

    def _branch(self, controller: str, batch: bool) -> Path:
        return self.parents[controller] / f"tidecell-{self._label}-{'batch' if batch else 'firm'}"

    def _make_leaf(self, leaf: Path) -> None:
        while not leaf.exists():
            leaf.parent.mkdir(exist_ok=True)
            # The last replica to leave may take the branch away just then.
            with suppress(FileNotFoundError):
                if self.version == 2:
                    enabled = " ".join(f"+{controller}" for controller in self.parents)
                    (leaf.parent / "cgroup.subtree_control").write_text(enabled)
                leaf.mkdir()

    def weigh(self, group: Path, weight: float | None) -> None:
        if self.has_idle:
            _write(group / "cpu.idle", int(weight is None))
        if weight is not None or not self.has_idle:
            _write(group / WEIGHT[self.version], weight_text(self.version, weight or 0))

    def _try(self, controller: str, own: Path, only_look: bool) -> Path:
        if self.version == 2:
            own = own.parent if own.name == _OWN_LEAF else own
            _delegate(own, controller, only_look)
        trial = own / f"tidecell-trial-{os.getpid()}"
        trial.mkdir(exist_ok=True)
        self.has_idle |= (trial / "cpu.idle").exists()
        trial.rmdir()
        return own


def version_of(mount: Path) -> int:
    return 2 if (mount / "cgroup.controllers").exists() else 1


def quota_text(version: int, cpus: float | None, period: int = _PERIOD) -> str:
    quota = None if cpus is None else max(1000, round(cpus * period))
    return f"{quota or 'max'} {period}" if version == 2 else str(quota or -1)


def weight_text(version: int, cpus: float) -> str:
    one, least, most = (100, 1, 10_000) if version == 2 else (1024, 2, 2**18)
    return str(min(most, max(least, round(cpus * one))))


def label_of(folder: Path) -> str:
    """Tells one state folder's groups from another's."""
    return blake2b(bytes(folder), digest_size=4).hexdigest()


def remove(leaf: Path) -> None:
    """For a leaf whose supervisor did not live to do it."""
    for group in (leaf, leaf.parent):
        with suppress(OSError):
            group.rmdir()


def _own_groups(root: Path, mount: Path, version: int) -> dict[str, Path]:
    found = {}
    with suppress(FileNotFoundError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, names, path = line.split(":", 2)
            for controller in _CONTROLLERS:
                if (not names) if version == 2 else controller in names.split(","):
                    found[controller] = mount / names / path.lstrip("/")
    return found


def _delegate(own: Path, controller: str, only_look: bool) -> None:
    """Version 2 gives a controller only to the children of a group that has no process itself."""
    if controller in (own / "cgroup.subtree_control").read_text().split():
        return
    if controller not in (own / "cgroup.controllers").read_text().split():
        raise OSError(0, f"the {controller} controller is not delegated to it")
    processes = set((own / "cgroup.procs").read_text().split())
    if processes - {str(os.getpid())}:
        raise OSError(0, "other processes share it")
    if only_look:
        return
    if processes:
        (own / _OWN_LEAF).mkdir(exist_ok=True)
        (own / _OWN_LEAF / "cgroup.procs").write_text("0")
    (own / "cgroup.subtree_control").write_text(f"+{controller}")


def _write(file: Path, value: object) -> None:
    # A group goes when its last replica does, which may be just now.
    try:
        file.write_text(str(value))
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENODEV):
            raise
