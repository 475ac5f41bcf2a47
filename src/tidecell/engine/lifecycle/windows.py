"""Stopping what no longer fits under a cap, once the window that raised it has closed."""

from tidecell.engine.lifecycle import stopping
from tidecell.engine.lifecycle.context import Context
from tidecell.engine.placement.shortfall import LimitShortfall
from tidecell.engine.preemption.policy import WindowPolicy
from tidecell.engine.preemption.selector import fewest_of
from tidecell.engine.state.eviction_cost import Victim
from tidecell.engine.state.limits import Cap
from tidecell.engine.state.requests import P3
from tidecell.engine.state.workloads import usage_of
from tidecell.messages.reasons import Reason
from tidecell.specs.quantities import format_resource


def trim(ctx: Context, cap: Cap) -> None:
    """What cannot be stopped runs on, and nothing new starts until it has ended."""
    excess = cap.excess(cap.used, counted=True)
    if not excess:
        return
    options = WindowPolicy().victims(cap.members)
    options.sort(key=lambda victim: _would_come_back(victim, cap))
    # Where all that may go is too little of one resource, the rest is no reason to stop others.
    most = usage_of({replica for victim in options for replica in victim.replicas})
    excess = {name: min(amount, most[name]) for name, amount in excess.items() if most.get(name)}
    if not excess:
        return
    name = next(iter(excess))
    message = f"a window closed, so {cap.title} is {format_resource(name, cap.amounts[name])}"
    reason = Reason("window_closed", message, {"resource": name, "limit": cap.amounts[name]})
    for victim in fewest_of(LimitShortfall(cap, excess), options) or ():
        stopping.remove(ctx, victim, reason)


def _would_come_back(victim: Victim, cap: Cap) -> bool:
    """Stopped in guaranteed seats, it would claim them again, and evict those that were spared."""
    owners = (replica.cell.commons.owner for replica in victim.replicas if replica.cell)
    is_guaranteed = any(cap.tenant in owner.lineage for owner in owners)
    return victim.stops and victim.workload.priority < P3 and is_guaranteed
