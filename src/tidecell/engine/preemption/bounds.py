"""Cheap bounds on what `policy` would allow, so that a hopeless attempt need not be made."""

from dataclasses import dataclass
from functools import lru_cache
from math import inf

from tidecell.engine.preemption.policy import account_of, loan_rank
from tidecell.engine.state.requests import P0
from tidecell.engine.state.workloads import ClassOrder, Replica, Workload

_SLACK = 1 + 1e-9  # So that rounding never makes a bound too tight.


def most_to_gain(grower: Workload, spare: Replica, seats: bool) -> float:
    """A bound on the GPUs that an elastic workload's tenant may grow by, by taking this replica."""
    donor = spare.workload
    if donor.class_order or grower.is_booked:
        return inf
    lead = donor.priority - grower.priority if seats else loan_rank(donor) - loan_rank(grower)
    if lead or grower.queue is donor.queue:
        return inf if lead >= 0 else 0
    mine, theirs = grower.queue.against(donor.queue)
    lost = spare.demand
    left = theirs.share(-lost.counted, -lost.cpu, -lost.memory) / theirs.weight * mine.weight
    return left * mine.scale[0] - mine.gpu + 1 if mine.share() < left * _SLACK else 0


def may_be_fair(grower: Workload, spare: Replica, most: float) -> bool:
    """False only if shares surely forbid it to take the replica. `most` is `most_to_gain`."""
    donor, roles = spare.workload, grower.shape.roles
    if len(roles) > 1:
        return True
    wants = grower.queue.pool.least_usage(roles[0].request)["gpu"]
    if donor.group != grower.group:
        return wants <= most
    mine, theirs = account_of(grower), account_of(donor)
    lost = spare.demand
    return mine.share(wants) <= theirs.share(-lost.counted, -lost.cpu, -lost.memory)


@dataclass(slots=True, frozen=True, eq=False)
class Reach:
    """All that a claimant might evict other than for fairness. It errs on the side of too much.

    Equal ones are one object, which makes them quick to use as keys.
    """

    seats: bool
    rank: float
    class_order: ClassOrder | None

    @staticmethod
    def of_growth(seats: bool) -> "Reach":
        """A workload that already runs may only shrink others."""
        return _shared_reach(seats, inf, None)

    @staticmethod
    def of(claimant: Workload, seats: bool) -> "Reach":
        if claimant.replicas:
            return Reach.of_growth(seats)
        if not seats:
            return _shared_reach(seats, loan_rank(claimant), claimant.class_order)
        is_booked = claimant.fleet and claimant.fleet.booked
        return _shared_reach(seats, P0 if is_booked else claimant.priority, claimant.class_order)

    def covers(self, replica: Replica) -> bool:
        workload, role = replica.workload, replica.role
        if role.most > role.fewest and workload.spare(role, self.seats) > 0:
            return True
        if self.class_order and workload.class_order:
            return self.class_order < workload.class_order
        return (workload.priority if self.seats else loan_rank(workload)) > self.rank


_shared_reach = lru_cache(maxsize=2**10)(Reach)
