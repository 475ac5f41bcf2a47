"""What latency says about a replica's real capacity, and when more replicas would not help."""

from statistics import median

from tidecell.messages.inputs import Sampled
from tidecell.messages.reasons import Reason
from tidecell.specs import Service
from tidecell.specs.quantities import format_latency

_SAMPLES_IN_A_ROW = 3
_RELIEF = 0.8  # Of the load that made replicas slow.
_LEAST_SHARE = 0.5  # Of the declared capacity. Below it, load is not what makes them slow.
_REMEMBERED = 3600.0
_HOT = 3  # Times the load of the others.


class Strain:
    """What has been learned of one service's capacity."""

    def __init__(self) -> None:
        self.is_slow = False
        self._slow_samples = 0
        self._learned: float | None = None
        self._learned_at = 0.0
        self._last_step: tuple[float, float] | None = None  # The p99, and the load on each replica.

    def capacity(self, now: float, declared: float | None) -> float | None:
        if declared and (not self._learned or now > self._learned_at + _REMEMBERED):
            return declared
        return self._learned

    def observe(
        self,
        now: float,
        sample: Sampled,
        service: Service,
        declared: float | None,
        size: int,
        ready: int,
    ) -> Reason | None:
        """Returns why it is slow, if more replicas would not help."""
        target, p99 = service.slo.p99, sample.p99
        each = (sample.load or 0.0) / max(ready, 1)
        self.is_slow = bool(target and p99 and p99 > target)
        if not (self.is_slow and target and p99):
            self._slow_samples, self._last_step = 0, None
            if self._learned and p99 and not declared:
                self._learned = max(self._learned, each)
            return None
        measured = [replica for replica in sample.replicas if replica.p99 is not None]
        slow = [replica for replica in measured if (replica.p99 or 0.0) > target]
        if len(slow) == 1 and len(measured) > 1:
            self._slow_samples = 0
            return _hot(slow[0].attempt, f"only one replica's p99 is over {format_latency(target)}")
        # While replicas warm up, their relief is still to come.
        self._slow_samples = self._slow_samples + 1 if ready >= size and each else 0
        if self._slow_samples < _SAMPLES_IN_A_ROW:
            return None
        before, load_before = self._last_step or (None, 0.0)
        futile = before and p99 > 0.9 * before and each < 0.95 * load_before
        if futile or (declared and each < _LEAST_SHARE * declared):
            message = f"its p99 is {format_latency(p99)}, but load is not the cause"
            return Reason("slow", message, {"p99": p99, "load_each": each})
        self._learned, self._learned_at = min(each * _RELIEF, declared or each), now
        self._slow_samples, self._last_step = 0, (p99, each)
        return None


def without_hot_replica(sample: Sampled, capacity: float | None) -> tuple[float, Reason | None]:
    """The load, less what one replica takes beyond its capacity while the others idle."""
    load = sample.load or 0.0
    loads = sorted((each.load, each.attempt) for each in sample.replicas if each.load is not None)
    if capacity and len(loads) > 1:
        (top, attempt), usual = loads[-1], median(each for each, _ in loads[:-1])
        if top > capacity > usual and top > _HOT * usual:
            return load - top + capacity, _hot(attempt, "one replica has most of the load")
    return load, None


def _hot(attempt: str, sign: str) -> Reason:
    return Reason("hot_replica", f"{sign}, and more replicas would not help", {"attempt": attempt})
