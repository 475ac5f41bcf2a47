"""Putting another document in the place of a workload's, with its replicas where they are."""

from dataclasses import replace

from tidecell.engine.lifecycle import transitions
from tidecell.engine.lifecycle.context import Context
from tidecell.engine.placement.admission import lowest_level, pool_for
from tidecell.engine.state import occupancy
from tidecell.engine.state.cluster import Cluster
from tidecell.engine.state.requests import shape_of
from tidecell.engine.state.workloads import Workload
from tidecell.specs import Job


def variant_of(cluster: Cluster, workload: Workload, job: Job) -> Workload:
    """The workload as it would be with that document. It has no replicas, and is in no queue."""
    record = replace(workload.record, job=job)
    if job.pool != workload.record.job.pool:
        record.pool = pool_for(cluster, job, ("Job", job.name))
    if not (record.segment_level and job.segment) or record.pool != workload.record.pool:
        record.segment_level = lowest_level(cluster, job, record.pool)
    shape = shape_of(job, record.online, cluster.inner_levels, record.segment_level)
    return Workload(record, shape, cluster.queue(job.tenant, record.pool))


def swap(ctx: Context, workload: Workload, variant: Workload) -> None:
    """Its replicas are counted out and in again, since the indexes group them by what changes."""
    replicas, record, own = list(workload.replicas), workload.record, variant.record
    for replica in replicas:
        occupancy.vacate(replica, ctx.now)
    workload.queue.pool.online -= workload.online
    variant.queue.pool.online += workload.online
    record.job, record.pool, record.segment_level = own.job, own.pool, own.segment_level
    workload.shape, workload.queue, workload.caps = variant.shape, variant.queue, variant.caps
    workload.priority, workload.group = variant.priority, variant.group
    workload.takes_loans = variant.takes_loans
    for replica in (*replicas, *workload.leaving):
        role = variant.shape.roles[replica.role.position]
        if role.request is not replica.role.request:
            replica.demand = replica.node.model.demand(role.request) or replica.demand
        replica.role = role
    for replica in replicas:
        occupancy.occupy(replica, ctx.now)
    transitions.reset_timers(ctx, workload)
