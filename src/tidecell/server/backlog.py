"""Submitting, cancelling and deleting many jobs, a slice in each batch.

The request's own batch checks all of it, and stores a `Backlog`. From then on it is bound to be
done: each slice stores how far it has got, and a new server goes on from there. There is one
backlog at a time, and a request that could get in its way is postponed until it is cleared.
"""

import re
from collections.abc import Container, Iterable, Sequence
from dataclasses import replace

from tidecell.messages.dependencies import Awaited, ruled_out
from tidecell.messages.events import Decision
from tidecell.messages.inputs import Apply, Cancel, Submission
from tidecell.messages.mentions import mention
from tidecell.messages.reasons import Reason, RefusedError
from tidecell.messages.records import WorkloadRecord
from tidecell.messages.states import Outcome, State
from tidecell.server.api.submissions import Numbered
from tidecell.server.batch import Batch, PostponedError
from tidecell.specs import Configuration, Job, Runnable
from tidecell.specs.base import DEFAULT_POOL
from tidecell.specs.tenants import lineage_of
from tidecell.store import Backlog, Store, Submitted

SLICE = 500  # Jobs.
# Seconds. A large request is parsed in one step and checked in another, and nobody should wait for
# both. So each is followed by time enough to answer those who have waited.
REST = 0.1
# So many cost as much as submitting one job.
_DEPENDENCIES_LIKE_A_JOB, _DELETIONS_LIKE_A_JOB = 100, 5
_INDEXES = re.compile(r"(-[0-9]+)+$")


def is_large(documents: Sequence[Numbered]) -> bool:
    return sum(len(each.ids) * _cost(each.after) for each in documents) > SLICE


def promise_submission(batch: Batch, documents: Sequence[Numbered]) -> None:
    after = {each.ids[0]: list(each.after) for each in documents if each.after}
    stems = _stems(each.job for each in documents)
    batch.backlog = Backlog("submit", documents[0].ids[0], documents[-1].ids[-1], stems, after)
    batch.backlog.expects = {each.ids[0]: each.expects for each in documents if each.expects}


def cancel(batch: Batch, ids: range, document: Job) -> list[int]:
    """Cancel those of a document's jobs that are unfinished, or promise to. Returns their ids."""
    if batch.backlog and batch.backlog.overlaps(ids) and len(ids) > 1:
        raise PostponedError
    unfinished = batch.core.unfinished_among(ids)
    dependents = batch.core.dependents_of(unfinished)
    if len(unfinished) + len(dependents) <= SLICE:
        _cancel(batch, unfinished)
    else:
        batch.postpone_if_busy()
        is_member = document.array and len(ids) == 1
        name = f"job {ids[0]}" if is_member else document.name
        message = f"it runs after {mention(name, document.tenant)}, which was cancelled"
        reason = Reason("dependency_failed", message, {"job": unfinished[0]})
        span = unfinished[0], unfinished[-1]
        batch.backlog = Backlog("cancel", *span, _stems([document]), {}, dependents, reason)
    return unfinished


def delete(batch: Batch, ids: list[int], document: Job) -> None:
    """Delete a finished job, or all that is left of a finished array, or promise to."""
    if len(ids) <= SLICE * _DELETIONS_LIKE_A_JOB:
        batch.commit.deleted += ids
    else:
        batch.postpone_if_busy()
        batch.backlog = Backlog("delete", ids[0], ids[-1], _stems([document]))


def postpone_if_in_the_way(batch: Batch, documents: Iterable[Runnable]) -> None:
    """If they may need the backlog's jobs, or take their names or their room in a queue."""
    if not (backlog := batch.backlog):
        return
    documents = list(documents)
    jobs = [each for each in documents if isinstance(each, Job)]
    names = (name.rpartition("/")[2] for job in jobs for _, name in job.dependencies)
    needed = {_INDEXES.sub("", name) for name in names}
    most = batch.core.size + backlog.last - backlog.first + 1 + sum(job.size for job in jobs)
    shared = _with_ancestors(backlog.stems) & _with_ancestors({job.tenant for job in jobs})
    if (
        any(set(own) & set(backlog.stems.get(t, ())) for t, own in _stems(documents).items())
        or any(not needed.isdisjoint(stems) for stems in backlog.stems.values())
        or any(each.isdecimal() and backlog.first <= float(each) <= backlog.last for each in needed)
        or any(most > _max_queued(batch.configuration, tenant) for tenant in shared)
    ):
        raise PostponedError


