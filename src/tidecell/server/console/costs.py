"""The page of bills, service levels and quota requests."""

import asyncio
import time
from dataclasses import asdict

from fastapi import APIRouter, Request, Response

from tidecell.ledger.periods import DAY, WEEK, day_of, month_of
from tidecell.reports.bills import bill_csv
from tidecell.server.api.ledger_routes import Period, Scope, ThePrices, get_bill, get_sla
from tidecell.server.api.parameters import TheWriter
from tidecell.server.api.quota_routes import request_view
from tidecell.server.auth.permissions import governs
from tidecell.server.auth.route_roles import TheUser
from tidecell.server.console.cache import ThePageCache
from tidecell.server.console.rendering import render
from tidecell.server.console.workloads import tenant_names
from tidecell.specs.base import DEFAULT_TENANT

router = APIRouter(include_in_schema=False)

_WEEKS = range(8)  # So many weeks back have a link to their report.


@router.get("/costs")
async def show_costs(
    request: Request,
    writer: TheWriter,
    user: TheUser,
    page_cache: ThePageCache,
    scope: Scope,
    prices: ThePrices,
    period: Period = None,
) -> Response:
    bill, sla = await page_cache.at(
        ("costs", scope, period),
        lambda: asyncio.to_thread(
            lambda: (get_bill(writer, scope, prices, period), get_sla(writer, scope))
        ),
    )
    records = [r for r in writer.governance.requests.values() if user.covers(r.request.tenant)]
    records.sort(key=lambda each: (each.state != "pending", -each.asked_at))
    now = time.time()
    is_month = (bill.start, bill.end) == month_of(bill.start)
    return render(
        request,
        "costs",
        bill=bill,
        sla=sla,
        scope=scope,
        period=period or day_of(bill.start)[:7],
        weeks=[(day_of(now - back * WEEK - 6 * DAY), day_of(now - back * WEEK)) for back in _WEEKS],
        budgets={
            t.name: t.budget for t in writer.core.configuration.tenants if t.budget and is_month
        },
        requests=[(request_view(r), governs(user, r.request.tenant)) for r in records[:100]],
    )


@router.get("/ask")
async def show_quota_form(request: Request, writer: TheWriter, user: TheUser) -> Response:
    configuration = writer.core.configuration
    nodes = configuration.nodes.values()
    inner = sorted(configuration.inner_levels() - {"gpu", "node"})
    return render(
        request,
        "ask",
        tenants=tenant_names(writer.core, user.tenant) or [user.tenant or DEFAULT_TENANT],
        levels=["gpu", *inner, "node", *reversed(configuration.levels())],
        types=sorted({each.type for each in nodes}),
        pools=sorted({each.pool for each in nodes}),
    )


@router.get("/bill.csv")
def get_bill_csv(
    writer: TheWriter,
    scope: Scope,
    prices: ThePrices,
    period: Period = None,
    workloads: bool = False,
) -> Response:
    text = bill_csv(asdict(get_bill(writer, scope, prices, period, workloads)), workloads)
    return Response(text, media_type="text/csv", headers={"Content-Disposition": "attachment"})
