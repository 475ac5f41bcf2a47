"""Choosing a slot for each of a gang's segments, from a census (rule 10).

The best slots anywhere set the price. The gang then goes to one GPU model and to the smallest level
that has enough slots at no higher a price, and there to the domain that it fills best.
"""

from collections.abc import Iterable
from heapq import merge
from itertools import islice
from operator import attrgetter

from tidecell.engine.placement.census import Census, Slot
from tidecell.engine.state.domains import Domain

_Price = tuple[bool, int, float, int]


class SegmentLayout:
    """The search for `count` slots of `size` replicas, each in one domain of `level`."""

    def __init__(self, census: Census, level: str, size: int, count: int) -> None:
        self._census, self._level, self._size, self._count = census, level, size, count

    def all_slots(self, outer: Domain | None, gpu_model: str | None = None) -> list[Slot]:
        """Best first, and those of one domain in their turn."""
        census = self._census
        each = (census.slots(d, self._size, gpu_model) for d in census.domains(self._level, outer))
        return list(merge(*(islice(slots, self._count) for slots in each)))

    def best(self, outer: Domain | None, levels: Iterable[str]) -> list[Slot] | None:
        """`levels` are those that the gang should keep to if it can, smallest first."""
        slots = self.all_slots(outer)
        if not (chosen := self._choose(slots)):
            return None
        if len(models := self._census.gpu_models) > 1:
            alike = [self.all_slots(outer, model) for model in models]
            evicts, tier, *_ = _price(chosen)
            choices = [(best, own) for own in alike if (best := self._choose(own))]
            choices = [each for each in choices if _price(each[0])[:2] <= (evicts, tier)]
            chosen, slots = min(choices, key=lambda each: _price(each[0]), default=(chosen, slots))
        for level in levels if self._count > 1 else ():
            closer = [
                (_price(best), len(own), best[0].path, best)
                for own in by_domain(slots, level).values()
                if (best := self._choose(own))
            ]
            if closer and min(closer)[0] <= _price(chosen):
                return min(closer)[-1]
        return chosen

    def enclosing(self, level: str) -> list[Domain]:
        """The domains of a level that may hold every segment, cheapest and then tightest first."""
        choices = [
            (_price(best), len(own), domain.path, domain)
            for domain in self._census.domains(level)
            if (best := self._choose(own := self.all_slots(domain)))
        ]
        return [domain for *_, domain in sorted(choices)]

    def _choose(self, slots: list[Slot]) -> list[Slot] | None:
        if len(slots) < self._count:
            return None
        chosen, floating = slots[: self._count], self._census.floating
        if sum(slot.floating for slot in chosen) > floating:
            chosen = sorted(slots, key=attrgetter("floating", "turn"))[: self._count]
        return chosen if sum(slot.floating for slot in chosen) <= floating else None


def by_domain(slots: Iterable[Slot], level: str) -> dict[Domain, list[Slot]]:
    found: dict[Domain, list[Slot]] = {}
    for slot in slots:
        if domain := slot.domain.nodes[0].domains.get(level):
            found.setdefault(domain, []).append(slot)
    return found


def _price(slots: list[Slot]) -> _Price:
    return (
        any(slot.evicts for slot in slots),
        max(slot.tier for slot in slots),
        max(slot.harm.step for slot in slots),
        sum(slot.harm.work for slot in slots),
    )
