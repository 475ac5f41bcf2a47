"""Whether there is room on disk to start a replica."""

import shutil
from pathlib import Path

LOOK_FOR_ROOM_EVERY = 1.0

_LEAST_ROOM = 2**20


def is_disk_full(folder: Path) -> bool:
    try:
        return shutil.disk_usage(folder).free < _LEAST_ROOM
    except OSError:
        return False  # Whatever uses the folder next will say what is wrong.
