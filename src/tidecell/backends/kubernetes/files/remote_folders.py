"""The server's side of `node.agent.folders`: a checkpoint folder somewhere, and merging several."""

from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import aiohttp

from tidecell.transfer.packing import END, heading

# By its name in a stream, the path of each entry and when it was written.
Listing = dict[str, tuple[str, float]]

# An answer may have to wait for a large folder to be listed or removed.
_TIMEOUT = aiohttp.ClientTimeout(sock_connect=5, sock_read=120)
_ROUNDING = 1e-3  # Seconds by which a copy's time may differ from its original's.


class FolderError(Exception):
    """A folder cannot be reached or used. The message says why."""


@dataclass(slots=True)
class Folder:
    """A checkpoint folder that an agent serves."""

    session: aiohttp.ClientSession
    url: str
    token: str

    def inside(self, workload: int) -> "Folder":
        return Folder(self.session, f"{self.url}/{workload}", self.token)

    async def list(self, path: str = ".") -> Listing:
        """Empty if nothing is there."""
        async with self._ask("GET", params={"path": path}) as answer:
            return await answer.json() if answer.ok else {}

    async def entries(self, names: dict[str, str]) -> AsyncIterator[bytes]:
        async with self._ask("POST", json=names) as answer:
            async for chunk in answer.content.iter_any():
                yield chunk

    async def fill(self, stream: AsyncIterator[bytes] | None = None) -> None:
        """With no stream, it is only made."""
        async with self._ask("PUT", data=stream):
            pass

    async def remove(self) -> None:
        async with self._ask("DELETE"):
            pass

    @asynccontextmanager
    async def _ask(self, method: str, **options: Any) -> AsyncIterator[aiohttp.ClientResponse]:
        headers = {"Authorization": f"Bearer {self.token}"}
        try:
            async with self.session.request(
                method,
                self.url,
                headers=headers,
                timeout=_TIMEOUT,
                allow_redirects=False,
                **options,
            ) as answer:
                if answer.status >= 300 and answer.status != 410:
                    raise FolderError((await answer.text()).strip()[:500])
                yield answer
        except (aiohttp.ClientError, ValueError, TimeoutError) as error:
            raise FolderError(str(error) or "it did not answer in time") from None


def newest_of(listings: Sequence[Listing], known: Listing) -> list[dict[str, str]]:
    """For each listing, the paths and names of the entries that are newest there.

    What `known` has already is left out.
    """
    best: dict[str, tuple[float, int]] = {name: (at, -1) for name, (_, at) in known.items()}
    for index, listing in enumerate(listings):
        for name, (_, written) in listing.items():
            if name not in best or written > best[name][0] + _ROUNDING:
                best[name] = written, index
    return [
        {path: name for name, (path, _) in listing.items() if best[name][1] == index}
        for index, listing in enumerate(listings)
    ]


async def stream_of(
    folders: Sequence[Folder], wanted: Sequence[dict[str, str]], missing: Sequence[str] = ()
) -> AsyncGenerator[bytes, None]:
    """One tar stream, with what is wanted from each folder."""
    yield heading(missing=missing)
    for folder, names in zip(folders, wanted, strict=True):
        if names:
            async for chunk in folder.entries(names):
                yield chunk
    yield END
