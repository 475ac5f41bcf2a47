"""Figures against the time of day, for the console. Times are Unix times until it draws them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tidecell.messages.events import Gauge
from tidecell.reports.charts import COLOURS, Figure, figure_of

_BLUE, _ORANGE, _GREEN, _PINK, _SKY, _RED, _ = COLOURS
# For each line: the field of a gauge, its pane, its colour and its dash.
_LINES = {
    "load": ("load", "y", _BLUE, "solid"),
    "forecast": ("forecast", "y", _ORANGE, "dot"),
    "ready": ("ready", "y2", _GREEN, "solid"),
    "wanted": ("wanted", "y2", _SKY, "dot"),
    "p99": ("p99", "y3", _PINK, "solid"),
}
_MARKS = {"interference": ("triangle-up", _RED), "rollout": ("diamond", _BLUE)}


class Booking(NamedTuple):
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
    times, traces = [*(max(start, gauge.time) for gauge in gauges), end], []
    for name, (field, pane, colour, dash) in _LINES.items():
        values = [getattr(gauge, field) for gauge in gauges]
        values = [v and round(v * (1000 if field == "p99" else 1), 2) for v in values]
        if any(value is not None for value in values):
            traces.append(_line(name, times, [*values, values[-1]], colour, dash) | {"yaxis": pane})
    if objective:
        line = _line("p99 objective", [times[0], end], [objective * 1000] * 2, _RED, "dash")
        traces.append(line | {"yaxis": "y3"})
    for kind, (symbol, colour) in _MARKS.items():
        if own := [(time, words) for time, its, words in marks if its == kind and time >= start]:
            at, texts = zip(*own, strict=True)
            marker = {"symbol": symbol, "size": 11, "color": colour}
            points = {"x": at, "y": [0] * len(at), "text": texts, "yaxis": "y2", "marker": marker}
            traces.append(points | {"name": kind, "mode": "markers", "hoverinfo": "text"})
    figure = figure_of(traces, {"type": "date", "anchor": "y3", "range": [times[0], end]}, {})
    layout = figure["layout"]
    panes = (("", f"load ({signal})", 0.68), ("2", "replicas", 0.34), ("3", "p99 (ms)", 0.0))
    shared = layout["yaxis"]
    for number, title, bottom in panes:
        layout[f"yaxis{number}"] = shared | {
            "title": {"text": title},
            "domain": [bottom, bottom + 0.29],
        }
    return figure


def bookings_timeline(
    bookings: Sequence[Booking], capacity: Mapping[str, float], start: float, end: float
) -> Figure:
    """Of a service's bookings at one time, only the largest counts."""
    if not bookings:
        return figure_of([], {}, {})
    edges = sorted({start, *(max(start, t) for each in bookings for t in (each.start, each.end))})
    end = min(end, edges[-1] + (edges[-1] - start) / 8)
    times = [*(time for time in edges if time < end), end]

    def needed(time: float, with_proposed: bool) -> float:
        held = (b for b in bookings if b.start <= time < b.end and (with_proposed or b.is_approved))
        return sum({b.service: b.gpus for b in sorted(held, key=lambda b: b.gpus)}.values())

    booked = _line("booked", times, [needed(time, False) for time in times], _BLUE, "solid")
    traces = [booked | {"fill": "tozeroy"}]
    if not all(each.is_approved for each in bookings):
        wished = [needed(time, True) for time in times]
        traces.append(_line("if all were approved", times, wished, _ORANGE, "dot"))
    traces += [
        _line(name, [start, end], [gpus] * 2, _RED, "dash") for name, gpus in capacity.items()
    ]
    return figure_of(traces, {"type": "date", "range": [start, end]}, {"title": {"text": "GPUs"}})


def _line(
    name: str, times: Sequence[float], values: Sequence[float | None], colour: str, dash: str
) -> Figure:
    line = {"shape": "hv", "color": colour, "dash": dash, "width": 2}
    return {"name": name, "x": times, "y": values, "mode": "lines", "line": line}
