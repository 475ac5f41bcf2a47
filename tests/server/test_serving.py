"""When a change to a service reaches its routes."""

import asyncio
from types import SimpleNamespace

import pytest

from tests.harness import World, nodes
from tests.live import soon
from tidecell.messages import inputs
from tidecell.messages.access import Access
from tidecell.messages.actions import Stop
from tidecell.server.services.serving import Serving


@pytest.mark.anyio
async def test_a_large_services_changes_are_gathered_but_never_past_a_drain(tmp_path):
    world, stopped = World(nodes(26, gpu=8)), asyncio.Event()
    world.address = "127.0.0.1:1"
    backend = SimpleNamespace(stop=lambda _: stopped.set())
    writer = SimpleNamespace(core=world.core, access=Access(), backend=backend, tell=lambda _: None)
    serving = Serving(tmp_path, "127.0.0.1", writer)

    def scale(name, replicas):
        world.tell(inputs.Scale(world.service_ids[name], replicas))
        writer.on_services([world.service_ids[name]])

    def routed(name):
        return len(serving.routing.routes[world.service_ids[name]].endpoints)

    for name, replicas in (("small", 2), ("large", 202)):
        world.deploy(name, gpu=1, replicas=replicas, probe="none", gateway=False)
    writer.on_services(list(world.service_ids.values()))
    scale("small", 1), scale("large", 201)
    assert (routed("small"), routed("large")) == (1, 202)
    await soon(lambda: routed("large") == 201)
    scale("large", 200)
    writer.drain(Stop("gone", "n1", 0))
    assert routed("large") == 200
    await stopped.wait()
