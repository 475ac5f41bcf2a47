"""Tidecell binds a pod where the real kube-scheduler would, and nowhere else.

For each random pod, kube-scheduler says which nodes would do. Tidecell must then leave the pod
pending when it is kept off those nodes, and bind it when it is kept off all but one of them.

Every third seed has resource claims. `TIDECELL_TEST_SEEDS=100..140` runs those seeds in place of
the usual ones.
"""

import json
import os
from collections import Counter
from contextlib import closing
from copy import deepcopy

import pytest

from tests.kubernetes.audit import node_of
from tests.kubernetes.control_plane import find
from tests.kubernetes.objects import name_of, pod
from tests.kubernetes.random_cluster import CLASSES, RandomCluster
from tests.kubernetes.random_devices import RandomDevices
from tests.kubernetes.referee import PODS, Referee, refusal_of
from tests.kubernetes.storage import Provisioner, clear_storage, is_settled
from tests.live import eventually, need

FIRST, LAST = map(int, os.environ.get("TIDECELL_TEST_SEEDS", "1..3").split(".."))
ROUNDS, AT_ONCE = 4, 12


class Comparison:
    """Host ports keep a pod off nodes. Unlike a selector, they leave its spread as it is."""

    def __init__(self, cluster, devices, seed):
        self.cluster, self._devices = cluster, devices
        self.world = RandomCluster(seed) if seed % 3 else RandomDevices(seed)
        cluster.label("default", {"resource.kubernetes.io/admin-access": "true"})
        self.pods = [self.world.pod(f"pod-{number}") for number in range(ROUNDS * AT_ONCE)]
        self._provisioner = Provisioner(cluster.plane)
        cluster.add(*self.world.nodes)
        cluster.apply(*self.world.priority_classes(), *self.world.storage)
        for each in (*map(self._port_holder, self.world.names), *self.world.residents()):
            cluster.plane.api.post(PODS, json=each).raise_for_status()
        eventually(lambda: is_settled(cluster.plane))

    def verdicts(self, referee, pods):
        """What kube-scheduler says, less the intended differences in preemption."""
        eventually(self._claims_are_settled)
        found = referee.ask(pods)
        doubtful = [i for i, each in enumerate(pods) if found[i].preempts or _has_affinity(each)]
        without_needs = referee.ask([_needing_nothing(pods[index]) for index in doubtful])
        for index, other in zip(doubtful, without_needs, strict=True):
            own = found[index]
            # Even a pod that needs nothing fails on a node with all the pods that it can take.
            full = self._full_nodes()
            # Beside a lower pod that it must be near, only Tidecell evicts the rest.
            unsure = other.fits | full if _has_affinity(pods[index]) else own.preempts & full
            # Tidecell evicts only for room, so not where anything else is in the way.
            found[index] = own._replace(preempts=own.preempts & other.fits, unsure=unsure)
        claimants = [i for i, each in enumerate(pods) if each["spec"].get("resourceClaims")]
        without_claims = referee.ask([_claiming_nothing(pods[index]) for index in claimants])
        for index, other in zip(claimants, without_claims, strict=True):
            # Only Tidecell evicts a lower pod for its devices.
            lower = self._with_lower_claimants(pods[index]) - found[index].fits
            unsure = lower & (other.fits | other.preempts | self._full_nodes())
            found[index] = found[index]._replace(unsure=found[index].unsure | unsure)
        return found

    def check_refusals(self, pods, verdicts):
        cases = {f"not-{name_of(p)}": (p, v) for p, v in zip(pods, verdicts, strict=True)}
        before = self._placed()
        for name, (each, verdict) in cases.items():
            self._submit(name, each, off=verdict.fits | verdict.preempts | verdict.unsure)
        for name, case in cases.items():
            made = self._settled(name)
            node = node_of(made) or made["status"].get("nominatedNodeName")
            assert not node, self._story(f"Tidecell chose {node}", *case)
        assert self._placed() == before, json.dumps(pods)
        for name in cases:
            self._delete(name)

    def check_binding(self, wanted, verdict):
        random, before = self.world.random, self._placed()
        allowed = {random.choice(sorted(verdict.fits | verdict.preempts))}
        if not random.randrange(4):
            allowed, off = verdict.fits or verdict.preempts | verdict.unsure, set()
        else:
            off = set(self.world.names) - allowed
        self._submit(name_of(wanted), wanted, off)
        try:
            made = eventually(lambda: node_of(seen := self._seen(name_of(wanted))) and seen)
        except AssertionError:
            why = refusal_of(self._seen(name_of(wanted)))
            pytest.fail(self._story(f"not bound to {allowed}: {why}", wanted, verdict))
        node, after = node_of(made), self._placed()
        victims = [each for name, each in before.items() if name not in after]
        story = self._story(f"Tidecell chose {node} and evicted {victims}", wanted, verdict)
        assert node in allowed, story
        assert bool(victims) == (node not in verdict.fits), story
        assert all(at == node and rank < made["spec"]["priority"] for at, rank in victims), story
        if not random.randrange(3):
            self._delete(name_of(made))

    def _port(self, wanted, node):
        number = 10_000 + 10 * self.pods.index(wanted) + self.world.names.index(node)
        return {"containerPort": number, "hostPort": number}

    def _port_holder(self, node):
        main = {"ports": [self._port(each, node) for each in self.pods], "resources": {}}
        fixed = {"schedulerName": "other", "priorityClassName": "random-vital"}
        return pod(f"ports-{node}", app="ports", main=main, nodeName=node, **fixed)

    def _submit(self, name, wanted, off):
        made = deepcopy(wanted)
        made["metadata"]["name"] = name
        made["spec"]["containers"][0]["ports"] = [self._port(wanted, node) for node in sorted(off)]
        self.cluster.plane.api.post(PODS, json=made).raise_for_status()

    def _seen(self, name):
        self._provisioner.provision_all()
        return next((each for each in self.cluster.pods() if name_of(each) == name), None)

    def _settled(self, name):
        def look():
            made = self._seen(name)
            return made and (node_of(made) or refusal_of(made)) and made

        return eventually(look)

    def _delete(self, name):
        api = self.cluster.plane.api
        api.delete(f"{PODS}/{name}", params={"gracePeriodSeconds": 0}).raise_for_status()
        eventually(lambda: not self._seen(name))

    def _placed(self):
        live = (each for each in self.cluster.pods() if "deletionTimestamp" not in each["metadata"])
        return {name_of(p): (node_of(p), p["spec"]["priority"]) for p in live if node_of(p)}

    def _claims_are_settled(self):
        """Whether their controller has freed those of the pods that have gone."""
        uids = {each["metadata"]["uid"] for each in self.cluster.pods() if node_of(each)}
        users = (u for c in self._devices.claims() for u in c["status"].get("reservedFor", ()))
        return all(each["uid"] in uids for each in users)

    def _with_lower_claimants(self, wanted):
        own = CLASSES.get(wanted["spec"].get("priorityClassName", "").removeprefix("random-"), 0)
        claimants = (p for p in self.cluster.pods() if node_of(p) and "resourceClaims" in p["spec"])
        return {node_of(each) for each in claimants if each["spec"]["priority"] < own}

    def _full_nodes(self):
        counts = Counter(node for node, _ in self._placed().values())
        most = {name_of(n): int(n["status"]["allocatable"]["pods"]) for n in self.world.nodes}
        return {node for node in most if counts[node] >= most[node]}

    def _story(self, outcome, wanted, verdict):
        there = (
            (node_of(p), name_of(p), p["spec"]["priority"], p["metadata"]["labels"])
            for p in self.cluster.pods()
            if node_of(p)
        )
        parts = (outcome, verdict, json.dumps(wanted), *sorted(there, key=lambda each: each[:2]))
        return "\n".join(map(str, parts))


def _has_affinity(wanted):
    return "podAffinity" in wanted["spec"]["affinity"]


def _needing_nothing(wanted):
    made = deepcopy(wanted)
    made["spec"]["containers"][0]["resources"] = {}
    return made


def _claiming_nothing(wanted):
    made = _needing_nothing(wanted)
    del made["spec"]["resourceClaims"]
    return made


@pytest.fixture
def comparison(cluster, devices, seed):
    need(find("kube-scheduler") or "kube-scheduler")
    yield Comparison(cluster, devices, seed)
    cluster.tidecell.close()
    clear_storage(cluster.plane)


@pytest.mark.parametrize("seed", range(FIRST, LAST + 1))
def test_tidecell_and_kube_scheduler_allow_the_same_nodes(cluster, comparison):
    with closing(Referee(cluster)) as referee:
        cluster.tidecell.up()
        for start in range(0, len(comparison.pods), AT_ONCE):
            pods = comparison.pods[start : start + AT_ONCE]
            comparison.check_refusals(pods, comparison.verdicts(referee, pods))
            for each in pods:
                [verdict] = comparison.verdicts(referee, [each])
                if verdict.fits or verdict.preempts:
                    comparison.check_binding(each, verdict)
