"""Building a new engine for another configuration, from the records of the old one."""

from dataclasses import replace

from tidecell.engine import platform_terms
from tidecell.engine.engine import Engine
from tidecell.engine.explain.cautions import cautions_of
from tidecell.engine.lifecycle import nodes
from tidecell.engine.restore import restore
from tidecell.engine.snapshot import replica_records, snapshot_of
from tidecell.engine.state.datasets import forget_outdated
from tidecell.messages.mentions import mention
from tidecell.messages.reasons import Reason, RefusedError
from tidecell.messages.records import Snapshot
from tidecell.specs import Configuration


def rebuild(old: Engine, configuration: Configuration) -> Engine:
    """Raises RefusedError if the configuration cannot hold, or takes away what is in use."""
    nodes.review(old)
    before = old.cluster.configuration
    snapshot = replace(snapshot_of(old.cluster), configuration=configuration)
    kept = {tenant.name for tenant in configuration.tenants}
    for tenant in before.tenants:
        if tenant.name not in kept:
            _refuse_if_busy(tenant.name, snapshot, kept)
            usage = snapshot.learned.usage
            usage[:] = [each for each in usage if not _is_under(each.tenant, tenant.name, kept)]
    outdated = forget_outdated(snapshot.conditions, before, configuration)
    new = restore(snapshot, old.outbox.now)
    new.outbox.actions += outdated
    new.outbox.store_configuration()
    # Seats may have moved to other cells with no event.
    for record in snapshot.workloads:
        workload = new.cluster.workloads[record.id]
        if record.replicas and replica_records(workload) != record.replicas:
            new.outbox.store(workload)
    if old.cluster.constraints.in_force:
        new.cluster.constraints.enforce(new.cluster.workloads.values())
    platform_terms.carry_over(old.cluster, new)
    nodes.recall_squeezes(new, old.cluster)
    known = cautions_of(old.cluster)
    for caution in cautions_of(new.cluster):
        if caution not in known:
            new.outbox.notice(caution, alert=True)
    return new


def carry_outbox_over(old: Engine, new: Engine) -> None:
    """Earlier inputs of the same batch have yet to be told of and stored."""
    outbox, workloads = new.outbox, new.cluster.workloads
    outbox.actions[:0], outbox.events[:0] = old.outbox.actions, old.outbox.events
    for workload in old.outbox.changed:
        outbox.store(workloads.get(workload.id, workload))
    for fleet in old.outbox.fleets:
        if fleet.record.finished_at is not None:
            outbox.store_service(fleet)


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
