"""Idempotency keys, sessions, nodes' records, a count of commits, and what `up` has applied.

Jobs can also be listed by who submitted them and when they finished, each with its use.
Notices wait in a table until they are sent.
"""

import json
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "2"
down_revision = "1"

_ROWS_AT_ONCE = 2000


def upgrade() -> None:
    op.create_table(
        "answers",
        *(sa.Column(name, sa.Text, primary_key=True) for name in ("user", "key")),
        *(sa.Column(name, sa.Text, nullable=False) for name in ("fingerprint", "body")),
        sa.Column("expires_at", sa.Double, nullable=False),
    )
    op.create_table(
        "sessions",
        sa.Column("cookie", sa.Text, primary_key=True),
        *(sa.Column(name, sa.Text, nullable=False) for name in ("key", "token")),
        sa.Column("expires_at", sa.Double, nullable=False),
    )
    op.create_table(
        "node_histories",
        sa.Column("node", sa.Text, primary_key=True),
        sa.Column("record", sa.Text, nullable=False),
    )
    op.create_table(
        "notices",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        sa.Column("time", sa.Double, nullable=False),
        *(sa.Column(name, sa.Text, nullable=False) for name in ("channel", "topic", "body")),
    )
    progress = op.create_table("progress", sa.Column("commits", sa.BigInteger, nullable=False))
    op.bulk_insert(progress, [{"commits": 0}])
    _copy_out("documents", "body", sa.Column("owner", sa.Text))
    _copy_out("workloads", "record", sa.Column("finished_at", sa.Double))
    ended = sa.text("finished_at IS NOT NULL")
    op.create_index(
        "workloads_by_end", "workloads", ["finished_at"], sqlite_where=ended, postgresql_where=ended
    )
    op.create_index("uses_by_workload", "uses", ["workload"])
    # Any job so far may have come from a file that `up` was given, and nothing says which.
    if last := op.get_bind().scalar(sa.text("SELECT max(id) FROM workloads")):
        singletons = sa.table("singletons", sa.column("name"), sa.column("body"))
        body = json.dumps({"unrecorded_through": last})
        op.bulk_insert(singletons, [{"name": "Startup", "body": body}])


def _copy_out(name: str, source: str, new: sa.Column[Any]) -> None:
    """Add a column, and fill it from the key of that name in each row's JSON."""
    op.add_column(name, new)
    table = sa.table(name, sa.column("id", sa.BigInteger), sa.column(source), sa.column(new.name))
    read = sa.select(table.c.id, table.c[source]).order_by(table.c.id).limit(_ROWS_AT_ONCE)
    write = table.update().where(table.c.id == sa.bindparam("key"))
    connection, last = op.get_bind(), 0
    while rows := connection.execute(read.where(table.c.id > last)).all():
        values = [{"key": id_, new.name: json.loads(body).get(new.name)} for id_, body in rows]
        connection.execute(write, values)
        last = rows[-1].id
