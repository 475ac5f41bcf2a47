"""Whether this server may act on its platform just now."""

import asyncio
import time
from dataclasses import dataclass
from math import inf

_LOOK_EVERY = 0.1


def uptime() -> float:
    """Unlike the monotonic clock, it goes on while the machine is suspended."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


@dataclass(slots=True)
class Mandate:
    """Past `until`, a standby may have taken over, and this one would undo what that starts."""

    term: int = 0  # 0 where there can be no standby.
    until: float = inf

    def is_valid(self) -> bool:
        return uptime() < self.until

    async def holds(self) -> None:
        """Await it just before each change to the platform."""
        while not self.is_valid():
            await asyncio.sleep(_LOOK_EVERY)
