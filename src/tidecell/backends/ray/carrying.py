"""Bringing a job's files to this node, straight from the actors of the nodes that have them."""

import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import ray
from ray.exceptions import RayError

from tidecell.backends.ray import versions
from tidecell.backends.ray.folders import Folder, Folders
from tidecell.backends.ray.protocol import ACTOR_PREFIX, NAMESPACE, Sources
from tidecell.specs.quantities import format_size
from tidecell.transfer.packing import END
from tidecell.transfer.unpacking import unpack

_PATIENCE, _PATIENCE_WITH_OTHERS, _TRY_AGAIN = 120.0, 10.0, 0.5
_TRIES = 3


class AbandonedError(Exception):
    """The replica was stopped before it started."""


@dataclass(eq=False, repr=False)
class Carrier:
    """It serves one replica's start, or one catching up. Its methods block."""

    _folders: Folders
    _workload: int
    _sources: Sources
    _abandoned: threading.Event
    _note: Callable[[str], None]

    def __post_init__(self) -> None:
        self._inventories: dict[str, versions.Inventory] | None = None
        self._absent: set[str] = set()

    def bring(self, folder: Folder, is_running: bool = False) -> None:
        """Bring a folder up to date, and note what is left behind. Raises OSError for this disk."""
        with folder.updating:
            for tries_left in reversed(range(_TRIES)):
                try:
                    if self._try(folder, is_running, must_be_whole=tries_left > 0):
                        return
                except RayError as error:
                    if not tries_left:
                        cause = getattr(error, "cause", "a node stopped answering")
                        self._note(f"its earlier files could not be brought here: {cause}")
                self._inventories = None

    def _try(self, folder: Folder, is_running: bool, must_be_whole: bool) -> bool:
        here, is_checkpoint = self._folders.node, folder.path.name == versions.CHECKPOINT
        inventories, seen = self._gather(), folder.written()
        inventories = inventories | {here: inventories.get(here, {}) | {folder.path.name: seen}}
        # A job has one checkpoint folder, so the latest wins, unless a replica may have it open.
        author = "" if is_checkpoint and not is_running else folder.author
        latest = versions.merge(versions.versions_in(inventories, is_checkpoint), author, here)
        wanted = {path: held for path, held in latest.items() if held.version != seen.get(path)}
        left = versions.too_large(wanted)
        wanted = {path: held for path, held in wanted.items() if versions.top_of(path) not in left}
        if wanted:
            with TemporaryDirectory(".staged", dir=folder.path.parent) as name:
                lacking = self._stage(wanted, staged := Path(name))
                if lacking and must_be_whole:  # A running replica has replaced them.
                    return False
                arrived = {p: held.version for p, held in wanted.items() if p not in lacking}
                folder.update(arrived, staged, seen)
        if left:
            what = "checkpoint folder" if is_checkpoint else "folder"
            most, lacked = format_size(versions.MOST_CARRIED), versions.some_of(left)
            self._note(
                f"at most {most} of its {what} follows a job, so {here} lacks "
                f"the latest {lacked}. `tidecell cp` can fetch that, and with `tidecell up "
                "--checkpoints` all nodes share the checkpoint folder"
            )
        return True

    def _gather(self) -> dict[str, versions.Inventory]:
        if self._inventories is None:
            nodes, expected = self._sources.nodes, self._sources.expected
            asked, found = {}, {}
            for node in nodes.keys() - self._absent:
                with suppress(ValueError):
                    asked[node] = self._actor(node).inventory.remote(self._workload)
            began = time.monotonic()
            for node in nodes.keys() - self._absent:
                patience = _PATIENCE if node in expected else _PATIENCE_WITH_OTHERS
                inventory = self._inventory(node, asked.get(node), began + patience)
                if inventory is not None:
                    found[node] = inventory
            if absent := set(expected) - found.keys() - self._absent:
                gone = versions.some_of(absent)
                self._note(f"what it last wrote on {gone} is missing: that node is gone")
            self._absent |= absent
            self._inventories = found
        return self._inventories

    def _inventory(self, node: str, call: Any, until: float) -> versions.Inventory | None:
        """An actor that is being restarted is waited for, for as long as its node lives."""
        while True:
            with suppress(RayError, ValueError):
                call = call or self._actor(node).inventory.remote(self._workload)
                found: versions.Inventory | None = self._answer(call, until)
                return found
            living = {row["NodeID"] for row in ray.nodes() if row["Alive"]}
            if time.monotonic() >= until or self._sources.nodes[node] not in living:
                return None
            call = None
            self._abandoned.wait(_TRY_AGAIN)

    def _stage(self, wanted: dict[str, versions.Held], staged: Path) -> set[str]:
        """Returns the paths that their nodes did not send."""
        asked = versions.by_holder(wanted)
        for (node, folder), paths in asked.items():
            unpack(chain(self._chunks(node, folder, paths), [END]), staged)
        paths = list(chain(*asked.values()))
        for path in paths:
            if (staged / path).is_symlink():
                self._repoint(staged / path)
        return {path for path in paths if not os.path.lexists(staged / path)}

    def _chunks(self, node: str, folder: str, paths: list[str]) -> Iterator[bytes]:
        try:
            actor = self._actor(node)
        except ValueError:
            raise RayError(f"{node} is gone") from None
        names = {path: f"./{path}" for path in paths}
        opening = actor.send_files.remote(self._workload, folder, names)
        stream = self._answer(opening, time.monotonic() + _PATIENCE)
        for number in count():
            reading = actor.read_chunk.remote(stream, number)
            if not (chunk := self._answer(reading, time.monotonic() + _PATIENCE)):
                return
            yield chunk

    def _repoint(self, link: Path) -> None:
        """A link such as `latest` may hold the whole path that the job had on its old node."""
        home = self._folders.home(self._workload)
        store = home.parents[2].name
        if old := re.match(f"/.*/{store}/[^/]+/jobs/{self._workload}/(.*)", str(link.readlink())):
            link.unlink()
            link.symlink_to(home / old[1])

    def _actor(self, node: str) -> Any:
        """Raises ValueError if the node has none."""
        return ray.get_actor(ACTOR_PREFIX + self._sources.nodes[node], NAMESPACE)

    def _answer(self, call: Any, until: float) -> Any:
        while not self._abandoned.is_set():
            if ray.wait([call], timeout=_TRY_AGAIN)[0] or time.monotonic() >= until:
                return ray.get(call, timeout=_TRY_AGAIN)
        raise AbandonedError
