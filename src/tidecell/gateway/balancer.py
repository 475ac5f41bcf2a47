"""Which replica takes each request of one service, and the queue for when none can."""

import asyncio
from collections import OrderedDict, deque
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from math import ceil, log2
from time import monotonic

from tidecell.messages.traffic import BUCKETS_IN_A_DOUBLING, Meter, Route, ServiceTraffic

# Replicas take turns in proportion to their weights. Each request in flight puts one back by some
# turns, and it may fall only so far behind. So one that is slow or stuck is soon passed over.
_TURNS_FOR_A_REQUEST = 4
_MOST_TURNS_BEHIND = 24
_SIDELINED_FOR = 0.25
_KEYS_KEPT, _KEYS_KEPT_FOR = 100_000, 3600.0


class OverloadedError(Exception):
    """No replica could take the request in time."""


@dataclass(slots=True)
class Tally:
    """A meter that also counts the requests in flight, and their time."""

    meter: Meter = field(default_factory=Meter)
    in_flight: int = 0
    _since: float = 0.0

    def step(self, change: int) -> None:
        now = monotonic()
        self.meter.busy += self.in_flight * (now - self._since)
        self.in_flight, self._since = self.in_flight + change, now
        self.meter.requests += change > 0

    def answered(self, began: float, failed: bool) -> None:
        bucket = ceil(log2(max(monotonic() - began, 1e-6)) * BUCKETS_IN_A_DOUBLING)
        self.meter.latencies[bucket] = self.meter.latencies.get(bucket, 0) + 1
        self.meter.errors += failed

    def take(self) -> Meter:
        self.step(0)
        meter, self.meter = self.meter, Meter()
        return meter


@dataclass(slots=True, eq=False)
class Target:
    """One replica, with its place in the weighted rotation."""

    attempt: str
    address: str
    turn: float
    stride: float = 1.0  # One over its weight.
    sidelined: bool = False
    tally: Tally = field(default_factory=Tally)


class Balancer:
    """The replicas and the waiting requests of one service."""

    def __init__(self, route: Route, news: asyncio.Event) -> None:
        """It sets `news` when the server should not have to wait for the next report."""
        self.tally = Tally()
        self.fault: str | None = None
        self._news = news
        self._targets: list[Target] = []
        self._known: dict[str, Target] = {}  # With those that have left, and still have requests.
        self._waiters: deque[tuple[asyncio.Future[Target], int | None]] = deque()
        # The replica of each sticky key, and when it was last used. The oldest is first.
        self._homes: OrderedDict[int, tuple[Target, float]] = OrderedDict()
        self._clock = 0.0
        self.update(route)

    def update(self, route: Route) -> None:
        self.route, self._targets = route, []
        for each in route.endpoints:
            if each.attempt not in self._known:
                target = Target(each.attempt, each.address, self._clock)
                self._known[each.attempt] = target
            self._targets.append(self._known[each.attempt])
            self._targets[-1].stride = 1 / each.weight
        self._routed = set(self._targets)
        self._dispatch()

    def routes_to(self, target: Target) -> bool:
        return target in self._routed

    def key_in(self, headers: Mapping[str, str]) -> int | None:
        """Calls with the same key stay on one replica. A hash takes little room to keep."""
        value = self.route.sticky and headers.get(self.route.sticky)
        return hash(value) if value else None

    def close(self) -> None:
        self.update(replace(self.route, endpoints=[], queue=0))
        for waiter, _ in self._waiters:
            if not waiter.done():
                waiter.set_exception(OverloadedError("it is being deleted"))

    def is_full(self) -> bool:
        return len(self._waiters) >= self.route.queue and not any(map(self._is_open, self._targets))

    async def acquire(self, deadline: float, key: int | None = None) -> Target:
        """Raises OverloadedError. The deadline is on the event loop's clock."""
        # It overtakes nobody: whoever still waits has no use for the replicas that are open.
        if target := self.try_acquire(key):
            return target
        if not self._targets:
            self._news.set()
        if len(self._waiters) >= self.route.queue:
            raise OverloadedError("its queue is full")
        waiter: asyncio.Future[Target] = asyncio.get_running_loop().create_future()
        self._waiters.append((waiter, key))
        try:
            async with asyncio.timeout_at(deadline):
                return await waiter
        except BaseException as error:
            if waiter.done() and not waiter.cancelled() and not waiter.exception():
                self.release(waiter.result())
            elif (waiter, key) in self._waiters:
                self._waiters.remove((waiter, key))
            if isinstance(error, TimeoutError):
                raise OverloadedError("no replica was free in time") from None
            raise

    def try_acquire(self, key: int | None) -> Target | None:
        """None if the request would have to wait."""
        if key is None:
            return self._take_turn()
        homes, now = self._homes, monotonic()
        target, used_at = homes.get(key, (None, now))
        if not target or target not in self._routed or now - used_at > _KEYS_KEPT_FOR:
            target = self._take_turn()
        elif self._is_open(target):
            target.tally.step(1)
        else:
            return None
        if target:
            homes[key] = target, now
            homes.move_to_end(key)
            if len(homes) > _KEYS_KEPT:
                homes.popitem(last=False)
        return target

    def release(self, target: Target) -> None:
        target.tally.step(-1)
        if self._waiters:
            self._dispatch()
        if not target.tally.in_flight and target not in self._routed:
            self._news.set()

    def sideline(self, target: Target) -> None:
        """Pass over a replica that cannot be reached, until the server has had time to notice."""

        def restore() -> None:
            target.sidelined = False
            self._dispatch()

        if not target.sidelined:
            target.sidelined = True
            asyncio.get_running_loop().call_later(_SIDELINED_FOR, restore)

    def could_not_reach(self, target: Target, deadline: float) -> None:
        """Raises OverloadedError past the deadline, lest silent replicas take turns for ever."""
        target.tally.meter.errors += 1
        self.sideline(target)
        if asyncio.get_running_loop().time() >= deadline:
            raise OverloadedError("no replica could be reached in time")

    def report(self) -> tuple[ServiceTraffic, list[str]]:
        """Its traffic since the last call, and the attempts that it may still use."""
        meters = {attempt: target.tally.take() for attempt, target in self._known.items()}
        routed = self._routed
        self._known = {a: t for a, t in self._known.items() if t in routed or t.tally.in_flight}
        waiting, tally = len(self._waiters), self.tally
        traffic = ServiceTraffic(
            self.route.service, tally.take(), meters, waiting, tally.in_flight, self.fault
        )
        return traffic, list(self._known)

    def _is_open(self, target: Target) -> bool:
        return target.tally.in_flight < self.route.concurrency and not target.sidelined

    def _take_turn(self) -> Target | None:
        best, least, clock = None, 0.0, self._clock
        for target in filter(self._is_open, self._targets):
            stride = target.stride
            target.turn = max(target.turn, clock - _MOST_TURNS_BEHIND * stride)
            score = target.turn + _TURNS_FOR_A_REQUEST * target.tally.in_flight * stride
            if best is None or score < least:
                best, least = target, score
        if best:
            self._clock = max(clock, best.turn)
            best.turn += best.stride
            best.tally.step(1)
        return best

    def _dispatch(self) -> None:
        waiters, passed_over = self._waiters, []
        while waiters and any(map(self._is_open, self._targets)):
            waiter, key = waiters.popleft()
            if waiter.done():
                continue
            if target := self.try_acquire(key):
                waiter.set_result(target)
            else:
                passed_over.append((waiter, key))  # Its own replica is busy.
        waiters.extendleft(reversed(passed_over))
