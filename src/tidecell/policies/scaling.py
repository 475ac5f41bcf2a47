"""How many replicas a service's load, latency and forecast call for."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from math import ceil, inf
from statistics import fmean, median
from typing import TYPE_CHECKING

from tidecell.messages.forecasts import ForecastState
from tidecell.messages.inputs import Sampled
from tidecell.messages.reasons import Facts, Reason
from tidecell.policies.sizing import Terms
from tidecell.policies.strain import Strain, without_hot_replica
from tidecell.specs import Service
from tidecell.specs.quantities import plural
from tidecell.specs.times.local_time import LocalTime

if TYPE_CHECKING:
    from tidecell.policies.headroom import Planner

PERIOD = 60.0  # Samples that come faster are pooled for the forecast.

_LEAST_LEAD = 10.0
_LEAST_SILENCE = 30.0
_NEGLIGIBLE = 0.05  # Of a replica's capacity. An idle service is not woken for less.


@dataclass(slots=True)
class _Wish:
    since: float
    until: float
    replicas: int
    code: str
    load: float


@dataclass(slots=True)
class Standing:
    """What a service has when a sample comes."""

    size: int
    ready: int
    speed: float  # The mean over its replicas' nodes.
    start_time: float
    epoch: float = 0.0  # The Unix time of time 0.


class Autoscaler:
    """It grows at once, and keeps each size for `shrink_after` once the need has passed."""

    def __init__(self, state: ForecastState | None = None) -> None:
        self.planner = planner_class()(state) if state else None
        self.capacity: float | None = None  # Of one replica, as last worked out.
        self._strain = Strain()
        self._wishes: list[_Wish] = []
        self._present: _Wish | None = None
        self._expected: deque[tuple[float, float]] = deque()
        self._hosts: list[tuple[int, float]] = []  # Counts of them, and until when each is kept.
        self._pooled: list[float] = []
        self._planned_at = self._sampled_at = -inf
        self._gaps: deque[float] = deque(maxlen=5)

    def observe(
        self, now: float, sample: Sampled, service: Service, has: Standing
    ) -> Reason | None:
        """Take in a sample. Returns why it will not act on it, if something is amiss."""
        if sample.load is None:
            return None
        linger, declared = service.shrink_after, service.load_for_one()
        # A faster node has no more places for sessions.
        declared = declared and declared * (1.0 if service.scales_on_sessions else has.speed)
        spare = service.sessions.spare if service.sessions and service.scales_on_sessions else 0
        if self.silent_from() <= now:
            self._wishes.append(_Wish(now, now + linger, has.size, "steady", 0.0))
        if -inf < self._sampled_at < now:
            self._gaps.append(now - self._sampled_at)
        self._sampled_at = now
        load, note = without_hot_replica(sample, declared)
        note = self._strain.observe(now, sample, service, declared, has.size, has.ready) or note
        self.capacity = self._strain.capacity(now, declared)
        replicas = _enough(load, self.capacity) + spare if self.capacity else has.size
        if self._strain.is_slow:
            replicas = max(replicas, has.size)
        if self._present:
            self._present.until = now + linger
        code = "load" if self.capacity == declared else "latency"
        self._present = _Wish(now, inf, replicas, code, load)
        self._wishes.append(self._present)
        if self.capacity and service.forecast:
            terms = _terms_of(service, self.capacity, has.start_time, has.epoch)
            self._look_ahead(now, load, terms, spare)
        return note

    def size(self, now: float, service: Service) -> tuple[int, Reason] | None:
        """None while samples are missing, since it then holds still."""
        if self.silent_from() <= now:
            return None
        self._wishes = [wish for wish in self._wishes if wish.until > now]
        wish = max((w for w in self._wishes if w.since <= now), key=lambda w: (w.replicas, w.since))
        low, high = service.replicas
        unit = " requests a second" if service.scale_on == "requests" else f" {service.scale_on}"
        load = f"{round(wish.load, 2):,.10g}{unit}"
        message = {
            "load": f"its load is {load}",
            "latency": f"its load is {load}, and more on each replica has made it slow",
            "forecast": f"its forecast, with headroom, is {load}",
            "steady": "its metrics have only just come",
        }[wish.code]
        message += f", which calls for {wish.replicas:,}" if wish.replicas > high else ""
        facts: Facts = {"load": wish.load, "needs": wish.replicas}
        return min(high, max(low, wish.replicas)), Reason(wish.code, message, facts)

    def size_with_spares(self, now: float, service: Service, hosts: int) -> tuple[int, Reason]:
        """The least size, given the replicas that have sessions. It waits for no sample."""
        assert service.sessions
        earlier = self._hosts if now < self.silent_from() else []
        self._hosts = [(most, until) for most, until in earlier if most > hosts and until > now]
        self._hosts.append((hosts, now + service.shrink_after))
        hosts, spare = self._hosts[0][0], service.sessions.spare
        message = f"its sessions take {plural(hosts, 'replica')}, and it keeps {spare:,} spare"
        reason = Reason("sessions", message, {"needs": hosts + spare})
        return min(service.replicas.high, hosts + spare), reason

    def silent_from(self) -> float:
        """When its metrics count as missing, unless another sample comes."""
        return self._sampled_at + max(_LEAST_SILENCE, 3 * median(self._gaps or [0.0]))

    def has_fallen_silent(self, now: float) -> bool:
        return bool(self._gaps) and self.silent_from() <= now

    def next_change(self, now: float, size: int) -> float:
        """When `size` could change with no new sample."""
        if self.silent_from() <= now:
            return inf
        rises = (wish.since for wish in self._wishes if wish.replicas > size)
        falls = (wish.until for wish in self._wishes if wish.replicas >= size)
        return min((t for t in (*rises, *falls, self.silent_from()) if t > now), default=inf)

    def expected(self, now: float) -> float | None:
        """The load that was forecast for now."""
        while len(self._expected) > 1 and self._expected[1][0] <= now + 1:
            self._expected.popleft()
        return self._expected[0][1] if self._expected and self._expected[0][0] <= now + 1 else None

    def _look_ahead(self, now: float, load: float, terms: Terms, spare: int) -> None:
        self._pooled.append(load)
        if now - self._planned_at < PERIOD - 1:
            return
        self.planner = self.planner or planner_class().new(terms.capacity)
        cover = self.planner.observe(now, fmean(self._pooled), terms)
        idle = not any(self._pooled) and cover.expected < _NEGLIGIBLE * terms.capacity
        self._pooled, self._planned_at = [], now
        self._expected.append((cover.time, cover.expected))
        if not idle:
            replicas, until = _enough(cover.load, terms.capacity), cover.until + terms.linger
            self._wishes.append(
                _Wish(cover.time - terms.lead, until, replicas + spare, "forecast", cover.load)
            )


def planner_class() -> "type[Planner]":
    """It needs numpy, which is slow to import, and many clusters have no service to forecast."""
    from tidecell.policies.headroom import Planner

    return Planner


def prepare_to_forecast(service: Service) -> None:
    """Import now what its first sample will need. By then, its users would have to wait for it."""
    if service.forecast and (service.scales_itself or service.load_for_one()):
        planner_class()


def _terms_of(
    service: Service, capacity: float, start_time: float = 0.0, epoch: float = 0.0
) -> Terms:
    lead = max(service.warmup, start_time, _LEAST_LEAD)
    return Terms(
        capacity,
        lead,
        service.shrink_after,
        service.slo.unserved,
        LocalTime(service.timezone, epoch),
    )


def learn_from(history: Iterable[tuple[float, float]], service: Service) -> ForecastState | None:
    """What a service would have learned from these times and loads, had it been running."""
    capacity = service.load_for_one()
    if not capacity:
        return None
    planner, terms, last = planner_class().new(capacity), _terms_of(service, capacity), -inf
    for time, load in history:
        if time - last >= PERIOD - 1:
            planner.observe(time, load, terms)
            last = time
    return planner.state()


def _enough(load: float, capacity: float) -> int:
    return ceil(round(load / capacity, 9))
