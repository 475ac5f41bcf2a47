"""Stopping what no longer fits under a cap, once the window that raised it has closed."""

from tidecell.engine.lifecycle import stopping
from tidecell.engine.lifecycle.context import Context
from tidecell.engine.placement.shortfall import LimitShortfall
from tidecell.engine.preemption.policy import WindowPolicy
from tidecell.engine.preemption.selector import fewest_of
from tidecell.engine.state.limits import Cap
from tidecell.messages.reasons import Reason
from tidecell.specs.quantities import format_resource


def trim(ctx: Context, cap: Cap) -> None:
    """What cannot be stopped runs on, and nothing new starts until it has ended."""
    excess = cap.excess(cap.used, counted=True)
    if not excess:
        return
    options = WindowPolicy().victims(cap.members)
    name = next(iter(excess))
    message = f"a window closed, so {cap.title} is {format_resource(name, cap.amounts[name])}"
    reason = Reason("window_closed", message, {"resource": name, "limit": cap.amounts[name]})
    for victim in fewest_of(LimitShortfall(cap, excess), options) or options:
        stopping.remove(ctx, victim, reason)
