"""The writer's steps for submitting, applying and deleting documents, for real or as a dry run."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Literal

from tidecell.backends.protocol import AnyKind
from tidecell.control import Core
from tidecell.messages.access import OWNER, User
from tidecell.messages.events import Decision, Notice
from tidecell.messages.inputs import Apply
from tidecell.messages.mentions import suggest_tenant
from tidecell.messages.reasons import Reason, RefusedError, capped_grace
from tidecell.messages.states import State
from tidecell.server import backlog
from tidecell.server.api import quotas
from tidecell.server.api.deployments import plan_deployments
from tidecell.server.api.models import Change, Receipt
from tidecell.server.api.submissions import Numbered, check_job, number
from tidecell.server.api.views import decision_view, why_view
from tidecell.server.auth import permissions
from tidecell.server.batch import Batch
from tidecell.server.forks import Fork, search_time
from tidecell.server.notices.checks import check_channels, check_notify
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
    QuotaRequest,
    Runnable,
    Service,
)
from tidecell.specs.profiles import SHIPPED
from tidecell.store import Deployed, Store, Submitted

_MAX_WAITS = 10
_FEW = 20  # Jobs or documents. A request for no more is as light as any.

# A dry run's step adds the fork that plays it through.
_Rehearsals = list[Fork[Change]]


@dataclass(slots=True)
class _Wishes:
    user: User
    receipts: list[Receipt] = field(default_factory=list)
    configuration: Configuration | None = None
    jobs: list[Job] = field(default_factory=list)
    services: list[Service | Function] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    environment: dict[str, str] | None = None


async def submit(
    writer: Writer, job: Job, environment: dict[str, str] | None, dry_run: bool, user: User = OWNER
) -> Change:
    rehearsals = _Rehearsals() if dry_run else None

    def step(batch: Batch) -> Change:
        jobs = [_admitted(writer, job, user, batch.configuration)]
        backlog.postpone_if_in_the_way(batch, jobs)
        wishes = _Wishes(user, jobs=jobs, environment=environment)
        return _change(writer.store, batch, wishes, rehearsals)

    async with _turn(writer, user, job.size, dry_run):
        return await completed(writer, step, rehearsals, leads=dry_run or bool(job.dependencies))


async def apply(
    writer: Writer,
    documents: Sequence[AnyDocument],
    environment: dict[str, str] | None,
    dry_run: bool = False,
    user: User = OWNER,
) -> Change:
    """Unlike `submit`, it leaves alone a job that is unfinished and was written just so."""
    rehearsals = _Rehearsals() if dry_run else None
    size = sum(each.size if isinstance(each, Job) else 1 for each in documents)
    async with _turn(writer, user, size, dry_run):
        if len(documents) > backlog.SLICE:
            await asyncio.sleep(backlog.REST)  # Others have waited while these were parsed.
        step = applying(writer, documents, environment, rehearsals, user)
        return await completed(writer, step, rehearsals)


async def completed(
    writer: Writer,
    step: Callable[[Batch], Change],
    rehearsals: _Rehearsals | None = None,
    leads: bool = True,
) -> Change:
    """The step's result, once all its jobs are in, or its dry run has been played through."""
    try:
        change = await writer.perform(step, leads)
        if rehearsals:
            return await rehearsals[0].answer()
    finally:
        for each in rehearsals or ():
            each.close()
    for receipt in change.documents if writer.backlog else ():
        if receipt.kind == "Job" and receipt.id:
            await writer.cleared(range(receipt.id, receipt.id + receipt.count))
    return change


def turn_for(writer: Writer, user: User, jobs: int) -> AbstractAsyncContextManager[None]:
    """In the lane for a change to so many jobs."""
    lane = writer.lanes.bulk if jobs > backlog.SLICE else writer.lanes.arrays
    return lane.turn(user.name) if jobs > _FEW else nullcontext()


def _turn(
    writer: Writer, user: User, jobs: int, dry_run: bool
) -> AbstractAsyncContextManager[None]:
    return writer.lanes.rehearsals.turn(user.name) if dry_run else turn_for(writer, user, jobs)


def applying(
    writer: Writer,
    documents: Sequence[AnyDocument],
    environment: dict[str, str] | None,
    rehearsals: _Rehearsals | None = None,
    user: User = OWNER,
) -> Callable[[Batch], Change]:
    """The step of `apply`, which must lead its batch."""

    def step(batch: Batch) -> Change:
        before = batch.core.configuration
        declarations = [each for each in documents if isinstance(each, Declaration)]
        for each in declarations:
            permissions.check_declaration(each.kind, each.name, each, user, before)
        after = writer.backend.hardware.applying(before, declarations)
        _check_unmanaged(batch, after)
        quotas.check_expiries(batch, after)
        admitted = [_admitted(writer, each, user, after) for each in documents]
        _check_distinct(admitted)
        backlog.postpone_if_in_the_way(batch, (d for d in admitted if isinstance(d, Runnable)))
        requests = [each for each in admitted if isinstance(each, QuotaRequest)]
        governance, asked = quotas.asked(batch, requests, user, after)
        wishes = _Wishes(
            user, _receipts(declarations, before, after) + asked, environment=environment
        )
        wishes.configuration = None if after == before else after
        kept = _already_submitted(admitted, writer.store)
        for document in admitted:
            if isinstance(document, Job) and (document.tenant, document.name) in kept:
                wishes.receipts.append(kept[document.tenant, document.name])
            elif isinstance(document, Job):
                wishes.jobs.append(document)
            elif isinstance(document, Service | Function):
                wishes.services.append(document)
            elif isinstance(document, Event):
                wishes.events.append(document)
        wishes.events = [
            permissions.claimed_event(each, user, batch.core, wishes.services)
            for each in wishes.events
        ]
        change = _change(writer.store, batch, wishes, rehearsals)
        batch.governance = batch.governance if change.dry_run else governance
        return change

    return step


