"""Submitters' environments, each kept once and only while some workload needs it."""

import hashlib
import json
from itertools import groupby

from sqlalchemy import Connection, bindparam, insert, select, update

from tidecell.store.commits import Deployed
from tidecell.store.rows import UNFINISHED, UNSUCCESSFUL
from tidecell.store.schema import (
    documents,
    environments,
    events,
    service_environments,
    services,
    workloads,
)

# Each submission or launch needs one of these, and making a statement takes longer than running it.
_KNOWN = select(environments.c.digest).where(environments.c.digest == bindparam("digest"))
_OF_JOB = (
    select(environments.c.body)
    .select_from(environments.join(documents).join(workloads))
    .where(workloads.c.id == bindparam("workload"))
)
_OF_REVISION = (
    select(environments.c.body)
    .select_from(service_environments.outerjoin(environments))
    .where(service_environments.c.service == bindparam("workload"))
    .where(service_environments.c.revision <= bindparam("revision"))
    .order_by(service_environments.c.revision.desc())
    .limit(1)
)


def write_environments(
    connection: Connection, given: list[dict[str, str] | None]
) -> list[str | None]:
    """Returns their digests."""
    bodies: list[str | None] = []
    for each, alike in groupby(given):  # A burst of submissions mostly has one.
        bodies += [None if each is None else json.dumps(each, sort_keys=True)] * len(list(alike))
    digests = {body: hashlib.sha256(body.encode()).hexdigest() for body in set(bodies) if body}
    for body, digest in digests.items():
        if not connection.scalar(_KNOWN, {"digest": digest}):
            connection.execute(insert(environments), {"digest": digest, "body": body})
    return [digests[body] if body else None for body in bodies]


def write_deployed(connection: Connection, deployed: list[Deployed]) -> None:
    digests = write_environments(connection, [each.environment for each in deployed])
    for each, digest in zip(deployed, digests, strict=True):
        row = {"service": each.service, "revision": each.revision, "environment": digest}
        connection.execute(insert(service_environments), row)


def renew_environments(
    connection: Connection, given: list[tuple[int, dict[str, str] | None]]
) -> None:
    digests = write_environments(connection, [environment for _, environment in given])
    for (workload, _), digest in zip(given, digests, strict=True):
        its = select(workloads.c.document).where(workloads.c.id == workload).scalar_subquery()
        connection.execute(
            update(documents).where(documents.c.id == its).values(environment=digest)
        )


def read_environment(
    connection: Connection, workload: int, revision: int | None = None
) -> dict[str, str] | None:
    """A job's, or that of a service's revision."""
    query = _OF_JOB if revision is None else _OF_REVISION
    body = connection.scalar(query, {"workload": workload, "revision": revision})
    return None if body is None else dict(json.loads(body))


def forget_environments(connection: Connection) -> None:
    # Not NOT IN, which PostgreSQL does in quadratic time once the list outgrows its memory.
    job = workloads.c
    # A job that did not succeed may be rerun, so it keeps its own for as long as its story.
    has_story = select(events.c.id).where(events.c.workload == job.id).exists()
    may_run = job.state.in_(UNFINISHED) | (job.state.in_(UNSUCCESSFUL) & ~job.deleted & has_story)
    needed = select(job.id).where(job.document == documents.c.id, may_run)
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
