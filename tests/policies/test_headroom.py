"""The forecast and its headroom, on generated load."""

import math
import random
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from tidecell.policies.headroom import Planner, Terms
from tidecell.specs.times.local_time import LocalTime

STEP, DAY = 1800, 86400


def covers(load_at, days, unserved=0.001):
    """For the last third of the days: each load, with what was made ready for it."""
    planner, terms = Planner.new(10), Terms(10, lead=STEP, linger=0, unserved=unserved)
    loads = [load_at(step * STEP) for step in range(days * DAY // STEP)]
    made = [planner.observe(step * STEP, load, terms) for step, load in enumerate(loads)]
    return list(zip(loads[1:], made, strict=False))[-len(loads) // 3 :]


def test_a_weekly_rush_is_foreseen_on_its_day_alone():
    def load_at(time):
        return 3000 if time // DAY % 7 == 4 and 20 <= time % DAY / 3600 < 22 else 1000

    for load, cover in covers(load_at, 42):
        assert cover.expected == pytest.approx(load, rel=0.1)


@pytest.mark.parametrize("noise", [0.02, 0.2])
@pytest.mark.parametrize("target", [0.01, 0.001])
def test_headroom_follows_the_forecasts_errors_and_meets_the_target(noise, target):
    rng = random.Random(0)

    def load_at(time):
        return (5000 + 3000 * math.sin(2 * math.pi * time / DAY)) * rng.lognormvariate(0, noise)

    pairs = covers(load_at, 60, target)
    demand = sum(load for load, _ in pairs)
    assert sum(max(0, load - cover.load) for load, cover in pairs) / demand < 1.2 * target
    assert sum(cover.load for _, cover in pairs) / demand < 1 + 4 * noise


@pytest.mark.parametrize("named_from_day", [0, 30])
@pytest.mark.parametrize("change", ["2027-03-28", "2027-10-31"])
def test_an_evening_rush_is_foreseen_when_the_clocks_change(change, named_from_day):
    """The zone may be named only after the tides have been learned in UTC."""
    berlin, planner = ZoneInfo("Europe/Berlin"), Planner.new(10)
    epoch = datetime.fromisoformat(f"{change}T00:00Z").timestamp() - 35 * DAY

    def load_at(time):
        return 3000 if 20 <= datetime.fromtimestamp(epoch + time, berlin).hour < 22 else 1000

    for time in range(0, 38 * DAY, STEP):
        local = LocalTime(berlin.key if time >= named_from_day * DAY else None, epoch)
        cover = planner.observe(time, load_at(time), Terms(10, STEP, 0, 0.001, local))
        if time >= 30 * DAY:
            assert cover.expected == pytest.approx(load_at(cover.time), rel=0.1)
