"""A simulation's report: one page that opens offline."""

from collections.abc import Iterable, Sequence
from math import ceil

from tidecell.ledger import Ledger, usage_over_time
from tidecell.ledger.figures import JobFigures, Summary, totals_by
from tidecell.ledger.reviews import Review
from tidecell.reports.charts import eviction_chart, serving_chart, usage_charts, wait_chart
from tidecell.reports.pages import render, review_charts

_PERIODS = 400
_MAX_LISTED = 50
_MAX_REVIEWS = 6


def render_report(
    summary: Summary,
    jobs: Sequence[JobFigures],
    ledger: Ledger,
    services: Iterable[int],
    reviews: Sequence[Review],
) -> str:
    usage = usage_over_time(ledger, summary.start, summary.end, _PERIODS)
    seats, loans = usage_charts(usage, summary.gpus)
    sizes = sorted(totals_by(jobs, _size_class).items())
    charts = {
        "seats": seats,
        "loans": loans,
        "tenant-waits": wait_chart(summary.tenants, "tenant"),
        "size-waits": wait_chart({_size_label(size): t for size, t in sizes}, "GPUs in the job"),
        "evictions": eviction_chart(ledger.evictions, summary.start, summary.end),
    }
    reviews = reviews[-_MAX_REVIEWS:]
    charts |= review_charts(reviews, summary.end)
    for number, id_ in enumerate(services, 1):
        end = ledger.jobs[id_].finished_at or summary.end
        charts[f"service-{number}"] = serving_chart(ledger.gauges.get(id_, ()), summary.start, end)
    return render(
        "simulation.html",
        charts,
        summary=summary,
        reviews=reviews,
        unfinished=[job for job in jobs if job.wait is None][:_MAX_LISTED],
        alerts=ledger.alerts[:_MAX_LISTED],
    )


def _size_class(job: JobFigures) -> float:
    """0, a half for any fraction, and else the next power of two."""
    if job.gpu < 1:
        return 0.5 if job.gpu else 0
    return 1 << (ceil(job.gpu) - 1).bit_length()


def _size_label(size: float) -> str:
    if size <= 2:
        return "under 1" if size == 0.5 else f"{size:g}"
    return f"{size // 2 + 1:g} to {size:g}"
