"""The writer's steps for submitting, applying and deleting documents, for real or as a dry run."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from tidecell.control import Core
from tidecell.messages.events import Decision, Notice
from tidecell.messages.inputs import Apply
from tidecell.messages.reasons import Reason
from tidecell.messages.states import State
from tidecell.server.batch import Batch
from tidecell.server.deployments import plan_deployments
from tidecell.server.models import Change, Receipt
from tidecell.server.submissions import check_job, number, size_of
from tidecell.server.views import decision_view, why_view
from tidecell.server.writer import Writer
from tidecell.specs import (
    AnyDocument,
    Configuration,
    Declaration,
    Event,
    Function,
    InputError,
    Job,
    Nodes,
    Pool,
    Service,
)
from tidecell.store import UNFINISHED, Deployed, Store, Submitted

_MAX_WAITS = 10


@dataclass(slots=True)
class _Wishes:
    receipts: list[Receipt] = field(default_factory=list)
    configuration: Configuration | None = None
    jobs: list[Job] = field(default_factory=list)
    services: list[Service | Function] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    environment: dict[str, str] | None = None


async def submit(
    writer: Writer, job: Job, environment: dict[str, str] | None, dry_run: bool
) -> Change:
    def step(batch: Batch) -> Change:
        jobs = [writer.backend.admit(job, batch.configuration)]
        return _change(writer.store, batch, _Wishes(jobs=jobs, environment=environment), dry_run)

    return await writer.perform(step, leads=dry_run or bool(job.after))


async def apply(
    writer: Writer,
    documents: Sequence[AnyDocument],
    environment: dict[str, str] | None,
    dry_run: bool = False,
) -> Change:
    """Unlike `submit`, it leaves alone a job that is unfinished and was written just so."""

    def step(batch: Batch) -> Change:
        _check_distinct(documents)
        before = batch.core.configuration
        declarations = [each for each in documents if isinstance(each, Declaration)]
        after = writer.backend.hardware.applying(before, declarations)
        wishes = _Wishes(configuration=None if after == before else after, environment=environment)
        wishes.receipts = [_receipt(each, before, after) for each in declarations]
        for each in [writer.backend.admit(each, after) for each in documents]:
            if isinstance(each, Service | Function):
                wishes.services.append(each)
            elif isinstance(each, Event):
                wishes.events.append(each)
            elif isinstance(each, Job) and (kept := _already_submitted(each, writer.store)):
                wishes.receipts.append(kept)
            elif isinstance(each, Job):
                wishes.jobs.append(each)
        return _change(writer.store, batch, wishes, dry_run)

    return await writer.perform(step, leads=True)


async def delete(writer: Writer, kind: str, name: str, dry_run: bool) -> Change:
    def step(batch: Batch) -> Change:
        configuration = writer.backend.hardware.without(batch.core.configuration, kind, name)
        receipts = [Receipt(kind=kind, name=name, result="deleted")]
        return _change(writer.store, batch, _Wishes(receipts, configuration), dry_run)

    return await writer.perform(step, leads=True)


def declared(configuration: Configuration, kind: str) -> dict[str, Declaration]:
    """The documents of one kind that are in force, by name."""
    documents: list[Declaration] = [
        *configuration.node_types.values(),
        *(Nodes(names=name, **dict(node)) for name, node in configuration.nodes.items()),
        *(Pool(name=node.pool) for node in configuration.nodes.values()),
        *configuration.pools.values(),
        *configuration.datasets.values(),
        *configuration.tenants,
        *configuration.windows.values(),
        configuration.settings,
    ]
    return {each.name: each for each in documents if each.kind == kind}


def _change(store: Store, batch: Batch, wishes: _Wishes, dry_run: bool) -> Change:
    core = batch.core
    # A pod's variables are its image's, so the submitter's are not even kept.
    in_pods = any(each.has_image for each in (*wishes.jobs, *wishes.services))
    environment = None if in_pods else wishes.environment
    configuration = wishes.configuration or core.configuration
    for job in wishes.jobs:
        check_job(job, configuration)
    for service in wishes.services:
        check_job(service.as_service().replica(), configuration, service.kind)
    numbered = number(wishes.jobs, store, batch.last_id)
    submissions = tuple(each for *_, members in numbered for each in members)
    last_id = batch.last_id + len(submissions)
    deployments, deployed = plan_deployments(core, wishes.services, last_id)
    message = Apply(submissions, wishes.configuration, tuple(deployments), tuple(wishes.events))
    noted = wishes.receipts + [_event_receipt(core, event) for event in wishes.events]
    created = [_job_receipt(job, ids, "created") for job, ids, _ in numbered]
    change = Change(documents=noted + deployed + created, dry_run=dry_run)
    if dry_run:
        _rehearse(batch, message, change)
        return change
    revisions = {record.id: record.last_revision for record in core.services()}
    raised = len(core.alerts())
    batch.accept(message)
    change.warnings = core.alerts()[raised:]
    batch.last_id = max([last_id, *(deployment.id for deployment in deployments)])
    batch.commit.submitted += [Submitted(job, ids, environment) for job, ids, _ in numbered]
    for record in core.services() if deployments else ():
        if record.last_revision != revisions.get(record.id):
            batch.commit.deployed.append(Deployed(record.id, record.last_revision, environment))
    for each in noted + [receipt for receipt in deployed if receipt.result == "changed"]:
        if each.result != "unchanged":
            text = f"{each.kind} {each.name} was {each.result}"
            reason = Reason(each.result, text, {"kind": each.kind, "name": each.name})
            batch.commit.events.append(Notice(batch.now, reason))
    return change


def _rehearse(batch: Batch, message: Apply, change: Change) -> None:
    copy, events = batch.core.rehearse(message, batch.now)
    change.plan = [
        decision_view(None, event)
        for event in events
        if isinstance(event, Notice) or (isinstance(event, Decision) and event.kind != "submitted")
    ]
    explained: set[tuple[str, str]] = set()
    for each in message.submissions:
        document = (each.job.tenant, each.array or each.job.name)
        record = None if document in explained else copy.record(each.id)
        if record and record.state is State.WAITING:
            change.waits.append(why_view(record, copy.explain(each.id, batch.now)))
            explained.add(document)
            if len(explained) == _MAX_WAITS:
                break


def _receipt(document: Declaration, before: Configuration, after: Configuration) -> Receipt:
    old, new = (declared(each, document.kind).get(document.name) for each in (before, after))
    return Receipt(kind=document.kind, name=document.name, result=_result(old, new))


def _event_receipt(core: Core, event: Event) -> Receipt:
    old = next((each.event for each in core.calendar() if each.event.name == event.name), None)
    return Receipt(kind=event.kind, name=event.name, result=_result(old, event))


def _result(old: object, new: object) -> Literal["created", "changed", "unchanged"]:
    return "created" if old is None else "unchanged" if old == new else "changed"


def _check_distinct(documents: Sequence[AnyDocument]) -> None:
    """Workloads share their tenant's names, whatever their kinds."""
    seen: set[tuple[str | None, str]] = set()
    for each in documents:
        if not isinstance(each, Declaration):
            key = (None if isinstance(each, Event) else each.tenant, each.name)
            if key in seen:
                raise InputError(
                    f"{each.kind} {each.name!r} is declared twice", (each.kind, each.name)
                )
            seen.add(key)


def _already_submitted(job: Job, store: Store) -> Receipt | None:
    latest = store.latest_named(job.name).get(job.tenant)
    unfinished = store.jobs(replace(latest, states=UNFINISHED), limit=1) if latest else []
    if not unfinished or store.document_of(unfinished[0].id) != job:
        return None
    assert latest
    first = latest.id or latest.document or 0
    return _job_receipt(job, range(first, first + size_of(job)), "unchanged")


def _job_receipt(job: Job, ids: range, result: Literal["created", "unchanged"]) -> Receipt:
    return Receipt(
        kind=job.kind, name=job.name, result=result, tenant=job.tenant, id=ids[0], count=len(ids)
    )
