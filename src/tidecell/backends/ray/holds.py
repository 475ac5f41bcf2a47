"""Holding a node's resources in Ray's own books, so that Ray gives them to nobody else."""

import asyncio
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import floor
from secrets import token_hex
from typing import Any, NamedTuple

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
    """One placement group that holds some of a node's resources."""

    group: Any
    resource: str
    amount: float
    gpu_id: str | None = None  # Ray's. Reading it takes a task, so that is left until it matters.


class Share(NamedTuple):
    """What one bundle was granted."""

    amounts: Amounts
    gpus: tuple[int, ...]


class Holds:
    """Take `lock` around whatever changes them."""

    def __init__(self, prefix: str, node_id: str, total: Amounts) -> None:
        self.lock = asyncio.Lock()
        self.holds: list[Hold] = []
        self.granted: dict[str, Share] = {}  # By attempt.
        self._prefix = prefix
        self._node_id = node_id
        self._total = total

    def granted_gpus(self) -> set[int]:
        return {gpu for share in self.granted.values() for gpu in share.gpus}

    def missing(self) -> dict[str, float]:
        """What is neither held nor granted, and so is in other hands."""
        left = dict(self._total)
        granted = (pair for share in self.granted.values() for pair in share.amounts.items())
        for resource, amount in (*granted, *((h.resource, h.amount) for h in self.holds)):
            left[resource] = left.get(resource, 0.0) - amount
        return {name: round(amount, 4) for name, amount in left.items() if amount >= _LEAST}

    async def fill(self, available: Amounts | None = None) -> None:
        """Hold what is missing, as far as it is available."""
        missing = self.missing()
        if available is not None:
            missing = {name: min(n, available.get(name, 0.0)) for name, n in missing.items()}
        wanted = [(name, part) for name, amount in missing.items() for part in _parts(name, amount)]
        if wanted:
            self.holds += await asyncio.to_thread(self._take, wanted)

    async def gpu_ids(self) -> list[str]:
        """Of those that are held."""
        for hold in [each for each in self.holds if each.resource == GPU and not each.gpu_id]:
            [hold.gpu_id] = await gpu_ids_in(hold.group, 0, 1)
        return [hold.gpu_id for hold in self.holds if hold.gpu_id]

    def give_up(self, amounts: Amounts, gpu_ids: list[str]) -> list[Any]:
        """Returns the groups to remove, so that these GPUs and at least so much are free."""
        wanted = dict(amounts)
        chosen = [hold for hold in self.holds if hold.gpu_id in gpu_ids]
        for hold in sorted(self.holds, key=lambda hold: hold.amount):
            if hold.resource != GPU and wanted.get(hold.resource, 0) > _LEAST / 2:
                wanted[hold.resource] -= hold.amount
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


async def gpu_ids_in(group: Any, bundle: int, count: int) -> list[str]:
    """Ray tells them only to a task that runs there."""
    inside = PlacementGroupSchedulingStrategy(group, bundle)
    task = _gpu_ids.options(num_gpus=count, scheduling_strategy=inside).remote()
    try:
        return list(await asyncio.wait_for(task, _TIME_TO_READ))
    except TimeoutError:
        ray.cancel(task)
        raise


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
_gpu_ids: Any = ray.remote(num_cpus=0, max_calls=0)(lambda: [*map(str, ray.get_gpu_ids())])
