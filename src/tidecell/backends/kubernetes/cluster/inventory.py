"""Telling the core which nodes there are, how they stand, and what others use of them."""

import time
from collections.abc import Callable
from contextlib import suppress
from math import inf

from tidecell.backends.discovered import DiscoveredHardware, Machine
from tidecell.backends.kubernetes import vocabulary
from tidecell.backends.kubernetes.claims.usage import Usage
from tidecell.backends.kubernetes.client.amounts import Amounts, offered, resource_name
from tidecell.backends.kubernetes.client.objects import Node, Pod
from tidecell.backends.kubernetes.cluster.autoscalers import is_being_removed
from tidecell.backends.kubernetes.cluster.cache import ClusterCache, Resident
from tidecell.backends.kubernetes.cluster.devices import claimable_in, devices_of
from tidecell.backends.protocol import CoreHandle
from tidecell.messages.inputs import NodeReport
from tidecell.messages.records import Conditions
from tidecell.messages.states import NodeState
from tidecell.specs import NodeType
from tidecell.specs.base import DEFAULT_POOL
from tidecell.specs.quantities import thousandths

_ADVICE = "on Kubernetes nodes are discovered: label them with tidecell.io/pool, /rack and /type"
# Changing the hardware can rebuild the core, so the next change waits, and longer if that was slow.
_SETTLE, _SETTLE_FACTOR, _TRY_AGAIN = 1.0, 10, 30.0

Booked = Callable[[Pod], tuple[int, int] | None]  # The CPU and memory that the core counts for it.


