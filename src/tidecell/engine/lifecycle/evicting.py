"""Carrying out what a committed plan does to others: stopping its victims, and moving seats.

`preemption` chooses the victims, and the plan has already taken them off their hardware.
"""

from tidecell.engine.lifecycle import stopping
from tidecell.engine.lifecycle.context import Context
from tidecell.engine.state.eviction_cost import Victim
from tidecell.engine.state.plan import EvictionCause, Plan
from tidecell.engine.state.requests import P3, WHOLE
from tidecell.engine.state.workloads import Workload
from tidecell.messages.reasons import Facts, Reason
from tidecell.messages.states import Outcome
from tidecell.specs.quantities import format_resource

_WHY = {
    EvictionCause.CALL_BACK: "its loan was called back for {claimant}, which needs {needs}",
    EvictionCause.PRIORITY: "it gave way to {claimant}, which ranks higher and needs {needs}",
    EvictionCause.ELASTIC: (
        "its elastic replicas gave way to the minimum of {claimant}, which needs {needs}"
    ),
    EvictionCause.FAIR_SHARE: "it had more than its fair share, and {claimant} needs {needs}",
    EvictionCause.LIMIT: "{claimant} needs {needs} under a limit that they share",
    EvictionCause.DEFRAGMENT: "it was moved to clear {needs} in one piece for {claimant}",
}


def stop_victims(ctx: Context, plan: Plan, claimant: Workload) -> None:
    """Tell each victim to exit, and shrink, requeue or end its workload."""
    unseated = {victim.workload: cause for victim, cause in plan.unseated}
    seats = {replica for replica, cell in plan.reseated if cell}
    grouped: dict[Workload, list[Victim]] = {}
    reasons: dict[EvictionCause, Reason] = {}
    for victim in plan.victims:
        grouped.setdefault(victim.workload, []).append(victim)
    for workload, victims in grouped.items():
        cause = unseated.get(workload) or plan.causes[victims[0]]
        replicas = [replica for victim in victims for replica in victim.replicas]
        stops = victims[0].stops
        is_killed = workload.priority == P3 and not workload.record.guest
        grace = 0.0 if is_killed else workload.record.job.grace
        # A victim that was wholly on loan gets no more than a borrower's grace.
        if seats.isdisjoint(replicas) and (capped := workload.loan_grace) is not None:
            grace = capped
        for replica in replicas:
            ctx.dirty.freed(replica.node, None)
            stopping.dismiss(ctx, replica, Outcome.PREEMPTED if stops else Outcome.SHRUNK, grace)
        for cap in workload.caps:
            ctx.dirty.relieve(cap)
        if workload.caps and any(cap in claimant.caps for cap in workload.caps):
            # Until they have exited, they still use what the claimant needs under that limit.
            awaited = (replica.attempt for replica in replicas if replica.attempt)
            claimant.record.awaits = tuple(sorted((*claimant.record.awaits, *awaited)))
        reason = reasons[cause] = reasons.get(cause) or _reason(cause, claimant, plan)
        if stops:
            stopping.stop(ctx, workload, Outcome.PREEMPTED, reason, replicas)
        else:
            stopping.shrunk(ctx, workload, replicas, reason)


def note_seats(ctx: Context, plan: Plan, claimant: Workload) -> None:
    """Tell of the replicas that went from a seat to a loan, or the reverse, without moving."""
    # One may have been reseated twice, and only the seat that it began with matters.
    first_seats = dict(reversed(plan.reseated))
    for replica, cell in first_seats.items():
        # A victim that was put back may have moved to another cell, with nothing to tell.
        ctx.outbox.store(replica.workload)
        for freed in cell.members if cell else ():
            ctx.dirty.freed(replica.node, freed)
        if replica.node.loans:
            ctx.dirty.offer_seats(replica.node)
        if replica in replica.workload.replicas and bool(cell) != bool(replica.cell):
            ctx.outbox.stay_changed(replica)
    for workload, cause in {v.workload: cause for v, cause in plan.unseated}.items():
        if workload.loans:
            ctx.outbox.tell(workload, "unseated", _reason(cause, claimant, plan))
    if not plan.placed:
        ctx.outbox.tell(claimant, "seated", replicas=list(first_seats))


def _reason(cause: EvictionCause, claimant: Workload, plan: Plan) -> Reason:
    demands = [replica.demand for replica in plan.placed if replica.workload is claimant]
    gpu, cpu = sum(d.counted for d in demands), sum(d.cpu for d in demands)
    needs = format_resource("gpu", gpu) if gpu else format_resource("cpu", cpu)
    facts: Facts = {
        "claimant": claimant.public_id,
        "claimant_name": claimant.record.job.name,
        "claimant_tenant": claimant.record.job.tenant,
        "gpu": gpu / WHOLE,
        "cpu": cpu / WHOLE,
    }
    return Reason(cause.value, _WHY[cause].format(claimant=claimant, needs=needs), facts)
