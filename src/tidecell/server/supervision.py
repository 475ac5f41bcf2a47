"""What happens when one of the server's tasks or callbacks fails."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from typing import Any

from tidecell.backends.tasks import FATAL, Tasks

_log = logging.getLogger(__name__)


class Supervision:
    """Build it inside the event loop.

    A task that fails has left its work undone, and only a new server is sure to pick that up from
    the stored records. So it stops the server. After a callback has failed, or a platform
    has refused something, the pending actions are sent again instead.
    """

    def __init__(self, stop: Callable[[], None], repeat_actions: Callable[[], None]) -> None:
        self.has_failed = False
        self._stop = stop
        self._repeat_actions = repeat_actions
        self._tasks = Tasks()
        asyncio.get_running_loop().set_exception_handler(self._handle)

    def start(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.start(work)

    async def close(self) -> None:
        await self._tasks.close()

    def _handle(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        error = context.get("exception")
        if context.get(FATAL):
            told = "alert: %s, so the server stops; running jobs are untouched"
            _log.error(told, context["message"], exc_info=error)
            self.has_failed = True
            self._stop()
        elif FATAL in context or "handle" in context:
            # A callback's own message has its arguments, which may hold a submitter's environment.
            what = context["message"] if FATAL in context else "a callback failed"
            _log.error("alert: %s, and its work is tried again", what, exc_info=error)
            self._repeat_actions()
        else:
            loop.default_exception_handler(context)
