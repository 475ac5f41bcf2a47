"""A copy of one of a job's folders on this node, with an index of what the job wrote in it."""

import json
import os
import shutil
import stat
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from weakref import WeakValueDictionary

from tidecell.backends.ray.versions import CHECKPOINT, Inventory, Version, Written
from tidecell.node.accounts import as_owner_of, give_folder, give_tree, write_private
from tidecell.specs.places import home_in
from tidecell.transfer.reading import list_folder


class _Entry(NamedTuple):
    fingerprint: list[int] | None  # It differs once the job has changed the file.
    version: Version | None  # None if the file is as it was uploaded.


class Folder:
    """Its methods block, and any thread may call them. The job may be writing meanwhile."""

    def __init__(self, path: Path, node: str) -> None:
        self.path = path
        self.author = node if path.name == CHECKPOINT else path.name
        self.updating = threading.Lock()  # Held while files are fetched for it.
        self._file = path.with_name(f"{path.name}.json")
        self._lock = threading.Lock()

    def written(self) -> Written:
        with self._lock:
            start, index = self._load()
            current = self._scan(start, index)
            if current != index:
                with suppress(OSError):  # A full disk must not keep files from being fetched.
                    self._save(start, current)
        return {path: each.version for path, each in current.items() if each.version}

    def begin(self, start: int, upload: Path | None, account: str | None = None) -> None:
        """From here on, what is written is of that start. Uploaded files fill the gaps."""
        with self._lock:
            self.path.mkdir(0o700, parents=True, exist_ok=True)
            if account:
                give_folder(self.path, account)
            index = self._scan(*self._load())
            if upload:
                give_tree(upload, like=self.path)
                with as_owner_of(self.path):
                    self._take(upload, index)
            self._save(start, index)

    def update(self, versions: Written, staged: Path, seen: Written) -> None:
        """Take these versions, whose files are in `staged`, but where it changed since `seen`."""
        with self._lock:
            start, index = self._load()
            index = self._scan(start, index)
            fresh = {
                p: v for p, v in versions.items() if index.get(p, _NONE).version == seen.get(p)
            }
            give_tree(staged, like=self.path)
            try:
                for path, version in sorted(fresh.items(), reverse=True):
                    if version.kind == "deleted" and self._remove(path):
                        index[path] = _Entry(None, version)
                with as_owner_of(self.path):
                    for path, version in sorted(fresh.items()):
                        if version.kind != "deleted":
                            self._put(path, None if version.kind == "folder" else staged / path)
                            index[path] = _Entry(_fingerprint((self.path / path).lstat()), version)
            finally:
                self._save(start, index)

    def prune(self, is_in_use: Callable[[], bool]) -> None:
        """Remove the uploaded files that the job left as they were, since its archive has them."""
        with self._lock, suppress(OSError):
            if is_in_use():
                return
            start, index = self._load()
            index = self._scan(start, index)
            kept = {path: each for path, each in index.items() if each.version}
            # First, or an interruption would look as if the job had deleted them.
            self._save(start, kept)
            for path in sorted(index.keys() - kept.keys(), reverse=True):
                self._remove(path)
            if not kept:
                self._file.unlink()
                self.path.rmdir()

    def _take(self, upload: Path, index: dict[str, _Entry]) -> None:
        for path in _paths_in(upload):
            parent = str(PurePosixPath(path).parent)
            is_in_folder = parent == "." or (parent in index and index[parent][0] == [])
            if is_in_folder and path not in index:
                source = upload / path
                is_folder = stat.S_ISDIR(source.lstat().st_mode)
                (self.path / path).mkdir() if is_folder else source.rename(self.path / path)
                index[path] = _Entry(_fingerprint((self.path / path).lstat()), None)

    def _scan(self, start: int, index: dict[str, _Entry]) -> dict[str, _Entry]:
        """The index, with a new version for each file that the job has changed or deleted."""
        with as_owner_of(self.path):
            listing, current = list_folder(self.path), {}
        for path, status in listing.found.items():
            before, fingerprint = index.get(path, _NONE), _fingerprint(status)
            if before.fingerprint == fingerprint:
                current[path] = before
            elif "__pycache__" in path.split("/") and self.path.name != CHECKPOINT:
                current[path] = _Entry(fingerprint, None)
            elif path != ".":
                current[path] = _Entry(fingerprint, self._next(before.version, start, status))
        hidden = tuple(f"{path}/" for path in listing.unreadable)
        for path in index.keys() - current.keys():
            if index[path].fingerprint is None or f"{path}/".startswith(hidden):
                current[path] = index[path]
            else:
                current[path] = _Entry(None, self._next(index[path].version, start, None))
        return current

    def _next(self, before: Version | None, start: int, status: os.stat_result | None) -> Version:
        others = (each for each in before.authors if each != self.author) if before else ()
        stamp = max(before.stamp + 1 if before else 0, status.st_mtime_ns if status else 0)
        deleted = Version(start, stamp, "deleted", 0, (*others, self.author))
        if not status:
            return deleted
        if stat.S_ISREG(status.st_mode):
            return deleted._replace(kind="file", size=status.st_size)
        return deleted._replace(kind="folder" if stat.S_ISDIR(status.st_mode) else "link")

    def _put(self, path: str, source: Path | None) -> None:
        """With no source, a folder is made."""
        steps = PurePosixPath(path).parts
        for depth in range(1, len(steps) + (source is None)):
            folder = self.path.joinpath(*steps[:depth])
            if folder.is_symlink() or folder.is_file():
                folder.unlink()
            folder.mkdir(exist_ok=True)
        if source:
            shutil.rmtree(self.path / path, ignore_errors=True)  # It does nothing to a file.
            source.replace(self.path / path)

    def _remove(self, path: str) -> bool:
        """Whether it is gone. A folder stays while it holds anything."""
        with as_owner_of(self.path):
            if any((self.path / each).is_symlink() for each in PurePosixPath(path).parents):
                return False
            target = self.path / path
            with suppress(OSError):
                target.rmdir() if stat.S_ISDIR(target.lstat().st_mode) else target.unlink()
            return not os.path.lexists(target)

    def _load(self) -> tuple[int, dict[str, _Entry]]:
        """With no index, all that is there counts as written by the first start."""
        try:
            start, rows = json.loads(self._file.read_bytes())
        except (FileNotFoundError, ValueError):
            return 0, {}
        return start, {
            path: _Entry(fingerprint, v and Version(v[0], v[1], v[2], v[3], tuple(v[4])))
            for path, (fingerprint, v) in rows.items()
        }

    def _save(self, start: int, index: dict[str, _Entry]) -> None:
        draft = self._file.with_suffix(".draft")
        write_private(draft, json.dumps([start, index]))
        draft.replace(self._file)


