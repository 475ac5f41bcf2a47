"""The load that a service should expect, from its recent samples and its daily and weekly tides.

It is a ridge regression, refitted as samples come. So it leans on the tides where they have
predicted well, and on smoothing where the load is noise.
"""

from dataclasses import dataclass, replace
from math import exp, log
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from tidecell.messages.forecasts import Tides
from tidecell.policies.sizing import DAY, WEEK
from tidecell.specs.times.local_time import LocalTime

_T = TypeVar("_T")

_BUCKET = 300
_ERROR_BUCKET = 1800
_NEWS = 0.3  # The weight of the latest day or week in a tide.
_MEMORY = 2 * WEEK  # The regression's half-life.
_FIRST_ERROR = 0.1
_LEAST_ERROR = 0.002
# Before any evidence, the load is expected to change as it did in earlier weeks.
_PRIOR = np.array([0.0, 0, 0, 0, 0, 0, 0, 0.8, 0, 0])
_RIDGE = 0.01 * np.eye(len(_PRIOR))
_REFIT_EVERY = 10
_FARTHEST = 3.0  # No forecast is further than this many e-folds from the present load.


@dataclass(slots=True)
class Guess:
    """One forecast, with what it was made from, so that it can be scored later."""

    time: float
    load: float
    error: float  # The usual relative error at that time of day, and lately.
    level: float  # The load's mean over about a day.
    present: float  # The load when it was made.
    clues: NDArray[np.float64]


class Forecast:
    """The forecaster of one service."""

    def __init__(self, tides: Tides) -> None:
        self._unit, self._local = tides.unit, LocalTime(tides.zone)
        self._day = list(tides.day) or [None] * (DAY // _BUCKET)
        self._week = list(tides.week) or [None] * (WEEK // _BUCKET)
        self._errors = list(tides.errors) or [_FIRST_ERROR] * (DAY // _ERROR_BUCKET)
        size = len(_PRIOR) + 1
        self._moments = np.array(tides.moments) if tides.moments else np.zeros((size, size))
        self._weights = self._fit()
        self._unfitted = 0
        self._lately = self._overall = sum(self._errors) / len(self._errors)
        self._bucket: list[float] = []  # The samples that the tides have yet to take in.
        self._bucket_began = self._time = 0.0
        self._last = self._quick = self._slow = self._level = self._weight = 0.0
        self._usual = (0.0, 0.0)

    def tides(self) -> Tides:
        def short(tide: list[float | None]) -> list[float | None]:
            return [None if level is None else round(level, 4) for level in tide]

        tides = Tides(self._unit, short(self._day), short(self._week), list(self._errors))
        return replace(tides, moments=self._moments.tolist(), zone=self._local.zone)

    def keep_to(self, local: LocalTime, time: float) -> None:
        """Go by these clocks. What was learned by others is turned to match."""
        if local.zone != self._local.zone:
            ahead = local.offset(time) - replace(local, zone=self._local.zone).offset(time)
            self._day, self._week = (_turned(t, ahead / _BUCKET) for t in (self._day, self._week))
            self._errors = _turned(self._errors, ahead / _ERROR_BUCKET)
        self._local = local

    def guess(self, time: float, load: float, step: float, ahead: float) -> Guess:
        """Take in a sample, which stands for `step` seconds, and look `ahead` of it."""
        now, gap = log(load + self._unit), time - self._time
        self._fold(time, step)
        usual, then = self._usual_at(time), self._usual_at(time + ahead)
        if not self._weight or gap > ahead + 3 * step:
            self._last = self._quick = self._slow = now
            self._usual = usual or (0.0, 0.0)
        self._quick += (now - self._quick) * (1 - exp(-2 * step / ahead))
        self._slow += (now - self._slow) * (1 - exp(-step / ahead / 4))
        self._weight = self._weight * exp(-step / DAY) + 1
        self._level += (load - self._level) / self._weight
        clues = [0.1, self._last - now, self._quick - now, self._slow - now]
        for tide in (0, 1):
            if usual and then:
                before = (self._usual[tide] or usual[tide]) - usual[tide]
                clues += [then[tide] - usual[tide], usual[tide] - now, before]
            else:
                clues += [0.0] * 3
        self._time, self._last, self._usual = time, now, usual or (0.0, 0.0)
        self._bucket.append(now)
        vector = np.array(clues)
        change = min(_FARTHEST, max(-_FARTHEST, float(vector @ self._weights)))
        at_that_hour = self._errors[int(self._local.of(time + ahead) % DAY // _ERROR_BUCKET)]
        error = max(_LEAST_ERROR, (2 * at_that_hour + self._lately + self._overall) / 4)
        expected = max(0.0, exp(now + change) - self._unit)
        return Guess(time + ahead, expected, error, self._level, load, vector)

    def learn(self, guess: Guess, load: float, step: float) -> None:
        """Take in how a guess turned out."""
        actual = log(load + self._unit)
        error = abs(actual - log(guess.load + self._unit))
        row = np.append(guess.clues, actual - log(guess.present + self._unit))
        # A freak counts for less, or one spike would bend the forecast for weeks.
        trust = min(1.0, 3 * guess.error / max(error, _LEAST_ERROR))
        self._moments *= 0.5 ** (step / _MEMORY)
        self._moments += trust * np.outer(row, row)
        hour = int(self._local.of(guess.time) % DAY // _ERROR_BUCKET)
        self._errors[hour] += (error - self._errors[hour]) * min(1.0, step / _ERROR_BUCKET) / 10
        self._lately += (error - self._lately) * min(0.3, step / _ERROR_BUCKET)
        self._overall += (error - self._overall) * min(0.3, step / DAY)
        self._unfitted += 1
        if self._unfitted >= _REFIT_EVERY:
            self._weights, self._unfitted = self._fit(), 0

    def _fit(self) -> NDArray[np.float64]:
        clues, outcomes = self._moments[:-1, :-1], self._moments[:-1, -1]
        return np.linalg.solve(clues + _RIDGE, outcomes + _RIDGE @ _PRIOR).astype(np.float64)

    def _usual_at(self, time: float) -> tuple[float, float] | None:
        """The levels of the daily and the weekly tide. A day stands in for a week not yet seen."""
        bucket = int(self._local.of(time) // _BUCKET)
        day, week = self._day[bucket % len(self._day)], self._week[bucket % len(self._week)]
        return None if day is None else (day, day if week is None else week)

    def _fold(self, time: float, step: float) -> None:
        first, current = int(self._bucket_began // _BUCKET), int(time // _BUCKET)
        if self._bucket and current == first:
            return
        if self._bucket:
            level = sum(self._bucket) / len(self._bucket)
            # A sample holds until the next, but not through a gap in the samples.
            for each in range(first, min(current, first + 1 + int(min(step, DAY) // _BUCKET))):
                bucket = int(self._local.of(each * _BUCKET) // _BUCKET)
                for tide in (self._day, self._week):
                    old = tide[bucket % len(tide)]
                    tide[bucket % len(tide)] = level if old is None else old + (level - old) * _NEWS
        self._bucket, self._bucket_began = [], time


def _turned(ring: list[_T], places: float) -> list[_T]:
    cut = -round(places) % len(ring)
    return ring[cut:] + ring[:cut]
