"""The routes for events: their plans, approval and review."""

import asyncio
import time
from hashlib import sha256
from typing import Annotated

from fastapi import APIRouter, Depends, Query

from tidecell.control import Core
from tidecell.ledger.books import eviction_in
from tidecell.ledger.reviews import Review, review, span_shown
from tidecell.messages import inputs
from tidecell.messages.access import User, UserRole
from tidecell.messages.reasons import ForbiddenError, Reason, RefusedError
from tidecell.messages.services import EventRecord, Step
from tidecell.server.api.models import Change, Page, Receipt
from tidecell.server.api.parameters import Paging, TheWriter
from tidecell.server.api.service_models import ApproveRequest, EventView, Reviews
from tidecell.server.auth.audit import Done
from tidecell.server.auth.permissions import check_sizing, sees_event
from tidecell.server.auth.route_roles import TheUser
from tidecell.server.batch import Batch
from tidecell.server.writer import Writer
from tidecell.specs import InputError
from tidecell.specs.errors import quote, suggest
from tidecell.specs.quantities import plural
from tidecell.store import Store

router = APIRouter(tags=["calendar"])

_HELD_FROM = 3600  # A gauge this long before a review's span may still hold in it.


async def _own(writer: TheWriter, user: TheUser, event: str) -> str:
    seen = events_seen_by(user, writer)
    if event not in seen:
        message = f"there is no Event {quote(event)}{suggest(event, seen)}"
        raise RefusedError(Reason("not_found", message))
    return event


Own = Annotated[str, Depends(_own)]


@router.get("/events")
async def list_events(writer: TheWriter, user: TheUser, paging: Paging) -> Page[EventView]:
    names = paging.slice_of(events_seen_by(user, writer))
    return Page(items=[event_view(writer, name) for name in names.items], next=names.next)


@router.get("/events/{event}")
async def get_event(writer: TheWriter, name: Own) -> EventView:
    return event_view(writer, name)


@router.post("/events/{event}/approve")
async def approve_event(
    writer: TheWriter, user: TheUser, name: Own, request: ApproveRequest
) -> EventView:
    """Book its seats, for every occurrence. Refused with the shortfall if they do not fit."""

    def step(batch: Batch) -> Done:
        core = batch.core
        _check_may_book(user, core, name)
        if request.digest not in (None, _digest_of(core.event(name))):
            message = f"event {name} has changed since you read it; read it again"
            raise RefusedError(Reason("plan_changed", message, {"event": name}))
        replicas = _replicas(core, writer.store, name, request)
        batch.accept(inputs.Approve(name, replicas))
        return Done(", ".join(f"{each} to {plural(n, 'replica')}" for each, n in replicas.items()))

    await writer.perform(step, leads=True)
    return event_view(writer, name)


@router.get("/events/{event}/review")
async def review_event(
    writer: TheWriter,
    name: Own,
    back: Annotated[int, Query(ge=0, description="How many occurrences before the latest.")] = 0,
) -> Reviews:
    now = time.time()
    begun = writer.core.begun(name, now)
    starts = sorted({step.start for _, step in begun}, reverse=True)
    if back >= len(starts):
        told = f"has begun only {plural(len(starts), 'time')}" if starts else "has not begun yet"
        raise InputError(f"event {name} {told}, or its services are gone")
    chosen = [(service, step) for service, step in begun if step.start == starts[back]]
    items = [await asyncio.to_thread(_review, writer.store, name, *each, now) for each in chosen]
    return Reviews(items=items, time=now)


@router.delete("/events/{event}")
async def delete_event(writer: TheWriter, user: TheUser, name: Own) -> Change:
    """Its seats are given up at once. Once it is approved, that takes what approving took."""

    def step(batch: Batch) -> None:
        if batch.core.event(name).approved:
            _check_may_book(user, batch.core, name)
        batch.accept(inputs.DeleteEvent(name))

    await writer.perform(step)
    return Change(documents=[Receipt(kind="Event", name=name, result="deleted")])


def events_seen_by(user: User, writer: Writer) -> list[str]:
    return sorted(each.event.name for each in writer.core.calendar() if sees_event(user, each))


def _check_may_book(user: User, core: Core, event: str) -> None:
    if not user.is_at_least(UserRole.TENANT_ADMIN):
        raise ForbiddenError(f"event {event} books seats, which takes a tenant admin")
    keys = core.event(event).services.values()
    living = (each.document for each in core.services() if not each.deleted)
    check_sizing(user, (each for each in living if each.key in keys))


def _digest_of(record: EventRecord) -> str:
    stated = f"{record.event.model_dump_json()} {record.services} {record.applied_at}"
    return sha256(stated.encode()).hexdigest()[:12]


def _replicas(core: Core, store: Store, event: str, request: ApproveRequest) -> dict[str, int]:
    named = core.event(event).event.services
    for name in request.replicas.keys() - named.keys():
        raise InputError(f"event {event} has no service {quote(name)}{suggest(name, named)}")
    replicas = dict.fromkeys(named, 1)
    for plan in core.propose(event, store.gauges, time.time()):
        name = plan.step.service
        if not (count := request.replicas.get(name, plan.suggested or plan.replicas)):
            cause = f"nothing can be suggested for {name}, as {plan.basis}"
            raise InputError(f"event {event}: {cause}; give its replicas, or import its history")
        replicas[name] = count
    return replicas


def event_view(writer: Writer, name: str) -> EventView:
    record, now = writer.core.event(name), time.time()
    plans = writer.core.propose(name, writer.store.gauges, now)
    view = EventView(
        name=name, state="over", plans=plans, spec=record.event, digest=_digest_of(record)
    )
    if plans and not record.approved:
        view.state = "proposed"
    elif plans:
        step = min((plan.step for plan in plans), key=lambda step: step.grow_at)
        view.state = "approved" if now < step.grow_at else "growing"
        if now >= step.start:
            view.state = "running" if now < step.end else "holding"
    return view


def _review(store: Store, event: str, service: int, step: Step, now: float) -> Review:
    first, last = span_shown(step)
    gauges = store.gauges(service, first - _HELD_FROM, last)
    gauges = gauges[max(0, sum(gauge.time <= first for gauge in gauges) - 1) :]
    for gauge in gauges[:1]:
        gauge.time = max(gauge.time, first)
    evictions = filter(None, map(eviction_in, store.decisions_between(first, last)))
    return review(event, service, step, gauges, list(evictions), now)
