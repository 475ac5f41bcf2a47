"""Who may be shrunk or stopped, and for whom. Every such rule is in this file.

There is one policy for each occasion of an eviction:

    SeatPolicy        a claimant wants seats that others have (rules 4 and 6)
    LoanPolicy        a claimant wants hardware that others have borrowed (rules 3 and 6)
    DefragmentPolicy  a claimant would fit if others were moved
    CallBackPolicy    a claimant has its seats, and loans are on their hardware (rules 3 and 4)
    LimitPolicy       a limit that a claimant shares with others is used up (rule 4)
    DrainPolicy       a node is being drained
    WindowPolicy      a window has closed, and work is over the limit that it had raised
    HarvestPolicy     a service wants back the CPU or memory that it was not using

A policy only says who is eligible. `eviction_cost` ranks those, and `selector` picks among them.
No policy takes work that a disruption budget protects. Work that is marked `do-not-disrupt` can be
shrunk, but is stopped only for a guarantee, a booking or a service's own CPU and memory.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from math import inf

from tidecell.engine.state.cells import Commons
from tidecell.engine.state.eviction_cost import NO_SHRINKS, Shrinks, Victim, victims_among
from tidecell.engine.state.index import Occupants
from tidecell.engine.state.limits import Cap
from tidecell.engine.state.plan import EvictionCause
from tidecell.engine.state.queues import Queue
from tidecell.engine.state.requests import P0, P1, P2, P3
from tidecell.engine.state.tenants import Account, Tenant, Totals
from tidecell.engine.state.workloads import Replica, Workload
from tidecell.specs import Settings

_NOTHING: Totals = (0, 0, 0)


@dataclass
class Policy:
    """Who may be shrunk or stopped on one occasion. This base allows all that budgets do."""

    # It is False only to answer the question of who would go if there were no budgets.
    heeds_budgets: bool = field(default=True, kw_only=True)

    def may_take(self, replica: Replica) -> bool:
        """Whether the replica is within reach at all."""
        return not (replica.workload.budget and self.heeds_budgets)

    def may_shrink(self, workload: Workload) -> bool:
        """Whether an elastic workload may lose replicas beyond its minimum."""
        return True

    def may_stop(self, workload: Workload) -> bool:
        """Whether the whole gang may be stopped."""
        return True

    def victims(self, replicas: Iterable[Replica], already: Shrinks = NO_SHRINKS) -> list[Victim]:
        """Every way that the policy allows to remove some of the replicas, mildest first."""
        reached = filter(self.may_take, replicas)
        return victims_among(reached, self.may_shrink, self.may_stop, already)

    def resists(self, workload: Workload) -> bool:
        return workload.do_not_disrupt and self.heeds_budgets


@dataclass
class _ClaimantPolicy(Policy):
    """A policy for evictions that make way for one workload, the claimant."""

    claimant: Workload

    def victims(self, replicas: Iterable[Replica], already: Shrinks = NO_SHRINKS) -> list[Victim]:
        """Nobody evicts the pods that its own affinity needs."""
        for constraint in self.claimant.constraints:
            if constraint.spared:
                replicas = [each for each in replicas if not constraint.spares(each.workload)]
        return super().victims(replicas, already)

    def evictable(self, replicas: list[Replica]) -> set[Replica]:
        """Those that are part of some victim. That needs no victim to be priced, for most."""
        if self.claimant.constraints or any(each.workload.shape.elastic for each in replicas):
            return {replica for victim in self.victims(replicas) for replica in victim.replicas}
        return {each for each in replicas if self.may_take(each) and self.may_stop(each.workload)}


@dataclass
class PreemptionPolicy(_ClaimantPolicy):
    """A policy for a claimant that looks for room. This base finds all who are in its way."""

    settings: Settings
    now: float

    fewest_gangs_first = False  # Whether to break few gangs rather than to lose little work.
    retry_at = inf  # When time alone will allow an eviction that was refused.
    fair_at = inf  # When it will have waited long enough to stop others for fairness.
    compared_shares = False  # If so, a change in shares may allow one that was refused.

    def __post_init__(self) -> None:
        self.growing = bool(self.claimant.replicas)
        # A service claims its booked seats as P0, whatever its tier.
        self.priority = P0 if self.claimant.is_booked else self.claimant.priority

    def reaches(self, workload: Workload) -> bool:
        """The part of `may_stop` that is the same for all workloads of one `group`."""
        return True

    def allows(self, victims: list[Victim]) -> bool:
        """Whether victims that may each be taken may also be taken together."""
        return True

    def cause(self, victim: Victim) -> EvictionCause:
        return EvictionCause.PRIORITY

    def candidates(self, occupants: Iterable[Occupants], seats: bool) -> Iterator[Replica]:
        """Each replica that might be taken, once. Most are ruled out group by group."""
        for each in occupants:
            reached = set()
            for group, replicas in each.groups.items():
                if self.reaches(next(iter(replicas)).workload):
                    reached.add(group)
                    yield from replicas
            for (workload, role), replicas in each.elastic.items():
                if workload.placed[role.position] <= role.fewest and not workload.record.done:
                    continue
                if workload.spare(role, seats) > 0 and self.may_shrink(workload):
                    # A minimum may take any number of them, so only growth is weighed.
                    one = (next(iter(replicas)),)
                    is_fair = not self.growing or self.allows([Victim(workload, one, stops=False)])
                    if is_fair and workload.group not in reached:
                        yield from replicas

    def retry_by(self, time: float) -> None:
        self.retry_at = min(self.retry_at, time)

    def has_passed(self, time: float) -> bool:
        """Whether the time has come. If not, the claim is tried again when it has."""
        if time > self.now:
            self.retry_by(time)
        return time <= self.now

    def has_run_enough(self, workload: Workload) -> bool:
        since = workload.record.running_since
        return self.has_passed((self.now if since is None else since) + self.settings.min_run_time)

    def may_be_interrupted(self, workload: Workload) -> bool:
        """Whether it may be stopped for fairness or to defragment, by one that is no higher."""
        return workload.is_resumable and not workload.has_sessions and self.has_run_enough(workload)

    def is_exposed(self, workload: Workload) -> bool:
        """Work that started by promotion is shielded for a while from all but P0 (rule 8)."""
        return self.priority == P0 or self.has_passed(workload.record.shielded_until)


@dataclass
class FairPolicy(PreemptionPolicy):
    """Rank decides. Between equals, minimums come first, and then fair share (rule 6)."""

    wants: Totals  # What the claim would add to the claimant's share.
    # By tenant, as it was before the plan took anybody. `allows` has the last word.
    _is_richer: dict[Queue, bool] = field(default_factory=dict, init=False)

    def lead_over(self, workload: Workload) -> int:
        """Positive if the claimant ranks higher, zero between equals, and else negative."""
        by_priority = workload.priority - self.priority
        return _lead(self.claimant, workload, by_priority) if workload.class_order else by_priority

    def may_shrink(self, workload: Workload) -> bool:
        if workload is self.claimant or not self.is_exposed(workload):
            return False
        if not self.growing:
            return True
        lead = self.lead_over(workload)
        if lead < 0:
            return False
        if not lead and not (workload.survives_shrinking and self._is_fair(workload, _NOTHING)):
            return False
        cooled = self.has_passed(workload.cooled_at(self.settings.resize_cooldown, self.now))
        return cooled and (lead > 0 or self.has_run_enough(workload))

    def cause(self, victim: Victim) -> EvictionCause:
        if self.lead_over(victim.workload) > 0:
            return EvictionCause.PRIORITY
        return EvictionCause.FAIR_SHARE if victim.stops or self.growing else EvictionCause.ELASTIC

    def allows(self, victims: list[Victim]) -> bool:
        losers: dict[Account | Workload, tuple[Workload, dict[Replica, None]]] = {}
        for victim in victims:
            if self.cause(victim) is EvictionCause.FAIR_SHARE:
                workload = victim.workload
                own = workload.queue is self.claimant.queue
                rival = workload if own else self.claimant.queue.against(workload.queue)[1]
                _, lost = losers.setdefault(rival, (workload, {}))
                lost.update(dict.fromkeys(victim.replicas))
        return all(self._is_fair(workload, _totals_of(lost)) for workload, lost in losers.values())

    def rivals(self, occupants: Iterable[Occupants]) -> Iterator[tuple[Account, Account]]:
        """The claimant's account, and that of each tenant that could be stopped for fairness."""
        for each in occupants:
            for (_, _, queue, _), replicas in each.groups.items():
                first = next(iter(replicas)).workload
                if queue is self.claimant.queue or first.class_order or self.lead_over(first):
                    continue
                if self._is_fair(first, _NOTHING) and any(
                    self.may_be_interrupted(replica.workload) for replica in replicas
                ):
                    yield self.claimant.queue.against(queue)

    def _has_more_than_its_share(self, equal: Workload) -> bool:
        """Nobody is stopped for a tenant that keeps getting its turn as others finish."""
        if equal.queue is self.claimant.queue or not self._has_waited():
            return False
        if (known := self._is_richer.get(equal.queue)) is None:
            known = self._is_richer[equal.queue] = self._is_fair(equal, _NOTHING)
        return known

    def _has_waited(self, longer: float = 0.0) -> bool:
        claimant = self.claimant
        # Only the head of a line is tried, so those behind it have waited just as long.
        waiter = claimant.line.head if claimant.line and not self.growing else claimant
        fair_at = fair_from(waiter, self.settings) + longer
        if fair_at > self.now:
            self.fair_at = min(self.fair_at, fair_at)
        return fair_at <= self.now

    def _is_fair(self, workload: Workload, lost: Totals) -> bool:
        """Whether the claimant's weighted share would not exceed its rival's after that loss.

        The rival is the workload's tenant, or the workload itself if the tenant is the same.
        """
        if workload.queue is self.claimant.queue:
            mine, theirs = account_of(self.claimant), account_of(workload)
        else:
            self.compared_shares = True
            mine, theirs = self.claimant.queue.against(workload.queue)
        gpu, cpu, memory = lost
        left = theirs.share(-gpu, -cpu, -memory) / theirs.weight
        # The strict half keeps two equals from taking turns for ever.
        return mine.share() / mine.weight < left and mine.share(*self.wants) / mine.weight <= left


