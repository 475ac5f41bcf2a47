"""Delivering the stored notices, each channel at its own pace.

A notice is stored in the same commit as its decision, and removed in a later one once its channel
has accepted it. So a restart loses none, and can repeat one message.
"""

import asyncio
import time
from contextlib import suppress

from tidecell.backends.tasks import Tasks
from tidecell.messages.notices import Sent, Topic
from tidecell.messages.reasons import Reason
from tidecell.server.notices.sending import ChannelError, send
from tidecell.server.notices.wording import message_of
from tidecell.server.tasks.beat import until_beat
from tidecell.server.writer import UnavailableError, Writer
from tidecell.store import StoreError

_LOOK_EVERY = 1.0
_REST = 5.0  # Between a channel's messages, so that what comes meanwhile goes in one.
_LONGEST_REST = 900.0
_LINES = 20
_STALE_AFTER = 86400.0
_LAST_CHANCE = 5.0


class Notifier:
    """Has one task for each channel that has notices waiting."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._tasks = Tasks()
        self._busy: dict[str, asyncio.Task[None]] = {}
        self._is_leaving = asyncio.Event()

    async def run(self) -> None:
        try:
            while True:
                await self._start_due()
                await asyncio.sleep(until_beat(_LOOK_EVERY))
        finally:
            await self._tasks.close()

    async def hurry(self) -> None:
        """For a server that is done: try at once what is left, and wait a little for that."""
        self._is_leaving.set()
        await self._start_due()
        if self._busy:
            await asyncio.wait(self._busy.values(), timeout=_LAST_CHANCE)

    async def _start_due(self) -> None:
        with suppress(UnavailableError, StoreError):
            if self._writer.core.configuration.channels:
                names = await asyncio.to_thread(self._writer.store.noticed_channels)
                self._busy = {name: task for name, task in self._busy.items() if not task.done()}
                for name in (each for each in names if each not in self._busy):
                    self._busy[name] = self._tasks.start(self._serve(name))

    async def _serve(self, name: str) -> None:
        """Until nothing has come for it during a rest."""
        rest, is_failing = _REST, False
        with suppress(UnavailableError, StoreError):
            while topics := await asyncio.to_thread(self._writer.store.topics, name, _LINES):
                try:
                    await self._deliver(name, topics)
                    rest, is_failing = _REST, False
                except ChannelError as error:
                    if not is_failing:
                        await self._alert(name, error)
                    if self._is_leaving.is_set():
                        return
                    rest, is_failing = min(rest * (1 + is_failing), _LONGEST_REST), True
                await self._rest(name, rest)

    async def _deliver(self, name: str, topics: list[Topic]) -> None:
        """Without those that are stale, or that the channel may no longer be told."""
        channel = self._writer.core.configuration.channels.get(name)
        fresh = (each for each in topics if each.first.time > time.time() - _STALE_AFTER)
        if channel and (due := [each for each in fresh if channel.is_open_to(each.first.tenant)]):
            await send(channel, message_of(due))
        sent = Sent(name, [each.key for each in topics], max(each.last for each in topics))
        await self._writer.perform(lambda batch: batch.commit.sent.append(sent))

    async def _rest(self, name: str, seconds: float) -> None:
        """It ends early if the channel is changed, since that may have mended it."""
        until = time.monotonic() + seconds
        channel = self._writer.core.configuration.channels.get(name)
        while time.monotonic() < until and not self._is_leaving.is_set():
            await asyncio.sleep(_LOOK_EVERY / 4)
            if channel != self._writer.core.configuration.channels.get(name):
                return

    async def _alert(self, name: str, error: ChannelError) -> None:
        message = f"notices were not delivered to channel {name}: {error}. Each is tried for a day"
        reason = Reason("notice_failed", message, {"channel": name})
        await self._writer.perform(lambda batch: batch.alert(reason))
