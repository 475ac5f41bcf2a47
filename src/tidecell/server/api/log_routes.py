"""The routes for the logs of jobs and services."""

import asyncio
from typing import Annotated

from fastapi import APIRouter, Depends, Query
from fastapi.responses import StreamingResponse

from tidecell.messages.records import WorkloadRecord
from tidecell.messages.states import FINISHED
from tidecell.node.logs import Part, gap
from tidecell.server.api import views
from tidecell.server.api.job_routes import One
from tidecell.server.api.models import LogPage
from tidecell.server.api.parameters import LogCursor, TheFollower, TheFollowers, TheWriter
from tidecell.server.api.service_routes import Status
from tidecell.specs.errors import InputError, quote

router = APIRouter()

GONE = gap(
    "this job's log is gone: logs expire after the `history` setting, are not in backups, "
    "and after a takeover are in the state folder of the server that led before"
)


async def _part(
    role: Annotated[str | None, Query(description="Only this role's output.")] = None,
    replica: Annotated[int | None, Query(ge=0, description="Only this replica's.")] = None,
    tail: Annotated[
        int | None, Query(ge=0, description="In place of a cursor: from its last so many lines.")
    ] = None,
) -> Part:
    return Part(role, replica, tail)


ThePart = Annotated[Part, Depends(_part)]


@router.get("/jobs/{job}/logs", tags=["jobs"])
async def read_logs(
    writer: TheWriter,
    followers: TheFollowers,
    follower: TheFollower,
    record: One,
    part: ThePart,
    cursor: LogCursor = 0,
) -> LogPage:
    """The output of every replica and every start, in the order in which it was written."""
    _check_part(record, part)
    is_over = record.state in FINISHED
    return await _page(
        writer, followers, follower, record.id, cursor, part, is_over, had_log(record)
    )


@router.get("/services/{service}/logs", tags=["services"])
async def read_service_logs(
    writer: TheWriter,
    followers: TheFollowers,
    follower: TheFollower,
    status: Status,
    part: ThePart,
    cursor: LogCursor = 0,
) -> LogPage:
    if part.role is not None:
        raise InputError("a service has no roles; choose a replica")
    record = status.record
    return await _page(writer, followers, follower, record.id, cursor, part, record.deleted)


@router.get("/following", include_in_schema=False)
async def stay_following(followers: TheFollowers, follower: TheFollower) -> StreamingResponse:
    """A follower keeps its place while this is open, which it is even for a suspended process."""
    return StreamingResponse(followers.stay(follower) if follower else (), media_type="text/plain")


def had_log(record: WorkloadRecord) -> bool:
    """Whether it has finished, and must have left one."""
    is_own = not (record.guest or record.job.driver)
    return bool(record.state in FINISHED and record.run_time and is_own)


def _check_part(record: WorkloadRecord, part: Part) -> None:
    if part.role is None and part.replica is None:
        return
    name, counts = record.job.name, record.job.replicas_by_role()
    if part.role is not None and part.role not in counts:
        raise InputError(f"{name} has no role {quote(part.role)}; it has {', '.join(counts)}")
    most = max(count.high for role, count in counts.items() if part.role in (None, role))
    # A job that was changed may have had more replicas before.
    if part.replica is not None and part.replica >= max(most, record.attempts):
        has = "only replica 0" if most == 1 else f"replicas 0 to {most - 1}"
        raise InputError(f"{part.role or name} has no replica {part.replica}; it has {has}")


async def _page(
    writer: TheWriter,
    followers: TheFollowers,
    follower: str | None,
    workload: int,
    cursor: int,
    part: Part,
    is_over: bool,
    is_expected: bool = False,
) -> LogPage:
    def read() -> LogPage:
        excerpt = writer.backend.read_log(workload, cursor, part)
        if is_expected and not excerpt.exists:
            excerpt.outputs.append(GONE)
        return views.log_page(excerpt, is_over)

    page = await asyncio.to_thread(read)
    if follower:
        # Not `next`, since this answer may never arrive. Trimming always spares the last page.
        followers.reach(follower, workload, None if page.complete else page.start)
    return page
