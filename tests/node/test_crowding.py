import os
import subprocess
from pathlib import Path

import pytest

from tests.live import eventually
from tidecell.messages.signals import NodeSignals, ReplicaSignals
from tidecell.node.cgroups import Cgroups
from tidecell.node.crowding import Crowding
from tidecell.node.isolation import Confinement, Isolation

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


def test_it_is_crowded_until_it_is_measured_and_while_a_crowd_thins():
    crowding = Crowding()
    assert is_crowded(crowding, outside=None)
    assert is_crowded(crowding, outside=8)
    assert [is_crowded(crowding, outside=1) for _ in range(6)] == [True] * 5 + [False]
    assert [is_crowded(crowding, outside=cpus) for cpus in (8, 0.1)] == [True, False]


@pytest.mark.skipif(not Path("/proc/self/autogroup").exists(), reason="it needs autogroups")
def test_with_no_cgroups_batch_work_is_very_nice_only_beside_a_service_and_no_crowd(tmp_path):
    isolation = Isolation(Cgroups("x", tmp_path), [{0}])
    alone = {"batch": Confinement(batch=True, priority="P2")}
    with subprocess.Popen("cat", stdin=subprocess.PIPE, start_new_session=True) as job:

        def session_nice(held):
            isolation.renice(held, {"batch": [job.pid]})
            return int(Path(f"/proc/{job.pid}/autogroup").read_text().split()[-1])

        for held, crowded, nice in ((alone, False, 3), (HELD, False, 19), (HELD, True, 5)):
            isolation.is_crowded = crowded
            eventually(lambda held=held, nice=nice: session_nice(held) == nice)
        assert os.getpriority(os.PRIO_PROCESS, job.pid) == max(8, os.nice(0))
