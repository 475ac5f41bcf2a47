"""Acting on a node's measurements: lending what services leave idle, and taking it back."""

from tidecell.engine.lifecycle import queueing, stopping
from tidecell.engine.lifecycle.context import Context
from tidecell.engine.preemption.policy import HarvestPolicy, Policy, may_be_moved
from tidecell.engine.state import harvest
from tidecell.engine.state.dirty import Timer
from tidecell.engine.state.eviction_cost import Victim
from tidecell.engine.state.nodes import Node
from tidecell.engine.state.workloads import Replica, Workload
from tidecell.messages.reasons import Reason


def offer(ctx: Context, node: Node, unused: dict[Replica, harvest.Amounts]) -> None:
    """Let batch work use the CPU and memory that these service replicas do not."""
    for replica, amounts in unused.items():
        replica.unused = amounts
    if harvest.settle(node):
        ctx.outbox.store_conditions()
        ctx.dirty.freed(node, None)


def call_back_harvest(ctx: Context, node: Node, resource: int, reason: Reason) -> None:
    """Remove the mildest loans that bring its CPU or memory within what is offered."""
    for victim in HarvestPolicy().victims(r for r in node.loans if r.demand.amounts[resource]):
        if harvest.overdraft_of(node)[resource] > harvest.offered_on(node)[resource]:
            stopping.remove(ctx, victim, reason)


def move(ctx: Context, workload: Workload, node: Node, reason: Reason) -> None:
    """Take it off the node, by shrinking if that is enough, and keep it off for a while."""
    if not may_be_moved(workload):
        return
    until = ctx.now + ctx.cluster.settings.keep_off
    workload.record.kept_off += ((node.name, until),)
    ctx.dirty.set(until, Timer.KEPT_OFF, workload)
    victims = Policy().victims(replica for replica in workload.replicas if replica.node is node)
    if any(victim.stops for victim in victims):
        victims = [Victim(workload, tuple(workload.replicas), stops=True)]
    for victim in victims:
        stopping.remove(ctx, victim, reason)


def let_back(ctx: Context, workload: Workload) -> None:
    """Let it use again the nodes that it has been kept off for long enough."""
    record = workload.record
    if not record.outcome:
        record.kept_off = tuple((node, until) for node, until in record.kept_off if until > ctx.now)
        ctx.outbox.store(workload)
        queueing.retry(ctx, workload)
