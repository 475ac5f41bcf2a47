"""A copy of all the objects of one kind, kept by listing and then watching."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import Generic, TypeVar

import msgspec

from tidecell.backends.kubernetes.client.api import (
    PATIENCE,
    Api,
    ApiError,
    Status,
    UnreachableError,
)
from tidecell.backends.kubernetes.client.objects import Key, Object, Part

T = TypeVar("T", bound=Object)

_PAGE = 1000
_WATCH_FOR = 240  # Seconds, so that a connection that has died in silence is found.
_FIRST_PAUSE, _LONGEST_PAUSE, _LOOK_AGAIN = 0.2, 5.0, 10.0
_NOT_NOW = (401, 403, 429, 503)  # A listing would only add to the server's troubles.

_log = logging.getLogger(__name__)


class _Place(Part, frozen=True):
    resource_version: str = ""
    rest: str = msgspec.field(default="", name="continue")


class _Page(Part, frozen=True):
    metadata: _Place
    items: list[msgspec.Raw] | None = None


class _Event(Part, frozen=True):
    type: str
    object: msgspec.Raw


_PAGES, _EVENTS = msgspec.json.Decoder(_Page), msgspec.json.Decoder(_Event)


class Informer(Generic[T]):
    """Listeners get the old and the new object. One that is made anew is removed first.

    An object that cannot be read, or that trips a listener, holds up no other.
    """

    def __init__(self, api: Api, path: str, kind: type[T], optional: bool = False) -> None:
        self.items: dict[Key, T] = {}
        self.listeners: list[Callable[[T | None, T | None], None]] = []
        self.listed_at = 0.0  # All that existed at this monotonic time has been seen.
        self._api = api
        self._path = path
        self._optional = optional  # Its definition may not be installed.
        self._one = msgspec.json.Decoder(kind)
        self._version = ""

    async def load(self) -> None:
        began, found, query = time.monotonic(), dict[Key, T](), {"limit": str(_PAGE)}
        self._version = ""
        try:
            while True:
                page = _PAGES.decode(await self._api.ask("GET", self._path, query=query))
                found |= {each.key: each for each in map(self._read, page.items or ()) if each}
                if not page.metadata.rest:
                    break
                query["continue"] = page.metadata.rest
            self._version = page.metadata.resource_version
        except ApiError as error:
            if not (self._optional and error.code == 404):
                raise
        for key in self.items.keys() - found.keys():
            self._put(key, None)
        for key, each in found.items():
            self._put(key, each)
        self.listed_at = began

    def has_seen(self, written: Object) -> bool:
        """Whether the copy has caught up with that write, and so with all of its kind before it."""
        return int(self._version or 0) >= int(written.metadata.resource_version)

    async def follow(self) -> None:
        pause = _FIRST_PAUSE
        if not self._version:
            await asyncio.sleep(_LOOK_AGAIN)
        while True:
            try:
                if not self._version:
                    await self.load()
                await (self._watch() if self._version else asyncio.sleep(_LOOK_AGAIN))
                pause = _FIRST_PAUSE
            except Exception as error:
                code = error.code if isinstance(error, ApiError) else None
                if not (isinstance(error, UnreachableError) or code in _NOT_NOW):
                    self._version = ""
                if pause == _FIRST_PAUSE and code != 410:
                    is_expected = isinstance(error, ApiError | UnreachableError)
                    _log.warning("cannot watch %s: %s", self._path, error, exc_info=not is_expected)
                pause = min(1.5 * pause, _LONGEST_PAUSE)
            await asyncio.sleep(pause)

    async def _watch(self) -> None:
        query = {
            "watch": "true",
            "resourceVersion": self._version,
            "allowWatchBookmarks": "true",
            "timeoutSeconds": str(_WATCH_FOR),
        }
        async with self._api.stream(self._path, query, _WATCH_FOR + PATIENCE) as answer:
            rest = b""
            async for chunk in answer.iter_any():
                *lines, rest = (rest + chunk).split(b"\n")
                for line in lines:
                    self._take(_EVENTS.decode(line))

    def _take(self, event: _Event) -> None:
        if event.type == "ERROR":
            status = msgspec.json.decode(event.object, type=Status)
            raise ApiError(status.code, status.message)
        if event.type == "BOOKMARK":
            self._version = _PAGES.decode(event.object).metadata.resource_version
            return
        found = self._read(event.object)
        named = found or msgspec.json.decode(event.object, type=Object)
        self._put(named.key, None if event.type == "DELETED" else found)
        self._version = named.metadata.resource_version

    def _read(self, text: msgspec.Raw) -> T | None:
        try:
            return self._one.decode(text)
        except msgspec.ValidationError as error:
            title = msgspec.json.decode(text, type=Object).title
            _log.warning("cannot read %s of %s: %s", title, self._path, error)
            return None

    def _put(self, key: Key, new: T | None) -> None:
        old = self.items.get(key)
        if old and new and old.uid != new.uid:
            self._put(key, None)
            old = None
        if old == new:
            return
        if new:
            self.items[key] = new
        else:
            del self.items[key]
        for listener in self.listeners:
            try:
                listener(old, new)
            except Exception:
                _log.exception("cannot follow %s of %s", "/".join(key), self._path)
