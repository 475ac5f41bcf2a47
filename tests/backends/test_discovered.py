from dataclasses import replace

import pytest

from tidecell.backends.discovered import DiscoveredHardware, Machine
from tidecell.control import Core
from tidecell.messages.inputs import Apply
from tidecell.server.batch import Batch
from tidecell.specs import InputError, Nodes, NodeType, Tenant

GI = 2**30
HALVES = {"numa": [[0, 1, 2, 3], [4, 5, 6, 7]]}


def machine(cpu=64, memory=512, room=None, **fields):
    size = cpu * 1000, memory * GI
    room = {"cpu": size[0], "memory": size[1]} | (room or {})
    return replace(Machine("default", None, {}, None, 8, "A100", 80 * GI, size, room), **fields)


class Platform:
    def __init__(self, **machines):
        self.machines = machines
        self.hardware = DiscoveredHardware(lambda: self.machines, "label them")
        self.books = Batch(Core(), 0.0, 0)
        assert self.adopt()

    def adopt(self, **changed):
        self.machines = {name: each for name, each in (self.machines | changed).items() if each}
        return self.hardware.adopt(self.books)

    def apply(self, *documents):
        configuration = self.hardware.applying(self.books.configuration, documents)
        self.books.accept(Apply(configuration=configuration))

    def types(self):
        return {name: node.type for name, node in self.books.configuration.nodes.items()}

    def type(self, name="8xa100"):
        return self.books.configuration.node_types[name]


def test_machines_that_are_alike_make_a_type_that_keeps_its_name():
    platform = Platform(a=machine(), b=machine(memory=510), large=machine(cpu=128))
    assert platform.types() == {"a": "8xa100", "b": "8xa100", "large": "8xa100-128c-512g"}
    assert platform.type().memory == 510 * GI
    assert platform.adopt(a=None, b=None)
    assert platform.types() == {"large": "8xa100-128c-512g"}


def test_an_odd_machine_stops_no_other():
    room = {"example.com.bytes": 2**40, "x" * 200: 1, "disk": 2**62}
    platform = Platform(a=machine(), odd=machine(room=room, type="odd"), empty=machine(0, 0, gpu=0))
    assert platform.type("odd").custom == {"example.com.bytes": 10**9}
    assert len(platform.types()) == 3


def test_a_node_type_adds_to_what_is_found():
    platform = Platform(a=machine(levels=HALVES))
    platform.apply(NodeType(name="8xa100", cpu=1, memory="1Gi", speed=2))
    assert (platform.type().cpu, platform.type().speed) == (64, 2)
    assert list(platform.type().levels) == ["numa"]

    platform.apply(NodeType(name="8xa100", cpu=1, memory="1Gi", gpu=8, levels={"pair": 2}))
    assert platform.adopt(b=machine())
    assert platform.type().levels == {"pair": 2}
    bare = platform.hardware.without(platform.books.configuration, "NodeType", "8xa100")
    assert bare.node_types["8xa100"].levels == {}
    with pytest.raises(InputError, match="label them"):
        platform.apply(Nodes(names="extra"))


def test_a_node_that_a_guarantee_needs_is_kept_with_one_alert_until_another_comes():
    platform = Platform(a=machine(), b=machine())
    platform.apply(Tenant(name="lab", guarantee={"type": "8xa100", "cell": "node", "count": 2}))
    assert not platform.adopt(b=None, cpu=machine(gpu=0))
    assert not platform.adopt()
    assert sorted(platform.types()) == ["a", "b", "cpu"]
    assert [each.reason.code for each in platform.books.commit.events] == ["hardware_changed"]
    assert platform.adopt(c=machine())
    assert sorted(platform.types()) == ["a", "c", "cpu"]


def test_a_new_type_that_a_guarantee_could_mean_keeps_no_other_node_out():
    platform = Platform(a=machine())
    platform.apply(Tenant(name="lab", guarantee={"cell": "node"}))
    assert not platform.adopt(b=machine(), cpu=machine(gpu=0))
    assert sorted(platform.types()) == ["a", "b"]
    assert "say which" in platform.books.commit.events[0].reason.message
