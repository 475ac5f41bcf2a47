import pytest

from tidecell.messages.signals import NodeSignals, ReplicaSignals
from tidecell.node.crowding import Crowding
from tidecell.node.isolation import Confinement

HELD = {
    "service": Confinement(online=True),
    "firm": Confinement(),
    "batch": Confinement(batch=True),
}


def is_crowded(crowding, outside=0.1, wait=1.0, **cpus):
    replicas = [ReplicaSignals(name, cpu, cpu_wait=wait) for name, cpu in cpus.items()]
    crowding.observe(NodeSignals("n", replicas=replicas, outside_cpu=outside), HELD, cpus=8)
    return crowding.is_crowded


@pytest.mark.parametrize(
    ("uses", "crowded"),
    [
        ({"service": 1, "batch": 6.9}, False),
        ({"service": 7.9, "batch": 0.0}, False),
        ({"outside": 2, "batch": 6}, False),
        ({"outside": 8}, True),
        ({"firm": 7.9, "batch": 0.0}, True),
        ({"outside": 1, "batch": 0.003}, True),
        ({"outside": 1, "batch": 0.003, "wait": 0.0}, False),
    ],
)
def test_a_machine_is_crowded_when_others_than_services_would_starve_batch_work(uses, crowded):
    assert is_crowded(Crowding(), **uses) is crowded


def test_it_is_crowded_until_it_is_measured_and_for_a_while_after_a_crowd():
    crowding = Crowding()
    assert is_crowded(crowding, outside=None)
    assert is_crowded(crowding, outside=8)
    assert [is_crowded(crowding) for _ in range(6)] == [True] * 5 + [False]
