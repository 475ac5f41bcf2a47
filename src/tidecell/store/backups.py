"""A backup: a zip of every table's rows at one moment, and of the files that work depends on.

Rows are JSON, so either database can take what the other held.
"""

import io
import json
import os
import re
import shutil
import tempfile
import zlib
from contextlib import suppress
from itertools import islice
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile

from sqlalchemy import Connection, Engine, MetaData, Table, func, insert, inspect, select

from tidecell.specs import InputError
from tidecell.store.database import is_shared, reading, writing
from tidecell.store.migrating import migrate, schema_of
from tidecell.store.singletons import SpentIds, write_singletons
from tidecell.store.store import last_id

IDS_SKIPPED = 1_000_000

_SCHEMA = "schema"
_FILES = re.compile(r"token|archives/[0-9a-f]{64}")
_OF_ONE_DATABASE = ("alembic_version", "lease")
_AT_ONCE = 2000


def back_up(engine: Engine, folder: Path, target: Path) -> None:
    """The target is private, and is either whole or as it was."""
    handle, draft = tempfile.mkstemp(prefix=f"{target.name}.", dir=target.parent)
    try:
        with os.fdopen(handle, "wb") as file:
            with ZipFile(file, "w", ZIP_DEFLATED, compresslevel=1, strict_timestamps=False) as out:
                with reading(engine) as connection:
                    _save_tables(connection, out)
                # After the rows, since an archive is there before any job that names it.
                _save_files(folder, out)
            file.flush()
            os.fsync(file.fileno())
        Path(draft).replace(target)
    finally:
        Path(draft).unlink(missing_ok=True)


def restore(source: Path, engine: Engine, folder: Path) -> None:
    """Into a database with no tables, which is left so if this fails."""
    try:
        with ZipFile(source) as saved, writing(engine) as connection:
            if inspect(connection).get_table_names():
                raise InputError("restore into an empty database: that one has tables")
            migrate(connection, saved.read(_SCHEMA).decode())
            for table in _tables(connection):
                _load_table(connection, table, saved)
            migrate(connection)
            write_singletons(connection, SpentIds(last_id(connection) + IDS_SKIPPED))
            for name in filter(_FILES.fullmatch, saved.namelist()):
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
