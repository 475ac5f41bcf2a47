"""The first schema."""

import sqlalchemy as sa
from alembic import op

revision = "1"
down_revision = None


def upgrade() -> None:
    lease = op.create_table(
        "lease",
        sa.Column("term", sa.BigInteger, primary_key=True, autoincrement=False),
        *(sa.Column(name, sa.Text, nullable=False) for name in ("host", "seat", "sessions")),
        sa.Column("renewed_at", sa.Double),
    )
    op.bulk_insert(lease, [{"term": 0, "host": "", "seat": "", "sessions": ""}])
    for table, key in (("singletons", "name"), ("environments", "digest")):
        op.create_table(
            table,
            sa.Column(key, sa.Text, primary_key=True),
            sa.Column("body", sa.Text, nullable=False),
        )
    op.create_table(
        "documents",
        sa.Column("id", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("kind", sa.Text, nullable=False),
        sa.Column("body", sa.Text, nullable=False),
        sa.Column("environment", sa.Text, sa.ForeignKey("environments.digest")),
    )
    op.create_table(
        "workloads",
        sa.Column("id", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("document", sa.BigInteger, sa.ForeignKey("documents.id"), nullable=False),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("array_name", sa.Text),
        sa.Column("tenant", sa.Text, nullable=False),
        sa.Column("state", sa.Text, nullable=False),
        sa.Column("deleted", sa.Boolean, nullable=False),
        sa.Column("record", sa.Text, nullable=False),
    )
    op.create_index("workloads_by_document", "workloads", ["document", "id"])
    op.create_index("workloads_by_name", "workloads", ["name"])
    op.create_index("workloads_by_array", "workloads", ["array_name"])
    op.create_index("workloads_by_state", "workloads", ["state", "id"])
    op.create_table(
        "events",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        sa.Column("time", sa.Double, nullable=False),
        sa.Column("type", sa.Text, nullable=False),
        sa.Column("workload", sa.BigInteger),
        sa.Column("tenant", sa.Text),
        sa.Column("body", sa.Text, nullable=False),
    )
    op.create_index("events_by_workload", "events", ["workload", "id"])
    op.create_index("events_by_time", "events", ["time"])
    op.create_table(
        "services",
        sa.Column("id", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("finished", sa.Boolean, nullable=False),
        sa.Column("record", sa.Text, nullable=False),
    )
    op.create_table(
        "service_environments",
        sa.Column("service", sa.BigInteger, sa.ForeignKey("services.id"), primary_key=True),
        sa.Column("revision", sa.Integer, primary_key=True),
        sa.Column("environment", sa.Text, sa.ForeignKey("environments.digest")),
    )
    op.create_table(
        "members",
        sa.Column("id", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("record", sa.Text, nullable=False),
    )
    op.create_table(
        "gauges",
        sa.Column("service", sa.BigInteger, primary_key=True),
        sa.Column("time", sa.Double, primary_key=True),
        *(sa.Column(name, sa.Double) for name in ("load", "forecast", "capacity", "p99")),
        *(sa.Column(name, sa.BigInteger) for name in ("wanted", "booked", "running", "ready")),
    )
    words = ("name", "tenant", "priority", "gpu_model", "loses")
    amounts = ("gpu", "gpu_memory", "cpu", "memory", "image", "dataset_cache", "traffic")
    op.create_table(
        "uses",
        sa.Column("kind", sa.Text, primary_key=True),
        sa.Column("attempt", sa.Text, primary_key=True),
        sa.Column("start", sa.BigInteger, primary_key=True),
        sa.Column("end", sa.BigInteger),
        sa.Column("credited_at", sa.BigInteger),
        sa.Column("workload", sa.BigInteger, nullable=False),
        *(sa.Column(name, sa.Text, nullable=False) for name in words),
        sa.Column("on_loan", sa.Boolean, nullable=False),
        *(sa.Column(name, sa.Double, nullable=False) for name in amounts),
    )
    op.create_index("uses_by_end", "uses", ["kind", "end", "start"])
    op.create_table(
        "days",
        sa.Column("day", sa.BigInteger, primary_key=True),
        *(
            sa.Column(name, sa.Text, primary_key=True)
            for name in ("kind", "tenant", "priority", "gpu_model")
        ),
        sa.Column("on_loan", sa.Boolean, primary_key=True),
        *(sa.Column(name, sa.Double, nullable=False) for name in ("span", *amounts)),
    )
    op.create_table(
        "marks",
        sa.Column("time", sa.Double, nullable=False),
        *(sa.Column(name, sa.Text, nullable=False) for name in ("kind", "tenant", "priority")),
        sa.Column("value", sa.Double, nullable=False),
    )
    op.create_index("marks_by_time", "marks", ["kind", "time"])
    op.create_table(
        "audit",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        sa.Column("time", sa.Double, nullable=False),
        *(
            sa.Column(name, sa.Text, nullable=False)
            for name in ("user", "action", "target", "detail")
        ),
    )
