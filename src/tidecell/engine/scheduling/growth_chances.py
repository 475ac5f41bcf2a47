"""Whether an elastic workload could grow at all, which is cheaper to see than to try."""

from math import inf

from tidecell.engine.lifecycle.context import Context
from tidecell.engine.placement import spanning
from tidecell.engine.placement.search import Space, node_of
from tidecell.engine.preemption.policy import LoanPolicy, Reach, SeatPolicy, may_be_fair
from tidecell.engine.scheduling.ceilings import Ceiling, Ceilings, ceiling_of
from tidecell.engine.state.cells import Cell
from tidecell.engine.state.index import Occupants
from tidecell.engine.state.nodes import Node, Pool
from tidecell.engine.state.queues import UNTRIED
from tidecell.engine.state.workloads import Replica, Workload


class Chances:
    """What has opened, and who has replicas to spare. It holds until something is placed."""

    def __init__(self, ctx: Context) -> None:
        self._ctx, self._ceilings = ctx, Ceilings()
        self._news: dict[tuple[Pool, int], list[tuple[Space, Ceiling]]] = {}
        self._donors: dict[Occupants, list[dict[Replica, None]]] = {}

    def has_opening(self, workload: Workload, seats: bool) -> bool:
        """Whether room has opened since it last failed."""
        queue = workload.queue
        if (failed := queue.growing[workload]) == UNTRIED:
            return True
        if (news := self._news.get((queue.pool, failed))) is None:
            opened = queue.pool.openings.since(failed)
            news = self._news[queue.pool, failed] = [(s, ceiling_of(s.room)) for s, _ in opened]
        for space, ceiling in news:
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
        every = [commons.seats for commons in queue.chain] if seats else [queue.pool.loans]
        for replicas in (each for occupants in every for each in self._spares(occupants, seats)):
            replica = next(iter(replicas))
            donor = replica.workload
            if donor is workload or not may_be_fair(workload, replica):
                continue
            kind = SeatPolicy if seats else LoanPolicy
            policy = policy or kind(workload, ctx.cluster.settings, ctx.now, (0, 0, 0))
            if policy.may_shrink(donor):
                reach = Reach(seats, inf, None)
                for space in dict.fromkeys(space for each in replicas for space in each.spaces):
                    if _could_use(workload, space, self._ceilings.of(space, reach)):
                        return True
        if policy:
            ctx.dirty.retry(queue, policy.retry_at)
        return False

    def _spares(self, occupants: Occupants, seats: bool) -> list[dict[Replica, None]]:
        if (found := self._donors.get(occupants)) is None:
            found = self._donors[occupants] = [
                replicas
                for (workload, role), replicas in occupants.elastic.items()
                if workload.placed[role.position] > role.fewest or workload.record.done
                if workload.spare(role, seats) > 0
            ]
        return found

    def _has_cell_for(self, workload: Workload, node: Node) -> bool:
        """Whether a cell of its own with room is on a node that has changed, or could be."""
        chain = workload.queue.chain
        cells = [cell for cell in node.cells if cell.commons in chain]
        if node.taken != node.model.whole.mask and _suits(workload, node):
            cells += [c for commons in chain for c in map(commons.spare, commons.unbound) if c]
        return any(_could_use(workload, cell, ceiling_of(cell.room)) for cell in cells)


def _could_use(workload: Workload, space: Space, ceiling: Ceiling) -> bool:
    spans = isinstance(space, Cell) and spanning.parts(workload)
    for role in workload.shape.roles:
        if spans or (role.most > role.fewest and ceiling.fits(role.request)):
            node = node_of(space)
            return not node or _suits(workload, node)
    return False


def _suits(workload: Workload, node: Node) -> bool:
    shape = workload.shape
    in_rack = shape.within != "rack" or node.rack == next(iter(workload.replicas)).node.rack
    return in_rack and node.matches(shape.selector)
