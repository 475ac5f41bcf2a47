"""The requests and limits of Tidecell's own pods."""

import pytest

from tests.backends.kubernetes.listed import Listed
from tests.harness import World, nodes
from tidecell.backends.kubernetes.pods.render import Renderer


@pytest.mark.parametrize("stated", [{"memory": "4Gi"}, {}])
@pytest.mark.parametrize("kind", ["submit", "deploy"])
def test_memory_is_always_requested_and_is_a_limit_only_if_it_was_stated(kind, stated):
    world = World(nodes(1, gpu=2, memory="8Gi"))
    getattr(world, kind)("work", gpu=1, **stated)
    [launch] = world.alive.values()
    [main] = Renderer(Listed().cache, "store").pod(launch, "image")["spec"]["containers"]
    requested, limit = (main["resources"][part].get("memory") for part in ("requests", "limits"))
    assert requested in ("4Gi", str(4 * 2**30))
    assert limit == (requested if stated else None)
