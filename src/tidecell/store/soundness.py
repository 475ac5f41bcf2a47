"""Whether a database is whole, and as new as its state folder. Nothing here changes either.

A server with any other would take all that runs for stale and end it, and would give new jobs the
ids, and so the logs and checkpoints, of old ones.
"""

import re
from pathlib import Path

from sqlalchemy import Connection, Engine, func, inspect, select

from tidecell.specs import InputError
from tidecell.specs.places import PROGRESS_FILE
from tidecell.store import schema
from tidecell.store.database import is_shared, reading, sqlite_to_inspect
from tidecell.store.errors import DamagedError
from tidecell.store.migrating import check_known, schema_of
from tidecell.store.progress import noted_in, read_commits
from tidecell.store.singletons import read_word
from tidecell.store.store import last_id

SQLITE_FILE = "tidecell.db"
PAIRING_FILE = "postgresql"  # It holds the identity of the database, and not its URL.

_WORKLOADS_FOLDER = re.compile(r"(?:checkpoint-)?([0-9]{1,18})(?:-.*)?")
_JSON = (
    *(table.c.body for table in (schema.singletons, schema.documents, schema.environments)),
    *(table.c.record for table in (schema.workloads, schema.services, schema.members)),
    schema.events.c.body,
)


class UnsoundError(InputError):
    """The database is damaged, or older than its state folder."""

    def __init__(self, folder: Path, fault: str, is_shared: bool, is_readable: bool) -> None:
        into = " into a new database" * is_shared
        as_it_is = " To go on from this database as it is, back it up and restore that."
        super().__init__(
            f"{fault}. Nothing was changed, and what runs goes on. Put the right database back, or "
            f"run `tidecell restore BACKUP --state {folder}`{into}, which keeps logs and "
            f"checkpoints.{as_it_is * is_readable} To start afresh, use a new --state"
        )


def check_sqlite(folder: Path) -> None:
    """Raises UnsoundError. The caller has claimed the folder."""
    file, wal = folder / SQLITE_FILE, folder / f"{SQLITE_FILE}-wal"
    if not (file.exists() and file.stat().st_size):
        if was_used(folder) or (wal.exists() and wal.stat().st_size):
            fault = (
                f"{file} is {'empty' if file.exists() else 'missing'}, in a folder that was used"
            )
            raise UnsoundError(folder, fault, is_shared=False, is_readable=False)
        return
    engine = sqlite_to_inspect(file)
    try:
        with reading(engine) as connection:
            check_pages(connection)
        check_database(folder, engine)
    except (DamagedError, UnicodeDecodeError) as error:  # SQLite's message may quote the damage.
        fault = f"{file} is damaged ({getattr(error, 'fault', 'its schema cannot be read')})"
        raise UnsoundError(folder, fault, is_shared=False, is_readable=False) from None
    finally:
        engine.dispose()


def check_pages(connection: Connection) -> None:
    """Raises DamagedError. SQLite notices damage only in the pages that a query happens to read."""
    verdict = connection.exec_driver_sql("PRAGMA integrity_check(1)").scalar_one()
    if verdict != "ok":
        raise DamagedError(verdict.splitlines()[-1])
    # That check does not read the text in a row.
    tables = inspect(connection).get_table_names()
    for column in (each for each in _JSON if each.table.name in tables):
        if connection.scalar(select(func.count()).where(func.json_valid(column) == 0)):
            raise DamagedError(f"a row of {column.table.name} cannot be read")


def check_database(folder: Path, engine: Engine) -> None:
    """Raises UnsoundError if the folder has seen more than the database holds."""
    # The folder is read first, since a leader that shares its jobs/ may be adding to both.
    is_used, highest, pairing = was_used(folder), highest_id_in(folder), folder / PAIRING_FILE
    identity, commits = noted_in(folder) or (pairing.exists() and pairing.read_text().strip(), 0)
    name = "that database" if is_shared(engine) else str(folder / SQLITE_FILE)
    fault, is_readable = "", False
    with reading(engine) as connection:
        check_known("database", schema_of(connection))
        tables = inspect(connection).get_table_names()
        if not (schema_of(connection) and {"singletons", "workloads", "services"} <= set(tables)):
            if is_used:
                fault = (
                    f"{name} is empty, so it was emptied or {folder} belongs to another database"
                )
        elif identity and identity != read_word(connection, "Identity"):
            fault = f"{name} was replaced, or {folder} belongs to another database"
        elif highest > last_id(connection):
            fault = f"{name} is older than {folder}, which has workload {highest}"
            is_readable = True
        elif (lost := commits - (read_commits(connection) if "progress" in tables else 0)) > 0:
            fault, is_readable = f"{name} is older than {folder}: it lacks {lost:,} changes", True
    if fault:
        raise UnsoundError(folder, fault, is_shared(engine), is_readable)


def highest_id_in(folder: Path, pattern: str = "jobs/*") -> int:
    """Of the workloads that have a folder there."""
    found = (_WORKLOADS_FOLDER.fullmatch(path.name) for path in folder.glob(pattern))
    return max((int(each[1]) for each in found if each), default=0)


def was_used(folder: Path) -> bool:
    marks = (folder / name for name in (PROGRESS_FILE, PAIRING_FILE, "running"))
    return any(each.exists() for each in marks) or highest_id_in(folder) > 0
