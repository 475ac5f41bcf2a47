"""How often a queue looks for work to stop or shrink for a fair share (rule 6).

Shares change with every start and exit, and nearly every such search finds nothing. So a queue
searches at most once in each half of `min_run_time`, and what changes meanwhile waits for the next.
"""

from tidecell.engine.lifecycle.context import Context
from tidecell.engine.state.queues import Queue
from tidecell.specs import Settings


def next_review(queue: Queue, settings: Settings, now: float) -> float:
    """When the queue may next search. That may have passed."""
    last, period = queue.compared_at, settings.min_run_time / 2
    return (last // period + 1) * period if period and last is not None and last != now else now


def may_compare_shares(ctx: Context, queue: Queue) -> bool:
    """If not, the queue is nudged when it may. The periods of all queues end together."""
    if (due := next_review(queue, ctx.cluster.settings, ctx.now)) > ctx.now:
        ctx.dirty.retry(queue, due)
        return False
    queue.compared_at = ctx.now
    return True
