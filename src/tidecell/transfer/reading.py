"""Reading a folder that a job controls, without following a link out of it."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from tidecell.specs.errors import InputError, quote
from tidecell.transfer.selection import NoSuchFileError

_KINDS = (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK)


@dataclass(slots=True)
class Listing:
    """Files, folders and links by their paths, with each folder before what it holds."""

    found: dict[str, os.stat_result] = field(default_factory=dict)
    unreadable: list[str] = field(default_factory=list)


def resolve(root: Path, path: str) -> str:
    """What a path stands for once its links are followed, which must be inside `root`."""
    top = Path(os.path.realpath(root))
    real = Path(os.path.realpath(top / path))
    if not real.is_relative_to(top):
        raise InputError(f"{quote(path)} is a link that leads out of the job's folder")
    return str(real.relative_to(top))


@contextmanager
def parent_of(root: Path, path: str) -> Iterator[tuple[int, str]]:
    """A descriptor of the folder that holds `path`, and its name there.

    Each step refuses a link, so a job that swaps a folder for one meanwhile gains nothing.
    """
    *folders, name = PurePosixPath(path).parts or (".",)
    parent = os.open(root, os.O_PATH | os.O_DIRECTORY)
    try:
        for each in folders:
            inner = os.open(each, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
            os.close(parent)
            parent = inner
        yield parent, name
    finally:
        os.close(parent)


def list_folder(root: Path, start: str = ".") -> Listing:
    """All at or under `start` but pipes, sockets and devices."""
    listing, pending = Listing(), [start]
    while pending:
        path = pending.pop()
        try:
            with suppress(FileNotFoundError, NotADirectoryError):  # A running job removed it.
                pending += _list_one(root, path, listing)
        except OSError:
            listing.unreadable.append(path)
    return listing


def list_selected(root: Path, path: str) -> tuple[str, Listing]:
    """What a user's path resolves to, and all that is there."""
    start = resolve(root, path)
    listing = list_folder(root, start)
    if start in listing.unreadable:
        raise InputError(f"the job's account cannot read {quote(path)}")
    if start not in listing.found:
        raise NoSuchFileError("")
    return start, listing


def _list_one(root: Path, path: str, listing: Listing) -> list[str]:
    """Returns what it holds, last first."""
    inside: list[str] = []
    with parent_of(root, path) as (parent, name):
        status = os.stat(name, dir_fd=parent, follow_symlinks=False)
        if stat.S_IFMT(status.st_mode) not in _KINDS:
            return inside
        if not stat.S_ISLNK(status.st_mode):
            opened = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent)
            try:
                inside = os.listdir(opened) if stat.S_ISDIR(status.st_mode) else []  # noqa: PTH208
            finally:
                os.close(opened)
    listing.found[path] = status
    return [each if path == "." else f"{path}/{each}" for each in sorted(inside, reverse=True)]