class SeatPolicy(FairPolicy):
    """Seats are taken from lower priorities, from elastic replicas, or for a fair share."""

    def may_take(self, replica: Replica) -> bool:
        """Held room stays held while it is backfilled, or evictions would be a way into it."""
        workload = replica.workload
        holder = workload.queue.pool.held.get(replica.cell) if replica.cell else None
        if holder and workload in holder.let_in:
            first = holder.workload
            if first is not self.claimant and first.priority <= self.priority:
                return False
        return not (workload.budget and self.heeds_budgets)

    def reaches(self, workload: Workload) -> bool:
        claimant, lead = self.claimant, self.lead_over(workload)
        if self.growing or lead < 0:
            return False
        # P0, and the minimum of a P1 job, give way only as pods do: to a pod of a higher class.
        if workload.priority < (P1 if workload.online else P2):
            return lead > 0 and bool(workload.class_order and claimant.class_order)
        # Fairness stops neither a silver service nor a pod, which may be unable to resume.
        if lead or workload.priority == P1 or workload.class_order:
            return lead > 0
        return self._has_more_than_its_share(workload)

    def may_shrink(self, workload: Workload) -> bool:
        return workload.priority != P0 and super().may_shrink(workload)

    def may_stop(self, workload: Workload) -> bool:
        return (
            self.reaches(workload)
            and not _is_firm_against(workload, self.claimant)
            and (not self.resists(workload) or self.claimant.is_booked)
            and not (workload.fleet and workload.fleet is self.claimant.fleet)
            and self.is_exposed(workload)
            and (self.lead_over(workload) > 0 or self.may_be_interrupted(workload))
        )


