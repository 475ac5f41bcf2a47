"""The parts of the state of which there is one, each as JSON under a key of its own."""

import json
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

from pydantic import TypeAdapter
from sqlalchemy import Connection, insert, select

from tidecell.messages.access import Access
from tidecell.messages.governance import Governance
from tidecell.messages.records import Conditions, Learned
from tidecell.messages.services import EventRecord
from tidecell.specs import Configuration
from tidecell.store.commits import ClockSetting, Discovery, Owed, Startup
from tidecell.store.rows import replace_rows
from tidecell.store.schema import singletons

T = TypeVar("T")


@dataclass(slots=True)
class Calendar:
    """The stored events."""

    events: list[EventRecord]


@dataclass(slots=True)
class SpentIds:
    """After a restore, those that may have been given since the backup."""

    last: int


# Databases hold these strings, so they stay the same when a class is renamed.
KEYS: dict[type, str] = {
    Access: "Access",
    Calendar: "Calendar",
    ClockSetting: "ClockSetting",
    Conditions: "Conditions",
    Configuration: "Configuration",
    Discovery: "Discovery",
    Governance: "Governance",
    Learned: "Learned",
    Owed: "Owed",
    SpentIds: "SpentIds",
    Startup: "Startup",
}


def write_singletons(connection: Connection, *parts: object) -> None:
    rows = [
        {"name": KEYS[type(part)], "body": _adapter(type(part)).dump_json(part).decode()}
        for part in parts
        if part is not None
    ]
    replace_rows(connection, singletons, [{"name": row["name"]} for row in rows], rows)


def read_singleton(connection: Connection, kind: type[T]) -> T | None:
    body = _body_of(connection, KEYS[kind])
    return None if body is None else _adapter(kind).validate_json(body)


def first_word(connection: Connection, name: str, word: str) -> str:
    """The one that was ever given under that name."""
    if (first := read_word(connection, name)) is not None:
        return first
    connection.execute(insert(singletons), {"name": name, "body": json.dumps(word)})
    return word


def read_word(connection: Connection, name: str) -> str | None:
    body = _body_of(connection, name)
    return None if body is None else str(json.loads(body))


def _body_of(connection: Connection, name: str) -> str | None:
    body: str | None = connection.scalar(select(singletons.c.body).where(singletons.c.name == name))
    return body


_adapter: Any = cache(TypeAdapter)
