"""What a dataset should hold, by which a copy is made and checked. All of this blocks."""

import hashlib
import json
import os
import shutil
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory

from tidecell.transfer.packing import END
from tidecell.transfer.reading import list_folder, parent_of
from tidecell.transfer.unpacking import unpack

# By path, with each folder before what it holds: a folder's mode, a link's target, or a digest.
Contents = dict[str, str]
_FOLDER, _LINK = "folder ", "link to "
_FILES_AT_ONCE = 1_000


class BadCopyError(Exception):
    """What arrived is not what the dataset should hold."""


@dataclass(slots=True)
class Manifest:
    """A file is read again only if its size or times have changed since it was found sound."""

    contents: Contents = field(default_factory=dict)
    stamps: dict[str, list[int]] = field(default_factory=dict)

    @classmethod
    def of(cls, folder: Path) -> "Manifest":
        """Raises OSError if it cannot be read."""
        manifest, listing = cls(), list_folder(folder)
        if listing.unreadable:
            raise PermissionError(f"cannot read {listing.unreadable[0]}")
        for path, status in listing.found.items():
            manifest.contents[path] = _content_of(folder, path, status)
            manifest.stamps[path] = _stamp_of(status)
        return manifest

    @classmethod
    def load(cls, file: Path) -> "Manifest | None":
        with suppress(OSError, ValueError):
            return cls(*json.loads(file.read_bytes()))
        return None

    def save(self, file: Path) -> None:
        (draft := file.with_suffix(".draft")).write_text(json.dumps([self.contents, self.stamps]))
        draft.replace(file)

    def can_be_copied(self) -> bool:
        """Not if its `fetch` put the data elsewhere, and left nothing here or only a link."""
        links = {p: c.removeprefix(_LINK) for p, c in self.contents.items() if c.startswith(_LINK)}
        ends = (os.path.normpath(PurePosixPath(p).parent / target) for p, target in links.items())
        is_inside = not any(end.split("/")[0] in ("", "..") for end in ends)
        return is_inside and not all(c.startswith(_FOLDER) for c in self.contents.values())

    def faults_in(self, folder: Path) -> list[str]:
        """The paths that are missing or have changed. Files that were added do not matter."""
        found, faults = list_folder(folder).found, []
        for path, content in self.contents.items():
            status = found.get(path)
            if status and self.stamps.get(path) != _stamp_of(status):
                self.stamps.pop(path, None)
                with suppress(OSError):
                    if _content_of(folder, path, status) == content:
                        self.stamps[path] = _stamp_of(status)
            if not (status and path in self.stamps):
                faults.append(path)
        return faults


def copy(
    contents: Contents, folder: Path, had: Manifest, read: Callable[[list[str]], Iterator[bytes]]
) -> Manifest:
    """Bring only what the folder lacks. No file takes its place before it has been verified.

    `read` gives the tar entries of some paths. Raises BadCopyError, TarError or OSError.
    """
    same = {
        path: stamp
        for path, stamp in had.stamps.items()
        if had.contents[path] == contents.get(path)
    }
    manifest = Manifest(contents, same)
    folder.mkdir(exist_ok=True)
    for path in reversed(had.contents):
        if path not in contents:
            _remove(folder, path)
    faults = manifest.faults_in(folder)
    wanted = [path for path in faults if not contents[path].startswith(_FOLDER)]
    for path in (each for each in faults if contents[each].startswith(_FOLDER)):
        _remove(folder, path)
        (folder / path).mkdir(exist_ok=True)
        # A folder that its command closed to other accounts is closed on every node.
        (folder / path).chmod(int(contents[path].removeprefix(_FOLDER), 8))
    for first in range(0, len(wanted), _FILES_AT_ONCE):
        paths = wanted[first : first + _FILES_AT_ONCE]
        with TemporaryDirectory(prefix=staging_prefix(folder), dir=folder.parent) as name:
            unpack(chain(read(paths), [END]), staged := Path(name))
            if bad := Manifest({path: contents[path] for path in paths}).faults_in(staged):
                raise BadCopyError(bad[0])
            for path in paths:
                shutil.rmtree(folder / path, ignore_errors=True)  # It does nothing to a file.
                (staged / path).replace(folder / path)
                manifest.stamps[path] = _stamp_of((folder / path).lstat())
    return manifest


def staging_prefix(folder: Path) -> str:
    return f".arriving@{folder.name}@"


def remove_faults(manifest: Manifest, folder: Path) -> None:
    for path in reversed(manifest.faults_in(folder)):
        _remove(folder, path)


def _remove(folder: Path, path: str) -> None:
    """A folder stays while it holds anything."""
    with suppress(OSError), parent_of(folder, path) as (parent, name):
        try:
            os.unlink(name, dir_fd=parent)
        except IsADirectoryError:
            os.rmdir(name, dir_fd=parent)


def _content_of(folder: Path, path: str, status: os.stat_result) -> str:
    if stat.S_ISDIR(status.st_mode):
        return f"{_FOLDER}{status.st_mode & 0o777 | 0o700:o}"
    if stat.S_ISLNK(status.st_mode):
        return f"{_LINK}{(folder / path).readlink()}"
    with (folder / path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _stamp_of(status: os.stat_result) -> list[int]:
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]
