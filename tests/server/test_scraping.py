import pytest

from tidecell.messages.latencies import quantile
from tidecell.server.services.scraping import between, parse_page
from tidecell.specs import Service


def page(good, bad, fast, slow, queue="3"):
    return f"""\
# HELP http_requests_total Requests.
# TYPE http_requests_total counter
http_requests_total{{code="200",path="/a b"}} {good}
http_requests_total{{code="503"}} {bad}
http_requests_created 1.7e9
# TYPE took_seconds histogram
took_seconds_bucket{{le="0.01"}} {fast}
took_seconds_bucket{{le="0.11"}} {fast + slow}
took_seconds_bucket{{le="+Inf"}} {fast + slow}
took_seconds_count {fast + slow}
engine:queue{{model="a"}} {queue}
engine:queue{{model="b"}} 4
"""


def scraped(first, second, scale_on="requests", **metrics):
    service = Service(name="bots", metrics=metrics, scale_on=scale_on)
    return between(parse_page(first, service, 0), parse_page(second, service, 10), service)


def test_counters_become_rates_and_a_histogram_a_p99():
    pages = page(1000, 5, 1000, 5), page(1190, 15, 1196, 9)
    found = scraped(*pages, requests="http_requests", latency="took_seconds")
    assert (found.load, found.requests, found.errors) == (20, 200, 10)
    assert quantile(found.latencies, 0.99) == pytest.approx(0.06)
    assert scraped(*pages, latency="took_seconds").load == 20


def test_a_gauge_is_summed_over_its_labels():
    assert scraped("", page(0, 0, 0, 0), "engine:queue").load == 7
    assert scraped("", page(0, 0, 0, 0, "NaN"), "engine:queue").load == 4


def test_what_was_reset_or_is_absent_is_missing_and_not_zero():
    assert scraped(page(900, 0, 0, 0), page(5, 0, 0, 0), requests="http_requests").load is None
    assert scraped(page(0, 0, 0, 0), page(5, 0, 0, 0), "no_such_metric").load is None
