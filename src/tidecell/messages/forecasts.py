"""What a service's forecaster has learned. It only guides choices, so it may be lost."""

from dataclasses import dataclass, field


@dataclass(slots=True)
class Tides:
    """Loads are kept as log(load + unit), since tides multiply."""

    unit: float
    day: list[float | None] = field(default_factory=list)  # The usual level in each five minutes.
    week: list[float | None] = field(default_factory=list)
    errors: list[float] = field(default_factory=list)  # The usual error in each half hour of a day.
    moments: list[list[float]] = field(default_factory=list)  # Of the regression's clues.
    zone: str | None = None  # Of the clocks by which its days go.


@dataclass(slots=True)
class Scores:
    """Decayed totals of how each candidate headroom would have done."""

    age: float = 0.0  # The seconds that have been scored.
    demand: float = 0.0
    missed: list[list[float]] = field(default_factory=list)
    cost: list[list[float]] = field(default_factory=list)


@dataclass(slots=True)
class ForecastState:
    """A forecaster in the form that is stored."""

    tides: Tides
    scores: Scores = field(default_factory=Scores)
