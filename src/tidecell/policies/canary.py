"""Whether a new revision is slower than it may be, from all that its replicas have served lately.

A canary may get one request in several samples, so no single sample has a p99. Its requests are
pooled instead, and it is slow once clearly more than one in a hundred of them are.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import inf, sqrt

from tidecell.messages import latencies
from tidecell.messages.inputs import ReplicaSample
from tidecell.messages.traffic import Histogram
from tidecell.specs.quantities import format_latency

_SLOW_SAMPLES = 3  # One slow moment, such as a cold start, is no evidence.
_SLOWER = 2  # Times the old revision's p99, where the service states no target.
_NOTICEABLE = 0.01  # Seconds.
_REMEMBERED = 1000  # Requests.
_LEAST_KEPT = 0.9  # Of the evidence, at each sample.


def kept_after(requests: float) -> float:
    """The part of the evidence that outlasts so many more requests. Time alone fades none."""
    return max(_LEAST_KEPT, 1 - requests / _REMEMBERED)


@dataclass(slots=True)
class Evidence:
    """The recent latencies of a rollout's two revisions."""

    candidate: int = 0
    new: Histogram = field(default_factory=dict)
    old: Histogram = field(default_factory=dict)
    slow_samples: int = 0

    def weigh(
        self, new: Sequence[ReplicaSample], old: Sequence[ReplicaSample], target: float | None
    ) -> str | None:
        """Take in a sample of each revision's replicas. Returns how the new one is too slow."""
        latest, _ = _pool(self.new, new), _pool(self.old, old)
        allowed = self._allowed(target)
        slow, total = latencies.count_over(self.new, allowed), sum(self.new.values())
        # What the old revision suffers too is not the new one's doing.
        usual = latencies.count_over(self.old, allowed) / max(1.0, sum(self.old.values()))
        expected = total * max(0.01, 2 * usual)
        if slow <= expected:
            self.slow_samples = 0
        elif latencies.count_over(latest, allowed) > 0.01 * sum(latest.values()):
            self.slow_samples += 1
        if self.slow_samples < _SLOW_SAMPLES or slow <= expected + 3 * sqrt(expected) + 2:
            return None
        p99 = latencies.quantile(self.new, 0.99, fewest=1) or allowed
        return f"its p99 is {format_latency(p99)}, over {format_latency(allowed)}"

    def _allowed(self, target: float | None) -> float:
        before = latencies.quantile(self.old, 0.99)
        if target and (before or 0.0) <= target:
            # Load can put both near the target, and the new one just over it.
            return max(target, 1.25 * (before or 0.0))
        return inf if before is None else _SLOWER * before + _NOTICEABLE


def _pool(pooled: Histogram, samples: Sequence[ReplicaSample]) -> Histogram:
    """Returns the samples' own sum."""
    latest: Histogram = {}
    for each in samples:
        latencies.add(latest, each.latencies)
    kept = kept_after(sum(latest.values()))
    pooled.update({bucket: count * kept for bucket, count in pooled.items()})
    latencies.add(pooled, latest)
    return latest
