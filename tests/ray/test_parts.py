"""The parts that need no running Ray."""

from types import SimpleNamespace

import pytest

from tidecell.backends.ray import raylet
from tidecell.backends.ray.copies import Copy
from tidecell.backends.ray.links import Link
from tidecell.backends.ray.membership import Membership
from tidecell.backends.ray.nodes import RayNode
from tidecell.node import logs
from tidecell.node.containers import runtime
from tidecell.node.gpus import Gpus
from tidecell.specs import NodeType

CARDS = Gpus(devices=(1, 3), uuids=("GPU-aa11", "GPU-bb33"))


def test_output_is_copied_once_wherever_the_server_is_killed(tmp_path, monkeypatch):
    log = tmp_path / "job/log"
    Copy(log, "1.1").append(b"first\n", 6)
    with monkeypatch.context() as killed:
        killed.setattr(logs, "append", lambda *_: None)
        Copy(log, "1.1").append(b"never written\n", 20)
    assert Copy(log, "1.1").offset == 6
    Copy(log, "1.2").append(b"a long line of another replica's\n", 33)
    assert (Copy(log, "1.1").offset, Copy(log, "1.2").offset) == (6, 33)


def test_a_server_that_copies_from_a_trimmed_log_marks_the_gap_and_goes_on(tmp_path):
    nodes, servers = tmp_path / "node", tmp_path / "job/log"
    nodes.write_bytes(b"".join(b"10.5 main 0 stdout F %0106d\n" % n for n in range(2**15)))
    logs.trim(nodes, 2**19)
    copy = Copy(servers, "1.1")
    copy.append(*logs.whole_entries(nodes, copy.offset, 2**20))
    mark, kept = logs.read_log(servers, 0).outputs
    assert (mark.gap, int(kept.data.split()[-1])) == (True, 2**15 - 1)
    assert Copy(servers, "1.1").offset == nodes.stat().st_size


@pytest.mark.parametrize(
    ("listed", "found", "numbers"),
    [
        ("3,1,0", CARDS, {"3": 1, "1": 0}),
        ("GPU-bb, GPU-aa11", CARDS, {"GPU-bb": 1, " GPU-aa11": 0}),
        ("MIG-cc,MIG-dd", Gpus(), {}),
        (None, Gpus(fault="the driver does not answer"), {}),
        (None, Gpus(), {"0": 0, "1": 1}),
    ],
)
def test_rays_ids_stand_only_for_gpus_that_are_there(monkeypatch, listed, found, numbers):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(raylet, "environment", lambda: {"CUDA_VISIBLE_DEVICES": listed})
    monkeypatch.setattr(raylet, "find_gpus", lambda: found)
    gpus, ids = raylet.gpus_of(2)
    assert (ids, len(gpus.devices)) == (numbers, len(numbers))


def test_a_node_is_reported_with_what_keeps_its_gpus_from_images(monkeypatch):
    monkeypatch.setattr(runtime, "has_podman", lambda: True)
    link = Link("n", RayNode("id", "n", "", {}, {}), "", None, None)
    link.fault, link.outside = "", ({}, ())
    membership = Membership("", None, {}, None, None)
    types, nodes = {"t": NodeType(name="t", cpu=1, memory="1Gi")}, {"n": SimpleNamespace(type="t")}
    membership._known = SimpleNamespace(node_types=types, nodes=nodes)
    for has_cdi in (False, True):
        monkeypatch.setattr(runtime, "_has_cdi", lambda has_cdi=has_cdi: has_cdi)
        link.checks = runtime.image_checks(CARDS)
        fault = membership._report_of(link).image_gpus_fault
        assert fault == "" if has_cdi else "nvidia-ctk cdi generate" in fault
