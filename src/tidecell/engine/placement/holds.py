"""Holding cells, as they free, for the first blocked workload (rule 8).

Without this, small jobs would take each GPU as it frees and a large one would never start. If time
limits show when the workload will fit, the cells that it would get then are held, and shorter jobs
may backfill them. Otherwise the cells that lack the least are held. A hold keeps out seats and not
loans, and is worked out anew in each pass.
"""

from collections import Counter
from collections.abc import Container, Sequence

from tidecell.engine.placement.admission import fits_its_cells
from tidecell.engine.placement.filter import NodeFilter
from tidecell.engine.placement.search import (
    Offer,
    Search,
    Spot,
    demands_on,
    holds_together,
    offers_in,
)
from tidecell.engine.placement.shortfall import LEAVE
from tidecell.engine.placement.spreading import SpreadSearch
from tidecell.engine.placement.what_if import WhatIf
from tidecell.engine.state import occupancy
from tidecell.engine.state.capacity import (
    ANYWHERE,
    CLOSED,
    Cards,
    Demand,
    Room,
    cards_in,
    shared_demand,
)
from tidecell.engine.state.cells import Cell, Commons, Hold
from tidecell.engine.state.node_types import Model
from tidecell.engine.state.requests import WHOLE, Role
from tidecell.engine.state.workloads import Workload

Hardware = tuple[Commons, Model]


def foresee(node_filter: NodeFilter) -> tuple[float, list[Spot]] | None:
    """When time limits alone will have made room for the workload's minimum, and where."""
    workload = node_filter.workload
    if not workload.queue.pool.ends:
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
        requests = [role.request for role in shape.roles if role.fewest]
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
    lacks_room = not Search(shape, offers).run(shape.minimum)
    return lacks_room or (shape.choosy and not fits_its_cells(workload, healthy=True))


def hold_for(node_filter: NodeFilter, spoken_for: Container[Hardware]) -> None:
    """Hold what is free of the cells that will be ready first, or else lack the least."""
    workload = node_filter.workload
    racks: Sequence[str | None]
    racks = node_filter.roomy_racks_when_bare() if workload.shape.within == "rack" else []
    foreseen = None
    for rack in racks or [None]:
        node_filter.rack = rack
        found = foresee(node_filter)
        if found and (not foreseen or found[0] < foreseen[0]):
            foreseen = found
    if foreseen:
        hold_spots(workload, foreseen[1], spoken_for, foreseen[0])
        return
    node_filter.rack = racks[0] if racks else None
    if workload.must_spread:
        _hold_spread(node_filter, spoken_for)
        return
    if workload.shape.together:
        _hold_one_cell(node_filter, spoken_for)
        return
    for role, count in Counter(role for role, _ in workload.shape.minimum).items():
        _hold_role(node_filter, role, count, spoken_for)


def hold_spots(
    workload: Workload, spots: list[Spot], spoken_for: Container[Hardware], until: float | None
) -> None:
    for spot in spots:
        cell = spot.space
        assert isinstance(cell, Cell)
        if (cell.commons, cell.kind.model) not in spoken_for:
            _hold(workload, cell, spot.demand, spot.cards, until)


def _hold_spread(node_filter: NodeFilter, spoken_for: Container[Hardware]) -> None:
    """Hold cells that meet its spread constraints, or none if even empty cells would not."""
    workload = node_filter.workload
    for spot in SpreadSearch(node_filter).run(workload.shape.minimum, clearing=True) or ():
        cell = spot.space
        assert isinstance(cell, Cell)
        if (cell.commons, cell.kind.model) not in spoken_for:
            _hold(workload, cell, spot.demand, _likeliest(cell.room, spot.demand))


def _hold_one_cell(node_filter: NodeFilter, spoken_for: Container[Hardware]) -> None:
    workload = node_filter.workload
    shape, best = workload.shape, None
    for offer in _offers(node_filter, spoken_for):
        demands = demands_on(offer.room.kind.model, shape.minimum)
        if demands and holds_together(offer.room.bare(), shape, demands):
            size = offer.room.kind.model.level_sizes[shape.within or "node"]
            zones = offer.room.cells(size) if 0 < size < offer.room.kind.size else [ANYWHERE]
            for zone in zones:
                room = offer.room.only(zone)
                key = (_shortfall(room, demands), offer.tier, offer.members[0])
                if holds_together(room.bare(), shape, demands) and (not best or key < best[0]):
                    best = key, offer, demands, zone
    if best:
        _, offer, demands, zone = best
        cell = _cell(offer, 0)
        for demand in demands:
            _hold(workload, cell, demand, _likeliest(cell.room.only(zone), demand))


