"""Answering `cp`: one tar stream, put together from the nodes that have a job's files."""

import asyncio
from collections.abc import AsyncGenerator
from itertools import count
from pathlib import PurePosixPath
from typing import Any

from ray.exceptions import RayError, RayTaskError

from tidecell.backends.ray.links import GoneError, Link
from tidecell.backends.ray.protocol import Sources
from tidecell.backends.ray.versions import Held, Inventory, by_holder, merge, some_of, versions_in
from tidecell.specs import InputError
from tidecell.transfer.packing import END, folder_entry, heading, names_in_stream
from tidecell.transfer.selection import NoSuchFileError, Selection

_PATIENCE, _PATIENCE_WITH_OTHERS = 120.0, 10.0
_ONLY_WRITTEN = "on Ray, uploaded files that it left as they were are not kept"


class _SilentError(InputError):
    """A node has gone, or does not answer."""


class Download:
    """One answer to `cp`."""

    def __init__(self, links: dict[str, Link], workload: int, sources: Sources) -> None:
        self._links = links
        self._workload = workload
        self._sources = sources

    async def from_folder(
        self, root: str, path: str, account: str | None, is_shared: bool
    ) -> AsyncGenerator[bytes, None]:
        """Of a folder that is not Tidecell's copy, from the first node that has the path."""
        expected = list(self._sources.expected)
        others = [node for node in self._sources.nodes if node not in expected]
        failure: InputError = NoSuchFileError("no node answers")
        for node in expected + others * (is_shared or not expected):
            chunks = self._chunks(node, "send_folder", root, path, account)
            try:
                first = await anext(chunks)
            except (NoSuchFileError, _SilentError) as error:
                failure = NoSuchFileError(str(error))
                if is_shared and isinstance(error, NoSuchFileError):
                    break
                continue
            yield first
            async for chunk in chunks:
                yield chunk
            return
        raise failure

    async def from_copies(self, selection: Selection) -> AsyncGenerator[bytes, None]:
        """The latest version of each file, wherever it is."""
        nodes = list(self._sources.nodes)
        answers = zip(nodes, await asyncio.gather(*map(self._inventory, nodes)), strict=True)
        inventories = {node: found for node, found in answers if found is not None}
        absent = set(self._sources.expected) - inventories.keys()
        missing = [f"what it last wrote on {some_of(absent)} is missing: that node is gone"]
        missing = missing if absent else []
        wanted = selection.checkpoint, selection.role, selection.replica
        versions = await asyncio.to_thread(versions_in, inventories, *wanted)
        latest = await asyncio.to_thread(merge, versions)
        start = await self._resolve(selection.path, latest)
        found = {
            path: held
            for path, held in latest.items()
            if held.version.kind != "deleted"
            and (start == "." or f"{path}/".startswith(f"{start}/"))
        }
        if not found:
            raise NoSuchFileError(missing[0] if missing else _ONLY_WRITTEN)
        notes = []
        if rivals := [p for p in found if not selection.checkpoint and _has_rivals(versions[p])]:
            notes.append(
                f"several replicas wrote {some_of(rivals)}. This is the latest; see --replica"
            )
        names = names_in_stream([start, *found], start, selection.path)
        folders = [p for p in names if p not in found or found[p].version.kind == "folder"]
        yield heading(missing, notes) + b"".join(folder_entry(names[path]) for path in folders)
        for (node, folder), paths in by_holder(found).items():
            own = {path: names[path] for path in paths}
            async for chunk in self._chunks(node, "send_files", self._workload, folder, own):
                yield chunk
        yield END

    async def _resolve(self, path: str, latest: dict[str, Held]) -> str:
        """A link on the way is followed by the node that has it."""
        for step in map(str, (*reversed(PurePosixPath(path).parents), path)):
            if (held := latest.get(step)) and held.version.kind == "link":
                return str(await self._ask(held.node, "resolve", self._workload, held.folder, path))
        return path

    async def _inventory(self, node: str) -> Inventory | None:
        try:
            found: Inventory | None = await self._ask(node, "inventory", self._workload)
        except _SilentError:
            return None
        return found

    async def _chunks(self, node: str, *opening: Any) -> AsyncGenerator[bytes, None]:
        stream = await self._ask(node, *opening)
        for number in count():
            if not (chunk := await self._ask(node, "read_chunk", stream, number)):
                return
            yield chunk

    async def _ask(self, node: str, method: str, *arguments: Any) -> Any:
        is_a_guess = method == "inventory" and node not in self._sources.expected
        try:
            async with asyncio.timeout(_PATIENCE_WITH_OTHERS if is_a_guess else _PATIENCE):
                return await self._links[node].call(method, *arguments)
        except RayTaskError as error:
            cause = error.cause
            raise (
                cause if isinstance(cause, InputError) else InputError(f"{node}: {cause}")
            ) from None
        except (KeyError, GoneError, RayError, TimeoutError):
            raise _SilentError(f"{node} is gone, or does not answer") from None


def _has_rivals(copies: list[Held]) -> bool:
    """Whether another replica wrote a file of this name too, in the same start."""
    latest = max(copies).version
    files = (each.version for each in copies if each.version.kind in ("file", "link"))
    return any(
        each.start == latest.start and each.authors[-1] != latest.authors[-1] for each in files
    )
