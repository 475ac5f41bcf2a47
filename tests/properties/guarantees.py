"""Whether a tenant can have a free cell that it owns, and when the rules let it wait."""

from tidecell.engine.placement.admission import admit
from tidecell.engine.scheduling.allocation import Allocation
from tidecell.engine.state.plan import Plan
from tidecell.engine.state.requests import P1, P3
from tidecell.engine.state.workloads import least_usage, usage_of


def try_a_seat(world, tenant, kind):
    """Whether a P3 job that fills such a cell, and may evict no seat, gets it, and its attempt."""
    cluster = world.core._engine.cluster
    asked = world.submission(
        "probe", tenant=tenant, priority="P3", gpu=kind.size, gpu_model=kind.model.gpu_model
    )
    (probe,) = admit(cluster, [asked], world.now)
    allocation = Allocation(cluster, probe, probe.shape.minimum, Plan(world.now), seats=True)
    made = allocation.make(evicting=False)
    allocation.plan.roll_back()
    return made, allocation


def may_wait(probe, kind):
    """Whether the rules let a P3 job wait beside a free cell that its tenant owns."""
    owner, capped = probe.workload.queue.tenant, probe.capped
    if any(owner in gang.queue.tenant.lineage for gang in probe.kept_for):
        return True  # The cell is in effect held for a gang that it is open to.
    if not capped:
        return False
    cap, name = capped.cap, capped.resource
    needs = kind.model.usage(kind.model.demand(probe.wanted[0][0].request))[name]
    if first := capped.behind:
        together = cap.used[name] + needs + least_usage(first, first.shape.minimum)[name]
        return together > cap.amounts[name] and waits_for_its_owner_alone(first, owner, cap)
    kept = (r for r in cap.members if is_guaranteed(r, cap) or is_safe(r.workload, owner, cap))
    return usage_of(kept).get(name, 0) + needs > cap.amounts[name] and any(
        is_safe(replica.workload, owner, cap) for replica in cap.members
    )


def waits_for_its_owner_alone(first, owner, cap):
    """Otherwise its turn at a limit would make a guarantee wait for other tenants' work."""
    needs = least_usage(first, first.shape.minimum)
    gpu, cpu, memory = owner.owned[first.queue.pool]
    fits = needs["gpu"] <= gpu and needs["cpu"] <= cpu and needs["memory"] <= memory
    return owner in first.queue.tenant.lineage and (fits or cap.tenant is owner)


def is_guaranteed(replica, cap):
    return replica.cell and cap.tenant in replica.cell.commons.owner.lineage


def is_safe(workload, owner, cap):
    """Whether it runs beyond guarantees, and yet the owner's newest P3 job may not stop it."""
    outside = [not is_guaranteed(r, cap) for r in workload.replicas if r.cell]
    is_ahead = workload.priority < P3 or workload.record.turn_from is not None
    outranks = is_ahead and owner in workload.queue.tenant.lineage
    if (outranks or workload.queue.tenant is owner) and all(outside):
        return True
    return any(outside) and (workload.priority <= P1 or not all(outside))
