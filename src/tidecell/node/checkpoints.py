"""Telling whether a job has written a checkpoint: any file in its checkpoint folder is one."""

import os
import stat
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from tidecell.transfer.reading import parent_of

_MOST_ENTRIES = 1_000  # A job may make any number of folders, and a look must stay cheap.


def with_checkpoints(folders: Mapping[int, Path]) -> set[int]:
    """The jobs whose folders hold one. It blocks."""
    return {job for job, folder in folders.items() if has_checkpoint(folder.parent, folder.name)}


def has_checkpoint(root: Path, path: str, since: float = 0.0) -> bool:
    """Whether a file under `path` was written since then. No link below `root` is followed."""
    pending, left = deque([path]), _MOST_ENTRIES
    while pending and left:
        folder = pending.popleft()
        with suppress(OSError), parent_of(root, f"{folder}/any") as (found, _):
            readable = os.open(".", os.O_RDONLY | os.O_DIRECTORY, dir_fd=found)
            try:
                with os.scandir(readable) as entries:
                    while left and (entry := next(entries, None)):
                        left -= 1
                        status = entry.stat(follow_symlinks=False)
                        if stat.S_ISREG(status.st_mode) and status.st_mtime >= since:
                            return True
                        if stat.S_ISDIR(status.st_mode):
                            pending.append(f"{folder}/{entry.name}")
            finally:
                os.close(readable)
    return False
