"""The rows of the console's sessions."""

from dataclasses import asdict

from sqlalchemy import Connection, select

from tidecell.store.commits import Session
from tidecell.store.rows import replace_rows
from tidecell.store.schema import sessions


def write_sessions(connection: Connection, begun: list[Session], ended: list[str]) -> None:
    keys = [{"cookie": cookie} for cookie in ended]
    replace_rows(connection, sessions, keys, [asdict(each) for each in begun])


def read_sessions(connection: Connection) -> list[Session]:
    """The oldest first."""
    rows = connection.execute(select(sessions).order_by(sessions.c.expires_at))
    return [Session(*row) for row in rows]
