"""Keeping the configuration true to the platform's sources, such as ConfigMaps.

All the sources are applied together or not at all, since a guarantee in one may need room that
another gives up. A document that leaves its source is deleted. The documents of a source that is
itself deleted stay in force, so that an uninstall or a pruning by mistake loses nothing.
"""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace

from tidecell.backends.sources import Source, Sources
from tidecell.messages.access import OWNER
from tidecell.messages.governance import Managed
from tidecell.messages.mentions import with_names
from tidecell.messages.reasons import Reason
from tidecell.server.api import changes
from tidecell.server.api.models import Change
from tidecell.server.auth.audit import ACTOR
from tidecell.server.batch import Batch
from tidecell.server.writer import UnavailableError, Writer
from tidecell.specs import Configuration, Declaration, InputError, Tenant
from tidecell.specs.files import Documents, parse_documents
from tidecell.specs.quantities import plural
from tidecell.specs.reading.yaml_data import parse_yaml

_LOOK_EVERY = 1.0  # After a refusal, for a change of hardware or of other documents.
_TRY_AGAIN = 30.0  # The work that was in the way may have ended.


@dataclass(slots=True)
class _Reading:
    sources: list[Source]
    documents: Documents = field(default_factory=Documents)
    managed: list[Managed] = field(default_factory=list)
    fault: str = ""  # If some file cannot be read.


class ManagedConfiguration:
    """Applies the sources as they change, and reports each refusal on them."""

    def __init__(self, sources: Sources, writer: Writer) -> None:
        self._sources = sources
        self._writer = writer
        self._reading: _Reading | None = None
        self._is_settled = False
        self._tried: tuple[Configuration | None, float] = None, 0.0

    async def run(self) -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(None if self._is_settled else _LOOK_EVERY):
                    await self._sources.changed.wait()
            with suppress(UnavailableError):
                await self.sync()

    async def sync(self) -> None:
        """Apply the sources, if they have changed or a refusal may no longer hold."""
        writer = self._writer
        if self._sources.changed.is_set() or not self._reading:
            self._sources.changed.clear()
            self._reading = await asyncio.to_thread(_read, self._sources.read())
            self._is_settled, self._tried = False, (None, 0.0)
        reading, (tried_on, tried_at) = self._reading, self._tried
        is_futile = tried_on is writer.core.configuration
        if self._is_settled or (is_futile and time.monotonic() < tried_at + _TRY_AGAIN):
            return
        configuration = writer.core.configuration
        await writer.perform(lambda batch: _release(batch, reading.sources))
        fault = reading.fault or await self._apply(reading)
        if fault:
            await writer.perform(lambda batch: _note_refusal(batch, fault))
        self._is_settled, self._tried = (
            not fault or bool(reading.fault),
            (configuration, time.monotonic()),
        )
        self._sources.hold_back(self._unknown_namespaces(reading))
        for source in reading.sources:
            count = sum(each.uid == source.uid for each in reading.managed)
            message = fault or f"{plural(count, 'document')} in force"
            self._sources.report(source, not fault, message)

    async def _apply(self, reading: _Reading) -> str:
        """Why it was refused, if it was."""

        def step(batch: Batch) -> Change:
            wanted = {(each.kind, each.name) for each in reading.managed}
            before = [(each.kind, each.name) for each in batch.governance.managed or ()]
            removed = [each for each in before if each not in wanted]
            change = changes.replace_declarations(
                self._writer, batch, reading.documents.declarations, removed
            )
            governance = replace(batch.governance, managed=reading.managed, refusal="")
            if governance != batch.governance:
                batch.governance = governance
            return change

        titles = ", ".join(each.title for each in reading.sources)
        acting = ACTOR.set((OWNER.name, "sync", titles[:1000]))
        try:
            await self._writer.perform(step, leads=True)
        except InputError as error:
            return with_names(str(reading.documents.locate(error)))
        finally:
            ACTOR.reset(acting)
        return ""

    def _unknown_namespaces(self, reading: _Reading) -> set[str] | None:
        """Until some reading has been accepted, there is no last good one to give pods a tenant."""
        if self._writer.governance.managed is not None:
            return set()
        tenants = (each for each in reading.documents.items if isinstance(each, Tenant))
        return None if reading.fault else {name for each in tenants for name in each.namespaces}


def _read(sources: list[Source]) -> _Reading:
    reading = _Reading(sources)
    try:
        for source in sources:
            for name, text in source.files.items():
                if parse_yaml(text, name):  # A file may be emptied of its documents.
                    _add(reading, source, parse_documents(text, name))
    except InputError as error:
        reading.fault = str(error)
    return reading


def _add(reading: _Reading, source: Source, documents: Documents) -> None:
    for each in documents.items:
        subject = each.kind, each.name
        where = documents.origins[subject]
        if not isinstance(each, Declaration):
            raise InputError(f"{where}: a {each.kind} is no configuration; use `tidecell apply`")
        if first := reading.documents.origins.get(subject):
            also = f", also at {first}" * (first != where)
            raise InputError(f"{where}: {each.kind} {each.name!r} is declared twice{also}")
        reading.documents.items.append(each)
        reading.documents.origins[subject] = where
        reading.managed.append(Managed(each.kind, each.name, source.title, source.uid))


def _release(batch: Batch, sources: list[Source]) -> None:
    uids, managed = {each.uid for each in sources}, batch.governance.managed or []
    for title in sorted({each.source for each in managed if each.uid not in uids}):
        message = f"{title} was deleted. Its documents stay, and `tidecell delete` removes them"
        batch.alert(Reason("configuration_released", message))
    if (kept := [each for each in managed if each.uid in uids]) != managed:
        batch.governance = replace(batch.governance, managed=kept)


def _note_refusal(batch: Batch, fault: str) -> None:
    if fault != batch.governance.refusal:
        batch.governance = replace(batch.governance, refusal=fault)
        message = f"the cluster's configuration was refused, and the last one stays: {fault}"
        batch.alert(Reason("configuration_refused", message))
