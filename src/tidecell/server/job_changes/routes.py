"""The routes that act on a selection of jobs, a slice in each batch."""

import asyncio
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial

from fastapi import APIRouter

from tidecell.messages.access import User, UserRole
from tidecell.messages.changeable import check_keys
from tidecell.messages.inputs import Cancel
from tidecell.messages.reasons import ForbiddenError, Reason, RefusedError
from tidecell.messages.states import FINISHED, State
from tidecell.server import backlog
from tidecell.server.api.changes import turn_for
from tidecell.server.api.parameters import TheWriter
from tidecell.server.auth.job_tokens import BY_A_JOB
from tidecell.server.auth.route_roles import TheUser
from tidecell.server.batch import Batch
from tidecell.server.job_changes.models import (
    JobsChanged,
    JobSelection,
    RerunRequest,
    UpdateRequest,
)
from tidecell.server.job_changes.selection import check_user, select
from tidecell.server.job_changes.steps import Done, Steps
from tidecell.server.writer import Writer
from tidecell.specs import InputError
from tidecell.store import UNFINISHED
from tidecell.store.listings import Listed

router = APIRouter(tags=["jobs"])

_Step = Callable[[Batch, Sequence[int], bool], Done]
_MOST_WARNINGS = 10


@router.post("/jobs/update")
async def update_jobs(writer: TheWriter, user: TheUser, request: UpdateRequest) -> JobsChanged:
    """Change waiting or running jobs in place. The answer names those that differed."""
    if not request.changes:
        raise InputError("say what to change")
    check_keys(request.changes)
    ids = [each.id for each in await _selected(writer, user, request, UNFINISHED)]
    return await _in_slices(writer, user, request, ids, Steps(writer, user, request).update)


@router.post("/jobs/hold")
async def hold_jobs(writer: TheWriter, user: TheUser, request: JobSelection) -> JobsChanged:
    """Keep jobs out of the queue. Those that run are first stopped with their grace."""
    ids = _waiting_first(await _selected(writer, user, request, UNFINISHED))
    return await _in_slices(writer, user, request, ids, Steps(writer, user, request).hold)


@router.post("/jobs/release")
async def release_jobs(writer: TheWriter, user: TheUser, request: JobSelection) -> JobsChanged:
    """Let held jobs into the queue again. The answer names those that were held."""
    ids = [each.id for each in await _selected(writer, user, request, UNFINISHED)]
    return await _in_slices(writer, user, request, ids, Steps(writer, user, request).release)


@router.post("/jobs/requeue")
async def requeue_jobs(writer: TheWriter, user: TheUser, request: JobSelection) -> JobsChanged:
    """Stop jobs with their grace, and queue them again. The answer names those that ran."""
    ids = [each.id for each in await _selected(writer, user, request, UNFINISHED)]
    return await _in_slices(writer, user, request, ids, Steps(writer, user, request).requeue)


@router.post("/jobs/rerun")
async def rerun_jobs(writer: TheWriter, user: TheUser, request: RerunRequest) -> JobsChanged:
    """Queue finished jobs again, each with its id, its log and its checkpoint folder."""
    check_keys(request.changes)
    ids = [each.id for each in await _selected(writer, user, request, FINISHED)]
    steps = Steps(writer, user, request)
    steps.selected = set(ids)
    return await _in_slices(writer, user, request, ids, steps.rerun)


@router.post("/jobs/cancel")
async def cancel_jobs(writer: TheWriter, user: TheUser, request: JobSelection) -> JobsChanged:
    """Cancel jobs. The answer names those that had not finished."""
    ids = _waiting_first(await _selected(writer, user, request, UNFINISHED, must_find=False))
    doomed = [] if request.dry_run else sorted({*writer.core.dependents_of(ids)} - {*ids})
    if len(doomed) > backlog.SLICE:
        # They would otherwise all end in the batch of the job that they need.
        for part in _slices(doomed[::-1]):
            await writer.perform(partial(_cancel_dependents, part))
    return await _in_slices(writer, user, request, ids, Steps(writer, user, request).cancel)


async def _selected(
    writer: Writer,
    user: User,
    request: JobSelection,
    states: Collection[State],
    must_find: bool = True,
) -> list[Listed]:
    if BY_A_JOB.get():
        # Even an admin's job changes only its submitter's jobs.
        if request.user not in (None, user.name):
            raise ForbiddenError(f"a job's own token changes only the jobs of {user.name}")
        request = request.model_copy(update={"user": user.name})
    # Users are not told to members, who can match only their own jobs anyway.
    if request.user and user.is_at_least(UserRole.TENANT_ADMIN):
        users = list(writer.access.users.values())
        await asyncio.to_thread(check_user, writer.store, request.user, user, users)
    find = partial(select, writer.store, request, user, states, must_find)
    found = await asyncio.to_thread(find)
    if (
        found
        and writer.backlog
        and writer.backlog.overlaps(ids := range(found[0].id, found[-1].id + 2))
    ):
        # The rest of an array may still be on its way in.
        await writer.cleared(ids)
        found = await asyncio.to_thread(find)
    return found


def _waiting_first(jobs: list[Listed]) -> list[int]:
    """Or they would start in the room that the others leave. And a job before those it needs."""
    return [each.id for each in sorted(jobs, key=lambda j: (j.state is not State.WAITING, -j.id))]


async def _in_slices(
    writer: Writer, user: User, request: JobSelection, ids: list[int], step: _Step
) -> JobsChanged:
    """If there are several slices, all are checked before the first is changed."""
    slices, answer = _slices(ids), JobsChanged(jobs=[], dry_run=request.dry_run)

    async def perform(part: list[int], is_real: bool) -> Done:
        return await writer.perform(
            lambda batch: replace(step(batch, part, is_real), is_real=is_real), leads=True
        )

    async with turn_for(writer, user, len(ids)):
        for part in slices if slices[1:] and not request.dry_run else ():
            await perform(part, is_real=False)
        for part in slices:
            try:
                done = await perform(part, is_real=not request.dry_run)
            except InputError as error:
                if request.dry_run or not answer.jobs:
                    raise
                why = error.reason if isinstance(error, RefusedError) else error
                answer.warnings.insert(0, Reason("left_over", f"the rest were left alone: {why}"))
                break
            answer.jobs += (record.id for record in done.records)
            answer.warnings = (answer.warnings + done.warnings)[:_MOST_WARNINGS]
    answer.jobs.sort()
    return answer


def _slices(ids: list[int]) -> list[list[int]]:
    return [ids[start : start + backlog.SLICE] for start in range(0, len(ids), backlog.SLICE)]


def _cancel_dependents(ids: list[int], batch: Batch) -> Done:
    reason = Reason("dependency_failed", "a job that it runs after was cancelled")
    for id_ in ids:
        if batch.core.unfinished_among([id_]):
            batch.accept(Cancel(id_, reason))
    return Done([])
