"""Certain GPUs of a node, to which a platform keeps a workload."""

import pytest

from tests.harness import nodes, owns
from tests.hosted import Hosted

PAIRS = ((0, 1), (2, 3))


@pytest.mark.parametrize(("cell", "count"), [("node", 2), ("gpu", 8)])
@pytest.mark.parametrize(("tenant", "loans"), [("owner", 0), ("other", 1)])
def test_seats_and_loans_get_the_gpus_that_the_platform_names(cell, count, tenant, loans):
    world = Hosted(nodes(2, gpu=4), owns("owner", count, cell))
    world.constraint("job", "n1")
    world.gpu_sets["job"] = {"n2": ((1,), (3,))}
    world.submit("job", gpu=2, tenant=tenant)
    assert (world.gpus_of("job"), world.loans("job")) == ([1, 3], loans)


def test_a_small_cell_is_bound_around_the_gpu_that_is_named():
    world = Hosted(nodes(1, gpu=4), owns("a", 1, "gpu"))
    world.gpu_sets["job"] = {"n1": ((2,),)}
    world.submit("job", gpu=1, tenant="a", priority="P0")
    assert world.gpus_of("job") == [2]


def test_a_set_is_of_use_only_whole():
    world = Hosted(nodes(1, gpu=4))
    for gpu in (0, 3):
        world.gpu_sets[f"on{gpu}"] = {"n1": ((gpu,),)}
        world.submit(f"on{gpu}", gpu=1)
    world.gpu_sets["pair"] = {"n1": PAIRS}
    world.submit("pair", gpu=2)
    assert world.state("pair") == "waiting"


@pytest.mark.parametrize("claimant", [{"priority": "P0"}, {"tenant": "owner"}])
def test_only_the_work_on_one_set_makes_way(claimant):
    world = Hosted(nodes(1, gpu=4), *[owns("owner", 1)] * ("tenant" in claimant))
    for gpu, priority in enumerate(("P3", "P2", "P3", "P3")):
        world.gpu_sets[f"on{gpu}"] = {"n1": ((gpu,),)}
        world.submit(f"on{gpu}", gpu=1, priority=priority)
    world.gpu_sets["pair"] = {"n1": PAIRS[::-1]}
    world.submit("pair", gpu=2, **claimant)
    assert world.gpus_of("pair") in map(list, PAIRS)
    assert len(world.running()) == 3
