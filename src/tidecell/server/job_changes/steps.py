"""What each request does to one slice of its jobs, as a step of the writer.

A step checks all of its slice before it changes any of it, and reads the jobs anew, since they may
have moved on since they were selected.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from tidecell.messages import inputs
from tidecell.messages.access import User
from tidecell.messages.changeable import changed, in_words
from tidecell.messages.dependencies import Awaited
from tidecell.messages.reasons import Reason, RefusedError
from tidecell.messages.records import WorkloadRecord
from tidecell.messages.states import FINISHED
from tidecell.server import backlog
from tidecell.server.api.submissions import check_job, need_of
from tidecell.server.auth import permissions
from tidecell.server.batch import Batch
from tidecell.server.job_changes import rights
from tidecell.server.job_changes.models import JobSelection, RerunRequest, UpdateRequest
from tidecell.server.job_changes.rights import title_of
from tidecell.server.notices.checks import check_notify
from tidecell.server.writer import Writer
from tidecell.specs import InputError, Job
from tidecell.specs.jobs import DEPENDENCY_KEYS
from tidecell.store import JobFilter

_MOST_NAMED = 50


@dataclass(slots=True)
class Done:
    """What a step did, or would."""

    records: Sequence[WorkloadRecord]
    warnings: list[Reason] = field(default_factory=list)
    what: str = ""
    is_real: bool = True

    @property
    def audited(self) -> str | None:
        if not (self.is_real and self.records):
            return None
        names = [f"{each.job.tenant}/{title_of(each)}" for each in self.records[:_MOST_NAMED]]
        names += [f"{len(self.records) - _MOST_NAMED:,} more"] * (len(self.records) > _MOST_NAMED)
        return ": ".join(filter(None, (", ".join(names), self.what)))


class Steps:
    """For one request. Each step takes a batch, some ids, and whether to do more than check."""

    def __init__(self, writer: Writer, user: User, request: JobSelection) -> None:
        self._writer, self._user, self._request = writer, user, request
        self._latest: tuple[Job, Job] | None = None  # A document, and that with the changes.
        self._checked = Counter[str]()  # Reruns that are not in their tenants' queues yet.
        self.selected: Collection[int] = ()

    def cancel(self, batch: Batch, ids: Sequence[int], is_real: bool) -> Done:
        records = self._unfinished(batch, ids)
        for record in records if is_real else ():
            if batch.core.unfinished_among([record.id]):
                batch.accept(inputs.Cancel(record.id))
        return Done(records)

    def hold(self, batch: Batch, ids: Sequence[int], is_real: bool) -> Done:
        user, records = self._user, self._own(self._unfinished(batch, ids))
        holds = [(record, rights.held_by(user, record)) for record in records]
        # An admin's hold takes the place of the owner's, but not the other way round.
        holds = [(r, h) for r, h in holds if not r.held or h.is_firmer_than(r.held)]
        for record, held in holds if is_real else ():
            batch.accept(inputs.Hold(record.id, held))
        return Done([record for record, _ in holds])

    def release(self, batch: Batch, ids: Sequence[int], is_real: bool) -> Done:
        records = [each for each in self._own(self._unfinished(batch, ids)) if each.held]
        for record in records:
            rights.check_releasing(self._user, record)
        for record in records if is_real else ():
            batch.accept(inputs.Release(record.id))
        return Done(records)

    def requeue(self, batch: Batch, ids: Sequence[int], is_real: bool) -> Done:
        records = self._own(self._unfinished(batch, ids))
        records = [each for each in records if each.running_since is not None]
        for record in records if is_real else ():
            batch.accept(inputs.Requeue(record.id))
        return Done(records)

    def update(self, batch: Batch, ids: Sequence[int], is_real: bool) -> Done:
        request, records = self._request, self._own(self._unfinished(batch, ids))
        assert isinstance(request, UpdateRequest)
        revised = [(record, self._revised(batch, record, request)) for record in records]
        revised = [(record, job) for record, job in revised if record.job.differences(job)]
        revisions = (inputs.Revision(r.id, job, self._awaited(r, job)) for r, job in revised)
        what = in_words(request.changes, request.role)
        message = inputs.Update(tuple(revisions), Reason("updated", f"it was given {what}"))
        warnings = batch.core.foresee(message, batch.now)
        if not self._writer.backend.can_extend_time_limits:
            warnings += filter(None, (_old_limit_stays(*each) for each in revised))
        if is_real:
            batch.accept(message)
        return Done([record for record, _ in revised], warnings, what)

    def rerun(self, batch: Batch, ids: Sequence[int], is_real: bool) -> Done:
        request, writer = self._request, self._writer
        assert isinstance(request, RerunRequest)
        if batch.backlog and batch.backlog.kind != "submit":
            batch.postpone_if_busy()  # It may be about to delete or cancel these.
        states = FINISHED.intersection(request.states or FINISHED)
        records = self._own(writer.store.jobs(JobFilter(ids=ids, states=states)))
        backlog.postpone_if_in_the_way(batch, (record.job for record in records))
        submissions = [self._submission(batch, record, request, ids) for record in records]
        if not is_real:
            self._count_earlier_slices(submissions)
        what = in_words(request.changes, request.role)
        reason = Reason("updated", f"it was given {what}") if what else None
        message = inputs.Rerun(tuple(submissions), tuple(records), reason)
        batch.core.foresee(message, batch.now)
        forgotten = self._without_environment(records)
        given = request.environment is not None
        own = [each for each in forgotten if given and rights.is_owner(self._user, each.job)]
        if is_real:
            batch.accept(message)
            batch.commit.environments += [(each.id, request.environment) for each in own]
        what = in_words(request.changes | {"hold": True}, request.role) if request.hold else what
        return Done(records, [_environment_gone(each, each in own) for each in forgotten], what)

    def _unfinished(self, batch: Batch, ids: Sequence[int]) -> list[WorkloadRecord]:
        records, states = filter(None, map(batch.core.record, ids)), self._request.states
        return [r for r in records if not r.outcome and (not states or r.state in states)]

    def _own(self, records: list[WorkloadRecord]) -> list[WorkloadRecord]:
        for record in records:
            rights.check_changing(self._user, record)
        return records

    def _revised(self, batch: Batch, record: WorkloadRecord, request: UpdateRequest) -> Job:
        """Its document with the changes, checked as a submission is. An array's are alike."""
        old, configuration = record.job, batch.configuration
        if request.changes.get("array_limit") is not None and not record.array:
            raise InputError(f"{title_of(record)} is in no array, so it has no array_limit")
        if self._latest and self._latest[0].model_copy(update={"name": old.name}) == old:
            return self._latest[1].model_copy(update={"name": old.name})
        job = changed(old, request.changes, request.role)
        permissions.check_sizing(self._user, [job])
        check_job(job, configuration)
        # A channel that has gone since must not keep a job from any other change.
        if "notify" in request.changes:
            check_notify(job, configuration)
        archives = self._writer.backend.archives
        if job.archive and archives and not archives.has(job.archive):
            message = f"the folder of {title_of(record)} is no longer kept; submit it anew"
            raise RefusedError(Reason("not_kept", message, {"job": record.id}))
        self._latest = old, self._writer.backend.admit(job, configuration)
        return self._latest[1]

    def _awaited(self, record: WorkloadRecord, job: Job) -> Awaited | None:
        """None if it keeps its dependencies."""
        if set(DEPENDENCY_KEYS).isdisjoint(record.job.differences(job)):
            return None
        store, scope = self._writer.store, self._user.tenant
        return Awaited.of(need_of(job, key, name, store, scope) for key, name in job.dependencies)

    def _submission(
        self, batch: Batch, record: WorkloadRecord, request: RerunRequest, ids: Sequence[int]
    ) -> inputs.Submission:
        writer = self._writer
        can_switch = writer.backend.can_switch_accounts
        rights.check_rerunning(record, batch.access, batch.configuration, can_switch)
        rights.check_releasing(self._user, record)
        job = self._revised(batch, record, request).model_copy(update={"hold": request.hold})
        awaited = self._awaited(record, job) or record.awaited
        try:
            awaited = backlog.still_awaited(batch, writer.store, awaited, coming=self.selected)
        except RefusedError as error:
            error.reason.reword(f"{title_of(record)} cannot run again: {error.reason}")
            raise RefusedError(error.reason) from None
        if any(needed >= record.id for needed in awaited.after):
            message = f"{title_of(record)} can run only after jobs that were submitted before it"
            raise RefusedError(Reason("cannot_change", message, {"job": record.id}))
        # While earlier slices have only been checked, the core does not have their jobs.
        known = {*batch.core.unfinished_among(awaited.after), *ids} if awaited.after else ()
        after = tuple(needed for needed in awaited.after if needed in known)
        return inputs.Submission(
            record.id, job, after, record.array, record.array_index, expects=awaited.expects
        )

    def _count_earlier_slices(self, submissions: list[inputs.Submission]) -> None:
        earlier = dict(self._checked)
        for position, each in enumerate(submissions):
            tenant = each.job.tenant
            submissions[position] = replace(each, counts_as=1 + earlier.pop(tenant, 0))
            self._checked[tenant] += 1

    def _without_environment(self, records: list[WorkloadRecord]) -> list[WorkloadRecord]:
        """One job for each document. A pod has its image's variables."""
        documents = {(r.job.tenant, r.array or r.id): r for r in records if not r.job.has_image}
        return [r for r in documents.values() if self._writer.store.environment_of(r.id) is None]


def _old_limit_stays(record: WorkloadRecord, job: Job) -> Reason | None:
    old, new = record.job.time_limit, job.time_limit
    if record.running_since is None or old is None or (new is not None and new <= old):
        return None
    message = (
        f"a pod's deadline cannot be put off, so at its old limit {title_of(record)} is stopped "
        "with its grace and started again"
    )
    return Reason("restarted", message, {"job": record.id})


def _environment_gone(record: WorkloadRecord, gets_callers: bool) -> Reason:
    gets = "yours as it is now" if gets_callers else "only the server's PATH and the like"
    message = f"no environment is kept for {record.array or title_of(record)}, so it gets {gets}"
    return Reason("not_kept", message, {"job": record.id})
