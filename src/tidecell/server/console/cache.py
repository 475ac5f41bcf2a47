"""Sharing what pages read, so that however many are open they take little of the server's time."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Hashable
from copy import copy
from inspect import isawaitable
from typing import Annotated, Any, TypeVar, overload

from fastapi import Depends, Request

from tidecell.server.forks import Fork

T = TypeVar("T")

_KEPT_FOR = 30  # Times as long as it took to work out, so a small cluster's is always fresh.
_LONGEST = 20.0


class PageCache:
    """A cache of what pages have read lately."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, asyncio.Future[Any]] = {}
        self._is_renewing = False

    def renewing(self) -> "PageCache":
        """The same cache, in which each read replaces what was kept."""
        twin = copy(self)
        twin._is_renewing = True
        return twin

    @overload
    async def at(self, key: Hashable, read: Callable[[], Awaitable[T]]) -> T: ...
    @overload
    async def at(self, key: Hashable, read: Callable[[], T]) -> T: ...
    async def at(self, key: Hashable, read: Callable[[], Any]) -> Any:
        """The key must hold all that the answer depends on, and that includes who may see it."""
        if self._is_renewing or key not in self._kept:
            self._kept[key] = asyncio.create_task(self._read(key, read))
        return await asyncio.shield(self._kept[key])

    async def _read(self, key: Hashable, read: Callable[[], Any]) -> Any:
        # Not by the clock, or a busy server would keep a cheap answer for long.
        began, took = time.process_time() + Fork.cpu_spent, 0.0
        try:
            found = read()
            found = await found if isawaitable(found) else found
            took = time.process_time() + Fork.cpu_spent - began
            return found
        finally:
            asyncio.get_running_loop().call_later(
                min(_LONGEST, took * _KEPT_FOR), self._kept.pop, key, None
            )


async def _page_cache(request: Request) -> PageCache:
    page_cache: PageCache = request.app.state.page_cache
    # A page asks for that once its reader has changed something.
    return page_cache.renewing() if "tidecell-fresh" in request.headers else page_cache


ThePageCache = Annotated[PageCache, Depends(_page_cache)]
