"""What several tables' queries share."""

from typing import Any

from sqlalchemy import ColumnElement, Connection, Table, bindparam, func, insert, or_, true


def within(column: ColumnElement[str], tenant: str) -> ColumnElement[bool]:
    """That tenant and its descendants, or everyone for the root."""
    below = func.substr(column, 1, len(tenant) + 1) == f"{tenant}/"
    return or_(column == tenant, below) if tenant else true()


def replace_rows(
    connection: Connection, table: Table, keys: list[dict[str, Any]], rows: list[dict[str, Any]]
) -> None:
    if keys:
        matches = (table.c[name] == bindparam(name) for name in keys[0])
        connection.execute(table.delete().where(*matches), keys)
    if rows:
        connection.execute(insert(table), rows)
