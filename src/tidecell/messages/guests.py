"""Guests: pods that something else made, and that Tidecell only places."""

from dataclasses import dataclass


@dataclass(slots=True, frozen=True)
class PodName:
    namespace: str
    name: str
    uid: str


Guest = dict[str, tuple[PodName, ...]]  # For each role, the pod of each replica.
