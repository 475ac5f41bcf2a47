"""Getting a claim under its tenants' limits and its pool's ceiling (rule 4).

The workload that a limit blocked first has the next turn at it, so that smaller ones cannot slip
past it for ever. A claim for guaranteed seats skips that line, unless the first is owed the same
seats. A claim whose turn it is, and that would exceed the limit, evicts the fewest that
`LimitPolicy` allows.
"""

from dataclasses import dataclass
from operator import le

from tidecell.engine.placement.shortfall import LimitShortfall
from tidecell.engine.preemption.policy import LimitPolicy, PreemptionPolicy
from tidecell.engine.preemption.selector import fewest_of
from tidecell.engine.state.limits import Cap
from tidecell.engine.state.plan import EvictionCause, Plan
from tidecell.engine.state.queues import order_of, rank_of
from tidecell.engine.state.tenants import Tenant
from tidecell.engine.state.workloads import Workload, least_usage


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
        if (first := cap.first) and (resource := wanted_by_first(cap, claimant, usage)):
            skips = policy.skips_the_line and not any(_is_owed(first, o, cap) for o in owners)
            if not skips and (room.growing or _is_behind(claimant, first, cap, usage, plan.now)):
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


def wanted_by_first(cap: Cap, claimant: Workload, usage: dict[str, int]) -> str | None:
    """A resource of which the claim would leave too little for the first in line."""
    if not (first := cap.first) or first is claimant:
        return None
    needs = least_usage(first, first.shape.minimum)
    if holds_hardware(first) and not (cap.excess(needs) or _may_share_nodes(first, claimant)):
        return None  # It lacks only room, which is no reason to block other hardware (rule 8).
    both = {name: amount + needs[name] for name, amount in usage.items() if amount and needs[name]}
    return next(iter(cap.excess(both)), None)


def holds_hardware(workload: Workload) -> bool:
    holders = workload.queue.holders.get(workload), workload.queue.pool.loan_holders.get(workload)
    return any(holder and holder.hardware for holder in holders)


def goes_before(one: Workload, other: Workload, now: float) -> bool:
    """Only the head of a line is tried, so it must never wait for one behind it."""
    if one.line and one.line is other.line:
        return (one.age, one.id) < (other.age, other.id)
    return (rank_of(one, now), order_of(one, now)) < (rank_of(other, now), order_of(other, now))


def _is_behind(
    claimant: Workload, first: Workload, cap: Cap, usage: dict[str, int], now: float
) -> bool:
    """What a smaller share frees by its own evictions is not taken from the first."""
    is_poorer = claimant.queue.standing(now) < first.queue.standing(now)
    if is_poorer and claimant.priority <= first.priority and cap.excess(usage):
        return False
    return goes_before(first, claimant, now)


def _is_owed(first: Workload, owner: Tenant, cap: Cap) -> bool:
    """Whether the owner's cells are open to it, and it waits for no work but the owner's."""
    if owner not in first.queue.tenant.lineage:
        return False
    needs = least_usage(first, first.shape.minimum)
    owned = owner.owned.get(first.queue.pool, (0, 0, 0))
    return cap.tenant is owner or all(map(le, (needs["gpu"], needs["cpu"], needs["memory"]), owned))


def _may_share_nodes(one: Workload, other: Workload) -> bool:
    pool, shapes = one.queue.pool, (one.shape, other.shape)
    return pool is other.queue.pool and any(
        all(any(model.demand(role.request) for role in shape.roles) for shape in shapes)
        and any(all(node.matches(shape.selector) for shape in shapes) for node in stock.nodes)
        for model, stock in pool.stocks.items()
    )
