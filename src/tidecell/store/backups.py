"""A backup: a zip of every table's rows at one moment, and of the files that work depends on.

Rows are JSON, so either database can take what the other held.
"""

import io
import json
import os
import re
import shutil
import sqlite3
import tempfile
import time
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from itertools import islice
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile

from sqlalchemy import Connection, Engine, MetaData, Table, func, insert, inspect, select, update

from tidecell.specs import InputError
from tidecell.specs.mounts import network_mount_of
from tidecell.specs.places import PROGRESS_FILE
from tidecell.store.database import is_shared, postgresql_at, reading, sqlite_at, writing
from tidecell.store.errors import StoreError
from tidecell.store.folders import engine_for
from tidecell.store.migrating import migrate, schema_of
from tidecell.store.schema import progress
from tidecell.store.singletons import SpentIds, write_singletons
from tidecell.store.soundness import (
    PAIRING_FILE,
    SQLITE_FILE,
    UnsoundError,
    check_pages,
    check_sqlite,
    highest_id_in,
    was_used,
)
from tidecell.store.store import last_id

IDS_SKIPPED = 1_000_000

_SCHEMA = "schema"
_FILES = re.compile(r"token|archives/[0-9a-f]{64}")
# Without sessions, so that a restore signs in nobody who has signed out.
_OF_ONE_DATABASE = ("alembic_version", "lease", "progress", "sessions")
_AT_ONCE = 2000


def back_up(engine: Engine, folder: Path, target: Path) -> None:
    """The target is private, and is either whole or as it was."""
    handle, draft = tempfile.mkstemp(prefix=f"{target.name}.", dir=target.parent)
    try:
        with os.fdopen(handle, "wb") as file:
            with ZipFile(file, "w", ZIP_DEFLATED, compresslevel=1, strict_timestamps=False) as out:
                with _at_one_moment(engine, folder) as connection:
                    if not is_shared(connection):
                        check_pages(connection)  # A good backup must not be replaced by a bad one.
                    _save_tables(connection, out)
                # After the rows, since an archive is there before any job that names it.
                _save_files(folder, out)
            file.flush()
            os.fsync(file.fileno())
        Path(draft).replace(target)
    finally:
        Path(draft).unlink(missing_ok=True)


def restore(source: Path, url: str | None, folder: Path) -> Path | None:
    """Into a new folder, or one whose database is lost. Returns where a bad one was moved to.

    If this fails, the folder's database is as it was. The caller has claimed the folder.
    """
    if (folder / PAIRING_FILE).exists() and not url:
        engine_for(folder, url)  # It refuses, and says why.
    if (folder / SQLITE_FILE).exists() and (folder / SQLITE_FILE).stat().st_size:
        with suppress(UnsoundError):
            check_sqlite(folder)
            raise InputError(f"{folder} is in use; restore into a new state folder")
    with tempfile.TemporaryDirectory(prefix="restoring-", dir=folder) as draft:
        engine = postgresql_at(url) if url else sqlite_at(Path(draft, SQLITE_FILE))
        try:
            _load(source, engine, folder)
        finally:
            engine.dispose()
        aside = _move_aside(folder)
        if not url:
            Path(draft, SQLITE_FILE).replace(folder / SQLITE_FILE)
    for name in (PROGRESS_FILE, PAIRING_FILE):
        (folder / name).unlink(missing_ok=True)
    return aside


def _move_aside(folder: Path) -> Path | None:
    if not (parts := list(folder.glob(f"{SQLITE_FILE}*"))):
        return None
    aside = Path(tempfile.mkdtemp(prefix=time.strftime("replaced-%Y%m%d-"), dir=folder))
    for part in parts:
        part.replace(aside / part.name)
    return aside


@contextmanager
def _at_one_moment(engine: Engine, folder: Path) -> Iterator[Connection]:
    if is_shared(engine) or not network_mount_of(folder):
        with reading(engine) as connection:
            yield connection
        return
    # With a rollback journal the server cannot commit while this reads, and copying is far quicker.
    with tempfile.TemporaryDirectory() as draft:
        file = Path(draft, SQLITE_FILE)
        try:
            with (
                closing(sqlite3.connect(folder / SQLITE_FILE)) as source,
                closing(sqlite3.connect(file)) as target,
            ):
                source.backup(target)
        except sqlite3.Error as error:
            raise StoreError(f"the database failed: {error}") from None
        copy = sqlite_at(file)
        try:
            with reading(copy) as connection:
                yield connection
        finally:
            copy.dispose()


def _load(source: Path, engine: Engine, folder: Path) -> None:
    """Into a database with no tables, which is left so if this fails."""
    try:
        with ZipFile(source) as saved, writing(engine) as connection:
            if inspect(connection).get_table_names():
                raise InputError("restore into an empty database: that one has tables")
            migrate(connection, saved.read(_SCHEMA).decode())
            for table in _tables(connection):
                _load_table(connection, table, saved)
            migrate(connection)
            given = max(last_id(connection), highest_id_in(folder))
            write_singletons(connection, SpentIds(given + IDS_SKIPPED))
            # From the clock, so that it is past the count in every standby's folder.
            connection.execute(update(progress).values(commits=time.time_ns() // 1000))
            names = filter(_FILES.fullmatch, saved.namelist())
            # A folder that was used keeps its token, which may have been changed since.
            for name in [each for each in names if each != "token" or not was_used(folder)]:
                (folder / name).parent.mkdir(exist_ok=True)
                (folder / name).touch(mode=0o600)
                with saved.open(name) as kept, (folder / name).open("wb") as file:
                    shutil.copyfileobj(kept, file)
    except (BadZipFile, KeyError, EOFError, zlib.error, json.JSONDecodeError):
        raise InputError(f"{source} is not a whole backup of Tidecell") from None


def _tables(connection: Connection) -> list[Table]:
    """As they are in that database, whose schema may be an older one."""
    found = MetaData()
    found.reflect(connection)
    return [table for table in found.sorted_tables if table.name not in _OF_ONE_DATABASE]


def _save_tables(connection: Connection, out: ZipFile) -> None:
    if not (schema := schema_of(connection)):
        raise InputError("no server has used that database")
    out.writestr(_SCHEMA, schema)
    for table in _tables(connection):
        rows = connection.execute(select(table), execution_options={"yield_per": _AT_ONCE})
        with out.open(f"tables/{table.name}", "w", force_zip64=True) as file:
            file.write(f"{json.dumps(table.c.keys())}\n".encode())
            for some in rows.partitions(_AT_ONCE):
                file.write("".join(f"{json.dumps(tuple(row))}\n" for row in some).encode())


def _save_files(folder: Path, out: ZipFile) -> None:
    for path in (folder / "token", *sorted(folder.glob("archives/*"))):
        if _FILES.fullmatch(name := path.relative_to(folder).as_posix()):
            with suppress(FileNotFoundError):  # No work needed it any more.
                out.write(path, name, ZIP_STORED)


def _load_table(connection: Connection, table: Table, saved: ZipFile) -> None:
    with io.TextIOWrapper(saved.open(f"tables/{table.name}"), "utf-8") as file:
        rows = map(json.loads, file)
        names = next(rows)
        while some := [dict(zip(names, row, strict=True)) for row in islice(rows, _AT_ONCE)]:
            connection.execute(insert(table), some)
    counted = table.autoincrement_column
    if is_shared(connection) and counted is not None:
        sequence = func.pg_get_serial_sequence(table.name, counted.name)
        connection.execute(select(func.setval(sequence, func.max(counted))))
