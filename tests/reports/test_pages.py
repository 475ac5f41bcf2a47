"""Reports, opened in Chromium from a file."""

import pytest
from playwright.sync_api import expect

from tests.browser import chromium
from tests.sim.replays import replay
from tests.sim.test_tides import EVENING, event
from tidecell.reports.charts import bar_chart
from tidecell.reports.pages import render

MARKUP = "</script>'\"><img src=x>"


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    page, faults = browser.new_page(), []
    page.on("pageerror", faults.append)
    page.on("console", faults.append)  # Such as a coordinate that is not a number.
    page.on("request", lambda request: request.is_navigation_request() or faults.append(request))
    yield page
    page.close()
    assert faults == []


def test_a_simulations_report_draws_every_chart(page, tmp_path):
    trace = "job,submit,duration,gpu,replicas\ntrain,2027-01-08 18:00,9h,1,1..7\n"
    shared = 'kind: Nodes\nnames: n3\nlabels: {allow-co-locate: "true"}\n'
    replay(tmp_path, trace, f"{event(8)}---\n{shared}", traffic=EVENING)
    page.goto((tmp_path / "report.html").as_uri())
    for name in ("seats", "service-1", "review-1", "tenant-waits", "size-waits", "evictions"):
        expect(page.locator(f"#{name} > svg > [fill]").first).to_be_attached()
    expect(page.locator("#review-1 title")).to_contain_text("default/train shrunk")


def test_bars_are_to_scale_and_names_stay_text(page, tmp_path):
    bars = bar_chart([MARKUP], {MARKUP: [1], "second": [3]}, MARKUP) | {"stacked": True}
    review = {"event": "raid", "service": "bots", "verdicts": [], "evictions": []}
    text = render("review.html", {"review-1": bars}, reviews=[review], began="")
    (tmp_path / "page.html").write_text(text)
    page.goto((tmp_path / "page.html").as_uri())
    page.locator(".chart > svg").hover()
    expect(page.locator(".chart li")).to_have_text([f"{MARKUP}1", "second3"])
    both, first = (each.bounding_box() for each in page.locator(".chart > svg > rect").all())
    assert both["height"] == pytest.approx(4 * first["height"], rel=0.01)
    assert page.locator("img").count() == 0
