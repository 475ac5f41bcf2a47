"""What other Unix accounts may reach. The state folder itself stays closed to them."""

import os
import pwd
from contextlib import suppress
from pathlib import Path

from tidecell.specs.places import beside_state


def open_folder(state: Path) -> Path:
    """Anyone may pass through it, and nobody may list it. Raises OSError if it is not ours."""
    folder = beside_state(state)
    folder.mkdir(exist_ok=True)
    if folder.lstat().st_uid != os.geteuid():
        raise PermissionError(f"{folder} belongs to someone else")
    folder.chmod(0o711)
    return folder


def give_folder(folder: Path, account: str) -> None:
    folder.mkdir(mode=0o700, exist_ok=True)
    with suppress(KeyError):  # Then the replica fails, and says why.
        entry = pwd.getpwnam(account)
        os.chown(folder, entry.pw_uid, entry.pw_gid, follow_symlinks=False)
