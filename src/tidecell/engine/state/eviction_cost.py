"""What an eviction costs, and the ways in which some replicas could be evicted (rule 5).

A victim is one replica or segment beyond an elastic workload's minimum, or else a whole gang. They
rank first by their step: P3 is shrunk and stopped before P2 and P1 are shrunk, and only then is P2
stopped. Within a step the least work is lost, then the fewest gangs are broken, and then the
work that began last goes first. Who may be a victim at all is decided in `preemption.policy`.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Container, Iterable
from dataclasses import dataclass, field
from math import inf
from typing import TYPE_CHECKING, NamedTuple

from tidecell.engine.state.capacity import CellKind, mask_of
from tidecell.engine.state.requests import P0, P1, P2, P3, WHOLE, Role

if TYPE_CHECKING:
    from tidecell.engine.state.nodes import Node
    from tidecell.engine.state.workloads import Replica, Workload

_Kind = tuple["Workload", Role, bool, bool]
Shrinks = Counter[_Kind]  # How many elastic replicas of each `kind_of` a plan takes.
NO_SHRINKS: Shrinks = Counter()


class Harm(NamedTuple):
    """What some evictions cost. Harms compare field by field, and the least is chosen."""

    step: float = 0  # The gravest step of rule 5 among them.
    work: int = 0  # The work that is interrupted, in thousandths of a GPU.
    gangs: int = 0  # How many are stopped.
    age: float = 0.0  # It is the greater, the earlier that work was launched.


NO_HARM = Harm()
_WAIT_FOR_EXITS = Harm(step=1)
PROTECTED = Harm(step=10)
# The steps of rule 5, by priority: the higher, the later it is taken.
_SHRINK = {P3: 2, P2: 4, P1: 5, P0: 7}
# P0 and P1 are stopped only on loan, after their guarantee shrank or as a service's overflow.
_STOP = {P3: 3, P2: 6, P1: 8, P0: 9}
_CLOSE_A_HOST = 9.5  # A replica with sessions goes last, since the claimant must wait for those.
_RANKS_IN_A_STEP = 2**33  # A priority class's rank orders victims only within one step.
_CPUS_WORTH_A_GPU = 100
# Every stop delays someone's job, however small, so one larger victim can beat many small ones.
_COST_OF_A_STOP = 4 * WHOLE


@dataclass(slots=True, eq=False)
class Victim:
    """What one eviction takes: an elastic replica or segment, or a whole gang if it `stops`."""

    workload: Workload
    replicas: tuple[Replica, ...]
    stops: bool
    harm: Harm = field(init=False)

    def __post_init__(self) -> None:
        self.harm = harm_of_evicting(((self.workload, self.replicas),), self.stops)


def harm_of_evicting(taken: Iterable[tuple[Workload, Iterable[Replica]]], stops: bool) -> Harm:
    """What it would cost in all to take these replicas from each workload."""
    gravest, work, gangs, began = 0.0, 0, 0, inf
    for workload, replicas in taken:
        size = 0
        for replica in replicas:
            if (launched := replica.launched_at) is not None:
                size += replica.demand.gpu + replica.demand.cpu // _CPUS_WORTH_A_GPU
                began = launched if launched < began else began
        work += size + _COST_OF_A_STOP if size and stops else size
        gangs += stops
        if workload.fleet or workload.class_order:
            step = _step_of(workload, stops)
        else:
            step = (_STOP if stops else _SHRINK)[workload.priority]
        gravest = step if step > gravest else gravest
    return Harm(gravest, work, gangs, -began)


def _step_of(workload: Workload, stops: bool) -> float:
    """The step for a service's replica, or for a pod of some class."""
    priority, order = workload.class_order or (workload.priority, 0)
    steps = _STOP if stops and not workload.is_spare else _SHRINK
    step = _CLOSE_A_HOST if workload.has_sessions else steps[priority]
    return step - order / _RANKS_IN_A_STEP


def harm_of(victims: Iterable[Victim]) -> Harm:
    return total_of([victim.harm for victim in victims])


def total_of(harms: Collection[Harm]) -> Harm:
    if len(harms) < 2:
        return next(iter(harms), NO_HARM)
    steps, work, gangs, ages = zip(*harms, strict=True)
    return Harm(max(steps), sum(work), sum(gangs), max(ages))


def victims_among(
    replicas: Iterable[Replica],
    may_shrink: Callable[[Workload], bool] = lambda _: True,
    may_stop: Callable[[Workload], bool] = lambda _: True,
    already: Shrinks = NO_SHRINKS,
) -> list[Victim]:
    """Every way to remove some of these replicas, mildest first, and loans before seats.

    `already` counts the elastic replicas that the same plan takes elsewhere.
    """
    ranks: dict[Victim, tuple[Harm, bool, int]] = {}
    stopped: set[Workload] = set()
    shrunk: dict[_Kind, int] = defaultdict(int)
    taken: set[Replica] = set()
    for replica in sorted(replicas, key=_newest_first):
        workload, seated = replica.workload, replica.cell is not None
        key = kind_of(replica) if workload.shape.elastic else None
        if key and replica in taken:
            continue
        spare = workload.spare_like(replica) if key and may_shrink(workload) else 0
        segment = workload.segment_of(replica) if spare > 0 else ()
        if key and segment and shrunk[key] + already[key] + len(segment) <= spare:
            shrunk[key] += len(segment)
            taken.update(segment)
            victim = Victim(workload, segment, stops=False)
        elif workload not in stopped and may_stop(workload):
            stopped.add(workload)
            victim = Victim(workload, tuple(workload.replicas), stops=True)
        else:
            continue
        ranks[victim] = victim.harm, seated, -workload.id
    return sorted(ranks, key=ranks.__getitem__)


def kind_of(replica: Replica) -> _Kind:
    """Replicas of one kind are taken out of the same spare."""
    return replica.workload, replica.role, replica.cell is not None, replica.is_newcomer


def _newest_first(replica: Replica) -> tuple[bool, int, int]:
    return replica.launched_at is not None, -replica.index, -replica.role.position


def kin_beside(victim: Victim, node: Node, gone: Container[Replica]) -> int:
    """How many replicas a job or service that only shrinks by this victim has on the node."""
    workload = victim.workload
    if victim.stops and not workload.fleet:
        return 0
    there, whole = (*node.seats, *node.loans), workload.public_id
    return sum(each.workload.public_id == whole and each not in gone for each in there)


def harm_of_binding(node: Node, kind: CellKind, offset: int) -> Harm:
    """What an owner would disturb by filling this physical cell."""
    if not node.loans:
        return _WAIT_FOR_EXITS if node.leaving else _sharing(node) if node.outside else NO_HARM
    loans: Iterable[Replica] = node.loans
    if kind is not node.model.whole:
        loans = [loan for loan in loans if mask_of(loan.cards) & kind.mask << offset]
    if any(loan.workload.budget for loan in loans):
        return PROTECTED
    return max(harm_of(victims_among(loans)), _sharing(node))


def _sharing(node: Node) -> Harm:
    """A cell beside other schedulers' pods evicts nobody, but the less they use the better."""
    if not node.outside:
        return NO_HARM
    pairs = zip(node.outside, node.model.whole.capacity, strict=True)
    return Harm(work=max(-(-used * WHOLE // has) for used, has in pairs if has))
