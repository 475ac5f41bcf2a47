"""The pages that list workloads, show one job, and submit one."""

import asyncio
from dataclasses import replace
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import RedirectResponse

from tidecell.control import Core
from tidecell.messages.access import OWNER
from tidecell.messages.states import FINISHED, State
from tidecell.server.api import changes, views
from tidecell.server.api.deployments import services_named, services_within
from tidecell.server.api.job_routes import explain_job, get_job, with_usage
from tidecell.server.api.models import DecisionView
from tidecell.server.api.names import find_jobs
from tidecell.server.api.parameters import Cursor, TheWriter
from tidecell.server.auth.route_roles import TheUser, scope_for
from tidecell.server.console.cache import ThePageCache
from tidecell.server.console.rendering import render
from tidecell.server.job_changes.rights import may_change
from tidecell.specs import Job
from tidecell.specs.profiles import Profile
from tidecell.specs.tenants import is_within, lineage_of
from tidecell.store import UNFINISHED, JobFilter, Store

router = APIRouter(include_in_schema=False)

_PAGE, _STORY = 50, 100
_Words = Annotated[str, Query(max_length=2000, pattern=r"^[^\x00]*$")]


@router.get("/workloads")
async def show_workloads(
    request: Request,
    writer: TheWriter,
    user: TheUser,
    search: _Words = "",
    state: State | Literal["", "unfinished"] = "",
    tenant: _Words = "",
    mine: bool = False,
    before: Cursor = 0,
) -> Response:
    scope, words = scope_for(user, tenant), search.strip()
    states = UNFINISHED if state == "unfinished" else [state] if state else []
    wanted = JobFilter(
        tenant=scope, states=states, containing=words, user=user.name if mine else None
    )
    records = await asyncio.to_thread(writer.store.jobs, wanted, before, _PAGE + 1, True)
    if words.isascii() and words.isdigit() and len(words) < 19 and not before:
        by_id = writer.store.jobs(replace(wanted, id=int(words), containing=""))
        records = by_id + [each for each in records if each.id != int(words)]
    shows_services = not before and state in ("", "unfinished", State.RUNNING)
    services = services_within(writer.core, scope) if shows_services else []
    matching = [
        each
        for each in services
        if words.lower() in each.document.name.lower() or words == str(each.id)
        if not mine or (each.document.owner or OWNER.name) == user.name
    ]
    return render(
        request,
        "workloads",
        jobs=await run_in_threadpool(with_usage, writer, records[:_PAGE]),
        services=matching[:_PAGE],
        has_more=len(records) > _PAGE,
        filters={"search": search, "state": state, "tenant": tenant}
        | ({"mine": 1} if mine else {}),
        before=before,
        states=["unfinished", *State],
        tenants=tenant_names(writer.core, user.tenant),
    )


@router.get("/workloads/{workload}")
async def show_workload(
    request: Request, writer: TheWriter, user: TheUser, page_cache: ThePageCache, workload: str
) -> Response:
    services = services_named(writer.core, workload, user.tenant)
    # A job's id comes before a service whose name is a number.
    if services and (not workload.isdigit() or str(services[0].id) == workload):
        return RedirectResponse(f"/services/{services[0].id}", 303)
    named = await asyncio.to_thread(find_jobs, writer.store, workload, user.tenant, user.tenant)
    [record] = writer.store.jobs(named, 0, 1)
    [listed] = await run_in_threadpool(with_usage, writer, [record])
    return render(
        request,
        "job",
        job=await get_job(writer, record),
        may_change=may_change(user, record) and not (record.guest or record.job.driver),
        is_finished=record.state in FINISHED,
        why=await page_cache.at(
            ("why", record.id, record.state, user.max_priority),
            lambda: explain_job(writer, user, record),
        ),
        story=await story_of(writer.store, record.id),
        usage=listed.usage,
    )


@router.get("/submit")
async def show_submit(request: Request, writer: TheWriter, user: TheUser) -> Response:
    every = changes.declared(writer.core.configuration, "Profile").values()
    profiles = [each for each in every if isinstance(each, Profile)]
    return render(
        request,
        "submit",
        profiles=[each for each in profiles if each.defaults.keys() <= Job.model_fields.keys()],
        tenants=tenant_names(writer.core, user.tenant),
        needs_image=writer.backend.name == "kubernetes",
    )


async def story_of(store: Store, workload: int, most: int = _STORY) -> list[DecisionView]:
    """Newest first."""
    story = await asyncio.to_thread(store.story, workload, 0, most, "", True)
    return [views.decision_view(*each) for each in story]


def tenant_names(core: Core, scope: str) -> list[str]:
    names = {name for each in core.configuration.tenants for name in lineage_of(each.name)}
    return sorted(name for name in names if is_within(name, scope))
