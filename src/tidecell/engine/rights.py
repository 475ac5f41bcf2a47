"""Whom a claimant may shrink or stop (rules 3, 4 and 6)."""

from collections import Counter
from collections.abc import Iterable, Iterator
from math import inf

from tidecell.engine.harm import Victim
from tidecell.engine.index import Occupants
from tidecell.engine.queues import Queue
from tidecell.engine.shapes import P0, P1, P2, P3
from tidecell.engine.tenants import Account, Totals
from tidecell.engine.workloads import ClassOrder, Replica, Workload
from tidecell.specs import Settings


class Rights:
    """The base may evict anyone, which finds who is in a workload's way."""

    fewest_gangs_first = False

    def __init__(self, claimant: Workload, settings: Settings, now: float) -> None:
        self.claimant = claimant
        # Booked seats are the claimant's whatever its tier.
        self.priority = P0 if claimant.is_booked else claimant.priority
        self.settings = settings
        self.now = now
        self.retry_at = inf  # When time alone will give it a right that it lacks now.
        self.compared_shares = False  # So it may gain a right when another tenant gets more.

    def reaches(self, priority: int, online: bool, queue: Queue, order: ClassOrder | None) -> bool:
        """Whether any gang of this group could be stopped, so that most are never looked at."""
        return True

    def may_shrink(self, workload: Workload) -> bool:
        return workload is not self.claimant

    def may_stop(self, workload: Workload) -> bool:
        return workload is not self.claimant

    def allows(self, victims: list[Victim]) -> bool:
        return True

    def cause(self, victim: Victim) -> str:
        return "priority"

    def candidates(self, occupants: Iterable[Occupants], seats: bool) -> Iterator[Replica]:
        for each in occupants:
            for group, replicas in each.groups.items():
                if self.reaches(*group):
                    yield from replicas
            for (workload, role), replicas in each.elastic.items():
                if workload.spare(role, seats) > 0 and self.may_shrink(workload):
                    one = Victim(workload, (next(iter(replicas)),), stops=False)
                    if self.allows([one]):
                        yield from replicas

    def retry_by(self, time: float) -> None:
        self.retry_at = min(self.retry_at, time)

    def has_passed(self, time: float) -> bool:
        """If it has not, the claim is tried again when it has."""
        if time > self.now:
            self.retry_at = min(self.retry_at, time)
        return time <= self.now

    def has_run_enough(self, workload: Workload) -> bool:
        since = workload.record.running_since
        return self.has_passed((self.now if since is None else since) + self.settings.min_run_time)

    def is_exposed(self, workload: Workload) -> bool:
        """One that started by promotion is shielded for a while from all but P0 (rule 8)."""
        return self.priority == P0 or self.has_passed(workload.record.shielded_until)


class _FairRights(Rights):
    """Rank decides. Between equals, minimums come first, and then rule 6."""

    def __init__(self, claimant: Workload, settings: Settings, now: float, wants: Totals) -> None:
        super().__init__(claimant, settings, now)
        self.growing = bool(claimant.replicas)
        self._wants = wants

    def lead_over(self, workload: Workload) -> int:
        """Positive if the claimant ranks higher, zero between equals, and else negative."""
        raise NotImplementedError

    def may_shrink(self, workload: Workload) -> bool:
        if workload is self.claimant or not self.is_exposed(workload):
            return False
        if not self.growing:
            return True
        lead = self.lead_over(workload)
        if lead < 0 or (not lead and not self._is_fair(workload, (0, 0, 0))):
            return False
        cooled = self.has_passed(workload.cooled_at(self.settings.resize_cooldown, self.now))
        return cooled and (lead > 0 or self.has_run_enough(workload))

    def cause(self, victim: Victim) -> str:
        if self.lead_over(victim.workload) > 0:
            return "priority"
        return "fair_share" if victim.stops or self.growing else "elastic"

    def allows(self, victims: list[Victim]) -> bool:
        losers: dict[Account | Workload, tuple[Workload, dict[Replica, None]]] = {}
        for victim in victims:
            if self.cause(victim) == "fair_share":
                workload = victim.workload
                own = workload.queue is self.claimant.queue
                rival = workload if own else self._accounts(workload.queue)[1]
                losers.setdefault(rival, (workload, {}))[1].update(dict.fromkeys(victim.replicas))
        return all(self._is_fair(workload, _totals_of(lost)) for workload, lost in losers.values())

    def would_trail(self, queue: Queue, lost: Totals = (0, 0, 0)) -> bool:
        """Whether the claimant's weighted share would not then exceed that tenant's."""
        self.compared_shares = True
        mine, theirs = self._accounts(queue)
        left = theirs.share(-lost[0], -lost[1], -lost[2]) / theirs.weight
        # The strict half keeps two equals from taking turns for ever.
        return mine.share() / mine.weight < left and mine.share(*self._wants) / mine.weight <= left

    def _is_fair(self, workload: Workload, lost: Totals) -> bool:
        if workload.queue is not self.claimant.queue:
            return self.would_trail(workload.queue, lost)
        scale = workload.queue.accounts[-1].scale

        def share(totals: Totals, more: Totals, sign: int) -> float:
            return max((totals[i] + sign * more[i]) / scale[i] for i in range(3))

        mine = _totals_of(self.claimant.replicas)
        left = share(_totals_of(workload.replicas), lost, -1)
        return share(mine, self._wants, 0) < left and share(mine, self._wants, 1) <= left

    def _accounts(self, queue: Queue) -> tuple[Account, Account]:
        """The two accounts that compete where the tenants' paths part."""
        pairs = zip(self.claimant.queue.accounts, queue.accounts, strict=False)
        return next(pair for pair in pairs if pair[0] is not pair[1])


