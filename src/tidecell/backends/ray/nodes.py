"""Ray's nodes, as the machines that the core knows."""

import asyncio
import logging
import re
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from math import floor
from typing import Any

import ray

from tidecell.backends.discovered import Machine
from tidecell.backends.ray.holds import CPU, GPU
from tidecell.backends.ray.protocol import Description
from tidecell.backends.ray.versions import some_of
from tidecell.specs.base import DEFAULT_POOL, is_name
from tidecell.specs.hardware import BUILT_IN_RESOURCES, MAX_GPUS_IN_NODE

_NOT_USED_UP = ("object_store_memory", *(name for name in BUILT_IN_RESOURCES if name != "memory"))
_TIME_TO_REJOIN, _LOOK_EVERY = 120.0, 0.5  # A raylet takes a minute to give up on its old head.

_log = logging.getLogger(__name__)


@dataclass(slots=True, frozen=True)
class RayNode:
    """One node as Ray lists it."""

    id: str
    name: str  # The one that it would like.
    host: str
    resources: dict[str, float]  # Those that work can use up.
    labels: dict[str, str]


async def living_nodes() -> dict[str, RayNode]:
    rows = await asyncio.to_thread(ray.nodes)
    return {row["NodeID"]: _node_of(row) for row in rows if row["Alive"]}


def await_nodes(names: Collection[str]) -> None:
    """For a new head. Until a node is back, its jobs may still run, and their files are on it."""

    def missing() -> set[str]:
        return set(names) - {_node_of(row).name for row in ray.nodes() if row["Alive"]}

    give_up_at = time.monotonic() + _TIME_TO_REJOIN
    if absent := missing():
        _log.info("waiting up to two minutes for %s to join again", some_of(absent))
    while missing() and time.monotonic() < give_up_at:
        time.sleep(_LOOK_EVERY)


def _node_of(row: dict[str, Any]) -> RayNode:
    host, stated = row["NodeManagerAddress"], row["NodeName"]
    name = re.sub(r"[^A-Za-z0-9._-]", "-", stated if stated != host else row["NodeManagerHostname"])
    name = name.lstrip("._-")[:100] or row["NodeID"][:12]
    resources = {
        name: amount
        for name, amount in row["Resources"].items()
        if is_name(name) and name not in _NOT_USED_UP and "_group_" not in name and amount
    }
    return RayNode(row["NodeID"], name, host, resources, dict(row["Labels"]))


def gpus_of(description: Description) -> int:
    return min(MAX_GPUS_IN_NODE, description.gpus)


def room_of(resources: dict[str, float], rounded: Callable[[float], int]) -> dict[str, int]:
    """In the core's names and units."""
    room = {name: rounded(amount) for name, amount in resources.items() if name not in (CPU, GPU)}
    return room | ({"cpu": round(resources[CPU] * 1000)} if CPU in resources else {})


def machine_of(node: RayNode, description: Description) -> Machine:
    def label(key: str) -> str | None:
        value = node.labels.get(f"tidecell.io/{key}", "")
        return value if is_name(value) else None

    room = room_of(node.resources, floor) | {"disk": description.disk} | description.mig
    return Machine(
        pool=label("pool") or DEFAULT_POOL,
        rack=label("rack"),
        labels=node.labels,
        type=label("type"),
        gpu=gpus_of(description),
        gpu_model=description.gpu_model,
        gpu_memory=description.gpu_memory,
        size=(room["cpu"], room.get("memory", 0)),
        room=dict(sorted(room.items())),
        levels=description.levels,
    )
