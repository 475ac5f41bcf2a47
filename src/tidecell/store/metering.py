"""The rows of use and marks, and their sums."""

from typing import Any

from sqlalchemy import ColumnElement, Connection, case, func, insert, or_, select

from tidecell.messages.metering import Amounts, Holder, Mark, MarkKind, Query, Sum, Use
from tidecell.store.rows import replace_rows, within
from tidecell.store.schema import marks, uses

_KEY = ("kind", "attempt", "start")


def write_metering(connection: Connection, changed: list[Use], new: list[Mark]) -> None:
    rows = [_row(use) for use in changed]
    replace_rows(connection, uses, [{name: row[name] for name in _KEY} for row in rows], rows)
    if new:
        connection.execute(insert(marks), [each._asdict() for each in new])


def read_unfinished(connection: Connection) -> list[Use]:
    is_held = uses.c.kind == "held"
    unfinished = select(uses.c.attempt).where(is_held, uses.c.end.is_(None))
    rows = connection.execute(select(uses).where(is_held, uses.c.attempt.in_(unfinished)))
    return [
        Use(
            "held",
            row["attempt"],
            row["start"] / 1000,
            None if row["end"] is None else row["end"] / 1000,
            Holder(*(row[name] for name in Holder._fields)),
            row["on_loan"],
            Amounts(*(row[name] for name in Amounts._fields)),
        )
        for row in rows.mappings()
    ]


def read_sums(connection: Connection, query: Query) -> list[Sum]:
    column, (start, end, now) = uses.c, map(_milliseconds, (query.start, query.end, query.now))
    last = func.coalesce(column.end, now)
    span = case((last < end, last), else_=end) - case(
        (column.start > start, column.start), else_=start
    )
    own: tuple[ColumnElement[Any], ...] = (
        (column.workload, column.name) if query.by_workload else ()
    )
    key = (column.kind, column.tenant, column.priority, column.gpu_model, column.on_loan, *own)
    totals = (func.sum(span), *(func.sum(span * column[name]) for name in Amounts._fields))
    wanted = [column.start < end, span > 0, within(column.tenant, query.tenant)]
    if query.credited:
        first, after = map(_milliseconds, query.credited)
        wanted += [column.credited_at >= first, column.credited_at < after]
    # Apart, so that each reads only its stretch of the index.
    is_kind = column.kind.in_(query.kinds)
    timely = or_(is_kind & (column.end > start), is_kind & column.end.is_(None))
    rows = connection.execute(select(*totals, *key).where(timely, *wanted).group_by(*key))
    found, count = [], len(Amounts._fields)
    for total, *rest in rows:
        kind, tenant, priority, model, on_loan, *who = rest[count:]
        workload, name = who or (0, "")
        found.append(
            Sum(
                kind,
                tenant,
                workload,
                name,
                priority,
                model,
                on_loan,
                float(total),
                Amounts(*rest[:count]),
            )
        )
    return found


def read_marks(
    connection: Connection, kind: MarkKind, start: float, end: float, tenant: str
) -> list[Mark]:
    column = marks.c
    wanted = (
        column.kind == kind,
        column.time >= start,
        column.time < end,
        within(column.tenant, tenant),
    )
    return [Mark(*row) for row in connection.execute(select(marks).where(*wanted))]


def _row(use: Use) -> dict[str, Any]:
    times = {"start": use.start, "end": use.end, "credited_at": use.credited_at}
    return {
        "kind": use.kind,
        "attempt": use.attempt,
        "on_loan": use.on_loan,
        **{name: None if time is None else _milliseconds(time) for name, time in times.items()},
        **use.holder._asdict(),
        **use.amounts._asdict(),
    }


def _milliseconds(time: float) -> int:
    return round(1000 * time)
