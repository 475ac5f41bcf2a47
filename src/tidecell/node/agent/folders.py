"""Routes by which the server lists, reads, fills and removes jobs' checkpoint folders.

The node agent serves those on its node. For a shared claim this module runs in a pod that mounts
it: `python -m tidecell.node.agent.folders ROOT HOST PORT DIGEST`, where DIGEST is the SHA-256 of
the Authorization header that the server will send.
"""

import asyncio
import errno
import os
import shutil
import stat
import sys
import tarfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory

from aiohttp import web
from aiohttp.typedefs import Handler

from tidecell.specs.errors import InputError
from tidecell.transfer.packing import entries, names_in_stream
from tidecell.transfer.reading import list_folder, list_selected, parent_of
from tidecell.transfer.selection import NoSuchFileError
from tidecell.transfer.unpacking import unpack

_FOLDER = "/{folder:(?:[a-z0-9-]+/)+[0-9]+}"
_LONGEST_LISTING = 2**28
# Only its own job mounts a folder, and that may run as any user.
_FOR_ANY_USER = 0o777


def folders_app(root: Path, authorize: Callable[[web.Request], None]) -> web.Application:
    """`authorize` raises an HTTP error for anyone but the server."""

    @web.middleware
    async def guarded(request: web.Request, handler: Handler) -> web.StreamResponse:
        authorize(request)
        try:
            return await handler(request)
        except NoSuchFileError:
            raise web.HTTPGone from None
        except (InputError, OSError, tarfile.TarError) as error:
            if request.writer.output_size:
                raise  # Breaking the connection tells the server that the stream is not whole.
            raise web.HTTPConflict(text=str(error)) from None

    def folder_of(request: web.Request) -> Path:
        return root / request.match_info["folder"]

    async def list_files(request: web.Request) -> web.Response:
        listing = await asyncio.to_thread(_listing, folder_of(request), request.query["path"])
        return web.json_response(listing)

    async def read_files(request: web.Request) -> web.StreamResponse:
        names = await request.clone(client_max_size=_LONGEST_LISTING).json()
        chunks, response = entries(folder_of(request), names), web.StreamResponse()
        await response.prepare(request)
        while chunk := await asyncio.to_thread(next, chunks, b""):
            await response.write(chunk)
        return response

    async def write_files(request: web.Request) -> web.Response:
        loop = asyncio.get_running_loop()

        def read() -> bytes:
            return asyncio.run_coroutine_threadsafe(request.content.readany(), loop).result()

        chunks = iter(read, b"") if request.body_exists else None
        await asyncio.to_thread(_fill, folder_of(request), chunks)
        return web.Response(status=204)

    async def remove(request: web.Request) -> web.Response:
        with suppress(FileNotFoundError):
            await asyncio.to_thread(shutil.rmtree, folder_of(request))
        return web.Response(status=204)

    app = web.Application(middlewares=[guarded])
    app.router.add_get(_FOLDER, list_files)
    app.router.add_post(_FOLDER, read_files)
    app.router.add_put(_FOLDER, write_files)
    app.router.add_delete(_FOLDER, remove)
    return app


def _listing(folder: Path, path: str) -> dict[str, tuple[str, float]]:
    """By its name in a stream, the path of each entry and when it was written. Folders have 0."""
    start, listing = list_selected(folder, path)
    if listing.unreadable:
        raise InputError(f"{listing.unreadable[0]} cannot be read")
    return {
        name: (each, 0.0 if stat.S_ISDIR(status.st_mode) else status.st_mtime)
        for (each, name), status in zip(
            names_in_stream(listing.found, start, path).items(), listing.found.values(), strict=True
        )
    }


def _fill(folder: Path, chunks: Iterator[bytes] | None) -> None:
    """Make the folder. A stream is unpacked beside it, so the job sees no half of a checkpoint."""
    folder.mkdir(parents=True, exist_ok=True)
    folder.chmod(_FOR_ANY_USER)
    if chunks is None:
        return
    with TemporaryDirectory(prefix=".incoming-", dir=folder.parent) as name:
        unpack(chunks, incoming := Path(name, "files"))
        for path, status in list_folder(incoming).found.items():
            if not stat.S_ISLNK(status.st_mode):
                (incoming / path).chmod(_FOR_ANY_USER if status.st_mode & stat.S_IXUSR else 0o666)
        _move_contents(incoming, folder, Path())


def _move_contents(source: Path, target: Path, within: Path) -> None:
    """A replica may be running in `target`, so no link there is followed."""
    for each in list((source / within).iterdir()):
        try:
            with parent_of(target, str(within / each.name)) as (parent, name):
                os.replace(each, name, dst_dir_fd=parent)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
            _move_contents(source, target, within / each.name)


def _main(root: str, host: str, port: str, digest: str) -> None:
    def authorize(request: web.Request) -> None:
        given = request.headers.get("Authorization", "").encode(errors="replace")
        if sha256(given).hexdigest() != digest:
            raise web.HTTPUnauthorized

    web.run_app(folders_app(Path(root), authorize), host=host, port=int(port), shutdown_timeout=0)


if __name__ == "__main__":
    _main(*sys.argv[1:])
