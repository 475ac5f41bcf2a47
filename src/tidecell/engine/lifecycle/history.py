"""Each node's record of faults, and the risk by which gangs avoid it (rule 10).

Faults cluster: a node that was lately repaired is the likeliest to fail again. So each repair adds
one to a node's risk, which then halves every week. All risks fade alike, so their order never
changes by itself, and no timer is needed. A repaired node is also *on probation*: small jobs are
sent to it, and an hour of their success halves its risk.
"""

from dataclasses import replace
from math import inf, log2
from typing import Any

from tidecell.engine.lifecycle.context import Context
from tidecell.engine.state.nodes import Node
from tidecell.messages.health import Incident, NodeHistory
from tidecell.messages.reasons import Reason

HALF_LIFE = 7 * 86400.0
PROOF = 3600.0
_KEPT = 20  # Lines of each kind.
_NONE = NodeHistory()


def of(ctx: Context, node: Node) -> NodeHistory:
    return ctx.histories.get(node.name, _NONE)


def amend(ctx: Context, node: Node, **changes: Any) -> None:
    for each in of(ctx, node).suspicions:
        ctx.suspects[each.subject].remove(node)
        if not ctx.suspects[each.subject]:
            del ctx.suspects[each.subject]
    ctx.histories[node.name] = replace(of(ctx, node), **changes)
    ctx.outbox.store_history(node.name)
    publish(ctx, node)


def publish(ctx: Context, node: Node) -> None:
    """Enter what the record says in the indexes."""
    history, pool = of(ctx, node), node.pool
    if history.risk_at is not None and history.risk_at != node.risk:
        node.risk, node.stock.stale[node], pool.has_risks = history.risk_at, None, True
    for each in history.suspicions:
        ctx.suspects.setdefault(each.subject, set()).add(node)
    if history.to_prove:
        pool.on_probation.add(node)
    else:
        pool.on_probation.discard(node)


def with_line(ctx: Context, lines: tuple[Incident, ...], reason: Reason) -> tuple[Incident, ...]:
    return (*lines, Incident(ctx.now, reason))[-_KEPT:]


def note_fault(ctx: Context, node: Node, reason: Reason, is_down: bool = True) -> None:
    history = of(ctx, node)
    lines = with_line(ctx, history.incidents, reason)
    amend(ctx, node, faults=history.faults + 1, incidents=lines, is_down=is_down or history.is_down)


def note_repair(ctx: Context, node: Node) -> bool:
    """Returns whether it had a fault, and now has none."""
    history, condition = of(ctx, node), node.condition
    is_out = condition.broken or condition.cordoned or condition.reported != "ready"
    is_faulty = condition.broken_gpus or node.quarantined or condition.check == "failed"
    if not history.is_down or is_out or is_faulty:
        return False
    reason = Reason("repaired", f"{node.name} is repaired", {"node": node.name})
    lines, risk_at = with_line(ctx, history.incidents, reason), raised(node.risk, ctx.now, 1.0)
    amend(ctx, node, incidents=lines, is_down=False, risk_at=risk_at, to_prove=PROOF, suspicions=())
    return True


def note_proof(ctx: Context, node: Node, seconds: float) -> None:
    left = max(0.0, of(ctx, node).to_prove - seconds)
    amend(ctx, node, to_prove=left, risk_at=node.risk - (0.0 if left else HALF_LIFE))


def raised(risk_at: float, now: float, weight: float) -> float:
    """The time that stands for a risk, once so much has been added to it."""
    latest = max(risk_at, now)
    earlier = 0.0 if risk_at == -inf else 2 ** ((risk_at - latest) / HALF_LIFE)
    return latest + HALF_LIFE * log2(earlier + weight * 2 ** ((now - latest) / HALF_LIFE))
