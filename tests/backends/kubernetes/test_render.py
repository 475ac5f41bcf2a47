"""Pod templates: how they merge, and which are refused."""

import pytest

from tests.backends.kubernetes.listed import Listed
from tests.kubernetes.objects import an, container
from tidecell.backends.kubernetes.admission import admitted
from tidecell.backends.kubernetes.claims.wishes import Wishes
from tidecell.backends.kubernetes.placement.predicates import Predicates
from tidecell.backends.kubernetes.pods.render import Renderer, merge
from tidecell.specs import Configuration, InputError, Job

EVERY_GPU = {"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}


def admit(**fields):
    namespace = an("v1", "Namespace", "tidecell-jobs")
    namespace["metadata"]["labels"] = {"pod-security.kubernetes.io/enforce": "privileged"}
    cache, job = Listed(namespace).cache, Job(name="job", image="trainer", **fields)
    return admitted(
        job, Configuration(), cache, Renderer(cache, "store"), Wishes(cache, Predicates(cache))
    )


def test_mappings_merge_by_key_and_lists_by_name():
    under = {"a": 1, "args": ["x"], "items": [{"name": "one", "b": 1}, {"key": "k"}]}
    over = {"a": None, "args": ["y"], "items": [{"key": "l"}, {"name": "one", "c": 2}]}
    assert merge(under, over) == {
        "args": ["y"],
        "items": [{"name": "one", "b": 1, "c": 2}, {"key": "k"}, {"key": "l"}],
    }


def test_a_variable_is_replaced_whole():
    source = [{"name": "A", "valueFrom": {"fieldRef": {}}}]
    assert merge([{"name": "A", "value": "1"}], source) == source


@pytest.mark.parametrize(
    ("spec", "fault"),
    [
        ({"nodeName": "n1"}, "pod.spec.nodeName"),
        ({"priorityClassName": "system-node-critical"}, "pod.spec.priorityClassName"),
        ({"containers": None}, "cannot be removed"),
        ({"containers": "main"}, "pod.spec.containers"),
        ({"containers": [{"name": "main", "resources": {}}]}, "give resources beside"),
        ({"containers": [container("other", gpu=1)]}, "only the container main can have gpu"),
        ({"containers": [container("other", cpu=9)]}, "must cover the 9 CPUs"),
        ({"containers": [container("other", cpu="lots")]}, "not a quantity"),
        ({"initContainers": [{"name": "init", "env": [EVERY_GPU]}]}, "NVIDIA_VISIBLE_DEVICES"),
        ({"volumes": [{"name": "scratch", "ephemeral": {}}]}, "ephemeral"),
        ({"resourceClaims": [{"name": "gpu"}]}, "resourceClaimTemplateName"),
    ],
)
def test_a_template_cannot_leave_its_booking(spec, fault):
    with pytest.raises(InputError, match=fault):
        admit(pod={"spec": spec})


@pytest.mark.parametrize(
    "metadata",
    [
        {"namespace": "kube-system"},
        {"ownerReferences": [{"kind": "DaemonSet", "controller": True}]},
        {"finalizers": ["example.com/never"]},
        {"annotations": {"tidecell.io/gpus": "0,1"}},
        {"annotations": {"number": 1}},
    ],
)
def test_a_template_gives_only_its_own_labels_and_annotations(metadata):
    with pytest.raises(InputError, match=r"pod\.metadata"):
        admit(pod={"metadata": metadata})


def test_a_variable_cannot_ask_for_gpus():
    with pytest.raises(InputError, match="NVIDIA_VISIBLE_DEVICES"):
        admit(env={"NVIDIA_VISIBLE_DEVICES": "all"})


def test_replicas_with_a_host_port_are_spread():
    assert admit(replicas=2, pod={"spec": {"hostNetwork": True}}).strategy == "pack"
    main = {"name": "main", "ports": [{"containerPort": 80, "hostPort": 80}]}
    assert admit(replicas=2, pod={"spec": {"containers": [main]}}).strategy == "strict_spread"
