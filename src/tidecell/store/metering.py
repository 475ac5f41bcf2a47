"""The rows of use and marks, and their sums."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from sqlalchemy import ColumnElement, Connection, case, func, insert, or_, select

from tidecell.messages.metering import Amounts, Holder, Mark, MarkKind, Query, Sum, Use, UseKind
from tidecell.store.rows import replace_rows, within
from tidecell.store.schema import days, marks, uses

_KEY = ("kind", "attempt", "start")
_GROUP = ("kind", "tenant", "priority", "gpu_model", "on_loan")
_SUMMED: tuple[UseKind, ...] = ("held", "used", "over", "spare")
_DAY = 86_400_000


def write_metering(connection: Connection, changed: list[Use], new: list[Mark]) -> None:
    rows = [_row(use) for use in changed]
    replace_rows(connection, uses, [{name: row[name] for name in _KEY} for row in rows], rows)
    # After the clock has gone back, a day that was summed may get more.
    changes = (
        u.end if u.kind == "held" and u.end else u.start for u in changed if u.kind != "lost"
    )
    if (first := min(changes, default=None)) is not None:
        connection.execute(days.delete().where(days.c.day > _milliseconds(first) - _DAY))
    if new:
        connection.execute(insert(marks), [each._asdict() for each in new])


def sum_days(connection: Connection, before: float) -> list[tuple[int, Sum]]:
    """For a commit's `days`.

    Those that were over by then, and have not been stored.
    """
    first = _summed_until(connection) or connection.scalar(select(func.min(uses.c.start)))
    last = _milliseconds(before) // _DAY * _DAY
    return [
        (day, each)
        for day in range(last if first is None else first // _DAY * _DAY, last, _DAY)
        for each in _sum_uses(connection, Query(_SUMMED, day / 1000, (day + _DAY) / 1000, before))
    ]


def write_days(connection: Connection, sums: list[tuple[int, Sum]]) -> None:
    rows = [
        {
            "day": day,
            **{name: getattr(s, name) for name in (*_GROUP, "span")},
            **s.amounts._asdict(),
        }
        for day, s in sums
    ]
    if rows:
        connection.execute(insert(days), rows)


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


def has_used(connection: Connection, tenant: str) -> bool:
    return bool(
        connection.scalar(select(uses.c.kind).where(within(uses.c.tenant, tenant)).limit(1))
    )


def read_sums(connection: Connection, query: Query) -> list[Sum]:
    """Several may be of one group."""
    first = -(-_milliseconds(query.start) // _DAY) * _DAY
    last = min(_milliseconds(min(query.end, query.now)) // _DAY * _DAY, _summed_until(connection))
    if query.by_workload or "lost" in query.kinds or first >= last:
        return _sum_uses(connection, query)
    column = days.c
    key = [column[name] for name in _GROUP]
    totals = (func.sum(column[name]) for name in ("span", *Amounts._fields))
    wanted = column.day >= first, column.day < last, column.kind.in_(query.kinds)
    whole = select(*totals, *key).where(*wanted, within(column.tenant, query.tenant)).group_by(*key)
    edges = replace(query, end=first / 1000), replace(query, start=last / 1000)
    rest = (each for edge in edges if edge.start < edge.end for each in _sum_uses(connection, edge))
    return [*map(_sum_of, connection.execute(whole)), *rest]


def read_means(
    connection: Connection, workloads: Collection[int]
) -> dict[tuple[int, UseKind], Amounts]:
    """For a few hundred workloads and each kind of use, the mean of a replica over time."""
    column, key = uses.c, (uses.c.workload, uses.c.kind)
    span = column.end - column.start
    totals = (func.sum(span * column[name]) for name in Amounts._fields)
    # It does not name the kinds, or SQLite would scan all rows of those by another index.
    query = select(*key, func.sum(span), *totals).where(column.workload.in_(workloads), span > 0)
    return {
        (workload, kind): Amounts(*(each / float(length) for each in amounts))
        for workload, kind, length, *amounts in connection.execute(query.group_by(*key))
    }


def _summed_until(connection: Connection) -> int:
    return connection.scalar(select(func.max(days.c.day) + _DAY)) or 0


def _sum_uses(connection: Connection, query: Query) -> list[Sum]:
    column, (start, end, now) = uses.c, map(_milliseconds, (query.start, query.end, query.now))
    last = func.coalesce(column.end, now)
    since = case((column.start > start, column.start), else_=start)
    span = case((last < end, last), else_=end) - since
    own: tuple[ColumnElement[Any], ...] = (
        (column.workload, column.name) if query.by_workload else ()
    )
    key = (*(column[name] for name in _GROUP), *own)
    totals = (func.sum(span), *(func.sum(span * column[name]) for name in Amounts._fields))
    wanted = [column.start < end, span > 0, within(column.tenant, query.tenant)]
    if query.credited:
        first, after = map(_milliseconds, query.credited)
        wanted += [column.credited_at >= first, column.credited_at < after]
    # Apart, so that each reads only its stretch of the index.
    is_kind = column.kind.in_(query.kinds)
    timely = or_(is_kind & (column.end > start), is_kind & column.end.is_(None))
    rows = connection.execute(select(*totals, *key).where(timely, *wanted).group_by(*key))
    return list(map(_sum_of, rows))


def _sum_of(row: Sequence[Any]) -> Sum:
    count = 1 + len(Amounts._fields)
    (span, *totals), (kind, tenant, priority, model, on_loan, *who) = row[:count], row[count:]
    workload, name = who or (0, "")
    amounts = Amounts(*totals)
    return Sum(kind, tenant, workload, name, priority, model, on_loan, float(span), amounts)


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


def forget_marks(connection: Connection, before: float) -> None:
    connection.execute(marks.delete().where(marks.c.time < before))


def _row(use: Use) -> dict[str, Any]:
    times = {"start": use.start, "end": use.end, "credited_at": use.credited_at}
    return {
        "kind": use.kind,
        "attempt": use.attempt,
        "on_loan": use.on_loan,
        **{name: None if time is None else _milliseconds(time) for name, time in times.items()},
        **use.holder._asdict(),
        **{name: float(amount) for name, amount in use.amounts._asdict().items()},
    }


def _milliseconds(time: float) -> int:
    return round(1000 * time)