class LoanPolicy(FairPolicy):
    """A borrower stops those of lower rank, or equals for a fair share. Services rank first."""

    def lead_over(self, workload: Workload) -> int:
        return _lead(self.claimant, workload, loan_rank(workload) - loan_rank(self.claimant))

    def reaches(self, workload: Workload) -> bool:
        lead = self.lead_over(workload)
        if self.growing or lead < 0:
            return False
        # Fairness stops no pod, no service, and no P0 or P1 job whose guarantee has shrunk.
        if lead or workload.class_order or not workload.is_batch:
            return lead > 0
        return self._has_more_than_its_share(workload)

    def may_shrink(self, workload: Workload) -> bool:
        return self.lead_over(workload) >= 0 and super().may_shrink(workload)

    def allows(self, victims: list[Victim]) -> bool:
        """A borrower waits one `min_run_time` for each equal that it stops, up to `promote_after`.

        A loan that displaces many is the cheapest to call back. Without the wait, it would stop
        them all again soon after each call-back.
        """
        if not super().allows(victims):
            return False
        equals = {v.workload for v in victims if v.stops and not self.lead_over(v.workload)}
        each = self.settings.min_run_time
        longer = min(len(equals) * each, self.settings.promote_after) - each
        return longer <= 0 or self._has_waited(longer)

    def may_stop(self, workload: Workload) -> bool:
        return (
            self.reaches(workload)
            and not self.resists(workload)
            and self.is_exposed(workload)
            and (self.lead_over(workload) > 0 or self.may_be_interrupted(workload))
        )


