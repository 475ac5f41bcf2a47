"""The routes for services and functions, and for the balancers in front of them."""

import asyncio
import time
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Path, Query, Request

from tidecell.control import learn_from
from tidecell.messages import inputs
from tidecell.messages.events import Gauge
from tidecell.messages.reasons import Reason
from tidecell.messages.states import State
from tidecell.messages.status import ServiceStatus
from tidecell.messages.traffic import Endpoint, Routes, TrafficReport
from tidecell.server.api import views
from tidecell.server.api.deletions import Deletion, deletion_of
from tidecell.server.api.deployments import find_service, services_named, services_within
from tidecell.server.api.models import DecisionView, Page, Why
from tidecell.server.api.parameters import Paging, TheWriter, decisions_page
from tidecell.server.api.service_models import (
    HistoryRequest,
    Imported,
    RolloutView,
    ScaleRequest,
    ServiceDetail,
    ServiceView,
)
from tidecell.server.auth.audit import ACTOR, Done
from tidecell.server.auth.permissions import check_sizing
from tidecell.server.auth.route_roles import TheUser
from tidecell.server.batch import Batch
from tidecell.server.forks import Fork
from tidecell.server.services import traefik
from tidecell.server.services.serving import Serving
from tidecell.server.writer import Writer
from tidecell.specs import InputError
from tidecell.specs.quantities import plural

router = APIRouter(tags=["services"])

_SAMPLES_AT_ONCE = 2000
_LEARNED_FROM = 56 * 86400  # The latest history that is replayed into the forecast.
_REFERENCE = "An id, or the name of a service or a function."


async def _serving(request: Request) -> Serving:
    serving: Serving = request.app.state.serving
    return serving


async def _status(
    writer: TheWriter,
    user: TheUser,
    service: Annotated[str, Path(description=_REFERENCE)],
    tenant: Annotated[str | None, Query(description="Whose name it is.")] = None,
) -> ServiceStatus:
    status = writer.core.service(
        find_service(writer.core, f"{tenant}/{service}" if tenant else service, user.tenant).id
    )
    assert status
    return status


TheServing = Annotated[Serving, Depends(_serving)]
Status = Annotated[ServiceStatus, Depends(_status)]


async def _sizable(user: TheUser, status: Status) -> ServiceStatus:
    check_sizing(user, [status.record.document])
    return status


Sizable = Annotated[ServiceStatus, Depends(_sizable)]


@router.get("/services")
async def list_services(
    writer: TheWriter,
    user: TheUser,
    serving: TheServing,
    paging: Paging,
    name: Annotated[str | None, Query(description=f"{_REFERENCE} May be TENANT/NAME.")] = None,
) -> Page[ServiceView]:
    core = writer.core
    scope = user.tenant
    records = services_within(core, scope) if name is None else services_named(core, name, scope)
    later = [record.id for record in records if record.id > paging.cursor][: paging.limit + 1]
    statuses = filter(None, map(core.service, later))
    views = [service_view(status, serving) for status in statuses]
    return paging.page_of(views, lambda view: view.id)


@router.get("/services/{service}")
async def get_service(status: Status, serving: TheServing) -> ServiceDetail:
    document = status.record.document
    spec = document.model_copy(update=views.hidden(document))
    return ServiceDetail(**dict(service_view(status, serving)), spec=spec, replicas=status.members)


@router.get("/services/{service}/endpoints")
async def resolve_service(status: Status, serving: TheServing, paging: Paging) -> Page[Endpoint]:
    """The replicas that are ready, with the weights by which to balance."""
    route = serving.routing.routes.get(status.record.id)
    return paging.slice_of(route.endpoints if route else [])


@router.get("/services/{service}/why")
async def explain_service(
    writer: TheWriter, user: TheUser, serving: TheServing, status: Status
) -> Why:
    view = service_view(status, serving)
    if any(member.state == "waiting" for member in status.members):
        async with writer.lanes.explanations.turn(user.name):
            found = await Fork(lambda: writer.core.explain(view.id, time.time())).answer()
    else:
        found = writer.core.explain(view.id, time.time())
    if fault := serving.faults.get(view.id):
        message = f"{found.reason}, but the gateway {fault}"
        found.reason = Reason(found.reason.code, message, found.reason.facts)
    return Why(
        id=view.id,
        name=view.name,
        tenant=view.tenant,
        state="idle" if view.state == "idle" else State(view.state),
        reason=found.reason,
        blockers=found.blockers,
        remedy=found.remedy,
        estimated_start=found.estimated_start,
        last_stop=found.last_stop,
    )


@router.get("/services/{service}/decisions")
def list_service_decisions(writer: TheWriter, status: Status, paging: Paging) -> Page[DecisionView]:
    return decisions_page(writer, status.record.id, paging)


@router.post("/services/{service}/scale")
async def scale_service(
    writer: TheWriter, serving: TheServing, status: Sizable, request: ScaleRequest
) -> ServiceView:
    def step(batch: Batch) -> Done:
        batch.accept(inputs.Scale(status.record.id, request.replicas))
        return Done(f"{status.service.key} to {plural(request.replicas, 'replica')}")

    await writer.perform(step)
    return service_view(writer.core.service(status.record.id) or status, serving)


