"""What outlives the server: SQL, and the migrations of its schema."""

from tidecell.store.commits import ClockSetting, Commit, Deployed, Discovery, Submitted
from tidecell.store.database import postgresql_at, sqlite_at
from tidecell.store.errors import DeposedError, StoreError
from tidecell.store.jobs import JobFilter
from tidecell.store.rows import UNFINISHED
from tidecell.store.store import Store

__all__ = [
    "UNFINISHED",
    "ClockSetting",
    "Commit",
    "Deployed",
    "DeposedError",
    "Discovery",
    "JobFilter",
    "Store",
    "StoreError",
    "Submitted",
    "postgresql_at",
    "sqlite_at",
]
