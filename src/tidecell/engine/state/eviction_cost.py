"""What evicting someone costs, and the cheapest way to clear one cell or node (rule 5)."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import TYPE_CHECKING

from tidecell.engine.state.capacity import CellKind, Room, mask_of
from tidecell.engine.state.requests import P0, P1, P2, P3, WHOLE, Role

if TYPE_CHECKING:
    from tidecell.engine.state.cells import Cell
    from tidecell.engine.state.nodes import Node
    from tidecell.engine.state.workloads import Replica, Workload

# The gravest step, the cost in GPUs, the gangs broken, and how long ago that work began.
Harm = tuple[float, int, int, float]

NO_HARM: Harm = (0, 0, 0, 0.0)
_WAIT_FOR_EXITS: Harm = (1, 0, 0, 0.0)
PROTECTED: Harm = (10, 0, 0, 0.0)
# The steps of rule 5, by priority: the higher, the later it is taken.
_SHRINK = {P3: 2, P2: 4, P1: 5, P0: 7}
# P0 and P1 are stopped only on loan, after their guarantee shrank or as a service's overflow.
_STOP = {P3: 3, P2: 6, P1: 8, P0: 9}
_RANKS_IN_A_STEP = 2**33  # So the rank of a priority class orders victims only within one step.
_CPUS_WORTH_A_GPU = 100
# Every stop delays someone's job, however small, so one larger victim can beat many small ones.
_COST_OF_A_STOP = 4 * WHOLE


@dataclass(slots=True, eq=False)
class Victim:
    """One elastic replica, or a whole gang."""

    workload: Workload
    replicas: tuple[Replica, ...]
    stops: bool
    harm: Harm = field(init=False)

    def __post_init__(self) -> None:
        size, began = 0, inf
        for replica in self.replicas:
            if replica.launched_at is not None:
                size += replica.demand.gpu + replica.demand.cpu // _CPUS_WORTH_A_GPU
                began = min(began, replica.launched_at)
        if size and self.stops:
            size += _COST_OF_A_STOP
        steps = _STOP if self.stops and not self.workload.is_spare else _SHRINK
        priority, order = self.workload.class_order or (self.workload.priority, 0)
        self.harm = (steps[priority] - order / _RANKS_IN_A_STEP, size, self.stops, -began)


def harm_of(victims: Iterable[Victim]) -> Harm:
    size = gangs = 0
    step, age = 0.0, -inf
    for victim in victims:
        harm = victim.harm
        step, age = max(step, harm[0]), max(age, harm[3])
        size += harm[1]
        gangs += harm[2]
    return (step, size, gangs, age) if step else NO_HARM


def _always(_: Workload) -> bool:
    return True


def victims_among(
    replicas: Iterable[Replica],
    seats: bool,
    may_shrink: Callable[[Workload], bool] = _always,
    may_stop: Callable[[Workload], bool] = _always,
    already: dict[tuple[Workload, Role], int] | None = None,
) -> list[Victim]:
    """Every way to remove some of these replicas, mildest first.

    `already` counts elastic replicas that the same plan takes elsewhere.
    """
    victims: list[Victim] = []
    stopped: set[Workload] = set()
    shrunk: dict[tuple[Workload, Role], int] = {}
    for replica in sorted(replicas, key=_newest_first):
        workload = replica.workload
        if workload.budget and workload.is_protected:
            continue
        if workload.shape.elastic and may_shrink(workload):
            key = (workload, replica.role)
            taken = shrunk.get(key, already.get(key, 0) if already else 0)
            if taken < workload.spare(replica.role, seats):
                shrunk[key] = taken + 1
                victims.append(Victim(workload, (replica,), stops=False))
                continue
        if workload not in stopped and may_stop(workload):
            stopped.add(workload)
            victims.append(Victim(workload, tuple(workload.replicas), stops=True))
    victims.sort(key=lambda victim: (victim.harm, -victim.workload.id))
    return victims


def _newest_first(replica: Replica) -> tuple[bool, int, int]:
    return replica.launched_at is not None, -replica.index, -replica.role.position


def cheapest_clearing(
    room: Room,
    present: dict[Replica, None],
    cell: Cell | None,
    options: Sequence[Victim],
    fits: Callable[[Room], object],
) -> list[Victim] | None:
    """Remove victims, mildest first, until the room fits; then put back all that can stay."""
    gone: dict[Replica, int] = {}

    def move(victim: Victim, room: Room, step: int) -> Room:
        for replica in victim.replicas:
            if replica in present:
                before = gone.get(replica, 0)
                gone[replica] = before + step
                # A gang's victim overlaps those of its elastic replicas.
                if before == 0 or before + step == 0:
                    cards = cell.own_cards(replica.cards) if cell else replica.cards
                    room = (room.give if step > 0 else room.take)(replica.demand, cards)
        return room

    chosen: list[Victim] = []
    for victim in options:
        if fits(room):
            break
        room = move(victim, room, 1)
        chosen.append(victim)
    if not fits(room):
        return None
    # The last one is needed, or the room would have fitted without it.
    for victim in reversed(chosen[:-1]):
        room = move(victim, room, -1)
        if fits(room):
            chosen.remove(victim)
        else:
            room = move(victim, room, 1)
    if len(chosen) > 1:
        # One larger victim may do less harm than several small ones.
        harm = harm_of(chosen)
        for victim in chosen:
            room = move(victim, room, -1)
        for victim in options:
            if victim.harm < harm and victim not in chosen:
                room = move(victim, room, 1)
                if fits(room):
                    return [victim]
                room = move(victim, room, -1)
    return chosen


def harm_of_binding(node: Node, kind: CellKind, offset: int) -> Harm:
    """What an owner would disturb by filling this physical cell."""
    if not node.loans:
        return _WAIT_FOR_EXITS if node.leaving else _sharing(node) if node.outside else NO_HARM
    loans: Iterable[Replica] = node.loans
    if kind is not node.model.whole:
        loans = [loan for loan in loans if mask_of(loan.cards) & kind.mask << offset]
    if any(loan.workload.budget for loan in loans):
        return PROTECTED
    return max(harm_of(victims_among(loans, seats=False)), _sharing(node))


def _sharing(node: Node) -> Harm:
    """It disturbs nobody, but the less that outsiders use, the more of a cell is there."""
    if not node.outside:
        return NO_HARM
    pairs = zip(node.outside, node.model.whole.capacity, strict=True)
    return 0, max(-(-used * WHOLE // has) for used, has in pairs if has), 0, 0.0
