"""Making one sample of a service from the gateway's reports, its own metrics and its node."""

import asyncio
import time
from collections import Counter
from dataclasses import dataclass, field
from statistics import fmean

from tidecell.messages import latencies
from tidecell.messages.inputs import ReplicaSample, Sampled
from tidecell.messages.signals import NodeSignals
from tidecell.messages.status import MemberStatus, ServiceStatus
from tidecell.messages.traffic import (
    BUCKETS_IN_A_DOUBLING,
    Histogram,
    Latencies,
    Meter,
    ServiceTraffic,
)
from tidecell.server.services.scraping import Reading, UnreadableError, between, read_page
from tidecell.specs.services import BUILT_IN_SIGNALS

_SHORTEST_WINDOW = 0.5  # One request in a shorter one is no rate.
_A_LITTLE = 1e-3  # Enough load to wake a service that has no replica.


@dataclass(slots=True)
class _Traffic:
    seconds: float = 0.0
    total: Meter = field(default_factory=Meter)
    replicas: dict[str, Meter] = field(default_factory=dict)
    waiting: int = 0
    in_flight: int = 0


class Sampler:
    """Collects each service's figures between two samples."""

    def __init__(self) -> None:
        self._traffic: _Traffic | None = None
        self._pages: dict[str, Reading] = {}
        self._pooled: Histogram = {}  # The latencies that no sample has told of yet.
        self._pooled_since = 0.0
        self.turned_away = 0  # The sessions that found no place since the last sample.

    def add(self, report: ServiceTraffic, seconds: float) -> None:
        traffic = self._traffic = self._traffic or _Traffic()
        traffic.seconds += seconds
        traffic.waiting, traffic.in_flight = report.waiting, report.in_flight
        _add(traffic.total, report.total)
        for attempt, meter in report.replicas.items():
            _add(traffic.replicas.setdefault(attempt, Meter()), meter)

    async def sample(
        self, status: ServiceStatus, nodes: list[NodeSignals], patience: float
    ) -> Sampled | None:
        """None if nothing at all was measured."""
        service, traffic, self._traffic = status.service, self._traffic, None
        ready = {each.attempt: each for each in status.members if each.weight and each.attempt}
        replicas = {attempt: ReplicaSample(attempt) for attempt in ready}
        sample = Sampled(status.record.id, None)
        histogram = _histogram(traffic.total.latencies) if traffic else {}
        if traffic:
            _take_traffic(sample, replicas, traffic, service.scale_on)
        if service.metrics:
            own = await self._take_metrics(sample, replicas, status, ready, patience)
            histogram = own if service.metrics.latency else histogram
        sample.p95, sample.p99 = self._tail_with(histogram)
        for replica in replicas.values():
            replica.p95, replica.p99 = _tail(replica.latencies)
        if service.scale_on in ("cpu", "gpu"):
            measure = _cpu_loads if service.scale_on == "cpu" else _gpu_loads
            sample.load = _total(replicas, measure(ready, nodes))
        if traffic and traffic.waiting:
            sample.load = max(sample.load or 0.0, _A_LITTLE)
        if service.scales_on_sessions:
            # Matchmakers ask again and again, so their refusals may at most double the load.
            held = sum(each.sessions for each in status.members)
            sample.load, self.turned_away = held + min(self.turned_away, max(1, held)), 0
        sample.replicas = tuple(replicas.values())
        is_measured = traffic or (sample.load, sample.p99) != (None, None) or histogram
        return sample if is_measured or sample.fault else None

    def _tail_with(self, histogram: Histogram) -> tuple[float | None, float | None]:
        """A quiet service's requests are pooled until they are enough, and each counts once."""
        now = time.monotonic()
        if not self._pooled:
            self._pooled_since = now
        latencies.add(self._pooled, histogram)
        is_overdue = now - self._pooled_since >= latencies.LONGEST_POOLED
        tail = _tail(self._pooled, 1 if is_overdue else latencies.FEWEST_FOR_A_TAIL)
        if tail != (None, None):
            self._pooled = {}
        return tail

    async def _take_metrics(
        self,
        sample: Sampled,
        replicas: dict[str, ReplicaSample],
        status: ServiceStatus,
        ready: dict[str, MemberStatus],
        patience: float,
    ) -> Histogram:
        """Returns the latencies of all its pages."""
        service, metrics = status.service, status.service.metrics
        assert metrics
        urls = {attempt: f"http://{each.address}{metrics.url}" for attempt, each in ready.items()}
        urls = urls if metrics.url.startswith("/") else {"": metrics.url}

        async def read(url: str) -> Reading | None:
            try:
                return await read_page(url, service, patience)
            except UnreadableError as error:
                sample.fault = f"its page of metrics cannot be read: {error}"
                return None

        readings = await asyncio.gather(*map(read, urls.values()))
        pages = {attempt: page for attempt, page in zip(urls, readings, strict=True) if page}
        scraped = {a: between(self._pages.get(a), page, service) for a, page in pages.items()}
        self._pages = pages
        counts = metrics.requests or metrics.latency
        if service.scale_on not in BUILT_IN_SIGNALS or (service.scale_on == "requests" and counts):
            loads = {a: each.load for a, each in scraped.items() if each.load is not None}
            sample.load = loads.get("") if "" in urls else _total(replicas, loads)
        merged: Histogram = {}
        for attempt, each in scraped.items():
            latencies.add(merged, each.latencies)
            if counts and (replica := replicas.get(attempt)):
                replica.requests, replica.errors = each.requests, each.errors
                if metrics.latency:
                    replica.latencies = each.latencies
        return merged


