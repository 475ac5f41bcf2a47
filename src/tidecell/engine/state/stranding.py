"""How much of a room's free GPU the requests seen so far could still use (rule 10).

It is the mean of two measures. *Reach* asks, for each request, which free cards it could get
at; this is the fragmentation measure of Weng et al. (FGD, USENIX ATC 2023). *Feed* asks how
much of the free GPU the free CPU and memory could serve, at the mix's average appetite. Reach
alone sees CPU run short only when the next request no longer fits, which is too late.

A request weighs more the less hardware can run it, so rare hardware is kept for those who need it.
"""

from bisect import bisect_right
from collections.abc import Mapping
from math import inf

from tidecell.engine.state.capacity import Cards, CellKind, Demand, Room
from tidecell.engine.state.node_types import Model
from tidecell.engine.state.requests import WHOLE, Request

_Ask = tuple[int, int, int]  # Cards, and the share and memory of each.
_Free = tuple[tuple[int, int], ...]  # The share and memory left on each usable card, sorted.
_Need = tuple[int, int, float]  # A request's CPU, memory and weight.
# All the free GPU, and how much of it each ask could reach.
_Left = tuple[int, list[tuple["_Appetite", int]]]


class Stranding:
    """The measure for one fixed mix of requests, with what it has worked out so far."""

    def __init__(self, shares: dict[Request, float], supply: Mapping[CellKind, int]) -> None:
        self._weights: dict[Request, float] = {}
        for request, share in shares.items():
            able = (k for k in supply if (d := k.model.demand(request)) and k.empty.count(d))
            if gpus := sum(kind.size * supply[kind] for kind in able):
                self._weights[request] = share / gpus
        total = sum(self._weights.values())
        self._weights = {request: weight / total for request, weight in self._weights.items()}
        self._shares = shares
        self._views: dict[Model, _View] = {}
        self._usable: dict[Room, tuple[_View, _Free, float]] = {}

    def least_loss(self, room: Room, demand: Demand) -> tuple[float, Cards]:
        """The usable GPU that a fitting demand would cost, and for a fraction its best card."""
        view, free, before = self._usable.get(room) or self._measure(room)
        cpu, memory = room.cpu - demand.cpu, room.memory - demand.memory
        if not 0 < demand.share < WHOLE:
            left = view.left(free[: len(free) - demand.cards])
            return round(before - view.usable(left, cpu, memory), 1), ()
        best: tuple[float, Cards] = (inf, ())
        for left, card in view.after_fraction(room, free, demand):
            loss = round(before - view.usable(left, cpu, memory), 1)
            if loss < best[0]:
                best = loss, card
        return best

    def _measure(self, room: Room) -> "tuple[_View, _Free, float]":
        model = room.kind.model
        view = self._views.get(model)
        if view is None:
            view = self._views[model] = _View(model, self._weights, self._shares)
        uses = (use for card, use in enumerate(room.cards) if not room.blocked >> card & 1)
        free = tuple(
            sorted(
                (WHOLE - use.share, model.card_memory - use.memory)
                for use in uses
                if use.share < WHOLE
            )
        )
        found = self._usable[room] = view, free, view.usable(view.left(free), room.cpu, room.memory)
        return found


class _Appetite:
    """The CPU and memory that the requests of one ask come with."""

    def __init__(self, needs: list[_Need]) -> None:
        self._needs = needs
        self._cpus = sorted({cpu for cpu, _, _ in needs})
        self._memories = sorted({memory for _, memory, _ in needs})
        self.most_cpu, self.most_memory = self._cpus[-1], self._memories[-1]
        self.weight = sum(weight for _, _, weight in needs)
        self._fed: dict[tuple[int, int], float] = {}

    def fed_by(self, cpu: int, memory: int) -> float:
        """The weight of those that need no more than this."""
        key = bisect_right(self._cpus, cpu), bisect_right(self._memories, memory)
        if (found := self._fed.get(key)) is None:
            weights = [weight for c, m, weight in self._needs if c <= cpu and m <= memory]
            found = self._fed[key] = sum(weights)
        return found


class _View:
    """The mix as one node type sees it. Cards and CPU are worked out apart, so both are reused."""

    def __init__(
        self, model: Model, weights: dict[Request, float], shares: dict[Request, float]
    ) -> None:
        demands = {request: d for request in weights if (d := model.demand(request))}
        self._card_memory = model.card_memory
        self._asks: list[_Ask] = sorted(
            {(d.cards, d.share, d.card_memory) for d in demands.values()}
        )
        needs: dict[_Ask, list[_Need]] = {ask: [] for ask in self._asks}
        for request, d in demands.items():
            needs[d.cards, d.share, d.card_memory].append((d.cpu, d.memory, weights[request]))
        self._appetites = [_Appetite(each) for each in needs.values()]
        self._weight = sum(weights[request] for request in demands)
        gpu = sum(shares[request] * demand.gpu for request, demand in demands.items())
        self._cpu_per_gpu, self._memory_per_gpu = (
            sum(shares[request] * d.amounts[i] for request, d in demands.items()) / gpu
            if gpu
            else 0.0
            for i in (0, 1)
        )
        self._left: dict[_Free, _Left] = {}
        self._fractions: dict[object, list[tuple[_Left, Cards]]] = {}

    def usable(self, left: _Left, cpu: int, memory: int) -> float:
        gpu, reached = left
        reach = 0.0
        for appetite, amount in reached:
            is_ample = cpu >= appetite.most_cpu and memory >= appetite.most_memory
            reach += amount * (appetite.weight if is_ample else appetite.fed_by(cpu, memory))
        fed: float = gpu
        if cpu < fed * self._cpu_per_gpu:
            fed = cpu / self._cpu_per_gpu
        if memory < fed * self._memory_per_gpu:
            fed = memory / self._memory_per_gpu
        return (reach + fed * self._weight) / 2

    def left(self, free: _Free) -> _Left:
        found = self._left.get(free)
        if found is None:
            reached = []
            for (cards, share, memory), appetite in zip(self._asks, self._appetites, strict=True):
                enough = [left for left, bytes_ in free if left >= share and bytes_ >= memory]
                if len(enough) >= cards:
                    reached.append((appetite, sum(enough)))
            found = self._left[free] = sum(left for left, _ in free), reached
        return found

    def after_fraction(self, room: Room, free: _Free, demand: Demand) -> list[tuple[_Left, Cards]]:
        """What each choice of card would leave, tightest first."""
        key = (room.cards, room.blocked, demand.share, demand.card_memory, demand.sharer)
        found = self._fractions.get(key)
        if found is None:
            found = self._fractions[key] = []
            for cards in room.choices(demand):
                share, memory, _ = room.cards[cards[0]]
                share, memory = WHOLE - share, self._card_memory - memory
                rest = list(free)
                rest.remove((share, memory))
                if share > demand.share:
                    rest.append((share - demand.share, memory - demand.card_memory))
                found.append((self.left(tuple(sorted(rest))), cards))
        return found
