"""Submitters' environments, each kept once and only while some workload needs it."""

import hashlib
import json
from itertools import groupby

from sqlalchemy import Connection, insert, select, update

from tidecell.store.commits import Deployed
from tidecell.store.rows import UNFINISHED
from tidecell.store.schema import documents, environments, service_environments, services, workloads


def write_environments(
    connection: Connection, given: list[dict[str, str] | None]
) -> list[str | None]:
    """Returns their digests."""
    bodies: list[str | None] = []
    for each, alike in groupby(given):  # A burst of submissions mostly has one.
        bodies += [None if each is None else json.dumps(each, sort_keys=True)] * len(list(alike))
    digests = {body: hashlib.sha256(body.encode()).hexdigest() for body in set(bodies) if body}
    column = environments.c.digest
    for body, digest in digests.items():
        if not connection.scalar(select(column).where(column == digest)):
            connection.execute(insert(environments), {"digest": digest, "body": body})
    return [digests[body] if body else None for body in bodies]


def write_deployed(connection: Connection, deployed: list[Deployed]) -> None:
    digests = write_environments(connection, [each.environment for each in deployed])
    for each, digest in zip(deployed, digests, strict=True):
        row = {"service": each.service, "revision": each.revision, "environment": digest}
        connection.execute(insert(service_environments), row)


def read_environment(
    connection: Connection, workload: int, revision: int | None = None
) -> dict[str, str] | None:
    """A job's, or that of a service's revision."""
    query = select(environments.c.body)
    if revision is None:
        joined = environments.join(documents).join(workloads)
        query = query.select_from(joined).where(workloads.c.id == workload)
    else:
        column = service_environments.c
        query = query.select_from(service_environments.outerjoin(environments))
        query = query.where(column.service == workload, column.revision <= revision)
        query = query.order_by(column.revision.desc()).limit(1)
    body = connection.scalar(query)
    return None if body is None else dict(json.loads(body))


def forget_environments(connection: Connection) -> None:
    # Not NOT IN, which PostgreSQL does in quadratic time once the list outgrows its memory.
    needed = select(workloads.c.id).where(
        workloads.c.document == documents.c.id, workloads.c.state.in_(UNFINISHED)
    )
    spent = documents.c.environment.is_not(None), ~needed.exists()
    connection.execute(update(documents).where(*spent).values(environment=None))
    gone = select(services.c.id).where(services.c.finished)
    connection.execute(
        service_environments.delete().where(service_environments.c.service.in_(gone))
    )
    users = (table.c.environment for table in (documents, service_environments))
    unused = (
        environments.c.digest.not_in(select(each).where(each.is_not(None)).distinct())
        for each in users
    )
    connection.execute(environments.delete().where(*unused))
