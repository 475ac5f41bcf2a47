"""Connecting to SQLite or PostgreSQL, and transactions that mean the same on both."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from secrets import token_hex
from typing import Any

from sqlalchemy import URL, Connection, Engine, create_engine, event, make_url
from sqlalchemy.exc import ArgumentError, SQLAlchemyError

from tidecell.specs import InputError
from tidecell.specs.mounts import network_mount_of
from tidecell.store.errors import DamagedError, StoreError

# So that a database that has gone silent is an error within seconds. The URL may overrule them.
_IMPATIENCE = {
    "connect_timeout": "3",
    "keepalives_idle": "2",
    "keepalives_interval": "1",
    "keepalives_count": "3",
    "tcp_user_timeout": "5000",
}
_SQLITES_DAMAGE = "SQLITE_CORRUPT", "SQLITE_NOTADB"
_POSTGRESQLS_DAMAGE = "XX001", "XX002"  # The states data_corrupted and index_corrupted.
_FORM = "postgresql://USER:PASSWORD@HOST:PORT/NAME, with any @ in the password written as %40"


def sqlite_at(file: Path) -> Engine:
    if not file.exists():
        file.touch(mode=0o600)
    # The write-ahead log needs shared memory, which a network file system does not give. With the
    # rollback journal, readers and the writer wait for each other.
    is_remote = network_mount_of(file.parent) is not None
    journal = (
        ("busy_timeout=60000", "journal_mode=TRUNCATE") if is_remote else ("journal_mode=WAL",)
    )
    # Parameters stay out of error messages, because they hold submitters' environments.
    engine = create_engine(URL.create("sqlite", database=str(file)), hide_parameters=True)

    @event.listens_for(engine, "connect")
    def configure(connection: Any, _: object) -> None:
        # Left to itself, the driver would commit each step of a migration on its own.
        connection.isolation_level = None
        for pragma in (*journal, "synchronous=FULL", "foreign_keys=ON"):
            connection.execute(f"PRAGMA {pragma}")

    event.listen(engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))
    return engine


def sqlite_to_inspect(file: Path) -> Engine:
    """It changes no file, as closing a connection otherwise does. Nobody may write meanwhile."""
    journal = file.with_name(f"{file.name}-journal")
    # A commit that was cut short has to be rolled back before anything can be read.
    mode = "mode=rw" if journal.exists() and journal.stat().st_size else "mode=ro&vfs=unix-none"

    def connect() -> sqlite3.Connection:
        connection = sqlite3.connect(f"{file.absolute().as_uri()}?{mode}", uri=True)
        connection.text_factory = lambda data: data.decode(errors="replace")
        connection.execute("PRAGMA locking_mode=EXCLUSIVE")  # So it makes no shared memory.
        return connection

    return create_engine("sqlite://", creator=connect)


def postgresql_at(address: str) -> Engine:
    """It takes passwords out of the environment, so that no job inherits one. Nor is one quoted."""
    os.environ.pop("TIDECELL_DATABASE", None)
    password = os.environ.pop("PGPASSWORD", None)
    try:
        url = make_url(address)
    except (ArgumentError, ValueError):
        url = None
    if not url or url.drivername not in ("postgresql", "postgres") or address.count("@") > 1:
        raise InputError(f"the database's URL must be {_FORM}")
    # The name tells this server's sessions from those of another.
    own = {"application_name": f"tidecell {token_hex(8)}", "client_encoding": "utf8"}
    url = url.set(
        "postgresql+psycopg",
        password=url.password or password,
        query=_IMPATIENCE | dict(url.query) | own,
    )
    try:
        # No prepared statements: a plan that was made for small tables would be kept for large.
        return create_engine(
            url, hide_parameters=True, pool_pre_ping=True, connect_args={"prepare_threshold": None}
        )
    except ImportError:
        raise InputError("for PostgreSQL, install Tidecell with its extra [postgresql]") from None


def is_shared(database: Engine | Connection) -> bool:
    """Whether servers on other machines can reach it."""
    return database.dialect.name == "postgresql"


@contextmanager
def reading(engine: Engine) -> Iterator[Connection]:
    """All its queries see one moment."""
    with _connected(engine) as connection:
        if is_shared(engine):
            connection.execution_options(isolation_level="REPEATABLE READ")
        yield connection


@contextmanager
def writing(engine: Engine) -> Iterator[Connection]:
    with _connected(engine) as connection:
        if is_shared(engine):
            connection.execution_options(isolation_level="READ COMMITTED")
        yield connection
        try:
            connection.commit()
        except SQLAlchemyError as error:
            raise StoreError(_told(error), may_have_stored=connection.invalidated) from None


@contextmanager
def _connected(engine: Engine) -> Iterator[Connection]:
    try:
        with engine.connect() as connection:
            yield connection
    except SQLAlchemyError as error:
        cause = getattr(error, "orig", None)
        if (
            getattr(cause, "sqlite_errorname", "").startswith(_SQLITES_DAMAGE)
            or str(cause) == "unsupported file format"
            or getattr(cause, "sqlstate", "") in _POSTGRESQLS_DAMAGE
        ):
            raise DamagedError(str(cause).partition("\n")[0]) from None
        raise StoreError(_told(error)) from None


def _told(error: SQLAlchemyError) -> str:
    """Only its first line, since PostgreSQL's details quote rows."""
    cause = str(getattr(error, "orig", error)).strip().partition("\n")[0]
    return f"the database failed: {' '.join(cause.split())}"
