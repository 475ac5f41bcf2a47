"""Reading a service's own Prometheus metrics as rates and latencies."""

import asyncio
import time
from collections import Counter
from dataclasses import dataclass, field
from itertools import pairwise
from math import isfinite

from prometheus_client.parser import text_string_to_metric_families
from yarl import URL

from tidecell.messages.traffic import Histogram
from tidecell.server.http_client import FAILURES, request
from tidecell.specs import Service
from tidecell.specs.quantities import format_seconds, format_size

MAX_PAGE_BYTES = 4 * 2**20

_MAX_REDIRECTS = 3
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
    latencies: Histogram


class UnreadableError(Exception):
    """Why a page of metrics could not be read."""


async def read_page(url: str, service: Service, patience: float) -> Reading:
    try:
        async with asyncio.timeout(patience):
            page = await _fetch(URL(url, encoded=True))
    except TimeoutError:
        raise UnreadableError(f"it gave no answer in {format_seconds(patience)}") from None
    except FAILURES:
        raise UnreadableError("the connection failed") from None
    try:
        return parse_page(page.decode(), service, time.monotonic())
    except ValueError:
        raise UnreadableError("it is not in Prometheus's text format") from None


async def _fetch(url: URL) -> bytearray:
    """A redirect may not leave the origin, or a replica could send the server anywhere."""
    for _ in range(_MAX_REDIRECTS + 1):
        async with request("GET", str(url)) as answer:
            if 300 <= answer.status < 400 and "Location" in answer.headers:
                origin, url = url.origin(), url.join(URL(answer.headers["Location"], encoded=True))
                if url.origin() != origin:
                    raise UnreadableError("it redirects to another address")
                continue
            if answer.status >= 300:
                raise UnreadableError(f"it answers with status {answer.status}")
            page = bytearray()
            async for chunk in answer.content.iter_any():
                page += chunk
                if len(page) > MAX_PAGE_BYTES:
                    raise UnreadableError(f"it is larger than {format_size(MAX_PAGE_BYTES)}")
            return page
    raise UnreadableError("it keeps redirecting")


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
        return Scraped(load, 0.0, 0.0, {})
    risen = [(le, count - before.buckets[le]) for le, count in sorted(after.buckets.items())]
    latencies: Histogram = {
        (lower, upper): count - below
        for (lower, below), (upper, count) in pairwise([(0.0, 0), *risen])
        if count > below
    }
    return Scraped(load, requests, max(0.0, after.errors - before.errors), latencies)
