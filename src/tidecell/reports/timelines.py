"""Figures against the time of day, for the console. Times are Unix times until it draws them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tidecell.messages.events import Gauge
from tidecell.reports.charts import COLOURS, Figure, figure_of, series_of

_BLUE, _ORANGE, _GREEN, _PINK, _SKY, _RED, _ = COLOURS
# For each line: the field of a gauge, its pane, its colour and its dash.
_LINES = {
    "load": ("load", 0, _BLUE, "solid"),
    "forecast": ("forecast", 0, _ORANGE, "dot"),
    "ready": ("ready", 1, _GREEN, "solid"),
    "wanted": ("wanted", 1, _SKY, "dot"),
    "p99": ("p99", 2, _PINK, "solid"),
}
# For each kind of mark: its symbol, its colour, and the dash of a line through all the panes.
_MARKS = {
    "interference": ("triangle", _RED, None),
    "rollout": ("diamond", _BLUE, "dot"),
    "rollback": ("cross", _RED, "solid"),
}


class Booking(NamedTuple):
    """The GPUs that an event books for one service."""

    service: int
    start: float
    end: float
    gpus: float
    is_approved: bool


def service_timeline(
    gauges: Sequence[Gauge],
    marks: Sequence[tuple[float, str, str]],
    start: float,
    end: float,
    signal: str,
    objective: float | None,
) -> Figure:
    """Three panes on one axis. A mark is a time, its kind and its words."""
    times, series = [*(max(start, gauge.time) for gauge in gauges), end], []
    span = times[0], end
    for name, (field, pane, colour, dash) in _LINES.items():
        values = [getattr(gauge, field) for gauge in gauges]
        values = [value and value * (1000 if field == "p99" else 1) for value in values]
        if any(value is not None for value in values):
            series.append(series_of("line", name, colour, times, values, dash=dash, pane=pane))
    if objective:
        level = [objective * 1000]
        series.append(series_of("line", "p99 objective", _RED, span, level, dash="dash", pane=2))
    for kind, (symbol, colour, across) in _MARKS.items():
        if own := [(time, words) for time, its, words in marks if its == kind and time >= start]:
            at, texts = zip(*own, strict=True)
            series.append(series_of(symbol, kind, colour, at, (), texts=texts, pane=1, dash=across))
    return figure_of(series, f"load ({signal})", "replicas", "p99 (ms)", dates=True, span=span)


def bookings_timeline(
    bookings: Sequence[Booking], capacity: Mapping[str, float], start: float, end: float
) -> Figure:
    """Of a service's bookings at one time, only the largest counts."""
    if not bookings:
        return figure_of([])
    edges = sorted({start, *(max(start, t) for each in bookings for t in (each.start, each.end))})
    end = min(end, edges[-1] + (edges[-1] - start) / 8)
    times = [*(time for time in edges if time < end), end]

    def needed(time: float, with_proposed: bool) -> float:
        held = (b for b in bookings if b.start <= time < b.end and (with_proposed or b.is_approved))
        return sum({b.service: b.gpus for b in sorted(held, key=lambda b: b.gpus)}.values())

    series = [series_of("area", "booked", _BLUE, times, [needed(time, False) for time in times])]
    if not all(each.is_approved for each in bookings):
        wished = [needed(time, True) for time in times]
        series.append(series_of("line", "if all were approved", _ORANGE, times, wished, dash="dot"))
    for name, gpus in capacity.items():
        series.append(series_of("line", name, _RED, (start, end), [gpus], dash="dash"))
    return figure_of(series, "GPUs", dates=True, span=(start, end))
