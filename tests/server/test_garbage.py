"""Old garbage is collected when memory has doubled for the jobs that there are, and no sooner."""

import gc
import sys
import weakref

import pytest

from tidecell.server.tasks.garbage import Collector, making_old_objects


class Loop:
    def __init__(self):
        self.itself, self.ballast = self, [object() for _ in range(2 * sys.getallocatedblocks())]


@pytest.mark.parametrize(("workloads", "is_collected"), [(0, True), (100_000, False)])
def test_memory_that_new_jobs_explain_causes_no_collection(workloads, is_collected):
    gc.collect()
    gc.disable()
    try:
        collector, garbage = Collector(0), weakref.ref(Loop())
        collector.collect_if_due(workloads)
        assert (garbage() is None) == is_collected
    finally:
        gc.enable()


def test_a_large_core_is_old_at_once_and_can_still_be_collected():
    with making_old_objects():
        core = [[] for _ in range(100_000)]
    try:
        assert any(each is core for each in gc.get_objects(generation=2))
    finally:
        gc.freeze()  # As the tests' imports were before.
