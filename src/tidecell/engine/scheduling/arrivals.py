"""Seating a job as it arrives, if nobody is ahead of it and a seat is free.

That is the commonest decision of all, and most of its cost would be to join a line and leave it. A
job is seated here only where a pass would have done just the same. Any other joins its line.
"""

from tidecell.engine.lifecycle import holding, queueing, transitions
from tidecell.engine.lifecycle.context import Context
from tidecell.engine.placement.filter import NodeFilter, is_lent
from tidecell.engine.placement.reliability import on_probation
from tidecell.engine.placement.search import best_spot
from tidecell.engine.preemption.bind import Binder
from tidecell.engine.scheduling.oversized import wronged_by
from tidecell.engine.scheduling.settlement import commit, note_served
from tidecell.engine.state.cells import Cell
from tidecell.engine.state.occupancy import occupy
from tidecell.engine.state.plan import Plan
from tidecell.engine.state.workloads import Replica, Workload, is_shared


def receive(ctx: Context, workload: Workload) -> None:
    """Keep it out of line until the next decision, if it may not have to wait."""
    dirty, chain = ctx.dirty, workload.queue.chain
    if dirty.arrival:
        put_in_line(ctx)
    if dirty.families or not chain or chain[-1].queues or ctx.cluster.constraints.in_force:
        queueing.enqueue(ctx, workload)
    else:
        dirty.swap_arrival(workload)


def put_in_line(ctx: Context) -> None:
    if workload := ctx.dirty.swap_arrival(None):
        queueing.enqueue(ctx, workload)


def seat_or_enqueue(ctx: Context) -> None:
    workload = ctx.dirty.swap_arrival(None)
    assert workload
    queueing.appraise(ctx, workload)
    if ctx.dirty.families or not (_is_plain(ctx, workload) and _seat(ctx, workload)):
        queueing.enqueue(ctx, workload)


def _is_plain(ctx: Context, workload: Workload) -> bool:
    """Whether it is one replica that only a lack of room could hold up, or keep off a node."""
    cluster, record, shape, queue = ctx.cluster, workload.record, workload.shape, workload.queue
    pool = queue.pool
    if shape.most > 1 or shape.together or shape.choosy or workload.caps or workload.heavy:
        return False
    if record.after or record.outcome or record.held or record.kept_off or record.job.array_limit:
        return False
    if record.delayed_until:
        return False
    if pool.needed or pool.has_small_cells or pool.online or pool.shared or pool.budgeted:
        return False
    is_barred = cluster.moments or cluster.over_budget or cluster.constraints.in_force
    return not (is_barred or queue.chain[-1].queues)


def _seat(ctx: Context, workload: Workload) -> bool:
    queue, [(role, index)] = workload.queue, workload.shape.minimum
    spot = best_spot(queue.indexes, role, index, None)
    if not spot or (queue.pool.on_probation and on_probation(spot, workload)):
        return False
    cell = spot.space
    if isinstance(cell, Cell) and (node := cell.node) and not (node.loans or node.outside):
        # There is nothing to bind and nobody to call back, so nothing could have to be undone.
        cards = cell.node_cards(spot.cards)
        occupy(Replica(workload, role, index, node, spot.demand, cards, cell), ctx.now)
        if is_shared(workload, cell):
            queue.served_at = workload.record.served_at = ctx.now
            ctx.dirty.share_changed(queue)
        if queue.pool.loan_holders:
            holding.note_newcomer(ctx, node)
        transitions.place(ctx, workload, is_first=True)
        return True
    if is_lent(cell):
        return False
    plan, node_filter = Plan(ctx.now), NodeFilter(workload, ctx.cluster.caches, True)
    is_refused = Binder(plan, node_filter, ctx.cluster.paused).seat([spot])
    if is_refused or len(plan.victims) > 1 or (plan.victims and wronged_by(plan, workload)):
        plan.roll_back()
        return False
    note_served(plan, workload)
    commit(ctx, plan, workload)
    return True
