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
        "median": [each.p50 and each.p50 / length for _, each in week.trend],
        "95th percentile": [each.p95 and each.p95 / length for _, each in week.trend],
    }
    idle = {
        label: 100 * spare / (getattr(sla.allocated, label.lower()) or 1)
        for label in ("GPU", "CPU", "memory")
        if (spare := getattr(week.idle, label.lower()))
    }
    costs = {"cost": [float(app.own) for app in apps]}
    days, weeks = [_label(day.start) for day in week.days], [_label(at) for at, _ in week.trend]
    waste = bar_chart(list(idle), {"unused": list(idle.values())}, "% of what was held")
    return {
        "use": bar_chart(days, use, "GPU-hours") | {"stacked": True},
        "waste": waste | {"top": 100},
        "waits": bar_chart(weeks, waits, unit),
        "cost": bar_chart([app.tenant for app in apps], costs, week.bill.currency),
    }


def _label(day: float) -> str:
    return time.strftime("%b %d", time.gmtime(day))
