"""Histograms of latency. Unlike quantiles they add up, over replicas and over time."""

from collections.abc import Mapping
from math import isfinite

from tidecell.messages.traffic import Histogram

FEWEST_FOR_A_TAIL = 20
LONGEST_POOLED = 60.0  # Then the few requests that there are give the tail.


def add(total: Histogram, more: Mapping[tuple[float, float], float]) -> None:
    for bucket, count in more.items():
        total[bucket] = total.get(bucket, 0.0) + count


def quantile(histogram: Histogram, part: float, fewest: int = FEWEST_FOR_A_TAIL) -> float | None:
    """Latencies are taken to be spread evenly in each bucket, as Prometheus does."""
    total = sum(histogram.values())
    left = part * total
    for (lower, upper), count in sorted(histogram.items()) if total >= fewest else ():
        if count >= left and count:
            return lower + (upper - lower) * left / count if isfinite(upper) else lower
        left -= count
    return None


def count_over(histogram: Histogram, seconds: float) -> float:
    return sum(
        count if lower >= seconds else count * (upper - seconds) / (upper - lower)
        for (lower, upper), count in histogram.items()
        if lower >= seconds or (seconds < upper and isfinite(upper))
    )
