"""The route that lists many jobs in brief, for tables that show a whole queue."""

import time
from typing import Annotated

from fastapi import APIRouter, Query, Response
from pydantic import Field
from pydantic_core import to_json

from tidecell.messages.states import State
from tidecell.server.api.models import Page
from tidecell.server.api.parameters import Cursor, TheWriter
from tidecell.server.auth.route_roles import TheUser
from tidecell.store import JobFilter
from tidecell.store.summaries import JobSummary, SummaryFilter

_LARGEST_PAGE, _MOST_IDS = 5000, 200

router = APIRouter(tags=["jobs"])

_Id = Annotated[int, Field(ge=0, le=2**53)]


@router.get("/job-summaries", response_model=Page[JobSummary])
def summarise_jobs(
    writer: TheWriter,
    user: TheUser,
    cursor: Cursor = 0,
    limit: Annotated[int, Query(ge=1, le=_LARGEST_PAGE)] = _LARGEST_PAGE,
    state: Annotated[list[State] | None, Query()] = None,
    owner: Annotated[str | None, Query(alias="user", description="Who submitted them.")] = None,
    ids: Annotated[
        list[_Id] | None,
        Query(alias="id", max_length=_MOST_IDS, description="An array's first means all of it."),
    ] = None,
    since: Annotated[
        float | None, Query(ge=0, le=2**53, description="Leaves out those that finished before.")
    ] = None,
) -> Response:
    """`started_at` and `run_time` are those of each job's latest start."""
    # A summary names no other work, so the reader's tenant is all the narrowing it needs.
    jobs = JobFilter(tenant=user.tenant, states=state or (), user=owner)
    found = writer.store.summarise(
        SummaryFilter(jobs, ids or (), since), cursor, limit + 1, time.time()
    )
    page = {"items": found[:limit], "next": found[limit - 1]["id"] if found[limit:] else None}
    return Response(to_json(page), media_type="application/json")