class Inventory:
    """Turns the cluster's nodes into a configuration and into reports for the core."""

    def __init__(self, cache: ClusterCache, booked: Booked, usage: Usage) -> None:
        self.hardware = DiscoveredHardware(self._machines, _ADVICE)
        self.dirty: set[str] = set()
        # It is given the pools.
        self.on_emptied: Callable[[set[str], CoreHandle], None] = lambda *_: None
        self._cache = cache
        self._booked = booked
        self._usage = usage
        self._levels: dict[str, dict[str, list[list[int]]]] = {}
        self._told: dict[str, NodeReport] = {}
        self._unready: dict[str, float] = {}  # Since when, for those that are not yet lost.
        self._lost: set[str] = set()
        self._exact: set[str] = set()  # The pools with exact GPUs.
        self._adopt_at = self._settled_at = 0.0
        cache.nodes.listeners.append(self._node_changed)
        cache.on_move = self._moved
        cache.devices.listeners.append(lambda _: self._outdate())
        usage.listeners.append(lambda node: self.dirty.add(node))

    @property
    def due(self) -> float:
        timeout = self._cache.configuration.settings.node_timeout
        return min(self._adopt_at, min(self._unready.values(), default=inf) + timeout)

    def is_lost(self, node: str) -> bool:
        return node in self._lost

    def restored(self, conditions: Conditions) -> None:
        self._lost = {name for name, each in conditions.nodes.items() if each.reported == "lost"}
        self._adopt_at = 0.0
        self.reconfigured()

    def reconfigured(self) -> None:
        self._told.clear()
        self.dirty.update(self._cache.configuration.nodes)
        pools = self._cache.configuration.pools.values()
        if (exact := {pool.name for pool in pools if pool.gpus == "exact"}) != self._exact:
            self._exact = exact
            self._cache.devices.set_exact(exact)
            self._outdate()

    def measured(self, node: str, levels: dict[str, list[list[int]]]) -> None:
        if levels != self._levels.get(node, {}):
            self._levels[node] = levels
            self._outdate()

    def adopt(self, core: CoreHandle) -> None:
        if self._adopt_at > core.steady:
            return
        # Work must leave a node before the node can leave the core.
        for name in core.configuration.nodes:
            if not self._cache.node(name):
                self._lost.add(name)
                core.accept(NodeReport(name, "lost", removed=True))
        pools = {node.pool for node in core.configuration.nodes.values()}
        self.on_emptied(pools - set(map(_pool_of, self._cache.nodes.items.values())), core)
        began = time.thread_time()
        is_whole = self.hardware.adopt(core)
        self._settled_at = core.steady + max(_SETTLE, _SETTLE_FACTOR * (time.thread_time() - began))
        self._adopt_at = inf if is_whole else max(self._settled_at, core.steady + _TRY_AGAIN)
        known = core.configuration.nodes.keys()
        self._lost &= known
        self._levels = {name: each for name, each in self._levels.items() if name in known}

    def report(self, core: CoreHandle) -> None:
        configuration = core.configuration
        overdue = core.steady - configuration.settings.node_timeout
        self.dirty.update(name for name, since in self._unready.items() if since <= overdue)
        dirty, self.dirty = self.dirty, set()
        for name in sorted(dirty):
            if not (known := configuration.nodes.get(name)):
                self._unready.pop(name, None)
                continue
            node = self._cache.node(name)
            report = NodeReport(name, self._state_of(name, node, core.steady, overdue))
            report.removed = not node or is_being_removed(node)
            if node:
                self._count_outsiders(node, configuration.node_types[known.type], report)
            # The core sets aside only what is free, so it must hear again as its own work goes.
            if report.amounts or report.which_gpus or report != self._told.get(name):
                core.accept(report)
                self._told[name] = report

    def _state_of(self, name: str, node: Node | None, now: float, overdue: float) -> NodeState:
        if node and node.is_ready:
            self._unready.pop(name, None)
            self._lost.discard(name)
            return "cordoned" if node.spec.unschedulable else "ready"
        if node and name not in self._lost and self._unready.setdefault(name, now) > overdue:
            return "unready"
        self._unready.pop(name, None)
        self._lost.add(name)
        return "lost"

    def _count_outsiders(self, node: Node, node_type: NodeType, report: NodeReport) -> None:
        left, exact = offered(node.status.allocatable), self._cache.is_exact(report.node)
        gpus = node_type.gpu * node_type.time_slices.get("gpu", 1)
        left["gpu"] = gpus if exact else left["gpu"]
        if published := self._cache.devices.on(report.node).amounts:
            outside, report.which_gpus = self._usage.outside_on(report.node)
            left.update(published - outside)
        for each in self._cache.on.get(report.node, {}).values():
            if not each.amounts:
                continue
            if booked := self._booked(each.pod):
                # A resize, or a container that a webhook added.
                for resource, amount in zip(("cpu", "memory"), booked, strict=True):
                    left[resource] -= max(0, each.amounts[resource] - amount)
            else:
                left.subtract(each.amounts)
                left["gpu"] -= len(gpus_of(each.pod)) * exact
        sizes = {"memory": node_type.memory, "disk": node_type.disk}
        has = {"cpu": thousandths(node_type.cpu), **sizes, **node_type.custom}
        report.amounts = {
            name: most - left[name] for name, most in has.items() if left[name] < most
        }
        report.gpus = gpus - max(0, min(gpus, left["gpu"]))

    def _machines(self) -> dict[str, Machine]:
        return {
            node.metadata.name: self._machine(node) for node in self._cache.nodes.items.values()
        }

    def _machine(self, node: Node) -> Machine:
        name, labels = node.metadata.name, node.metadata.labels
        room, capacity = offered(node.status.allocatable), offered(node.status.capacity)
        size = room["cpu"], room["memory"]
        # A device that is unhealthy for now makes no other type. It is reported as in use.
        for resource in (resource_name(key) for key in node.status.capacity if "/" in key):
            room[resource] = capacity[resource]
        published = self._cache.devices.on(name)
        room.update(published.amounts)
        del room["gpu"]
        is_exact = _pool_of(node) in self._exact
        devices = claimable_in(published) if published.card else devices_of(node, is_exact)
        names = [key for key, amount in room.items() if amount]
        daemons = (r.amounts for r in self._cache.on.get(name, {}).values() if _is_daemon(r))
        room -= sum(filter(None, daemons), Amounts())
        return Machine(
            pool=_pool_of(node),
            rack=labels.get(vocabulary.RACK) or None,
            labels=labels,
            type=labels.get(vocabulary.TYPE) or None,
            gpu=devices.gpu,
            gpu_model=devices.model,
            gpu_memory=devices.memory,
            size=size,
            room={key: room[key] for key in sorted(names)},
            levels=self._levels.get(name) or published.levels(),
            mig=devices.mig,
            replicas=devices.replicas,
            reports_lack=True,
        )

    def _outdate(self) -> None:
        self._adopt_at = min(self._adopt_at, self._settled_at)

    def _node_changed(self, old: Node | None, new: Node | None) -> None:
        self.dirty.update(each.metadata.name for each in (old, new) if each)
        if not (old and new and _hardware_of(old) == _hardware_of(new)):
            self._outdate()

    def _moved(self, resident: Resident) -> None:
        has_come = self._cache.resident(resident.pod.uid) is resident
        if not (has_come and self._is_as_booked(resident)):
            self.dirty.add(resident.node)
        if _is_daemon(resident):
            self._outdate()

    def _is_as_booked(self, resident: Resident) -> bool:
        """Whether the core already counts all that it holds."""
        booked, held = self._booked(resident.pod), resident.amounts
        return bool(booked and held and held["cpu"] <= booked[0] and held["memory"] <= booked[1])


def gpus_of(pod: Pod) -> tuple[int, ...]:
    """Those that Tidecell picked for it."""
    listed = pod.metadata.annotations.get(vocabulary.GPUS, "")
    with suppress(ValueError):
        return tuple(dict.fromkeys(map(int, listed.split(","))))
    return ()


def _hardware_of(node: Node) -> object:
    return node.metadata.labels, node.status.allocatable, node.status.capacity


def _is_daemon(resident: Resident) -> bool:
    """A static pod belongs to its node. A guest is counted by the core, whoever owns it."""
    owner = resident.pod.controller
    is_guest = resident.pod.spec.scheduler_name == vocabulary.SCHEDULER
    return owner is not None and owner.kind in ("DaemonSet", "Node") and not is_guest


def _pool_of(node: Node) -> str:
    return node.metadata.labels.get(vocabulary.POOL) or DEFAULT_POOL
