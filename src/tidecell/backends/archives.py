"""The folders that were uploaded, kept while some workload needs them."""

import os
import time
from collections.abc import Container
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from secrets import token_hex

from tidecell.specs import InputError
from tidecell.specs.archives import check_archive


class Archives:
    """Any thread may use it."""

    def __init__(self, folder: Path, keep_unused: float = 86400.0) -> None:
        self._keep_unused = keep_unused
        self._folder = folder
        folder.mkdir(exist_ok=True)

    def has(self, digest: str) -> bool:
        """If so, it is kept for a while."""
        return self.keep(digest, 0.0)

    def keep(self, digest: str, longer: float) -> bool:
        """For so many seconds beyond the usual while. Returns False if it is not there."""
        try:
            used_at = max(time.time() + longer, (self._folder / digest).stat().st_mtime)
            os.utime(self._folder / digest, (used_at, used_at))
        except FileNotFoundError:
            return False
        return True

    def put(self, digest: str, data: bytes) -> None:
        if sha256(data).hexdigest() != digest:
            raise InputError("the archive does not have that SHA-256")
        check_archive(data)
        draft = self._folder / f"{token_hex(8)}.new"
        try:
            with draft.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self._folder / digest)
        except OSError as error:
            draft.unlink(missing_ok=True)
            raise InputError(f"the uploaded folder cannot be kept: {error.strerror}") from None

    def read(self, digest: str) -> bytes:
        return (self._folder / digest).read_bytes()

    def sweep(self, needed: Container[str | None]) -> None:
        long_ago = time.time() - self._keep_unused
        for path in self._folder.glob("*"):
            with suppress(OSError):
                if path.name not in needed and path.stat().st_mtime < long_ago:
                    path.unlink()
