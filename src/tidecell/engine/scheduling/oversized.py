"""A gang that is too large for the cells open to it, against new seats in those (rules 3 and 8).

Such a gang runs wholly on loan, so any seat could keep it from starting, or call it back. Once it
has long been first, it has the place in each open commons that a gang with seats would have. The
nodes that are held for it are closed to those seats, and they do not call it back after its start.

Only jobs of no higher priority heed that, and only for seats in a commons that is open to the gang.
So no other tenant's guarantee waits for it.
"""

from collections.abc import Collection

from tidecell.engine.placement.holds import usable_hardware
from tidecell.engine.placement.search import Space
from tidecell.engine.state.cells import Cell
from tidecell.engine.state.nodes import Node
from tidecell.engine.state.plan import EvictionCause, Plan
from tidecell.engine.state.workloads import Replica, Workload


def is_oversized(workload: Workload) -> bool:
    return workload.is_batch and bool(workload.queue.chain) and not usable_hardware(workload)


def leavers(workload: Workload, space: Space) -> dict[Replica, None]:
    """The replicas that a holder may wait for in a space, since no others will take their place."""
    if isinstance(space, Cell):
        return space.seats
    if not (space.seats and is_oversized(workload)):
        return space.loans
    seats = (each for each in space.seats if _shares(each, workload) and not each.workload.online)
    return space.loans | dict.fromkeys(seats)


def note_start(workload: Workload, now: float) -> None:
    """Its minimum has just been placed."""
    keeps = workload.has_long_been_first(now) and is_oversized(workload)
    workload.record.turn_from = workload.record.blocked_since if keeps else None


def wronged_by(plan: Plan, claimant: Workload) -> dict[Workload, Collection[Node]]:
    """The gangs whose nodes the plan's seats may not take, with those nodes."""
    found: dict[Workload, Collection[Node]] = {}
    for gang, holder in claimant.queue.pool.loan_holders.items():
        if holder.closed and _heeds(claimant, gang, gang.record.blocked_since):
            found[gang] = holder.closed
    for victim in plan.victims:
        gang = victim.workload
        is_called_back = victim.stops and plan.causes[victim] is EvictionCause.CALL_BACK
        if is_called_back and _heeds(claimant, gang, gang.record.turn_from):
            found[gang] = {replica.node for replica in victim.replicas}
    return {
        gang: nodes
        for gang, nodes in found.items()
        if any(replica.node in nodes and _shares(replica, gang) for replica in plan.placed)
    }


def _shares(replica: Replica, gang: Workload) -> bool:
    return replica.cell is not None and replica.cell.commons in gang.queue.chain


def _heeds(claimant: Workload, gang: Workload, since: float | None) -> bool:
    """`since` is when the gang became first. One that was first before that keeps its turn."""
    if since is None or claimant.online or claimant.priority < gang.priority:
        return False
    if claimant.class_order and gang.class_order and claimant.class_order < gang.class_order:
        return False
    if claimant.replicas and claimant.record.setbacks and claimant.record.setbacks.vacant:
        return False  # It only replaces what its minimum has lost.
    own, line = claimant.record.blocked_since, claimant.line
    return own is None or own >= since or bool(line and line.head is not claimant)
