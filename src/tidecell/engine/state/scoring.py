"""Scoring a node or cell for a request (rule 10). Change `Mix.rank` to change what is preferred.

The best room keeps the request's GPUs in the smallest level. Among those, it strands the least GPU
for the requests seen so far, and then it is the fullest. A score depends only on the room and the
mix, so it is cached until the mix has drifted.
"""

from collections import Counter, defaultdict
from math import ceil
from typing import NamedTuple

from tidecell.engine.state.capacity import Cards, CellKind, Demand, Room
from tidecell.engine.state.requests import WHOLE, Request
from tidecell.engine.state.stranding import Stranding

_MEMORY = 20_000  # Requests; older ones fade.
_MAX_KINDS = 512
_MAX_RANKS = 1_000_000
_RELEARN_AFTER = 0.25  # Of the requests seen, up to `_RELEARN_AT_LEAST_EVERY`.
_RELEARN_AT_LEAST_EVERY = 2_000
_NOTICEABLE_DRIFT = 0.03


class Rank(NamedTuple):
    """A room's score for one request. The least is the best, and the first field decides."""

    span: int  # The GPUs in the smallest level that holds the request.
    stranded: float  # The free GPU that the request would make unusable there.
    gpu_left: int
    cpu_left: int


class Seen(NamedTuple):
    """What a mix knows of one request."""

    weight: float
    share: float  # That its present scores assume.
    fresh: int


class Mix:
    """How often each request has been seen in a commons or pool, and the scores that follow."""

    def __init__(self) -> None:
        self.supply = Counter[CellKind]()  # The cells or nodes that it places on.
        self._weights: dict[Request, float] = {}
        self._fresh: dict[Request, int] = defaultdict(int)  # Seen since those were last added to.
        self._until_relearning = 0.0
        self._learned: dict[Request, float] = {}
        self._stranding = Stranding({}, self.supply)
        self._ranks: dict[Request, dict[Room, Rank | None]] = {}
        self._cards: dict[tuple[Room, Demand], Cards] = {}
        self._remembered = 0

    def observe(self, request: Request, weight: int) -> None:
        """The request is one of some shape's `mixed`."""
        self._fresh[request] += weight
        self._until_relearning -= weight
        if self._until_relearning <= 0:
            self.relearn()

    def export(self) -> dict[Request, Seen]:
        weights, learned, fresh = self._weights, self._learned, self._fresh
        return {
            each: Seen(
                weights.get(each, 0.0) + fresh.get(each, 0),
                learned.get(each, 0.0),
                fresh.get(each, 0),
            )
            for each in (*weights, *fresh, *learned)
        }

    def restore(self, seen: dict[Request, Seen]) -> None:
        """Take what `export` gave, so that scores are as they were."""
        self._weights = {r: each.weight - each.fresh for r, each in seen.items() if each.weight}
        self._learned = {request: each.share for request, each in seen.items() if each.share}
        self._fresh.update({request: each.fresh for request, each in seen.items() if each.fresh})
        self._until_relearning = _batch_after(self._weights) - sum(self._fresh.values())
        self.forget_scores()
        if not self._learned:
            self.relearn()

    def relearn(self) -> None:
        """Scores hold still between calls, so that each is worked out once for many decisions."""
        weights = self._weights
        for request, weight in self._fresh.items():
            weights[request] = weights.get(request, 0.0) + weight
        self._fresh.clear()
        total = sum(weights.values())
        if total > _MEMORY or len(weights) > _MAX_KINDS:
            fade = min(1.0, _MEMORY / total)
            kept = sorted(weights.items(), key=lambda item: -item[1])[:_MAX_KINDS]
            weights = self._weights = {request: weight * fade for request, weight in kept}
            total = sum(weights.values())
        self._until_relearning = _batch_after(weights)
        shares = {request: weight / total for request, weight in weights.items()}
        drift = sum(abs(share - self._learned.get(r, 0.0)) for r, share in shares.items())
        if drift > _NOTICEABLE_DRIFT:
            self._learned = shares
            self.forget_scores()

    def ranks(self, request: Request) -> dict[Room, Rank | None]:
        """The ranks known so far, for a loop too hot to call `rank`."""
        ranks = self._ranks.get(request)
        if ranks is None:
            ranks = self._ranks[request] = {}
        return ranks

    def rank(self, room: Room, request: Request) -> Rank | None:
        """How good a place the room is for the request; None if it does not fit."""
        ranks = self.ranks(request)
        if room in ranks:
            return ranks[room]
        self._remembered += 1
        if self._remembered > _MAX_RANKS:
            self.forget_scores()
        demand, rank = room.kind.model.demand(request), None
        if demand and room.gpu >= demand.gpu and room.count(demand):
            span = room.span((demand,)) if demand.cards > 1 else 0
            stranded, _ = self._stranding.least_loss(room, demand)
            rank = Rank(span, stranded, room.gpu, room.cpu)
        ranks[room] = rank
        return rank

    def cards(self, room: Room, demand: Demand) -> Cards:
        """The best cards for a demand that fits the room."""
        cards = self._cards.get((room, demand))
        if cards is None:
            if 0 < demand.share < WHOLE:
                _, cards = self._stranding.least_loss(room, demand)
            else:
                cards = room.tightest(demand)
            self._remembered += 1
            self._cards[room, demand] = cards
        return cards

    def forget_scores(self) -> None:
        self._stranding = Stranding(self._learned, self.supply)
        self._ranks = {}
        self._cards = {}
        self._remembered = 0


def _batch_after(weights: dict[Request, float]) -> float:
    """How many more requests are seen before the mix is reviewed. It is a whole number."""
    enough = sum(weights.values()) * _RELEARN_AFTER / (1 - _RELEARN_AFTER)
    return min(_RELEARN_AT_LEAST_EVERY, ceil(round(enough, 6)))
