"""Fitting unlike roles into some rooms, where placing one role after another has failed (rule 13).

This is bin packing with few kinds of item, so it is solved by *patterns*: the ways to fill one room
that leave space for no more. A depth-first search gives each room a pattern in turn, and remembers
the remainders that it could not place. With many rooms a linear program first deals out the bulk,
or shows that nothing would fit. The work is counted in steps and bounded, so that the answer
depends on no clock. Within the bound, and with few enough patterns to list, the answer is exact.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, islice
from math import prod
from operator import le, mul, sub
from typing import NamedTuple

from tidecell.engine.placement.simplex import maximize
from tidecell.engine.state.capacity import Demand, Room
from tidecell.engine.state.requests import WHOLE, Role

Counts = tuple[int, ...]  # Replicas of each role.
Filling = tuple[int, Counts]  # What goes into one room, of the bin at that position.

_MAX_STEPS = 20_000  # A step is about the work of finding one pattern.
_MAX_PATTERNS = 1_000
_FEW_ROOMS = 8
_STEPS_TO_DEAL_SHARES = 50
_SUMS_IN_A_STEP = 200
_ROUNDING = 1e-6


class Bin(NamedTuple):
    """Some equal rooms. The masks are of the roles' positions."""

    room: Room
    number: int
    barred: int  # The roles that may not use them.
    limited: int  # The roles of which each takes only `quota` in all.
    quota: int


class _OutOfStepsError(Exception):
    pass


@lru_cache(maxsize=64)  # A waiting gang asks the same again and again.
def pack(bins: tuple[Bin, ...], roles: tuple[Role, ...], need: Counts) -> list[Filling] | None:
    """What to put into each room that is used. Earlier bins are preferred."""
    try:
        return _Packer(bins, roles, need).run()
    except _OutOfStepsError:
        return None


class _Packer:
    """One search. A *slot* is one room, and is named by the position of its bin."""

    def __init__(self, bins: tuple[Bin, ...], roles: tuple[Role, ...], need: Counts) -> None:
        self._need, self._steps = need, float(_MAX_STEPS)
        self._bins = [_Patterns(each, roles, self) for each in bins]
        self._slots = [
            position
            for position, each in enumerate(bins)
            if any(self._bins[position].alone)
            for _ in range(min(each.number, sum(need)))
        ]
        # The least that a replica of each role takes anywhere, of GPU, CPU and memory.
        sizes = [
            [each.sizes[r][:3] for each in self._bins if each.alone[r]] for r in range(len(need))
        ]
        self._least = list(
            zip(*(map(min, zip(*each, strict=True)) for each in sizes), strict=False)
        )

    def spend(self, steps: float) -> None:
        self._steps -= steps
        if self._steps < 0:
            raise _OutOfStepsError

    def run(self) -> list[Filling] | None:
        slots, need = self._slots, self._need
        if not self._may_fit(need, self._supplies(slots)[0]):
            return None
        if len(slots) > _FEW_ROOMS:
            if dealt := self._deal_bulk():
                bulk, rest, left = dealt
                if (found := self._search(rest, left)) is not None:
                    return bulk + found
            elif all(each.is_complete for each in self._bins):
                return None
        return self._search(slots, need)

    def _supplies(self, slots: Sequence[int]) -> list[Counts]:
        """From each slot on: the places that each role has alone, and the GPU, CPU and memory."""
        each = [self._bins[slot].supply for slot in reversed(slots)]
        nothing = (0,) * (len(self._need) + 3)
        sums = accumulate(each, lambda a, b: tuple(map(int.__add__, a, b)), initial=nothing)
        return list(sums)[::-1]

    def _may_fit(self, left: Counts, supply: Counts) -> bool:
        totals = (sum(map(mul, left, sizes)) for sizes in self._least)
        return all(map(le, (*left, *totals), supply))

    def _search(self, slots: Sequence[int], need: Counts) -> list[Filling] | None:
        supplies, seen = self._supplies(slots), set[tuple[int, Counts]]()
        path: list[Filling] = []
        stack = [(0, need, (0,) * len(need))]  # The slots used, what is left, and the last filling.
        while stack:
            used, left, last = stack.pop()
            if used:
                path[used - 1 :] = [(slots[used - 1], last)]
            if not any(left):
                return [filling for filling in path if any(filling[1])]
            if (used, left) in seen or not self._may_fit(left, supplies[used]):
                continue
            seen.add((used, left))
            patterns = self._bins[slots[used]].under(left)
            self.spend(len(patterns) / 4)
            # A replica is worth more, the fewer places its role has and the more of them it needs.
            worth = [
                count and count / places**2
                for count, places in zip(left, supplies[used], strict=False)
            ]
            for pattern in sorted(patterns, key=lambda each: sum(map(mul, each, worth))):
                stack.append((used + 1, tuple(map(sub, left, pattern)), pattern))
        return None

    def _deal_bulk(self) -> tuple[list[Filling], list[int], Counts] | None:
        """Most of the fillings, with the slots and replicas left. None if even parts do not fit.

        The variables are how many rooms get each pattern, and last the multiple of the gang that
        they hold, which is maximized.
        """
        need, alike = self._need, dict[tuple[Counts, ...], list[int]]()
        patterns = {slot: self._bins[slot].under(need) for slot in dict.fromkeys(self._slots)}
        kinds = {slot: alike.setdefault(each, []) for slot, each in patterns.items()}
        for slot in reversed(self._slots):
            kinds[slot].append(slot)
        columns = [(slots, pattern) for each, slots in alike.items() for pattern in each]
        self.spend((len(alike) + len(need)) * len(columns) / _SUMS_IN_A_STEP)
        rows = [[*(float(s is slots) for s, _ in columns), 0.0] for slots in alike.values()]
        rows += [[*(-p[r] / count for _, p in columns), 1.0] for r, count in enumerate(need)]
        bounds = [*map(len, alike.values()), *[0] * len(need)]
        gains = [*[0.0] * len(columns), 1.0]
        *uses, multiple = maximize(gains, rows, bounds, lambda n: self.spend(n / _SUMS_IN_A_STEP))
        if multiple < 1 - _ROUNDING:
            return None
        bulk, left = list[Filling](), need
        for (slots, pattern), use in zip(columns, uses, strict=True):
            # One room of each pattern is kept back, so that the search can mend the rounding.
            for _ in range(int(use / multiple + _ROUNDING) - 1):
                if any(taken := tuple(map(min, pattern, left))):
                    bulk.append((slots.pop(), taken))
                    left = tuple(map(sub, left, taken))
        return bulk, sorted(slot for slots in alike.values() for slot in slots), left


