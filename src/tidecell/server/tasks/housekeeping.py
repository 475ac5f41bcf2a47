"""Keeping the state folder and the database within bounds."""

import asyncio
import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tidecell.messages.reasons import Reason
from tidecell.node.disks import is_disk_full
from tidecell.node.logs import trim
from tidecell.server.api.followers import Followers
from tidecell.server.batch import Batch
from tidecell.server.writer import UnavailableError, Writer
from tidecell.specs import Configuration
from tidecell.specs.places import home_in

_HOUR = 3600.0

_log = logging.getLogger(__name__)


class Housekeeping:
    """The tasks that trim logs, watch the disk and drop old history."""

    def __init__(self, folder: Path, writer: Writer, followers: Followers) -> None:
        self._folder = folder
        self._writer = writer
        self._followers = followers
        self._ran: set[int] = set()  # What ran or was followed when logs were last trimmed.
        self._disk_was_full = False

    async def trim_logs(self, configuration: Configuration) -> None:
        running = {each.holder.workload for each in self._writer.meter.held_now()}
        unread, most = self._followers.unread(), configuration.settings.log_limit
        offsets = {workload: unread.offset_in(workload) for workload in running | self._ran}
        self._ran = running | unread.reached()
        self._ran.update(workload for workload, offset in offsets.items() if offset is not None)

        def trim_all() -> None:
            for workload, offset in offsets.items():
                trim(home_in(self._folder, workload) / "log", most, offset)

        await asyncio.to_thread(trim_all)

    async def watch_disk(self, _: Configuration) -> None:
        was_full, self._disk_was_full = self._disk_was_full, is_disk_full(self._folder)
        if self._disk_was_full and not was_full:
            message = f"the disk of {self._folder} is full: output is lost, and new replicas wait"
            try:
                await self._writer.perform(lambda b: b.alert(Reason("disk_full", message)))
            except UnavailableError:
                _log.error("alert: %s", message)
        elif was_full and not self._disk_was_full:
            _log.info("the disk of %s has room again", self._folder)

    async def _surely_now(self) -> float:
        """Not a time that the clock has only just jumped ahead to."""
        return await self._writer.perform(lambda batch: batch.now - self._writer.clock.lead())

    async def sum_days(self, _: Configuration) -> None:
        before = await self._surely_now() - _HOUR
        if days := await asyncio.to_thread(self._writer.store.sum_days, before):
            await self._writer.perform(lambda batch: batch.commit.days.extend(days))

    async def forget(self, configuration: Configuration) -> None:
        settings = configuration.settings
        before, most = await self._surely_now() - settings.history, settings.log_limit

        def step(batch: Batch) -> None:
            batch.commit.forget_before = before
            over = ("refused", "expired")
            records = batch.governance.requests
            kept = {
                k: r
                for k, r in records.items()
                if r.state not in over or (r.end or r.asked_at) > before
            }
            if kept != records:
                batch.governance = replace(batch.governance, requests=kept)

        def remove_logs() -> None:
            needed = {str(id_) for id_ in (*services, *self._writer.store.unfinished_ids())}
            for log in self._folder.glob("jobs/*/log"):
                name = log.parent.name
                offset = unread.offset_in(int(name)) if name.isdecimal() else None
                with suppress(FileNotFoundError):
                    # An empty log stays, since a missing one tells readers that output is gone.
                    status, is_needed = log.stat(), name in needed or offset is not None
                    if status.st_size and status.st_mtime < before and not is_needed:
                        log.unlink()
                trim(log, most, offset)

        await self._writer.perform(step)
        services = [each.id for each in self._writer.core.services()]
        unread = self._followers.unread()
        await asyncio.to_thread(remove_logs)
