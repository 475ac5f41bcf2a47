"""The routes for jobs. Those that touch the core are async, so they run between batches."""

import asyncio
import time
from dataclasses import replace
from typing import Annotated, NamedTuple

from anyio import from_thread
from fastapi import APIRouter, Depends, Path, Query, Request

from tidecell.messages.reasons import Reason, RefusedError
from tidecell.messages.records import WorkloadRecord
from tidecell.messages.states import FINISHED, State
from tidecell.server import backlog
from tidecell.server.api import changes, models, views
from tidecell.server.api.deletions import Deletion, deletion_of
from tidecell.server.api.idempotency import IDEMPOTENT
from tidecell.server.api.names import find_jobs
from tidecell.server.api.parameters import (
    FollowerKey,
    Paging,
    TheWriter,
    decisions_page,
    follower_named,
)
from tidecell.server.api.redaction import reader
from tidecell.server.api.usage import usage_now, usage_so_far
from tidecell.server.auth.route_roles import TheUser, scope_for
from tidecell.server.batch import Batch
from tidecell.server.forks import Fork, search_time
from tidecell.server.job_changes.remedies import add_command
from tidecell.server.writer import Writer
from tidecell.specs import Job
from tidecell.store import UNFINISHED, JobFilter

router = APIRouter(tags=["jobs"])

_REFERENCE = "An id, or the name of a job or an array."


def _named(
    writer: TheWriter,
    user: TheUser,
    job: Annotated[str, Path(description=_REFERENCE)],
    tenant: Annotated[str | None, Query(description="Whose name it is.")] = None,
) -> JobFilter:
    return find_jobs(writer.store, f"{tenant}/{job}" if tenant else job, user.tenant, user.tenant)


Named = Annotated[JobFilter, Depends(_named)]


def _one(writer: TheWriter, named: Named) -> WorkloadRecord:
    """An array is stood for by its first job that waits, else by the first that needs a look."""
    preferred = ((State.WAITING,), UNFINISHED, (State.FAILED,)) if named.document else ()
    for states in (*preferred, ()):
        if found := writer.store.jobs(replace(named, states=states), limit=1):
            return found[0]
    raise RefusedError(Reason("not_found", "the job has been deleted"))


One = Annotated[WorkloadRecord, Depends(_one)]


@router.post("/jobs", dependencies=IDEMPOTENT)
async def submit_job(
    http: Request, request: models.SubmitRequest, follower: FollowerKey = None
) -> models.Change:
    """Submit a job or an array. It is durable once this answers."""
    # Having FastAPI resolve these as dependencies would add a tenth to each submission.
    writer, followers, user = http.app.state.writer, http.app.state.followers, reader()
    change = await changes.submit(writer, request.job, request.environment, request.dry_run, user)
    if follower and not change.dry_run and (first := change.documents[0].id):
        followers.expect(
            follower_named(user, follower), range(first, first + change.documents[0].count)
        )
    return change


@router.get("/jobs")
def list_jobs(
    writer: TheWriter,
    user: TheUser,
    paging: Paging,
    name: Annotated[str | None, Query(description=f"{_REFERENCE} May be TENANT/NAME.")] = None,
    tenant: Annotated[str | None, Query(description="With its descendants.")] = None,
    state: Annotated[list[State] | None, Query()] = None,
    owner: Annotated[str | None, Query(alias="user", description="Who submitted them.")] = None,
    recent: Annotated[
        bool, Query(description="Only the `limit` jobs that finished last, the latest first.")
    ] = False,
    usage: Annotated[bool, Query(description="With each one's use against its request.")] = False,
) -> models.Page[models.JobView]:
    named = (
        JobFilter()
        if name is None
        else find_jobs(writer.store, name, tenant or user.tenant, user.tenant)
    )
    wanted = replace(named, tenant=scope_for(user, tenant), states=state or ())
    wanted = replace(wanted, user=owner, recent=recent)
    records = writer.store.jobs(wanted, paging.cursor, paging.limit + (not recent))
    jobs = with_usage(writer, records) if usage else list(map(views.job_view, records))
    return paging.page_of(jobs, lambda job: job.id)


def with_usage(writer: Writer, records: list[WorkloadRecord]) -> list[models.JobView]:
    """Call it from a route's thread."""
    placed = [record.id for record in records if record.replicas]
    found = from_thread.run_sync(usage_now, writer, placed) if placed else {}
    found |= usage_so_far(writer.store, [each for each in records if each.id not in found])
    jobs = list(map(views.job_view, records))
    for job in jobs:
        job.usage = found[job.id]
    return jobs