async def delete(writer: Writer, kind: str, name: str, dry_run: bool, user: User = OWNER) -> Change:
    rehearsals = _Rehearsals() if dry_run else None

    def step(batch: Batch) -> Change:
        permissions.check_declaration(kind, name, None, user, batch.configuration)
        if kind == "Tenant" and name not in (known := declared(batch.configuration, kind)):
            message = f"there is no Tenant {name!r}{suggest_tenant(name, known)}"
            raise RefusedError(Reason("bad_input", message))
        configuration = writer.backend.hardware.without(batch.core.configuration, kind, name)
        _check_unmanaged(batch, configuration)
        receipts = [Receipt(kind=kind, name=name, result="deleted")]
        return _change(writer.store, batch, _Wishes(user, receipts, configuration), rehearsals)

    async with _turn(writer, user, 0, dry_run):
        return await completed(writer, step, rehearsals)


def replace_declarations(
    writer: Writer, batch: Batch, declarations: list[Declaration], removed: list[tuple[str, str]]
) -> Change:
    """Apply some and delete others, by kind and name, as one change. It must lead its batch."""
    hardware, before = writer.backend.hardware, batch.configuration
    after, deleted = before, []
    for kind, name in removed:
        with suppress(InputError):  # A NodeType may have gone with its last node.
            after = hardware.without(after, kind, name)
            deleted.append(Receipt(kind=kind, name=name, result="deleted"))
    after = hardware.applying(after, declarations)
    quotas.check_expiries(batch, after)
    for each in declarations:
        writer.backend.admit(each, after)
    receipts = _receipts(declarations, before, after) + deleted
    wishes = _Wishes(OWNER, receipts, None if after == before else after)
    return _change(writer.store, batch, wishes, None)


def _check_unmanaged(batch: Batch, after: Configuration) -> None:
    """Its source would silently undo such a change."""
    managed = batch.governance.managed or []
    kinds = {each.kind for each in managed}
    old, new = ({k: declared(each, k) for k in kinds} for each in (batch.configuration, after))
    for each in managed:
        if old[each.kind].get(each.name) != new[each.kind].get(each.name):
            message = f"{each.kind} {each.name} comes from the {each.source}; change it there"
            raise RefusedError(Reason("managed", message), (each.kind, each.name))


def _admitted(
    writer: Writer, document: AnyKind, user: User, configuration: Configuration
) -> AnyKind:
    backend = writer.backend
    claimed = permissions.claimed(document, user, configuration, backend.can_switch_accounts)
    return backend.admit(claimed, configuration)


def declared(configuration: Configuration, kind: str) -> dict[str, Declaration]:
    """The documents of one kind that are in force, by name."""
    if kind == "Nodes":
        return {name: Nodes(names=name, **dict(node)) for name, node in configuration.nodes.items()}
    documents: list[Declaration] = [
        *configuration.node_types.values(),
        *(Pool(name=name) for name in {node.pool for node in configuration.nodes.values()}),
        *configuration.pools.values(),
        *configuration.datasets.values(),
        *configuration.tenants,
        *configuration.windows.values(),
        *configuration.prices.values(),
        *configuration.channels.values(),
        *(SHIPPED | configuration.profiles).values(),
        configuration.settings,
        *filter(
            None,
            [configuration.topology, configuration.identity_provider, configuration.health_check],
        ),
    ]
    return {each.name: each for each in documents if each.kind == kind}


