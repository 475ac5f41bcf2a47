"""A real server on this machine's own GPUs, which should be idle. `make test-gpu` runs these."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.live import eventually
from tidecell.messages.signals import GPU_SHARES
from tidecell.node.gpus import find_gpus
from tidecell.node.mps import CONTROL, PIPES

GPUS, MI = find_gpus(), 2**20
JOB = [sys.executable, str(Path(__file__).with_name("cuda_job.py"))]

# A driver that is installed and fails is no reason to skip.
pytestmark = pytest.mark.skipif(
    not (GPUS.devices or GPUS.fault), reason="this machine has no whole GPU, so nothing was tried"
)


def report_of(live, job):
    eventually(lambda: live.client.logs(job).endswith("}\n") or live.state_of(job) == "failed")
    assert live.state_of(job) != "failed", live.client.logs(job)
    return json.loads(live.client.logs(job).splitlines()[-1])


def signals_of(live, gpu):
    return live.client.signals("local")["signals"]["gpus"][gpu]


def gpu_of(live, job):
    return live.client.job(job)["replicas"][0]["gpus"][0]


@pytest.fixture
def mps(live):
    """A control daemon of the test's own, by which the server is told to use MPS."""
    if not shutil.which(CONTROL):
        pytest.skip(f"{CONTROL} is missing, so shares were not tried")
    with tempfile.TemporaryDirectory() as folder:
        live.env |= {PIPES: folder, "CUDA_MPS_LOG_DIRECTORY": folder}
        subprocess.run([CONTROL, "-d"], env=live.env, check=True)
        eventually(Path(folder, f"{CONTROL}.pid").exists)
        yield
        subprocess.run([CONTROL], input=b"quit\n", env=live.env, check=True)


def test_discovery_agrees_with_nvidia_smi(live):
    assert not GPUS.fault
    query = ["nvidia-smi", "--query-gpu=uuid,memory.total", "--format=csv,noheader,nounits"]
    listed = dict(row.split(", ") for row in subprocess.check_output(query, text=True).splitlines())
    assert listed.keys() >= set(GPUS.uuids)
    if "CUDA_VISIBLE_DEVICES" not in os.environ and not GPUS.mig:
        assert len(listed) == len(GPUS.uuids)
    if sizes := [int(listed[uuid]) for uuid in GPUS.uuids if listed[uuid].isdigit()]:
        assert GPUS.memory // MI == min(sizes)
    [node] = live.start().client.nodes()
    assert (node["gpu"], node["broken_gpus"]) == (len(GPUS.uuids), [])


def test_each_cuda_job_computes_on_the_card_that_it_was_given(live):
    live.start()
    jobs = [live.submit(f"j{i}", [*JOB, str(MI), "600"], gpu=1) for i in range(len(GPUS.uuids))]
    for job in jobs:
        found = report_of(live, job)
        assert (found["devices"], found["is_right"]) == (1, True)
        assert found["uuid"] == GPUS.uuids[gpu_of(live, job)]


def test_signals_show_a_jobs_memory_and_do_not_take_it_for_an_outsiders(live):
    size = GPUS.memory // 2
    job = live.start().submit("holder", [*JOB, str(size), "600"], gpu=1)
    assert report_of(live, job)["has_allocated"]
    gpu = gpu_of(live, job)
    eventually(lambda: signals_of(live, gpu)["memory_used"] >= size)
    assert (signals_of(live, gpu)["outside_memory"] or 0) < size / 2
    assert signals_of(live, gpu)["busy"] is not None
    assert signals_of(live, gpu)["fault"] is None


def test_a_card_that_an_outsider_uses_is_left_to_it(live):
    live.start()
    env = os.environ | {"CUDA_VISIBLE_DEVICES": GPUS.uuids[0]}
    with subprocess.Popen([*JOB, str(GPUS.memory // 2), "600"], env=env) as outsider:
        try:
            eventually(lambda: live.client.nodes()[0]["outside_gpus"] == [0])
        finally:
            outsider.kill()
    eventually(lambda: live.client.nodes()[0]["outside_gpus"] == [])


def test_shares_are_held_to_their_threads_and_memory_and_outlive_each_other(live, mps):
    live.start()
    assert next(c for c in live.client.checks("local") if c["name"] == GPU_SHARES)["works"]
    whole = live.submit("whole", [*JOB, str(MI)], gpu=1)
    processors = report_of(live, whole)["processors"]
    live.finished(whole)
    share = {"gpu": 0.25, "gpu_memory": f"{GPUS.memory // 4 // MI}Mi"}
    modest, greedy = (
        live.submit(name, [*JOB, str(size), "600"], **share)
        for name, size in (("modest", MI), ("greedy", GPUS.memory // 2))
    )
    for job, has_allocated in ((modest, True), (greedy, False)):
        found = report_of(live, job)
        assert (found["is_right"], found["has_allocated"]) == (True, has_allocated)
        assert found["uuid"] == GPUS.uuids[gpu_of(live, job)]
        assert found["processors"] < processors / 2
    live.client.cancel(greedy)
    live.finished(greedy)
    assert report_of(live, live.submit("next", [*JOB, str(MI)], **share))["is_right"]
    assert live.state_of(modest) == "running"
    live.clear()
