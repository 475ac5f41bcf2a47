"""Running only a few costly requests at once, so that a flood of them delays only its sender."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from tidecell.messages.reasons import QueueFullError, Reason

MOST_WAITING = 100  # Of one user's requests, in one lane.
# Others need several turns of the event loop, so a rest as long as one request follows it.
_LONGEST_REST = 0.03


class Lane:
    """Requests of one kind. Each user has one at a time in it, so users take turns."""

    def __init__(self, width: int) -> None:
        self._room = asyncio.Semaphore(width)
        self._locks: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._requests = Counter[str]()
        self._rest = 0.0

    @asynccontextmanager
    async def turn(self, user: str) -> AsyncIterator[None]:
        """Raises QueueFullError if too many of the user's requests wait already."""
        if (ahead := self._requests[user]) > MOST_WAITING:
            message = f"{MOST_WAITING} requests like this one of {user}'s are waiting already"
            raise QueueFullError(Reason("queue_full", message, {"requests": MOST_WAITING}))
        self._requests[user] += 1
        try:
            async with self._locks[user], self._room:
                await asyncio.sleep(self._rest if ahead else 0)
                began = time.monotonic()
                yield
                self._rest = min(_LONGEST_REST, time.monotonic() - began)
        finally:
            self._requests[user] -= 1
            if not self._requests[user]:
                del self._requests[user], self._locks[user]


@dataclass(slots=True)
class Lanes:
    """Each kind has its own, so that a quick request never waits behind a slow one."""

    listings: Lane = field(default_factory=lambda: Lane(3))
    reports: Lane = field(default_factory=lambda: Lane(2))
    explanations: Lane = field(default_factory=lambda: Lane(2))  # These two fork the server.
    rehearsals: Lane = field(default_factory=lambda: Lane(1))
    arrays: Lane = field(default_factory=lambda: Lane(2))  # Changes that fit in one batch.
    bulk: Lane = field(default_factory=lambda: Lane(2))  # Changes that take many.
