"""What other Unix accounts may reach. The state folder itself stays closed to them."""

import ctypes
import os
import pwd
from collections.abc import Iterator
from contextlib import contextmanager, suppress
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


def give_tree(folder: Path, like: Path) -> None:
    """To the owner of `like`. Nobody else may be able to enter `folder` yet, so it goes last."""
    owner = like.lstat()
    if os.geteuid() == 0 != owner.st_uid:
        for parent, folders, files in os.walk(folder):
            for name in (*folders, *files):
                os.lchown(f"{parent}/{name}", owner.st_uid, owner.st_gid)
        os.lchown(folder, owner.st_uid, owner.st_gid)


@contextmanager
def as_owner_of(folder: Path) -> Iterator[None]:
    """This thread has only the rights over files that the folder's owner has.

    A job can swap anything in its folder for a link at any moment, which root would follow.
    """
    try:
        owner = folder.lstat()
    except FileNotFoundError:
        owner = None
    if os.geteuid() or not (owner and owner.st_uid):
        yield
        return
    libc = ctypes.CDLL(None)  # Unlike `os.seteuid`, these calls leave other threads as they are.
    group, user = libc.setfsgid(owner.st_gid), libc.setfsuid(owner.st_uid)
    try:
        yield
    finally:
        libc.setfsuid(user)
        libc.setfsgid(group)


def write_private(file: Path, text: str) -> None:
    file.touch(mode=0o600)
    file.write_text(text)
