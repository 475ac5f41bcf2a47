"""Giving a new or rebuilt engine's nodes their records."""

from collections.abc import Iterable

from tidecell.engine.lifecycle import checks, damage, history
from tidecell.engine.lifecycle.context import Context
from tidecell.engine.state.nodes import Node
from tidecell.messages.health import NodeHistory


def recall_histories(ctx: Context, stored: dict[str, NodeHistory]) -> None:
    """A node that has left keeps its record for a while, since it may come back repaired."""
    oldest = ctx.now - ctx.cluster.settings.history
    for name, each in stored.items():
        if name in ctx.cluster.nodes or (each.incidents and each.incidents[-1].time > oldest):
            ctx.histories[name] = each
        else:
            ctx.outbox.store_history(name)
    recall_nodes(ctx, ctx.cluster.nodes.values())


def recall_nodes(ctx: Context, nodes: Iterable[Node]) -> None:
    for node in nodes:
        condition = node.condition
        if (condition.check or condition.checks_asked) and not checks.is_covered(ctx.cluster, node):
            condition.check, condition.checks_asked = "", 0
            damage.reassess(ctx, node)
        if condition.check == "overruled":
            ctx.overruled.add(node)
        if node.name not in ctx.histories:
            continue
        history.publish(ctx, node)
        if history.note_repair(ctx, node) and checks.is_covered(ctx.cluster, node):
            checks.await_check(ctx, node)
            damage.reassess(ctx, node)
