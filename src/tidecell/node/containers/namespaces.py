"""Entering a container's namespaces, and putting folders of the machine there.

Once a process is inside, every path is the image's, which a user wrote. So while it is still root
it must load nothing: no module, and no library to look up an account.

The supervisor loads this without the package, so it imports only the standard library.
"""

import ctypes
import os
import pwd

_LIBC = ctypes.CDLL(None, use_errno=True)
_SETNS, _UNSHARE, _MOUNT = _LIBC.setns, _LIBC.unshare, _LIBC.mount
_PRCTL, _SYSCALL = _LIBC.prctl, _LIBC.syscall
# These system calls have the same numbers on every processor.
_OPEN_TREE, _MOVE_MOUNT, _MOUNT_SETATTR = 428, 429, 442
_AT_FDCWD, _AT_EMPTY_PATH, _AT_RECURSIVE = -100, 0x1000, 0x8000
_OPEN_TREE_CLONE, _FROM_OPEN_FILE, _FOLLOW_TO = 1, 0x4, 0x10
_READ_ONLY, _NO_SETUID, _NO_DEVICES = 1, 2, 4
_CLONE_NEWNS, _MS_REC, _MS_SLAVE = 0x20000, 0x4000, 0x80000
_PR_SET_NO_NEW_PRIVS = 38

Mount = tuple[
    str, str, bool
]  # The machine's folder, its path in the image, and if it is read-only.


class Namespaces:
    """Those of one process. They last while this holds them open, whatever becomes of it."""

    def __init__(self, pid: int, account: str | None) -> None:
        self._account = account
        self._mounts = os.open(f"/proc/{pid}/ns/mnt", os.O_RDONLY)
        users = f"/proc/{pid}/ns/user"
        # Podman gives an ordinary user a user namespace, in which that user is root.
        is_ours = os.path.samefile(users, "/proc/self/ns/user")
        self._users = None if is_ours else os.open(users, os.O_RDONLY)

    def enter(self) -> None:
        """For a forked process, before it gives up root. Raises OSError."""
        if self._users is not None:
            _checked(_SETNS(self._users, 0))
        _checked(_SETNS(self._mounts, 0))
        if self._account:
            # Or a setuid program in the image would make any user root on the machine.
            _checked(_PRCTL(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))

    def attach(self, mounts: list[Mount]) -> None:
        """For a forked process, which it leaves inside. Raises OSError, with the folder's name.

        Podman's own `--volume` would open each folder as root. Then a user could name one that is
        closed to them, and a home that an NFS server keeps from root could not be mounted.
        """
        if self._users is not None:
            _checked(_SETNS(self._users, 0))
        # In a copy of the machine's mounts, so that nothing mounted in the container spreads back.
        _checked(_UNSHARE(_CLONE_NEWNS))
        _checked(_MOUNT(None, b"/", None, ctypes.c_ulong(_MS_REC | _MS_SLAVE), None))
        whole = _AT_EMPTY_PATH | _AT_RECURSIVE
        trees = [
            _call(_OPEN_TREE, each, b"", _OPEN_TREE_CLONE | whole)
            for each in _opened_as(self._account, [source for source, _, _ in mounts])
        ]
        _checked(_SETNS(self._mounts, 0))
        if self._account:
            # An image may hold a device file for one of the machine's disks.
            _restrict(_AT_FDCWD, b"/", 0, _NO_SETUID | _NO_DEVICES)
        for tree, (_, target, is_read_only) in zip(trees, mounts, strict=True):
            try:
                if is_read_only:
                    _restrict(tree, b"", whole, _READ_ONLY)
                to = os.fsencode(target)
                _call(_MOVE_MOUNT, tree, b"", _AT_FDCWD, to, _FROM_OPEN_FILE | _FOLLOW_TO)
            except OSError as error:
                raise OSError(error.errno, error.strerror, target) from None


def _opened_as(account: str | None, folders: list[str]) -> list[int]:
    own = os.geteuid()
    if account:
        entry = pwd.getpwnam(account)
        os.initgroups(account, entry.pw_gid)
        os.setegid(entry.pw_gid)
        os.seteuid(entry.pw_uid)
    opened = [os.open(each, os.O_PATH | os.O_DIRECTORY) for each in folders]
    os.seteuid(own)
    return opened


def _restrict(folder: int, path: bytes, flags: int, restrictions: int) -> None:
    attributes = bytes((ctypes.c_uint64 * 4)(restrictions))
    _call(_MOUNT_SETATTR, folder, path, flags, attributes, len(attributes))


def _call(*arguments: int | bytes) -> int:
    return _checked(_SYSCALL(*(ctypes.c_long(a) if isinstance(a, int) else a for a in arguments)))


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
