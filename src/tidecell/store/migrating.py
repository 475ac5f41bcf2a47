"""Bringing a database's schema up to date."""

from functools import cache

from alembic import command
from alembic.config import Config
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import Connection, func, select

from tidecell.specs import InputError
from tidecell.store.database import is_shared

_SETTING_UP = 0x7469646563656C6C  # Any number that only Tidecell locks.


def migrate(connection: Connection, target: str = "head") -> None:
    take_turn(connection)
    check_known("database", schema_of(connection))
    check_known("backup", target)
    command.upgrade(_config(connection), target)


def check_known(what: str, revision: str | None) -> None:
    if revision not in (None, "head", *_revisions()):
        raise InputError(
            f"the {what} has schema {revision}, from a newer Tidecell. Upgrade this one"
        )


def schema_of(connection: Connection) -> str | None:
    return MigrationContext.configure(connection).get_current_revision()


def take_turn(connection: Connection) -> None:
    """Until the transaction ends, since servers that start together would each set it up."""
    if is_shared(connection):
        connection.execute(select(func.pg_advisory_xact_lock(_SETTING_UP)))


def _config(connection: Connection | None) -> Config:
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", "tidecell.store:migrations")
    return config


@cache
def _revisions() -> list[str]:
    return [each.revision for each in ScriptDirectory.from_config(_config(None)).walk_revisions()]
