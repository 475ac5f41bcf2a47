"""Figures in the form that plotly.js takes."""

from collections import Counter
from collections.abc import Mapping, Sequence
from math import ceil
from typing import Any

from tidecell.ledger import Eviction, Usage
from tidecell.ledger.figures import Totals
from tidecell.ledger.reviews import Review, span_shown
from tidecell.messages.events import Gauge
from tidecell.specs.quantities import plural

Figure = dict[str, Any]

# Okabe and Ito's palette, which people with colour blindness can tell apart; grey is for the rest.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#b8a800")
_REST, _GREY = "all others", "#8c8c8c"
_UNITS = (("days", 86400), ("hours", 3600), ("minutes", 60), ("seconds", 1))
_EVICTION_PERIODS = 60
_MAX_POINTS = 3000


def unit_for(seconds: float) -> tuple[str, int]:
    return next((unit for unit in _UNITS if seconds >= 3 * unit[1]), _UNITS[-1])


def usage_charts(usage: Usage, gpus: int) -> tuple[Figure, Figure]:
    """Seats and loans, on one scale and with one colour for each of the busiest tenants."""
    busy = Counter[str]()
    for series in (usage.seats, usage.loans):
        busy.update({tenant: round(sum(values) * 1000) for tenant, values in series.items()})
    colours = dict(zip((tenant for tenant, _ in busy.most_common()), COLOURS, strict=False))
    unit, length = unit_for(usage.times[-1] - usage.times[0])
    times = [round((time - usage.times[0]) / length, 3) for time in usage.times]

    def chart(series: dict[str, list[float]]) -> Figure:
        shown = {tenant: series[tenant] for tenant in colours if tenant in series}
        if rest := [values for tenant, values in series.items() if tenant not in colours]:
            shown[_REST] = [sum(values) for values in zip(*rest, strict=True)]
        traces = [
            {
                "name": tenant,
                "x": times,
                "y": [round(value, 2) for value in values],
                "stackgroup": "gpus",
                "mode": "lines",
                "line": {"width": 0, "shape": "hv", "color": colours.get(tenant, _GREY)},
                "fillcolor": colours.get(tenant, _GREY),
            }
            for tenant, values in shown.items()
        ]
        return figure_of(
            traces, {"title": {"text": unit}}, {"title": {"text": "GPUs"}, "range": [0, gpus]}
        )

    return chart(usage.seats), chart(usage.loans)


def wait_chart(groups: Mapping[str, Totals], title: str) -> Figure:
    unit, length = unit_for(max((totals.p95_wait or 0 for totals in groups.values()), default=0))
    waits = {
        "mean": [totals.mean_wait for totals in groups.values()],
        "95th percentile": [totals.p95_wait for totals in groups.values()],
    }
    scaled = {
        name: [None if wait is None else wait / length for wait in values]
        for name, values in waits.items()
    }
    figure = bar_chart(list(groups), scaled, unit, keep_empty=True)
    figure["layout"]["xaxis"]["title"] = {"text": title}
    return figure


def bar_chart(
    labels: Sequence[str],
    series: Mapping[str, Sequence[float | None]],
    unit: str,
    stacked: bool = False,
    keep_empty: bool = False,
) -> Figure:
    traces = [
        {
            "type": "bar",
            "name": name,
            "x": list(labels),
            "y": [None if value is None else round(value, 2) for value in values],
            "marker": {"color": colour},
        }
        for (name, values), colour in zip(series.items(), COLOURS, strict=False)
        if keep_empty or any(values)
    ]
    figure = figure_of(traces, {"type": "category"}, {"title": {"text": unit}})
    figure["layout"]["barmode"] = "stack" if stacked else "group"
    return figure


def eviction_chart(evictions: list[Eviction], start: float, end: float) -> Figure:
    unit, length = unit_for(end - start)
    period = max(end - start, 1) / _EVICTION_PERIODS
    counts: dict[str, Counter[int]] = {}
    for eviction in evictions:
        name = f"{'stopped' if eviction.stopped else 'shrunk'}: {eviction.cause.replace('_', ' ')}"
        position = min(int((eviction.time - start) / period), _EVICTION_PERIODS - 1)
        counts.setdefault(name, Counter())[position] += 1
    traces = [
        {
            "type": "bar",
            "name": name,
            "x": [round((position + 0.5) * period / length, 3) for position in found],
            "y": list(found.values()),
            "width": 0.9 * period / length,
            "marker": {"color": COLOURS[number % len(COLOURS)]},
        }
        for number, (name, found) in enumerate(sorted(counts.items()))
    ]
    x_axis = {"title": {"text": unit}, "range": [0, period * _EVICTION_PERIODS / length]}
    figure = figure_of(traces, x_axis, {"title": {"text": "jobs"}})
    figure["layout"]["barmode"] = "stack"
    return figure


