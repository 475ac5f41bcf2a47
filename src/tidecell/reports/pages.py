"""Filling a template with figures, as one page that opens offline."""

from collections.abc import Mapping, Sequence

from jinja2 import Environment, PackageLoader, StrictUndefined

from tidecell.ledger.reviews import Review
from tidecell.reports.charts import ASSETS, Figure, review_chart
from tidecell.specs.quantities import format_seconds, plural


def render(template: str, charts: Mapping[str, Figure], **values: object) -> str:
    pages = Environment(
        loader=PackageLoader("tidecell.reports"), autoescape=True, undefined=StrictUndefined
    )
    pages.filters["plural"] = plural
    pages.filters["time"] = lambda seconds: "-" if seconds is None else format_seconds(seconds)
    pages.filters["number"] = _number
    drawn = {name: chart for name, chart in charts.items() if chart["series"]}
    assets = {name: path.read_text("utf-8") for name, path in ASSETS.items()}
    return pages.get_template(template).render(charts=drawn, assets=assets, **values)


def _number(value: float) -> str:
    if 0 < value < 0.05:
        return "<0.1"
    return f"{value:,.0f}" if value >= 100 else f"{round(value, 1):g}"


def review_charts(reviews: Sequence[Review], now: float) -> dict[str, Figure]:
    return {f"review-{n}": review_chart(each, now) for n, each in enumerate(reviews, 1)}


def render_review(reviews: Sequence[Review], began: str, now: float) -> str:
    return render("review.html", review_charts(reviews, now), reviews=reviews, began=began)
