"""Whether what has opened could change a hold. Most openings cannot, and then cost it no turn."""

from collections.abc import Callable, Iterable

from tidecell.engine.lifecycle.context import Context
from tidecell.engine.placement.search import Space, node_of
from tidecell.engine.preemption.bounds import Reach
from tidecell.engine.scheduling.defragment import is_worth_a_search
from tidecell.engine.scheduling.outlook import Outlook, Stage, stay_of
from tidecell.engine.scheduling.oversized import leavers
from tidecell.engine.state.queues import UNTRIED, Holder
from tidecell.engine.state.requests import WHOLE


def concerns(ctx: Context, holder: Holder, opened: Iterable[tuple[Space, int]]) -> bool:
    """`opened` has the latest first. If none of it concerns the holder, it counts as seen."""
    now, seen, latest = ctx.now, holder.seen, UNTRIED
    if seen == UNTRIED or holder.retry_at <= now:
        return True
    for space, stamp in opened:
        if stamp <= seen:
            break
        if space in holder.nodes:
            return True
        if space.hardware in holder.claimed:
            if may_be_sooner(holder, space):
                return True
            latest = stamp if stamp > latest else latest
    if latest == UNTRIED:
        return False
    if _is_due(holder, now) or (holder.seats and is_worth_a_search(ctx, holder)):
        return True
    holder.seen = latest
    return False


def may_be_sooner(
    holder: Holder, space: Space, outlook: Callable[[], Outlook] | None = None
) -> bool:
    """False if the space surely has no place that is free before the last of those held.

    An `outlook` makes that more exact, and dearer, since it asks who could really be evicted.
    """
    workload = holder.workload
    if space in holder.places or workload.queue.pool.has_small_cells:
        return True
    shape = workload.shape
    node = node_of(space)
    if node and shape.selector and not node.matches(shape.selector):
        return False
    if node and holder.domain and not holder.domain.has(node):
        return False
    gpu = shape.gpu if shape.together else shape.minimum[-1][0].request.gpu
    lacking, spare = gpu - space.room.gpu, space.room.kind.size * WHOLE - gpu
    since, reach = holder.chosen_at or 0.0, None
    for replica in (there := leavers(workload, space)):
        if lacking <= 0 or spare < 0:
            break
        leaves = stay_of(replica, since, False) < holder.wait
        if leaves or (reach := reach or Reach.of(workload, holder.seats)).covers(replica):
            lacking -= replica.demand.gpu
        else:
            spare -= replica.demand.gpu
    if lacking > 0 or not outlook:
        return lacking <= 0
    stage = Stage(space, space.room, outlook().stays(there, is_held=False))
    return stage.least_wait(gpu) < holder.wait


def _is_due(holder: Holder, now: float) -> bool:
    """Whether any opening should have it choose its places, or its hardware, anew."""
    if holder.chosen_at is None or now >= holder.review_at or holder.workload.caps:
        return True
    is_senior = holder.workload.has_long_been_first(now)
    return is_senior != holder.is_senior or (holder.is_partial and not holder.seats)
