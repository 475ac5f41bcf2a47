from types import SimpleNamespace

import pytest

from tests.backends.kubernetes.listed import Listed
from tests.harness import World, owns
from tests.kubernetes.objects import node, nodes, pod
from tests.kubernetes.sliced import sliced
from tidecell.backends.kubernetes.claims.usage import Usage
from tidecell.backends.kubernetes.cluster.inventory import Inventory
from tidecell.control import Core
from tidecell.messages.inputs import Apply
from tidecell.server.batch import Batch
from tidecell.specs import Pool


def discovered(*items, pools=()):
    cache, core = Listed(*items).cache, Batch(Core(), 0.0, 0)
    core.accept(Apply(configuration=core.configuration.applying(pools)))
    inventory = Inventory(cache, lambda _: None, Usage(cache, "store"))
    cache.configuration = core.configuration
    inventory.reconfigured()
    inventory.adopt(core)
    cache.configuration = core.configuration
    inventory.reconfigured()
    return inventory, core


def daemon(name, cpu, on, scheduler="default-scheduler"):
    made = pod(name, cpu=cpu, nodeName=on, schedulerName=scheduler)
    made["metadata"]["ownerReferences"] = [{"kind": "DaemonSet", "controller": True}]
    return made


def test_daemons_come_out_of_their_own_nodes_unless_they_are_guests():
    daemons = daemon("a", 2, "n1"), daemon("b", 16, "n2"), daemon("guest", 30, "n1", "tidecell")
    found = discovered(*nodes(2), *daemons)[1].configuration.node_types["8xa100"]
    assert (found.cpu, found.least.cpu, found.custom) == (62, 48, {"pods": 109})


def test_nodes_that_have_a_little_less_hold_whole_jobs_and_break_no_guarantee():
    smaller = node("n3", allocatable={"memory": "511Gi"})
    inventory, core = discovered(*nodes(2), smaller, daemon("large", 16, "n1"))
    world = World()
    world.tell(Apply(configuration=core.configuration.applying([owns("a", 3)])))
    inventory.report(SimpleNamespace(configuration=core.configuration, steady=0, accept=world.tell))
    world.submit_many("job", 3, tenant="a", gpu=8)
    assert (len(world.running()), world.alerts()) == (3, [])


@pytest.mark.parametrize(
    ("way", "name", "resource", "part", "memory"),
    [
        ("mixed", "a100-mig", "mig-3g.40gb", 1 / 2, 40),
        ("mixed and shared", "a100-mig-shared2", "mig-3g.40gb.shared", 1 / 4, 20),
        ("single", "16xa100-3g.40gb", "gpu", 1 / 2, 40),
        ("time-slicing", "8xa100-shared10", "gpu", 1 / 10, 8),
        ("renamed", "a100-shared4", "nvidia.com.gpu.shared", 1 / 4, 20),
        ("hami", "8xa100-shared10", "gpu", 1 / 10, 8),
    ],
)
def test_eight_cards_are_eight_however_they_are_divided(way, name, resource, part, memory):
    inventory, core = discovered(sliced("n1", way))
    inventory.report(core)
    [found], [status] = core.configuration.node_types.values(), core.core.nodes()
    assert (found.name, status.gpu, status.outside_gpus) == (name, 8, [])
    assert tuple(map(float, found.slice_of(resource))) == (part, memory * 2**30)


def test_an_exact_pool_gives_out_the_cards_behind_the_time_slices():
    _, core = discovered(sliced("n1", "time-slicing"), pools=[Pool(name="default", gpus="exact")])
    [found] = core.configuration.node_types.values()
    assert (found.gpu, found.time_slices) == (8, {})