def _hold_role(
    node_filter: NodeFilter, role: Role, left: int, spoken_for: Container[Hardware]
) -> None:
    workload = node_filter.workload
    once = workload.shape.strategy == "strict_spread"
    held = {hold.cell for hold in workload.holds} if once else set()
    # Hold the places that are free already, and then those that are nearest to being free.
    for whole in (True, False):
        ranked = []
        for offer in _offers(node_filter, spoken_for):
            demand = offer.room.kind.model.demand(role.request)
            room = offer.room if whole else offer.room.bare()
            if demand and room.count(demand) and not offer.bars(role):
                key = (_shortfall(offer.room, (demand,)), offer.tier, -offer.room.gpu)
                ranked.append((key, offer.members[0], offer, demand))
        ranked.sort(key=lambda each: each[:2])
        chosen = [
            (_cell(offer, position), demand)
            for _, _, offer, demand in ranked
            for position in range(min(left + len(held), len(offer.members)))
        ]
        for cell, demand in chosen:
            if cell in held or not left:
                continue
            for _ in range(min(left, cell.room.count(demand)) if whole and not once else 1):
                _hold(workload, cell, demand, _likeliest(cell.room, demand))
                left -= 1
            if once:
                held.add(cell)
        if not left:
            return


def _offers(node_filter: NodeFilter, spoken_for: Container[Hardware]) -> list[Offer]:
    chain = node_filter.workload.queue.chain
    return [
        offer
        for offer in node_filter.offers(full_too=True)
        if offer.room.blocked != CLOSED
        and (chain[offer.tier], offer.room.kind.model) not in spoken_for
    ]


def _cell(offer: Offer, position: int) -> Cell:
    cell = offer.index.spaces[offer.members[position]]
    assert isinstance(cell, Cell)
    return cell


def _shortfall(room: Room, demands: Sequence[Demand]) -> float:
    """The largest part of any resource that the room lacks."""
    gpu = sum(demand.gpu for demand in demands)
    if demands[0].share == WHOLE:
        free = room.idle.bit_count() * WHOLE
    elif len(demands) == 1 and gpu:
        free = max(
            (WHOLE - room.cards[card].share for card in _likeliest(room, demands[0])), default=0
        )
    else:
        free = room.gpu
    needs = [sum(amounts) for amounts in zip(*(demand.amounts for demand in demands), strict=True)]
    pairs = [(gpu, free), *zip(needs, room.free, strict=True)]
    return max((max(0, need - have) / need for need, have in pairs if need), default=0.0)


def _likeliest(room: Room, demand: Demand) -> Cards:
    """The cards that it would get, or else the least used."""
    if room.count(demand):
        return room.tightest(demand)
    usable = cards_in(room.kind.mask & ~room.blocked) if room.cards else ()
    return tuple(sorted(usable, key=lambda card: room.cards[card].share)[: demand.cards])


def _hold(
    workload: Workload, cell: Cell, demand: Demand, cards: Cards, until: float | None = None
) -> None:
    """Hold as much of the demand, on those cards, as is free."""
    room = cell.room
    amounts = tuple(map(min, demand.amounts, room.free))
    fitting = tuple(card for card in cards if room.count_on(card, demand))
    memory, sharer = demand.card_memory, demand.sharer
    parts = [(shared_demand(len(fitting), demand.share, memory, sharer, amounts), fitting)]
    for card in cards:
        # Hold all the rest of a shared GPU, since any new sharer could keep the workload off it.
        if card not in fitting and (share := WHOLE - room.cards[card].share):
            parts.append((shared_demand(1, share, 0, sharer, (0,) * len(amounts)), (card,)))
    for part, own in parts:
        if own or any(part.amounts):
            occupancy.add_hold(Hold(workload, cell, part, own, until))
