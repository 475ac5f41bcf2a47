"""Reading a service's own Prometheus metrics as rates and latencies."""

import asyncio
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from math import isfinite

from prometheus_client.parser import text_string_to_metric_families

from tidecell.server.http_client import FAILURES, request
from tidecell.specs import Service

MAX_PAGE_BYTES = 4 * 2**20

Tail = tuple[float | None, float | None]  # The p95 and the p99.

_FEWEST_FOR_A_TAIL = 20
_STATUS_LABELS = ("code", "status", "status_code")


@dataclass(slots=True)
class Reading:
    """Each metric is summed over its labels. None is one that the page lacks."""

    time: float
    requests: float | None = None
    errors: float = 0.0
    named: float | None = None
    named_counts: bool = False
    buckets: Counter[float] = field(default_factory=Counter)  # By upper bound, cumulative.


@dataclass(slots=True)
class Scraped:
    """What happened between two readings."""

    load: float | None
    requests: float
    errors: float
    buckets: Counter[float]


async def read_page(url: str, service: Service, patience: float) -> Reading | None:
    with suppress(*FAILURES):
        async with asyncio.timeout(patience), request("GET", url) as answer:
            if answer.status >= 300:
                return None
            page = bytearray()
            async for chunk in answer.content.iter_any():
                page += chunk
                if len(page) > MAX_PAGE_BYTES:
                    return None
        return parse_page(page.decode(), service, time.monotonic())
    return None


def parse_page(text: str, service: Service, now: float) -> Reading:
    assert service.metrics
    latency, reading = service.metrics.latency, Reading(now)
    requests = service.metrics.requests or (latency and f"{latency}_count")
    # The parser is slow, and most of a page is about other things.
    names = [name.removesuffix("_total") for name in (latency, requests, service.scale_on) if name]
    lines = (line for line in text.splitlines() if any(name in line for name in names))
    for family in text_string_to_metric_families("\n".join(lines)):
        for name, labels, value, *_ in family.samples:
            if not isfinite(value):
                continue
            if requests and name in (requests, f"{requests}_total"):
                reading.requests = (reading.requests or 0.0) + value
                failed = any(labels.get(label, "").startswith("5") for label in _STATUS_LABELS)
                reading.errors += value * failed
            if name in (service.scale_on, f"{service.scale_on}_total"):
                reading.named = (reading.named or 0.0) + value
                reading.named_counts = family.type == "counter"
            if name == f"{latency}_bucket" and "le" in labels:
                reading.buckets[float(labels["le"])] += round(value)
    return reading


def between(before: Reading | None, after: Reading, service: Service) -> Scraped:
    def rise(old: float | None, new: float | None) -> float | None:
        # A counter that fell was reset, so how far it rose is not known.
        return new - old if old is not None and new is not None and new >= old else None

    before = before or Reading(after.time - 1)
    requests, seconds = rise(before.requests, after.requests), after.time - before.time
    if service.scale_on != "requests" and not after.named_counts:
        load = None if after.named is None else max(0.0, after.named)
    else:
        count = requests if service.scale_on == "requests" else rise(before.named, after.named)
        load = None if count is None else count / seconds
    if requests is None:
        return Scraped(load, 0.0, 0.0, Counter())
    buckets = Counter({le: count - before.buckets[le] for le, count in after.buckets.items()})
    return Scraped(load, requests, max(0.0, after.errors - before.errors), buckets)


def tail_of(buckets: Counter[float]) -> Tail:
    return _quantile(buckets, 0.95), _quantile(buckets, 0.99)


def _quantile(buckets: Counter[float], part: float) -> float | None:
    """From cumulative buckets, taking latencies to be spread evenly in each, as Prometheus does."""
    total = max(buckets.values(), default=0)
    lower, below = 0.0, 0
    for upper, count in sorted(buckets.items()) if total >= _FEWEST_FOR_A_TAIL else ():
        if count >= part * total:
            share = (part * total - below) / (count - below)
            return lower + (upper - lower) * share if isfinite(upper) else lower
        lower, below = upper, count
    return None
