"""What outlives the server: SQL, and the migrations of its schema."""

from tidecell.store.commits import (
    Answer,
    Applied,
    Backlog,
    ClockSetting,
    Commit,
    Deployed,
    Discovery,
    Owed,
    Session,
    Startup,
    Submitted,
)
from tidecell.store.database import postgresql_at, sqlite_at
from tidecell.store.errors import DamagedError, DeposedError, StoreError
from tidecell.store.jobs import JobFilter
from tidecell.store.rows import UNFINISHED, UNSUCCESSFUL
from tidecell.store.store import Store

__all__ = [
    "UNFINISHED",
    "UNSUCCESSFUL",
    "Answer",
    "Applied",
    "Backlog",
    "ClockSetting",
    "Commit",
    "DamagedError",
    "Deployed",
    "DeposedError",
    "Discovery",
    "JobFilter",
    "Owed",
    "Session",
    "Startup",
    "Store",
    "StoreError",
    "Submitted",
    "postgresql_at",
    "sqlite_at",
]
