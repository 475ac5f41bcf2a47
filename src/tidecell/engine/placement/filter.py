"""Filtering: which nodes a workload may use.

Labels, node constraints, domains, its own replicas and rule 9 can each rule a node out. Most
workloads have none of these, and take the best space straight from an index. For the rest, the
index's groups are split by what the filter tells apart, and offered to a `Search`.
"""

from collections import Counter
from collections.abc import Callable, Collection, Container, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import islice
from operator import attrgetter, sub
from typing import NamedTuple

from tidecell.engine.placement import reliability
from tidecell.engine.placement.search import (
    Offer,
    Search,
    Space,
    Spot,
    best_spot,
    node_of,
)
from tidecell.engine.state import harvest
from tidecell.engine.state.binding import free_sites, left_for_seats
from tidecell.engine.state.capacity import ANYWHERE, CellKind, Room, mask_of
from tidecell.engine.state.cells import Cell
from tidecell.engine.state.datasets import Caches
from tidecell.engine.state.domains import Domain
from tidecell.engine.state.eviction_cost import NO_HARM, Harm, harm_of_binding
from tidecell.engine.state.index import Index
from tidecell.engine.state.nodes import Node
from tidecell.engine.state.queues import Place
from tidecell.engine.state.requests import WHOLE, Role
from tidecell.engine.state.workloads import Replica, Wanted, Workload

_CROWDED = 2**80  # Farther than any data can be.


class _Site(NamedTuple):
    """What decides whether two spaces are equally good for one workload."""

    distance: int
    barred: int  # The roles that may not use it, as a mask of their positions.
    room: Room
    quota: int


