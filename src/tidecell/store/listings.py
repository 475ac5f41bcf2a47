"""Little about many jobs, for choosing among them without reading their records."""

import re
from typing import NamedTuple

from sqlalchemy import Connection, or_, select

from tidecell.messages.states import State
from tidecell.store.jobs import JobFilter, matching
from tidecell.store.schema import workloads


class Listed(NamedTuple):
    """What a job is chosen by."""

    id: int
    name: str
    array: str | None
    tenant: str
    state: State


def read_listed(connection: Connection, wanted: JobFilter, pattern: str = "*") -> list[Listed]:
    """By id. It has at least those whose name, or whose array's, begins as the pattern does."""
    column = workloads.c
    names = column.name, column.array_name
    query = matching(select(column.id, *names, column.tenant, column.state), wanted)
    if start := re.split(r"[*?[]", pattern)[0]:
        query = query.where(or_(*(name.startswith(start, autoescape=True) for name in names)))
    rows = connection.execute(query.order_by(column.id))
    return [
        Listed(id_, name, array, tenant, State(state)) for id_, name, array, tenant, state in rows
    ]
