"""A count of commits, kept in the database and in the state folder, to tell an older database."""

from contextlib import suppress
from pathlib import Path

from sqlalchemy import Connection, bindparam, select, update

from tidecell.specs.places import PROGRESS_FILE
from tidecell.store.errors import DamagedError
from tidecell.store.schema import progress

_COUNT = (
    update(progress)
    .where(progress.c.commits >= bindparam("known"))
    .values(commits=progress.c.commits + 1)
)
_WENT_BACK = "the database lacks changes that this server stored in it"


class Progress:
    """The file is written after each commit, so it is never ahead of a whole database."""

    def __init__(self, folder: Path, identity: str, commits: int) -> None:
        self._file, self._identity, self._commits = folder / PROGRESS_FILE, identity, commits
        self._write()

    def check(self, connection: Connection) -> None:
        if read_commits(connection) < self._commits:
            raise DamagedError(_WENT_BACK)

    def count(self, connection: Connection) -> None:
        """Call it within each commit's transaction."""
        if not connection.execute(_COUNT, {"known": self._commits}).rowcount:
            raise DamagedError(_WENT_BACK)

    def committed(self) -> None:
        self._commits += 1
        self._write()

    def _write(self) -> None:
        # In place and at a fixed length, so that it needs no room on a full disk.
        with suppress(OSError), self._file.open("r+" if self._file.exists() else "w") as file:
            file.write(f"{self._identity} {self._commits:020}\n")


def read_commits(connection: Connection) -> int:
    return connection.scalar(select(progress.c.commits)) or 0


def noted_in(folder: Path) -> tuple[str, int] | None:
    """The identity of the folder's database, and how many commits it had when last used here."""
    try:
        identity, commits = (folder / PROGRESS_FILE).read_text().split()
        return identity, int(commits)
    except (FileNotFoundError, ValueError):  # A power cut can leave it empty.
        return None
