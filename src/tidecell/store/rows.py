"""What several tables' queries share."""

from functools import cache
from typing import Any, TypeVar

from sqlalchemy import (
    ColumnElement,
    Connection,
    Delete,
    Insert,
    Select,
    Table,
    bindparam,
    func,
    insert,
    or_,
    true,
)

from tidecell.messages.states import FINISHED, State

Rows = TypeVar("Rows", bound=Select[*tuple[Any, ...]])

UNFINISHED = tuple(state for state in State if state not in FINISHED)
UNSUCCESSFUL = tuple(state for state in State if state in FINISHED and state != State.SUCCEEDED)


def within(column: ColumnElement[str], tenant: str) -> ColumnElement[bool]:
    """That tenant and its descendants, or everyone for the root."""
    below = func.substr(column, 1, len(tenant) + 1, type_=column.type) == f"{tenant}/"
    return or_(column == tenant, below) if tenant else true()


def stretch(query: Rows, id_: ColumnElement[int], after: int, backwards: bool = False) -> Rows:
    """From the first or the last, unless there is an id to go on from."""
    if after:
        query = query.where(id_ < after if backwards else id_ > after)
    return query.order_by(id_.desc() if backwards else id_)


def replace_rows(
    connection: Connection, table: Table, keys: list[dict[str, Any]], rows: list[dict[str, Any]]
) -> None:
    if keys:
        connection.execute(_deleting(table, *keys[0]), keys)
    if rows:
        connection.execute(_inserting(table), rows)


# Making a statement takes longer than running it, and most commits need these.
@cache
def _deleting(table: Table, *names: str) -> Delete:
    return table.delete().where(*(table.c[name] == bindparam(name) for name in names))


@cache
def _inserting(table: Table) -> Insert:
    return insert(table)
