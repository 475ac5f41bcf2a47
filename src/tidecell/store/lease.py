"""Which server leads: a lease on PostgreSQL's clock, whose term fences every commit."""

from dataclasses import dataclass

from sqlalchemy import (
    BigInteger,
    ColumnElement,
    Connection,
    Double,
    Engine,
    cast,
    func,
    select,
    text,
    update,
)

from tidecell.store.database import reading, writing
from tidecell.store.errors import DeposedError
from tidecell.store.schema import lease

LEASE_LASTS = 7.0

_NOW = cast(func.extract("epoch", func.clock_timestamp()), Double)
_SESSIONS = func.current_setting("application_name")
_END_WRITING_SESSIONS = text("""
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

    def __init__(self, engine: Engine) -> None:
        self.term = 0  # This server's.
        self._engine = engine

    def look(self) -> tuple[Holding, bool]:
        """With whether it has run out."""
        with reading(self._engine) as connection:
            *holding, is_over = connection.execute(select(lease, _is_over())).one()
        return Holding(*holding), is_over

    def take(self, seen: Holding, host: str, seat: str) -> bool:
        """Whether it was still as seen, and free."""
        is_free = _is_over() | (lease.c.seat == seat)
        is_unchanged = lease.c.term == seen.term, lease.c.renewed_at == seen.renewed_at
        # From the clock, so that terms go on rising in a database that was restored.
        term = func.greatest(lease.c.term + 1, cast(_NOW, BigInteger))
        mine = {"term": term, "host": host, "seat": seat, "sessions": _SESSIONS, "renewed_at": _NOW}
        with writing(self._engine) as connection:
            if not connection.scalar(select(func.count()).where(*is_unchanged, is_free)):
                return False
            # One that froze in the middle of a commit would hold its locks for ever.
            connection.execute(_END_WRITING_SESSIONS, {"sessions": seen.sessions})
            connection.execute(text("SET LOCAL lock_timeout = '1s'"))
            change = update(lease).where(*is_unchanged).values(mine).returning(lease.c.term)
            taken = connection.scalar(change)
        self.term = taken or 0
        return bool(taken)

    def renew(self) -> None:
        self._stamp(_NOW)

    def give_up(self) -> None:
        self._stamp(None)

    def fence(self, connection: Connection) -> None:
        """No other server can take over until this transaction has ended. Renewals go on."""
        self._lock(connection, read=True, key_share=True)

    def await_own_commits(self) -> None:
        """One whose connection broke has then been stored, or never will be."""
        with writing(self._engine) as connection:
            own = connection.scalar(select(_SESSIONS))
            connection.execute(_END_WRITING_SESSIONS, {"sessions": own})
            self._lock(connection)

    def _lock(self, connection: Connection, read: bool = False, key_share: bool = False) -> None:
        own = select(lease.c.term).where(lease.c.term == self.term)
        if connection.scalar(own.with_for_update(read=read, key_share=key_share)) is None:
            raise DeposedError

    def _stamp(self, time: ColumnElement[float] | None) -> None:
        own = update(lease).where(lease.c.term == self.term)
        with writing(self._engine) as connection:
            if not connection.execute(own.values(renewed_at=time)).rowcount:
                raise DeposedError


def _is_over() -> ColumnElement[bool]:
    """In either direction, or a clock that was set back would keep a dead server's lease."""
    return lease.c.renewed_at.is_(None) | (func.abs(_NOW - lease.c.renewed_at) > LEASE_LASTS)
