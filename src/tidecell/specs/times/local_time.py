"""A service's players keep to their own clocks, which jump twice a year."""

from dataclasses import dataclass
from datetime import datetime
from zoneinfo import ZoneInfo


@dataclass(slots=True, frozen=True)
class LocalTime:
    """`epoch` is the Unix time of the core's time 0."""

    zone: str | None = None
    epoch: float = 0.0

    def offset(self, time: float) -> float:
        """How far the local clocks are then ahead of UTC."""
        ahead = (
            self.zone and datetime.fromtimestamp(self.epoch + time, ZoneInfo(self.zone)).utcoffset()
        )
        return ahead.total_seconds() if ahead else 0.0

    def of(self, time: float) -> float:
        return time + self.offset(time)

    def before(self, time: float, seconds: float) -> float:
        """When the local clocks showed so much less."""
        return time - seconds + self.offset(time) - self.offset(time - seconds)
