"""Building a new engine for another configuration, from the records of the old one."""

from collections.abc import Iterator

from tidecell.engine import platform_terms
from tidecell.engine.engine import Engine
from tidecell.engine.explain.cautions import cautions_of
from tidecell.engine.lifecycle import nodes
from tidecell.engine.restore import add_waiting, fill
from tidecell.engine.snapshot import conditions_of, learned_by, record_of, replica_records
from tidecell.engine.state.cluster import Cluster
from tidecell.engine.state.datasets import forget_outdated
from tidecell.messages.mentions import mention
from tidecell.messages.reasons import Reason, RefusedError
from tidecell.messages.records import Snapshot, WorkloadRecord
from tidecell.messages.services import ServiceRecord
from tidecell.specs import Configuration


class Rebuild:
    """A new engine for another configuration, which can be built a little at a time.

    Between its steps the old engine may take submissions and cancellations, but nothing else, and
    it may not decide. So all that the new one can miss is a waiting job, or the end of a job.
    """

    def __init__(self, old: Engine, configuration: Configuration) -> None:
        self.configuration = configuration
        self._old = old
        self._steps = self._build()
        self._refusal: RefusedError | None = None

    def step(self) -> bool:
        """Whether there is more to do."""
        try:
            return next(self._steps, False) is None
        except RefusedError as error:
            self._refusal = error
            return False

    def finish(self) -> Engine:
        """Raises RefusedError if the configuration cannot hold, or takes away what is in use."""
        if self._refusal:
            raise self._refusal
        for _ in self._steps:
            pass
        old, new = self._old, self._new
        new.advance(old.now)
        self._catch_up()
        if old.cluster.constraints.in_force:
            new.cluster.constraints.enforce(new.cluster.workloads.values())
        platform_terms.carry_over(old.cluster, new)
        nodes.recall_squeezes(new, old.cluster)
        known = cautions_of(old.cluster)
        for caution in cautions_of(new.cluster):
            if caution not in known:
                new.outbox.notice(caution, alert=True)
        return new

    def _build(self) -> Iterator[None]:
        old, configuration = self._old, self.configuration
        nodes.review(old)
        cluster, kept = old.cluster, {tenant.name for tenant in configuration.tenants}
        services = [fleet.record.copy() for fleet in cluster.fleets.values()]
        snapshot = Snapshot(
            configuration,
            conditions_of(cluster),
            learned_by(cluster),
            [],
            services,
            [],
            dict(old.histories),
        )
        for workload in list(cluster.workloads.values()):
            if workload.id in cluster.workloads:
                snapshot.workloads.append(record_of(workload))
            yield
        self._refuse_if_busy(services, snapshot.workloads)
        for name in self._deleted_tenants():
            usage = snapshot.learned.usage
            usage[:] = [each for each in usage if not _is_under(each.tenant, name, kept)]
        outdated = forget_outdated(snapshot.conditions, cluster.configuration, configuration)
        new = self._new = Engine(Cluster(configuration, snapshot.conditions), old.now)
        yield from fill(new, snapshot)
        new.outbox.actions += outdated
        new.outbox.store_configuration()
        # Seats may have moved to other cells with no event.
        while snapshot.workloads:
            record = snapshot.workloads.pop()
            workload = new.cluster.workloads[record.id]
            if record.replicas and replica_records(workload) != record.replicas:
                new.outbox.store(workload)
            yield

    def _catch_up(self) -> None:
        """Repeat what the old engine has done meanwhile, which has been told and stored."""
        was, new = self._old.cluster.workloads, self._new
        workloads, outbox = new.cluster.workloads, new.outbox
        told, sent = len(outbox.events), len(outbox.actions)
        added = [record_of(was[id_]) for id_ in sorted(was.keys() - workloads.keys())]
        self._refuse_if_busy([], added)
        gone = workloads.keys() - was.keys()
        stopping = {r.workload.id for r in self._old.cluster.attempts.values() if r.outcome}
        for id_ in sorted(gone | {id_ for id_ in stopping if was[id_].record.outcome}):
            if id_ in workloads:
                new.cancel(id_)
        for record in added:
            add_waiting(new, record)
        del outbox.events[told:], outbox.actions[sent:]
        outbox.stored_elsewhere(gone)

    def _deleted_tenants(self) -> list[str]:
        kept = {tenant.name for tenant in self.configuration.tenants}
        return [t.name for t in self._old.cluster.configuration.tenants if t.name not in kept]

    def _refuse_if_busy(self, services: list[ServiceRecord], jobs: list[WorkloadRecord]) -> None:
        kept = {tenant.name for tenant in self.configuration.tenants}
        for tenant in self._deleted_tenants():
            work = (*(r.document for r in services), *(r.job for r in jobs if not r.member))
            if busy := [each for each in work if _is_under(each.tenant, tenant, kept)]:
                example = mention(busy[0].name, busy[0].tenant)
                message = f"tenant {tenant} still has work: {len(busy):,} unfinished"
                reason = Reason("in_use", f"{message}, such as {example}", {"jobs": len(busy)})
                raise RefusedError(reason, ("Tenant", tenant))


def carry_outbox_over(old: Engine, new: Engine) -> None:
    """Earlier inputs of the same batch have yet to be told of and stored."""
    outbox, workloads = new.outbox, new.cluster.workloads
    outbox.actions[:0], outbox.events[:0] = old.outbox.actions, old.outbox.events
    for workload in old.outbox.changed | old.outbox.sessions:
        outbox.store(workloads.get(workload.id, workload))
    for node in old.outbox.histories:
        outbox.store_history(node)
    for fleet in old.outbox.fleets:
        if fleet.record.finished_at is not None:
            outbox.store_service(fleet)


def _is_under(name: str, deleted: str, kept: set[str]) -> bool:
    """Whether a tenant is the deleted one, or exists only as a name beneath it."""
    return name == deleted or (name.startswith(f"{deleted}/") and name not in kept)
