"""The rows of services: their records, replicas and gauges."""

from dataclasses import fields
from typing import Any

from pydantic import TypeAdapter
from sqlalchemy import Connection, bindparam, func, insert, select, tuple_

from tidecell.messages.events import Gauge
from tidecell.messages.records import WorkloadRecord
from tidecell.messages.services import ServiceRecord
from tidecell.messages.states import FINISHED
from tidecell.store.rows import replace_rows
from tidecell.store.schema import gauges, members, services

_SERVICE = TypeAdapter(ServiceRecord)
_MEMBER = TypeAdapter(WorkloadRecord)
_UPDATE = services.update().where(services.c.id == bindparam("service"))


def write_services(connection: Connection, records: list[ServiceRecord]) -> None:
    for record in records:
        finished = record.finished_at is not None
        row = {"finished": finished, "record": _SERVICE.dump_json(record).decode()}
        if not connection.execute(_UPDATE, row | {"service": record.id}).rowcount:
            connection.execute(insert(services), row | {"id": record.id})


def write_members(connection: Connection, records: list[WorkloadRecord]) -> None:
    latest = {record.id: record for record in records}
    rows = [
        {"id": id_, "record": _MEMBER.dump_json(record).decode()}
        for id_, record in latest.items()
        if record.state not in FINISHED
    ]
    replace_rows(connection, members, [{"id": id_} for id_ in latest], rows)


def write_gauges(connection: Connection, told: list[Gauge]) -> None:
    rows = {(each.workload, each.time): _gauge_row(each) for each in told}
    keys = [{"service": service, "time": time} for service, time in rows]
    replace_rows(connection, gauges, keys, list(rows.values()))


def write_history(connection: Connection, imported: list[Gauge]) -> None:
    """It replaces what was imported for those times before."""
    own = (gauges.c.service == imported[0].workload) & gauges.c.ready.is_(None)
    span = gauges.c.time.between(imported[0].time, imported[-1].time)
    connection.execute(gauges.delete().where(own, span))
    connection.execute(insert(gauges), [_gauge_row(each) for each in imported])


def thin_gauges(connection: Connection, before: float) -> None:
    """Keep, of each hour, the one with the most load, and the one with the highest p99."""
    hour = func.floor(gauges.c.time / 3600)
    busiest, slowest = (
        func.row_number().over(
            partition_by=(gauges.c.service, hour),
            order_by=(*(func.coalesce(each, 0).desc() for each in figures), gauges.c.time),
        )
        for figures in ((gauges.c.load,), (gauges.c.p99, gauges.c.load))
    )
    ranks = busiest.label("by_load"), slowest.label("by_p99")
    old = select(gauges.c.service, gauges.c.time, *ranks).where(gauges.c.time < before).subquery()
    lesser = select(old.c.service, old.c.time).where(old.c.by_load > 1, old.c.by_p99 > 1)
    connection.execute(gauges.delete().where(tuple_(gauges.c.service, gauges.c.time).in_(lesser)))


def read_services(connection: Connection) -> tuple[list[ServiceRecord], list[WorkloadRecord]]:
    query = select(services.c.record).where(~services.c.finished).order_by(services.c.id)
    replicas = select(members.c.record).order_by(members.c.id)
    return (
        [_SERVICE.validate_json(body) for body in connection.scalars(query)],
        [_MEMBER.validate_json(body) for body in connection.scalars(replicas)],
    )


def count_services(connection: Connection) -> int:
    return connection.scalar(select(func.count()).where(~services.c.finished)) or 0


def read_gauges(connection: Connection, service: int, start: float, end: float) -> list[Gauge]:
    query = select(gauges).where(gauges.c.service == service, gauges.c.time.between(start, end))
    rows = connection.execute(query.order_by(gauges.c.time)).mappings()
    return [Gauge(workload=service, **{k: v for k, v in r.items() if k != "service"}) for r in rows]


def read_peaks(connection: Connection, service: int, start: float, step: float) -> list[Gauge]:
    """From then on, the most of each figure in each step of time.

    A gauge holds until the next, so the last one before the start counts too.
    """
    column, own = gauges.c, gauges.c.service == service
    first = connection.scalar(select(func.max(column.time)).where(own, column.time <= start))
    figures = [func.max(each).label(each.name) for each in column if not each.primary_key]
    query = select(func.min(column.time).label("time"), *figures)
    query = query.where(own, column.time >= (first or start))
    rows = connection.execute(query.group_by(func.floor(column.time / step)).order_by("time"))
    return [Gauge(workload=service, **row) for row in rows.mappings()]


def first_measured(connection: Connection, service: int) -> float | None:
    measured = (gauges.c.service == service) & gauges.c.ready.is_not(None)
    first: float | None = connection.scalar(select(func.min(gauges.c.time)).where(measured))
    return first


def _gauge_row(gauge: Gauge) -> dict[str, Any]:
    row = {each.name: getattr(gauge, each.name) for each in fields(Gauge)}
    row["service"] = row.pop("workload")
    return row