class _Patterns:
    """The ways to fill the room of one bin."""

    def __init__(self, bin_: Bin, roles: tuple[Role, ...], packer: _Packer) -> None:
        room = self._room = bin_.room
        self._packer = packer
        self.is_complete = True  # Until there were too many patterns to list.
        self._demands: list[Demand | None] = [
            None if bin_.barred >> role.position & 1 else room.kind.model.demand(role.request)
            for role in roles
        ]
        # What the room has and each replica takes: GPU, every amount, idle cards and the quota.
        self._free = (room.gpu, *room.free, room.idle.bit_count(), bin_.quota)
        self.sizes: list[Counts] = [
            (d.gpu, *d.amounts, d.cards * (d.share == WHOLE), bin_.limited >> role.position & 1)
            if d
            else ()
            for role, d in zip(roles, self._demands, strict=True)
        ]
        self.alone = tuple(
            min(room.count(d), bin_.quota) if d and size[-1] else room.count(d) if d else 0
            for d, size in zip(self._demands, self.sizes, strict=True)
        )
        self.supply = (*self.alone, *self._free[:3])
        self._has_shares = any(d and 0 < d.share < WHOLE for d in self._demands)
        self._held: dict[tuple[Demand, ...], bool] = {}
        self._known: dict[Counts, tuple[Counts, ...]] = {}

    def under(self, left: Counts) -> tuple[Counts, ...]:
        """The patterns that have no more of any role than is left."""
        most = tuple(map(min, left, self.alone))
        if most not in self._known:
            # The role with most choices goes last, where it just takes what remains.
            order = sorted((r for r, count in enumerate(most) if count), key=most.__getitem__)
            levels = max(most) + 1
            while levels > 2 and prod(min(most[r] + 1, levels) for r in order[:-1]) > _MAX_PATTERNS:
                levels = min(levels - 1, _MAX_PATTERNS)
            starts = self._starts([0] * len(most), self._free, most, order[:-1], levels)
            found = [
                self._fill(*start, most, order[::-1]) for start in islice(starts, _MAX_PATTERNS)
            ]
            self.is_complete &= levels > max(most) and len(found) < _MAX_PATTERNS
            self._known[most] = tuple(dict.fromkeys(found))
        return self._known[most]

    def _starts(
        self, counts: list[int], free: Counts, most: Counts, order: list[int], levels: int
    ) -> Iterator[tuple[list[int], Counts]]:
        """Each choice of counts for the roles in `order`, of at most `levels` counts for a role."""
        if not order:
            yield counts.copy(), free
            return
        role, *rest = order
        fitting = self._more(counts, free, role, most[role])
        gaps = min(fitting, levels - 1)
        for level in range(gaps, -1, -1):
            counts[role] = level and fitting * level // gaps
            yield from self._starts(
                counts, self._less(free, role, counts[role]), most, rest, levels
            )

    def _fill(self, counts: list[int], free: Counts, most: Counts, order: list[int]) -> Counts:
        self._packer.spend(1 + len(order) / 4)
        for role in order:
            if more := self._more(counts, free, role, most[role] - counts[role]):
                counts[role] += more
                free = self._less(free, role, more)
        return tuple(counts)

    def _less(self, free: Counts, role: int, count: int) -> Counts:
        return tuple([has - count * size for has, size in zip(free, self.sizes[role], strict=True)])

    def _more(self, counts: list[int], free: Counts, role: int, most: int) -> int:
        """How many more replicas of a role fit, up to `most`."""
        for has, size in zip(free, self.sizes[role], strict=True):
            if size and has < most * size:
                most = has // size
        if self._has_shares and self.sizes[role][0]:
            while most and not self._cards_hold(
                [n + most * (r == role) for r, n in enumerate(counts)]
            ):
                most -= 1
        return most

    def _cards_hold(self, counts: list[int]) -> bool:
        """Fractions of a GPU can be too many for the cards, though their sum is not."""
        pairs = zip(self._demands, counts, strict=True)
        demands = tuple([d for d, count in pairs if d and d.cards for _ in range(count)])
        if demands not in self._held:
            held = self._held[demands] = self._room.holds(demands)
            self._packer.spend(len(demands) / 2 if held else _STEPS_TO_DEAL_SHARES)
        return self._held[demands]
