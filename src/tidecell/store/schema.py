"""The tables as they are today. A change here needs a new file in `migrations/versions`."""

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Dialect,
    Double,
    ForeignKey,
    Index,
    Integer,
    MetaData,
    Table,
    Text,
    TypeDecorator,
)

from tidecell.messages.metering import Amounts


class Words(TypeDecorator[str]):
    """Text that a request may have chosen, less the NULs and half characters that SQL refuses."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Dialect) -> str | None:
        return value and value.replace("\0", "\ufffd").encode(errors="replace").decode()


metadata = MetaData()

# One row, of use only in PostgreSQL. The term is its key, so that a commit can lock just that.
lease = Table(
    "lease",
    metadata,
    Column("term", BigInteger, primary_key=True, autoincrement=False),
    *(Column(name, Words, nullable=False) for name in ("host", "seat", "sessions")),
    Column("renewed_at", Double),
)

# The parts of the cluster's state of which there is one, as JSON.
singletons = Table(
    "singletons",
    metadata,
    Column("name", Text, primary_key=True),
    Column("body", Text, nullable=False),
)

# Submitters' environments, each kept once however many jobs share it.
environments = Table(
    "environments",
    metadata,
    Column("digest", Text, primary_key=True),
    Column("body", Text, nullable=False),
)

# What was submitted, under the id of its first workload. An array is one document.
documents = Table(
    "documents",
    metadata,
    Column("id", BigInteger, primary_key=True, autoincrement=False),
    Column("kind", Text, nullable=False),
    Column("body", Text, nullable=False),
    Column("environment", Text, ForeignKey("environments.digest")),
)

# A row is never removed, so an id is never used twice.
workloads = Table(
    "workloads",
    metadata,
    Column("id", BigInteger, primary_key=True, autoincrement=False),
    Column("document", BigInteger, ForeignKey("documents.id"), nullable=False),
    Column("name", Words, nullable=False),
    Column("array_name", Words),
    Column("tenant", Words, nullable=False),
    Column("state", Text, nullable=False),
    Column("deleted", Boolean, nullable=False),
    Column("record", Text, nullable=False),
    Index("workloads_by_document", "document", "id"),
    Index("workloads_by_name", "name"),
    Index("workloads_by_array", "array_name"),
    Index("workloads_by_state", "state", "id"),
)

events = Table(
    "events",
    metadata,
    Column("id", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    Column("time", Double, nullable=False),
    Column("type", Text, nullable=False),
    Column("workload", BigInteger),
    Column("tenant", Words),
    Column("body", Text, nullable=False),
    Index("events_by_workload", "workload", "id"),
    Index("events_by_time", "time"),
)

# Services and functions share their ids with jobs. A row is never removed.
services = Table(
    "services",
    metadata,
    Column("id", BigInteger, primary_key=True, autoincrement=False),
    Column("finished", Boolean, nullable=False),
    Column("record", Text, nullable=False),
)

# The environment of a service's revisions from this one on.
service_environments = Table(
    "service_environments",
    metadata,
    Column("service", BigInteger, ForeignKey("services.id"), primary_key=True),
    Column("revision", Integer, primary_key=True),
    Column("environment", Text, ForeignKey("environments.digest")),
)

# Services' replicas, until they have exited.
members = Table(
    "members",
    metadata,
    Column("id", BigInteger, primary_key=True, autoincrement=False),
    Column("record", Text, nullable=False),
)

gauges = Table(
    "gauges",
    metadata,
    Column("service", BigInteger, primary_key=True),
    Column("time", Double, primary_key=True),
    *(Column(name, Double) for name in ("load", "forecast", "capacity", "p99")),
    *(Column(name, BigInteger) for name in ("wanted", "booked", "running", "ready")),
)

# What bills are made of. No row is ever removed.
uses = Table(
    "uses",
    metadata,
    Column("kind", Text, primary_key=True),
    Column("attempt", Text, primary_key=True),
    Column("start", BigInteger, primary_key=True),  # In milliseconds, as are the next two.
    Column("end", BigInteger),
    Column("credited_at", BigInteger),
    Column("workload", BigInteger, nullable=False),
    *(
        Column(name, Words, nullable=False)
        for name in ("name", "tenant", "priority", "gpu_model", "loses")
    ),
    Column("on_loan", Boolean, nullable=False),
    *(Column(name, Double, nullable=False) for name in Amounts._fields),
    Index("uses_by_end", "kind", "end", "start"),
)

# The sums of `uses` for each day that is over, so that a bill need not read them all.
days = Table(
    "days",
    metadata,
    Column("day", BigInteger, primary_key=True),  # Its first millisecond.
    *(
        Column(name, Words, primary_key=True)
        for name in ("kind", "tenant", "priority", "gpu_model")
    ),
    Column("on_loan", Boolean, primary_key=True),
    *(Column(name, Double, nullable=False) for name in ("span", *Amounts._fields)),
)

marks = Table(
    "marks",
    metadata,
    Column("time", Double, nullable=False),
    *(Column(name, Words, nullable=False) for name in ("kind", "tenant", "priority")),
    Column("value", Double, nullable=False),
    Index("marks_by_time", "kind", "time"),
)

audit = Table(
    "audit",
    metadata,
    Column("id", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    Column("time", Double, nullable=False),
    *(Column(name, Words, nullable=False) for name in ("user", "action", "target", "detail")),
)

# What a request with an idempotency key was answered, so that it is done only once.
answers = Table(
    "answers",
    metadata,
    *(Column(name, Words, primary_key=True) for name in ("user", "key")),
    *(Column(name, Text, nullable=False) for name in ("fingerprint", "body")),
    Column("expires_at", Double, nullable=False),
)

sessions = Table(
    "sessions",
    metadata,
    Column("cookie", Text, primary_key=True),
    *(Column(name, Text, nullable=False) for name in ("key", "token")),
    Column("expires_at", Double, nullable=False),
)

# One row, whose count only ever rises.
progress = Table("progress", metadata, Column("commits", BigInteger, nullable=False))
