"""Following Ray's nodes as they join and leave, holding them, and telling the core."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from math import ceil, floor, inf
from typing import Any

import ray
from ray.exceptions import RayError

from tidecell.backends.discovered import DiscoveredHardware, Machine
from tidecell.backends.leader_guard import LeaderGuard
from tidecell.backends.protocol import CoreHandle
from tidecell.backends.ray import groups
from tidecell.backends.ray.holds import CPU, GPU, Hold, Holds
from tidecell.backends.ray.internals import available_resources_per_node
from tidecell.backends.ray.links import Link, kill_actor
from tidecell.backends.ray.nodes import RayNode, gpus_of, living_nodes, machine_of, room_of
from tidecell.backends.ray.protocol import ACTOR_PREFIX, NODE_ID, Description
from tidecell.backends.tasks import Tasks
from tidecell.messages.inputs import NodeReport
from tidecell.specs import Configuration, InputError

_ADVICE = (
    "on Ray nodes are discovered: start them with the labels tidecell.io/pool, /rack and /type"
)
_LOOK_EVERY, _TRY_AGAIN = 1.0, 30.0

_log = logging.getLogger(__name__)


@dataclass(eq=False, repr=False)
class Membership:
    """The nodes of the Ray cluster, each with its link."""

    _identity: str
    leader_guard: LeaderGuard
    _selector: dict[str, str]
    _tasks: Tasks
    # It follows a node's replicas for as long as the node is there.
    _attend: Callable[[Link], Coroutine[Any, Any, None]]

    def __post_init__(self) -> None:
        self.prefix = f"tidecell {self._identity}"  # Of its placement groups' names.
        self.links: dict[str, Link] = {}
        self.hardware = DiscoveredHardware(self._machines, _ADVICE)
        self.wake: Callable[[], None] = lambda: None
        self._known = Configuration()
        self._task_of: dict[Link, asyncio.Task[None]] = {}
        self._told: dict[str, NodeReport] = {}
        self._removed: set[str] = set()  # The names of those that an admin took out.
        self._adopted: object = None
        self._adopt_at = 0.0

    async def open(self, known: Configuration) -> dict[str, Any]:
        """Take over from an earlier server. Returns its grants' groups, by their first attempts."""
        self._known = known
        nodes = await living_nodes()
        await self._leave_others(nodes)
        self._follow(nodes)
        by_id, stale, grants = {link.node.id: link for link in self.links.values()}, [], {}
        for (kind, key, *_), group, row in await asyncio.to_thread(list, groups.named(self.prefix)):
            if kind == "grant":
                grants[key] = group
            elif (link := by_id.get(key)) and row["state"] == "CREATED":
                ((resource, amount),) = row["bundles"][0].items()
                link.holds.holds.append(Hold(group, resource, amount))
            else:
                stale.append(group)
        await self.leader_guard.holds()
        await asyncio.to_thread(groups.remove, stale)
        return grants

    async def run(self) -> None:
        while True:
            try:
                self._follow(await living_nodes())
                await self._hold_what_is_free()
            except Exception as error:
                _log.warning("cannot ask Ray about its nodes: %r", error)
            is_starting = any(link.is_starting for link in self.links.values())
            await asyncio.sleep(_LOOK_EVERY / 10 if is_starting else _LOOK_EVERY)

    async def give_back(self) -> None:
        await asyncio.gather(*(link.retire() for link in self.links.values()))
        # By name, since a hold that was being taken is in no list yet.
        await asyncio.to_thread(groups.remove, (each for _, each, _ in groups.named(self.prefix)))

    async def settle(self, link: Link, available: dict[str, float] | None = None) -> None:
        """Hold what is missing, and note what could not be. The caller has the lock."""
        if link.is_gone or not link.description:
            return
        await self.leader_guard.holds()
        await link.holds.fill(available)
        missing, numbers = link.holds.missing(), link.description.gpu_ids
        lacking: tuple[int, ...] = ()
        if missing.pop(GPU, 0):
            ours = {numbers.get(i) for i in await link.holds.gpu_ids()} | link.holds.granted_gpus()
            lacking = tuple(gpu for gpu in range(gpus_of(link.description)) if gpu not in ours)
        if link.outside != (missing, lacking):
            link.outside = missing, lacking
            self.wake()

    def restored(self) -> None:
        self._told.clear()
        self._adopted = None

    def sync(self, core: CoreHandle) -> None:
        before = self._known = core.configuration
        # A node that Ray has replaced under the same name has lost its work too.
        for name, node in before.nodes.items():
            if name not in self.links or self.links[name].node.id != node.labels.get(NODE_ID):
                self._report(core, NodeReport(name, "lost", removed=name in self._removed))
        described = [(link.node.id, link.description) for link in self.links.values()]
        if described != self._adopted or core.steady >= self._adopt_at:
            self._adopted = described
            self._adopt_at = inf if self.hardware.adopt(core) else core.steady + _TRY_AGAIN
        self._known = core.configuration
        self._told = {name: told for name, told in self._told.items() if name in self._known.nodes}
        for name, link in self.links.items():
            known = self._known.nodes.get(name)
            if known and known.labels.get(NODE_ID) == link.node.id:
                self._report(core, self._report_of(link))

    def _report(self, core: CoreHandle, report: NodeReport) -> None:
        if report != self._told.get(report.node):
            core.accept(report)
            self._told[report.node] = report

    def _report_of(self, link: Link) -> NodeReport:
        if link.fault or link.outside is None:
            return NodeReport(link.name, "unready")
        (missing, gpus), has = link.outside, room_of(link.node.resources, floor)
        node_type = self._known.node_types[self._known.nodes[link.name].type]
        least = {"cpu": round(node_type.cpu * 1000), "memory": node_type.memory, **node_type.custom}
        # A node that is larger than its type has that much to spare.
        used = {n: v - (has.get(n, 0) - least.get(n, 0)) for n, v in room_of(missing, ceil).items()}
        amounts = {name: amount for name, amount in used.items() if amount > 0}
        fault = link.image_gpus_fault
        return NodeReport(link.name, "ready", len(gpus), amounts, gpus, image_gpus_fault=fault)

    async def _leave_others(self, nodes: dict[str, RayNode]) -> None:
        """Of nodes that are no longer selected, before their work is started elsewhere."""
        others = {id_: node for id_, node in nodes.items() if not self._manages(node)}
        had = {node.labels.get(NODE_ID) for node in self._known.nodes.values()}
        if others == nodes and had & others.keys():
            # It is likelier a typing error than a wish to kill all that runs.
            raise InputError("no node has that --ray-label; --tear-down gives all nodes back")
        leaving = []
        for name in await asyncio.to_thread(ray.util.list_named_actors):
            id_ = name.removeprefix(ACTOR_PREFIX)
            if id_ in others:
                leaving.append(self._link(others[id_].name, others[id_]).retire())
            elif id_ != name and id_ not in nodes and id_ in had:
                leaving.append(asyncio.to_thread(kill_actor, id_))
        await asyncio.gather(*leaving)

    def _follow(self, living: dict[str, RayNode]) -> None:
        nodes = {id_: node for id_, node in living.items() if self._manages(node)}
        for link in [link for link in self.links.values() if link.node.id not in nodes]:
            del self.links[link.name]
            (self._removed.add if link.has_left else self._removed.discard)(link.name)
            self._task_of.pop(link).cancel()
            self._tasks.start(link.close())
            self.wake()
        names = {node.labels.get(NODE_ID): name for name, node in self._known.nodes.items()}
        new = nodes.keys() - {link.node.id for link in self.links.values()}
        for id_ in sorted(new, key=lambda id_: (id_ not in names, id_)):
            node = nodes[id_]
            name = names.get(id_, node.name)
            name = f"{name}-{id_[:6]}" if name in self.links else name
            link = self.links[name] = self._link(name, node)
            self._task_of[link] = self._tasks.start(self._attend(link))

    def _link(self, name: str, node: RayNode) -> Link:
        holds = Holds(self.prefix, node.id, node.resources)
        return Link(name, node, self._identity, self.leader_guard, holds)

    async def _hold_what_is_free(self) -> None:
        """Each node in a task of its own, lest a slow one delay the news of another's death."""
        links = [link for link in self.links.values() if link.description]
        if short := [link for link in links if link.outside != ({}, ()) or link.holds.missing()]:
            available = await asyncio.to_thread(available_resources_per_node)
            for link in short:
                self._tasks.start(self._top_up(link, available.get(link.node.id, {})))

    async def _top_up(self, link: Link, available: dict[str, float]) -> None:
        if not link.holds.lock.locked():
            async with link.holds.lock:
                with suppress(RayError, TimeoutError):
                    await self.settle(link, available)

    def _manages(self, node: RayNode) -> bool:
        return CPU in node.resources and self._selector.items() <= node.labels.items()

    def _machines(self) -> dict[str, Machine]:
        machines = {}
        for name, link in self.links.items():
            if description := link.description or self._last_description(link):
                machines[name] = machine_of(link.node, description)
        return machines

    def _last_description(self, link: Link) -> Description | None:
        if not (node := self._known.nodes.get(link.name)):
            return None
        known = self._known.node_types[node.type]
        mig = {name: count for name, count in known.custom.items() if name.startswith("mig-")}
        return Description(
            "", "", known.gpu, known.gpu_model, known.gpu_memory, known.disk, mig=mig
        )