def _cpu_loads(ready: dict[str, MemberStatus], nodes: list[NodeSignals]) -> dict[str, float]:
    own = (each for node in nodes for each in node.replicas if each.attempt in ready)
    return {each.attempt: each.cpu for each in own if each.cpu is not None}


def _gpu_loads(ready: dict[str, MemberStatus], nodes: list[NodeSignals]) -> dict[str, float]:
    busy = {
        (n.node, each.gpu): each.busy for n in nodes for each in n.gpus if each.busy is not None
    }
    cards = {a: [(each.node or "", gpu) for gpu in each.gpus] for a, each in ready.items()}
    sharers = Counter(card for own in cards.values() for card in own)
    known = {a: own for a, own in cards.items() if own and all(card in busy for card in own)}
    return {a: sum(busy[card] / sharers[card] for card in own) for a, own in known.items()}


def _take_traffic(
    sample: Sampled, replicas: dict[str, ReplicaSample], traffic: _Traffic, signal: str
) -> None:
    seconds = max(traffic.seconds, _SHORTEST_WINDOW if traffic.waiting else 1e-3)

    def load(meter: Meter) -> float | None:
        if signal == "in_flight":
            # The two clocks differ by a hair, which must not make one request more than one.
            return round(meter.busy / seconds, 1) or meter.busy / seconds
        return meter.requests / seconds if signal == "requests" else None

    sample.load = load(traffic.total)
    if signal == "in_flight" and traffic.waiting:
        sample.load = max(sample.load or 0.0, traffic.in_flight)
    for attempt, replica in replicas.items():
        if meter := traffic.replicas.get(attempt):
            replica.load, replica.latencies = load(meter), _histogram(meter.latencies)
            replica.requests, replica.errors = meter.requests, meter.errors
            replica.in_flight = meter.busy / seconds


def _total(replicas: dict[str, ReplicaSample], loads: dict[str, float]) -> float | None:
    """A few replicas that say nothing are taken to be like the rest. More leave it unknown."""
    for attempt, replica in replicas.items():
        replica.load = loads.get(attempt)
    return fmean(loads.values()) * len(replicas) if 2 * len(loads) > len(replicas) else None


def _add(total: Meter, more: Meter) -> None:
    total.requests += more.requests
    total.errors += more.errors
    total.busy += more.busy
    for bucket, count in more.latencies.items():
        total.latencies[bucket] = total.latencies.get(bucket, 0) + count


def _histogram(counts: Latencies) -> Histogram:
    return {
        (2 ** ((bucket - 1) / BUCKETS_IN_A_DOUBLING), 2 ** (bucket / BUCKETS_IN_A_DOUBLING)): count
        for bucket, count in counts.items()
    }


def _tail(
    histogram: Histogram, fewest: int = latencies.FEWEST_FOR_A_TAIL
) -> tuple[float | None, float | None]:
    return latencies.quantile(histogram, 0.95, fewest), latencies.quantile(histogram, 0.99, fewest)
