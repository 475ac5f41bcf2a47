"""Among places that are otherwise equal, gangs get the safest nodes and small work proves the rest.

A cell that is not fixed is chosen with no regard to its hardware (rule 2). There the risk counts
when the cell is bound: the stock lists equally borrowed hardware safest first.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from math import inf
from operator import attrgetter

from tidecell.engine.placement.search import Offer, Space, Spot
from tidecell.engine.state.buddy import FreeCell
from tidecell.engine.state.cells import Cell
from tidecell.engine.state.eviction_cost import NO_HARM
from tidecell.engine.state.nodes import Node
from tidecell.engine.state.workloads import Workload


def safest_first(offers: list[Offer], workload: Workload) -> list[Offer]:
    """The same offers, with the members that a gang could reach in order of their risk."""
    if not workload.queue.pool.has_risks or workload.shape.most == 1:
        return offers
    return [_in_order(offer, workload.shape.most) for offer in offers]


def on_probation(spot: Spot, workload: Workload) -> Spot | None:
    """The same spot on an idle node that has yet to prove itself, if the work suits that."""
    space, pool = spot.space, workload.queue.pool
    node = _own_node(space)
    if not (node and _may_prove(workload) and space.room is space.room.kind.empty):
        return None
    if isinstance(space, Cell):
        index, members = space.commons.index, space.commons.index.groups[space.filed]
    else:
        assert space.filed
        index, members = space.filed[0], space.filed[0].groups[space.room]
    # Either list may be long, so the shorter is searched.
    spaces: list[Space] = []
    if len(members) <= len(pool.on_probation):
        spaces += (index.spaces[ordinal] for ordinal in members)
    else:
        for each in pool.on_probation:
            spaces += each.cells if isinstance(space, Cell) else (each,)
    idle = [
        each
        for each in spaces
        if (host := _own_node(each)) in pool.on_probation
        and host
        and host.room is space.room
        and not host.leaving
        and _has(members, each.ordinal)
        and index.spaces[each.ordinal] is each
    ]
    return replace(spot, space=min(idle, key=attrgetter("ordinal"))) if idle else None


def first_site(entries: list[FreeCell], workload: Workload) -> FreeCell:
    """The stock's first, or else its riskiest that is not borrowed, if the work may prove that."""
    pool = workload.queue.pool
    if not (pool.on_probation and _may_prove(workload)):
        return entries[0]
    end = bisect_left(entries, (NO_HARM, inf))
    is_unproven = end and pool.nodes[entries[end - 1].ordinal] in pool.on_probation
    return entries[end - 1 if is_unproven else 0]


def _may_prove(workload: Workload) -> bool:
    return workload.shape.most == 1 and workload.is_batch and not workload.record.failed_on


def _own_node(space: Space) -> Node | None:
    return space if isinstance(space, Node) else space.node if space.fixed else None


def _has(members: Sequence[int], ordinal: int) -> bool:
    position = bisect_left(members, ordinal)
    return position < len(members) and members[position] == ordinal


def _in_order(offer: Offer, wanted: int) -> Offer:
    """It looks no further than is needed to find so many that have no record."""
    risks: dict[int, float] = {}
    for ordinal in offer.members:
        node = _own_node(offer.index.spaces[ordinal])
        risks[ordinal] = node.risk if node else -inf
        wanted -= risks[ordinal] == -inf
        if not wanted:
            break
    ordered = sorted(risks, key=risks.__getitem__)
    if ordered == list(risks):
        return offer
    return replace(offer, members=[*ordered, *offer.members[len(ordered) :]])
