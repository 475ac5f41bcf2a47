"""Sending each tenant's weekly report when it is due."""

import asyncio
import time
from dataclasses import replace
from typing import get_args

import httpx

from tidecell.ledger.periods import DAY, WEEK
from tidecell.ledger.weekly import week_of
from tidecell.messages.reasons import Reason
from tidecell.server.batch import Batch
from tidecell.server.writer import Writer
from tidecell.specs import Configuration
from tidecell.specs.tenants import Report, Weekday

_HOUR = 3600.0
_FIRST_MONDAY = 4 * DAY


class Webhooks:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._retry_at: dict[str, float] = {}

    async def send_due(self, configuration: Configuration) -> None:
        now = time.time()
        for tenant in configuration.tenants:
            if tenant.report and self._retry_at.get(f"{tenant.name} {tenant.report}", 0.0) <= now:
                due = _last_due(tenant.report, now)
                if due > self._writer.governance.reported.get(tenant.name, 0.0):
                    await self._send(tenant.name, tenant.report, due, configuration)

    async def _send(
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


def _last_due(report: Report, now: float) -> float:
    first = _FIRST_MONDAY + get_args(Weekday).index(report.day) * DAY + report.hour * _HOUR
    return first + (now - first) // WEEK * WEEK
