import pytest

from tidecell.ledger.reviews import review
from tidecell.messages.events import Gauge
from tidecell.messages.services import Step

STEP = Step("bots", 0, None, 100, 200, 300)


def gauge(time, ready):
    fields = {"load": 400, "forecast": 400, "capacity": 100, "p99": None, "wanted": 4, "booked": 4}
    return Gauge(time=time, workload=1, running=4, ready=ready, **fields)


@pytest.mark.parametrize(
    ("ready_at", "now", "rest"),
    [(130, 400, "were 30s later"), (220, 400, "were 2m later"), (None, 150, "are not yet")],
)
def test_a_review_says_when_the_late_replicas_came(ready_at, now, rest):
    gauges = [gauge(0, 1), *([gauge(ready_at, 4)] if ready_at else [])]
    (verdict,) = review("raid", 1, STEP, gauges, [], now).verdicts
    assert f"1 of 4 replicas were ready at the start, and the rest {rest}." in verdict.message
