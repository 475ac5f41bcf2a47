"""An array that is submitted in slices is refused whole, at first, or not at all."""

from dataclasses import replace

import pytest

from tests.harness import Tenant, World, job, nodes
from tidecell.messages import inputs
from tidecell.messages.reasons import RefusedError


@pytest.mark.parametrize(
    ("documents", "cause"),
    [
        ([job("a", array=9, gpu=9)], "a can never run"),
        ([job("taken", array=9)], "unfinished job named taken-7"),
        ([job("served", array=9)], "service named served-7"),
        ([job("a", array=9), job("a-7")], "unfinished job named a-7"),
        ([job("a", array=6, tenant="few"), job("b", array=6, tenant="few")], "10 jobs, not 12"),
    ],
)
def test_a_promise_is_refused_for_any_of_its_jobs(documents, cause):
    world = World(nodes(1, 8), Tenant(name="few", max_queued=10))
    world.submit("taken-7")
    world.deploy("served-7")
    promised = tuple(zip((100, 200), documents, strict=False))
    with pytest.raises(RefusedError, match=cause):
        world.tell(inputs.Apply(promised=promised))


def test_a_promised_job_is_taken_by_a_queue_that_has_filled_since():
    world = World(nodes(1, 1), Tenant(name="few", max_queued=1))
    world.submit("runs", tenant="few", gpu=1)
    world.submit("waits", tenant="few", gpu=1)
    world.submit_together(replace(world.submission("promised", tenant="few", gpu=1), counts_as=0))
    assert world.state("promised") == "waiting"
