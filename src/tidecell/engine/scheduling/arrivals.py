"""Seating a job as it arrives, if nobody is ahead of it and a seat is free.

That is the commonest decision of all, and most of its cost would be to join a line and leave it. A
job is seated here only where a pass would have done just the same. Any other joins its line.
"""

from tidecell.engine.lifecycle import queueing
from tidecell.engine.lifecycle.context import Context
from tidecell.engine.placement.filter import NodeFilter, is_lent
from tidecell.engine.placement.reliability import on_probation
from tidecell.engine.placement.search import best_spot
from tidecell.engine.preemption.bind import Binder
from tidecell.engine.scheduling.settlement import commit, note_served
from tidecell.engine.state.cells import Cell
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
        dirty.swap_arrival(workload)


def put_in_line(ctx: Context) -> None:
    if workload := ctx.dirty.swap_arrival(None):
        queueing.enqueue(ctx, workload)


def seat_or_enqueue(ctx: Context) -> None:
    workload = ctx.dirty.swap_arrival(None)
    assert workload
    if ctx.dirty.families or not (_is_plain(ctx, workload) and _seat(ctx, workload)):
        queueing.enqueue(ctx, workload)


def _is_plain(ctx: Context, workload: Workload) -> bool:
    """Whether it is one replica that only a lack of room could hold up."""
    cluster, record, shape, queue = ctx.cluster, workload.record, workload.shape, workload.queue
    if record.after or record.outcome or workload.caps or shape.most > 1 or shape.together:
        return False
    if record.held or record.job.array_limit:
        return False
    if queue.chain[-1].queues or queue.pool.needed or queue.pool.has_small_cells:
        return False
    return not (cluster.moments or cluster.over_budget or cluster.constraints.in_force)


def _seat(ctx: Context, workload: Workload) -> bool:
    cluster, plan = ctx.cluster, Plan(ctx.now)
    queueing.appraise(ctx, workload)
    node_filter = NodeFilter(workload, cluster.caches, True)
    if node_filter.is_choosy:
        return False
    [(role, index)] = workload.shape.minimum
    spot = best_spot(node_filter.indexes, role, index, None)
    if spot and workload.queue.pool.on_probation and on_probation(spot, workload):
        return False
    if not spot:
        return False
    cell = spot.space
    if isinstance(cell, Cell) and (node := cell.node) and not (node.loans or node.outside):
        # There is nothing to bind and nobody to call back.
        cards = cell.node_cards(spot.cards)
        plan.place(Replica(workload, role, index, node, spot.demand, cards, cell))
    elif is_lent(cell):
        return False
    elif Binder(plan, node_filter, cluster.paused).seat([spot]) or len(plan.victims) > 1:
        plan.roll_back()
        return False
    note_served(plan, workload)
    commit(ctx, plan, workload)
    return True
