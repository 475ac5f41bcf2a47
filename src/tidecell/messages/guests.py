"""Guests: pods that something else made, and that Tidecell only places."""

from dataclasses import dataclass

from tidecell.specs.base import Priority


@dataclass(slots=True, frozen=True)
class PodName:
    """One pod. The uid tells it from a later pod of the same name."""

    namespace: str
    name: str
    uid: str


@dataclass(slots=True, frozen=True)
class PriorityClass:
    """How a guest ranks among guests. Nothing inverts this order, and equals displace nobody."""

    priority: Priority = "P2"  # Its job has a lower one if a ceiling applies.
    rank: int = 0  # Within that priority, where the higher comes first.
    preempts: bool = True
    # A plain class stands for its priority and nothing more, as a job's `priority` does.
    is_plain: bool = False


Guest = dict[str, tuple[PodName, ...]]  # For each role, the pod of each replica.
