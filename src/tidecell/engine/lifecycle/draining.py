"""Moving work off the nodes that are being drained."""

from collections import Counter

from tidecell.engine.lifecycle import services, stopping
from tidecell.engine.lifecycle.context import Context
from tidecell.engine.lifecycle.damage import about
from tidecell.engine.preemption.policy import DrainPolicy
from tidecell.engine.state.workloads import Workload, in_order
from tidecell.messages.reasons import Reason
from tidecell.messages.states import Outcome


def drain(ctx: Context) -> None:
    """Move what may be moved. P0 jobs, and the minimum of a P1 job, stay until they end."""
    for node in sorted(ctx.draining, key=lambda node: node.name):
        reason = about(node, "drained", f"{node.name} is being drained")
        for workload in [replica.workload for replica in in_order(node.replicas())]:
            if workload.fleet and not workload.is_being_replaced:
                _move(ctx, workload, reason)
        for victim in DrainPolicy().victims(node.seats):
            if victim.stops and _can_go_on_as_loans(ctx, victim.workload):
                stopping.unseat_all(ctx, victim.workload, reason)
        for replicas in (node.loans, node.seats):
            for victim in DrainPolicy().victims(replicas):
                stopping.remove(ctx, victim, reason)


def _can_go_on_as_loans(ctx: Context, workload: Workload) -> bool:
    """Whether it has its minimum on other nodes, if its loans there stand in for its seats."""
    if not (workload.loans and workload.may_borrow):
        return False
    staying = Counter(
        replica.role
        for replica in workload.replicas
        if not any(r.is_newcomer or r.node in ctx.draining for r in workload.segment_of(replica))
    )
    return all(
        staying[role] + workload.without_need(role) >= role.fewest for role in workload.shape.roles
    )


def _move(ctx: Context, workload: Workload, reason: Reason) -> None:
    """Move a member of a service, and keep the service up meanwhile."""
    fleet, member, _ = services.membership(workload)
    if member.sessions or member.is_closing:
        if not (member.sessions and workload in fleet.drained):
            ctx.dirty.reconcile(fleet)
    elif member.ready and not workload.record.guest:
        services.enrol(ctx, services.replacement_for(ctx, workload), reason)
    elif DrainPolicy().may_stop_member(workload):
        stopping.stop(ctx, workload, Outcome.PREEMPTED, reason)
