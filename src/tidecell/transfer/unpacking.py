"""Writing out a tar stream, and nothing outside the place that was named for it."""

import io
import json
import os
import shutil
import stat
import tarfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from secrets import token_hex
from typing import Any

from tidecell.specs.errors import InputError, quote
from tidecell.transfer.packing import identity_of

_BUFFER = 2**16


@dataclass(slots=True)
class Unpacked:
    """What was written, and what was missing."""

    files: int = 0
    bytes: int = 0
    missing: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def unpack(chunks: Iterator[bytes], target: Path) -> Unpacked:
    """The stream's top becomes `target`. Each file is there whole, or else as it was before.

    Raises TarError if the stream is damaged, and OSError if it cannot be written.
    """
    done = Unpacked()
    with tarfile.open(fileobj=_Reader(chunks), mode="r|", bufsize=_BUFFER) as stream:
        told = json.loads(stream.pax_headers.get("comment", "{}"))
        done.missing, done.notes = told.get("missing", []), told.get("notes", [])
        for entry in stream:
            path = _place_of(entry.name, target)
            if entry.isdir():
                _make_folder(path, entry.mode)
            elif entry.isreg() or entry.issym():
                _write(stream, entry, path)
                done.files, done.bytes = done.files + 1, done.bytes + entry.size
            else:
                done.missing.append(f"{entry.name} is no file, folder or symbolic link")
    return done


def refuse_link(folder: Path) -> None:
    if folder.is_symlink():
        raise InputError(f"{folder} is a link, and nothing is written through one")


def _make_folder(path: Path, mode: int = 0o777) -> None:
    refuse_link(path)
    path.mkdir(mode & 0o777 | 0o700, exist_ok=True)


def _place_of(name: str, target: Path) -> Path:
    top, *steps = name.split("/")
    if not top or "\0" in name or {"", ".", ".."} & set(steps):
        raise tarfile.TarError(f"it has an entry named {quote(name)}")
    for step in steps:
        _make_folder(target)
        target /= step
    return target


def _write(stream: tarfile.TarFile, entry: tarfile.TarInfo, path: Path) -> None:
    with suppress(FileNotFoundError):
        if identity_of(path.parent.stat(), path.name) == entry.pax_headers.get("comment"):
            return  # Replacing it would cut off a job that has it open, or undo its latest save.
        status = path.lstat()
        if not (stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode)):
            # Root could otherwise put a file in the place of /dev/null.
            raise InputError(f"{path} is not a plain file, so it is not replaced")
    draft = path.with_name(f".tidecell-{token_hex(8)}")
    try:
        if entry.issym():
            draft.symlink_to(entry.linkname)
        else:
            draft.touch(entry.mode & 0o777 | 0o600, exist_ok=False)
            content = stream.extractfile(entry)
            assert content
            with draft.open("wb") as file:
                shutil.copyfileobj(content, file, _BUFFER)
        os.utime(draft, (entry.mtime, entry.mtime), follow_symlinks=False)
        draft.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None  # Not the draft's name.
    finally:
        draft.unlink(missing_ok=True)


class _Reader(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = filter(None, chunks)
        self._rest = memoryview(b"")

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._chunks, b""))
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size
