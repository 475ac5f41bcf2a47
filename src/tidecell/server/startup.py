"""Applying the files that `up` was given. A restart or a takeover applies only what has changed.

Applying the rest again would run finished jobs a second time, and undo whatever users have
changed, deleted or refused since.
"""

import asyncio
import json
import logging
import os
import socket
from collections import defaultdict
from dataclasses import replace
from hashlib import sha256
from pathlib import Path

from tidecell.backends.environment import inheritable
from tidecell.client.folders import uploaded
from tidecell.messages.access import OWNER
from tidecell.messages.states import State
from tidecell.server.api import changes
from tidecell.server.api.models import Change
from tidecell.server.auth.audit import ACTOR
from tidecell.server.batch import Batch
from tidecell.server.writer import Writer
from tidecell.specs import AnyDocument, Function, Job, Nodes, Profile, Runnable, Service
from tidecell.specs.files import Documents
from tidecell.specs.inheritance import own_environment
from tidecell.specs.quantities import plural
from tidecell.store import Applied, JobFilter, Startup, Store

_log = logging.getLogger(__name__)


class StartupFiles:
    """Those files, and the jobs that they submitted."""

    def __init__(self, documents: Documents, folder: Path, writer: Writer) -> None:
        self._documents = documents
        self._folder = folder
        self._writer = writer
        self._left_alone: list[int] = []  # The first id of each job or array.

    async def apply(self, tears_down: bool) -> None:
        """Raises InputError if they are refused."""
        writer, items = self._writer, self._documents.items
        stored, notes = writer.store.startup(), notes_of(self._documents, self._folder)
        kept = {
            key: replace(note, job=old.job)
            for key, note in notes.items()
            if (old := stored.applied.get(key)) and is_unchanged(old, note)
        }
        # A server that tore everything down left its jobs behind, and they are meant to run again.
        unrecorded = [each for each in items if _key(each) not in stored.applied]
        for each in unrecorded if stored.unrecorded_through and not tears_down else ():
            if id_ := _submitted_as(each, writer.store, stored.unrecorded_through):
                kept[_key(each)] = replace(notes[_key(each)], job=id_)
        for record in writer.core.services():
            # Applying it would try a version that was rolled back again.
            if record.rolled_back and record.document in unrecorded:
                kept[_key(record.document)] = notes[_key(record.document)]
        _retry_dependents(self._documents.jobs, kept, writer.store)

        fresh = [each for each in items if _key(each) not in kept]
        await self._apply(fresh, stored, notes | kept)
        self._left_alone = [note.job for note in kept.values() if note.job]
        if kept:
            _log.info(
                "left alone %s that `up` has applied before; `tidecell apply` applies a file anew",
                plural(len(items) - len(fresh), "document"),
            )

    def count_failed(self) -> int:
        """Of the jobs that were left alone, those that have failed so far."""
        wanted = (JobFilter(document=id_, states=[State.FAILED]) for id_ in self._left_alone)
        return sum(len(self._writer.store.jobs(each)) for each in wanted)

    async def _apply(
        self, fresh: list[AnyDocument], stored: Startup, notes: dict[str, Applied]
    ) -> None:
        writer = self._writer
        if archives := writer.backend.archives:
            fresh = await asyncio.to_thread(uploaded, fresh, archives.put)
        environment = inheritable(own_environment()) | {"TIDECELL_STATE": str(self._folder)}
        apply = changes.applying(writer, fresh, environment)

        def step(batch: Batch) -> Change:
            change = apply(batch)
            for each in change.documents:
                if each.kind == "Job":
                    notes[f"Job {each.tenant} {each.name}"].job = each.id
            if (applied := stored.applied | notes) != stored.applied:
                batch.commit.startup = replace(stored, applied=applied)
            return change

        acting = ACTOR.set((OWNER.name, "up", ""))
        try:
            await changes.completed(writer, step)
        finally:
            ACTOR.reset(acting)


def notes_of(documents: Documents, folder: Path) -> dict[str, Applied]:
    """What is stored of each document. Its workdir's contents are no part of that."""
    items, server = documents.items, f"{socket.gethostname()} {folder}"
    profiles = {each.name: each for each in items if isinstance(each, Profile)}
    groups: dict[str, list[AnyDocument]] = defaultdict(list)
    for each in items:
        groups[_key(each)].append(each)
    notes = {}
    for key, group in groups.items():
        first = group[0]
        if isinstance(first, Service | Function) and first.profile in profiles:
            group.append(profiles[first.profile])
        note = notes[key] = Applied(_digest(group), server)
        if isinstance(first, Runnable) and first.workdir:
            origin = documents.origins.get((first.kind, first.name), "")
            beside = Path(origin.rpartition(":")[0]).parent.resolve()
            note.workdir = note.relative_workdir = _hashed(first.workdir)
            if not first.has_image:
                note.relative_workdir = _hashed(os.path.relpath(first.workdir, beside))
    return notes


def _key(document: AnyDocument) -> str:
    # Host lists may overlap, and then their order counts. So they are applied all or none.
    name = "" if isinstance(document, Nodes) else document.name
    return f"{document.kind} {getattr(document, 'tenant', '')} {name}"


def _digest(documents: list[AnyDocument]) -> str:
    written = [
        each.model_dump(mode="json", exclude_unset=True, exclude={"workdir", "folder"})
        for each in documents
    ]
    return _hashed(json.dumps(written, sort_keys=True))


def _hashed(text: str) -> str:
    return sha256(os.fsencode(text)).hexdigest()[:32]


def is_unchanged(old: Applied, new: Applied) -> bool:
    is_elsewhere = old.server != new.server and old.relative_workdir == new.relative_workdir
    return old.digest == new.digest and (old.workdir == new.workdir or is_elsewhere)


def _submitted_as(document: AnyDocument, store: Store, through: int) -> int | None:
    """The first id of the latest job, up to that id, that says all that the document does."""
    if not isinstance(document, Job):
        return None
    written = document.model_dump(exclude_unset=True)
    earlier = store.documents_named(document.tenant, document.name, through)
    return max((i for i, job in earlier.items() if _says(job.model_dump(), written)), default=None)


def _says(stored: object, written: object) -> bool:
    """A stored job also has what its profile and the back end filled in."""
    if isinstance(stored, dict) and isinstance(written, dict):
        return all(key in stored and _says(stored[key], value) for key, value in written.items())
    return stored == written


def _retry_dependents(jobs: list[Job], kept: dict[str, Applied], store: Store) -> None:
    """A job that never ran because one before it failed is submitted again when that one is."""
    after: dict[str, list[Job]] = defaultdict(list)
    for job in jobs:
        for _, reference in job.dependencies:
            after[reference.rpartition("/")[2]].append(job)
    anew = [job for job in jobs if _key(job) not in kept]
    while anew:
        for job in after.pop(anew.pop().name, ()):
            note = kept.get(_key(job))
            records = store.jobs(JobFilter(document=note.job)) if note and note.job else []
            if records and all(r.reason and r.reason.code == "dependency_failed" for r in records):
                del kept[_key(job)]
                anew.append(job)
