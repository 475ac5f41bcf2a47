"""Which of a service's replicas are the idlest, and so the first to go in a scale-down."""

from collections.abc import Sequence

from tidecell.messages.inputs import ReplicaSample

# Balanced replicas differ by chance. Few grades leave the choice among them to their strategy.
_GRADES = 3


def busyness_of(samples: Sequence[ReplicaSample]) -> dict[str, int]:
    """A grade for each attempt that does anything, by its load or else by what it has in flight."""
    most_load = max((each.load or 0.0 for each in samples), default=0.0) or 1.0
    most_open = max((each.in_flight for each in samples), default=0.0) or 1.0
    parts = {s.attempt: max((s.load or 0.0) / most_load, s.in_flight / most_open) for s in samples}
    return {attempt: max(1, round(_GRADES * part)) for attempt, part in parts.items() if part > 0}