class NodeFilter:
    """The cells (for seats) or nodes (for loans) that one workload may use just now.

    A cell that is not bound yet passes if some free hardware that it could be bound to would.
    """

    __slots__ = (
        "_caches",
        "barred",
        "domain",
        "excluded",
        "heeds_budgets",
        "held",
        "hosts",
        "indexes",
        "is_growing",
        "seats",
        "shunned",
        "spared",
        "workload",
        "zone",
    )

    def __init__(
        self, workload: Workload, caches: Caches, seats: bool, heeds_budgets: bool = True
    ) -> None:
        queue, shape = workload.queue, workload.shape
        self.workload = workload
        self.seats = seats
        self.heeds_budgets = heeds_budgets
        self.indexes: Sequence[Index] = queue.indexes if seats else queue.pool.indexes()
        self.is_growing = bool(workload.replicas)  # As it was before a claim placed any segment.
        self.domain: Domain | None = None
        self.zone = ANYWHERE  # The cards of its node that a workload within a cell keeps to.
        self.excluded: set[Space] = set()
        self.shunned: Collection[Node] = ()  # Left out for now, so that others are tried first.
        self.spared: Collection[Workload] = ()  # Its seats may not call these back.
        self.held: dict[Space, list[Place]] = {}  # For other borrowers.
        for holder in () if seats else queue.pool.loan_holders.values():
            if holder.hardware and must_heed(workload, holder.workload):
                self.held |= holder.places
        self._caches = caches
        # These stay barred for the whole allocation, while `excluded` is cleared between tries.
        self.barred: set[Space] = set()
        self.hosts = [replica.node for replica in workload.replicas] if self.is_growing else []
        if workload.fleet and shape.strategy != "pack":
            kin = workload.fleet.peers_of(workload)
            self.hosts = [replica.node for other in kin for replica in other.replicas]
        if self.hosts and shape.domain:
            self.domain = self.hosts[0].domains.get(shape.domain)
        elif self.hosts and shape.together:
            self.zone = _zone_of(workload)

    @property
    def _tells_nodes_apart(self) -> bool:
        """Whether the workload itself, whatever runs beside it, tells nodes apart."""
        workload = self.workload
        is_picky = workload.heavy or workload.record.kept_off or workload.picks_gpus
        return bool(workload.shape.choosy or is_picky)

    @property
    def is_choosy(self) -> bool:
        """Whether anything but room decides where the workload may go."""
        return bool(self.domain or self.workload.shape.choosy) or self._may_object

    @property
    def is_picky(self) -> bool:
        """Whether anything but room and its domain does."""
        shape = self.workload.shape
        is_strict = shape.strategy == "strict_spread"
        return (
            bool(shape.selector or shape.datasets or shape.images or is_strict) or self._may_object
        )

    @property
    def _may_object(self) -> bool:
        """Whether anything but its shape does."""
        return bool(
            may_be_kept_off(self.workload, self.seats)
            or self.excluded
            or self.barred
            or self.shunned
            or self.held
            or (self.hosts and self.workload.shape.together)
        )

    def admits(self, node: Node, gone: Container[Replica] = ()) -> bool:
        return (not self.domain or self.domain.has(node)) and self.allows(node, gone)

    def allows(self, node: Node, gone: Container[Replica] = ()) -> bool:
        """Whether it would admit the node if it kept to no domain."""
        workload = self.workload
        shape = workload.shape
        if not node.matches(shape.selector):
            return False
        if workload.record.kept_off and node.name in dict(workload.record.kept_off):
            return False
        if shape.images and self._caches.images.keeps_off(node.name, shape.images, shape.uses_gpus):
            return False
        if node in self.shunned or (workload.constraints and self._is_barred(node)):
            return False
        if self.hosts and shape.together and node is not self.hosts[0]:
            return False
        if shape.strategy == "strict_spread" and node in self.hosts:
            return False
        if node.pool.online:
            # Loans of the other class are no obstacle to a seat: they are called back.
            clashing = node.clashes(workload, node.seats if self.seats else node.seats | node.loans)
            if self.seats and node.loans and self.heeds_budgets:
                clashing += [r for r in node.clashes(workload, node.loans) if r.workload.budget]
            return all(replica in gone for replica in clashing)
        return True

    def passes(self, space: Space, gone: Container[Replica] = ()) -> bool:
        node = node_of(space)
        if space in self.excluded or space in self.barred:
            return False
        return node is None or self.admits(node, gone)

    def roles_barred_from(self, space: Space) -> int:
        node = node_of(space) if self.workload.constraints else None
        return self.workload.roles_barred_from(node) if node else 0

    def bars(self, space: Space, role: Role) -> bool:
        return bool(self.roles_barred_from(space) >> role.position & 1)

    def distance(self, node: Node) -> int:
        """How far a node is from its datasets. One with a rival for network or disk is farthest."""
        crowded = _CROWDED * node.is_crowded_for(self.workload)
        if images := self.workload.shape.images:
            crowded += self._caches.images.distance(node.name, images, self.workload.images_since)
        return crowded + self._caches.distance(node, self.workload.shape.datasets)

    def trim(self, space: Space) -> Room:
        """The part of a space's room that is on offer."""
        room = self.open_room(space)
        return self.picked(space, room.at_most(room.free) if self.held else room)

    def picked(self, space: Space, room: Room) -> Room:
        """A room of the space, with only those sets of GPUs for the workload that are idle."""
        if not (self.workload.constraints and (node := node_of(space))):
            return room
        return self.picked_at(node, space.offset if isinstance(space, Cell) else 0, room)

    def picked_at(self, node: Node, offset: int, room: Room) -> Room:
        if not self.workload.picks_gpus:
            return room
        return room.only(self.workload.cards_on(node, room.idle << offset) >> offset)

    def open_room(self, space: Space) -> Room:
        """What is on offer, and what would be if other GPUs of the same sets were freed.

        An amount is negative while a hold lacks some of it, since victims would free that first.
        """
        room = space.room
        if isinstance(space, Node):
            if space.has_harvested:
                room = harvest.room_for(self.workload, space, room)
            if space in self.held:
                room = _left_beside(room, self.held[space])
        elif space.node:
            room = left_for_seats(space.filed, space.node, space.offset, self.heeds_budgets)
        if self.zone == ANYWHERE:
            return room
        return room.only(self.zone >> space.offset if isinstance(space, Cell) else self.zone)

    def offers(self, full_too: bool = False) -> list[Offer]:
        least = 0 if full_too else self.workload.shape.least_gpu
        offers = [
            Offer(room, members, index, tier)
            for tier, index in enumerate(self.fresh_indexes())
            for room, members in self._groups_of(index, tier).items()
            if room.gpu >= least and (room.idle or least < WHOLE)
        ]
        if not self.is_choosy:
            return offers
        sites: dict[CellKind, Iterator[_Site]] = {}
        narrowed = []
        for offer in sorted(offers, key=lambda offer: (offer.tier, -offer.room.gpu)):
            narrowed += self._narrow(offer, sites)
        return narrowed

    def search(self, wanted: Wanted) -> list[Spot] | None:
        shape = self.workload.shape
        if len(wanted) == 1 and not (
            self.hosts or shape.together or self._tells_nodes_apart or self.domain
        ):
            [(role, index)] = wanted
            screen = self._screen(role) if _platform_may_object(self.workload, self.seats) else None
            lets_in = screen or (self.passes if self.shunned else None)
            spot = best_spot(self.fresh_indexes(), role, index, lets_in)
            if spot and self.workload.queue.pool.on_probation:
                other = reliability.on_probation(spot, self.workload)
                if other and self._is_on_offer(other) and (not screen or screen(other.space)):
                    return [other]
            # Rule 9 seldom rejects the best spot, and filtering would scan the cluster.
            if not spot:
                return None
            if (not self.is_choosy or self._is_on_offer(spot)) and not is_lent(spot.space):
                return [spot]
        if not (offers := self.offers()):
            return None
        if self.seats:
            # Its own cells before its ancestors'.
            for tier in range(1, len(self.indexes)):
                nearer = [offer for offer in offers if offer.tier < tier]
                if nearer and (spots := self.new_search(nearer, tier).run(wanted)):
                    return spots
        return self.new_search(offers, len(self.indexes)).run(wanted)

    def new_search(self, offers: list[Offer], tiers: int) -> Search:
        beside: dict[Space, Offer] = {}
        if self.workload.shape.strategy == "pack" and not self.workload.shape.together:
            for node in dict.fromkeys(self.hosts):
                for space in node.cells if self.seats else (node,):
                    tier = self.tier_of(space)
                    if tier is not None and tier < tiers and self.passes(space):
                        room = self.trim(space)
                        barred = self.roles_barred_from(space)
                        beside[space] = Offer(room, (), self.indexes[tier], tier, barred=barred)
        limited = self.workload.roles_with_quotas
        offers = reliability.safest_first(offers, self.workload)
        if self.seats and self.workload.queue.pool.loans.groups:
            offers = list(map(_least_lent_first, offers))
        return Search(self.workload.shape, offers, beside, self.hosts, limited)

    def tier_of(self, space: Space) -> int | None:
        """Which of the indexes lists the space, if any."""
        if isinstance(space, Cell):
            chain = self.workload.queue.chain
            return chain.index(space.commons) if space.commons in chain else None
        return int(bool(space.taken))

    def spaces_in(self, domain: Domain) -> Sequence[Space]:
        nodes = domain.nodes
        return [cell for node in nodes for cell in node.cells] if self.seats else nodes

    def _groups_of(self, index: Index, tier: int) -> dict[Room, list[int]]:
        """The index's groups. A domain is a small part of most, so that is looked at instead."""
        if not self.domain:
            return index.groups
        there = (space for space in self.spaces_in(self.domain) if self.tier_of(space) == tier)
        unbound = self._unbound(tier, len(self.domain.nodes)) if self.seats else ()
        groups: dict[Room, list[int]] = {}
        for space in sorted({*there, *unbound}, key=attrgetter("ordinal")):
            room = space.filed if isinstance(space, Cell) else space.room
            groups.setdefault(room, []).append(space.ordinal)
        return groups

    def _unbound(self, tier: int, nodes: int) -> Iterator[Cell]:
        """Enough of a commons' unbound cells to fill so many nodes, and all that are held."""
        commons = self.workload.queue.chain[tier]
        for kind in (kind for kind, cells in commons.unbound.items() if cells):
            empty = (commons.cells[each] for each in commons.index.groups.get(kind.empty, ()))
            usable = (cell for cell in empty if not cell.node and self.passes(cell))
            yield from islice(usable, nodes * (kind.model.whole.width // kind.width))
        for space in commons.pool.held:
            if isinstance(space, Cell) and space.commons is commons and not space.node:
                yield space

    def _is_barred(self, node: Node) -> bool:
        barred = (node.name in constraint.barred for constraint in self.workload.constraints)
        return any(barred) if self.workload.shape.together else all(barred)

    def _screen(self, role: Role) -> Callable[[Space], bool]:
        """Whether the platform lets one replica into a space that has room for it."""
        workload = self.workload
        barred = workload.constraints[role.position].barred if workload.constraints else frozenset()
        bindable: dict[CellKind, bool] = {}

        def suits(room: Room, node: Node, offset: int) -> bool:
            demand = None if node.name in barred else node.model.demand(role.request)
            return bool(
                demand and left_for_seats(room, node, offset, self.heeds_budgets).count(demand)
            )

        def lets_in(space: Space) -> bool:
            if isinstance(space, Node):
                return space.name not in barred
            if space.node:
                return suits(space.room, space.node, space.offset)
            if (kind := space.kind) not in bindable:
                sites = free_sites(workload.queue.pool, kind)
                bindable[kind] = any(suits(kind.empty, *site) for site in sites)
            return bindable[kind]

        return lets_in

    def _is_on_offer(self, spot: Spot) -> bool:
        return self.passes(spot.space) and self.trim(spot.space).can_take(spot.demand, spot.cards)

    def fresh_indexes(self) -> Sequence[Index]:
        return self.indexes if self.seats else self.workload.queue.pool.indexes()

    def _narrow(self, offer: Offer, sites: dict[CellKind, Iterator[_Site]]) -> list[Offer]:
        groups: dict[_Site, list[int]] = {}
        kind = offer.room.kind
        for ordinal in offer.members:
            space = offer.index.spaces[ordinal]
            if not self.passes(space):
                continue
            if node := node_of(space):
                groups.setdefault(self._site(node, self.trim(space)), []).append(ordinal)
            elif self.zone == ANYWHERE:
                if kind not in sites:
                    sites[kind] = self._sites(kind)
                for distance, barred, most, quota in islice(sites[kind], 1):
                    room = offer.room
                    if most is not kind.empty:
                        room = room.at_most(most.free).blocking(most.blocked)
                    groups.setdefault(_Site(distance, barred, room, quota), []).append(ordinal)
        return [
            Offer(room, members, offer.index, offer.tier, distance, barred, quota)
            for (distance, barred, room, quota), members in groups.items()
        ]

    def _site(self, node: Node, room: Room) -> _Site:
        quota = self.workload.quota_on(node)
        return _Site(self.distance(node), self.roles_barred_from(node), room, quota)

    def _sites(self, kind: CellKind) -> Iterator[_Site]:
        """Where an unbound cell could be bound, best first. Unlike roles take turns at the best."""
        roles, seen = self.workload.shape.roles, Counter[int]()
        demands = [demand for role in roles if (demand := kind.model.demand(role.request))]

        def site_on(node: Node, offset: int) -> _Site:
            room = left_for_seats(kind.empty, node, offset, self.heeds_budgets)
            return self._site(node, self.picked_at(node, offset, room))

        @cache
        def order(site: _Site) -> tuple[int, ...]:
            counts = [min(site.room.count(demand), site.quota) for demand in demands]
            return counts.count(0), site.distance, site.barred, -sum(counts)

        free = free_sites(self.workload.queue.pool, kind, self.domain)
        found = [(node, site_on(node, at)) for node, at in free if self.admits(node)]
        if self.workload.shape.strategy == "strict_spread":
            # It can use only one on each node, so keep the best.
            found = list(dict(sorted(found, key=lambda each: order(each[1]), reverse=True)).items())
        sites = sorted((site for _, site in found), key=order)
        if len(set(self.workload.constraints)) < 2:
            return iter(sites)

        def turn(site: _Site) -> float:
            seen[site.barred] += 1
            return seen[site.barred] / sum(
                r.most for r in roles if not site.barred >> r.position & 1
            )

        return iter(sorted(sites, key=turn))


def may_be_kept_off(workload: Workload, seats: bool) -> bool:
    """Whether a node that suits its shape and has room may be ruled out before any attempt."""
    if workload.heavy or workload.record.kept_off or workload.queue.pool.online:
        return True
    return _platform_may_object(workload, seats)


def _platform_may_object(workload: Workload, seats: bool) -> bool:
    """Whether a platform may keep it from room that the indexes show."""
    pool = workload.queue.pool
    is_constrained = workload.constraints and workload.is_constrained
    return bool(is_constrained or (seats and (pool.shared or pool.budgeted)))


def must_heed(borrower: Workload, holder: Workload) -> bool:
    """Whether hardware that is held for another borrower is closed to it (rule 3)."""
    if borrower is holder or (borrower.online and not holder.online):
        return False
    return bool(borrower.replicas) or borrower.band[:2] >= holder.band[:2]


def is_lent(space: Space) -> bool:
    """Whether a cell is fixed to borrowed hardware. Any other avoids that when it is bound."""
    return isinstance(space, Cell) and space.fixed and bool(space.node and space.node.loans)


def _least_lent_first(offer: Offer) -> Offer:
    spaces = offer.index.spaces
    if not (offer.members and isinstance(first := spaces[0], Cell) and first.fixed):
        return offer

    def harm(ordinal: int) -> Harm:
        cell = spaces[ordinal]
        node = node_of(cell) if is_lent(cell) else None
        return harm_of_binding(node, node.model.whole, 0) if node else NO_HARM

    return replace(offer, members=sorted(offer.members, key=harm))


def _left_beside(room: Room, places: list[Place]) -> Room:
    """The room without the cards, and the other resources, of some places that are held."""
    free = room.free
    for place in places:
        free = tuple(map(sub, free, place.demand.amounts))
    return room.kind.room(room.cards, free, room.blocked).only(~cards_of(places))


def cards_of(places: list[Place]) -> int:
    return mask_of({card for place in places for card in place.cards})


def _zone_of(workload: Workload) -> int:
    cards = [card for replica in workload.replicas for card in replica.cards]
    model = next(iter(workload.replicas)).node.model
    size = model.level_sizes.get(workload.shape.within or "node", model.gpus)
    if size == model.gpus:
        return ANYWHERE
    first = cards[0] if cards else 0
    return ((1 << size) - 1) << (first - first % size)
