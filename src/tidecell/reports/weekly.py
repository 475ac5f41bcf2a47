"""A tenant's weekly report: one page that opens offline."""

import time

from tidecell.ledger.periods import DAY, day_of
from tidecell.ledger.weekly import Week
from tidecell.reports.charts import Figure, bar_chart, unit_for
from tidecell.reports.pages import render

_MOST_APPS = 20


def render_week(week: Week) -> str:
    days = day_of(week.sla.start), day_of(week.days[-1].start + DAY - 1)
    return render("weekly.html", _charts_of(week), week=week, days=days)


def _charts_of(week: Week) -> dict[str, Figure]:
    unit, length = unit_for(max(waits.p95 or 0 for _, waits in week.trend))
    apps = sorted((each for each in week.bill.tenants if each.own), key=lambda each: -each.own)
    apps, sla = apps[:_MOST_APPS], week.sla
    use = {"in seats": [d.seated for d in week.days], "on loan": [d.borrowed for d in week.days]}
    waits = {
        name: [
            None if (wait := getattr(each, key)) is None else wait / length
            for _, each in week.trend
        ]
        for name, key in (("median", "p50"), ("95th percentile", "p95"))
    }
    idle = {
        label: 100 * spare / (getattr(sla.allocated, label.lower()) or 1)
        for label in ("GPU", "CPU", "memory")
        if (spare := getattr(week.idle, label.lower()))
    }
    charts = {
        "use": bar_chart([_label(day.start) for day in week.days], use, "GPU-hours", stacked=True),
        "waste": bar_chart(list(idle), {"unused": list(idle.values())}, "% of what was held"),
        "waits": bar_chart([_label(at) for at, _ in week.trend], waits, unit),
        "cost": bar_chart(
            [app.tenant for app in apps],
            {"cost": [float(app.own) for app in apps]},
            week.bill.currency,
        ),
    }
    for name in ("waste", "cost"):
        charts[name]["layout"]["showlegend"] = False
    charts["waste"]["layout"]["yaxis"]["range"] = [0, 100]
    return charts


def _label(day: float) -> str:
    return time.strftime("%b %d", time.gmtime(day))
