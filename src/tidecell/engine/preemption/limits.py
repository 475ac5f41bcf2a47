"""Getting a claim under its tenants' limits and its pool's ceiling (rule 4).

The workload that a limit blocked first has the next turn at it, so that smaller ones cannot slip
past it for ever. Only a claim for guaranteed seats skips that line. A claim whose turn it is, and
that would exceed the limit, evicts the fewest that `LimitPolicy` allows.
"""

from dataclasses import dataclass

from tidecell.engine.placement.shortfall import LimitShortfall
from tidecell.engine.preemption.policy import LimitPolicy, PreemptionPolicy
from tidecell.engine.preemption.selector import fewest_of
from tidecell.engine.state.limits import Cap
from tidecell.engine.state.plan import EvictionCause, Plan
from tidecell.engine.state.queues import order_of
from tidecell.engine.state.tenants import Tenant
from tidecell.engine.state.workloads import Workload


@dataclass(slots=True)
class Capped:
    """The limit that blocks a claim, and the resource on which it does."""

    cap: Cap
    resource: str
    behind: Workload | None = None  # The workload whose turn it is, if that is the obstacle.


def reclaim(
    plan: Plan, room: PreemptionPolicy, usage: dict[str, int], owners: set[Tenant], may_evict: bool
) -> Capped | None:
    """Evict until `usage` is within every limit. `owners` are those of the seats claimed."""
    claimant = room.claimant
    for cap in claimant.caps:
        policy = LimitPolicy(room, cap, owners)
        if cap.first and not policy.skips_the_line:
            first, resource = cap.first
            ahead = room.growing or order_of(first, plan.now) < order_of(claimant, plan.now)
            if first is not claimant and usage.get(resource) and ahead:
                return Capped(cap, resource, behind=first)
        if not (excess := cap.excess(usage)):
            continue
        options = policy.victims(cap.members) if may_evict else []
        rivals = set(filter(policy.is_for_fairness, options))
        victims = fewest_of(LimitShortfall(cap, excess), options)
        if victims and not room.allows([each for each in victims if each in rivals]):
            # Those shares would not be fair, so it must make do without its equals.
            options = [each for each in options if each not in rivals]
            victims = fewest_of(LimitShortfall(cap, excess), options)
        if not victims:
            return Capped(cap, next(iter(excess)))
        for victim in victims:
            cause = EvictionCause.FAIR_SHARE if victim in rivals else EvictionCause.LIMIT
            plan.evict(victim, cause)
    return None
