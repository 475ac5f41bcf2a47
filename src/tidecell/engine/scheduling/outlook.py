"""How soon a cell or node will have room, as the work in it leaves (rule 8).

Work that the claimant could evict leaves at once, and work with a time limit leaves then. Other
work is expected to run for as long again as it has run, since most jobs are short and a few are
very long. A service's minimum never leaves.
"""

from collections.abc import Callable
from math import inf
from operator import le
from typing import NamedTuple

from tidecell.engine.placement.search import Space
from tidecell.engine.placement.shortfall import LEAVE, room_after
from tidecell.engine.preemption.bounds import Reach
from tidecell.engine.preemption.policy import PreemptionPolicy
from tidecell.engine.state.capacity import Demand, Room
from tidecell.engine.state.workloads import Replica

SHORTEST_STAY = 600.0  # Work that has only just started is expected to run for so long.
_LAST_RESORT = 1e9


class Stay(NamedTuple):
    """How long a replica will keep its place."""

    seconds: float
    is_guess: bool
    position: tuple[int, int, int]
    replica: Replica


class Stage(NamedTuple):
    """A space once some of its work has left."""

    space: Space
    room: Room
    stays: list[Stay]  # Of those that are still there and will leave, the shortest first.
    sure: float = 0.0  # The longest stay among those that have left by their time limits.
    guessed: float = 0.0  # The expected wait for the others.

    @property
    def wait(self) -> float:
        return max(self.sure, self.guessed)

    def after(self, position: int) -> "Stage":
        stay = self.stays[position]
        room = room_after(self.room, self.space, stay.replica, LEAVE)
        stays = self.stays[:position] + self.stays[position + 1 :]
        if not stay.is_guess:
            return Stage(self.space, room, stays, max(self.sure, stay.seconds), self.guessed)
        # The wait for several grows with their number, but stays under twice the longest.
        return Stage(self.space, room, stays, self.sure, self.guessed / 2 + stay.seconds)

    def least_wait(self, gpu: int) -> float:
        """A bound that needs no room to be worked out."""
        lacking, wait = gpu - self.room.gpu, self.wait
        for stay in self.stays:
            if lacking <= 0:
                break
            lacking, wait = lacking - stay.replica.demand.gpu, max(wait, stay.seconds)
        return wait if lacking <= 0 else inf

    def until(self, demands: tuple[Demand, ...], fits: Callable[[Room], bool]) -> "Stage | None":
        """The first stage at which the demands fit."""
        stage = self
        amounts = [sum(each) for each in zip(*(d.amounts for d in demands), strict=True)]
        gpu = sum(demand.gpu for demand in demands)
        while stage.room.gpu < gpu or not fits(stage.room):
            has_amounts = all(map(le, amounts, stage.room.free))
            stays = enumerate(stage.stays)
            helps = (at for at, stay in stays if stay.replica.cards or not has_amounts)
            if (position := next(helps, None)) is None:
                return None
            stage = stage.after(position)
        return stage

    def emptied(self) -> "Stage":
        stage = self
        while stage.stays:
            stage = stage.after(0)
        return stage


class Outlook:
    """The stays that one claimant expects, as of the time `since`.

    They are not brought up to date as time passes, so that a hold does not wander. Nor does it
    move to work that began later, which could put off its end for ever.
    """

    def __init__(self, policy: PreemptionPolicy, seats: bool, since: float) -> None:
        self._policy, self._since = policy, since
        self._reach = Reach.of(policy.claimant, seats)

    def stays(
        self, replicas: dict[Replica, None], is_held: bool, evicting: bool = True
    ) -> list[Stay]:
        since, found = self._since, []
        evictable: set[Replica] = set()
        reached = list(filter(self._reach.covers, replicas)) if evicting else []
        if not self._reach.seats:
            reached = [each for each in reached if not each.cell]
        if reached and self._policy.claimant.preempts:
            evictable = self._policy.evictable(reached)
        for replica in replicas:
            if replica in evictable:
                found.append(Stay(0.0, False, replica.position, replica))
            elif (seconds := stay_of(replica, since, is_held)) < inf:
                is_guess = replica.workload.ends_at is None
                found.append(Stay(seconds, is_guess, replica.position, replica))
        found.sort()
        return found


def stay_of(replica: Replica, since: float, is_held: bool) -> float:
    """How long it is expected to keep its place from that time, if nobody evicts it."""
    workload, began = replica.workload, replica.launched_at
    if workload.ends_at is not None:
        return workload.ends_at - since
    if workload.fleet and not workload.is_spare:
        return inf
    age = 0.0 if began is None else since - began
    return max(age, SHORTEST_STAY) if age >= 0 or is_held else _LAST_RESORT
