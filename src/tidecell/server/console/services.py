"""The pages of services."""

import asyncio
import time
from typing import Literal

from fastapi import APIRouter, Request, Response

from tidecell.reports.timelines import service_timeline
from tidecell.server.api.deployments import services_within
from tidecell.server.api.models import DecisionView
from tidecell.server.api.parameters import TheWriter
from tidecell.server.api.service_models import ServiceView
from tidecell.server.api.service_routes import Status, TheServing, explain_service, service_view
from tidecell.server.api.usage import usage_now
from tidecell.server.api.views import decision_view
from tidecell.server.auth.route_roles import TheUser
from tidecell.server.console.cache import ThePageCache
from tidecell.server.console.rendering import render
from tidecell.server.console.workloads import story_of
from tidecell.specs.quantities import parse_seconds

router = APIRouter(include_in_schema=False)

_POINTS, _MARKS, _STORY = 400, 300, 100
_MARKED = {"disturbed": "interference", "rollout": "rollout"}


@router.get("/services")
async def show_services(
    request: Request,
    writer: TheWriter,
    user: TheUser,
    serving: TheServing,
    page_cache: ThePageCache,
) -> Response:
    def read() -> list[ServiceView]:
        ids = (each.id for each in services_within(writer.core, user.tenant))
        return [service_view(each, serving) for each in map(writer.core.service, ids) if each]

    services = await page_cache.at(("services", user.tenant), read)
    return render(request, "services", services=services)


@router.get("/services/{service}")
async def show_service(
    request: Request,
    writer: TheWriter,
    user: TheUser,
    serving: TheServing,
    page_cache: ThePageCache,
    status: Status,
    last: Literal["10m", "1h", "24h", "7d"] = "1h",
) -> Response:
    id_, length, now = status.record.id, parse_seconds(last), time.time()
    step = max(1.0, min(length, now - status.record.submitted_at)) / _POINTS
    why = await page_cache.at(("why", id_), lambda: explain_service(writer, user, serving, status))
    gauges = await page_cache.at(
        ("gauges", id_, last),
        lambda: asyncio.to_thread(writer.store.peaks, id_, now - length, step),
    )
    latest = await asyncio.to_thread(writer.store.latest_decisions, id_, _MARKED, _MARKS)
    marked = [decision_view(*each) for each in latest]
    marks = [(each.time, _mark_of(each), each.message) for each in marked]
    spec = status.service
    return render(
        request,
        "service",
        service=service_view(status, serving),
        members=status.members,
        why=why,
        story=await story_of(writer.store, id_, _STORY),
        last_step=next((each for each in marked if each.kind == "rollout"), None),
        usage=usage_now(writer, [id_]).get(id_, []),
        last=last,
        chart=service_timeline(gauges, marks, now - length, now, spec.scale_on, spec.slo.p99),
    )


def _mark_of(decision: DecisionView) -> str:
    is_rollback = decision.reason is not None and decision.reason.code == "rolled_back"
    return "rollback" if is_rollback else _MARKED[decision.kind]
