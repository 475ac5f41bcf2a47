"""Whether there is room on disk to start a replica, and whether one has written too much."""

import asyncio
import logging
import shutil
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from subprocess import DEVNULL, PIPE

from tidecell.messages.actions import Launch
from tidecell.node.containers.container import LAYER
from tidecell.node.isolation import Confinement
from tidecell.node.runs import Runs

LOOK_FOR_ROOM_EVERY = 1.0

_LEAST_ROOM = 2**20
_REST = 10  # A count walks every file, so the next one waits this many times as long as it took.

_log = logging.getLogger(__name__)


def is_disk_full(folder: Path) -> bool:
    try:
        return shutil.disk_usage(folder).free < _LEAST_ROOM
    except OSError:
        return False  # Whatever uses the folder next will say what is wrong.


def with_disk_limit(
    held: Confinement, launch: Launch, copy: str | None, checkpoint: Path | None
) -> Confinement:
    """`copy` is its copy of an uploaded folder. `checkpoint` is None on shared storage."""
    roles = launch.job.all_roles()
    if not (disk := roles[launch.role].resources.disk) or launch.adopt:
        return held
    held = replace(held, disk=disk, own_folders=[copy] if copy else [])
    # A role that states no disk may write any amount there, and nothing tells whose a file is.
    if checkpoint and all(role.resources.disk for role in roles.values()):
        held.shared_folder = str(checkpoint)
        held.sharers_disk = sum(role.resources.disk * role.replicas.high for role in roles.values())
    return held


def over_their_disk(held: Mapping[str, Confinement], sizes: Mapping[str, int]) -> list[str]:
    """Replicas that share a checkpoint folder each count a part of it, in proportion to `disk`."""
    here = Counter[str]()  # A service's replicas share one too, and its job names only one of them.
    for each in held.values():
        here[each.shared_folder] += each.disk

    def used_by(each: Confinement) -> float:
        part = each.disk / max(each.sharers_disk, here[each.shared_folder])
        own = sum(sizes.get(folder, 0) for folder in each.own_folders)
        return own + part * sizes.get(each.shared_folder, 0)

    return [attempt for attempt, each in held.items() if each.disk and used_by(each) > each.disk]


class DiskWatch:
    """Kills the replicas whose folders hold more than the `disk` that they stated."""

    def __init__(self, runs: Runs) -> None:
        self._runs = runs
        self._counting: asyncio.Task[None] | None = None
        self._rests_until = 0.0

    def look(self) -> None:
        """Begin a count in the background, if one is due."""
        if (self._counting and not self._counting.done()) or time.monotonic() < self._rests_until:
            return
        limited = (each for each in self._runs.confinements().items() if each[1].disk)
        if held := {name: self._with_layer(name, each) for name, each in limited}:
            self._counting = asyncio.create_task(self._count(held))

    def close(self) -> None:
        if self._counting:
            self._counting.cancel()

    def _with_layer(self, attempt: str, held: Confinement) -> Confinement:
        """What a replica writes among an image's files is its own too."""
        with suppress(OSError):
            layer = (self._runs.folder_of(attempt) / LAYER).read_text()
            return replace(held, own_folders=[*held.own_folders, layer])
        return held

    async def _count(self, held: dict[str, Confinement]) -> None:
        began = time.monotonic()
        folders = {f for each in held.values() for f in (*each.own_folders, each.shared_folder)}
        try:
            sizes = await _sizes_of(folders - {""})
        except OSError as error:
            _log.error("cannot count what replicas have written: %s", error)
            return
        finally:
            self._rests_until = time.monotonic() + _REST * (time.monotonic() - began)
        for attempt in over_their_disk(held, sizes):
            self._runs.kill_for_disk(attempt)


async def _sizes_of(folders: Iterable[str]) -> dict[str, int]:
    """`du` follows no link, counts a file with several names once, and leaves out holes."""
    sizes = {}
    for folder in folders:
        process = await asyncio.create_subprocess_exec(
            "du", "-skx", folder, stdin=DEVNULL, stdout=PIPE, stderr=DEVNULL
        )
        try:
            # It gives a total even if it fails, as it does when a file goes while it counts.
            words = (await process.communicate())[0].split()
        finally:
            if process.returncode is None:
                with suppress(ProcessLookupError):
                    process.kill()
        sizes[folder] = int(words[0]) * 1024 if words else 0
    return sizes
