"""The page of bills, service levels and quota requests."""

import asyncio
from dataclasses import asdict

from fastapi import APIRouter, Request, Response

from tidecell.ledger.periods import day_of, month_of
from tidecell.reports.bills import bill_csv
from tidecell.server.api.ledger_routes import Period, Scope, ThePrices, get_bill, get_sla
from tidecell.server.api.parameters import TheWriter
from tidecell.server.api.quota_routes import request_view
from tidecell.server.auth.permissions import governs
from tidecell.server.auth.route_roles import TheUser
from tidecell.server.console.cache import ThePageCache
from tidecell.server.console.rendering import render

router = APIRouter(include_in_schema=False)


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
    is_month = (bill.start, bill.end) == month_of(bill.start)
    return render(
        request,
        "costs",
        bill=bill,
        sla=sla,
        scope=scope,
        period=period or day_of(bill.start)[:7],
        budgets={
            t.name: t.budget for t in writer.core.configuration.tenants if t.budget and is_month
        },
        requests=[(request_view(r), governs(user, r.request.tenant)) for r in records[:100]],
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
