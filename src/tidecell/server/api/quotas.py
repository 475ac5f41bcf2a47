"""The writer's steps for quota requests: asking, judging, and the start and end of a grant."""

from dataclasses import replace
from math import inf

from tidecell.control import Core
from tidecell.messages.access import User
from tidecell.messages.events import Decision, Notice
from tidecell.messages.governance import Governance, RequestRecord
from tidecell.messages.inputs import Apply
from tidecell.messages.mentions import suggest_tenant
from tidecell.messages.reasons import ForbiddenError, Reason, RefusedError
from tidecell.server.api.models import Assessment, Receipt
from tidecell.server.api.views import decision_view
from tidecell.server.auth.permissions import check_cells_to_give, governs
from tidecell.server.batch import Batch
from tidecell.specs import Configuration, QuotaRequest
from tidecell.specs.errors import quote, suggest
from tidecell.specs.tenants import is_within

_MOST_PENDING = 100  # For each tenant.
_GRANTED = ("approved", "active")


def find_request(governance: Governance, reference: str, user: User) -> RequestRecord:
    seen = {k: r for k, r in governance.requests.items() if user.covers(r.request.tenant)}
    found = [each for key, each in seen.items() if reference in (key, each.request.name)]
    if len(found) > 1:
        keys = ", ".join(each.request.key for each in found)
        raise RefusedError(Reason("ambiguous", f"{quote(reference)} could be any of {keys}"))
    if not found:
        hint = suggest(reference, [each.request.name for each in seen.values()])
        raise RefusedError(
            Reason("not_found", f"there is no QuotaRequest {quote(reference)}{hint}")
        )
    return found[0]


def asked(
    batch: Batch, requests: list[QuotaRequest], user: User, configuration: Configuration
) -> tuple[Governance, list[Receipt]]:
    """What would be stored. It changes nothing itself."""
    records, receipts = dict(batch.governance.requests), []
    for request in requests:
        old = records.get(request.key)
        old = None if old and old.state == "expired" else old
        is_same = old is not None and old.request == request and old.state != "refused"
        if not is_same:
            _check_request(request, old, records, configuration, batch.now)
            records[request.key] = RequestRecord(request, user.name, batch.now)
        who = {"kind": request.kind, "name": request.name, "tenant": request.tenant}
        receipts.append(
            Receipt(**who, result="unchanged" if is_same else "changed" if old else "created")
        )
    return replace(batch.governance, requests=records) if requests else batch.governance, receipts


def assess(core: Core, governance: Governance, record: RequestRecord, now: float) -> Assessment:
    """Those affected are as if it began now. It plays that through, so call it in a fork."""
    try:
        first, *_ = _configurations_with(core, governance, record, now)
        _, events = core.rehearse(Apply(configuration=first), now)
    except RefusedError as error:
        return Assessment(fits=False, reason=error.reason)
    told = (event for event in events if isinstance(event, Decision | Notice))
    return Assessment(fits=True, plan=[decision_view(None, event) for event in told])


def _configurations_with(
    core: Core, governance: Governance, record: RequestRecord, now: float
) -> list[Configuration]:
    """Beside every grant that overlaps it, in order. Raises RefusedError if any does not fit."""
    request = record.request
    start, end = _period(record, now)
    if end <= now:
        raise RefusedError(Reason("over", "its period is over"))
    if fault := _misfit(request, core.configuration):
        raise RefusedError(Reason("misfit", fault))
    others = [r for r in governance.requests.values() if r.state in _GRANTED and r is not record]
    spans = [(each.request, *_period(each, now)) for each in others]
    # It may lean on a grant to its own tenant or an ancestor, so their ends count too.
    edges = [first for _, first, _ in spans]
    edges += [last for each, _, last in spans if is_within(request.tenant, each.tenant)]
    moments = sorted({max(start, now), *(edge for edge in edges if max(start, now) < edge < end)})
    found = []
    for moment in moments:
        grants = (*(each for each, first, last in spans if first <= moment < last), request)
        found.append(core.configuration.model_copy(update={"grants": grants}))
        core.check_fit(found[-1])
    return found


def check_expiries(batch: Batch, after: Configuration) -> None:
    """Refuse tenants that fit only thanks to a grant, which could then never end."""
    if not after.grants or _claims(after) == _claims(batch.configuration):
        return
    ends = {key: record.end or inf for key, record in batch.governance.requests.items()}
    left = sorted(after.grants, key=lambda grant: ends.get(grant.key, inf))
    while left:
        ended = left.pop(0)
        if not left or any(is_within(each.tenant, ended.tenant) for each in left):
            later = after.model_copy(update={"grants": tuple(left)})
            try:
                batch.core.check_fit(later)
            except RefusedError as error:
                reason = replace(error.reason, message=f"{error.reason}, once grants have expired")
                raise RefusedError(reason, error.subject) from None


