"""The rows of notices, which are written with their decisions and removed once they are sent."""

from pydantic import TypeAdapter
from sqlalchemy import Connection, func, insert, select

from tidecell.messages.events import Decision, Event
from tidecell.messages.notices import Sent, Topic, occasions_of
from tidecell.messages.records import WorkloadRecord
from tidecell.store.schema import notices

_DECISION = TypeAdapter(Decision)


def write_notices(connection: Connection, records: list[WorkloadRecord], told: list[Event]) -> None:
    if not (asking := {record.id: record for record in records if record.job.notify}):
        return
    rows = [
        {
            "time": each.time,
            "channel": channel,
            "topic": f"{each.tenant}/{record.array or each.name} {each.kind} {each.outcome}",
            "body": _DECISION.dump_json(each).decode(),
        }
        for each in told
        if isinstance(each, Decision) and (record := asking.get(each.workload))
        for channel, occasions in record.job.notify.items()
        if occasions_of(each).intersection(occasions)
    ]
    if rows:
        connection.execute(insert(notices), rows)


def remove_sent(connection: Connection, sent: list[Sent]) -> None:
    column = notices.c
    for channel, topics, last in sent:
        done = column.channel == channel, column.topic.in_(topics), column.id <= last
        connection.execute(notices.delete().where(*done))


def forget_notices(connection: Connection, before: float) -> None:
    connection.execute(notices.delete().where(notices.c.time < before))


def read_channels(connection: Connection) -> list[str]:
    """Those that have notices waiting."""
    return list(connection.scalars(select(notices.c.channel).distinct()))


def read_topics(connection: Connection, channel: str, most: int) -> list[Topic]:
    """The oldest first."""
    column = notices.c
    first, last = func.min(column.id), func.max(column.id)
    query = select(column.topic, first, func.count(), last).where(column.channel == channel)
    rows = connection.execute(query.group_by(column.topic).order_by(first).limit(most)).all()
    firsts = select(column.id, column.body).where(column.id.in_([row[1] for row in rows]))
    bodies = {id_: _DECISION.validate_json(body) for id_, body in connection.execute(firsts)}
    return [
        Topic(key, bodies[id_], count - 1, latest)
        for key, id_, count, latest in rows
        if id_ in bodies
    ]
