"""Seating a job as it arrives, if nobody is ahead of it and a seat is free.

That is the commonest decision of all, and most of its cost would be to join a line and leave it. A
job is seated here only where a pass would have done just the same. Any other joins its line.
"""

from tidecell.engine.lifecycle import queueing, transitions
from tidecell.engine.lifecycle.context import Context
from tidecell.engine.placement.filter import NodeFilter, is_lent, may_be_kept_off
from tidecell.engine.placement.reliability import on_probation
from tidecell.engine.placement.search import best_spot
from tidecell.engine.preemption.bind import Binder, harmless_site
from tidecell.engine.scheduling.oversized import wronged_by
from tidecell.engine.scheduling.settlement import announce, commit, note_served
from tidecell.engine.state.cells import Cell
from tidecell.engine.state.occupancy import occupy
from tidecell.engine.state.plan import Plan
from tidecell.engine.state.workloads import Replica, Workload


def receive(ctx: Context, workload: Workload) -> None:
    """Keep it out of line until the next decision, if it may not have to wait."""
    dirty, chain = ctx.dirty, workload.queue.chain
    if dirty.arrival:
        put_in_line(ctx)
    if dirty.families or not chain or chain[-1].queues or ctx.cluster.constraints.in_force:
        queueing.enqueue(ctx, workload)
    else:
        dirty.set_arrival(workload)


def put_in_line(ctx: Context) -> None:
    if workload := ctx.dirty.arrival:
        ctx.dirty.set_arrival(None)
        queueing.enqueue(ctx, workload)


def seat_or_enqueue(ctx: Context, workload: Workload) -> None:
    ctx.dirty.set_arrival(None)
    if queueing.clear_for_queue(ctx, workload):
        queueing.appraise(ctx, workload)
        if ctx.dirty.families or not (_is_plain(ctx, workload) and _seat(ctx, workload)):
            queueing.enqueue(ctx, workload)


def _is_plain(ctx: Context, workload: Workload) -> bool:
    """Whether it is one replica that only a lack of room could keep off a node."""
    cluster, shape, queue = ctx.cluster, workload.shape, workload.queue
    if shape.most > 1 or shape.together or shape.choosy or workload.caps:
        return False
    if queue.pool.needed or queue.pool.has_small_cells or may_be_kept_off(workload, True):
        return False
    return not (cluster.moments or cluster.constraints.in_force or queue.chain[-1].queues)


def _seat(ctx: Context, workload: Workload) -> bool:
    queue, [(role, index)] = workload.queue, workload.shape.minimum
    spot = best_spot(queue.indexes, role, index, None)
    if not spot or (queue.pool.on_probation and on_probation(spot, workload)):
        return False
    cell = spot.space
    assert isinstance(cell, Cell)
    if not cell.node and (site := harmless_site(cell, workload)):
        cell.bind(*site)
    if (node := cell.node) and not (node.loans or node.outside):
        # There is nobody to call back, so nothing could have to be undone.
        cards = cell.node_cards(spot.cards)
        replica = Replica(workload, role, index, node, spot.demand, cards, cell)
        occupy(replica, ctx.now)
        note_served(workload, (replica,), ctx.now)
        announce(ctx, workload, (replica,))
        transitions.place(ctx, workload, is_first=True)
        return True
    if is_lent(cell):
        return False
    plan, node_filter = Plan(ctx.now), NodeFilter(workload, ctx.cluster.caches, True)
    is_refused = Binder(plan, node_filter, ctx.cluster.paused).seat([spot])
    if is_refused or len(plan.victims) > 1 or (plan.victims and wronged_by(plan, workload)):
        plan.roll_back()
        return False
    note_served(workload, plan.placed, ctx.now)
    commit(ctx, plan, workload)
    return True
