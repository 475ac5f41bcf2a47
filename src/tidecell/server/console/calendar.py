"""The pages of coming events, and of how past ones went."""

import time
from dataclasses import dataclass, field
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from tidecell.messages.access import User
from tidecell.reports.charts import review_chart
from tidecell.reports.timelines import Booking, bookings_timeline
from tidecell.server.api.calendar_routes import Own, event_view, events_seen_by, review_event
from tidecell.server.api.parameters import TheWriter
from tidecell.server.api.redaction import shown_to
from tidecell.server.api.service_models import EventView
from tidecell.server.auth.route_roles import TheUser
from tidecell.server.console.cache import ThePageCache
from tidecell.server.console.cluster import tenants_in
from tidecell.server.console.rendering import render
from tidecell.server.writer import Writer

router = APIRouter(include_in_schema=False)

_AHEAD = 14 * 86400
_PAST = 20


@dataclass(slots=True)
class _Calendar:
    coming: list[EventView] = field(default_factory=list)
    bookings: list[Booking] = field(default_factory=list)
    # A start, its event, and how many of that have begun since.
    past: list[tuple[float, str, int]] = field(default_factory=list)
    gpus: dict[int, float] = field(default_factory=dict)  # For a replica of each service.


@router.get("/calendar")
async def show_calendar(
    request: Request, writer: TheWriter, user: TheUser, page_cache: ThePageCache
) -> Response:
    now, approved = time.time(), tuple(bool(each.approved) for each in writer.core.calendar())
    found = await page_cache.at(
        ("calendar", user.tenant, approved), lambda: _read(writer, user, now)
    )
    owned = {each.name: each.gpu_guaranteed for each in await tenants_in(writer, page_cache)}
    owner = user.tenant if owned.get(user.tenant) else ""
    capacity = {f"all of {owner or 'the cluster'}": owned[owner]}
    chart = bookings_timeline(found.bookings, capacity, now, now + _AHEAD)
    return render(request, "calendar", calendar=found, chart=chart)


@router.get("/calendar/{event}")
async def show_review(
    request: Request,
    writer: TheWriter,
    user: TheUser,
    name: Own,
    back: Annotated[int, Query(ge=0)] = 0,
) -> Response:
    found = shown_to(user, await review_event(writer, name, back))  # Before charts are drawn.
    reviews = [(each, review_chart(each, found.time)) for each in found.items]
    return render(request, "review", name=name, reviews=reviews)


def _read(writer: Writer, user: User, now: float) -> _Calendar:
    core, found = writer.core, _Calendar()
    found.gpus = {each.id: each.document.resources.gpu for each in core.services()}
    for name in events_seen_by(user, writer):
        if (event := event_view(writer, name)).plans:
            found.coming.append(event)
        replicas = {plan.service_id: plan.replicas or 0 for plan in event.plans}
        for service, step in core.coming(name, now, now + _AHEAD):
            gpus, is_approved = replicas[service] * found.gpus[service], event.state != "proposed"
            found.bookings.append(Booking(service, step.grow_at, step.shrink_at, gpus, is_approved))
        starts = sorted({step.start for _, step in core.begun(name, now)}, reverse=True)
        found.past += [(start, name, back) for back, start in enumerate(starts[:_PAST])]
    found.coming.sort(key=lambda event: event.plans[0].step.start)
    found.past = sorted(found.past, reverse=True)[:_PAST]
    return found
