"""Finding devices for a pod's claims on one node, by the rules of kube-scheduler's allocator.

Requests are met in order, each by its first alternative that leaves a way to meet the rest. The
search backtracks, and of the devices that nothing tells apart it tries only the first.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations_with_replacement, islice, product
from typing import NamedTuple

from tidecell.backends.kubernetes.claims.devices import Device, NodeDevices, footprint_of
from tidecell.backends.kubernetes.claims.objects import (
    Alternative,
    Ask,
    Attribute,
    DeviceClass,
    Footprint,
)
from tidecell.backends.kubernetes.client.objects import Key

MOST_DEVICES = 32  # In one claim, as the API server has it.

_MOST_STEPS = 5_000
_MOST_FOOTPRINTS = 64

Classes = Mapping[Key, DeviceClass]
Rank = tuple[list[int], int, list[tuple[bool, str]]]
_Rule = tuple[int, int]  # The position of a claim, and of a constraint in it.


@dataclass(slots=True, eq=False)
class Option:
    """One alternative of a request, on one node."""

    claim: int
    name: str
    rank: int  # Among its request's alternatives.
    stated: Alternative
    suitable: dict[Device, None]
    count: int
    rules: dict[_Rule, str]  # The attribute that each of its constraints matches.


class Pick(NamedTuple):
    """A device for a request."""

    option: Option
    device: Device

    @property
    def is_held(self) -> bool:
        return not self.option.stated.admin_access


class Allocator:
    """The ways to meet some claims with one node's devices."""

    def __init__(self, asks: Sequence[Ask], devices: NodeDevices, classes: Classes) -> None:
        self.failure = ""  # Why a selector failed for some device, which it then does not take.
        self._devices = devices
        self._requests = [
            list(self._options(claim, ask, request.alternatives, classes))
            for claim, ask in enumerate(asks)
            for request in ask.requests
        ]
        self._options_in = [each for options in self._requests for each in options]
        self._traits: dict[Device, object] = {}

    def ways(self) -> dict[Footprint, list[Pick]]:
        """A way to each footprint that the claims could have on the empty node, best first."""
        choices = [list(_kinds_for(options)) for options in self._requests]
        every = (
            footprint_of(kind for kinds in each for kind in kinds) for each in product(*choices)
        )
        found = {}
        for footprint in dict.fromkeys(islice(every, _MOST_FOOTPRINTS)):
            if (picks := self.solve(self._devices.offered, footprint)) is not None:
                found[footprint] = picks
        return found

    def solve(self, usable: Sequence[Device], footprint: Footprint) -> list[Pick] | None:
        """Devices that come to just that footprint, from the earliest of the `usable` ones.

        Admin access takes a device whether or not it is usable.
        """
        left, values = Counter(dict(footprint)), dict[_Rule, Attribute | None]()
        picks, steps = list[Pick](), 0

        def meet(position: int) -> bool:
            if position == len(self._requests):
                return not any(left.values())
            for option in self._requests[position]:
                mine = [pick for pick in picks if pick.option.claim == option.claim]
                is_admin = option.stated.admin_access
                taken = {pick.device for pick in (mine if is_admin else picks)}
                offered = self._devices.offered if is_admin else usable
                open_ = [d for d in offered if d in option.suitable and d not in taken]
                is_within_limit = len(mine) + option.count <= MOST_DEVICES
                if is_within_limit and fill(position, option, open_, option.count):
                    return True
            return False

        def fill(position: int, option: Option, open_: list[Device], short: int) -> bool:
            nonlocal steps
            if not short:
                return meet(position + 1)
            tried = set[object]()
            for at, device in enumerate(open_[: max(0, len(open_) - short + 1)]):
                kind = "" if option.stated.admin_access else device.kind
                if (traits := self._traits_of(device)) in tried or (kind and not left[kind]):
                    continue
                tried.add(traits)
                own = {rule: device.attribute(name) for rule, name in option.rules.items()}
                if any(values.get(rule, value) != value for rule, value in own.items()):
                    continue
                if (steps := steps + 1) > _MOST_STEPS:
                    return False
                new = own.keys() - values.keys()
                values.update(own)
                picks.append(Pick(option, device))
                left[kind] -= bool(kind)
                if fill(position, option, open_[at + 1 :], short - 1):
                    return True
                left[kind] += bool(kind)
                picks.pop()
                for rule in new:
                    del values[rule]
            return False

        return picks if meet(0) else None

    def picky_kinds(self, picks: Collection[Pick]) -> set[str]:
        """The kinds of device of which not just any would do in place of those picked."""
        held = [pick for pick in picks if pick.is_held]
        counts, found = Counter(pick.device.kind for pick in held), set[str]()
        for option, device in held:
            peers = [each for each in self._devices.offered if each.kind == device.kind]
            is_tied = any(
                each.attribute(name) != device.attribute(name)
                for rule, name in option.rules.items()
                if sum(rule in pick.option.rules for pick in picks) > 1
                for each in peers
            )
            is_choosy = is_tied or any(each not in option.suitable for each in peers)
            if not device.kind or (is_choosy and counts[device.kind] < len(peers)):
                found.add(device.kind)
        return found

    def _traits_of(self, device: Device) -> object:
        """It is equal for devices that could swap places in any allocation."""
        if device not in self._traits:
            self._traits[device] = (
                device.kind,
                *(
                    device in option.suitable and (1, *map(device.attribute, option.rules.values()))
                    for option in self._options_in
                ),
            )
        return self._traits[device]

    def _options(
        self, claim: int, ask: Ask, alternatives: dict[str, Alternative], classes: Classes
    ) -> Iterator[Option]:
        for rank, (name, stated) in enumerate(alternatives.items()):
            if not (its_class := classes.get(("", stated.device_class_name))):
                continue
            selectors = (*its_class.spec.selectors, *stated.selectors)
            expressions = [each.cel.expression if each.cel else "false" for each in selectors]
            selected = [each for each in self._devices.offered if self._takes(expressions, each)]
            rules = {
                (claim, position): each.match_attribute
                for position, each in enumerate(ask.constraints)
                if not each.requests or {name, name.partition("/")[0]}.intersection(each.requests)
            }
            suitable = [d for d in selected if all(map(d.attribute, rules.values()))]
            count = stated.count
            if stated.allocation_mode == "All":
                count = len(selected) if self._devices.is_whole else 0
            if 0 < count <= min(len(suitable), MOST_DEVICES):
                yield Option(claim, name, rank, stated, dict.fromkeys(suitable), count, rules)

    def _takes(self, expressions: list[str], device: Device) -> bool:
        for expression in expressions:
            if (verdict := device.verdict(expression)) is not True:
                self.failure = self.failure or verdict or ""
                return False
        return True


def _kinds_for(options: list[Option]) -> Iterator[tuple[str, ...]]:
    """The kinds of the devices that could meet one request, with the smallest MIG profile first."""
    for option in options:
        if option.stated.admin_access:
            yield ()
            continue
        has = Counter(device.kind for device in option.suitable)
        if option.count == has.total():
            yield tuple(has.elements())
            continue
        mixes = combinations_with_replacement(sorted(has, key=_size_of), option.count)
        yield from (each for each in islice(mixes, _MOST_STEPS) if Counter(each) <= has)


def rank_of(picks: Sequence[Pick]) -> Rank:
    """The least is the best: by the order of alternatives, and then by how little it takes."""
    ranks = [option.rank for option in dict.fromkeys(pick.option for pick in picks)]
    return ranks, len(picks), sorted((_size_of(pick.device.kind) for pick in picks), reverse=True)


def _size_of(kind: str) -> tuple[bool, str]:
    """Orders kinds so that parts of a GPU come before whole ones, and shared devices last."""
    return not kind.startswith("mig-"), kind or "~"
