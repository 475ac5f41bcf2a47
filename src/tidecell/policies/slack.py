"""What a replica has used lately: how much of its booking is spare, and where memory is heading."""

from collections import deque
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import linear_regression

WINDOW = 60  # Samples in which a peak counts.
_SAMPLES_TO_TRUST = 6
_TREND_SAMPLES = 6
_LONGEST_GAP = 12
_CPU_STEP, _MEMORY_STEP = 50, 16 * 2**20  # So that the harvest does not change with every sample.


@dataclass(slots=True)
class Trend:
    """The slope of some recent samples."""

    _points: deque[tuple[float, float]] = field(
        default_factory=lambda: deque(maxlen=_TREND_SAMPLES)
    )

    def add(self, time: float, value: float | None) -> None:
        if value is None or (self._points and time <= self._points[-1][0]):
            self._points.clear()
        if value is not None:
            self._points.append((time, value))

    def slope(self) -> float | None:
        """For each second."""
        if len(self._points) < _TREND_SAMPLES:
            return None
        times = [time - self._points[0][0] for time, _ in self._points]
        return linear_regression(times, [value for _, value in self._points]).slope

    def is_falling(self) -> bool:
        """Whether it has fallen through most of its samples, and not in one step."""
        values = [value for _, value in self._points]
        return 3 * sum(b < a for a, b in pairwise(values)) >= 2 * (_TREND_SAMPLES - 1)


@dataclass(slots=True)
class Slack:
    """For one replica of a service. Amounts are thousandths of a CPU, and bytes."""

    _cpu: deque[float] = field(default_factory=lambda: deque(maxlen=WINDOW))
    _memory: deque[float] = field(default_factory=lambda: deque(maxlen=WINDOW))

    _misses: int = 0

    def add(self, cpu: float | None, memory: int | None) -> None:
        """What was known stands through a short gap in the samples."""
        self._misses = self._misses + 1 if None in (cpu, memory) else 0
        for window, value in ((self._cpu, cpu and 1000 * cpu), (self._memory, memory)):
            if value is not None:
                window.append(value)
            elif self._misses > _LONGEST_GAP:
                window.clear()

    def lendable(self, cpu: int, memory: int, margin: float) -> tuple[int, int]:
        """Of these bookings. One high sample of CPU is left to the quota to deal with."""
        return (
            _spare(cpu, sorted(self._cpu)[:-1], margin) // _CPU_STEP * _CPU_STEP,
            _spare(memory, list(self._memory), margin) // _MEMORY_STEP * _MEMORY_STEP,
        )

    def idle_cpu(self, cpu: int, margin: float) -> int:
        """Of this booking, by the latest sample alone."""
        return max(0, int(cpu * (1 - margin) - self._cpu[-1])) if self._cpu else 0


def _spare(booked: int, uses: list[float], margin: float) -> int:
    known = len(uses) >= _SAMPLES_TO_TRUST
    return max(0, int(booked * (1 - margin) - max(uses))) if known else 0
