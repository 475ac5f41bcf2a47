"""Selectors, slices and the allocator, with no control plane."""

import subprocess
import sys

import msgspec
import pytest

from tests.backends.kubernetes.listed import Listed
from tests.backends.kubernetes.test_inventory import discovered
from tests.kubernetes import dra
from tests.kubernetes.dra import ATTRIBUTES, CAPACITY, GPU, bare_node, gpus_on, wants
from tests.kubernetes.objects import node
from tidecell.backends.kubernetes.claims.allocator import Allocator
from tidecell.backends.kubernetes.claims.cel import evaluate
from tidecell.backends.kubernetes.claims.objects import ClaimSpec, PublishedDevice

DEVICE = msgspec.convert(dra.gpu("n1", 3), PublishedDevice)


def offered(*items):
    return [each.id[2] for each in Listed(*items).cache.devices.on("n1").offered]


def ways(slices, *requests, **more):
    catalogue = Listed(bare_node("n1"), *dra.CLASSES, *slices).cache.devices
    ask = msgspec.convert(dra.claim_spec(*requests, **more), ClaimSpec).devices.ask
    found = Allocator([ask], catalogue.on("n1"), catalogue.classes).ways()
    return {footprint: [p.device.id[2] for p in picks] for footprint, picks in found.items()}


@pytest.mark.parametrize(
    "expression",
    [
        f"{CAPACITY}.memory == quantity('81920Mi') && {CAPACITY}.memory != quantity('80G')",
        f"{CAPACITY}.memory.sub(quantity('79Gi')).add(1).asInteger() == 1073741825",
        "quantity('1500m').asApproximateFloat() == 1.5 && !quantity('1500m').isInteger()",
        "sign(quantity('-1e3')) == -1 && quantity('9').isLessThan(quantity('10'))",
        "isQuantity('1.3Gi') && !isQuantity('1,3G')",
        f"{ATTRIBUTES}.driverVersion.isGreaterThan(semver('580.9.0'))",
        f"{ATTRIBUTES}.driverVersion.minor() == 65 && {ATTRIBUTES}.driverVersion.patch() == 6",
        "semver('1.0.0-rc.2').isLessThan(semver('1.0.0-rc.10'))",
        "semver('1.0.0-rc.10').isLessThan(semver('1.0.0')) && semver('1.0.0+a') == semver('1.0.0')",
        "semver('v08', true) == semver('8.0.0') && !isSemver('8.0') && isSemver('8.0', true)",
        "device.attributes['resource.kubernetes.io'].pcieRoot == 'pci0000:01'",
        "!has(device.attributes['other.example.com'].x)",
        "!('other.example.com' in device.attributes)",
        f"cel.bind(g, {ATTRIBUTES}, g.?numa.orValue(-1) < 0 && g.uuid.split('-')[2] == '3')",
    ],
)
def test_a_selector_has_kubernetes_functions(expression):
    assert evaluate(expression, GPU, DEVICE) is True
    assert evaluate(f"!({expression})", GPU, DEVICE) is False


@pytest.mark.parametrize(
    ("expression", "why"),
    [
        (f"{ATTRIBUTES}.index == 0", 'Key not found in map : "index"'),
        ("isIP('::1')", "undeclared reference to 'isIP'"),
        (f"{ATTRIBUTES}.type", "it is neither true nor false"),
        (f"{CAPACITY}.memory.isLessThan(semver('1.0.0'))", "a quantity is needed"),
        ("lists.range(999).all(a, lists.range(999).all(b, true))", "Iteration budget exceeded"),
    ],
)
def test_a_selector_that_fails_says_why(expression, why):
    assert evaluate(expression, GPU, DEVICE) == why


def test_the_cel_runtime_is_not_loaded_until_a_claim_needs_it():
    code = (
        "import sys, tidecell.backends.kubernetes.backend; exit('cel_expr_python' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_only_a_pools_newest_generation_counts_and_only_once_it_is_whole():
    def part(number, generation, count):
        devices = [dra.gpu("n1", number)]
        return dra.resource_slice("n1", GPU, devices, generation, count, part=str(number))

    assert offered(bare_node("n1"), part(0, 1, 1), part(1, 2, 2)) == []
    assert offered(bare_node("n1"), part(0, 1, 1), part(1, 2, 2), part(2, 2, 2)) == [
        "gpu-1",
        "gpu-2",
    ]


def test_gpus_that_a_device_plugin_gives_out_are_not_also_given_to_claims():
    found = offered(node("n1"), gpus_on("n1"), dra.channel_on("n1"))
    assert sorted(found) == ["channel-0", "daemon-0"]


@pytest.mark.parametrize(
    "gated",
    [
        {"taints": [{"key": "xid", "effect": "NoSchedule"}]},
        {"consumesCounters": [{"counterSet": "gpu-0"}]},
        {"bindingConditions": ["Attached"]},
        {"allowMultipleAllocations": True},
    ],
)
def test_a_device_that_needs_a_feature_gate_is_not_given_out(gated):
    published = dra.resource_slice("n1", GPU, [dra.gpu("n1", 0) | gated, dra.gpu("n1", 1)])
    assert offered(bare_node("n1"), published) == ["gpu-1"]


def test_gpus_are_numbered_by_address_and_their_pcie_roots_make_a_level():
    published = gpus_on("n1", 4)
    for device, minor in zip(published["spec"]["devices"], (2, 3, 0, 1), strict=True):
        device["name"] = f"gpu-{minor}"
    assert offered(bare_node("n1"), published) == ["gpu-2", "gpu-3", "gpu-0", "gpu-1"]
    _, core = discovered(bare_node("n1"), published)
    found = core.configuration.node_types["4xa100"]
    assert (found.groups(), found.gpu_memory) == ({"host_bridge": [(0, 1), (2, 3)]}, 80 * 2**30)


def test_an_earlier_request_leaves_a_later_one_the_device_that_it_needs():
    first = wants(GPU, 1, f"{ATTRIBUTES}.uuid == 'GPU-n1-0'")
    assert ways([gpus_on("n1", 2)], wants(), first) == {(("gpu", 2),): ["gpu-1", "gpu-0"]}


def test_a_claim_that_no_devices_could_meet_is_not_tried_in_every_order():
    assert ways([gpus_on("n1", 31)], wants(GPU, 16), wants(GPU, 16)) == {}
    assert ways([gpus_on("n1")], wants(GPU, 3), match=dra.ROOT) == {}