class SeatRights(_FairRights):
    def lead_over(self, workload: Workload) -> int:
        lead, order = workload.priority - self.priority, workload.class_order
        return self.claimant.lead(lead, order) if order else lead

    def reaches(self, priority: int, online: bool, queue: Queue, order: ClassOrder | None) -> bool:
        claimant = self.claimant
        lead = claimant.lead(priority - self.priority, order) if order else priority - self.priority
        if self.growing or lead < 0:
            return False
        # A silver service loses only replicas beyond its minimum, and only to a higher priority.
        if priority < (P1 if online else P2):
            return lead > 0 and bool(order and claimant.class_order)
        # Nothing says that a guest could resume, so it is never stopped for fairness (rule 6).
        if lead or priority == P1 or order:
            return lead > 0
        # While seats come to it as others finish, nobody is stopped for its sake.
        unserved = max(claimant.record.waiting_since, claimant.queue.served_at)
        return (
            queue is not claimant.queue
            and self.has_passed(unserved + self.settings.min_run_time)
            and self.would_trail(queue)
        )

    def may_shrink(self, workload: Workload) -> bool:
        return workload.priority != P0 and super().may_shrink(workload)

    def may_stop(self, workload: Workload) -> bool:
        return (
            self.reaches(*workload.group)
            and (not workload.is_firm or workload.yields_to(self.claimant))
            and not (workload.do_not_disrupt and self._spares(workload))
            and not (workload.fleet and workload.fleet is self.claimant.fleet)
            and self.is_exposed(workload)
            and (self.lead_over(workload) > 0 or self.has_run_enough(workload))
        )

    def _spares(self, workload: Workload) -> bool:
        return workload.resists_disruption and not self.claimant.is_booked


class LoanRights(_FairRights):
    def lead_over(self, workload: Workload) -> int:
        claimant = self.claimant
        return claimant.lead(workload.loan_rank - claimant.loan_rank, workload.class_order)

    def reaches(self, priority: int, online: bool, queue: Queue, order: ClassOrder | None) -> bool:
        rank = 0 if online else 2 if priority == P3 else 1  # As `Workload.loan_rank`.
        return not self.growing and self.claimant.lead(rank - self.claimant.loan_rank, order) > 0

    def may_shrink(self, workload: Workload) -> bool:
        return self.lead_over(workload) >= 0 and super().may_shrink(workload)

    def may_stop(self, workload: Workload) -> bool:
        return (
            self.reaches(*workload.group)
            and not workload.resists_disruption
            and self.is_exposed(workload)
        )


class MoveRights(Rights):
    """For defragmentation: P2 jobs and services below gold, once seated for a while."""

    fewest_gangs_first = True

    def __init__(self, claimant: Workload, settings: Settings, now: float) -> None:
        super().__init__(claimant, settings, now)
        self.immovable: set[Workload] = set()

    def reaches(self, priority: int, online: bool, queue: Queue, order: ClassOrder | None) -> bool:
        return priority == P2 or (online and priority == P1)

    def may_shrink(self, workload: Workload) -> bool:
        return False

    def may_stop(self, workload: Workload) -> bool:
        return (
            self.reaches(*workload.group)
            and workload not in self.immovable
            and workload.online == bool(workload.fleet)
            and not (workload.record.guest or workload.is_tied or workload.must_spread)
            and not workload.is_being_replaced
            and not workload.loans
            and workload.shape.gpu <= self.claimant.shape.gpu
            and self.is_exposed(workload)
            and self.has_run_enough(workload)
        )

    def cause(self, victim: Victim) -> str:
        return "defragment"


def _totals_of(replicas: Iterable[Replica]) -> Totals:
    gpu = cpu = memory = 0
    for demand, count in Counter(replica.demand for replica in replicas).items():
        gpu += count * demand.counted
        cpu += count * demand.amounts[0]
        memory += count * demand.amounts[1]
    return gpu, cpu, memory
