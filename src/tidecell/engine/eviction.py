"""The one solver that picks victims, for seats and for loans alike (rule 5)."""

from collections import Counter
from dataclasses import dataclass, field
from heapq import heappop, heappush, nsmallest
from itertools import count

from tidecell.engine.commons import Cell
from tidecell.engine.harm import Victim, cheapest_clearing, harm_of, victims_among
from tidecell.engine.outlook import Outlook
from tidecell.engine.placement import Space, node_of
from tidecell.engine.rights import Rights
from tidecell.engine.rooms import Room
from tidecell.engine.shapes import Role
from tidecell.engine.sieve import Sieve
from tidecell.engine.workloads import Replica, Wanted, Workload

_Price = tuple[float, ...]  # A harm for each place that it wins, and then the space's ordinal.

_SHORTLISTED = 24


@dataclass(slots=True)
class Shortlist:
    """The spaces that were cheapest for one claim, so that the next like it need not price all."""

    spaces: list[Space] = field(default_factory=list)
    dearest: _Price = ()


def choose_victims(
    sieve: Sieve, wanted: Wanted, rights: Rights, shortlist: Shortlist | None = None
) -> list[Victim] | None:
    """Victims whose going lets the replicas fit, such that none of them could stay."""
    if shortlist and shortlist.spaces:
        solver = _Solver(Outlook(sieve, wanted), rights, shortlist.spaces)
        if (victims := solver.solve()) and solver.paid <= shortlist.dearest:
            return victims
    queue = sieve.workload.queue
    occupants = [commons.seats for commons in queue.chain] if sieve.seats else [queue.pool.loans]
    candidates = rights.candidates(occupants, sieve.seats)
    if sieve.rack:
        candidates = (replica for replica in candidates if replica.node.rack == sieve.rack)
    if not (spaces := {replica.cell or replica.node: None for replica in candidates}):
        return None
    solver = _Solver(Outlook(sieve, wanted), rights, list(spaces))
    victims = solver.solve()
    if shortlist and len(solver.prices) > _SHORTLISTED:
        cheapest = nsmallest(_SHORTLISTED, solver.prices)
        shortlist.spaces, shortlist.dearest = [space for *_, space in cheapest], cheapest[-1][0]
    return victims


class _Solver:
    def __init__(self, outlook: Outlook, rights: Rights, spaces: list[Space]) -> None:
        self.prices: list[tuple[_Price, int, Space]] = []  # Before anyone was chosen.
        self.paid: _Price = ()
        self._outlook = outlook
        self._rights = rights
        self._spaces = spaces
        self._chosen: list[Victim] = []
        self._shrunk: dict[tuple[Workload, Role], int] = Counter()
        self._heaps: dict[Role, list[tuple[_Price, int, Space]]] = {}
        self._ticket = count()

    def solve(self) -> list[Victim] | None:
        outlook, chosen = self._outlook, self._chosen
        while lacking := outlook.lacking():
            if not self._lift_cheapest(*lacking):
                return None
        for victim in sorted(chosen, key=lambda victim: victim.harm, reverse=True):
            outlook.put_back(victim.replicas)
            if outlook.lacking():
                outlook.lift(victim.replicas)
            else:
                chosen.remove(victim)
        return chosen or None

    def _lift_cheapest(self, role: Role, short: int) -> bool:
        if role not in self._heaps:
            self._heaps[role] = []
            for space in self._spaces:
                self._offer(space, role, short)
            self.prices = list(self._heaps[role])
        heap, passed_over = self._heaps[role], []
        while heap:
            price, _, space = entry = heappop(heap)
            if not self._outlook.could_use(space):
                passed_over.append(entry)
                continue
            found = self._clear(space, role, short)
            if found and found[0] > price:
                heappush(heap, (found[0], next(self._ticket), space))
            elif found and self._may_add(found[1]):
                self.paid = max(self.paid, found[0])
                touched: dict[Space, None] = {}
                for victim in found[1]:
                    touched |= dict.fromkeys(self._outlook.lift(victim.replicas))
                    self._chosen.append(victim)
                    self._shrunk[victim.workload, victim.replicas[0].role] += not victim.stops
                for each in touched:
                    for other in self._heaps:
                        self._offer(each, other, short)
                for entry in passed_over:
                    heappush(heap, entry)
                return True
        return False

    def _may_add(self, victims: list[Victim]) -> bool:
        rights = self._rights
        for_fairness = any(rights.cause(victim) == "fair_share" for victim in victims)
        return not for_fairness or rights.allows(self._chosen + victims)

    def _offer(self, space: Space, role: Role, short: int) -> None:
        if found := self._clear(space, role, short):
            heappush(self._heaps[role], (found[0], next(self._ticket), space))

    def _clear(self, space: Space, role: Role, short: int) -> tuple[_Price, list[Victim]] | None:
        """The cheapest way to one more place in the space, and its price for each place won."""
        outlook, rights, node = self._outlook, self._rights, node_of(space)
        cell = space if isinstance(space, Cell) else None
        present = dict.fromkeys(cell.seats if cell else node.loans if node else ())
        for replica in present.keys() & outlook.gone.keys():
            del present[replica]
        if not node or not outlook.sieve.passes(space, present.keys() | outlook.gone.keys()):
            return None
        if outlook.sieve.bars(space, role):
            return None
        options = victims_among(
            present, bool(cell), rights.may_shrink, rights.may_stop, self._shrunk
        )
        for fence in rights.claimant.fences:
            options = [each for each in options if not fence.spares(each.workload)]
        had = outlook.places(space, role)
        forced = self._clashing(options, present) if node.pool.online else []
        if forced is None:
            return None
        room = _without(outlook.room(space), forced, present, cell)
        options = [victim for victim in options if victim not in forced]
        more = cheapest_clearing(
            room, present, cell, options, lambda r: outlook.count(r, role) > had
        )
        if more is None or not (victims := forced + more):
            return None
        won = min(short, outlook.count(_without(room, more, present, cell), role) - had)
        step, size, gangs, age = harm_of(victims)
        costs = (
            (gangs / won, size / won) if rights.fewest_gangs_first else (size / won, gangs / won)
        )
        return (step, *costs, age, space.ordinal), victims

    def _clashing(self, options: list[Victim], present: dict[Replica, None]) -> list[Victim] | None:
        """The victims that rule 9 adds whatever the room, or None if one is out of reach."""
        if not present:
            return []
        clashing = set(next(iter(present)).node.clashes(self._rights.claimant, present))
        forced = [victim for victim in options if clashing.intersection(victim.replicas)]
        return None if clashing.difference(*(victim.replicas for victim in forced)) else forced


def _without(
    room: Room, victims: list[Victim], present: dict[Replica, None], cell: Cell | None
) -> Room:
    """The room once the victims have left. They are taken out of `present`."""
    for victim in victims:
        for replica in victim.replicas:
            if replica in present:
                del present[replica]
                room = room.give(
                    replica.demand, cell.own_cards(replica.cards) if cell else replica.cards
                )
    return room
