"""Changes to groups that belong to the kubelet, which can be undone even after a crash.

Before a file is changed, its value is noted in an extended attribute of its group. The note
outlives this process, and goes when the group does.
"""

import errno
import logging
import os
from collections.abc import Container, Iterable
from contextlib import suppress
from pathlib import Path

from tidecell.node.cgroups import QUOTA, WEIGHT
from tidecell.node.measuring import processes

IDLE = "cpu.idle"
GONE = (errno.ENOENT, errno.ENODEV)

# In the order that they are restored: an idle group takes no weight.
_FILES = (IDLE, *WEIGHT.values(), *QUOTA.values())
# Groups have had the first kind since Linux 5.7. The second needs CAP_SYS_ADMIN.
_PREFIXES = ("user.tidecell.", "trusted.tidecell.")

_log = logging.getLogger(__name__)


class Overrides:
    """The original value of each file that the agent has changed, kept on disk."""

    def __init__(self) -> None:
        self._originals: dict[Path, str] = {}
        self._written: dict[Path, str] = {}
        self._stuck: set[Path] = set()

    def __contains__(self, file: Path) -> bool:
        return file in self._originals

    def recover(self, groups: Iterable[Path]) -> None:
        """Take over the notes that an earlier agent left."""
        for group in groups:
            for name in _FILES:
                for prefix in _PREFIXES:
                    with suppress(OSError):
                        noted = os.getxattr(group, prefix + name)
                        self._originals[group / name] = noted.decode(errors="replace")

    def original(self, file: Path) -> str:
        """What it would hold but for us. The kubelet may have written it since we did."""
        now = value_of(file)
        return self._originals.get(file, now) if self._written.get(file, now) == now else now

    def note(self, file: Path, original: str) -> None:
        if self._originals.get(file) != original:
            _mark(file.parent, file.name, original)
            self._originals[file] = original

    def write(self, file: Path, value: str, original: str | None = None) -> None:
        """Raises OSError. Nothing is changed unless it was noted."""
        now = value_of(file)
        if now != value or file in self:
            self.note(file, original or self.original(file))
            if now != value:
                file.write_text(value)
            self._written[file] = value

    def restore(self, kept: Container[Path] = ()) -> None:
        """Undo all but these. What fails is tried again at the next call."""
        lifted = [file for file in self._originals if file not in kept]
        for file in sorted(lifted, key=lambda file: _FILES.index(file.name)):
            try:
                file.write_text(self._originals[file])
            except OSError as error:
                if error.errno not in GONE:
                    if file not in self._stuck:
                        _log.warning("cannot restore %s: %s", file, error.strerror)
                    self._stuck.add(file)
                    continue
            _unmark(file.parent, file.name)
            del self._originals[file]
            self._written.pop(file, None)
            self._stuck.discard(file)


def why_unwritable(group: Path) -> str | None:
    try:
        _mark(group, "trial", "1")
    except OSError as error:
        if error.errno == errno.EOPNOTSUPP:
            return "noting what to undo needs Linux 5.7, or CAP_SYS_ADMIN"
        return f"{group}: {error.strerror}; run as root, with the tree mounted for writing"
    _unmark(group, "trial")
    return None


def value_of(file: Path) -> str:
    """Empty for a file that is missing."""
    return processes.read(str(file)).decode().strip()


def _mark(group: Path, name: str, value: str) -> None:
    try:
        os.setxattr(group, _PREFIXES[0] + name, value.encode())
    except OSError as error:
        if error.errno != errno.EOPNOTSUPP:
            raise
        try:
            os.setxattr(group, _PREFIXES[1] + name, value.encode())
        except PermissionError:
            raise error from None


def _unmark(group: Path, name: str) -> None:
    for prefix in _PREFIXES:
        with suppress(OSError):
            os.removexattr(group, prefix + name)
