"""Sending each tenant's weekly report when it is due."""

import asyncio
import time
from dataclasses import replace
from typing import get_args
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

from tidecell.ledger.periods import DAY, WEEK
from tidecell.ledger.weekly import week_of
from tidecell.messages.reasons import Reason
from tidecell.server.batch import Batch
from tidecell.server.http_client import FAILURES, request
from tidecell.server.writer import Writer
from tidecell.specs import Configuration
from tidecell.specs.tenants import Report, Weekday

_HOUR = 3600.0
_PATIENCE = 30.0
_FIRST_MONDAY = 4 * DAY


class Webhooks:
    """Posts the reports, and remembers which have been sent."""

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
            body, proxy = (await asyncio.to_thread(page)).encode(), _proxy_for(report.webhook)
            post = request("POST", report.webhook, data=body, headers=headers, proxy=proxy)
            async with asyncio.timeout(_PATIENCE), post as answer:
                fault = "" if answer.status < 300 else f"it answered {answer.status}"
        except FAILURES as error:
            fault = type(error).__name__  # Its text might hold the URL, which is often a secret.
        if not fault:
            await self._writer.perform(sent)
            return
        self._retry_at[f"{tenant} {report}"] = time.time() + _HOUR
        message = f"the weekly report of {tenant} was not delivered: {fault}. It is tried hourly"
        await self._writer.perform(
            lambda b: b.alert(Reason("report_failed", message, {"tenant": tenant}))
        )


def _proxy_for(url: str) -> str | None:
    """The environment's. aiohttp's `trust_env` would also send passwords from `.netrc`."""
    parts, proxies = urlsplit(url), getproxies()
    proxy = proxies.get(parts.scheme) or proxies.get("all")
    if not proxy or proxy_bypass(parts.netloc.rpartition("@")[2]):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _last_due(report: Report, now: float) -> float:
    first = _FIRST_MONDAY + get_args(Weekday).index(report.day) * DAY + report.hour * _HOUR
    return first + (now - first) // WEEK * WEEK
