"""Unpacking an uploaded folder."""

import io
import os
import shutil
import stat
import zipfile
from pathlib import Path


def unpack(data: bytes, target: Path) -> None:
    """It is there whole or not at all."""
    draft = target.with_name(f"{target.name}.new")
    shutil.rmtree(draft, ignore_errors=True)
    try:
        draft.mkdir(parents=True)
        _extract(data, draft)
        draft.rename(target)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _extract(data: bytes, draft: Path) -> None:
    links = []
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        for entry in archive.infolist():
            path, mode = Path(archive.extract(entry, draft)), entry.external_attr >> 16
            if stat.S_ISLNK(mode):
                links.append(path)
            elif mode & stat.S_IXUSR:
                path.chmod(0o755)
    # Last, so that nothing is written through one.
    for path in links:
        destination = os.fsdecode(path.read_bytes())
        path.unlink()
        path.symlink_to(destination)
