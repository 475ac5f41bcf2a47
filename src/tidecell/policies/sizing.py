"""What the policies that size a service have in common."""

from dataclasses import dataclass, field

from tidecell.specs.times.local_time import LocalTime

DAY, WEEK = 86400, 7 * 86400


@dataclass(slots=True)
class Terms:
    """What a service's size must achieve, and how fast it can change."""

    capacity: float  # Of one replica.
    lead: float  # From asking for a replica until it serves.
    linger: float  # How long replicas are kept after they were needed.
    unserved: float
    local: LocalTime = field(default_factory=LocalTime)
