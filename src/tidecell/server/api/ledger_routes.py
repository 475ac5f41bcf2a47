"""The routes for bills, reports and SLA figures. They read the store from other threads."""

import time
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Response
from fastapi.responses import HTMLResponse

from tidecell.ledger.bills import Bill, bill_for
from tidecell.ledger.periods import DAY, parse_period
from tidecell.ledger.sla import Sla, sla_for
from tidecell.ledger.weekly import week_of
from tidecell.messages.metering import Query as UseQuery
from tidecell.server.api.parameters import TheWriter
from tidecell.server.auth.route_roles import TheUser, scope_for
from tidecell.specs import InputError, Prices
from tidecell.specs.base import TenantName
from tidecell.specs.errors import quote, suggest

router = APIRouter(tags=["bills and reports"])


async def _scope(
    writer: TheWriter,
    user: TheUser,
    tenant: Annotated[TenantName | None, Query(description="By default, your own.")] = None,
) -> str:
    scope, known = scope_for(user, tenant), [each.name for each in writer.core.tenants()]
    # One that has been deleted still has its bills.
    if tenant and scope not in known and not writer.store.has_used(scope):
        raise InputError(
            f"there is no tenant {quote(scope)}{suggest(scope, filter(user.covers, known))}"
        )
    return scope


async def _prices(writer: TheWriter) -> list[Prices]:
    return list(writer.core.configuration.prices.values())


Scope = Annotated[str, Depends(_scope)]
ThePrices = Annotated[list[Prices], Depends(_prices)]
Period = Annotated[str | None, Query(description="A month, a day, or FIRST..LAST, in UTC.")]


@router.get("/bill")
def get_bill(
    writer: TheWriter,
    tenant: Scope,
    prices: ThePrices,
    period: Period = None,
    workloads: bool = False,
) -> Bill:
    """For this month so far, unless a period is given. Money and quantities are decimal strings."""
    now = time.time()
    return bill_for(
        writer.store, prices, UseQuery((), *parse_period(period, now), now, tenant, workloads)
    )


@router.get("/sla")
def get_sla(writer: TheWriter, tenant: Scope, period: Period = None) -> Sla:
    """For the last 24 hours, unless a period is given."""
    now = time.time()
    start, end = parse_period(period, now) if period else (now - DAY, now)
    return sla_for(writer.store, start, min(end, now), tenant)


@router.get("/report", response_class=Response, responses={200: {"content": {"text/html": {}}}})
def get_report(
    writer: TheWriter,
    tenant: Scope,
    prices: ThePrices,
    until: Annotated[str | None, Query(description="Its last day. By default, today.")] = None,
) -> HTMLResponse:
    """Seven days of a tenant, as one page."""
    from tidecell.reports.weekly import render_week

    now = time.time()
    end = parse_period(until, now)[1] if until else (now // DAY + 1) * DAY
    return HTMLResponse(render_week(week_of(writer.store, prices, tenant, end, now)))
