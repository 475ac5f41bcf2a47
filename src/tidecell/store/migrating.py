"""Bringing a database's schema up to date.

Alembic is slow to import, and only a database with another schema than today's needs it.
"""

from functools import cache
from typing import TYPE_CHECKING

import sqlalchemy as sa
from sqlalchemy import Connection, func, insert, inspect, select

from tidecell.specs import InputError
from tidecell.store import schema
from tidecell.store.database import is_shared

if TYPE_CHECKING:
    from alembic.config import Config

LATEST = "2"  # The revision of the last migration, which `schema.py` describes.

_SETTING_UP = 0x7469646563656C6C  # Any number that only Tidecell locks.
_VERSION = sa.Table(
    "alembic_version",
    sa.MetaData(),
    sa.Column("version_num", sa.String(32)),
    sa.PrimaryKeyConstraint("version_num", name="alembic_version_pkc"),
)


def migrate(connection: Connection, target: str = LATEST) -> None:
    take_turn(connection)
    check_known("database", present := schema_of(connection))
    check_known("backup", target)
    if target == LATEST and not present:
        _create(connection)
    elif target != present:
        run_migrations(connection, target)


def run_migrations(connection: Connection, target: str) -> None:
    from alembic import command

    command.upgrade(_config(connection), target)


def check_known(what: str, revision: str | None) -> None:
    if revision not in (None, LATEST) and revision not in _revisions():
        raise InputError(
            f"the {what} has schema {revision}, from a newer Tidecell. Upgrade this one"
        )


def schema_of(connection: Connection) -> str | None:
    is_stamped = inspect(connection).has_table(_VERSION.name)
    return connection.scalar(select(_VERSION.c.version_num)) if is_stamped else None


def take_turn(connection: Connection) -> None:
    """Until the transaction ends, since servers that start together would each set it up."""
    if is_shared(connection):
        connection.execute(select(func.pg_advisory_xact_lock(_SETTING_UP)))


def _create(connection: Connection) -> None:
    """All that the migrations would make in an empty database."""
    schema.metadata.create_all(connection, checkfirst=False)
    _VERSION.create(connection, checkfirst=True)
    connection.execute(insert(_VERSION).values(version_num=LATEST))
    connection.execute(insert(schema.lease).values(term=0, host="", seat="", sessions=""))
    connection.execute(insert(schema.progress).values(commits=0))


def _config(connection: Connection | None) -> "Config":
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", "tidecell.store:migrations")
    return config


@cache
def _revisions() -> list[str]:
    from alembic.script import ScriptDirectory

    return [each.revision for each in ScriptDirectory.from_config(_config(None)).walk_revisions()]
