"""How often a queue looks for work to stop or shrink for a fair share (rule 6).

Shares change with every start and exit, and nearly every such search finds nothing. So a queue
searches at most once in each half of `min_run_time`, and what changes meanwhile waits for the next.
"""

from tidecell.engine.lifecycle.context import Context
from tidecell.engine.state.queues import Queue


def may_compare_shares(ctx: Context, queue: Queue) -> bool:
    """If not, the queue is nudged when it may. The periods of all queues end together."""
    last, period = queue.compared_at, ctx.cluster.settings.min_run_time / 2
    due = (last // period + 1) * period if period and last is not None else ctx.now
    if ctx.now < due and ctx.now != last:
        ctx.dirty.retry(queue, due)
        return False
    queue.compared_at = ctx.now
    return True
