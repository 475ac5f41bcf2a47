"""Pauses that grow while something keeps failing."""

from dataclasses import dataclass

_FIRST, _LONGEST = 0.5, 60.0


@dataclass(slots=True)
class BackOff:
    """The time until which one thing is not tried again."""

    until: float = 0.0
    _pause: float = 0.0

    def failed(self, now: float) -> float:
        """Returns the pause. Failures during one, such as a gang's, count once."""
        if now >= self.until:
            self._pause = _FIRST if self.is_over(now) else min(_LONGEST, 2 * self._pause)
            self.until = now + self._pause
        return self.until - now

    def is_over(self, now: float) -> bool:
        """Whether all has been well for long enough to forget."""
        return not self._pause or now > self.until + _LONGEST