@dataclass
class DefragmentPolicy(PreemptionPolicy):
    """Resumable P2 jobs and services below gold are moved, if they are no larger."""

    immovable: set[Workload] = field(default_factory=set)  # They would find no other place.
    _has_room: dict[Workload, bool] = field(default_factory=dict, init=False)

    fewest_gangs_first = True

    def reaches(self, workload: Workload) -> bool:
        return workload.priority == P2 or (workload.online and workload.priority == P1)

    def may_shrink(self, workload: Workload) -> bool:
        return False

    def may_stop(self, workload: Workload) -> bool:
        return (
            self.reaches(workload)
            and workload not in self.immovable
            and workload.online == bool(workload.fleet)
            and not (workload.record.guest or workload.is_tied or workload.must_spread)
            and not (workload.is_being_replaced or workload.loans)
            and workload.shape.gpu <= self.claimant.shape.gpu
            and self.is_exposed(workload)
            and self._has_room_elsewhere(workload)
            and self.may_be_interrupted(workload)
        )

    def _has_room_elsewhere(self, workload: Workload) -> bool:
        """Most work in a full cluster has none, and a plan that moved it would be made in vain."""
        if (known := self._has_room.get(workload)) is None:
            known = self._has_room[workload] = _may_fit_elsewhere(workload)
        return known

    def cause(self, victim: Victim) -> EvictionCause:
        return EvictionCause.DEFRAGMENT

    def candidates(self, occupants: Iterable[Occupants], seats: bool) -> Iterator[Replica]:
        return (
            each for each in super().candidates(occupants, seats) if self.may_stop(each.workload)
        )


@dataclass
class CallBackPolicy(_ClaimantPolicy):
    """A seat in `commons` calls back all loans to other tenants, and most to those who share it."""

    commons: Commons
    growing: bool

    def may_shrink(self, workload: Workload) -> bool:
        shares = self.commons in workload.queue.chain
        return workload is not self.claimant and (self.claimant.preempts or not shares)

    def may_stop(self, workload: Workload) -> bool:
        if self.commons not in workload.queue.chain:
            return True  # Between tenants the guarantee decides (rule 4).
        # An elastic replica comes after the minimums of all who share the commons (rule 7).
        if self.growing or not self.claimant.preempts:
            return False
        if self.resists(workload) and not workload.record.job.borrow:
            return self.claimant.is_booked
        return _lead(self.claimant, workload, 0) >= 0


