"""Choosing where replicas go among cells or nodes (rule 10). Nothing here changes the state.

The search is greedy, and takes the roles that are hardest to fit first. Replicas that must share a
node go to the best room that holds them all. Otherwise a heap orders the spaces by `Search._key`:
`pack` prefers those already used and then those that take the most replicas, and `spread` the least
crowded. Ties go to the score of `state/scoring.py`. If an early role has taken the room that a
later one needs, `packing` looks for another way to fit them all.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import count, groupby, islice
from types import MappingProxyType

from tidecell.engine.placement.packing import Bin, pack
from tidecell.engine.state.capacity import ANYWHERE, Cards, Demand, Room
from tidecell.engine.state.cells import Cell
from tidecell.engine.state.index import Index
from tidecell.engine.state.node_types import Model
from tidecell.engine.state.nodes import Node
from tidecell.engine.state.requests import Role, Shape
from tidecell.engine.state.workloads import Wanted
from tidecell.specs.jobs import MAX_REPLICAS

Space = Cell | Node
_Key = tuple[float, ...]
_EVERY_ROLE = -1  # As a mask.


@dataclass(slots=True, eq=False)
class Offer:
    """Some spaces of one index that are equally good."""

    room: Room
    members: Sequence[int]
    index: Index
    tier: int  # The index's place in the order of preference.
    distance: int = 0  # From the workload's data.
    barred: int = 0  # The roles that may not use them, as a mask of their positions.
    quota: int = MAX_REPLICAS  # Of each space's node, for the roles that have quotas.
    is_bare: bool = False  # They stand for empty cells, which are bound only if they are fixed.

    def host(self, space: Space) -> Space:
        """The node that one of them is on, or else the cell itself."""
        if isinstance(space, Node):
            return space
        return space if self.is_bare and not space.fixed else space.node or space

    def bars(self, role: Role) -> bool:
        return bool(self.barred >> role.position & 1)


@dataclass(slots=True)
class Spot:
    """The place that a search has chosen for one replica."""

    role: Role
    index: int
    space: Space
    demand: Demand
    cards: Cards  # Counted from the start of the space.
    site: tuple[Node, int] | None = None  # Where an unbound cell must be bound, if that matters.


def offers_in(indexes: Iterable[Index]) -> list[Offer]:
    return [
        Offer(room, members, index, tier)
        for tier, index in enumerate(indexes)
        for room, members in index.groups.items()
    ]


def node_of(space: Space) -> Node | None:
    return space.node if isinstance(space, Cell) else space


def demands_on(model: Model, wanted: Wanted) -> tuple[Demand, ...] | None:
    demands = tuple(d for role, _ in wanted if (d := model.demand(role.request)))
    return demands if len(demands) == len(wanted) else None


def holds_together(room: Room, shape: Shape, demands: tuple[Demand, ...] | None) -> bool:
    """Whether the demands fit in the room, inside one cell of the level that the shape asks."""
    if demands is None:
        return False
    span, zones = room.zones(demands)
    level = shape.within if shape.together and shape.within else "node"
    return bool(zones) and span <= room.kind.model.level_sizes.get(level, -1)


def would_fit(shape: Shape, offers: list[Offer]) -> bool:
    """Whether a search would place the minimum. For replicas that are alike, a count tells."""
    if len(shape.roles) > 1 or shape.together or shape.strategy == "strict_spread":
        return bool(Search(shape, offers).run(shape.minimum))
    request, places = shape.roles[0].request, 0
    for offer in offers:
        if demand := offer.room.kind.model.demand(request):
            places += offer.room.count(demand) * len(offer.members)
    return places >= len(shape.minimum)


def best_spot(
    indexes: Iterable[Index], role: Role, replica: int, lets_in: Callable[[Space], bool] | None
) -> Spot | None:
    """The search for one replica with no constraint, which most workloads are."""
    for index in indexes:
        space = index.best(role.request)
        if space and lets_in and not lets_in(space):
            space = next(filter(lets_in, index.ranked(role.request)), None)
        if space:
            room = space.room
            demand = room.kind.model.demand(role.request)
            assert demand
            return Spot(role, replica, space, demand, index.mix.cards(room, demand))
    return None


class Search:
    """One try at placing some replicas of a workload.

    `beside` are the spaces, and `hosts` the nodes, where it has replicas already.
    `limited` are the roles that count towards the offers' quotas, as a mask of their positions.
    """

    pins: Mapping[Role, str] = MappingProxyType({})  # The GPU model that a role must get.
    may_unpin = False  # Whether what does not fit that model may get another.

    def __init__(
        self,
        shape: Shape,
        offers: list[Offer],
        beside: dict[Space, Offer] | None = None,
        hosts: Sequence[Node] = (),
        limited: int = 0,
    ) -> None:
        self.spots: list[Spot] = []
        self.stuck: tuple[Role, int] | None = None  # The role that did not fit, and how many.
        self._shape = shape
        self._offers = offers
        self._used = dict(beside or {})
        self._rooms = {space: offer.room for space, offer in self._used.items()}
        self._hosts = hosts
        self._crowd = Counter[Space](hosts)
        self._limited = limited
        self._counted = Counter[Space]()  # Towards each node's quota.
        self._spreads = shape.strategy in ("spread", "strict_spread")

    def run(self, wanted: Wanted) -> list[Spot] | None:
        mixed = wanted[0][0] is not wanted[-1][0]
        if self._shape.together or (mixed and not self._spreads):
            if self._place_together(wanted):
                return self.spots
            if self._shape.together:
                self.stuck = (wanted[0][0], len(wanted))
                return None
        for role, replicas in groupby(wanted, key=lambda each: each[0]):
            indexes = [index for _, index in replicas]
            model = self.pins.get(role)
            short = self._place_role(role, indexes, model)
            if short and model is not None and self.may_unpin:
                short = self._place_role(role, indexes[-short:], None)
            if short:
                # The first role had all the room to itself, so no packing would find it more.
                if role is not wanted[0][0] and self._pack(wanted):
                    break
                self.stuck = (role, short)
                return None
        return self.spots

    def _pack(self, wanted: Wanted) -> bool:
        """Begin again, and place all the roles at once."""
        indexes = {role: [i for _, i in each] for role, each in groupby(wanted, lambda w: w[0])}
        is_strict = self._shape.strategy == "strict_spread"
        offers = sorted(
            (offer for offer in self._offers if offer.members),
            key=lambda o: (o.tier, o.distance, -o.room.gpu, -o.room.cpu, o.members[0]),
        )
        spaces = list(self._one_on_each_node(offers)) if is_strict else [o.members for o in offers]
        bins = tuple(
            Bin(
                offer.room, len(members), self._barred_from(offer), _EVERY_ROLE, min(1, offer.quota)
            )
            if is_strict
            else Bin(offer.room, len(members), self._barred_from(offer), self._limited, offer.quota)
            for offer, members in zip(offers, spaces, strict=True)
        )
        if not (fillings := pack(bins, tuple(indexes), tuple(map(len, indexes.values())))):
            return False
        self.spots, self._rooms = [], {}
        unused, unplaced = list(map(iter, spaces)), [iter(each) for each in indexes.values()]
        for position, counts in fillings:
            offer, parts = offers[position], zip(indexes, unplaced, counts, strict=True)
            replicas = tuple((role, i) for role, left, n in parts for i in islice(left, n))
            self._put(offer.index.spaces[next(unused[position])], offer, replicas)
        return True

    def _one_on_each_node(self, offers: list[Offer]) -> Iterator[Sequence[int]]:
        """The members of each offer, less those whose node an earlier one or a replica is on."""
        taken = set[Space](self._hosts)
        for offer in offers:
            spaces = (offer.index.spaces[ordinal] for ordinal in offer.members)
            firsts: dict[Space, int] = {}
            for space in spaces:
                if (host := offer.host(space)) not in taken:
                    firsts.setdefault(host, space.ordinal)
            taken.update(firsts)
            yield list(firsts.values())

    def _barred_from(self, offer: Offer) -> int:
        """The roles that may not use the offer, or are pinned to another model, as a mask."""
        model, pins = offer.room.kind.model.gpu_model, {} if self.may_unpin else self.pins
        return offer.barred | sum(1 << role.position for role in pins if pins[role] != model)

    def _place_together(self, wanted: Wanted) -> bool:
        gpu = sum(role.request.gpu for role, _ in wanted)
        by_model: dict[Model, tuple[Demand, ...] | None] = {}
        best: tuple[_Key, Offer] | None = None
        for offer in self._offers:
            room, model = offer.room, offer.room.kind.model
            if room.gpu < gpu or not (rank := offer.index.mix.rank(room, wanted[0][0].request)):
                continue
            barred = self._barred_from(offer) if self.pins else offer.barred
            if barred and any(barred >> role.position & 1 for role, _ in wanted):
                continue
            if self._limited and self._count_of(wanted) > offer.quota:
                continue
            if model not in by_model:
                by_model[model] = demands_on(model, wanted)
            if (demands := by_model[model]) and holds_together(room, self._shape, demands):
                span = room.span(demands)
                key = (offer.tier, span, offer.distance, *rank[1:], offer.members[0])
                if best is None or key < best[0]:
                    best = key, offer
        if best:
            offer = best[1]
            self._put(offer.index.spaces[offer.members[0]], offer, wanted)
        return best is not None

    def _place_role(self, role: Role, indexes: list[int], model: str | None) -> int:
        """Returns how many found no place. Keys only worsen, so they are refreshed when popped."""
        heap: list[tuple[_Key, int, Space, Offer, int | None]] = []
        ticket, done = count(), 0

        def push(space: Space, offer: Offer, position: int | None) -> bool:
            if key := self._key(space, offer, role, len(indexes) - done):
                heappush(heap, (key, next(ticket), space, offer, position))
            return key is not None

        def push_member(offer: Offer, first: int) -> None:
            for position in range(first, len(offer.members)):
                space = offer.index.spaces[offer.members[position]]
                if space not in self._used:
                    # The next space may have fewer of the workload's replicas, so offer it too.
                    crowded = self._spreads and self._crowd[offer.host(space)]
                    push(space, offer, None if crowded else position)
                    if not crowded:
                        return

        offers, used = self._offers, self._used
        if model is not None:
            offers = [offer for offer in offers if offer.room.kind.model.gpu_model == model]
            used = {space: o for space, o in used.items() if o.room.kind.model.gpu_model == model}
        for offer in offers:
            room = offer.room
            if room.gpu >= role.request.gpu and offer.index.mix.rank(room, role.request):
                push_member(offer, 0)
        for space, offer in used.items():
            push(space, offer, None)
        while heap and done < len(indexes):
            key, _, space, offer, position = heappop(heap)
            if key == self._key(space, offer, role, len(indexes) - done):
                taken = int(-key[1])
                self._put(space, offer, tuple((role, i) for i in indexes[done : done + taken]))
                done += taken
            elif not self._spreads:
                push(space, offer, position)
                continue
            if done < len(indexes):
                push(space, offer, None)
                if position is not None:
                    push_member(offer, position + 1)
        return len(indexes) - done

    def _key(self, space: Space, offer: Offer, role: Role, left: int) -> _Key | None:
        """The least goes first. Its second item is how many replicas the space takes, negated."""
        room = self._rooms.get(space, offer.room)
        rank = offer.index.mix.rank(room, role.request)
        demand = room.kind.model.demand(role.request)
        if not rank or not demand or (offer.barred and offer.bars(role)):
            return None
        if self._limited >> role.position & 1:
            left = min(left, offer.quota - self._counted[offer.host(space)])
            if left <= 0:
                return None
        if self._spreads:
            first, taken = self._crowd[offer.host(space)], 1
            if first and self._shape.strategy == "strict_spread":
                return None
        else:
            first, taken = space not in self._used, min(left, room.count(demand))
        if offer.barred:
            # Prefer spaces that other roles may not use, and leave them those that they may.
            first -= offer.barred.bit_count() * MAX_REPLICAS
        span = room.span((demand,) * taken) if demand.cards and taken > 1 else rank.span
        return first, -taken, offer.tier, span, offer.distance, *rank[1:], space.ordinal

    def _put(self, space: Space, offer: Offer, wanted: Wanted) -> None:
        room = self._rooms.get(space, offer.room)
        demands = demands_on(room.kind.model, wanted)
        assert demands
        layout = lay_out(room, demands, offer.index)
        for (role, index), demand, cards in zip(wanted, demands, layout, strict=True):
            room = room.take(demand, cards)
            self.spots.append(Spot(role, index, space, demand, cards))
        self._rooms[space], self._used[space] = room, offer
        self._crowd[offer.host(space)] += len(wanted)
        if self._limited:
            self._counted[offer.host(space)] += self._count_of(wanted)

    def _count_of(self, wanted: Wanted) -> int:
        return sum(self._limited >> role.position & 1 for role, _ in wanted)


def lay_out(room: Room, demands: tuple[Demand, ...], index: Index) -> list[Cards]:
    """The cards for demands that fit a room: the nearest, with neighbours side by side."""
    if len(demands) == 1:
        return [index.mix.cards(room, demands[0])]
    zone = room.zones(demands)[1][0] if any(demand.cards for demand in demands) else ANYWHERE
    found = room.only(zone).layout(demands)
    assert found
    return found
