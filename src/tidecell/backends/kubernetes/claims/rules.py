"""Where a pod's claims let it run, as constraints for the core.

Mostly any devices of the right kinds will do, and the core's counts say it all. On a node where
the claims are *picky*, the core is told which GPUs go together, and for how many pods there are
devices.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple, cast

from tidecell.backends.kubernetes.claims.allocator import Allocator, Pick, Rank, rank_of
from tidecell.backends.kubernetes.claims.cliques import Cliques
from tidecell.backends.kubernetes.claims.devices import GPU, Device
from tidecell.backends.kubernetes.claims.objects import Ask, Footprint, Wish
from tidecell.backends.kubernetes.claims.usage import NodeUsage, Usage
from tidecell.backends.kubernetes.client.objects import Node
from tidecell.backends.kubernetes.client.selectors import selects_node
from tidecell.backends.kubernetes.cluster.cache import ClusterCache

Asks = tuple[Ask, ...]
GpuSets = tuple[tuple[int, ...], ...]

_MOST_REMEMBERED = 256
_NO_DEVICES = "the lack of devices that suit its resource claims"


class Prospect(NamedTuple):
    """What some claims could have on one node, were it empty."""

    allocator: Allocator
    ways: dict[Footprint, list[Pick]]
    picky: dict[Footprint, set[str]]  # For each of those, the kinds of which not any will do.


class Survey(NamedTuple):
    """What some claims could have on all nodes."""

    nodes: dict[Footprint, list[str]]  # Those that allow each, with the best footprint first.
    picky: dict[Footprint, list[str]]
    failure: str  # Of a selector.


@dataclass(slots=True)
class Limits:
    """What the present use of devices adds to a node constraint."""

    barred: dict[str, str] = field(default_factory=dict)
    quotas: dict[str, int] = field(default_factory=dict)
    gpu_sets: dict[str, GpuSets] = field(default_factory=dict)


class ClaimRules:
    """What the cluster's devices allow each pod."""

    def __init__(self, cache: ClusterCache, usage: Usage) -> None:
        self.usage = usage
        self.cliques = Cliques(cache)
        self._cache = cache
        self._surveys: dict[Asks, Survey] = {}
        cache.devices.listeners.append(lambda _: self._surveys.clear())

    def prospect(self, asks: Asks, node: str) -> Prospect:
        devices = self._cache.devices.on(node)
        if asks not in devices.answers:
            if len(devices.answers) >= _MOST_REMEMBERED:
                devices.answers.clear()
            allocator = Allocator(asks, devices, self._cache.devices.classes)
            ways = allocator.ways()
            picky = {footprint: allocator.picky_kinds(each) for footprint, each in ways.items()}
            devices.answers[asks] = Prospect(allocator, ways, picky)
        return cast(Prospect, devices.answers[asks])

    def survey(self, asks: Asks) -> Survey:
        if asks not in self._surveys:
            if len(self._surveys) >= _MOST_REMEMBERED:
                self._surveys.clear()
            nodes: dict[Footprint, list[str]] = {}
            picky: dict[Footprint, list[str]] = {}
            ranks: dict[Footprint, Rank] = {}
            failure = ""
            for _, name in sorted(self._cache.nodes.items):
                prospect = self.prospect(asks, name)
                failure = failure or prospect.allocator.failure
                for footprint, picks in prospect.ways.items():
                    nodes.setdefault(footprint, []).append(name)
                    picky.setdefault(footprint, []).extend([name] * bool(prospect.picky[footprint]))
                    rank = rank_of(picks)
                    ranks[footprint] = min(rank, ranks.get(footprint, rank))
            best_first = {each: nodes[each] for each in sorted(ranks, key=ranks.__getitem__)}
            self._surveys[asks] = Survey(best_first, picky, failure)
        return self._surveys[asks]

    def unsuited(self, node: Node, wish: Wish) -> str | None:
        """What keeps a pod off a node whatever runs there."""
        if not all(selects_node(each, node) for each in wish.places):
            has_one = all(each.node_selector_terms for each in wish.places)
            return "where its resource claim is allocated" if has_one else _NO_DEVICES
        if wish.asks and wish.footprint not in self.prospect(wish.asks, node.metadata.name).ways:
            return _NO_DEVICES
        return self.cliques.obstacle(node, wish.clique) if wish.clique else None

    def limits(self, wish: Wish) -> Limits:
        found = Limits()
        if contested := next((key for key in wish.shared if key in self._cache.claimers), None):
            why = f"another pod's turn to have the resource claim {contested[1]} allocated"
            found.barred = {name: why for _, name in self._cache.nodes.items}
            return found
        for node in self.survey(wish.asks).picky.get(wish.footprint, ()) if wish.asks else ():
            count, sets = self._picky_on(node, wish)
            if not count:
                found.barred[node] = "others' use of the devices that suit its resource claims"
            elif count < wish.copies:
                found.quotas[node] = count
            if count and sets:
                found.gpu_sets[node] = sets
        return found

    def places(self, wish: Wish, node: str, most: int) -> int:
        """For how many such pods the node has devices free, up to `most`."""
        usage = self.usage.on(node)
        free = [each for each in self._cache.devices.on(node).offered if usage.is_open(each.id)]
        return len(list(islice(self._rounds(wish, node, free), most)))

    def _picky_on(self, node: str, wish: Wish) -> tuple[int, GpuSets]:
        """For how many such pods there could be devices, and the GPUs that go together."""
        usage = self.usage.on(node)
        if wish not in usage.answers:
            usage.answers[wish] = self._work_out(node, wish, usage)
        return cast(tuple[int, GpuSets], usage.answers[wish])

    def _work_out(self, node: str, wish: Wish, usage: NodeUsage) -> tuple[int, GpuSets]:
        devices, prospect = self._cache.devices.on(node), self.prospect(wish.asks, node)
        picky = prospect.picky[wish.footprint]
        options = {p.option for p in prospect.ways[wish.footprint] if p.device.kind == GPU}
        if picky == {GPU} and len(options) == 1 and not (only := options.pop()).rules:
            # Any of those that it selects will do, so the core is free to choose among them.
            sets = tuple((devices.index_of[d.id],) for d in only.suitable if d.kind == GPU)
            return wish.copies, sets

        def can_be_had(device: Device) -> bool:
            """The core makes room by counts, and among devices of a kind knows only GPUs apart."""
            by_core = device.kind not in picky or (GPU in picky and bool(device.kind))
            return usage.is_open(device.id) or (by_core and device.id not in usage.outside)

        def is_freed_whole(held: list[Device]) -> bool:
            """Whether the pods that make way on its GPUs also free its other picky devices."""
            pods = {d: usage.booked[d.id][0] for d in held if d.id in usage.booked}
            going = {pod for device, pod in pods.items() if device.kind == GPU}
            return all(pod in going for device, pod in pods.items() if device.kind in picky)

        def firmness(device: Device) -> tuple[int, ...]:
            return (1, *usage.booked[device.id][1].firmness) if device.id in usage.booked else (0,)

        usable = sorted(filter(can_be_had, devices.offered), key=firmness)
        most = max(wish.copies, len(devices.gpus))
        free = [d for d in usable if usage.is_open(d.id) or d.kind not in picky]
        rounds = list(islice(self._rounds(wish, node, free), most))
        if GPU in picky:
            taken = {device for held in rounds for device in held}
            rest = self._rounds(wish, node, [each for each in usable if each not in taken])
            rounds += filter(is_freed_whole, rest)
        gpus = (tuple(devices.index_of[d.id] for d in held if d.kind == GPU) for held in rounds)
        return len(rounds), tuple(gpus) if GPU in picky else ()

    def _rounds(self, wish: Wish, node: str, usable: list[Device]) -> Iterator[list[Device]]:
        """The devices of one such pod after another."""
        allocator = self.prospect(wish.asks, node).allocator
        while (picks := allocator.solve(usable, wish.footprint)) is not None:
            yield (held := [pick.device for pick in picks if pick.is_held])
            usable = [each for each in usable if each not in held]
