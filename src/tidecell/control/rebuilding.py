"""Applying documents on new books, which replace the old only if all of them are taken."""

from dataclasses import replace

from tidecell.control import deployments
from tidecell.control.calendar import Calendar
from tidecell.engine import records
from tidecell.engine.cautions import cautions_of
from tidecell.engine.datasets import forget_outdated
from tidecell.engine.engine import Engine
from tidecell.messages.inputs import Apply
from tidecell.messages.mentions import mention
from tidecell.messages.reasons import Reason, RefusedError
from tidecell.messages.records import Snapshot
from tidecell.specs import Configuration, Service


def rebuild(old: Engine, old_calendar: Calendar, message: Apply) -> tuple[Engine, Calendar]:
    """Raises RefusedError, and then the old engine and calendar stay in use."""
    configuration = message.configuration or old.cluster.configuration
    new = _reconfigured(old, configuration)
    calendar = Calendar(old_calendar.records.values(), old_calendar.epoch)
    calendar.changed, calendar.short = old_calendar.changed, old_calendar.short
    for deployment in message.deployments:
        before = old.cluster.fleets.get(deployment.id)
        fleet = deployments.deploy(new, deployment)
        if not before or _reserved(before.service) != _reserved(fleet.service):
            calendar.check_reserve(new, fleet)
    for event in message.events:
        calendar.add(new, event)
    # A new configuration may cost bookings their seats (rule 12), but a service's change may not.
    altered = [each.document for each in message.deployments if each.id in old.cluster.fleets]
    at_fault = altered[0] if altered and configuration == old.cluster.configuration else None
    calendar.check_bookings(new, (at_fault.kind, at_fault.name) if at_fault else None)
    new.submit(message.submissions)
    _carry_journal_over(old, new)
    return new, calendar


def _reconfigured(old: Engine, configuration: Configuration) -> Engine:
    old.health.review()
    before = old.cluster.configuration
    snapshot = replace(records.snapshot_of(old.cluster), configuration=configuration)
    kept = {tenant.name for tenant in configuration.tenants}
    for tenant in before.tenants:
        if tenant.name not in kept:
            _refuse_if_busy(tenant.name, snapshot, kept)
            usage = snapshot.learned.usage
            usage[:] = [each for each in usage if not _is_under(each.tenant, tenant.name, kept)]
    outdated = forget_outdated(snapshot.conditions, before, configuration)
    new = Engine(snapshot, old.journal.now)
    new.journal.actions += outdated
    if old.cluster.fences.in_force:
        new.cluster.fences.enforce(new)
    new.cluster.fences.copy_from(old.cluster, new)
    new.health.recall_squeezes(old.cluster)
    known = cautions_of(old.cluster)
    for caution in cautions_of(new.cluster):
        if caution not in known:
            new.journal.notice(caution, alert=True)
    return new


def _carry_journal_over(old: Engine, new: Engine) -> None:
    """Earlier inputs of the same batch have yet to be told of and stored."""
    journal, workloads = new.journal, new.cluster.workloads
    journal.actions[:0], journal.events[:0] = old.journal.actions, old.journal.events
    # Seats may have moved to other cells with no event, so all that runs is written anew.
    changed = [w for w in workloads.values() if w.replicas]
    changed += [workloads.get(w.id, w) for w in old.journal.changed]
    journal.changed |= dict.fromkeys(changed)
    journal.fleets |= {f: None for f in old.journal.fleets if f.record.finished_at is not None}


def _reserved(service: Service) -> object:
    """All that decides whether its reserve fits."""
    return service.reserve, service.resources, service.selector


def _is_under(name: str, deleted: str, kept: set[str]) -> bool:
    """Whether a tenant is the deleted one, or exists only as a name beneath it."""
    return name == deleted or (name.startswith(f"{deleted}/") and name not in kept)


def _refuse_if_busy(tenant: str, snapshot: Snapshot, kept: set[str]) -> None:
    jobs = (record.job for record in snapshot.workloads if not record.member)
    work = (*(record.document for record in snapshot.services), *jobs)
    if busy := [each for each in work if _is_under(each.tenant, tenant, kept)]:
        example = mention(busy[0].name, busy[0].tenant)
        message = f"tenant {tenant} still has work: {len(busy):,} unfinished, such as {example}"
        raise RefusedError(Reason("in_use", message, {"jobs": len(busy)}), ("Tenant", tenant))
