"""What is left in a cell or node, as an immutable value.

Equal rooms are one object. So equal nodes group by identity, and the answer to "does this
fit?" is worked out once for all of them.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from operator import add, le, sub
from typing import TYPE_CHECKING, NamedTuple

from tidecell.engine.state.requests import WHOLE
from tidecell.specs.jobs import MAX_REPLICAS

if TYPE_CHECKING:
    from tidecell.engine.state.node_types import Model

Cards = tuple[int, ...]
CLOSED = -1  # As a `blocked` mask: nothing may be placed, even with no GPU.
ANYWHERE = -1  # As a zone: every card.

_MAX_ROOMS = 100_000
_MAX_ANSWERS = 2_000
_MAX_DEALS = 300


class CardUse(NamedTuple):
    """How much of one GPU is taken. Only requests with the same `sharer` may take the rest."""

    share: int
    memory: int
    sharer: int


UNUSED = CardUse(0, 0, 0)


@dataclass(slots=True, eq=False)
class Demand:
    """What one replica takes on one type of node."""

    cards: int
    share: int  # Of each card.
    card_memory: int
    sharer: int
    amounts: tuple[int, ...]  # In the order of `Model.capacity`: CPU, memory, then the rest.
    counted: int = 0  # The GPUs that limits and shares count for it, in thousandths.
    gpu: int = field(init=False)
    cpu: int = field(init=False)
    memory: int = field(init=False)

    def __post_init__(self) -> None:
        self.gpu = self.cards * self.share
        self.cpu, self.memory, *_ = self.amounts


shared_demand = lru_cache(maxsize=2**16)(Demand)


def mask_of(cards: Iterable[int]) -> int:
    return sum(1 << card for card in cards)


def cards_in(mask: int) -> Cards:
    return tuple(card for card in range(mask.bit_length()) if mask >> card & 1)


class CellKind:
    """One level of one node type. It carries that fraction of the node's other resources."""

    def __init__(self, model: Model, level: int, name: str, size: int) -> None:
        self.model = model
        self.level = level
        self.name = name
        self.size = size
        self.width = size or 1  # A node with no GPU still needs a bit to be bound by.
        self.mask = (1 << self.width) - 1
        whole = model.gpus or 1
        self.capacity = tuple(amount * self.width // whole for amount in model.capacity.values())
        # What it has on even the smallest node of its type.
        self.assured = tuple(amount * self.width // whole for amount in model.least.values())
        self.nearest: dict[tuple[int, int], Cards] = {}  # By the idle cards and the number wanted.
        self.empty = Room(self, (UNUSED,) * size, self.capacity, 0)
        self._rooms = {(self.empty.cards, self.capacity, 0): self.empty}

    def room(self, cards: tuple[CardUse, ...], free: tuple[int, ...], blocked: int) -> Room:
        key = (cards, free, blocked)
        room = self._rooms.get(key)
        if room is None:
            if len(self._rooms) > _MAX_ROOMS:
                self._forget()
            room = self._rooms[key] = Room(self, cards, free, blocked)
        return room

    def _forget(self) -> None:
        """Bound the memory. A room that is made again only groups less well for a while."""
        for room in self._rooms.values():
            room.answers.clear()
        self.nearest.clear()
        self._rooms = {(self.empty.cards, self.capacity, 0): self.empty}


class Room:
    """What is free in a cell or node: each card's use, and the amount of every other resource.

    `blocked` is a mask of the cards that nothing new may use. Taking or giving a demand returns
    another room.
    """

    __slots__ = (
        "_counts",
        "_zones",
        "answers",
        "blocked",
        "cards",
        "cpu",
        "free",
        "gpu",
        "idle",
        "kind",
        "memory",
    )

    def __init__(
        self, kind: CellKind, cards: tuple[CardUse, ...], free: tuple[int, ...], blocked: int
    ) -> None:
        self.kind = kind
        self.cards = cards
        self.free = free
        self.cpu, self.memory = free[:2]
        self.blocked = blocked
        self.idle = self.gpu = 0  # The wholly free cards, and all the free share.
        for card, use in enumerate(cards):
            if not blocked >> card & 1:
                self.gpu += WHOLE - use.share
                self.idle |= (not use.share) << card
        self.answers: dict[object, Room] = {}
        self._counts: dict[Demand, int] = {}
        self._zones: dict[tuple[Demand, ...], tuple[int, tuple[int, ...]]] = {}

    def take(self, demand: Demand, cards: Cards) -> Room:
        return self.answers.get((demand, cards, 1)) or self.change(demand, cards, 1)

    def give(self, demand: Demand, cards: Cards) -> Room:
        return self.answers.get((demand, cards, -1)) or self.change(demand, cards, -1)

    def blocking(self, blocked: int) -> Room:
        return self if blocked == self.blocked else self.kind.room(self.cards, self.free, blocked)

    def only(self, zone: int) -> Room:
        """The same room with no cards on offer outside the zone."""
        blocked = self.blocked | (self.kind.mask & ~zone) if self.cards else self.blocked
        if blocked == self.blocked:
            return self
        found = self.answers.get(zone)
        if found is None:
            found = self.answers[zone] = self.blocking(blocked)
        return found

    def at_most(self, amounts: Iterable[int]) -> Room:
        free = tuple([max(0, min(pair)) for pair in zip(self.free, amounts, strict=True)])
        return self if free == self.free else self.kind.room(self.cards, free, self.blocked)

    def bare(self) -> Room:
        """The room once all work has left."""
        return self.kind.empty.blocking(self.blocked)

    def count(self, demand: Demand) -> int:
        """How many such replicas fit."""
        count = self._counts.get(demand)
        if count is None:
            count = self._count(demand)
            if len(self._counts) > _MAX_ANSWERS:
                self._counts.clear()
                self._zones.clear()
            self._counts[demand] = count
        return count

    def _count(self, demand: Demand) -> int:
        if self.blocked == CLOSED or demand.gpu > self.gpu:
            return 0
        count = MAX_REPLICAS
        for free, amount in zip(self.free, demand.amounts, strict=True):
            if amount and free < amount * count:
                count = max(0, free // amount)
        if not (count and demand.cards):
            return count
        if demand.share == WHOLE and demand.card_memory <= self.kind.model.card_memory:
            on_cards = self.idle.bit_count()
        else:
            on_cards = sum([self.count_on(card, demand) for card in range(len(self.cards))])
        return min(count, on_cards // demand.cards)

    def count_on(self, card: int, demand: Demand) -> int:
        share, memory, sharer = self.cards[card]
        if self.blocked >> card & 1 or (share and sharer != demand.sharer):
            return 0
        count = (WHOLE - share) // demand.share
        if count and demand.card_memory:
            return min(count, (self.kind.model.card_memory - memory) // demand.card_memory)
        return count

    def can_take(self, demand: Demand, cards: Cards) -> bool:
        return (
            self.blocked != CLOSED
            and len(cards) * demand.share <= self.gpu
            and all(map(le, demand.amounts, self.free))
            and all(self.count_on(card, demand) for card in cards)
        )

    def choices(self, demand: Demand) -> list[Cards]:
        """The different ways to place a demand that fits, tightest first."""
        if not demand.cards:
            return [()]
        if demand.share == WHOLE:
            known, key = self.kind.nearest, (self.idle, demand.cards)
            return [known.get(key) or known.setdefault(key, tuple(sorted(self._nearest(*key))))]
        fitting = [card for card in range(len(self.cards)) if self.count_on(card, demand)]
        used = {self.cards[card]: card for card in reversed(fitting) if self.cards[card].share}
        found: list[Cards] = [(card,) for _, card in sorted(used.items(), reverse=True)]
        return [*found, tuple(self._nearest(self.idle, 1))] if self.idle and fitting else found

    def tightest(self, demand: Demand) -> Cards:
        return self.choices(demand)[0]

    def zones(self, demands: tuple[Demand, ...]) -> tuple[int, tuple[int, ...]]:
        """The size of the smallest level that holds all the demands, and those cells of it.

        The tightest cell comes first. There is none if the demands do not fit.
        """
        found = self._zones.get(demands)
        if found is None:
            found = self._zones[demands] = self._find_zones(demands)
        return found

    def span(self, demands: tuple[Demand, ...]) -> int:
        """The GPUs in the smallest level that holds the demands."""
        # With no levels declared, every node's GPUs are equally near each other.
        return self.zones(demands)[0] if len(self.kind.model.sizes) > 2 else 0

    def holds(self, demands: tuple[Demand, ...]) -> bool:
        if len(set(demands)) == 1:
            return self.count(demands[0]) >= len(demands)
        return self.layout(demands) is not None

    def layout(self, demands: tuple[Demand, ...]) -> list[Cards] | None:
        """The cards for each demand, if they all fit. Each gets the tightest that lets the rest."""
        room, found = self, []
        for demand in demands:
            if not room.count(demand):
                return self._deal_shares(demands)
            found.append(room.tightest(demand))
            room = room.take(demand, found[-1])
        return found

    def _deal_shares(self, demands: tuple[Demand, ...]) -> list[Cards] | None:
        """Unlike fractions may fit the cards in another way, so a bounded search tries those."""
        kinds = set(demands)
        if len(kinds) < 2 or not any(0 < demand.share < WHOLE for demand in kinds):
            return None
        totals = map(sum, zip(*((d.gpu, *d.amounts) for d in demands), strict=True))
        if not all(map(le, totals, (self.gpu, *self.free))):
            return None
        stack: list[tuple[Room, list[Cards]]] = [(self, [])]
        seen: set[object] = set()
        while stack and len(seen) < _MAX_DEALS + len(demands):
            room, found = stack.pop()
            if len(found) == len(demands):
                return found
            # Rooms that differ only in the order of their cards hold the same.
            usable = (use for card, use in enumerate(room.cards) if not room.blocked >> card & 1)
            key, demand = (len(found), *sorted(usable)), demands[len(found)]
            if key not in seen and room.count(demand):
                seen.add(key)
                for cards in reversed(room.choices(demand)):
                    stack.append((room.take(demand, cards), [*found, cards]))
        return None

    def _find_zones(self, demands: tuple[Demand, ...]) -> tuple[int, tuple[int, ...]]:
        gpu = sum(demand.gpu for demand in demands)
        if not self.holds(demands):
            return 0, ()
        if not gpu:
            return 0, (ANYWHERE,)
        alike = len(set(demands)) == 1 and demands[0].share == WHOLE
        for size in self.kind.model.sizes[: self.kind.level]:
            if size * WHOLE >= gpu:
                if alike:
                    zones = [
                        z for z in self.cells(size) if (z & self.idle).bit_count() * WHOLE >= gpu
                    ]
                else:
                    zones = [z for z in self.cells(size) if self.only(z).holds(demands)]
                if zones:
                    return size, tuple(sorted(zones, key=lambda z: self._slack(z, self.idle)))
        return self.kind.size, (self.kind.mask,)

    def cells(self, size: int) -> list[int]:
        """The mask of each cell of that size."""
        return [((1 << size) - 1) << offset for offset in range(0, len(self.cards), size)]

    def _slack(self, zone: int, idle: int) -> list[int]:
        """Idle cards in a cell and in each cell around it: less leaves larger cells whole."""
        first, sizes = (zone & -zone).bit_length() - 1, self.kind.model.sizes
        around = (size for size in sizes if zone.bit_count() <= size < len(self.cards))
        return [
            ((idle >> (first - first % size)) & ((1 << size) - 1)).bit_count() for size in around
        ]

    def _nearest(self, idle: int, wanted: int) -> list[int]:
        """So many of the idle cards, from the smallest and tightest cell that has enough."""
        smaller = 1
        for size in self.kind.model.sizes:
            if zones := [z for z in self.cells(size) if (z & idle).bit_count() >= wanted]:
                idle &= min(zones, key=lambda zone: self._slack(zone, idle))
                break
            smaller = size
        if idle.bit_count() == wanted:
            return list(cards_in(idle))
        fullest = max((zone & idle for zone in self.cells(smaller)), key=int.bit_count)
        return [*cards_in(fullest), *self._nearest(idle & ~fullest, wanted - fullest.bit_count())]

    def change(self, demand: Demand, cards: Cards, sign: int) -> Room:
        """Take (1) or give (-1) a demand, and remember the result in `answers`."""
        uses = list(self.cards)
        for card in cards:
            share, memory, sharer = uses[card]
            sharer = sharer if share else demand.sharer
            share += sign * demand.share
            memory += sign * demand.card_memory
            uses[card] = CardUse(share, memory, sharer) if share else UNUSED
        free = tuple(map(sub if sign > 0 else add, self.free, demand.amounts))
        room = self.answers[demand, cards, sign] = self.kind.room(tuple(uses), free, self.blocked)
        return room
