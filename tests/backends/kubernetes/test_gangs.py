"""Gangs of the kinds that the tests' API server is too old for, and the finer cases of others."""

from collections import Counter

import msgspec
import pytest

from tests.backends.kubernetes.listed import Listed, decoded
from tests.backends.kubernetes.test_standing import put
from tests.kubernetes import sets
from tests.kubernetes.objects import HOST, ZONE, an, node
from tidecell.backends.kubernetes.client import objects
from tidecell.backends.kubernetes.cluster.cache import NATIVE
from tidecell.backends.kubernetes.external import gangs
from tidecell.backends.kubernetes.external.register import Register
from tidecell.backends.kubernetes.external.stand_ins import place_of, stand_ins_for
from tidecell.backends.kubernetes.placement.constraints import candidates_of, layout_of
from tidecell.backends.kubernetes.placement.domains import Domains
from tidecell.backends.kubernetes.placement.predicates import Predicates
from tidecell.messages.reasons import RefusedError
from tidecell.specs import Job


def gang_and_size(pod, cache):
    key = gangs.gang_of(gangs.family_of(pod), pod, (), cache)
    return key, gangs.size_of(key, pod, Counter(), False, cache)


def member(*arguments, **fields):
    return msgspec.convert(sets.member("llm", *arguments, **fields), objects.Pod)


def test_each_replica_of_a_workloads_pod_group_is_a_gang():
    def pod(group, replica=""):
        return decoded(workloadRef={"name": "w", "podGroup": group, "podGroupReplicaKey": replica})

    cache = Listed().cache
    with pytest.raises(RefusedError, match="no Workload w"):
        gang_and_size(pod("workers"), cache)
    policies = {"workers": {"gang": {"minCount": 4}}, "driver": {"basic": {}}}
    spec = {"podGroups": [{"name": name, "policy": policy} for name, policy in policies.items()]}
    put(cache.workloads, an("", "Workload", "w", "default", spec=spec), objects.Workload)
    found = dict(
        gang_and_size(p, cache) for p in (pod("workers"), pod("workers", "b"), pod("driver"))
    )
    assert list(found.values()) == [4, 4, 1]
    assert gangs.families_sized_by(gangs.WORKLOAD, cache.workloads.items["default", "w"]) == [
        gangs.family_of(pod("driver"))
    ]


@pytest.mark.parametrize("version", NATIVE)
def test_a_scheduling_group_has_its_pod_groups_least_count(version):
    cache, pod = Listed().cache, decoded(schedulingGroup={"podGroupName": "g"})
    with pytest.raises(RefusedError, match="no PodGroup g"):
        gang_and_size(pod, cache)
    for policy, size in (({"gang": {"minCount": 3}}, 3), ({"basic": {}}, 1)):
        group = an(version, "PodGroup", "g", "default", spec={"schedulingPolicy": policy})
        put(cache.groups[version], group, objects.PodGroup)
        assert gang_and_size(pod, cache)[1] == size
    found = cache.groups[version].items["default", "g"]
    assert gangs.families_sized_by(version, found) == [gangs.family_of(pod)]


@pytest.mark.parametrize(
    ("policy", "topology", "held"),
    [
        ("LeaderCreated", None, 0),
        ("LeaderCreated", ZONE, 2),
        ("LeaderReady", None, 2),
        (None, None, 2),
    ],
)
def test_workers_have_stand_ins_only_if_they_wait_for_their_leader(policy, topology, held):
    cache, leader = Listed().cache, member(3, 0, 0, topology)
    if policy:
        put(
            cache.leader_worker_sets,
            sets.leader_worker_set("llm", 3, policy),
            objects.LeaderWorkerSet,
        )
    key, size = gang_and_size(leader, cache)
    found = [pod.uid for pod in stand_ins_for(key, [leader], size, cache)]
    assert found == [place_of(member(3, 0, index)) for index in (1, 2)][:held]


def test_a_leader_whose_workers_name_another_scheduler_runs_alone():
    cache = Listed().cache
    made = sets.leader_worker_set("llm", 3, "LeaderCreated", schedulerName="default-scheduler")
    put(cache.leader_worker_sets, made, objects.LeaderWorkerSet)
    assert gang_and_size(member(3, 0, 0), cache)[1] == 1


@pytest.mark.parametrize(("key", "most"), [(HOST, 3), (ZONE, 2)])
def test_so_many_exclusive_groups_fit_as_there_are_domains(key, most):
    zones = {"n1": "x", "n2": "x", "n3": "y"}
    cache = Listed(*(node(name, labels={ZONE: zone}) for name, zone in zones.items())).cache
    domains = Domains(cache, Predicates(cache), Register(cache))

    def is_too_large(groups):
        roles = candidates_of(
            [(member(2, g, 0, key, gpu=4), None) for g in range(groups)], cache.selects
        )
        assert (
            layout_of([(role, 2) for role in roles], cache.selects, lambda _: False, cache.levels)
            == {}
        )
        job = Job(name="set", roles={f"r{g}": {"replicas": 2} for g in range(groups)})
        return domains.is_too_large(job, roles)

    assert (is_too_large(most), is_too_large(most + 1)) == (False, True)