class LimitPolicy(_ClaimantPolicy):
    """Who gives way so that a claimant stays under a limit.

    A claim for guaranteed seats takes back whatever is used beyond guarantees under the limit.
    Any other goes by priority, and between equals by `room`, its policy for finding room.
    `owners` are the tenants whose seats are claimed, so there are none for a loan.
    """

    def __init__(self, room: PreemptionPolicy, cap: Cap, owners: set[Tenant]) -> None:
        super().__init__(room.claimant, heeds_budgets=room.heeds_budgets)
        self._room, self._cap, self._owners = room, cap, owners
        self._guaranteed = bool(owners) and all(cap.tenant in owner.lineage for owner in owners)
        self.skips_the_line = self._guaranteed and all(owner.parent for owner in owners)

    def may_take(self, replica: Replica) -> bool:
        own = replica.workload.public_id == self.claimant.public_id
        return not own and self._covers(replica) and super().may_take(replica)

    def may_stop(self, workload: Workload) -> bool:
        claimant, lead = self.claimant, _lead_by_priority(self.claimant, workload)
        if self._room.growing or (workload.has_seats and _is_firm_against(workload, claimant)):
            return False
        if self._guaranteed and all(map(self._is_beyond_guarantees, workload.replicas)):
            # Inside one commons the queue's order decides, or the two would take turns for ever.
            is_older = workload.queue is claimant.queue and workload.id < claimant.id
            has_its_turn = workload.record.turn_from is not None and not claimant.online
            is_ahead = lead < 0 or (not lead and (is_older or has_its_turn))
            return not ((is_ahead or self.resists(workload)) and self._is_open_to(workload))
        if self.resists(workload) or not all(map(self._could_use, workload.replicas)):
            return False
        if not lead:
            return self._room.may_stop(workload) and self._is_rival(workload)
        return lead > 0 and self._room.is_exposed(workload)

    def is_for_fairness(self, victim: Victim) -> bool:
        if self._guaranteed or self._room.cause(victim) is not EvictionCause.FAIR_SHARE:
            return False
        claimant = self.claimant
        return self._room.growing or not _lead_by_priority(claimant, victim.workload)

    def _covers(self, replica: Replica) -> bool:
        claimant, workload = self.claimant, replica.workload
        if replica.cell and workload.priority == P0 and _is_firm_against(workload, claimant):
            return False
        if self._guaranteed and self._is_beyond_guarantees(replica):
            return claimant.preempts or not self._is_open_to(workload)
        if not (claimant.preempts and self._could_use(replica)):
            return False
        if self._room.growing:
            equals = workload.shape.elastic and workload.priority == claimant.priority
            return equals and self._room.may_shrink(workload) and self._is_rival(workload)
        return workload.shape.elastic or _lead_by_priority(claimant, workload) >= 0

    def _could_use(self, replica: Replica) -> bool:
        """A borrower takes no seat, since the seat's owner could call it straight back."""
        chain = self.claimant.queue.chain if self._owners else ()
        return not replica.cell or replica.cell.commons in chain

    def _is_beyond_guarantees(self, replica: Replica) -> bool:
        if not replica.cell:
            return True
        owner = replica.cell.commons.owner
        # Under a pool's ceiling, the root's own commons is nobody's guarantee.
        return self._cap.tenant not in owner.lineage or (self.skips_the_line and not owner.parent)

    def _is_rival(self, workload: Workload) -> bool:
        """Whether the two have the same right to the limit, so that fair share decides."""
        return not self._guaranteed and all(map(self._is_beyond_guarantees, workload.replicas))

    def _is_open_to(self, workload: Workload) -> bool:
        """Whether the workload could have had the seats that are claimed."""
        return any(owner in workload.queue.tenant.lineage for owner in self._owners)


