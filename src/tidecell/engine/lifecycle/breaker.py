"""The breaker, which keeps a bad check or a fault of the whole cluster from emptying a pool."""

from tidecell.engine.lifecycle.context import Context
from tidecell.engine.state.nodes import Node
from tidecell.messages.reasons import Reason
from tidecell.specs.quantities import plural


def refusal(ctx: Context, node: Node, fault: Reason) -> Reason | None:
    """Why Tidecell may not take this node out of service by itself, if it may not."""
    pool, share = node.pool, ctx.cluster.settings.max_unhealthy_share
    most = max(1, int(share * len(pool.nodes) + 1e-9)) if share else 0
    others = (n.condition for stock in pool.stocks.values() for n in stock.damaged if n is not node)
    out = sum((each.check == "failed" or each.is_blamed) and not each.is_dead for each in others)
    if out < most:
        return None
    message = (
        f"{fault}, but it stays in service, and so will others: pool {pool.name} has "
        f"{plural(out, 'node')} out for health, the most that max_unhealthy_share allows"
    )
    return Reason("breaker_open", message, {"node": node.name, "limit": most})