@router.post("/services/{service}/history")
async def import_history(
    writer: TheWriter, user: TheUser, status: Sizable, request: HistoryRequest
) -> Imported:
    """Add to its history, and learn its forecast anew from the latest eight weeks of that."""
    id_, store, now = status.record.id, writer.store, time.time()
    first = store.first_measured(id_) or now
    history, samples = await asyncio.to_thread(_history_in, request, id_, first, now)
    if history:
        async with writer.lanes.bulk.turn(user.name):
            await _store_history(writer, history)
        recent = await asyncio.to_thread(store.gauges, id_, history[-1].time - _LEARNED_FROM, now)
        known = [(gauge.time, gauge.load) for gauge in recent if gauge.load is not None]
        if state := await asyncio.to_thread(learn_from, known, status.service):

            def learn(batch: Batch) -> None:
                batch.accept(inputs.Trained(id_, state))
                batch.commit.learned = batch.core.learned()

            await writer.perform(learn)
    return Imported(samples=len(history), skipped=samples - len(history))


def _history_in(
    request: HistoryRequest, service: int, before: float, now: float
) -> tuple[list[Gauge], int]:
    """The gauges to store, in order, and the number of different times that it has."""
    loads = dict(sorted(request.samples))
    if max(loads) > now + 86400:
        raise InputError("some of its times are in the future; they are seconds since 1970")
    return [Gauge(at, service, load) for at, load in loads.items() if at < before], len(loads)


async def _store_history(writer: Writer, history: list[Gauge]) -> None:
    """In slices that overlap, since each replaces its span. Importing it again repairs a part."""

    def step(part: list[Gauge], batch: Batch) -> None:
        batch.commit.history.append(part)

    for start in range(0, len(history), _SAMPLES_AT_ONCE):
        await writer.perform(partial(step, history[start : start + _SAMPLES_AT_ONCE + 1]))
        ACTOR.set(None)  # The audit log has it once.


@router.get("/services/{service}/deletion")
async def assess_service_deletion(writer: TheWriter, user: TheUser, status: Status) -> Deletion:
    """What deleting it would remove. It is refused if the user may not."""
    return deletion_of([status.record.id], status.record.document, user, writer.backend)


@router.delete("/services/{service}")
async def delete_service(
    writer: TheWriter, user: TheUser, serving: TheServing, status: Status, dry_run: bool = False
) -> ServiceView:
    """Its replicas drain and stop. Then it leaves the list, and its log and checkpoints go."""
    await assess_service_deletion(writer, user, status)

    def step(batch: Batch) -> Done:
        batch.accept(inputs.DeleteService(status.record.id))
        return Done(status.service.key)

    if not (dry_run or status.record.deleted):
        await writer.perform(step)
        status.record.deleted = True
    return service_view(status, serving)


# This and `/traffic` are the gateway's own, and not part of the public API.
@router.get("/routes", include_in_schema=False)
async def watch_routes(
    serving: TheServing,
    after: Annotated[int, Query(description="Wait a few seconds for another version.")] = 0,
) -> Routes:
    """Every service's endpoints, as the gateway reads them."""
    await serving.routing.await_change(after)
    return serving.routes()


@router.get("/traefik")
async def configure_traefik(serving: TheServing, request: Request) -> dict[str, Any]:
    """Every service's endpoints, for Traefik's HTTP provider to poll."""
    return traefik.configuration_for(serving.routing.routes.values(), f"{request.base_url}v1")


@router.post("/traffic", status_code=204, include_in_schema=False)
async def report_traffic(serving: TheServing, report: TrafficReport) -> None:
    serving.reported(report)


def service_view(status: ServiceStatus, serving: Serving) -> ServiceView:
    record, service, gauge = status.record, status.service, status.gauge
    versions = {revision.number: revision.service.version for revision in record.revisions}
    serves = "running" if gauge.ready else "starting" if record.wanted else "idle"
    progress, fault = record.rollout, serving.faults.get(record.id)
    return ServiceView(
        id=record.id,
        kind=record.document.kind,
        name=service.name,
        tenant=service.tenant,
        state="stopping" if record.deleted else serves,
        tier=service.tier,
        pool=record.pool,
        url=serving.url_of(record.port, record.protocol) if record.port else None,
        host=service.host,
        wanted=record.wanted,
        ready=gauge.ready or 0,
        waiting=sum(member.state == "waiting" for member in status.members),
        loans=sum(member.on_loan for member in status.members),
        scale_on=service.scale_on,
        load=gauge.load,
        forecast=gauge.forecast,
        p99=gauge.p99,
        revision=record.stable,
        version=versions[record.stable],
        rollout=progress
        and RolloutView(
            revision=progress.candidate, version=versions[progress.candidate], share=progress.share
        ),
        rolled_back=record.rolled_back,
        reason=record.reason,
        last_fault=Reason("gateway", f"the gateway {fault}") if fault else record.last_fault,
        submitted_at=record.submitted_at,
    )
