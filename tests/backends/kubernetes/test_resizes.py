import msgspec
import pytest

from tests.kubernetes.objects import container, pod
from tidecell.backends.kubernetes.client.objects import Pod
from tidecell.backends.kubernetes.cluster.resizes import held_by


def status_of(name, allocated, actual):
    resources = {"resources": {"requests": {"cpu": actual}}} if actual else {}
    return {"name": name, "allocatedResources": {"cpu": allocated}} | resources


def cpus(made, **status):
    return held_by(msgspec.convert(made | {"status": status}, Pod))["cpu"] / 1000


@pytest.mark.parametrize(
    ("asked", "allocated", "actual", "pending", "held"),
    [
        (1, 60, 60, "", 60),
        (1, 1, 60, "", 60),
        (1, 60, None, "", 60),
        (1, 1, 1, "", 1),
        (60, 1, 1, "Deferred", 60),
        (600, 1, 1, "Infeasible", 1),
    ],
)
def test_a_pod_holds_the_most_of_its_sizes(asked, allocated, actual, pending, held):
    condition = {"type": "PodResizePending", "status": "True", "reason": pending}
    statuses = [status_of("main", allocated, actual)]
    assert cpus(pod("p", cpu=asked), containerStatuses=statuses, conditions=[condition]) == held


def test_sidecars_and_whole_pods_are_resized_too():
    made = pod("p", initContainers=[container("side", restartPolicy="Always")])
    assert cpus(made, initContainerStatuses=[status_of("side", 8, 8)]) == 9
    made = pod("p", resources={"requests": {"cpu": 2}}, overhead={"cpu": 1})
    assert cpus(made, allocatedResources={"cpu": 9}) == 9
