"""Keeping a state folder and its database together."""

from pathlib import Path

from sqlalchemy import Engine

from tidecell.specs import InputError
from tidecell.specs.places import beside_state
from tidecell.store import soundness
from tidecell.store.database import postgresql_at, sqlite_at
from tidecell.store.store import Store

DATABASE_FILES = soundness.SQLITE_FILE, soundness.PAIRING_FILE


def engine_for(folder: Path, url: str | None) -> Engine:
    if url and (folder / soundness.SQLITE_FILE).exists():
        raise InputError(
            f"{folder} keeps its state in SQLite. `tidecell backup` and `restore` can move it"
        )
    if not url and (folder / soundness.PAIRING_FILE).exists():
        raise InputError(
            f"{folder} keeps its state in PostgreSQL: set TIDECELL_DATABASE, or give --database"
        )
    return postgresql_at(url) if url else sqlite_at(folder / soundness.SQLITE_FILE)


def checked_engine_for(folder: Path, url: str | None) -> Engine:
    """Raises UnsoundError, with nothing changed, if a server must not start on that database."""
    if not (url or (folder / soundness.PAIRING_FILE).exists()):
        soundness.check_sqlite(folder)
    engine = engine_for(folder, url)
    if url:
        soundness.check_database(folder, engine)
    return engine


def begin_in(folder: Path, store: Store) -> None:
    """For the server that leads, before its first commit."""
    # Accounts' checkpoints are beside the folder, and outlive one that is deleted and made anew.
    store.spend_ids(soundness.highest_id_in(beside_state(folder), "checkpoint-*"))
    store.note_progress_in(folder)


def pair(folder: Path, store: Store, backend: str) -> None:
    """Raises InputError if the database is not for that folder or that back end."""
    used = store.backend(backend)
    if used != backend:
        where = "that database" if store.lease else folder
        advice = "" if store.lease else "; use another --state"
        raise InputError(f"{where} holds the state of --backend {used}{advice}")
    if not store.lease:
        return
    identity, file = store.identity(), folder / soundness.PAIRING_FILE
    if file.exists() and file.read_text().strip():
        return
    holding = store.lease.look()[0]
    if backend == "local" and holding.term:
        raise InputError(
            f"that database belongs to another state folder, on {holding.host}. "
            "Only on Kubernetes and Ray can a second server stand by"
        )
    file.write_text(f"{identity}\n")
