"""How much to hold above the forecast, so that no more than a given share of demand is unserved.

Many candidate rules are played side by side on the real load. The one in force is the cheapest
that would have met the target.
"""

from collections import deque
from dataclasses import dataclass
from math import ceil
from statistics import median

import numpy as np
from numpy.typing import NDArray

from tidecell.messages.forecasts import ForecastState, Scores, Tides
from tidecell.policies.forecast import Forecast, Guess
from tidecell.policies.sizing import DAY, Terms

_MARGINS = np.concatenate([[0.0], np.geomspace(0.1, 1000, 127)])
_USUAL_ERROR = 0.05  # So that margins mean about the same in every rule.
_FIRST_MARGIN = int(np.searchsorted(_MARGINS, 2.5))
_MEMORY = 21 * DAY  # The scores' half-life.
# The past flatters the rule that did best in it. So a rule must have met the target with some
# room, and meeting it with no loss at all is worth this much more cost.
_CAUTION = 0.9
_WORTH_OF_SAFETY = 0.04
_RULES = 4
_SAMPLES_TO_TRUST = 30
_GAPS_REMEMBERED = 9

Loads = NDArray[np.float64]  # One for each rule and margin.


@dataclass(slots=True)
class Cover:
    """The load to be ready for at a time, and the forecast that it rests on."""

    time: float
    expected: float
    load: float
    until: float  # Before `time`, if later forecasts may take it back.


class Planner:
    """Plans one service's size from its forecast and the errors of past forecasts."""

    def __init__(self, state: ForecastState) -> None:
        self._forecast = Forecast(state.tides)
        scores, shape = state.scores, (2 * _RULES, len(_MARGINS))
        self._demand = scores.demand
        self._missed: Loads = np.array(scores.missed) if scores.missed else np.zeros(shape)
        self._cost: Loads = np.array(scores.cost) if scores.cost else np.zeros(shape)
        self._age = scores.age
        self._guesses: deque[Guess] = deque()
        self._covers: deque[tuple[float, Loads]] = deque()  # With the time that each is for.
        self._loads: deque[tuple[float, float]] = deque()
        self._held: deque[tuple[float, Loads]] = deque()  # With the time that each was asked for.
        self._gaps: deque[float] = deque(maxlen=_GAPS_REMEMBERED)

    @classmethod
    def new(cls, capacity: float) -> "Planner":
        return cls(ForecastState(Tides(capacity)))

    def state(self) -> ForecastState:
        scores = Scores(self._age, self._demand, self._missed.tolist(), self._cost.tolist())
        return ForecastState(self._forecast.tides(), scores)

    def observe(self, time: float, load: float, terms: Terms) -> Cover:
        self._forecast.keep_to(terms.local, time)
        if self._loads and time > self._loads[-1][0]:
            self._gaps.append(time - self._loads[-1][0])
        step = median(self._gaps) if self._gaps else terms.lead
        # A sample that comes a little early must not add a whole step to the horizon.
        ahead = step * max(1, ceil(terms.lead / step - 0.1))
        while self._guesses and self._guesses[0].time <= time + step / 2:
            if (guess := self._guesses.popleft()).time >= time - step / 2:
                self._forecast.learn(guess, load, step)
                self._score(time - ahead - step / 2, load, step, terms)
        guess = self._forecast.guess(time, load, step, ahead)
        self._guesses.append(guess)
        loads = _candidates(guess)
        self._covers.append((guess.time, loads))
        self._loads.append((time, load))
        self._hold(time, step, ahead, terms)
        rule, margin = self._choose(terms.unserved, step)
        until = guess.time if rule < _RULES else time + step
        return Cover(guess.time, guess.load, float(loads[rule % _RULES, margin]), until)

    def _hold(self, time: float, step: float, ahead: float, terms: Terms) -> None:
        """Note what each rule would hold just before the next sample.

        Each is played twice: keeping a cover until its time, and only until the next forecast.
        """
        oldest = time + step / 2 - terms.linger
        for recent in (self._covers, self._loads):
            while len(recent) > 1 and recent[0][0] <= oldest:
                recent.popleft()
        kept = [loads for _, loads in self._covers]
        revised = [loads for at, loads in self._covers if at - ahead + step > oldest] or kept[-1:]
        covered = np.concatenate([np.maximum.reduce(kept), np.maximum.reduce(revised)])
        most = np.maximum(covered, max(load for _, load in self._loads))
        self._held.append((time, np.ceil(most / terms.capacity) * terms.capacity))

    def _score(self, since: float, load: float, step: float, terms: Terms) -> None:
        while len(self._held) > 1 and self._held[0][0] < since:
            self._held.popleft()
        ready = np.minimum.reduce([loads for _, loads in self._held])
        self._age += step
        # A young forecast improves quickly, so its old errors say little.
        kept = 0.5 ** (step / min(_MEMORY, self._age / 3))
        # Where samples are far apart, replicas asked for now serve before the next.
        exposed = min(step, terms.lead)
        self._demand = self._demand * kept + load * step
        self._missed = self._missed * kept + np.maximum(0.0, load - ready) * exposed
        self._cost = self._cost * kept + self._held[-1][1] * exposed

    def _choose(self, unserved: float, step: float) -> tuple[int, int]:
        if self._age < _SAMPLES_TO_TRUST * step or not self._demand:
            return 0, _FIRST_MARGIN
        allowed = max(self._demand * unserved * _CAUTION, self._missed.min())
        price = self._cost * (1 + _WORTH_OF_SAFETY * self._missed / allowed)
        return divmod(int(np.where(self._missed <= allowed, price, np.inf).argmin()), len(_MARGINS))


def _candidates(guess: Guess) -> Loads:
    """Margins on the forecast's own error, on the day's level alone, and on the present load."""
    bases = [guess.load, guess.load, guess.level / 2, guess.present]
    scales = [
        guess.load * guess.error,
        guess.level * _USUAL_ERROR,
        guess.level * _USUAL_ERROR,
        guess.present * _USUAL_ERROR,
    ]
    loads: Loads = np.array(bases)[:, None] + np.outer(scales, _MARGINS)
    return loads
