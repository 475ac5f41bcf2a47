"""Which server leads: a lease on PostgreSQL's clock, whose term fences every commit."""

from dataclasses import dataclass

import sqlalchemy as sa

from tidecell.store.database import reading, writing
from tidecell.store.errors import DeposedError
from tidecell.store.schema import lease

LEASE_LASTS = 7.0

_NOW = sa.cast(sa.func.extract("epoch", sa.func.clock_timestamp()), sa.Double)
_SESSIONS = sa.func.current_setting("application_name")
_END_WRITING_SESSIONS = sa.text("""
    SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE application_name = :sessions AND backend_xid IS NOT NULL AND pid <> pg_backend_pid()
""")


@dataclass(slots=True, frozen=True)
class Holding:
    """Who holds the lease."""

    term: int  # 0 if nobody has ever led.
    host: str
    seat: str  # What only one running server can have.
    sessions: str
    renewed_at: float | None  # None once it is given up.


class Lease:
    """The lease's row, and this server's term."""

    def __init__(self, engine: sa.Engine) -> None:
        self.term = 0  # This server's.
        self._engine = engine

    def look(self) -> tuple[Holding, bool]:
        """With whether it has run out."""
        with reading(self._engine) as connection:
            *holding, is_over = connection.execute(sa.select(lease, _is_over())).one()
        return Holding(*holding), is_over

    def take(self, seen: Holding, host: str, seat: str) -> bool:
        """Whether it was still as seen, and free."""
        is_free = _is_over() | (lease.c.seat == seat)
        is_unchanged = lease.c.term == seen.term, lease.c.renewed_at == seen.renewed_at
        # From the clock, so that terms go on rising in a database that was restored.
        term = sa.func.greatest(lease.c.term + 1, sa.cast(_NOW, sa.BigInteger))
        mine = {"term": term, "host": host, "seat": seat, "sessions": _SESSIONS, "renewed_at": _NOW}
        with writing(self._engine) as connection:
            if not connection.scalar(sa.select(sa.func.count()).where(*is_unchanged, is_free)):
                return False
            # One that froze in the middle of a commit would hold its locks for ever.
            connection.execute(_END_WRITING_SESSIONS, {"sessions": seen.sessions})
            connection.execute(sa.text("SET LOCAL lock_timeout = '1s'"))
            change = sa.update(lease).where(*is_unchanged).values(mine).returning(lease.c.term)
            taken = connection.scalar(change)
        self.term = taken or 0
        return bool(taken)

    def renew(self) -> None:
        self._stamp(_NOW)

    def give_up(self) -> None:
        self._stamp(None)

    def fence(self, connection: sa.Connection) -> None:
        """No other server can take over until this transaction has ended. Renewals go on."""
        self._lock(connection, read=True, key_share=True)

    def await_own_commits(self) -> None:
        """One whose connection broke has then been stored, or never will be."""
        with writing(self._engine) as connection:
            own = connection.scalar(sa.select(_SESSIONS))
            connection.execute(_END_WRITING_SESSIONS, {"sessions": own})
            self._lock(connection)

    def _lock(self, connection: sa.Connection, read: bool = False, key_share: bool = False) -> None:
        own = sa.select(lease.c.term).where(lease.c.term == self.term)
        if connection.scalar(own.with_for_update(read=read, key_share=key_share)) is None:
            raise DeposedError

    def _stamp(self, time: sa.ColumnElement[float] | None) -> None:
        own = sa.update(lease).where(lease.c.term == self.term)
        with writing(self._engine) as connection:
            if not connection.execute(own.values(renewed_at=time)).rowcount:
                raise DeposedError


def _is_over() -> sa.ColumnElement[bool]:
    """In either direction, or a clock that was set back would keep a dead server's lease."""
    return lease.c.renewed_at.is_(None) | (sa.func.abs(_NOW - lease.c.renewed_at) > LEASE_LASTS)