def serving_chart(gauges: Sequence[Gauge], origin: float, end: float) -> Figure:
    """Load and forecast are drawn as the replicas that they need, so that all share one axis."""
    unit, length = unit_for(end - gauges[0].time if gauges else 0)
    # Of each stretch, the gauge with the most load, so that thinning hides no peak.
    stretch = ceil(len(gauges) / _MAX_POINTS) or 1
    groups = (gauges[first : first + stretch] for first in range(0, len(gauges), stretch))
    shown = [max(group, key=lambda gauge: gauge.load or 0.0) for group in groups]

    def need(load: float | None, gauge: Gauge) -> float | None:
        return None if load is None or not gauge.capacity else round(load / gauge.capacity, 2)

    series: dict[str, tuple[list[float | None], str]] = {
        "ready replicas": ([gauge.ready for gauge in shown], "solid"),
        "load": ([need(gauge.load, gauge) for gauge in shown], "solid"),
        "forecast": ([need(gauge.forecast, gauge) for gauge in shown], "dot"),
        "booked": ([gauge.booked or None for gauge in shown], "dash"),
    }
    times = [round((time - origin) / length, 4) for time in (*(g.time for g in shown), end)]
    traces = [
        {
            "name": name,
            "x": times,
            "y": [*values, values[-1]],
            "mode": "lines",
            "line": {
                "shape": "hv",
                "color": colour,
                "dash": dash,
                "width": 2 if stretch == 1 else 1,
            },
        }
        for (name, (values, dash)), colour in zip(series.items(), COLOURS, strict=False)
        if any(value is not None for value in values)
    ]
    return figure_of(traces, {"title": {"text": unit}}, {"title": {"text": "replicas"}})


def review_chart(review: Review, now: float) -> Figure:
    step = review.step
    end = min(now, span_shown(step)[1])
    unit, length = unit_for(end - review.gauges[0].time if review.gauges else 0)
    figure = serving_chart(review.gauges, step.start, end)
    evicted: dict[float, list[str]] = {}
    for each in review.evictions:
        verb = "stopped" if each.stopped else "shrunk"
        name = f"{each.tenant}/{each.name}" if each.tenant else each.name
        evicted.setdefault(each.time, []).append(f"{name} {verb}")
    if evicted:
        marks = {
            "name": "evictions",
            "x": [round((time - step.start) / length, 4) for time in evicted],
            "y": [0] * len(evicted),
            "text": [
                f"{plural(len(names), 'eviction')}: {', '.join(names[:3])}"
                for names in evicted.values()
            ],
            "hoverinfo": "text",
            "mode": "markers",
            "marker": {"symbol": "triangle-up", "size": 13, "color": COLOURS[5]},
        }
        figure["data"].append(marks)
    band = {"type": "rect", "x0": 0, "x1": (step.end - step.start) / length, "yref": "paper"}
    band |= {"y0": 0, "y1": 1, "fillcolor": "rgba(128,128,128,0.15)", "line": {"width": 0}}
    figure["layout"]["shapes"] = [band]
    figure["layout"]["xaxis"]["title"]["text"] = f"{unit} from the start; the event is shaded"
    return figure


def figure_of(traces: list[Figure], x_axis: Figure, y_axis: Figure) -> Figure:
    axis = {"gridcolor": "rgba(128,128,128,0.2)", "zeroline": False, "automargin": True}
    layout = {
        "xaxis": axis | {"showgrid": False} | x_axis,
        "yaxis": axis | {"rangemode": "tozero"} | y_axis,
        "paper_bgcolor": "rgba(0,0,0,0)",
        "plot_bgcolor": "rgba(0,0,0,0)",
        "margin": {"l": 56, "r": 8, "t": 8, "b": 40},
        "legend": {"orientation": "h", "y": 1.02, "yanchor": "bottom", "traceorder": "normal"},
        "showlegend": True,
        "hovermode": "x",
    }
    return {"data": traces, "layout": layout}