def _change(store: Store, batch: Batch, wishes: _Wishes, rehearsals: _Rehearsals | None) -> Change:
    core, dry_run = batch.core, rehearsals is not None
    # Work in an image has that image's variables, so the submitter's are not even kept for it.
    work = (*wishes.jobs, *wishes.services)
    is_native = any(not (each.has_image or getattr(each, "adopt", None)) for each in work)
    has_images = any(each.has_image for each in work)
    environment = None if has_images and not is_native else wishes.environment
    configuration = wishes.configuration or core.configuration
    check_channels(core.configuration, configuration)
    for job in wishes.jobs:
        check_job(job, configuration)
        check_notify(job, configuration)
    for service in wishes.services:
        check_job(service.as_service().replica(), configuration, service.kind)
    numbered = number(wishes.jobs, store, batch.last_id, wishes.user.tenant)
    last_id = numbered[-1].ids[-1] if numbered else batch.last_id
    deployments, deployed = plan_deployments(core, wishes.services, last_id)
    message = Apply((), wishes.configuration, tuple(deployments), tuple(wishes.events))
    noted = wishes.receipts + [_event_receipt(core, event) for event in wishes.events]
    created = [_job_receipt(job, ids, "created") for job, ids, *_ in numbered]
    change = Change(documents=noted + deployed + created, dry_run=dry_run)
    change.warnings = list(_capped_graces(wishes, configuration))
    if rehearsals is not None:
        rehearsals.append(Fork(lambda: _rehearsed(batch, message, numbered, change)))
        return change
    if is_large := backlog.is_large(numbered):
        batch.postpone_if_busy()
        message.promised = tuple((each.ids[0], each.job) for each in numbered)
    else:
        message.submissions = tuple(s for each in numbered for s in each.submissions())
    revisions = {record.id: record.last_revision for record in core.services()}
    raised = len(core.alerts())
    batch.accept(message)
    if is_large:
        backlog.promise_submission(batch, numbered)
    change.warnings += core.alerts()[raised:]
    batch.last_id = max([last_id, *(deployment.id for deployment in deployments)])
    batch.commit.submitted += [Submitted(job, ids, environment) for job, ids, *_ in numbered]
    for record in core.services() if deployments else ():
        if record.last_revision != revisions.get(record.id):
            batch.commit.deployed.append(Deployed(record.id, record.last_revision, environment))
    for each in noted + [receipt for receipt in deployed if receipt.result == "changed"]:
        if each.result != "unchanged":
            batch.commit.events.append(Notice(batch.now, _news_of(each)))
    return change


def _news_of(receipt: Receipt) -> Reason:
    text = f"{receipt.kind} {receipt.name} was {receipt.result}"
    return Reason(receipt.result, text, {"kind": receipt.kind, "name": receipt.name})


def _capped_graces(wishes: _Wishes, configuration: Configuration) -> Iterator[Reason]:
    for job in (*wishes.jobs, *(each.as_service().replica() for each in wishes.services)):
        cap = job.loan_grace(configuration.settings.max_loan_grace)
        if job.borrow and cap is not None and configuration.settings.lending:
            reason = capped_grace(job.grace, cap)
            reason.reword(f"{job.name}: {reason}")
            yield reason


def _rehearsed(batch: Batch, message: Apply, numbered: list[Numbered], change: Change) -> Change:
    message.submissions = tuple(s for each in numbered for s in each.submissions())
    copy, events = batch.core.rehearse(message, batch.now)
    change.plan = [
        decision_view(None, event)
        for event in events
        if isinstance(event, Notice) or (isinstance(event, Decision) and event.kind != "submitted")
    ]
    explained: set[tuple[str, str]] = set()
    has_time = search_time()
    for each in message.submissions:
        document = (each.job.tenant, each.array or each.job.name)
        record = None if document in explained else copy.record(each.id)
        if record and record.state is State.WAITING:
            change.waits.append(why_view(record, copy.explain(each.id, batch.now, has_time)))
            explained.add(document)
            if len(explained) == _MAX_WAITS:
                break
    return change


def _receipts(
    documents: list[Declaration], before: Configuration, after: Configuration
) -> list[Receipt]:
    kinds = {document.kind for document in documents}
    old, new = ({kind: declared(each, kind) for kind in kinds} for each in (before, after))
    return [
        Receipt(
            kind=d.kind,
            name=d.name,
            result=_result(old[d.kind].get(d.name), new[d.kind].get(d.name)),
        )
        for d in documents
    ]


def _event_receipt(core: Core, event: Event) -> Receipt:
    old = next((each.event for each in core.calendar() if each.event.name == event.name), None)
    return Receipt(kind=event.kind, name=event.name, result=_result(old, event))


def _result(old: object, new: object) -> Literal["created", "changed", "unchanged"]:
    return "created" if old is None else "unchanged" if old == new else "changed"


def _check_distinct(documents: Sequence[AnyDocument]) -> None:
    """Workloads share their tenant's names, whatever their kinds."""
    seen: set[tuple[str | None, str, bool]] = set()
    for each in documents:
        if isinstance(each, Runnable | Event | QuotaRequest):
            tenant = None if each.kind == "Event" else each.tenant
            key = tenant, each.name, each.kind == "QuotaRequest"
            if key in seen:
                raise InputError(
                    f"{each.kind} {each.name!r} is declared twice", (each.kind, each.name)
                )
            seen.add(key)


def _already_submitted(
    documents: Sequence[AnyDocument], store: Store
) -> dict[tuple[str, str], Receipt]:
    """By tenant and name, the jobs that are unfinished and were written just so."""
    jobs = [each for each in documents if isinstance(each, Job)]
    return {
        (job.tenant, job.name): _job_receipt(job, range(first, first + job.size), "unchanged")
        for first, job in store.find_unfinished(jobs).items()
    }


def _job_receipt(job: Job, ids: range, result: Literal["created", "unchanged"]) -> Receipt:
    return Receipt(
        kind=job.kind, name=job.name, result=result, tenant=job.tenant, id=ids[0], count=len(ids)
    )
