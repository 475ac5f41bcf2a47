"""Writing a tar stream. Its first entry is what was asked for, and the rest are inside that."""

import json
import os
import socket
import stat
import tarfile
import time
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

from tidecell.specs.errors import InputError, quote
from tidecell.transfer.reading import list_selected, parent_of

END = bytes(2 * tarfile.BLOCKSIZE)
CHUNK = 2**21
_MOST_NAMED = 20


def pack(root: Path, path: str) -> Generator[bytes, None, None]:
    """A whole stream, in chunks. A path that is refused raises InputError before the first."""
    start, listing = list_selected(root, path)
    yield heading(missing=unreadable(listing.unreadable))
    yield from entries(root, names_in_stream(listing.found, start, path))
    yield END


def heading(missing: Sequence[str] = (), notes: Sequence[str] = ()) -> bytes:
    """Sentences for the user, in a comment that `tar` passes over."""
    comment = json.dumps({"missing": list(missing), "notes": list(notes)})
    return tarfile.TarInfo.create_pax_global_header({"comment": comment})


def unreadable(paths: Sequence[str]) -> list[str]:
    more = [f"nor {len(paths) - _MOST_NAMED:,} more"] * (len(paths) > _MOST_NAMED)
    return [f"the job's account cannot read {path}" for path in paths[:_MOST_NAMED]] + more


def names_in_stream(paths: Iterable[str], start: str, asked: str) -> dict[str, str]:
    """For the paths under `start`, which is what `asked` resolved to."""
    top = PurePosixPath(asked).name or "."
    inner = ((path, str(PurePosixPath(path).relative_to(start))) for path in paths)
    return {path: top if rest == "." else f"{top}/{rest}" for path, rest in inner}


def entries(root: Path, names: Mapping[str, str]) -> Generator[bytes, None, None]:
    """The part of a stream that has these paths under these names, but for those that have gone."""
    gathered = bytearray()
    for path, name in names.items():
        for piece in _entry(root, path, name):
            gathered += piece
            if len(gathered) >= CHUNK:
                yield bytes(gathered)
                gathered.clear()
    if gathered:
        yield bytes(gathered)


def folder_entry(name: str) -> bytes:
    entry = tarfile.TarInfo(name)
    entry.type, entry.mode, entry.mtime = tarfile.DIRTYPE, 0o755, int(time.time())
    return entry.tobuf(tarfile.PAX_FORMAT)


def identity_of(folder: os.stat_result, name: str) -> str:
    """By this a client on the job's own machine sees that a file would be copied onto itself.

    It is of the file's place, since a running job may put a newer file there meanwhile.
    """
    return f"{socket.gethostname()} {folder.st_dev} {folder.st_ino} {name!a}"


def _entry(root: Path, path: str, name: str) -> Iterator[bytes]:
    entry = tarfile.TarInfo(name)
    with suppress(FileNotFoundError, NotADirectoryError), parent_of(root, path) as (parent, last):
        status = os.stat(last, dir_fd=parent, follow_symlinks=False)
        entry.pax_headers = {"comment": identity_of(os.fstat(parent), last)}
        if stat.S_ISDIR(status.st_mode):
            entry.type = tarfile.DIRTYPE
            yield _header(entry, status)
        elif stat.S_ISLNK(status.st_mode):
            entry.type, entry.linkname = tarfile.SYMTYPE, os.readlink(last, dir_fd=parent)
            yield _header(entry, status)
        else:
            opened = os.open(last, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent)
            try:
                yield from _file(entry, opened)
            finally:
                os.close(opened)


def _file(entry: tarfile.TarInfo, opened: int) -> Iterator[bytes]:
    before = os.fstat(opened)
    if not stat.S_ISREG(before.st_mode):
        return
    entry.size = left = before.st_size
    yield _header(entry, before)
    while left:
        piece = os.read(opened, min(left, CHUNK))
        left -= len(piece)
        # A log that has only grown is sent as it was. A file that was rewritten would be a mix.
        now = os.fstat(opened)
        if not piece or (now.st_mtime_ns != before.st_mtime_ns and now.st_size <= before.st_size):
            raise InputError(f"{quote(entry.name)} was rewritten while it was being read")
        yield piece
    yield bytes(-entry.size % tarfile.BLOCKSIZE)


def _header(entry: tarfile.TarInfo, status: os.stat_result) -> bytes:
    entry.mode, entry.mtime = status.st_mode & 0o777, status.st_mtime
    return entry.tobuf(tarfile.PAX_FORMAT)
