"""Holding a node's resources in Ray's own books, so that Ray gives them to nobody else."""

import asyncio
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import floor
from secrets import token_hex
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from tidecell.backends.ray import groups

GPU, CPU = "GPU", "CPU"

_TIME_TO_HOLD = 10.0  # The workers of a group that was removed must exit first.
_TIME_TO_READ = 60.0
_LEAST = 1e-4  # Ray's smallest amount.

Amounts = Mapping[str, float]


@dataclass(slots=True, eq=False)
class Hold:
    group: Any
    resource: str
    amount: float
    gpu_id: str | None = None  # Ray's. Reading it takes a task, so that is left until it matters.


class Holds:
    """Take `lock` around whatever changes them."""

    def __init__(self, prefix: str, node_id: str, total: Amounts) -> None:
        self.lock = asyncio.Lock()
        self.holds: list[Hold] = []
        self.granted: dict[str, Amounts] = {}  # By attempt.
        self._prefix = prefix
        self._node_id = node_id
        self._total = total

    def missing(self) -> dict[str, float]:
        """What is neither held nor granted, and so is in other hands."""
        left = dict(self._total)
        taken = [*self.granted.values(), *({h.resource: h.amount} for h in self.holds)]
        for resource, amount in (pair for each in taken for pair in each.items()):
            left[resource] = left.get(resource, 0.0) - amount
        return {name: round(amount, 4) for name, amount in left.items() if amount >= _LEAST}

    async def fill(self, available: Amounts | None = None) -> None:
        """Hold what is missing, as far as it is available."""
        missing = self.missing()
        if available is not None:
            missing = {name: min(n, available.get(name, 0.0)) for name, n in missing.items()}
        wanted = [(name, part) for name, amount in missing.items() for part in _parts(name, amount)]
        for hold in await asyncio.to_thread(self._take, wanted) if wanted else ():
            self.holds.append(hold)

    async def gpu_ids(self) -> list[str]:
        """Of those that are held."""
        for hold in [each for each in self.holds if each.resource == GPU and not each.gpu_id]:
            inside = PlacementGroupSchedulingStrategy(hold.group)
            task = _gpu_id.options(scheduling_strategy=inside).remote()
            hold.gpu_id = await asyncio.wait_for(task, _TIME_TO_READ)
        return [hold.gpu_id for hold in self.holds if hold.gpu_id]

    def give_up(self, amounts: Amounts, gpu_ids: list[str]) -> list[Any]:
        """Returns the groups to remove, so that these GPUs and at least so much are free."""
        freed = Counter[str]()
        chosen = [hold for hold in self.holds if hold.gpu_id in gpu_ids]
        for hold in sorted(self.holds, key=lambda hold: hold.amount):
            if hold.resource != GPU and freed[hold.resource] < amounts.get(hold.resource, 0):
                freed[hold.resource] += hold.amount  # type: ignore[assignment]
                chosen.append(hold)
        self.holds = [hold for hold in self.holds if hold not in chosen]
        return [hold.group for hold in chosen]

    async def clear(self) -> None:
        holds, self.holds = self.holds, []
        await asyncio.to_thread(groups.remove, [hold.group for hold in holds])

    def _take(self, wanted: list[tuple[str, float]]) -> list[Hold]:
        holds = []
        for resource, amount in wanted:
            name = f"{self._prefix} hold {self._node_id} {token_hex(6)}"
            group = groups.create(name, [{resource: amount}], [self._node_id])
            holds.append(Hold(group, resource, amount))
        ready = groups.keep_ready([hold.group for hold in holds], _TIME_TO_HOLD)
        return [hold for hold in holds if hold.group in ready]


def _parts(resource: str, amount: float) -> Iterator[float]:
    """CPUs go in parts that double, so that a grant never frees much more than it takes."""
    if resource == GPU:
        yield from [1.0] * floor(amount + _LEAST)
        return
    part = 1.0 if resource == CPU else amount
    while amount >= _LEAST:
        yield round(min(part, amount), 4)
        amount, part = amount - part, 2 * part


# Ray would end its worker after each call, as it does for any task with a GPU.
_gpu_id: Any = ray.remote(num_cpus=0, num_gpus=1, max_calls=0)(lambda: str(ray.get_gpu_ids()[0]))
