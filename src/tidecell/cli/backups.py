"""`tidecell backup` and `tidecell restore`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from tidecell.cli.options import StateOption
from tidecell.cli.terminal import say
from tidecell.cli.up import DatabaseOption
from tidecell.client.errors import ServerError
from tidecell.client.state import StateFolder
from tidecell.specs import InputError
from tidecell.specs.quantities import format_size


def backup(
    file: Annotated[Path, typer.Argument(help="Where to write it. It holds secrets.")],
    state: StateOption = None,
    database: DatabaseOption = None,
) -> None:
    """Save the database, the owner's token and uploaded folders, even while the server runs."""
    from tidecell.store import backups, folders, soundness

    folder = StateFolder(state).path
    with _told(f"write {file}"):
        if not (database or any((folder / name).exists() for name in folders.DATABASE_FILES)):
            raise InputError(f"no server has kept its state in {folder}")
        StateFolder(state).check_unlocked_elsewhere()
        # SQLite would delete the write-ahead log beside it, which the right file may need.
        if (sqlite := folder / soundness.SQLITE_FILE).exists() and not sqlite.stat().st_size:
            raise InputError(f"{sqlite} is empty, so there is nothing to back up")
        if file.exists() and not file.is_file():
            raise InputError(f"{file} is not a plain file")
        if file.resolve().is_relative_to(folder):
            raise InputError(f"keep the backup outside the state folder {folder}")
        engine = folders.engine_for(folder, database)
        try:
            backups.back_up(engine, folder, file)
        finally:
            engine.dispose()
    say(f"wrote {file} ({format_size(file.stat().st_size)})")


def restore(
    file: Annotated[Path, typer.Argument(help="What `tidecell backup` wrote.")],
    state: StateOption = None,
    database: DatabaseOption = None,
) -> None:
    """Fill a new state folder, or one whose database is lost, from a backup."""
    from tidecell.store import backups

    folder = StateFolder(state)
    with _told(f"restore {file}"), folder.claimed():
        if aside := backups.restore(file, database, folder.path):
            say(f"moved the database that was there to {aside}")
    say(f"restored {file} into {folder.path}; start the server with `tidecell up`")


@contextmanager
def _told(doing: str) -> Iterator[None]:
    from tidecell.store import StoreError

    try:
        yield
    except StoreError as error:
        raise ServerError(str(error)) from None
    except OSError as error:
        raise InputError(f"cannot {doing}: {error.strerror}") from None
