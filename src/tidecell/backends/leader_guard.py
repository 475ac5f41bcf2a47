"""Whether this server may act on its platform just now."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from math import inf

_LOOK_EVERY = 0.1


def uptime() -> float:
    """Unlike the monotonic clock, it goes on while the machine is suspended."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


@dataclass(slots=True)
class LeaderGuard:
    """Past `until`, a standby may have taken over, and this one would undo what that starts."""

    term: int = 0  # 0 where there can be no standby.
    previous_term: int = 0  # That of the leader which this one followed.
    until: float = inf
    lease_until: float = inf  # The same for a lease on the platform, which any server may take.
    lost: str = ""  # What another server has taken over.
    on_deposed: Callable[[], object] | None = None

    def is_valid(self) -> bool:
        return not self.lost and uptime() < min(self.until, self.lease_until)

    def depose(self, lost: str) -> None:
        """Call it inside the event loop. Only the first call counts."""
        if not self.lost:
            self.lost = lost
            if self.on_deposed:
                self.on_deposed()

    async def holds(self) -> None:
        """Await it just before each change to the platform."""
        while not self.is_valid():
            await asyncio.sleep(_LOOK_EVERY)
