"""Deciding which version of each file counts, where several nodes have a copy of a job's folder.

Each replica has its own copy of the job's folder, and each node one of its checkpoint folder.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import Literal, NamedTuple

CHECKPOINT = "checkpoint"  # The name of that folder. A replica's is from `folder_name`.
MOST_CARRIED = 10 * 2**30


class Version(NamedTuple):
    """Tuples compare in the order of their fields, so the later version is the greater."""

    start: int  # Which start of the job wrote it. Between starts, no clock is trusted.
    stamp: int  # Its time in nanoseconds, and always more than that of the version it replaced.
    kind: Literal["file", "link", "folder", "deleted"]
    size: int
    authors: tuple[str, ...]  # The copies in which it was written or changed, the latest last.


class Held(NamedTuple):
    """A version of a file, and the copy that has it."""

    version: Version
    node: str
    folder: str


Written = dict[str, Version]  # By path.
Inventory = dict[str, Written]  # Of one job on one node, by the name of each folder.


def folder_name(role: str, replica: int) -> str:
    return f"{role}.{replica}"


def versions_in(
    inventories: dict[str, Inventory],
    checkpoint: bool,
    role: str | None = None,
    replica: int | None = None,
) -> dict[str, list[Held]]:
    """Of the checkpoint folder, or else of the replicas' folders."""

    def is_wanted(folder: str) -> bool:
        if checkpoint or folder == CHECKPOINT:
            return checkpoint and folder == CHECKPOINT
        its_role, _, index = folder.rpartition(".")
        return role in (None, its_role) and replica in (None, int(index))

    found = defaultdict(list)
    for node, inventory in inventories.items():
        for folder in filter(is_wanted, inventory):
            for path, version in inventory[folder].items():
                found[path].append(Held(version, node, folder))
    return found


def merge(versions: dict[str, list[Held]], author: str = "", near: str = "") -> dict[str, Held]:
    """The latest version of each file, in order of path, from the node `near` if it is there.

    An `author` keeps a file that it wrote, unless another took that very file and changed it.
    So replicas that each write a `log.txt` keep their own, and all get the first one's model.
    """
    merged: dict[str, Held] = {}
    for path in sorted(versions):
        latest = max(
            versions[path], key=lambda h: (author in h.version.authors, h.version, h.node == near)
        )
        above = (merged.get(str(each)) for each in PurePosixPath(path).parents)
        if not any(each and each.version.kind in ("file", "link") for each in above):
            merged[path] = latest
    return merged


def too_large(wanted: dict[str, Held]) -> set[str]:
    """The names, at the top of a folder, that do not fit in MOST_CARRIED when the newest go first.

    Each goes whole or not at all, since a part of a checkpoint is worse than none.
    """
    sizes, newest = Counter[str](), dict[str, Version]()
    for path, held in wanted.items():
        top = top_of(path)
        sizes[top] += held.version.size
        newest[top] = max(held.version, newest.get(top, held.version))
    room, left = MOST_CARRIED, set()
    for top in sorted(newest, key=newest.__getitem__, reverse=True):
        if sizes[top] > room:
            left.add(top)
        else:
            room -= sizes[top]
    return left


def top_of(path: str) -> str:
    return path.partition("/")[0]


def by_holder(files: dict[str, Held]) -> dict[tuple[str, str], list[str]]:
    """The paths of the files and links to ask of each node's folder."""
    paths = defaultdict(list)
    for path, held in files.items():
        if held.version.kind in ("file", "link"):
            paths[held.node, held.folder].append(path)
    return paths


def some_of(names: Iterable[str], most: int = 5) -> str:
    listed = sorted(names)
    return ", ".join(listed[:most]) + f" and {len(listed) - most:,} more" * (len(listed) > most)
