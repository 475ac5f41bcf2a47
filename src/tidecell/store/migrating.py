"""Bringing a database's schema up to date."""

from alembic import command
from alembic.config import Config
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import Connection, func, select

from tidecell.specs import InputError
from tidecell.store.database import is_shared

_SETTING_UP = 0x7469646563656C6C  # Any number that only Tidecell locks.


def migrate(connection: Connection, target: str = "head") -> None:
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", "tidecell.store:migrations")
    known = {script.revision for script in ScriptDirectory.from_config(config).walk_revisions()}
    take_turn(connection)
    for what, revision in (("database", schema_of(connection)), ("backup", target)):
        if revision not in (None, "head", *known):
            raise InputError(
                f"the {what} has schema {revision}, from a newer Tidecell. Upgrade this one"
            )
    command.upgrade(config, target)


def schema_of(connection: Connection) -> str | None:
    return MigrationContext.configure(connection).get_current_revision()


def take_turn(connection: Connection) -> None:
    """Until the transaction ends, since servers that start together would each set it up."""
    if is_shared(connection):
        connection.execute(select(func.pg_advisory_xact_lock(_SETTING_UP)))
