"""What an admin's check of a node leads to. The server runs the command, and tells the verdict."""

from tidecell.engine.lifecycle import breaker, damage, history
from tidecell.engine.lifecycle.context import Context
from tidecell.engine.lifecycle.damage import about
from tidecell.engine.state.cluster import Cluster
from tidecell.engine.state.nodes import Node
from tidecell.messages.health import CheckedNode, Incident, Verdict
from tidecell.messages.inputs import Checked
from tidecell.messages.mentions import mention
from tidecell.messages.reasons import Reason


def is_covered(cluster: Cluster, node: Node) -> bool:
    check = cluster.configuration.health_check
    return check is not None and check.covers(node.labels)


def checked_nodes(cluster: Cluster) -> list[CheckedNode]:
    """Those that an admin has cordoned are left alone, since they may be under repair."""
    return [
        CheckedNode(node.name, condition.check, condition.checks_asked)
        for node in (cluster.nodes.values() if cluster.configuration.health_check else ())
        if (condition := node.condition).reported == "ready"
        and not (condition.broken or condition.cordoned)
        and is_covered(cluster, node)
    ]


def ask(ctx: Context, node: Node) -> None:
    """Have it checked soon."""
    if is_covered(ctx.cluster, node):
        node.condition.checks_asked += 1
        ctx.outbox.store_conditions()


def await_check(ctx: Context, node: Node) -> None:
    """Keep it out of service until it has passed. The caller tells `damage` of the change."""
    if is_covered(ctx.cluster, node):
        ask(ctx, node)
        if node.condition.check != "failed":
            node.condition.check = "awaited"
            ctx.overruled.discard(node)


def checked(ctx: Context, news: Checked) -> None:
    node, verdict = ctx.cluster.node(news.node), news.verdict
    if not is_covered(ctx.cluster, node):
        return
    condition, last, reason = node.condition, history.of(ctx, node).last_check, _told(node, verdict)
    history.amend(ctx, node, last_check=Incident(ctx.now, reason))
    # A check that began before the latest was asked for does not count as that one.
    is_current = news.asked == condition.checks_asked
    if is_current and news.asked:
        condition.checks_asked = 0
        ctx.outbox.store_conditions()
    if verdict.result == "passed":
        if condition.check and is_current:
            condition.check = ""
            ctx.overruled.discard(node)
            damage.node_changed(ctx, node, reason)
    elif verdict.result == "failed":
        _failed(ctx, node, reason)
    elif not (last and last.reason.code == reason.code):
        ctx.outbox.notice(reason, alert=True)


def _failed(ctx: Context, node: Node, reason: Reason) -> None:
    condition, was = node.condition, node.condition.check
    if was == "failed":
        return
    if not (refusal := breaker.refusal(ctx, node, reason)):
        condition.check = "failed"
        ctx.overruled.discard(node)
        reason = Reason(reason.code, f"{reason}; it is drained until it passes", reason.facts)
        damage.node_changed(ctx, node, reason, alert=True)
    elif was != "overruled":
        # One alert is enough for a check that fails on every node.
        if not any(each.pool is node.pool for each in ctx.overruled):
            ctx.outbox.notice(refusal, alert=True)
        condition.check = "overruled"
        ctx.overruled.add(node)
        history.note_fault(ctx, node, reason, is_down=False)
        ctx.outbox.store_conditions()
        if was == "awaited":
            damage.node_changed(ctx, node, refusal)


def _told(node: Node, verdict: Verdict) -> Reason:
    if verdict.result == "passed":
        return about(node, "check_passed", f"{node.name} passed its check")
    # The command is an admin's, and what it wrote is not for every tenant.
    output = " ".join("".join(c if c.isprintable() else " " for c in verdict.output).split())
    cause = verdict.cause + (mention(f" ({output})", "", "") if output else "")
    if verdict.result == "failed":
        return about(node, "check_failed", f"{node.name} failed its check: {cause}")
    return about(node, "check_not_run", f"{node.name} could not be checked: {cause}")
