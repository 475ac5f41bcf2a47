"""Getting a claim under its limits, at the cost of those who have less right (rule 4)."""

from collections import Counter
from dataclasses import dataclass

from tidecell.engine.preemption.policy import PreemptionPolicy
from tidecell.engine.state.eviction_cost import Victim, victims_among
from tidecell.engine.state.limits import Cap
from tidecell.engine.state.plan import Plan
from tidecell.engine.state.queues import order_of
from tidecell.engine.state.requests import P0
from tidecell.engine.state.tenants import Tenant
from tidecell.engine.state.workloads import Replica, Workload, usage_of


@dataclass(slots=True)
class Capped:
    cap: Cap
    resource: str
    behind: Workload | None = None  # Set if it fits, but that one has waited for the cap first.


def reclaim(
    plan: Plan,
    policy: PreemptionPolicy,
    usage: dict[str, int],
    owners: set[Tenant],
    may_evict: bool,
) -> Capped | None:
    """Evict until `usage` is within every cap. `owners` are those of the seats claimed."""
    claimant = policy.claimant
    for cap in claimant.caps:
        reach = _Reach(policy, cap, owners)
        if cap.first and not reach.skips_the_line:
            first, resource = cap.first
            ahead = claimant.replicas or order_of(first, plan.now) < order_of(claimant, plan.now)
            if first is not claimant and usage.get(resource) and ahead:
                return Capped(cap, resource, first)
        if (excess := cap.excess(usage)) and not (may_evict and reach.evict(plan, excess)):
            return Capped(cap, next(iter(excess)))
    return None


class _Reach:
    """Whom one claimant may evict to get under one cap."""

    def __init__(self, policy: PreemptionPolicy, cap: Cap, owners: set[Tenant]) -> None:
        self._policy = policy
        self._claimant = policy.claimant
        self._cap = cap
        self._owners = owners
        self._guaranteed = bool(owners) and all(cap.tenant in owner.lineage for owner in owners)
        self.skips_the_line = self._guaranteed and all(owner.parent for owner in owners)

    def evict(self, plan: Plan, excess: dict[str, int]) -> bool:
        options = self._options()
        rivals = {victim for victim in options if self._is_for_fairness(victim)}
        victims = fewest_to_free(self._cap, excess, options)
        if victims and not self._policy.allows([each for each in victims if each in rivals]):
            victims = fewest_to_free(self._cap, excess, [v for v in options if v not in rivals])
        for victim in victims or ():
            plan.evict(victim, "fair_share" if victim in rivals else "limit")
        return bool(victims)

    def _options(self) -> list[Victim]:
        loans: list[Replica] = []
        seats: list[Replica] = []
        for replica in self._cap.members:
            own = replica.workload.public_id == self._claimant.public_id
            if not own and self._covers(replica):
                (seats if replica.cell else loans).append(replica)
        options = victims_among(loans, seats=False, may_stop=self._may_stop)
        options += victims_among(seats, seats=True, may_stop=self._may_stop)
        return sorted(options, key=lambda victim: victim.harm)

    def _is_beyond_guarantees(self, replica: Replica) -> bool:
        if not replica.cell:
            return True
        owner = replica.cell.commons.owner
        # Under a pool's ceiling, the root's own commons is nobody's guarantee.
        return self._cap.tenant not in owner.lineage or (self.skips_the_line and not owner.parent)

    def _is_for_fairness(self, victim: Victim) -> bool:
        if self._guaranteed or self._policy.cause(victim) != "fair_share":
            return False
        return bool(self._claimant.replicas) or not self._claimant.lead_over(victim.workload)

    def _is_rival(self, workload: Workload) -> bool:
        """Whether the two have the same right to the cap, so that rule 6 decides."""
        return not self._guaranteed and all(map(self._is_beyond_guarantees, workload.replicas))

    def _covers(self, replica: Replica) -> bool:
        claimant, workload, cell = self._claimant, replica.workload, replica.cell
        if cell and workload.priority == P0 and workload.is_firm_against(claimant):
            return False
        if self._guaranteed and self._is_beyond_guarantees(replica):
            return claimant.preempts or not self._is_open_to(workload)
        if not claimant.preempts:
            return False
        # A borrower takes no seat, since the seat's owner could call it straight back.
        if cell and not (self._owners and cell.commons in claimant.queue.chain):
            return False
        if claimant.replicas:
            equals = workload.shape.elastic and workload.priority == claimant.priority
            return equals and self._policy.may_shrink(workload) and self._is_rival(workload)
        return workload.shape.elastic or claimant.lead_over(workload) >= 0

    def _is_open_to(self, workload: Workload) -> bool:
        """Whether it could have had the seats that are claimed."""
        return any(owner in workload.queue.tenant.lineage for owner in self._owners)

    def _may_stop(self, workload: Workload) -> bool:
        claimant = self._claimant
        if claimant.replicas or (workload.has_seats and workload.is_firm_against(claimant)):
            return False
        lead = claimant.lead_over(workload)
        if self._guaranteed and all(map(self._is_beyond_guarantees, workload.replicas)):
            # Inside one commons priority decides, or the two would take turns for ever.
            stays = lead < 0 or workload.resists_disruption
            return not (stays and self._is_open_to(workload))
        if workload.resists_disruption:
            return False
        reach = claimant.queue.chain if self._owners else ()
        if any(r.cell and r.cell.commons not in reach for r in workload.replicas):
            return False
        if not lead:
            return self._policy.may_stop(workload) and self._is_rival(workload)
        return lead > 0 and self._policy.is_exposed(workload)


def fewest_to_free(cap: Cap, excess: dict[str, int], options: list[Victim]) -> list[Victim] | None:
    """Take victims in order until the excess is gone; then put back all that can stay."""
    gone: Counter[Replica] = Counter()
    short = dict(excess)

    def move(victim: Victim, step: int) -> None:
        # A gang's victim overlaps those of its elastic replicas.
        turning = 0 if step > 0 else 1
        changed = [r for r in victim.replicas if gone[r] == turning and r in cap.members]
        for replica in victim.replicas:
            gone[replica] += step
        freed = usage_of(changed)
        for name in short:
            short[name] -= step * freed.get(name, 0)

    chosen = []
    for victim in options:
        if max(short.values()) > 0:
            move(victim, 1)
            chosen.append(victim)
    if max(short.values()) > 0:
        return None
    for victim in chosen[::-1]:
        move(victim, -1)
        if max(short.values()) > 0:
            move(victim, 1)
        else:
            chosen.remove(victim)
    return chosen
