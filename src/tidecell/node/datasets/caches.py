"""Which datasets a machine has fetched, who uses them, and which must go to make room."""

import asyncio
import os
import shutil
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from enum import StrEnum
from pathlib import Path
from secrets import token_hex

from tidecell.node.runs import Runs
from tidecell.specs import Dataset
from tidecell.transfer.reading import list_folder

_SPARE = 0.05  # Of the disk, which is left for what jobs write.
_USES = "datasets"  # A file in the folder of each run that uses some.
_TRASH, _NEXT = ".evicted-", ".next@"  # No dataset's name begins with a dot.


class CacheState(StrEnum):
    """What a dataset's folder holds."""

    FILLING = "filling"
    WHOLE = "whole"
    FAILED = "failed"
    DAMAGED = "damaged"
    EVICTED = "evicted"


class Caches:
    """Each has a file with its state, whose time is that of its last use.

    A folder with no such file is not Tidecell's, and is never evicted.
    """

    def __init__(
        self, folder: Path, records: Path, attempts: Runs, evicted: Callable[[str], None]
    ) -> None:
        self.folder, self.records = folder, records
        self._attempts = attempts
        self._evicted = evicted
        self._pins = Counter[str]()
        self._coming: dict[str, int] = {}  # The sizes of those that are being filled.
        self._clearing = asyncio.Lock()
        self._sweeps: set[asyncio.Task[None]] = set()

    def state_of(self, name: str) -> CacheState | None:
        with suppress(OSError, ValueError):
            return CacheState(self._record(name).read_text())
        return None

    def mark(self, name: str, state: CacheState) -> None:
        """On a disk that is too full even for this, it stays as it was."""
        if state is not CacheState.FILLING:
            self._coming.pop(name, None)
        with suppress(OSError):
            self.records.mkdir(exist_ok=True)
            (draft := self.records / f"{name}.new").write_text(state)
            draft.replace(self._record(name))

    def manifest_file(self, name: str) -> Path:
        return self.records / f"{name}.manifest"

    def began(self, attempt: str, names: Collection[str]) -> None:
        if names:
            with suppress(OSError):  # It has ended already.
                (self._attempts.folder_of(attempt) / _USES).write_text(" ".join(names))
            self.touch(attempt)

    def touch(self, attempt: str) -> None:
        for name in self._used_by(attempt):
            with suppress(OSError):
                os.utime(self._record(name))

    @contextmanager
    def pinned(self, *names: str) -> Iterator[None]:
        """They are in use, though no replica runs with them."""
        self._pins.update(names)
        try:
            yield
        finally:
            self._pins.subtract(names)

    def read_by_replicas(self) -> set[str]:
        return {name for each in self._attempts.confinements() for name in self._used_by(each)}

    def report(self) -> None:
        """Tell of each eviction again, in case the news was lost."""
        for name in self._in_state(CacheState.EVICTED):
            self._evicted(name)

    def has_lost(self, names: Collection[str]) -> bool:
        """Whether any has gone since a replica was placed for it. An eviction counts only once."""
        lost = [name for name in names if self.state_of(name) is CacheState.EVICTED]
        for name in lost:
            self._evicted(name)
            self._record(name).unlink()
        is_refilled = any(name in self._coming for name in names)
        return is_refilled or any(not (self.folder / name).exists() for name in lost)

    async def make_room(self, dataset: Dataset, keep: Collection[str]) -> None:
        """Begin to fill it. If it cannot fit whatever goes, nothing does: its size may be wrong."""
        self.mark(dataset.name, CacheState.FILLING)
        self._coming[dataset.name] = dataset.size
        async with self._clearing:
            await self._empty_trash()
            disk = shutil.disk_usage(self.folder)
            lack, spare = sum(self._coming.values()) - disk.free, disk.total * _SPARE
            if lack + spare <= 0 or not (unused := self._unused(keep)):
                return
            sizes = await asyncio.to_thread(self._sizes_of, [*unused, *self._coming])
            lack -= sum(min(size, sizes.get(name, 0)) for name, size in self._coming.items())
            unused = [name for name in self._unused(keep) if name in unused]
            if lack <= sum(sizes[name] for name in unused):
                for name in unused:
                    if lack + spare > 0:
                        lack -= sizes[name]
                        self._evict(name)
            await self._empty_trash()

    def claim(self, name: str) -> bool:
        """Make its folder. False if that holds what somebody else put there, which must stay."""
        folder = self.folder / name
        folder.mkdir(parents=True, exist_ok=True)
        if not (folder.is_symlink() or any(folder.iterdir())):
            self.records.mkdir(exist_ok=True)
            self._own(name).touch()
        return self._is_own(name)

    def clear_for_fetch(self, name: str) -> Path:
        """Where its command runs. That starts from nothing, or two versions would be mixed.

        While a replica reads the old files, the new ones go beside them until `settle`.
        """
        self._throw_away(f"{_NEXT}{name}")
        if self.claim(name):
            if name in self.read_by_replicas():
                (beside := self.folder / f"{_NEXT}{name}").mkdir()
                return beside
            self._empty(name)
            self.claim(name)
        return self.folder / name

    def settle(self, name: str, succeeded: bool) -> bool:
        """Its command has ended. Returns whether the folder now has what that fetched."""
        beside = self.folder / f"{_NEXT}{name}"
        try:
            if succeeded and beside.exists():
                self._throw_away(name)
                beside.rename(self.folder / name)
            self._throw_away(beside.name)
        except OSError:
            succeeded = False
        self.mark(name, CacheState.WHOLE if succeeded else CacheState.FAILED)
        self.drop_failed([name])
        self._sweep()
        return succeeded

    def drop_failed(self, names: Collection[str]) -> None:
        """Jobs run without a dataset whose fetch has failed, and must not find a part of it."""
        for name in names:
            is_failed = self.state_of(name) is CacheState.FAILED and self._is_own(name)
            if is_failed and name not in self.read_by_replicas():
                with suppress(OSError):
                    self._empty(name)
                self._sweep()

    def _empty(self, name: str) -> None:
        self._forget(name)
        (self.folder / name).mkdir()

    def _sweep(self) -> None:
        async def sweep() -> None:
            async with self._clearing:
                with suppress(OSError):
                    await self._empty_trash()

        self._sweeps.add(task := asyncio.create_task(sweep()))
        task.add_done_callback(self._sweeps.discard)

    def _unused(self, keep: Collection[str]) -> list[str]:
        """The least recently used first. One that is being filled counts as in use."""
        busy = {*keep, *self.read_by_replicas(), *+self._pins, *self._coming}
        settled = self._in_state(CacheState.WHOLE, CacheState.FAILED, CacheState.DAMAGED)
        unused = (name for name in settled if name not in busy)
        return sorted(unused, key=lambda name: self._record(name).stat().st_mtime_ns)

    def _forget(self, name: str) -> None:
        self.manifest_file(name).unlink(missing_ok=True)
        self._throw_away(name)
        self._own(name).unlink(missing_ok=True)

    def _evict(self, name: str) -> None:
        self._forget(name)
        self._record(name).write_text(CacheState.EVICTED)  # In place, since the disk may be full.
        self._evicted(name)

    def _throw_away(self, name: str) -> None:
        with suppress(FileNotFoundError):
            (self.folder / name).rename(self.folder / f"{_TRASH}{token_hex(8)}")

    async def _empty_trash(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        for each in list(self.folder.glob(f"{_TRASH}*")):
            if each.is_symlink():  # Somebody pointed it at their own storage, which stays.
                each.unlink(missing_ok=True)
            else:
                await asyncio.to_thread(_delete, each)

    def _sizes_of(self, names: list[str]) -> dict[str, int]:
        """What deleting each would free. It blocks."""
        sizes = dict.fromkeys(names, 0)
        for name in names:
            found = list_folder(self.folder, name).found.values()
            sizes[name] = sum({each.st_ino: each.st_blocks * 512 for each in found}.values())
        return sizes

    def _in_state(self, *states: CacheState) -> list[str]:
        names = (each.stem for each in self.records.glob("*.state"))
        return [name for name in names if self.state_of(name) in states]

    def _used_by(self, attempt: str) -> list[str]:
        with suppress(OSError):
            return (self._attempts.folder_of(attempt) / _USES).read_text().split()
        return []

    def _is_own(self, name: str) -> bool:
        return self._own(name).exists() and not (self.folder / name).is_symlink()

    def _own(self, name: str) -> Path:
        """A file that exists if the folder was empty when Tidecell began to fill it."""
        return self.records / f"{name}.own"

    def _record(self, name: str) -> Path:
        return self.records / f"{name}.state"


def _delete(folder: Path) -> None:
    """Archives often unpack to read-only folders, from which nothing could be deleted."""
    for parent, _, _ in os.walk(folder):
        with suppress(OSError):
            Path(parent).chmod(0o700)
    shutil.rmtree(folder, ignore_errors=True)
