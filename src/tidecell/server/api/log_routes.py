"""The routes for the logs of jobs and services."""

import asyncio

from fastapi import APIRouter
from fastapi.responses import StreamingResponse

from tidecell.messages.states import FINISHED
from tidecell.node.logs import gap
from tidecell.server.api import views
from tidecell.server.api.job_routes import One
from tidecell.server.api.models import LogPage
from tidecell.server.api.parameters import LogCursor, TheFollower, TheFollowers, TheWriter
from tidecell.server.api.service_routes import Status

router = APIRouter()

_GONE = (
    "this job's log is gone: logs expire after the `history` setting, are not in backups, "
    "and after a takeover are in the state folder of the server that led before"
)


@router.get("/jobs/{job}/logs", tags=["jobs"])
async def read_logs(
    writer: TheWriter,
    followers: TheFollowers,
    follower: TheFollower,
    record: One,
    cursor: LogCursor = 0,
) -> LogPage:
    """The output of every replica and every start, in the order in which it was written."""
    is_over = record.state in FINISHED
    had_log = bool(is_over and record.run_time and not (record.guest or record.job.driver))
    return await _page(writer, followers, follower, record.id, cursor, is_over, had_log)


@router.get("/services/{service}/logs", tags=["services"])
async def read_service_logs(
    writer: TheWriter,
    followers: TheFollowers,
    follower: TheFollower,
    status: Status,
    cursor: LogCursor = 0,
) -> LogPage:
    return await _page(writer, followers, follower, status.record.id, cursor, status.record.deleted)


@router.get("/following", include_in_schema=False)
async def stay_following(followers: TheFollowers, follower: TheFollower) -> StreamingResponse:
    """A follower keeps its place while this is open, which it is even for a suspended process."""
    return StreamingResponse(followers.stay(follower) if follower else (), media_type="text/plain")


async def _page(
    writer: TheWriter,
    followers: TheFollowers,
    follower: str | None,
    workload: int,
    cursor: int,
    is_over: bool,
    had_log: bool = False,
) -> LogPage:
    def read() -> LogPage:
        excerpt = writer.backend.read_log(workload, cursor)
        if had_log and not excerpt.exists:
            excerpt.outputs.append(gap(_GONE))
        return views.log_page(excerpt, is_over)

    page = await asyncio.to_thread(read)
    if follower:
        # Not `next`, since this answer may never arrive. Trimming always spares the last page.
        followers.reach(follower, workload, None if page.complete else page.start)
    return page
