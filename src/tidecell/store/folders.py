"""Keeping a state folder and its database together.

With any other database, a server would take all that runs from the folder for stale, and end it.
"""

from pathlib import Path

from sqlalchemy import Engine

from tidecell.specs import InputError
from tidecell.store.database import postgresql_at, sqlite_at
from tidecell.store.store import Store

SQLITE_FILE = "tidecell.db"
PAIRING_FILE = "postgresql"  # It holds the identity of the database, and not its URL.
DATABASE_FILES = SQLITE_FILE, PAIRING_FILE


def engine_for(folder: Path, url: str | None) -> Engine:
    if url and (folder / SQLITE_FILE).exists():
        raise InputError(
            f"{folder} keeps its state in SQLite. `tidecell backup` and `restore` can move it"
        )
    if not url and (folder / PAIRING_FILE).exists():
        raise InputError(
            f"{folder} keeps its state in PostgreSQL: set TIDECELL_DATABASE, or give --database"
        )
    return postgresql_at(url) if url else sqlite_at(folder / SQLITE_FILE)


def pair(folder: Path, store: Store, backend: str) -> None:
    """Raises InputError if the database is not for that folder or that back end."""
    used = store.backend(backend)
    if used != backend:
        where = "that database" if store.lease else folder
        advice = "" if store.lease else "; use another --state"
        raise InputError(f"{where} holds the state of --backend {used}{advice}")
    if not store.lease:
        return
    identity, file = store.identity(), folder / PAIRING_FILE
    if paired := file.exists() and file.read_text().strip():
        if paired != identity:
            raise InputError(f"{folder} belongs to another database; use another --state")
        return
    holding = store.lease.look()[0]
    if backend == "local" and holding.term:
        raise InputError(
            f"that database belongs to another state folder, on {holding.host}. "
            "Only on Kubernetes and Ray can a second server stand by"
        )
    file.write_text(f"{identity}\n")
