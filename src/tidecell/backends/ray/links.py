"""The server's side of each node: its actor and its holds."""

import asyncio
from contextlib import suppress
from importlib.metadata import version
from typing import Any

import ray
from ray.exceptions import ActorDiedError, RayError, RayTaskError

from tidecell.backends.leader_guard import LeaderGuard
from tidecell.backends.ray import protocol
from tidecell.backends.ray.actor import NodeActor
from tidecell.backends.ray.holds import GPU, Holds
from tidecell.backends.ray.nodes import RayNode
from tidecell.messages.signals import IMAGE_GPUS, Check

FOREIGN = "a Tidecell with another state folder holds it"

_TRY_AGAIN, _TIME_TO_RETIRE = 0.25, 30.0
_STARTING = "its actor has yet to start"
_VERSION = version("tidecell")


class GoneError(Exception):
    """The node has left."""


class Link:
    """The server's connection to one node's actor."""

    def __init__(
        self, name: str, node: RayNode, identity: str, leader_guard: LeaderGuard, holds: Holds
    ) -> None:
        self.name = name
        self.node = node
        self.holds = holds
        self.description: protocol.Description | None = None
        self.fault = _STARTING  # Empty while that answers.
        self.checks: list[Check] = []
        self.outside: tuple[dict[str, float], tuple[int, ...]] | None = None  # Once it is known.
        self.is_gone = False
        self.has_left = False  # It was told to, so it is no loss when it goes.
        self._identity = identity
        self._leader_guard = leader_guard
        self._actor: Any = None
        self._starting = asyncio.Lock()

    @property
    def is_starting(self) -> bool:
        return self.fault == _STARTING or (not self.fault and self.outside is None)

    @property
    def image_gpus_fault(self) -> str:
        return next((c.detail for c in self.checks if c.name == IMAGE_GPUS and not c.works), "")

    async def call(self, method: str, *arguments: Any) -> Any:
        """Until it is answered. Raises GoneError, or what the method itself raised."""
        while True:
            try:
                return await self.try_call(method, *arguments)
            except RayTaskError:
                raise
            except RayError:
                await asyncio.sleep(_TRY_AGAIN)

    async def try_call(self, method: str, *arguments: Any) -> Any:
        if self.is_gone:
            raise GoneError
        # Another store's actor has jobs and attempts with the same names.
        if not (self.description or method in protocol.OPEN_TO_ANY_STORE):
            raise RayError(self.fault)
        actor = self._actor or await self._find_actor()
        await self._leader_guard.holds()
        try:
            answer = await actor.obey.remote(self._leader_guard.term, method, *arguments)
        except ActorDiedError:
            if self._actor is actor:
                self._actor = None
            raise
        # Without this, two servers would copy the same output to a shared log.
        await self._leader_guard.holds()
        return answer

    async def greet(self) -> None:
        """Raises RayError if the actor does not answer, or is not one that will do."""
        found: protocol.Description = await self.try_call("describe")
        if found.identity != self._identity:
            raise RayError(FOREIGN)
        if found.version != _VERSION:
            self._actor.restart.remote()
            await asyncio.sleep(10)
            raise RayError(f"it has Tidecell {found.version}, and the server has {_VERSION}")
        self.description, self.checks = found, found.checks

    async def retire(self) -> None:
        """End the replicas and the actor of a node that is still there, if they are ours."""
        with suppress(RayError, TimeoutError):
            async with asyncio.timeout(_TIME_TO_RETIRE):
                if not await self.call("retire", self._identity):
                    return
        await asyncio.to_thread(kill_actor, self.node.id)

    async def close(self) -> None:
        """The node has left. Ray would keep its actor and its holds waiting for it for ever."""
        self.is_gone = True
        await self._leader_guard.holds()
        await asyncio.to_thread(kill_actor, self.node.id)
        async with self.holds.lock:
            await self.holds.clear()

    async def _find_actor(self) -> Any:
        options = {
            "name": protocol.ACTOR_PREFIX + self.node.id,
            "namespace": protocol.NAMESPACE,
            "lifetime": "detached",
            "get_if_exists": True,
            "max_restarts": -1,
            "num_cpus": 0,
            "label_selector": {protocol.NODE_ID: self.node.id},
        }
        arguments = self.name, self._identity, self.node.host, int(self.node.resources.get(GPU, 0))
        async with self._starting:
            if not self._actor:
                make = ray.remote(NodeActor).options(**options).remote
                self._actor = await asyncio.to_thread(make, *arguments)
        return self._actor


def kill_actor(node_id: str) -> None:
    with suppress(ValueError):  # It has none.
        ray.kill(ray.get_actor(protocol.ACTOR_PREFIX + node_id, protocol.NAMESPACE))
