"""Choosing where to evict, so that a claimant's replicas fit in its cells or its pool (rule 5).

Every space (a cell for seats, a node for loans) in which the policy reaches someone makes a bid:
its cheapest victims that would free one more place, priced by their harm for each place won. The
cheapest bid is taken, the spaces that its victims leave bid again, and so on until the claimant
fits. Bids wait in a heap and are priced again when they come to the top, if an earlier one has
changed their node or what an elastic workload can spare. The selector then puts back all who can
stay.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property
from heapq import heappop, heappush, nsmallest
from itertools import count
from math import inf
from typing import NamedTuple

from tidecell.engine.placement.filter import NodeFilter
from tidecell.engine.placement.search import Space, node_of
from tidecell.engine.placement.shortfall import LEAVE, RoomShortfall
from tidecell.engine.placement.what_if import WhatIf
from tidecell.engine.preemption.policy import PreemptionPolicy
from tidecell.engine.preemption.selector import cheapest_of, select_victims
from tidecell.engine.state.capacity import Room
from tidecell.engine.state.cells import Cell
from tidecell.engine.state.eviction_cost import Shrinks, Victim, harm_of, kin_beside, kind_of
from tidecell.engine.state.nodes import Node
from tidecell.engine.state.plan import EvictionCause
from tidecell.engine.state.requests import Role
from tidecell.engine.state.workloads import Replica, Wanted

_SHORTLISTED = 24


class _Price(NamedTuple):
    """The `Harm` of a bid, with its costs divided by the places that it wins."""

    step: float = 0
    costs: tuple[float, ...] = ()  # Work lost and gangs broken, in the policy's order.
    spread: int = 0  # What spreads is thinned out where it has most replicas.
    age: float = 0
    packed: int = 0  # What packs is taken off the node where it has fewest.
    ordinal: int = 0  # Of the space.


class _Bid(NamedTuple):
    price: _Price
    ticket: int  # Of equal prices, the earlier bid wins.
    space: Space
    victims: list[Victim]
    places: int  # That they free.
    won: int  # Those of them that were wanted.


@dataclass(slots=True)
class Shortlist:
    """The spaces that were cheapest for one claim, so that the next like it need not price all."""

    spaces: list[Space] = field(default_factory=list)
    dearest: _Price = field(default_factory=_Price)


class Prospects:
    """The spaces in which a claimant may evict, each with the most GPU that it could win there."""

    def __init__(self, node_filter: NodeFilter, policy: PreemptionPolicy) -> None:
        self._filter, self._policy = node_filter, policy

    @cached_property
    def gpu(self) -> dict[Space, int]:
        queue, seats = self._filter.workload.queue, self._filter.seats
        occupants = [commons.seats for commons in queue.chain] if seats else [queue.pool.loans]
        found: dict[Space, int] = {}
        for replica in self._policy.candidates(occupants, seats):
            for space in replica.spaces:
                found[space] = found.get(space, 0) + replica.demand.gpu
        return found

    def could_hold(self, wanted: Wanted) -> bool:
        """False if the role that is hardest to fit would lack GPUs even were all of that won."""
        role, node_filter = wanted[0][0], self._filter
        each, lacking = role.request.gpu, sum([other is role for other, _ in wanted])
        if not each or node_filter.workload.queue.pool.has_small_cells:
            return True
        for space, won in self.gpu.items():
            lacking -= (space.room.gpu + won) // each - space.room.gpu // each
        for index in node_filter.fresh_indexes() if lacking > 0 else ():
            lacking -= sum([room.gpu // each * len(at) for room, at in index.groups.items()])
        return lacking <= 0


def choose_victims(
    node_filter: NodeFilter,
    wanted: Wanted,
    policy: PreemptionPolicy,
    shortlist: Shortlist | None = None,
    prospects: Prospects | None = None,
) -> list[Victim] | None:
    """Victims whose going lets the replicas fit, such that none of them could stay."""
    if shortlist and shortlist.spaces:
        auction = _Auction(WhatIf(node_filter, wanted), policy, shortlist.spaces)
        if (victims := auction.run()) and auction.paid <= shortlist.dearest:
            return victims
    prospects = prospects or Prospects(node_filter, policy)
    gpu, least = prospects.gpu, wanted[-1][0].request.gpu
    domain = node_filter.domain
    spaces: Iterable[Space] = (
        filter(gpu.__contains__, node_filter.spaces_in(domain)) if domain else gpu
    )
    if not (hopeful := [space for space in spaces if space.room.gpu + gpu[space] >= least]):
        return None
    auction = _Auction(WhatIf(node_filter, wanted), policy, hopeful)
    victims = auction.run()
    if shortlist and len(auction.opening) > _SHORTLISTED:
        cheapest = nsmallest(_SHORTLISTED, auction.opening)
        shortlist.spaces, shortlist.dearest = [bid.space for bid in cheapest], cheapest[-1].price
    return victims


class _Auction:
    """One search for victims among some spaces."""

    def __init__(self, what_if: WhatIf, policy: PreemptionPolicy, spaces: list[Space]) -> None:
        self._what_if, self._policy, self._spaces = what_if, policy, spaces
        self.opening: list[_Bid] = []  # The first bids for the role that was last priced.
        self.paid = _Price()  # The dearest bid that was taken.
        self._taken: list[Victim] = []
        self._shrunk: Shrinks = Counter()
        self._left: set[Node] = set()  # The nodes of the victims that are taken.
        self._bids: dict[Role, list[_Bid]] = {}
        self._tickets = count()
        self._count = cache(what_if.count)  # Equal nodes pass through the same few rooms.

    def run(self) -> list[Victim] | None:
        return select_victims(self._what_if, self._winners()) or None

    def _winners(self) -> Iterator[list[Victim]]:
        """The victims of each winning bid. The selector removes them before it draws the next."""
        what_if = self._what_if
        while what_if.lack and (bid := self._cheapest(*what_if.lack)):
            _, short = what_if.lack
            self.paid = max(self.paid, bid.price)
            self._taken += bid.victims
            shrunk = (r for each in bid.victims if not each.stops for r in each.replicas)
            self._shrunk.update(map(kind_of, shrunk))
            leaving = [r for each in bid.victims for r in each.replicas if r not in what_if.gone]
            self._left.update([replica.node for replica in leaving])
            yield bid.victims
            for space in {space: None for r in leaving for space in what_if.spaces_of(r)}:
                for role in self._bids:
                    self._offer(space, role, short)
        if len(self._policy.claimant.shape.roles) > 1:
            yield self._all_the_rest()

    def _all_the_rest(self) -> list[Victim]:
        """A victim that wins no role a place may still keep the roles from fitting together."""
        there = (r for s in self._spaces for r in (s.seats if isinstance(s, Cell) else s.loans))
        present = {replica: None for replica in there if replica not in self._what_if.gone}
        self.paid, victims = _Price(inf), self._policy.victims(present, self._shrunk)
        if self._may_add(victims):
            return victims
        return [
            each for each in victims if self._policy.cause(each) is not EvictionCause.FAIR_SHARE
        ]

    def _cheapest(self, role: Role, short: int) -> _Bid | None:
        if role not in self._bids:
            self._bids[role] = []
            for space in self._spaces:
                self._offer(space, role, short)
            self.opening = list(self._bids[role])
        bids, passed_over = self._bids[role], []
        while bids:
            old = heappop(bids)
            if not self._what_if.could_use(old.space):
                passed_over.append(old)
                continue
            bid = old if self._stands(old, short) else self._bid(old.space, role, short)
            if bid and bid.price > old.price:
                heappush(bids, bid)
            elif bid and self._may_add(bid.victims):
                for each in passed_over:
                    heappush(bids, each)
                return bid
        return None

    def _stands(self, bid: _Bid, short: int) -> bool:
        """Whether the victims that have been taken can have made no difference to it."""
        is_untouched = not (self._shrunk or node_of(bid.space) in self._left)
        return not self._taken or (is_untouched and bid.won == min(short, bid.places))

    def _may_add(self, victims: list[Victim]) -> bool:
        for_fairness = EvictionCause.FAIR_SHARE in map(self._policy.cause, victims)
        return not for_fairness or self._policy.allows(self._taken + victims)

    def _offer(self, space: Space, role: Role, short: int) -> None:
        if bid := self._bid(space, role, short):
            heappush(self._bids[role], bid)

    def _has_enough(self, space: Space, there: Iterable[Replica], role: Role) -> bool:
        """Whether all that might be taken there would free the GPUs of one replica."""
        lacking = role.request.gpu - space.room.gpu
        for replica in there:
            if lacking <= 0:
                break
            if replica.role.most > replica.role.fewest or self._policy.reaches(replica.workload):
                lacking -= replica.demand.gpu
        return lacking <= 0

    def _bid(self, space: Space, role: Role, short: int) -> _Bid | None:
        """The cheapest way to one more place in the space, for a role that is `short` of places."""
        what_if, policy, node = self._what_if, self._policy, node_of(space)
        if not node or what_if.node_filter.bars(space, role):
            return None
        there = space.seats if isinstance(space, Cell) else node.loans
        if not self._has_enough(space, there, role):
            return None
        present = {replica: None for replica in there if replica not in what_if.gone}
        if not what_if.node_filter.passes(space, present.keys() | what_if.gone.keys()):
            return None
        options = policy.victims(present, self._shrunk)
        # Work that may not share a node with the claimant goes whatever the room (rule 9).
        clashing = set(node.clashes(policy.claimant, present) if node.pool.online else ())
        forced = [v for v in options if not clashing.isdisjoint(v.replicas)] if clashing else []
        room = what_if.room(space)

        def places_in(left: Room) -> int:
            return self._count(what_if.node_filter.picked(space, left), role)

        had = 0 if clashing else places_in(room)
        shortfall = RoomShortfall(room, present, lambda left: places_in(left) > had, space)
        if forced:
            shortfall.move([each for victim in forced for each in victim.replicas], LEAVE)
            options = [victim for victim in options if victim not in forced]
        more = cheapest_of(shortfall, options) if clashing <= shortfall.gone.keys() else None
        if more is None or not (victims := forced + more):
            return None
        places, harm = places_in(shortfall.room) - had, harm_of(victims)
        won = min(short, places)
        work, gangs = harm.work / won, harm.gangs / won
        costs = (gangs, work) if policy.fewest_gangs_first else (work, gangs)
        kin = kin_beside(victims[0], node, what_if.gone)
        spread, packed = (0, kin) if victims[0].workload.shape.strategy == "pack" else (-kin, 0)
        price = _Price(harm.step, costs, spread, harm.age, packed, space.ordinal)
        return _Bid(price, next(self._tickets), space, victims, places, won)
