"""Moving work off the nodes that are being drained."""

from tidecell.engine.lifecycle import services, stopping
from tidecell.engine.lifecycle.context import Context
from tidecell.engine.lifecycle.damage import about
from tidecell.engine.state.eviction_cost import victims_among
from tidecell.engine.state.requests import P0, P2
from tidecell.engine.state.workloads import Workload
from tidecell.messages.reasons import Reason
from tidecell.messages.states import Outcome


def drain(ctx: Context) -> None:
    """Move what may be moved. P0 jobs, and the minimum of a P1 job, stay until they end."""
    for node in ctx.draining:
        reason = about(node, "drained", f"{node.name} is being drained")
        for workload in [replica.workload for replica in node.replicas()]:
            if workload.fleet and not workload.is_being_replaced:
                _move(ctx, workload, reason)
        for seats, replicas in ((False, node.loans), (True, node.seats)):
            jobs = [replica for replica in replicas if not replica.workload.fleet]
            movable = [r for r in jobs if not seats or r.workload.priority != P0]
            for victim in victims_among(movable, seats, may_stop=_may_move):
                stopping.remove(ctx, victim, reason)


def _move(ctx: Context, workload: Workload, reason: Reason) -> None:
    """Move a member of a service, and keep the service up meanwhile."""
    fleet, member, _ = services.membership(workload)
    if member.ready and not workload.record.guest:
        services.enrol(ctx, services.replacement_for(ctx, workload), reason)
        return
    # A Deployment makes the next pod only once this one is gone, so they go one at a time.
    is_whole = not fleet.leaving and all(each.ready for each in fleet.members.values())
    if not (workload.budget or workload.do_not_disrupt) and (is_whole or not member.ready):
        stopping.stop(ctx, workload, Outcome.PREEMPTED, reason)


def _may_move(workload: Workload) -> bool:
    return not workload.do_not_disrupt and (workload.priority >= P2 or not workload.has_seats)
