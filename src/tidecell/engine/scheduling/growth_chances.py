"""Whether an elastic workload could grow at all, which is cheaper to see than to try."""

from math import inf
from typing import NamedTuple

from tidecell.engine.lifecycle.context import Context
from tidecell.engine.placement import spanning
from tidecell.engine.placement.search import Space, node_of
from tidecell.engine.preemption.bounds import Reach, may_be_fair, most_to_gain
from tidecell.engine.preemption.policy import LoanPolicy, SeatPolicy
from tidecell.engine.scheduling.ceilings import Ceiling, Ceilings, ceiling_of
from tidecell.engine.state.cells import Cell
from tidecell.engine.state.index import Occupants
from tidecell.engine.state.nodes import Node, Pool
from tidecell.engine.state.queues import UNTRIED
from tidecell.engine.state.workloads import Replica, Workload


class _Donor(NamedTuple):
    """One role of an elastic workload that has replicas to spare."""

    replica: Replica
    replicas: dict[Replica, None]
    most: float  # The GPUs that fairness would let the grower's tenant gain from it.


class _News(NamedTuple):
    """The spaces that have opened since some failure."""

    spaces: list[tuple[Space, Ceiling]]
    most: tuple[float, float]  # No loan, and no seat, could have more GPU there.


class Chances:
    """What has opened, and who has replicas to spare. It holds until something is placed."""

    def __init__(self, ctx: Context) -> None:
        self._ctx, self._ceilings = ctx, Ceilings()
        self._news: dict[tuple[Pool, int], _News] = {}
        self._spares: dict[Occupants, list[tuple[Replica, dict[Replica, None]]]] = {}
        self._donors: dict[object, list[_Donor]] = {}

    def is_too_large(self, workload: Workload) -> bool:
        """Whether nothing that has opened since it last failed has the GPU for one replica."""
        loan, seat = self._news_for(workload).most
        least = workload.shape.least_gpu
        return least > loan and (least > seat or not workload.has_seats)

    def has_opening(self, workload: Workload, seats: bool) -> bool:
        """Whether room has opened since it last failed."""
        queue = workload.queue
        if queue.growing[workload] == UNTRIED:
            return True
        news = self._news_for(workload)
        if workload.shape.least_gpu > news.most[seats]:
            return False
        for space, ceiling in news.spaces:
            if isinstance(space, Cell):
                if seats and space.commons in queue.chain and _could_use(workload, space, ceiling):
                    return True
            elif (
                self._has_cell_for(workload, space)
                if seats
                else _could_use(workload, space, ceiling)
            ):
                return True
        return False

    def has_donor(self, workload: Workload, seats: bool) -> bool:
        """Whether it may shrink another workload where that would make room for it."""
        ctx, queue, policy = self._ctx, workload.queue, None
        if (donors := self._donors.get((workload.group, seats))) is None:
            donors = self._donors[workload.group, seats] = self._donors_for(workload, seats)
        for donor in donors:
            other = donor.replica.workload
            if other is workload or not may_be_fair(workload, donor.replica, donor.most):
                continue
            reach = Reach.of_growth(seats)
            spaces = dict.fromkeys(space for each in donor.replicas for space in each.spaces)
            if any(_could_use(workload, s, self._ceilings.of(s, reach)) for s in spaces):
                kind = SeatPolicy if seats else LoanPolicy
                policy = policy or kind(workload, ctx.cluster.settings, ctx.now, (0, 0, 0))
                if policy.may_shrink(other):
                    return True
        if policy:
            ctx.dirty.retry(queue, policy.retry_at)
        return False

    def _news_for(self, workload: Workload) -> _News:
        key = workload.queue.pool, workload.queue.growing[workload]
        if (news := self._news.get(key)) is None:
            news = self._news[key] = _news_since(*key)
        return news

    def _donors_for(self, workload: Workload, seats: bool) -> list[_Donor]:
        """They are the same for all workloads of one tenant and priority."""
        queue, found = workload.queue, []
        for occupants in (
            [commons.seats for commons in queue.chain] if seats else [queue.pool.loans]
        ):
            if (spares := self._spares.get(occupants)) is None:
                spares = self._spares[occupants] = [
                    (next(iter(replicas)), replicas)
                    for (each, role), replicas in occupants.elastic.items()
                    if each.placed[role.position] > role.fewest or each.record.done
                    if each.spare(role, seats) > 0
                ]
            for replica, replicas in spares:
                if (most := most_to_gain(workload, replica, seats)) > 0:
                    found.append(_Donor(replica, replicas, most))
        return found

    def _has_cell_for(self, workload: Workload, node: Node) -> bool:
        """Whether a cell of its own with room is on a node that has changed, or could be."""
        chain = workload.queue.chain
        cells = [cell for cell in node.cells if cell.commons in chain]
        if node.taken != node.model.whole.mask and _suits(workload, node):
            cells += [c for commons in chain for c in map(commons.spare, commons.unbound) if c]
        return any(_could_use(workload, cell, ceiling_of(cell.room)) for cell in cells)


def _news_since(pool: Pool, stamp: int) -> _News:
    spaces = [(space, ceiling_of(space.room)) for space, _ in pool.openings.since(stamp)]
    loan, seat = -1, inf if pool.has_small_cells else -1
    for space, _ in spaces:
        if isinstance(space, Cell):
            seat = max(seat, space.room.gpu)
        else:
            loan = max(loan, space.room.gpu)
            is_bound = space.taken == space.model.whole.mask
            seat = max([seat, *(cell.room.gpu for cell in space.cells)]) if is_bound else inf
    return _News(spaces, (loan, seat))


def _could_use(workload: Workload, space: Space, ceiling: Ceiling) -> bool:
    spans = isinstance(space, Cell) and spanning.parts(workload)
    for role in workload.shape.roles:
        if spans or (role.most > role.fewest and ceiling.fits(role.request)):
            node = node_of(space)
            return not node or _suits(workload, node)
    return False


def _suits(workload: Workload, node: Node) -> bool:
    shape = workload.shape
    if shape.domain:
        domain = next(iter(workload.replicas)).node.domains.get(shape.domain)
        if domain and not domain.has(node):
            return False
    return node.matches(shape.selector)
