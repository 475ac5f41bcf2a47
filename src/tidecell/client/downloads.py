"""Fetching what a job wrote."""

import os
import tarfile
from dataclasses import asdict
from pathlib import Path, PurePosixPath
from typing import Any

from tidecell.client.connection import Connection
from tidecell.client.errors import ServerError
from tidecell.specs import InputError
from tidecell.transfer.unpacking import Unpacked, refuse_link, unpack

Data = dict[str, Any]


def download(server: Connection, jobs: list[Data], destination: str, **query: Any) -> Data:
    """`query` is the route's. Each job of an array gets a folder of its name."""
    if not destination:
        raise InputError("the destination is empty")
    # The user named it, so a link in it is followed.
    place, name = Path(os.path.realpath(destination)), PurePosixPath(query["path"]).name
    name = "" if name == ".." else name
    if len(jobs) == 1:
        place /= name if place.is_dir() or destination.endswith("/") else ""
        return {"path": str(place), **asdict(_fetch(server, jobs[0], place, query))}
    total = Unpacked()
    for job in jobs:
        try:
            refuse_link(place / job["name"])
            done = _fetch(server, job, place / job["name"] / name, query)
        except InputError as error:
            total.missing.append(str(error))
            continue
        total.files, total.bytes = total.files + done.files, total.bytes + done.bytes
        total.missing += (f"{job['name']}: {each}" for each in done.missing)
        total.notes += (f"{job['name']}: {each}" for each in done.notes)
    if total.missing and not total.files:
        raise InputError(total.missing[0])
    return {"path": str(place), **asdict(total)}


def _fetch(server: Connection, job: Data, target: Path, query: Data) -> Unpacked:
    with server.stream(f"/jobs/{job['id']}/files", **query) as chunks:
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            return unpack(chunks, target)
        except OSError as error:
            raise InputError(f"cannot write {error.filename}: {error.strerror}") from None
        except tarfile.TarError as error:
            raise ServerError(f"the server sent a damaged archive: {error}") from None
