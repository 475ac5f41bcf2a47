"""The folders that were uploaded, kept on the server while some workload needs them."""

import os
import time
from collections.abc import Container
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from secrets import token_hex

from tidecell.specs import InputError
from tidecell.specs.archives import check_archive

_KEEP_UNUSED = 86400.0


class Archives:
    """Any thread may use it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        folder.mkdir(exist_ok=True)

    def has(self, digest: str) -> bool:
        """If so, it is kept for a while."""
        try:
            os.utime(self._folder / digest)
        except FileNotFoundError:
            return False
        return True

    def put(self, digest: str, data: bytes) -> None:
        if sha256(data).hexdigest() != digest:
            raise InputError("the archive does not have that SHA-256")
        check_archive(data)
        draft = self._folder / f"{token_hex(8)}.new"
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self._folder / digest)

    def read(self, digest: str) -> bytes:
        return (self._folder / digest).read_bytes()

    def sweep(self, needed: Container[str | None]) -> None:
        for path in self._folder.iterdir():
            with suppress(OSError):
                if path.name not in needed and path.stat().st_mtime < time.time() - _KEEP_UNUSED:
                    path.unlink()
