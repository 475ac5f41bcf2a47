"""The tables as they are today. A change here needs a new file in `migrations/versions`."""

import sqlalchemy as sa

from tidecell.messages.metering import Amounts


class Words(sa.TypeDecorator[str]):
    """Text that a request may have chosen, less the NULs and half characters that SQL refuses."""

    impl = sa.Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: sa.Dialect) -> str | None:
        return value and value.replace("\0", "\ufffd").encode(errors="replace").decode()


metadata = sa.MetaData()
_ENDED = sa.text("finished_at IS NOT NULL")

# One row, of use only in PostgreSQL. The term is its key, so that a commit can lock just that.
lease = sa.Table(
    "lease",
    metadata,
    sa.Column("term", sa.BigInteger, primary_key=True, autoincrement=False),
    *(sa.Column(name, Words, nullable=False) for name in ("host", "seat", "sessions")),
    sa.Column("renewed_at", sa.Double),
)

# The parts of the cluster's state of which there is one, as JSON.
singletons = sa.Table(
    "singletons",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("body", sa.Text, nullable=False),
)

# Submitters' environments, each kept once however many jobs share it.
environments = sa.Table(
    "environments",
    metadata,
    sa.Column("digest", sa.Text, primary_key=True),
    sa.Column("body", sa.Text, nullable=False),
)

# What was submitted, under the id of its first workload. An array is one document.
documents = sa.Table(
    "documents",
    metadata,
    sa.Column("id", sa.BigInteger, primary_key=True, autoincrement=False),
    sa.Column("kind", sa.Text, nullable=False),
    sa.Column("body", sa.Text, nullable=False),
    sa.Column("environment", sa.Text, sa.ForeignKey("environments.digest")),
    sa.Column("owner", Words),  # None is the server's own.
)

# A row is never removed, so an id is never used twice.
workloads = sa.Table(
    "workloads",
    metadata,
    sa.Column("id", sa.BigInteger, primary_key=True, autoincrement=False),
    sa.Column("document", sa.BigInteger, sa.ForeignKey("documents.id"), nullable=False),
    sa.Column("name", Words, nullable=False),
    sa.Column("array_name", Words),
    sa.Column("tenant", Words, nullable=False),
    sa.Column("state", sa.Text, nullable=False),
    sa.Column("deleted", sa.Boolean, nullable=False),
    sa.Column("record", sa.Text, nullable=False),
    sa.Column("finished_at", sa.Double),
    sa.Index("workloads_by_document", "document", "id"),
    sa.Index("workloads_by_name", "name"),
    sa.Index("workloads_by_array", "array_name"),
    sa.Index("workloads_by_state", "state", "id"),
    sa.Index("workloads_by_end", "finished_at", sqlite_where=_ENDED, postgresql_where=_ENDED),
)

events = sa.Table(
    "events",
    metadata,
    sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
    sa.Column("time", sa.Double, nullable=False),
    sa.Column("type", sa.Text, nullable=False),
    sa.Column("workload", sa.BigInteger),
    sa.Column("tenant", Words),
    sa.Column("body", sa.Text, nullable=False),
    sa.Index("events_by_workload", "workload", "id"),
    sa.Index("events_by_time", "time"),
)

# Services and functions share their ids with jobs. A row is never removed.
services = sa.Table(
    "services",
    metadata,
    sa.Column("id", sa.BigInteger, primary_key=True, autoincrement=False),
    sa.Column("finished", sa.Boolean, nullable=False),
    sa.Column("record", sa.Text, nullable=False),
)

# The environment of a service's revisions from this one on.
service_environments = sa.Table(
    "service_environments",
    metadata,
    sa.Column("service", sa.BigInteger, sa.ForeignKey("services.id"), primary_key=True),
    sa.Column("revision", sa.Integer, primary_key=True),
    sa.Column("environment", sa.Text, sa.ForeignKey("environments.digest")),
)

