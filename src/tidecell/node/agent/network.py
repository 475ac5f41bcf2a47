"""The traffic of the network namespace that a process is in, from /proc."""

import re
from pathlib import Path

# Not bridges, bonds, tunnels, VLANs or pods' ends (`eni...`), whose bytes a card carries too.
_CARD = re.compile(r"(eth|em|ib|wl|en[opsxPX])[^.]*")


def namespace_of(pid: int) -> int | None:
    """Each has its own inode for this file, which unlike `ns/net` needs no right to trace."""
    try:
        return Path(f"/proc/{pid}/net/dev").stat().st_ino
    except OSError:
        return None


def pod_bytes(pid: int) -> int | None:
    carried = _by_interface(pid)
    return sum(n for name, n in carried.items() if name != "lo") if carried else None


def node_bytes(pid: int) -> int | None:
    cards = [n for name, n in _by_interface(pid).items() if _CARD.fullmatch(name)]
    return sum(cards) if cards else None


def _by_interface(pid: int) -> dict[str, int]:
    try:
        lines = Path(f"/proc/{pid}/net/dev").read_text(errors="replace").splitlines()[2:]
    except OSError:
        return {}
    rows = (line.replace(":", " ").split() for line in lines)
    return {row[0]: int(row[1]) + int(row[9]) for row in rows}