def clear_a_slice(batch: Batch, store: Store) -> None:
    """It must lead its batch."""
    backlog = batch.backlog
    assert backlog
    if backlog.kind == "submit":
        backlog = replace(backlog, first=_submit_slice(batch, backlog, store))
    elif backlog.kind == "delete":
        ids = range(backlog.first, backlog.last + 1)[: SLICE * _DELETIONS_LIKE_A_JOB]
        batch.commit.deleted += ids
        backlog = replace(backlog, first=ids.stop)
    elif backlog.dependents:
        # A job comes after all that it needs, so ending the last ends no other.
        _cancel(batch, reversed(backlog.dependents[-SLICE:]), backlog.reason)
        backlog = replace(backlog, dependents=backlog.dependents[:-SLICE])
    else:
        # From the last, so that those which wait do not start in the room that others leave.
        ids = range(backlog.last, backlog.first - 1, -1)[:SLICE]
        _cancel(batch, ids)
        backlog = replace(backlog, last=ids[-1] - 1)
    batch.backlog = backlog if backlog.first <= backlog.last else None


def _cancel(batch: Batch, ids: Iterable[int], reason: Reason | None = None) -> None:
    for id_ in ids:
        if batch.core.unfinished_among((id_,)):
            batch.accept(Cancel(id_, reason))


def _submit_slice(batch: Batch, backlog: Backlog, store: Store) -> int:
    """Returns the first id that is left."""
    first, room = backlog.first, float(SLICE)
    for document, job in store.documents_between(first, min(backlog.last, first + SLICE - 1)):
        after, ids = backlog.after.get(document, []), range(document, document + job.size)
        part = range(first, ids.stop)[: max(1, int(room / _cost(after)))]
        awaited = Awaited(tuple(after), backlog.expects.get(document))
        batch.commit.submitted.append(Submitted(job, part, None, document))
        try:
            submissions = Numbered(job, ids, *still_awaited(batch, store, awaited)).submissions(
                part
            )
            batch.accept(Apply(tuple(replace(each, counts_as=0) for each in submissions)))
        except RefusedError as error:
            _end_unstarted(batch, Numbered(job, ids, *awaited).submissions(part), error.reason)
        first, room = part.stop, room - len(part) * _cost(after)
        if room < 1 or first < ids.stop:
            break
    return first


def still_awaited(
    batch: Batch, store: Store, awaited: Awaited, coming: Container[int] = ()
) -> Awaited:
    """Without the jobs that have finished, unless they are `coming` again.

    Raises RefusedError if one of those rules it out.
    """
    finished = {id_ for id_ in awaited.after if id_ not in coming}
    finished.difference_update(batch.core.unfinished_among(finished))
    if not finished:
        return awaited
    unstarted = {r.id: r for r in batch.commit.changes.workloads if r.id in finished}
    ended = store.outcomes(finished) | dict.fromkeys(unstarted, False)
    if (id_ := awaited.ruled_out_by(ended)) is not None:
        job = (unstarted.get(id_) or store.record_of(id_)).job
        raise RefusedError(ruled_out(mention(job.name, job.tenant), id_, ended[id_]))
    return awaited.without(ended)


def _end_unstarted(batch: Batch, submissions: list[Submission], reason: Reason) -> None:
    """Since they were promised, a job that they need has failed, or their hardware has gone."""
    now, cancelled = batch.now, Outcome.CANCELLED
    for each in submissions:
        job = each.job
        record = WorkloadRecord(each.id, job, job.pool or DEFAULT_POOL, now, finished_at=now)
        record.array, record.array_index = each.array, each.array_index
        record.after, record.expects = each.after, each.expects
        record.state, record.outcome, record.reason = State.CANCELLED, cancelled, reason
        batch.commit.changes.workloads.append(record)
        who = now, each.id, job.name, job.tenant
        batch.commit.events += [
            Decision(*who, "submitted", priority=job.priority),
            Decision(*who, "finished", reason, cancelled, priority=job.priority),
        ]


def _cost(after: Sequence[int]) -> float:
    return 1 + len(after) / _DEPENDENCIES_LIKE_A_JOB


def _stems(documents: Iterable[Runnable]) -> dict[str, list[str]]:
    found: dict[str, set[str]] = {}
    for each in documents:
        found.setdefault(each.tenant, set()).add(_INDEXES.sub("", each.name))
    return {tenant: sorted(stems) for tenant, stems in found.items()}


def _with_ancestors(tenants: Iterable[str]) -> set[str]:
    return {each for tenant in tenants for each in lineage_of(tenant)}


def _max_queued(configuration: Configuration, tenant: str) -> int:
    stated = next((t.max_queued for t in configuration.tenants if t.name == tenant), None)
    return configuration.settings.max_queued if stated is None else stated