class WindowPolicy(Policy):
    """Loans give way, and so do seats, but for those of P0 and the minimums that are firm."""

    def may_take(self, replica: Replica) -> bool:
        return not (replica.cell and replica.workload.priority == P0) and super().may_take(replica)

    def may_stop(self, workload: Workload) -> bool:
        return not (self.resists(workload) or (workload.has_seats and workload.is_firm))


class DrainPolicy(WindowPolicy):
    """Jobs give way as they do when a window closes. A service's replicas go one at a time."""

    def may_take(self, replica: Replica) -> bool:
        return not replica.workload.fleet and super().may_take(replica)

    def may_stop_member(self, member: Workload) -> bool:
        """Whether a service's replica may be stopped now, with no replacement ready.

        A Deployment makes the next pod only once this one is gone, so they go one at a time.
        """
        fleet, own = member.fleet, member.record.member
        assert fleet
        is_whole = not fleet.leaving and all(each.ready for each in fleet.members.values())
        return may_be_moved(member) and (is_whole or not (own and own.ready))


class HarvestPolicy(Policy):
    """Any offline loan gives back what it uses of a service's CPU or memory."""

    def may_take(self, replica: Replica) -> bool:
        return not (replica.cell or replica.workload.online) and super().may_take(replica)


def fair_from(claimant: Workload, settings: Settings) -> float:
    """When it will have waited long enough to stop others for a fair share (rule 6)."""
    return max(claimant.record.waiting_since, claimant.queue.served_at) + settings.min_run_time


def may_be_moved(workload: Workload) -> bool:
    """Whether it may be taken off a node that it disturbs, or that is being drained."""
    return not (workload.budget or workload.do_not_disrupt or workload.has_sessions)


def _may_fit_elsewhere(workload: Workload) -> bool:
    """Whether some replica has room in a cell that it is not in, or in several small ones."""
    if workload.queue.pool.has_small_cells:
        return True
    own = {replica.cell for replica in workload.replicas} if len(workload.replicas) == 1 else ()
    for role in workload.shape.roles:
        request = role.request
        for index in workload.queue.indexes:
            for room, members in index.groups.items():
                if room.gpu >= request.gpu and (demand := room.kind.model.demand(request)):
                    is_other = len(members) > 1 or index.spaces[members[0]] not in own
                    if is_other and room.count(demand):
                        return True
    return False


def _lead(claimant: Workload, other: Workload, by_rank: int) -> int:
    """The claimant's lead, which is `by_rank` unless both are pods. Their classes then decide."""
    own, theirs = claimant.class_order, other.class_order
    if own is None or theirs is None:
        return by_rank
    if own >= theirs:
        return -1 if own > theirs else 0
    return by_rank or int(claimant.goes_by_class)


def _lead_by_priority(claimant: Workload, other: Workload) -> int:
    return _lead(claimant, other, other.priority - claimant.priority)


def _is_firm_against(workload: Workload, claimant: Workload) -> bool:
    """A pod gives way to one of a higher class, unless its own class promises more."""
    by_class = claimant.class_order and workload.goes_by_class
    return workload.is_firm and not (by_class and _lead_by_priority(claimant, workload) > 0)


def loan_rank(workload: Workload) -> int:
    return 0 if workload.online else 2 if workload.priority == P3 else 1


def account_of(workload: Workload) -> Account:
    """An account of one workload's own use, to compare it with another of its tenant."""
    account = Account(weight=1, scale=workload.queue.accounts[-1].scale, half_life=inf)
    account.gpu, account.cpu, account.memory = _totals_of(workload.replicas)
    return account


def _totals_of(replicas: Iterable[Replica]) -> Totals:
    gpu = cpu = memory = 0
    for replica in replicas:
        demand = replica.demand
        gpu, cpu, memory = gpu + demand.counted, cpu + demand.cpu, memory + demand.memory
    return gpu, cpu, memory
