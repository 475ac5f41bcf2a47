"""How a platform wants replicas laid over zones, hosts and the like.

A tally counts some pods on each node. The back end tells each tally by number, and the core adds
its own placements until it is told again, so a burst of replicas needs no pause.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(slots=True, frozen=True, eq=False)
class Topology:
    """The domain, such as the zone, of each node whose pods count."""

    domain_of: Mapping[str, str]
    domains: int


@dataclass(slots=True, frozen=True)
class SpreadConstraint:
    """A replica may join a domain that then has at most `max_skew` more than the emptiest."""

    tally: int
    topology: Topology
    max_skew: int = 1
    min_domains: int = 1  # With fewer domains than this, the emptiest counts as having none.


@dataclass(slots=True, frozen=True)
class Preference:
    """A node costs `cost` for each pod of the tally in its domain. A negative cost attracts."""

    tally: int
    topology: Topology
    cost: int


@dataclass(slots=True, frozen=True)
class Spreading:
    """What bears on one role. A replica prefers the node that costs least."""

    counted_in: tuple[int, ...] = ()  # The tallies that count such a replica.
    constraints: tuple[SpreadConstraint, ...] = ()
    costs: Mapping[str, int] = field(default_factory=dict)  # By node, and never negative.
    preferences: tuple[Preference, ...] = ()
    defaults: tuple[Preference, ...] = ()  # Nobody asked for these, so they yield to rule 10.

    @property
    def has_preferences(self) -> bool:
        return bool(self.costs or self.preferences or self.defaults)
