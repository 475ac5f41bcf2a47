from dataclasses import replace

import pytest

from tidecell.backends.discovered import DiscoveredHardware, Machine
from tidecell.control import Core
from tidecell.messages.inputs import Apply, Submission
from tidecell.server.batch import Batch
from tidecell.specs import InputError, Job, Nodes, NodeType, Tenant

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
        self.core = Batch(Core(), 0.0, 0)
        assert self.adopt()

    def adopt(self, **changed):
        self.machines = {name: each for name, each in (self.machines | changed).items() if each}
        return self.hardware.adopt(self.core)

    def apply(self, *documents):
        configuration = self.hardware.applying(self.core.configuration, documents)
        self.core.accept(Apply(configuration=configuration))

    def types(self):
        return {name: node.type for name, node in self.core.configuration.nodes.items()}

    def type(self, name="8xa100"):
        return self.core.configuration.node_types[name]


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
    bare = platform.hardware.without(platform.core.configuration, "NodeType", "8xa100")
    assert bare.node_types["8xa100"].levels == {}
    with pytest.raises(InputError, match="label them"):
        platform.apply(Nodes(names="extra"))


def test_a_node_that_a_guarantee_needs_is_kept_with_one_alert_until_another_comes():
    platform = Platform(a=machine(), b=machine())
    platform.apply(Tenant(name="lab", guarantee={"type": "8xa100", "cell": "node", "count": 2}))
    assert not platform.adopt(b=None, cpu=machine(gpu=0))
    assert not platform.adopt()
    assert sorted(platform.types()) == ["a", "b", "cpu"]
    assert [each.reason.code for each in platform.core.commit.events] == ["hardware_changed"]
    assert platform.adopt(c=machine())
    assert sorted(platform.types()) == ["a", "c", "cpu"]


def test_of_the_nodes_that_have_gone_only_those_that_a_guarantee_needs_are_kept():
    platform = Platform(**{name: machine() for name in "abcdefg"}, cpu=machine(gpu=0))
    platform.apply(Tenant(name="lab", guarantee={"type": "8xa100", "cell": "node", "count": 3}))
    assert not platform.adopt(**dict.fromkeys([*"bcdefg", "cpu"]))
    assert sorted(platform.types()) == ["a", "b", "c"]


def test_a_guarantee_keeps_its_type_as_others_join_and_follows_it_to_a_new_name():
    platform, lab = Platform(a=machine()), Tenant(name="lab", guarantee={"cell": "node"})
    platform.apply(lab)

    def guaranteed():
        return next(t.gpu_guaranteed for t in platform.core.core.tenants() if t.name == "lab")

    assert platform.adopt(cpu=machine(gpu=0), b=machine(gpu=4), c=machine(pool="spot"))
    platform.apply(lab)
    assert (len(platform.types()), guaranteed(), platform.core.commit.events) == (4, 8, [])
    with pytest.raises(InputError, match="say which"):
        platform.apply(Tenant(name="new", guarantee={"cell": "node"}))

    assert platform.adopt(a=machine(type="fast"))
    assert not platform.adopt(a=None, b=None, c=None)
    assert (platform.types(), guaranteed()) == ({"a": "fast", "cpu": "cpu-64c-512g"}, 8)


def test_a_type_keeps_its_name_when_the_node_that_gave_it_has_gone():
    platform = Platform(a=machine(memory=510, gpu=0), b=machine(gpu=0))
    assert platform.adopt(a=None)
    assert platform.types() == {"b": "cpu-64c-510g"}


def test_a_pool_in_which_a_job_waits_is_scaled_to_zero_with_no_alert():
    platform = Platform(a=machine(gpu=0), b=machine(pool="spot"))
    platform.core.accept(Apply((Submission(1, Job(name="job", pool="spot")),)))
    assert platform.adopt(b=None)
    assert (list(platform.types()), platform.core.commit.events) == (["a"], [])
