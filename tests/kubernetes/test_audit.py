"""The other tests rely on the audit, so it must be able to fail."""

from tests.kubernetes.audit import Audit
from tests.kubernetes.objects import container, node, pod


def bound(name, phase="Running", to="n1", **fields):
    made = pod(name, nodeName=to, **fields) | {"status": {"phase": phase}}
    made["metadata"]["uid"] = name
    return made


def faults_after(*changes):
    audit = Audit()
    for name in ("n1", "n2"):
        audit.expect(node(name))
    for old, new in changes:
        audit(old, new)
    return audit.faults


def test_a_pod_holds_its_gpus_until_it_has_ended():
    first, second = bound("first", gpu=8), (None, bound("second", gpu=1))
    assert faults_after((None, first), second) == ["with second, n1 is over in nvidia.com/gpu"]
    assert faults_after((None, first), (first, bound("first", "Failed", gpu=8)), second) == []


def test_sidecars_and_shares_of_a_gpu_count():
    sidecar = container("sidecar", cpu=30, restartPolicy="Always")
    assert faults_after((None, bound("heavy", cpu=40, initContainers=[sidecar])))
    share = {"tidecell.io/gpu": "0.6", "tidecell.io/gpus": "3"}
    sharers = [(None, bound(name, annotations=share)) for name in "ab"]
    assert faults_after(*sharers) == ["with b, n1 is over in GPU 3"]


def test_a_pod_that_moves_is_found():
    first = bound("a")
    assert faults_after((None, first), (first, bound("a", to="n2"))) == [
        "a was bound to n1 and to n2"
    ]