class Folders:
    """All the jobs' folders on a node. While one is in use, everyone gets the same object."""

    def __init__(self, root: Path, node: str) -> None:
        self.root, self.node = root, node
        self._open = WeakValueDictionary[Path, Folder]()
        self._lock = threading.Lock()

    def home(self, workload: int) -> Path:
        return home_in(self.root, workload)

    def at(self, path: Path) -> Folder:
        with self._lock:
            return self._open.setdefault(path, Folder(path, self.node))

    def of(self, workload: int) -> list[Folder]:
        paths = self.home(workload).glob("*")
        return [self.at(p) for p in paths if p.name == CHECKPOINT or p.suffix[1:].isdigit()]

    def inventory(self, workload: int) -> Inventory | None:
        """None if the job has never run here. It blocks."""
        if not self.home(workload).exists():
            return None
        return {each.path.name: each.written() for each in self.of(workload)}

    def forget(self, before: float, unfinished: set[int]) -> None:
        """Remove the replicas' folders of jobs that last ran here before then. It blocks."""
        for index in self.root.glob("jobs/*/*.json"):
            is_needed = index.stem == CHECKPOINT or int(index.parent.name) in unfinished
            with suppress(FileNotFoundError):
                if not is_needed and index.stat().st_mtime < before:
                    shutil.rmtree(index.with_suffix(""), ignore_errors=True)
                    index.unlink()


_NONE = _Entry(None, None)


def _fingerprint(status: os.stat_result) -> list[int]:
    """It is empty for a folder, whose own times say nothing of what it holds."""
    is_folder = stat.S_ISDIR(status.st_mode)
    return [] if is_folder else [status.st_size, status.st_mtime_ns, status.st_ino, status.st_mode]


def _paths_in(folder: Path) -> list[str]:
    return [path for path in list_folder(folder).found if path != "."]
