"""Figures, in the form that `static/charts.js` draws in reports and in the console."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import cycle
from math import ceil
from pathlib import Path
from typing import Any

from tidecell.ledger import Eviction, Usage
from tidecell.ledger.figures import Totals
from tidecell.ledger.reviews import Review, span_shown
from tidecell.messages.events import Gauge
from tidecell.specs.quantities import plural

Figure = dict[str, Any]
Values = Sequence[float | None]

ASSETS = {path.name: path for path in Path(__file__).with_name("static").iterdir()}
# Okabe and Ito's palette, which people with colour blindness can tell apart; grey is for the rest.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#b8a800")
_REST, _GREY = "all others", "#8c8c8c"
_UNITS = (("days", 86400), ("hours", 3600), ("minutes", 60), ("seconds", 1))
_EVICTION_PERIODS = 60
_MAX_POINTS = 3000


def figure_of(series: list[Figure], *panes: str, **options: object) -> Figure:
    """Each pane is the title of a y axis, and all share the x axis.

    The x axis may have an `x_title`, a `span` and a shaded `band`. Its values are Unix times if
    `dates` is true, and indexes if there are `labels`. Series may be `stacked`, and the y axis
    reaches at least to `top`.
    """
    return {"series": series, "panes": panes, "x_title": "", "labels": [], "top": 0} | options


def series_of(kind: str, name: str, colour: str, x: Values, y: Values, **style: object) -> Figure:
    """A `line` or an `area` in steps, a `bar` for each x, or a mark at each.

    It may have a `pane`. A line may have a `dash`. Marks are a `triangle`, a `diamond` or a
    `cross`, and have `texts` in place of y. With a `dash`, each has a line through all the panes.
    """
    rounded = [value and round(value, 2) for value in y]
    return {"kind": kind, "name": name, "colour": colour, "x": x, "y": rounded} | style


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
        areas = [series_of("area", n, colours.get(n, _GREY), times, y) for n, y in shown.items()]
        return figure_of(areas, "GPUs", x_title=unit, stacked=True, top=gpus)

    return chart(usage.seats), chart(usage.loans)


def wait_chart(groups: Mapping[str, Totals], title: str) -> Figure:
    unit, length = unit_for(max((totals.p95_wait or 0 for totals in groups.values()), default=0))
    waits = {
        "mean": [each.mean_wait and each.mean_wait / length for each in groups.values()],
        "95th percentile": [each.p95_wait and each.p95_wait / length for each in groups.values()],
    }
    return bar_chart(list(groups), waits, unit, keep_empty=True) | {"x_title": title}


def bar_chart(
    labels: Sequence[str], series: Mapping[str, Values], unit: str, keep_empty: bool = False
) -> Figure:
    bars = [
        series_of("bar", name, colour, list(range(len(labels))), values)
        for (name, values), colour in zip(series.items(), COLOURS, strict=False)
        if keep_empty or any(values)
    ]
    return figure_of(bars, unit, labels=labels, span=(-0.5, len(labels) - 0.5))


def eviction_chart(evictions: list[Eviction], start: float, end: float) -> Figure:
    unit, length = unit_for(end - start)
    period = max(end - start, 1) / _EVICTION_PERIODS
    counts: dict[str, list[int]] = {}
    for eviction in evictions:
        name = f"{'stopped' if eviction.stopped else 'shrunk'}: {eviction.cause.replace('_', ' ')}"
        position = min(int((eviction.time - start) / period), _EVICTION_PERIODS - 1)
        counts.setdefault(name, [0] * _EVICTION_PERIODS)[position] += 1
    times = [round((position + 0.5) * period / length, 3) for position in range(_EVICTION_PERIODS)]
    coloured = zip(sorted(counts), cycle(COLOURS))
    bars = [series_of("bar", name, colour, times, counts[name]) for name, colour in coloured]
    span = 0, period * _EVICTION_PERIODS / length
    return figure_of(bars, "jobs", x_title=unit, span=span, stacked=True)


def serving_chart(gauges: Sequence[Gauge], origin: float, end: float) -> Figure:
    """Load and forecast are drawn as the replicas that they need, so that all share one axis."""
    unit, length = unit_for(end - gauges[0].time if gauges else 0)
    # Of each stretch, the gauge with the most load, so that thinning hides no peak.
    stretch = ceil(len(gauges) / _MAX_POINTS) or 1
    groups = (gauges[first : first + stretch] for first in range(0, len(gauges), stretch))
    shown = [max(group, key=lambda gauge: gauge.load or 0.0) for group in groups]

    def need(load: float | None, gauge: Gauge) -> float | None:
        return None if load is None or not gauge.capacity else load / gauge.capacity

    series: dict[str, tuple[Values, str]] = {
        "ready replicas": ([gauge.ready for gauge in shown], "solid"),
        "load": ([need(gauge.load, gauge) for gauge in shown], "solid"),
        "forecast": ([need(gauge.forecast, gauge) for gauge in shown], "dot"),
        "booked": ([gauge.booked or None for gauge in shown], "dash"),
    }
    times = [round((time - origin) / length, 4) for time in (*(g.time for g in shown), end)]
    lines = [
        series_of("line", name, colour, times, values, dash=dash)
        for (name, (values, dash)), colour in zip(series.items(), COLOURS, strict=False)
        if any(value is not None for value in values)
    ]
    return figure_of(lines, "replicas", x_title=unit)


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
        times = [round((time - step.start) / length, 4) for time in evicted]
        texts = [f"{plural(len(e), 'eviction')}: {', '.join(e[:3])}" for e in evicted.values()]
        marks = series_of("triangle", "evictions", COLOURS[5], times, (), texts=texts)
        figure["series"].append(marks)
    title = f"{unit} from the start; the event is shaded"
    return figure | {"x_title": title, "band": (0, (step.end - step.start) / length)}
