"""Tenants' limits and pools' ceilings: caps on a total, wherever it runs."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tidecell.engine.state.queues import Queue
    from tidecell.engine.state.tenants import Tenant
    from tidecell.engine.state.workloads import Replica, Workload


@dataclass(slots=True, eq=False)
class Cap:
    """A tenant's limit or a pool's ceiling, with the replicas that count against it."""

    title: str
    tenant: Tenant  # The root, for a pool's ceiling.
    amounts: dict[str, int]
    windows: dict[str, dict[str, int]] = field(default_factory=dict)  # What each raises it to.
    usual: dict[str, int] = field(init=False)
    used: dict[str, int] = field(init=False)
    members: dict[Replica, None] = field(default_factory=dict)
    # The first workload that it blocks. Smaller ones may not slip past it for ever.
    first: Workload | None = None
    stalled: dict[Queue, None] = field(default_factory=dict)  # To wake when use falls.

    def __post_init__(self) -> None:
        self.usual, self.used = self.amounts, dict.fromkeys(self.amounts, 0)

    def amounts_in(self, windows: Iterable[str]) -> dict[str, int]:
        raised = [self.windows.get(name, {}) for name in windows]
        return {n: max([most, *(r.get(n, 0) for r in raised)]) for n, most in self.usual.items()}

    def count(self, replica: Replica, sign: int) -> None:
        usage = replica.usage()
        for name in self.used:
            self.used[name] += sign * usage.get(name, 0)
        if sign > 0:
            self.members[replica] = None
        else:
            del self.members[replica]

    def could_allow(self, wanted: dict[str, int]) -> bool:
        """Whether that much would be within it if nothing else ran."""
        return all(wanted.get(name, 0) <= most for name, most in self.amounts.items())

    def excess(self, wanted: dict[str, int], counted: bool = False) -> dict[str, int]:
        """By how much `wanted` breaks the cap, on each resource that it asks for.

        With `counted`, it is part of what is used already.
        """
        over = {}
        for name, most in self.amounts.items():
            if amount := wanted.get(name):
                total = self.used[name] + (0 if counted else amount)
                if total > most:
                    over[name] = total - most
        return over
