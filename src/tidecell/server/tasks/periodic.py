"""When the server does each of its periodic tasks."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from tidecell.messages.inputs import Checkpointed
from tidecell.node.disks import LOOK_FOR_ROOM_EVERY
from tidecell.server.api import quotas
from tidecell.server.tasks.beat import until_beat
from tidecell.server.tasks.checking import NodeChecks
from tidecell.server.tasks.garbage import Collector
from tidecell.server.tasks.housekeeping import Housekeeping
from tidecell.server.tasks.silence import Silences
from tidecell.server.tasks.spending import Budgets
from tidecell.server.tasks.webhooks import Webhooks
from tidecell.server.writer import UnavailableError, Writer
from tidecell.specs import Configuration
from tidecell.store import StoreError

_TICK = 0.5
_SAMPLES_BETWEEN_BILLS = 6
_HOUR = 3600.0

_log = logging.getLogger(__name__)


class PeriodicTasks:
    """Runs the periodic tasks."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._collector: Collector | None = None

    async def run(self, house: Housekeeping) -> None:
        await asyncio.gather(
            self._every(lambda _: _TICK, self._tend_grants),
            self._every(lambda every: every * _SAMPLES_BETWEEN_BILLS, Budgets(self._writer).check),
            self._every(lambda _: 60.0, Webhooks(self._writer).send_due),
            self._every(lambda every: every * 2, house.trim_logs),
            self._every(lambda every: every * 2, self._notice_checkpoints),
            self._every(lambda _: _TICK, NodeChecks(self._writer).start_due),
            self._every(lambda _: _TICK, Silences(self._writer).check),
            self._every(lambda _: LOOK_FOR_ROOM_EVERY, house.watch_disk),
            self._every(lambda _: 1.0, self._collect_garbage),
            self._every(lambda _: _HOUR, house.forget),
            self._every(lambda _: _HOUR, house.sum_days),
        )

    async def _every(
        self, interval: Callable[[float], float], task: Callable[[Configuration], Awaitable[None]]
    ) -> None:
        """`interval` is given the time between samples. A new configuration calls it at once."""
        last, seen = 0.0, None
        while True:
            with suppress(UnavailableError, StoreError):
                configuration = self._writer.core.configuration
                wishes = configuration.tenants, configuration.prices, configuration.settings
                now = time.monotonic() // _TICK * _TICK  # So that no turn comes a hair too soon.
                if wishes != seen or now >= last + interval(configuration.settings.sample_every):
                    last, seen = now, wishes
                    try:
                        await task(configuration)
                    except (UnavailableError, StoreError):
                        pass  # The writer tells of those.
                    except Exception:  # It is done again at its next turn.
                        _log.exception("a periodic task failed")
            await asyncio.sleep(until_beat(_TICK if task == self._tend_grants else 2 * _TICK))

    async def _notice_checkpoints(self, _: Configuration) -> None:
        writer = self._writer
        for job in await writer.backend.find_checkpoints(writer.core.lacking_checkpoints()):
            writer.tell(Checkpointed(job))

    async def _collect_garbage(self, _: Configuration) -> None:
        size = self._writer.core.size
        self._collector = self._collector or Collector(size)
        self._collector.collect_if_due(size)

    async def _tend_grants(self, _: Configuration) -> None:
        if quotas.next_due(self._writer.governance) <= time.time():
            await self._writer.perform(quotas.tend, leads=True)
            if quotas.next_due(self._writer.governance) <= time.time():
                await asyncio.sleep(10)
