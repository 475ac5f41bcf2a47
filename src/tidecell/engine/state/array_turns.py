"""Which jobs of an array with an `array_limit` may be in line or run."""

from dataclasses import dataclass, field

from tidecell.engine.state.workloads import Workload

ArrayName = tuple[str, str | None]  # With its tenant first.


@dataclass(slots=True, eq=False)
class Turns:
    """A job keeps its turn until it has finished, also while it waits again after a stop."""

    taken: set[Workload] = field(default_factory=set)
    waiting: dict[int, Workload] = field(default_factory=dict)  # By id.
    order: list[int] = field(default_factory=list)  # A heap of those ids, and some that have left.
