"""Work that is done in the background, and that must not fail unnoticed."""

import asyncio
from collections.abc import Coroutine
from typing import Any

# A key in the context that the event loop's exception handler is given. If true, the server exits.
FATAL = "fatal"


class Tasks:
    """Background tasks that end together, and whose failures are reported."""

    def __init__(self, *expected: type[Exception]) -> None:
        """`expected` are the platform's own errors, after which work is only asked for again."""
        self._expected = expected
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._ended)
        return task

    async def close(self) -> None:
        # Again and again, since `wait_for` loses a cancellation that comes with its result.
        while self._tasks:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks, timeout=0.1)

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            message = f"the task {getattr(task.get_coro(), '__qualname__', '')} failed"
            is_fatal = not isinstance(error, self._expected)
            context = {"message": message, "exception": error, FATAL: is_fatal}
            task.get_loop().call_exception_handler(context)
