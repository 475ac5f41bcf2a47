"""The core cuts each role into segments by position, so a role's pods must be in that order."""

import pytest
from msgspec.structs import replace

from tests.backends.kubernetes.listed import Listed, decoded
from tidecell.backends.kubernetes.external.families import Families
from tidecell.backends.kubernetes.external.layouts import Layouts
from tidecell.backends.kubernetes.external.register import Register
from tidecell.messages.reasons import RefusedError

LWS, KUBEFLOW = "leaderworkerset.sigs.k8s.io/", "training.kubeflow.org/"
INDEX = "batch.kubernetes.io/job-completion-index"


def member(name, labels, segment=2):
    pod = decoded(name, labels=labels | ({"tidecell.io/segment": str(segment)} if segment else {}))
    return replace(pod, metadata=replace(pod.metadata, uid=name))


def roles(pods, kind_of=lambda _: "alike"):
    cache = Listed().cache
    found = Layouts(cache, Register(cache), Families(cache)).roles_of(pods[::-1], kind_of)
    return sorted(" ".join(pod.metadata.name for pod in role) for role in found)


def test_ranks_are_numbers_and_a_short_segment_ends_its_role():
    assert roles([member(f"{i}", {INDEX: str(i)}) for i in (8, 9, 10, 11)]) == ["8 9 10 11"]
    assert roles([member(f"{i}", {INDEX: str(i)}) for i in (1, 2, 3, 4)]) == ["2 3 1", "4"]


@pytest.mark.parametrize(("size", "expected"), [(4, "0 1 2 3"), (5, "1 2 3 4 0")])
def test_a_leader_is_in_the_first_segment_unless_its_workers_fill_theirs(size, expected):
    keys = ({LWS + "worker-index": str(i), LWS + "size": str(size)} for i in range(size))
    assert roles([member(f"{i}", own) for i, own in enumerate(keys)]) == [expected]


def test_each_pod_set_has_its_own_ranks_and_may_ask_for_no_segments():
    def replica(kind, index, segment=2, **more):
        keys = {KUBEFLOW + "replica-type": kind, KUBEFLOW + "replica-index": str(index)}
        return member(f"{kind}{index}", keys | more, segment)

    workers = [replica("w", index) for index in range(4)]
    assert roles([replica("m", 0), *workers]) == ["w0 w1 w2 w3 m0"]
    assert roles([replica("m", 0, segment=0), *workers]) == ["m0", "w0 w1 w2 w3"]
    later = [replica("w", index, **{"kueue.x-k8s.io/pod-index-offset": "1"}) for index in (1, 2)]
    assert roles(later) == ["w1 w2"]
    with pytest.raises(RefusedError, match="one size and level"):
        roles([replica("m", 0, segment=4), *workers])


def test_the_hosts_of_a_ray_replica_make_a_segment():
    keys = "ray.io/worker-group-replica-index", "ray.io/replica-host-index"
    pods = [member(n, dict(zip(keys, n, strict=True))) for n in ("00", "10", "01", "11")]
    assert roles(pods) == ["00 01 10 11"]


def test_a_segment_that_the_core_could_not_keep_together_is_refused():
    pods = [member(f"{i}", {INDEX: str(i)}) for i in range(4)]
    assert roles(pods, lambda pod: pod.metadata.name < "2") == ["0 1", "2 3"]
    with pytest.raises(RefusedError, match="those from 0 to 1 do not"):
        roles(pods, lambda pod: pod.metadata.name == "0")
    with pytest.raises(RefusedError, match="repeat each other's ranks"):
        roles([member(name, {INDEX: "0"}) for name in "abc"])
