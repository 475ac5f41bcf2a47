"""One beat for all that the server polls. Waking up costs more than most of those looks do."""

import time


def until_beat(every: float) -> float:
    """Seconds until the next multiple of `every` on the event loop's clock."""
    return every - time.monotonic() % every
