"""Doing a request only once, however often it is sent with the same `Idempotency-Key`."""

import json
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from hashlib import sha256
from typing import Annotated

from fastapi import Depends, Header, Request

from tidecell.messages.reasons import Reason, RefusedError
from tidecell.server.api.models import Change
from tidecell.server.batch import Batch
from tidecell.store import Answer, Store

_KEPT_FOR = 7 * 86400.0
_MEANING = "Any text of your own. For a week, the same request with it gets the first answer."


@dataclass(slots=True, frozen=True)
class Key:
    """One request's key, and a digest of what it asked."""

    user: str
    text: str
    fingerprint: str  # Of the request that came with it.

    def recall(self, store: Store, batch: Batch) -> Change | None:
        """The first answer, if there was one. Raises RefusedError if it was to another request."""
        own = (a for a in batch.commit.answers if (a.user, a.key) == (self.user, self.text))
        if not (answer := next(own, None) or store.answer(self.user, self.text)):
            return None
        if answer.fingerprint != self.fingerprint:
            message = "that Idempotency-Key was used for a different request"
            raise RefusedError(Reason("key_reused", message))
        return Change.model_validate_json(answer.body)

    def remember(self, batch: Batch, change: Change) -> None:
        """In the same commit as what the request did."""
        if not change.dry_run:
            body, until = change.model_dump_json(), batch.now + _KEPT_FOR
            batch.commit.answers.append(Answer(self.user, self.text, self.fingerprint, body, until))


# The writer reads it, for the step that the current request asks for.
KEY = ContextVar[Key | None]("idempotency key", default=None)


async def _note_key(
    request: Request,
    idempotency_key: Annotated[
        str | None, Header(min_length=1, max_length=255, description=_MEANING)
    ] = None,
) -> None:
    KEY.set(None)
    with suppress(ValueError, RecursionError):  # The route refuses what is not JSON.
        if idempotency_key:
            asked = json.dumps([request.scope["path"], await request.json()], sort_keys=True)
            fingerprint = sha256(asked.encode()).hexdigest()
            KEY.set(Key(request.scope["user"].name, idempotency_key, fingerprint))


# For a route that has the writer perform one step, whose result is a Change.
IDEMPOTENT = [Depends(_note_key)]
