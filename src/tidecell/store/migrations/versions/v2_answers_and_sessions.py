"""Idempotency keys, sessions, nodes' records, a count of commits, and what `up` has applied."""

import json

import sqlalchemy as sa
from alembic import op

revision = "2"
down_revision = "1"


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
    progress = op.create_table("progress", sa.Column("commits", sa.BigInteger, nullable=False))
    op.bulk_insert(progress, [{"commits": 0}])
    # Any job so far may have come from a file that `up` was given, and nothing says which.
    if last := op.get_bind().scalar(sa.text("SELECT max(id) FROM workloads")):
        singletons = sa.table("singletons", sa.column("name"), sa.column("body"))
        body = json.dumps({"unrecorded_through": last})
        op.bulk_insert(singletons, [{"name": "Startup", "body": body}])
