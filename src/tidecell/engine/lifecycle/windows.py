"""Stopping what no longer fits under a cap, once the window that raised it has closed."""

from tidecell.engine.lifecycle import stopping
from tidecell.engine.lifecycle.context import Context
from tidecell.engine.preemption.limits import fewest_to_free
from tidecell.engine.state.eviction_cost import victims_among
from tidecell.engine.state.limits import Cap
from tidecell.engine.state.requests import P0
from tidecell.engine.state.workloads import Workload
from tidecell.messages.reasons import Reason
from tidecell.specs.quantities import format_resource


def trim(ctx: Context, cap: Cap) -> None:
    """What cannot be stopped runs on, and nothing new starts until it has ended."""
    excess = cap.excess(cap.used, counted=True)
    if not excess:
        return
    loans = [replica for replica in cap.members if not replica.cell]
    seats = [r for r in cap.members if r.cell and r.workload.priority != P0]
    options = victims_among(loans, seats=False, may_stop=lambda each: not each.do_not_disrupt)
    options += victims_among(seats, seats=True, may_stop=_may_stop)
    options.sort(key=lambda victim: victim.harm)
    name = next(iter(excess))
    message = f"a window closed, so {cap.title} is {format_resource(name, cap.amounts[name])}"
    reason = Reason("window_closed", message, {"resource": name, "limit": cap.amounts[name]})
    for victim in fewest_to_free(cap, excess, options) or options:
        stopping.remove(ctx, victim, reason)


def _may_stop(workload: Workload) -> bool:
    return not (workload.is_firm or workload.do_not_disrupt)