@router.get("/jobs/{job}")
async def get_job(writer: TheWriter, record: One) -> models.JobDetail:
    checkpoints = writer.backend.checkpoint_dir(record.id, record.job.account)
    return views.job_detail(record, checkpoints, writer.core.configuration.settings)


@router.get("/jobs/{job}/why")
async def explain_job(writer: TheWriter, user: TheUser, record: One) -> models.Why:
    def explain(in_a_fork: bool = False) -> models.Why:
        core = writer.core
        current = core.record(record.id)
        found = core.explain(record.id, time.time(), search_time(), in_a_fork) if current else None
        keeps_priority = found and found.remedy and found.remedy.facts["field"] != "priority"
        if found and keeps_priority and record.job.priority < user.max_priority:
            found.remedy = None  # This user could not submit the changed job.
        if found and found.remedy:
            add_command(found.remedy, record, user)
        return views.why_view(current or record, found)

    if record.state in (State.WAITING, State.STOPPING):
        async with writer.lanes.explanations.turn(user.name):
            if writer.core.unfinished_among([record.id]):
                return await Fork(lambda: explain(in_a_fork=True)).answer()
    if not (record.state in FINISHED or writer.core.unfinished_among([record.id])):
        # It has finished since it was read.
        record = next(iter(writer.store.jobs(JobFilter(id=record.id))), record)
    return explain()


@router.get("/jobs/{job}/decisions")
def list_job_decisions(
    writer: TheWriter, record: One, paging: Paging
) -> models.Page[models.DecisionView]:
    return decisions_page(writer, record.id, paging)


@router.get("/decisions")
def list_decisions(
    writer: TheWriter, user: TheUser, paging: Paging
) -> models.Page[models.DecisionView]:
    """Every decision and notice. The `id` of one is a cursor for those after it."""
    return decisions_page(writer, None, paging, user.tenant)


@router.post("/jobs/{job}/cancel")
async def cancel_job(writer: TheWriter, user: TheUser, named: Named) -> models.Affected:
    """Cancel a job, or all of an array. The answer names those that had not finished."""
    document, ids = _document_of(writer, named)
    async with changes.turn_for(writer, user, len(ids)):
        affected = await writer.perform(
            lambda batch: _Cancelled(document, backlog.cancel(batch, ids, document))
        )
        if affected.jobs and writer.backlog and writer.backlog.kind == "cancel":
            await writer.cleared(ids)
    return models.Affected(jobs=affected.jobs)


class _Cancelled(NamedTuple):
    """Names are used again, so the audit log needs the ids."""

    document: Job
    jobs: list[int]

    @property
    def audited(self) -> str:
        if not self.jobs:
            return ""
        span = f"{self.jobs[0]} to {self.jobs[-1]}" if self.jobs[1:] else self.jobs[0]
        return f"{self.document.tenant}/{self.document.name} ({span})"


@router.get("/jobs/{job}/deletion")
def assess_job_deletion(writer: TheWriter, user: TheUser, named: Named) -> Deletion:
    """What deleting a job or array would remove. It is refused if the user may not."""
    first = _one(writer, JobFilter(id=min(ids := writer.store.ids_of(named), default=0)))
    return deletion_of(ids, first.job, user, writer.backend)


@router.delete("/jobs/{job}")
async def delete_job(
    writer: TheWriter, user: TheUser, named: Named, dry_run: bool = False
) -> Deletion:
    """Remove a finished job or array from lists, with its logs, checkpoints and files."""
    document, ids = _document_of(writer, named)
    await writer.cleared(ids)
    deletion = await asyncio.to_thread(assess_job_deletion, writer, user, named)
    unfinished = replace(named, states=UNFINISHED)
    for busy in await asyncio.to_thread(writer.store.jobs, unfinished, limit=1):
        message = f"{busy.job.name} ({busy.id}) is still {busy.state}; cancel it first"
        raise RefusedError(Reason("in_use", message, {"job": busy.id}))

    def step(batch: Batch) -> None:
        if batch.core.unfinished_among(deletion.jobs):
            raise RefusedError(Reason("in_use", f"{document.name} has just been queued again"))
        backlog.delete(batch, deletion.jobs, document)

    if not dry_run:
        async with changes.turn_for(writer, user, len(deletion.jobs)):
            await writer.perform(step)
            await writer.cleared(ids)
            await asyncio.to_thread(lambda: list(map(writer.backend.discard, deletion.jobs)))
    return deletion


def _document_of(writer: Writer, named: JobFilter) -> tuple[Job, range]:
    """With the ids that the name stands for, though some may not be in the store yet."""
    first = named.id or named.document or 0
    document = writer.store.document_of(first)
    return document, range(first, first + (1 if named.id else document.size))
