"""The rows of what happened: the core's events, and users' deeds."""

from collections.abc import Collection
from typing import Any

from pydantic import TypeAdapter
from sqlalchemy import Connection, func, insert, or_, select

from tidecell.messages.access import Deed
from tidecell.messages.events import (
    Decision,
    Event,
    Gauge,
    Notice,
    StayBegan,
    StayChanged,
    StayEnded,
)
from tidecell.store.rows import stretch, within
from tidecell.store.schema import audit, events

# Databases hold these strings, so they stay the same when a class is renamed.
KEYS: dict[type, str] = {
    Decision: "Decision",
    Notice: "Notice",
    StayBegan: "StayBegan",
    StayChanged: "StayChanged",
    StayEnded: "StayEnded",
}
_EVENTS: dict[str, TypeAdapter[Any]] = {key: TypeAdapter(kind) for kind, key in KEYS.items()}
_OF_A_DEED = [column.name for column in audit.c if not column.primary_key]


def write_events(connection: Connection, told: list[Event]) -> None:
    if rows := [_row(each) for each in told if not isinstance(each, Gauge)]:
        connection.execute(insert(events), rows)


def write_deeds(connection: Connection, deeds: list[Deed]) -> None:
    if rows := [{name: getattr(each, name) for name in _OF_A_DEED} for each in deeds]:
        connection.execute(insert(audit), rows)


def read_deeds(connection: Connection, after: int, limit: int) -> list[tuple[int, Deed]]:
    query = stretch(select(audit), audit.c.id, after).limit(limit)
    return [(id_, Deed(*rest)) for id_, *rest in connection.execute(query)]


def read_story(
    connection: Connection,
    workload: int | None,
    after: int,
    limit: int,
    scope: str = "",
    backwards: bool = False,
) -> list[tuple[int, Decision | Notice]]:
    """Decisions and notices in order, each with its number: one workload's, or all."""
    column = events.c
    told = column.type.in_([KEYS[Decision], KEYS[Notice]])
    query = select(column.id, column.type, column.body).where(told, within(column.tenant, scope))
    if workload is not None:
        query = query.where(column.workload == workload)
    rows = connection.execute(stretch(query, column.id, after, backwards).limit(limit))
    return [(id_, _EVENTS[type_].validate_json(body)) for id_, type_, body in rows]


def read_latest(
    connection: Connection, workload: int, kinds: Collection[str], limit: int
) -> list[tuple[int, Decision]]:
    """A workload's decisions of some kinds, newest first, however many others came between."""
    column, name = events.c, KEYS[Decision]
    # Quotes in a user's text are escaped, so this matches only the field itself.
    wanted = or_(*(column.body.contains(f'"kind":"{kind}"') for kind in kinds))
    query = select(column.id, column.body).where(column.workload == workload, column.type == name)
    rows = connection.execute(query.where(wanted).order_by(column.id.desc()).limit(limit))
    return [(id_, _EVENTS[name].validate_json(body)) for id_, body in rows]


def read_decisions(connection: Connection, start: float, end: float) -> list[Decision]:
    column, name = events.c, KEYS[Decision]
    query = select(column.body).where(column.type == name, column.time.between(start, end))
    bodies = connection.scalars(query.order_by(column.time, column.id))
    return [_EVENTS[name].validate_json(body) for body in bodies]


def last_event_time(connection: Connection) -> float | None:
    last = select(events.c.time).order_by(events.c.id.desc()).limit(1)
    time: float | None = connection.scalar(last)
    return time


def forget_events(connection: Connection, before: float) -> None:
    # The last event stays, so that no number is given twice.
    last = select(func.max(events.c.id)).scalar_subquery()
    connection.execute(events.delete().where(events.c.time < before, events.c.id < last))


def _row(event: Event) -> dict[str, Any]:
    name = KEYS[type(event)]
    return {
        "time": event.time,
        "type": name,
        "workload": None if isinstance(event, Notice) else event.workload,
        "tenant": _tenant_of(event),
        "body": _EVENTS[name].dump_json(event).decode(),
    }


def _tenant_of(event: Event) -> str | None:
    """A notice that names no tenant is only for those who see the whole cluster."""
    if isinstance(event, Notice):
        return str(event.reason.facts.get("tenant", "")) or None
    return event.tenant if isinstance(event, Decision) else None
