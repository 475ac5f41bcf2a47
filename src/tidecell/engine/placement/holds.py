"""Whether waiting would get a blocked workload seats, on which hardware, and when (rule 8)."""

from tidecell.engine.placement import spanning
from tidecell.engine.placement.bare_fit import fits_its_cells
from tidecell.engine.placement.filter import NodeFilter
from tidecell.engine.placement.search import Search, Spot, offers_in
from tidecell.engine.placement.shortfall import LEAVE
from tidecell.engine.placement.what_if import WhatIf
from tidecell.engine.state.queues import Hardware
from tidecell.engine.state.workloads import Workload

_MAX_SHAPES = 10_000


def foresee(node_filter: NodeFilter) -> tuple[float, list[Spot]] | None:
    """When time limits alone will have made room for the workload's minimum, and where."""
    workload = node_filter.workload
    if not workload.queue.pool.ends or workload.shape.segment:
        return None
    what_if = WhatIf(node_filter, workload.shape.minimum)
    for time, _, other in workload.queue.pool.ends:
        if what_if.move(other.replicas, LEAVE) and what_if.is_met():
            search = what_if.search()
            if not search.stuck:
                return time, search.spots
    return None


def usable_hardware(workload: Workload) -> list[Hardware]:
    """What it could get seats on by waiting: nothing, if its minimum would never fit."""
    queue, shape = workload.queue, workload.shape
    if shape not in queue.hardware:
        if len(queue.hardware) > _MAX_SHAPES:
            queue.hardware.clear()
        parts = spanning.parts(workload) or shape
        requests = [role.request for role in (*shape.roles, *parts.roles) if role.fewest]
        queue.hardware[shape] = [
            (commons, kind.model)
            for commons in (queue.chain if fits_its_cells(workload) else ())
            for kind in commons.kinds
            if any((d := kind.model.demand(r)) and kind.empty.count(d) for r in requests)
        ]
    return queue.hardware[shape]


def waits_for_repairs(workload: Workload) -> bool:
    """Whether its minimum would not fit the healthy part of its cells, were they all free.

    Barred nodes count as damaged. Holding the others would only keep other work waiting.
    """
    queue, shape = workload.queue, workload.shape
    if workload.is_constrained and not fits_its_cells(workload, healthy=True):
        return True
    if not any(stock.damaged for stock in queue.pool.stocks.values()):
        return False
    offers = offers_in(queue.indexes)
    for offer in offers:
        offer.room = offer.room.bare()
    shapes = filter(None, (shape, spanning.parts(workload)))
    lacks_room = not any(Search(each, offers).run(each.minimum) for each in shapes)
    return lacks_room or (shape.choosy and not fits_its_cells(workload, healthy=True))
