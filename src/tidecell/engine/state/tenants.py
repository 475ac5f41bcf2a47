"""The tenant tree, and each tenant's fair share (rule 8).

Shares follow dominant-resource fairness among siblings. A tenant's share is the largest part that
it uses of any resource, beyond its own guarantee. Its past share, which decays by a half-life, is
added, and the sum is divided by its weight. Two queues are compared from the top of the tree down.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from tidecell import specs
from tidecell.engine.state.requests import PRIORITIES
from tidecell.messages.mentions import mention_tenant

if TYPE_CHECKING:
    from tidecell.engine.state.cells import Commons
    from tidecell.engine.state.limits import Cap
    from tidecell.engine.state.nodes import Pool
    from tidecell.engine.state.queues import Queue

Totals = tuple[int, int, int]  # GPU, CPU and memory.

_LEAST_WEIGHT = 1e-12  # Stands in for zero, so that equal weights still cancel.


class Tenant:
    """One place in the tenant tree, with its commons, queue and account in each pool."""

    def __init__(
        self, name: str, parent: Tenant | None, spec: specs.Tenant | None, settings: specs.Settings
    ) -> None:
        self.name = name
        self.parent = parent
        self.spec = spec
        self.depth: int = parent.depth + 1 if parent else 0
        self.children: list[Tenant] = []
        self.weight = max(spec.weight, _LEAST_WEIGHT) if spec else 1.0
        inherited = parent.max_priority if parent else 0
        self.max_priority: int = max(inherited, PRIORITIES[spec.max_priority] if spec else 0)
        stated = spec.max_queued if spec else None
        self.max_queued = settings.max_queued if stated is None else stated
        self.commons: dict[Pool, Commons] = {}
        self.owned: dict[Pool, Totals] = {}  # With its descendants' cells.
        self.accounts: dict[Pool, Account] = {}
        self.queues: dict[Pool, Queue] = {}
        self.cap: Cap | None = None
        self.waiting = 0  # With its descendants.
        self.lineage: tuple[Tenant, ...] = (self, *parent.lineage) if parent else (self,)
        if parent:
            parent.children.append(self)

    def __str__(self) -> str:
        return self.name or "the root"

    def __format__(self, _: str) -> str:
        return mention_tenant(self.name) if self.name else str(self)

    def subtree(self) -> Iterator[Tenant]:
        yield self
        for child in self.children:
            yield from child.subtree()

    def scale(self, pool: Pool) -> Totals:
        """What its children's shares are measured against: its own cells, else an ancestor's."""
        owned = [tenant.owned.get(pool, (0, 0, 0)) for tenant in self.lineage]
        gpu, cpu, memory = (next((o[i] for o in owned if o[i]), 1) for i in range(3))
        return gpu, cpu, memory


class Account:
    """What one competitor uses beyond its own guarantee: loans, and seats that it shares."""

    __slots__ = ("_half_life", "_rivals", "cpu", "gpu", "memory", "past", "scale", "time", "weight")

    def __init__(
        self, weight: float, scale: Totals, half_life: float, rivals: Sequence[Tenant] = ()
    ) -> None:
        """Its past is followed only while there are `rivals`, since nobody else would ask."""
        self.weight = weight
        self.scale = scale
        self._half_life, self._rivals = half_life, rivals
        self.gpu = self.cpu = self.memory = 0
        self.past = 0.0  # Its decayed mean share, as of `time`.
        self.time = 0.0

    def share(self, gpu: int = 0, cpu: int = 0, memory: int = 0) -> float:
        """The dominant share now, were these amounts added."""
        gpus, cpus, size = self.scale
        # Every start, exit and turn comes here, and `max` would be half of the cost.
        most, other = (self.gpu + gpu) / gpus, (self.cpu + cpu) / cpus
        most = other if other > most else most
        other = (self.memory + memory) / size
        return other if other > most else most

    def standing(self, now: float) -> float:
        """Present and past use over weight. The least goes first."""
        share = self.share()
        return (share + self.past_at(now, share)) / self.weight

    def past_at(self, now: float, share: float) -> float:
        kept: float = 0.5 ** ((now - self.time) / self._half_life) if now > self.time else 1.0
        return self.past * kept + share * (1 - kept)

    def charge(self, now: float, gpu: int, cpu: int, memory: int) -> None:
        if self._rivals and now != self.time:
            self.past = self.past_at(now, self.share())
        self.time = now
        self.gpu += gpu
        self.cpu += cpu
        self.memory += memory
