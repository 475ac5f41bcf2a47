"""What the server does by the clock: grants, budgets, weekly reports, the disk and tidying."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from pathlib import Path
from typing import get_args

import httpx

from tidecell.ledger.bills import bill_for
from tidecell.ledger.periods import DAY, WEEK, day_of, month_of
from tidecell.ledger.weekly import week_of
from tidecell.messages.inputs import HoldBack
from tidecell.messages.metering import Query
from tidecell.messages.reasons import Reason
from tidecell.node.disks import LOOK_FOR_ROOM_EVERY, is_disk_full
from tidecell.node.logs import trim
from tidecell.server import quotas
from tidecell.server.batch import Batch
from tidecell.server.writer import UnavailableError, Writer
from tidecell.specs import Configuration
from tidecell.specs.tenants import Report, Weekday
from tidecell.store import StoreError

_TICK = 0.25
_SAMPLES_BETWEEN_BILLS = 6
_HOUR = 3600.0
_FIRST_MONDAY = 4 * DAY

_log = logging.getLogger(__name__)


class Governor:
    def __init__(self, folder: Path, writer: Writer) -> None:
        self._folder = folder
        self._writer = writer
        self._retry_at: dict[str, float] = {}
        self._ran: set[int] = set()  # When logs were last trimmed.
        self._has_held = True  # An earlier server may have.
        self._disk_was_full = False

    async def run(self) -> None:
        await asyncio.gather(
            self._every(lambda _: _TICK, self._tend_grants),
            self._every(lambda every: every * _SAMPLES_BETWEEN_BILLS, self._check_budgets),
            self._every(lambda _: 60.0, self._send_reports),
            self._every(lambda every: every * 2, self._trim_logs),
            self._every(lambda _: LOOK_FOR_ROOM_EVERY, self._watch_disk),
            self._every(lambda _: _HOUR, self._forget),
            self._every(lambda _: _HOUR, self._sum_days),
        )

    async def _every(
        self, interval: Callable[[float], float], chore: Callable[[Configuration], Awaitable[None]]
    ) -> None:
        """`interval` is given the time between samples. A new configuration calls it at once."""
        last, seen = 0.0, None
        while True:
            with suppress(UnavailableError, StoreError):
                configuration = self._writer.core.configuration
                wishes = configuration.tenants, configuration.prices, configuration.settings
                if wishes != seen or time.monotonic() > last + interval(
                    configuration.settings.sample_every
                ):
                    last, seen = time.monotonic(), wishes
                    try:
                        await chore(configuration)
                    except (OSError, ArithmeticError):
                        _log.exception("cannot do a chore")
            await asyncio.sleep(_TICK if chore == self._tend_grants else 4 * _TICK)

    async def _tend_grants(self, _: Configuration) -> None:
        if quotas.next_due(self._writer.governance) <= time.time():
            await self._writer.perform(quotas.tend)
            if quotas.next_due(self._writer.governance) <= time.time():
                await asyncio.sleep(10)

    async def _check_budgets(self, configuration: Configuration) -> None:
        budgets = {each.name: each.budget for each in configuration.tenants if each.budget}
        if not (budgets or self._has_held):
            return
        now, spent, currency = time.time(), dict[str, Decimal](), ""
        if budgets:
            query, prices = Query((), *month_of(now), now), configuration.prices.values()
            bill = await asyncio.to_thread(bill_for, self._writer.store, prices, query)
            spent, currency = {each.tenant: each.total for each in bill.tenants}, bill.currency

        def step(batch: Batch) -> None:
            warned, held = {}, set()
            for tenant, budget in budgets.items():
                amount = spent.get(tenant, Decimal())
                is_over = amount >= budget.monthly
                if is_over and budget.hold:
                    held.add(tenant)
                if is_over or amount >= budget.monthly * Decimal(str(budget.warn)):
                    code = "budget_spent" if is_over else "budget_warning"
                    warned[tenant] = f"{day_of(now)[:7]} {code}"
                    message = (
                        f"{tenant} has spent {amount} of {budget.monthly:f} {currency} this month"
                    )
                    message += ", so its new P2 and P3 jobs wait" * (tenant in held)
                    if warned[tenant] != batch.governance.warned.get(tenant):
                        batch.alert(Reason(code, message, {"tenant": tenant}))
            if warned != batch.governance.warned:
                batch.governance = replace(batch.governance, warned=warned)
            batch.accept(HoldBack(frozenset(held)))

        await self._writer.perform(step)
        self._has_held = bool(budgets)

    async def _send_reports(self, configuration: Configuration) -> None:
        now = time.time()
        for tenant in configuration.tenants:
            if tenant.report and self._retry_at.get(f"{tenant.name} {tenant.report}", 0.0) <= now:
                due = _last_due(tenant.report, now)
                if due > self._writer.governance.reported.get(tenant.name, 0.0):
                    await self._send_report(tenant.name, tenant.report, due, configuration)

    async def _send_report(
        self, tenant: str, report: Report, due: float, configuration: Configuration
    ) -> None:
        def page() -> str:
            from tidecell.reports.weekly import render_week

            prices = configuration.prices.values()
            return render_week(
                week_of(self._writer.store, prices, tenant, due // DAY * DAY, time.time())
            )

        def sent(batch: Batch) -> None:
            reported = batch.governance.reported | {tenant: due}
            batch.governance = replace(batch.governance, reported=reported)

        headers = {"Content-Type": "text/html; charset=utf-8", "Tidecell-Tenant": tenant}
        try:
            async with httpx.AsyncClient(timeout=30) as http:
                answer = await http.post(
                    report.webhook, content=await asyncio.to_thread(page), headers=headers
                )
            fault = "" if answer.is_success else f"it answered {answer.status_code}"
        except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
            fault = type(error).__name__  # Its text might hold the URL, which is often a secret.
        if not fault:
            await self._writer.perform(sent)
            return
        self._retry_at[f"{tenant} {report}"] = time.time() + _HOUR
        message = f"the weekly report of {tenant} was not delivered: {fault}. It is tried hourly"
        await self._writer.perform(
            lambda b: b.alert(Reason("report_failed", message, {"tenant": tenant}))
        )

    async def _trim_logs(self, configuration: Configuration) -> None:
        running = {each.holder.workload for each in self._writer.meter.held_now()}
        logs = [self._folder / "jobs" / str(workload) / "log" for workload in running | self._ran]
        self._ran, most = running, configuration.settings.log_limit

        def trim_all() -> None:
            for log in logs:
                trim(log, most)

        await asyncio.to_thread(trim_all)

    async def _watch_disk(self, _: Configuration) -> None:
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

    async def _sum_days(self, _: Configuration) -> None:
        before = await self._surely_now() - _HOUR
        if days := await asyncio.to_thread(self._writer.store.sum_days, before):
            await self._writer.perform(lambda batch: batch.commit.days.extend(days))

    async def _forget(self, configuration: Configuration) -> None:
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
                with suppress(FileNotFoundError):
                    if log.parent.name not in needed and log.stat().st_mtime < before:
                        log.unlink()
                trim(log, most)

        await self._writer.perform(step)
        services = [each.id for each in self._writer.core.services()]
        await asyncio.to_thread(remove_logs)


def _last_due(report: Report, now: float) -> float:
    first = _FIRST_MONDAY + get_args(Weekday).index(report.day) * DAY + report.hour * _HOUR
    return first + (now - first) // WEEK * WEEK
