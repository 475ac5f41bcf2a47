"""What outlives the server: SQL, and the migrations of its schema."""

from tidecell.store.commits import (
    Answer,
    Applied,
    ClockSetting,
    Commit,
    Deployed,
    Discovery,
    Session,
    Startup,
    Submitted,
)
from tidecell.store.database import postgresql_at, sqlite_at
from tidecell.store.errors import DamagedError, DeposedError, StoreError
from tidecell.store.jobs import JobFilter
from tidecell.store.rows import UNFINISHED
from tidecell.store.store import Store

__all__ = [
    "UNFINISHED",
    "Answer",
    "Applied",
    "ClockSetting",
    "Commit",
    "DamagedError",
    "Deployed",
    "DeposedError",
    "Discovery",
    "JobFilter",
    "Session",
    "Startup",
    "Store",
    "StoreError",
    "Submitted",
    "postgresql_at",
    "sqlite_at",
]
