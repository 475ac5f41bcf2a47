"""How well a service met its load."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import ceil

from tidecell.messages.events import Gauge


@dataclass(slots=True)
class ServiceTotals:
    """`least_replica_hours` is what hindsight would have needed, with no warm-up."""

    replica_hours: float
    least_replica_hours: float
    most_replicas: int
    unserved: float | None  # The share of the load beyond its ready replicas' capacity.


def serving_totals(gauges: Sequence[Gauge], start: float, end: float) -> ServiceTotals:
    held = least = demand = missed = 0.0
    most = 0
    for gauge, seconds in durations(gauges, start, end):
        held += (gauge.running or 0) * seconds
        most = max(most, gauge.running or 0)
        if gauge.load and gauge.capacity and gauge.ready is not None:
            least += replicas_needed(gauge) * seconds
            demand += gauge.load * seconds
            missed += max(0.0, gauge.load - gauge.ready * gauge.capacity) * seconds
    unserved = round(missed / demand, 8) if demand else None
    return ServiceTotals(round(held / 3600, 3), round(least / 3600, 3), most, unserved)


def durations(gauges: Sequence[Gauge], start: float, end: float) -> Iterator[tuple[Gauge, float]]:
    """Each gauge that held between the two times, with the seconds that it did."""
    for position, gauge in enumerate(gauges):
        until = gauges[position + 1].time if position + 1 < len(gauges) else end
        if (seconds := min(until, end) - max(gauge.time, start)) > 0:
            yield gauge, seconds


def replicas_needed(gauge: Gauge) -> int:
    return ceil(round((gauge.load or 0.0) / (gauge.capacity or 1.0), 9))