# Services' replicas, until they have exited.
members = sa.Table(
    "members",
    metadata,
    sa.Column("id", sa.BigInteger, primary_key=True, autoincrement=False),
    sa.Column("record", sa.Text, nullable=False),
)

gauges = sa.Table(
    "gauges",
    metadata,
    sa.Column("service", sa.BigInteger, primary_key=True),
    sa.Column("time", sa.Double, primary_key=True),
    *(sa.Column(name, sa.Double) for name in ("load", "forecast", "capacity", "p99")),
    *(sa.Column(name, sa.BigInteger) for name in ("wanted", "booked", "running", "ready")),
)

# What bills are made of. No row is ever removed.
uses = sa.Table(
    "uses",
    metadata,
    sa.Column("kind", sa.Text, primary_key=True),
    sa.Column("attempt", sa.Text, primary_key=True),
    sa.Column("start", sa.BigInteger, primary_key=True),  # In milliseconds, as are the next two.
    sa.Column("end", sa.BigInteger),
    sa.Column("credited_at", sa.BigInteger),
    sa.Column("workload", sa.BigInteger, nullable=False),
    *(
        sa.Column(name, Words, nullable=False)
        for name in ("name", "tenant", "priority", "gpu_model", "loses")
    ),
    sa.Column("on_loan", sa.Boolean, nullable=False),
    *(sa.Column(name, sa.Double, nullable=False) for name in Amounts._fields),
    sa.Index("uses_by_end", "kind", "end", "start"),
    sa.Index("uses_by_workload", "workload"),
)

# The sums of `uses` for each day that is over, so that a bill need not read them all.
days = sa.Table(
    "days",
    metadata,
    sa.Column("day", sa.BigInteger, primary_key=True),  # Its first millisecond.
    *(
        sa.Column(name, Words, primary_key=True)
        for name in ("kind", "tenant", "priority", "gpu_model")
    ),
    sa.Column("on_loan", sa.Boolean, primary_key=True),
    *(sa.Column(name, sa.Double, nullable=False) for name in ("span", *Amounts._fields)),
)

marks = sa.Table(
    "marks",
    metadata,
    sa.Column("time", sa.Double, nullable=False),
    *(sa.Column(name, Words, nullable=False) for name in ("kind", "tenant", "priority")),
    sa.Column("value", sa.Double, nullable=False),
    sa.Index("marks_by_time", "kind", "time"),
)

audit = sa.Table(
    "audit",
    metadata,
    sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
    sa.Column("time", sa.Double, nullable=False),
    *(sa.Column(name, Words, nullable=False) for name in ("user", "action", "target", "detail")),
)

# What a request with an idempotency key was answered, so that it is done only once.
answers = sa.Table(
    "answers",
    metadata,
    *(sa.Column(name, Words, primary_key=True) for name in ("user", "key")),
    *(sa.Column(name, sa.Text, nullable=False) for name in ("fingerprint", "body")),
    sa.Column("expires_at", sa.Double, nullable=False),
)

sessions = sa.Table(
    "sessions",
    metadata,
    sa.Column("cookie", sa.Text, primary_key=True),
    *(sa.Column(name, sa.Text, nullable=False) for name in ("key", "token")),
    sa.Column("expires_at", sa.Double, nullable=False),
)

node_histories = sa.Table(
    "node_histories",
    metadata,
    sa.Column("node", sa.Text, primary_key=True),
    sa.Column("record", sa.Text, nullable=False),
)

# The decisions that a channel has yet to be told of. Those of one topic are told in one line.
notices = sa.Table(
    "notices",
    metadata,
    sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
    sa.Column("time", sa.Double, nullable=False),
    *(sa.Column(name, sa.Text, nullable=False) for name in ("channel", "topic", "body")),
)

# One row, whose count only ever rises.
progress = sa.Table("progress", metadata, sa.Column("commits", sa.BigInteger, nullable=False))
