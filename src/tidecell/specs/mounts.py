"""Which folders are on a network file system, where other machines may use them too."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

MOUNTS = Path("/proc/self/mounts")

# Any FUSE counts, since most of them are remote and the kernel does not say which.
_REMOTE = re.compile(
    r"nfs4?|cifs|smb3|smbfs|afs|ceph|lustre|gpfs|beegfs|panfs|wekafs|pvfs2|gfs2|ocfs2|glusterfs"
    r"|9p|virtiofs|vboxsf|fuse(\..*)?"
)
_SHARING_LOCKS = ("nfs", "nfs4", "ceph", "lustre", "gpfs", "gfs2", "fuse.glusterfs")
_LOCAL_LOCKS = {"nolock", "local_lock=all", "local_lock=flock", "local_lock=posix", "localflock"}


@dataclass(slots=True, frozen=True)
class NetworkMount:
    """A network file system, and whether its locks reach other machines."""

    kind: str
    shares_locks: bool  # Whether a lock keeps other machines out too.


def network_mount_of(path: Path) -> NetworkMount | None:
    """None if the path, which need not exist, is on a disk of this machine."""
    try:
        table = MOUNTS.read_bytes()
    except FileNotFoundError:  # Clients also run on other systems than Linux.
        return None
    path = path.resolve()
    above: list[tuple[int, int, str, str]] = []
    for line in table.splitlines():
        _, place, kind, options, *_ = line.split(b" ")
        place = re.sub(rb"\\([0-7]{3})", lambda found: bytes([int(found[1], 8)]), place)
        if path.is_relative_to(os.fsdecode(place)):
            above.append((len(place), len(above), os.fsdecode(kind), os.fsdecode(options)))
    *_, name, flags = max(above, default=(0, 0, "", ""))
    if not _REMOTE.fullmatch(name):
        return None
    return NetworkMount(name, name in _SHARING_LOCKS and _LOCAL_LOCKS.isdisjoint(flags.split(",")))
