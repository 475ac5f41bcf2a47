from tests.backends.kubernetes.listed import Listed
from tests.kubernetes.objects import nodes, pod
from tidecell.backends.kubernetes.inventory import Inventory
from tidecell.control import Core
from tidecell.server.batch import Batch


def test_daemons_come_out_of_a_type_unless_they_are_guests():
    daemons = [
        pod("agent", cpu=2, nodeName="n1", schedulerName="default-scheduler"),
        pod("guest", cpu=30, nodeName="n2"),
    ]
    for each in daemons:
        each["metadata"]["ownerReferences"] = [{"kind": "DaemonSet", "controller": True}]
    Inventory(Listed(*nodes(2), *daemons).view, lambda _: None).adopt(
        books := Batch(Core(), 0.0, 0)
    )
    found = books.configuration.node_types["8xa100"]
    assert (found.cpu, found.custom) == (62, {"pods": 109})