def decide(
    batch: Batch, reference: str, user: User, approves: bool, note: str, asked_at: float | None
) -> RequestRecord:
    record = find_request(batch.governance, reference, user)
    request = record.request
    check_judge(user, request, batch.configuration)
    if record.state != "pending":
        raise RefusedError(Reason("in_use", f"{request.key} is already {record.state}"))
    if asked_at not in (None, record.asked_at):
        raise RefusedError(Reason("in_use", f"{request.key} has changed; read it again"))
    try:
        if approves:
            _configurations_with(batch.core, batch.governance, record, batch.now)
    except RefusedError as error:
        message = f"{request.key} does not fit: {error.reason}"
        raise RefusedError(replace(error.reason, message=message)) from None
    start = _period(record, batch.now)[0] if approves else None
    _move(
        batch,
        replace(
            record,
            state="approved" if approves else "refused",
            decided_by=user.name,
            note=note,
            start=start,
        ),
    )
    if approves:
        tend(batch)
    return batch.governance.requests[request.key]


def check_judge(user: User, request: QuotaRequest, configuration: Configuration) -> None:
    if not governs(user, request.tenant):
        raise ForbiddenError(f"only an admin above {request.tenant} may judge its requests")
    if request.guarantee:
        check_cells_to_give(user, configuration, (request.kind, request.name))


def withdraw(batch: Batch, reference: str, user: User) -> RequestRecord:
    """A grant ends at once."""
    record = find_request(batch.governance, reference, user)
    if record.state == "active":
        _set_grant(batch, record.request, in_force=False)
    rest = {key: each for key, each in batch.governance.requests.items() if each is not record}
    batch.governance = replace(batch.governance, requests=rest)
    return record


def next_due(governance: Governance) -> float:
    return min(map(_due, governance.requests.values()), default=inf)


def tend(batch: Batch) -> None:
    """Those that expire go first, since others may need their cells. It must lead its batch."""
    before = batch.configuration
    due = [each for each in batch.governance.requests.values() if _due(each) <= batch.now]
    for record in sorted(due, key=lambda each: each.state != "active"):
        begins = batch.now < (record.end or 0.0)
        try:
            _set_grant(batch, record.request, in_force=begins)
            _move(batch, replace(record, state="active" if begins else "expired", fault=""))
        except RefusedError as error:
            if (fault := f"{error.reason}") != record.fault:
                verb, request = "begin" if begins else "expire", record.request
                message = f"the grant {request.key} cannot {verb} yet: {fault}"
                batch.alert(Reason("grant_stuck", message, {"tenant": request.tenant}))
                _store(batch, replace(record, fault=fault))
        # The core may have changed, so the step can no longer be done again.
        batch.may_wait_for_rebuild &= batch.configuration is before


def _check_request(
    request: QuotaRequest,
    old: RequestRecord | None,
    records: dict[str, RequestRecord],
    configuration: Configuration,
    now: float,
) -> None:
    pending = (
        r for r in records.values() if r.state == "pending" and r.request.tenant == request.tenant
    )
    if old and old.state in _GRANTED:
        fault = f"it is {old.state}; delete it, or ask for more under another name"
    elif misfit := _misfit(request, configuration):
        fault = misfit
    elif request.start and request.start.timestamp() + request.duration <= now:
        fault = "its period is over"
    elif sum(1 for _ in pending) >= _MOST_PENDING:
        fault = f"{request.tenant} has {_MOST_PENDING} requests pending already"
    else:
        return
    reason = Reason("bad_input", f"{request.name}: {fault}")
    raise RefusedError(reason, (request.kind, request.name))


def _misfit(request: QuotaRequest, configuration: Configuration) -> str | None:
    """Why it could not be added to what its tenant has."""
    name, known = request.tenant, configuration.tenant_names()
    if name not in known:
        return f"there is no tenant {name!r}{suggest_tenant(name, known)}"
    tenant = next((each for each in configuration.tenants if each.name == name), None)
    limited = tenant.limit.amounts() if tenant else {}
    if unlimited := request.limit.amounts().keys() - limited.keys():
        return f"{name} has no limit on {min(unlimited)} to raise"
    owners = {each.name for each in configuration.tenants if each.guarantee or each.pinned}
    heirs = [each for each in owners if is_within(each, name)]
    if request.guarantee and heirs and name not in owners:
        return f"{name} states no guarantee to add to; ask for a tenant such as {min(heirs)}"
    return None


def _claims(configuration: Configuration) -> dict[str, object]:
    stating = (t for t in configuration.tenants if t.guarantee or t.pinned or t.limit.amounts())
    return {each.name: (each.guarantee, each.pinned, each.limit) for each in stating}


def _period(record: RequestRecord, now: float) -> tuple[float, float]:
    stated = record.request.start
    start = record.start or (stated.timestamp() if stated else now)
    return start, start + record.request.duration


def _due(record: RequestRecord) -> float:
    times = {"approved": record.start, "active": record.end}
    return times.get(record.state) or inf


def _set_grant(batch: Batch, request: QuotaRequest, in_force: bool) -> None:
    configuration = batch.configuration
    grants = tuple(each for each in configuration.grants if each.key != request.key)
    if (grants := (*grants, request) if in_force else grants) != configuration.grants:
        batch.accept(Apply(configuration=configuration.model_copy(update={"grants": grants})))


def _move(batch: Batch, record: RequestRecord) -> None:
    request = record.request
    message = f"the quota request {request.key} is {record.state}"
    reason = Reason(f"request_{record.state}", message, {"tenant": request.tenant})
    batch.commit.events.append(Notice(batch.now, reason))
    _store(batch, record)


def _store(batch: Batch, record: RequestRecord) -> None:
    requests = batch.governance.requests | {record.request.key: record}
    batch.governance = replace(batch.governance, requests=requests)
