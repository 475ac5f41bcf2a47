"""Control groups of version 1 or 2, beneath one parent for each controller.

The parent is the group in which an earlier server's replicas still run, else the one that
TIDECELL_CGROUP names, else this process's own. It has a branch for each kind of work, with a leaf
for each replica. A replica's supervisor removes its leaf, and the branch with the last of them.
"""

import errno
import os
from collections.abc import Container, Mapping
from contextlib import suppress
from hashlib import blake2b
from itertools import product
from pathlib import Path

from tidecell.node.systemd import ADVICE

# The files, by version.
QUOTA = {1: "cpu.cfs_quota_us", 2: "cpu.max"}
WEIGHT = {1: "cpu.shares", 2: "cpu.weight"}
MOST_WEIGHT = 100.0  # In CPUs. Version 2 allows no more.
SERVICES, FIRM, BATCH = BRANCHES = "services", "firm", "batch"

_CONTROLLERS = ("cpu", "memory")
_OWN_LEAF, _HOLDER_LEAF = "tidecell-server", "tidecell-holder"
_PERIOD = 100_000  # Microseconds.


class Cgroups:
    """The groups that this process has made for its replicas."""

    def __init__(
        self,
        label: str,
        root: Path = Path("/"),
        only_look: bool = False,
        earlier: Mapping[str, Path] | None = None,
    ) -> None:
        """`earlier` has the parents of the replicas that an earlier server left running."""
        self.parents: dict[str, Path] = {}  # By controller, where groups can be made.
        self.faults = dict.fromkeys(_CONTROLLERS, "its controller is not mounted")
        self.has_idle = False
        self.divided: Path | None = None  # The group that it started in, if it had to leave that.
        self._label = label
        mount, given = root / "sys/fs/cgroup", os.environ.get("TIDECELL_CGROUP")
        self.version = version_of(mount)
        for controller, (top, path) in _own_groups(root, mount, self.version).items():
            own = top / path.lstrip("/")
            parent = top / given.lstrip("/") if given else own
            parent = parent.parent if parent.name == _OWN_LEAF else parent
            try:
                if (before := (earlier or {}).get(controller)) and self._rejoin(before, own):
                    parent = before
                elif self.version == 2:
                    _delegate(parent, controller, bool(given), only_look)
                self._try(parent)
            except OSError as error:
                hint = f"; {ADVICE}" if self.version == 2 and not given else ""
                self.faults[controller] = f"{parent}: {error.strerror}{hint}"
                continue
            self.parents[controller] = parent
            del self.faults[controller]
            if self.version == 2 and parent == own:
                self.divided = own

    def make(self, name: str, branch: str, weight: float, memory: int) -> dict[str, Path]:
        """A leaf, by controller. `weight` is in CPUs, and `memory` is a limit unless it is 0."""
        leaves = {c: self._branch(c, branch) / name for c in self.parents}
        for leaf in set(leaves.values()):
            self._make_leaf(leaf)
        if cpu := leaves.get("cpu"):
            self.weigh(cpu, weight)
        if "memory" in leaves:
            if self.version == 2:
                _write(leaves["memory"] / "memory.oom.group", 1)
            if memory:
                self._limit_memory(leaves["memory"], memory)
        return leaves

    def sweep(self, kept: Container[str]) -> None:
        """Remove the empty leaves of a server that died between making one and using it."""
        for controller, branch in product(self.parents, BRANCHES):
            with suppress(FileNotFoundError):  # The last replica takes its branch away.
                for leaf in self._branch(controller, branch).glob("*/"):
                    if leaf.name not in kept:
                        remove(leaf)

    def set_quota(self, leaf: Path, cpus: float | None) -> None:
        _write(leaf / QUOTA[self.version], quota_text(self.version, cpus))

    def _limit_memory(self, leaf: Path, limit: int) -> None:
        """Unless swap is limited too, a replica at its limit is swapped out and goes on growing."""
        if self.version == 2:
            limits = {"memory.max": limit, "memory.swap.max": 0}
        else:
            limits = {
                "memory.limit_in_bytes": limit,
                # A little higher, so that the first limit is hit and records the cause.
                "memory.memsw.limit_in_bytes": limit + 2**20,
                "memory.swappiness": 0,  # For kernels that do not count swap.
            }
        for name, value in limits.items():
            with suppress(PermissionError):  # That is the answer for a file that the kernel lacks.
                _write(leaf / name, value)

    def _branch(self, controller: str, branch: str) -> Path:
        return self.parents[controller] / f"tidecell-{self._label}-{branch}"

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
        """With None it gets only idle time."""
        if self.has_idle:
            _write(group / "cpu.idle", int(weight is None))
        if weight is not None or not self.has_idle:
            _write(group / WEIGHT[self.version], weight_text(self.version, weight or 0))

    def _rejoin(self, parent: Path, own: Path) -> bool:
        """Whether new replicas can go beside the old ones, so that all are weighed together."""
        # To move a process, version 2 asks for the right to the closest ancestor of both groups.
        gate = Path(os.path.commonpath([parent, own])) if self.version == 2 else parent
        if not all(os.access(group / "cgroup.procs", os.W_OK) for group in (parent, gate)):
            return False
        # systemd removes a scope with its last process, so the server stays in it.
        if self.version == 2 and parent.suffix == ".scope":
            try:
                _move("0", parent / _OWN_LEAF)
            except OSError:
                return False
        return self.version == 2 or parent.suffix != ".scope"

    def _try(self, parent: Path) -> None:
        trial = parent / f"tidecell-trial-{os.getpid()}"
        trial.mkdir(exist_ok=True)
        self.has_idle |= (trial / "cpu.idle").exists()
        trial.rmdir()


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


def _own_groups(root: Path, mount: Path, version: int) -> dict[str, tuple[Path, str]]:
    """For each controller, the top of its tree and this process's path in that."""
    found = {}
    with suppress(FileNotFoundError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, names, path = line.split(":", 2)
            for controller in _CONTROLLERS:
                if (not names) if version == 2 else controller in names.split(","):
                    found[controller] = mount / names, path
    return found


def _delegate(own: Path, controller: str, is_given: bool, only_look: bool) -> None:
    """Version 2 gives a controller only to the children of a group that has no process itself."""
    if controller in (own / "cgroup.subtree_control").read_text().split():
        return
    if controller not in (own / "cgroup.controllers").read_text().split():
        raise OSError(0, f"the {controller} controller is not delegated to it")
    processes = set((own / "cgroup.procs").read_text().split())
    if processes - {str(os.getpid())} and not is_given:
        raise OSError(0, "other processes share it")
    if only_look:
        return
    for pid in processes:
        _move(pid, own / (_HOLDER_LEAF if is_given else _OWN_LEAF))
    (own / "cgroup.subtree_control").write_text(f"+{controller}")


def _move(pid: str, leaf: Path) -> None:
    leaf.mkdir(exist_ok=True)
    (leaf / "cgroup.procs").write_text(pid)


def _write(file: Path, value: object) -> None:
    # A group goes when its last replica does, which may be just now.
    try:
        file.write_text(str(value))
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENODEV):
            raise
