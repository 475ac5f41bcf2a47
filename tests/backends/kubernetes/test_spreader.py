"""What the core is told of a pod's spreading, read back as the nodes that it may and would take."""

from types import SimpleNamespace

import pytest

from tests.backends.kubernetes.listed import Listed, decoded
from tests.kubernetes.objects import HOST, REQUIRED, ZONE, an, near, node, pod, selecting
from tests.kubernetes.preferences import (
    PREFERRED,
    prefers_away_from,
    prefers_near,
    prefers_nodes,
    spread,
)
from tidecell.backends.kubernetes.cluster.cache import Resident
from tidecell.backends.kubernetes.external.agones import Allocations
from tidecell.backends.kubernetes.external.disruption import DoNotDisrupt
from tidecell.backends.kubernetes.external.register import Register
from tidecell.backends.kubernetes.placement.constraints import candidates_of
from tidecell.backends.kubernetes.placement.disruption_budgets import Budgets
from tidecell.backends.kubernetes.placement.predicates import Predicates
from tidecell.backends.kubernetes.placement.terms import TermsKeeper
from tidecell.engine.placement.spread_costs import Costs, SkewCheck
from tidecell.engine.state.node_constraints import NodeConstraint
from tidecell.engine.state.tallies import Tallies


def zone(name, **fields):
    return node(name, labels={ZONE: name[0]}, **fields)


def web(name, on, **fields):
    return pod(name, app="web", nodeName=on, **fields)


class Waiting(Listed):
    """A pod of the app `web` that waits."""

    def __init__(self, *items, **fields):
        super().__init__(*items)
        cache, self._tallies = self.cache, Tallies()
        [self._pod] = found = candidates_of([(decoded("web", **fields), None)], cache.selects)
        self._predicates = Predicates(cache)
        budgets, undisturbed = Budgets(cache, lambda _: ()), DoNotDisrupt(cache, Register(cache))
        allocations = Allocations(cache, Register(cache))
        self._keeper = TermsKeeper(
            cache, self._predicates, budgets, undisturbed, allocations, lambda _: found
        )
        self._new = [SimpleNamespace(id=1, guest=None, pool="default")]

    def allowed(self):
        """The check before a binding must agree with the core."""
        node_constraint, names = (
            self._node_constraint(),
            sorted(name for _, name in self.cache.nodes.items),
        )
        skew = SkewCheck(
            SimpleNamespace(constraints=[node_constraint]), [SimpleNamespace(position=0)]
        )
        found = [name for name in names if name not in node_constraint.barred and skew.allows(name)]
        assert found == [name for name in names if not self.obstacle_on(name)]
        return found

    def obstacle_on(self, name):
        self.cache.put("web", resident := Resident(name, self._pod.pod, self._pod.constraints))
        obstacle = self._predicates.before(resident)
        self.cache.put("web", None)
        return obstacle

    def preferred(self):
        spreading = self._node_constraint().spreading
        costs, names = Costs(self._tallies, spreading.preferences, spreading.costs), self.allowed()
        return [name for name in names if costs.of(name) == min(map(costs.of, names))]

    def _node_constraint(self):
        new, self._new, told = self._new, [], []
        self._keeper.sync(SimpleNamespace(steady=0, lacking_terms=lambda: new, accept=told.append))
        self._tallies.take(told[0].tallies)
        node_constraint = NodeConstraint(self._tallies)
        node_constraint.set(*self._keeper.node_constraints_of(1))
        return node_constraint


THREE = [zone("x"), zone("y"), zone("z")]


@pytest.mark.parametrize(
    ("fields", "allowed"),
    [
        ({}, "z"),
        ({"maxSkew": 2}, "yz"),
        ({"minDomains": 4}, ""),
        ({"minDomains": 4, "maxSkew": 2}, "z"),
        ({"labelSelector": {}}, "xyz"),
        ({"labelSelector": None}, "xyz"),
        ({"labelSelector": selecting("other")}, "xyz"),
        ({"matchLabelKeys": ["revision", "absent"]}, "xy"),
        # It does not count itself, so a zone may be ahead by all of maxSkew.
        ({"labelSelector": {"matchLabels": {"revision": "1"}}}, "z"),
        ({"labelSelector": {"matchLabels": {"revision": "1"}}, "maxSkew": 2}, "yz"),
    ],
)
def test_the_fields_of_a_constraint(fields, allowed):
    old = [web(f"old{i}", on, labels={"revision": "1"}) for i, on in enumerate("xxxyy")]
    new = web("new", "z", labels={"revision": "2"})
    waiting = Waiting(*THREE, *old, new, labels={"revision": "2"}, **spread("web", ZONE, **fields))
    assert waiting.allowed() == list(allowed)


def test_only_live_pods_of_its_namespace_count():
    leaving = web("leaving", "x")
    waiting = Waiting(*THREE, leaving, web("far", "y", namespace="a"), **spread("web", ZONE))
    assert waiting.allowed() == ["y", "z"]
    leaving["metadata"]["deletionTimestamp"] = "2026-01-01T00:00:00Z"
    waiting.show(leaving, web("done", "z") | {"status": {"phase": "Succeeded"}})
    assert waiting.allowed() == ["x", "y", "z"]


def test_the_policies_say_which_nodes_make_domains():
    def allowed(last, **fields):
        items = zone("x"), zone("y"), last, web("one", "x"), web("two", "y")
        linux = {"nodeSelector": {"kubernetes.io/os": "linux"}}
        return Waiting(*items, **linux, **spread("web", ZONE, **fields)).allowed()

    windows = node("z", labels={ZONE: "z", "kubernetes.io/os": "windows"})
    tainted = zone("z", taints=[{"key": "spot", "effect": "NoSchedule"}])
    assert (allowed(windows), allowed(windows, nodeAffinityPolicy="Ignore")) == (["x", "y"], [])
    assert (allowed(tainted), allowed(tainted, nodeTaintsPolicy="Honor")) == ([], ["x", "y"])


def test_a_node_that_lacks_any_key_is_in_no_domain():
    both = [*spread("web", ZONE).popitem()[1], *spread("web", HOST).popitem()[1]]
    items = zone("x1"), zone("x2"), zone("y1"), node("bare"), web("one", "x1"), web("two", "y1")
    waiting = Waiting(*items, topologySpreadConstraints=both)
    assert waiting.allowed() == ["x2"]
    assert f"the lack of the label {ZONE}" in waiting.obstacle_on("bare")
    waiting.show(web("three", "x2"))
    assert waiting.allowed() == ["y1"]


def test_pods_that_were_placed_after_it_do_not_hold_up_its_binding():
    waiting = Waiting(*THREE, **spread("web", ZONE))
    [other] = candidates_of([(decoded("web"), None)], waiting.cache.selects)
    waiting.cache.put("later", Resident("x", other.pod, other.constraints))
    assert waiting.obstacle_on("x") is None
    waiting.show(web("bound", "x"))
    assert waiting.obstacle_on("x") == "its topology spread"


def test_taints_outweigh_affinity_and_affinity_outweighs_spreading():
    soft = {"key": "doomed", "effect": "PreferNoSchedule"}
    items = zone("x", taints=[soft]), zone("y"), zone("z"), node("bare"), web("one", "y")
    anyway = spread("web", ZONE, "ScheduleAnyway")
    likes = {"affinity": prefers_nodes(HOST, "x", "y", weight=1)}
    assert Waiting(*items, **anyway).preferred() == ["z"]
    assert Waiting(*items, **anyway, **likes).preferred() == ["y"]
    assert Waiting(*items, **anyway, **likes, tolerations=[soft]).preferred() == ["x"]


def test_its_own_preferred_terms_and_other_pods_add_up():
    waiting = Waiting(*THREE, pod("db", nodeName="x"), affinity=prefers_near("db", ZONE, 30))
    assert waiting.preferred() == ["x"]
    waiting.show(pod("shy", nodeName="x", affinity=prefers_away_from("web", ZONE, 40)))
    assert waiting.preferred() == ["y", "z"]
    waiting.show(pod("fan", nodeName="z", affinity=prefers_near("web", ZONE, 1)))
    assert waiting.preferred() == ["z"]
    waiting.delete("Pod", "shy")
    assert waiting.preferred() == ["x"]


def test_a_preferred_term_follows_the_labels_of_namespaces():
    affinity, namespace = prefers_near("web", ZONE), an("v1", "Namespace", "default")
    [term] = affinity["podAffinity"][PREFERRED]
    term["podAffinityTerm"]["namespaceSelector"] = {"matchLabels": {"loud": "true"}}
    waiting = Waiting(*THREE, namespace, pod("fan", nodeName="y", affinity=affinity))
    assert waiting.preferred() == ["x", "y", "z"]
    namespace["metadata"]["labels"] = {"loud": "true"}
    waiting.show(namespace)
    assert waiting.preferred() == ["y"]


def test_a_pod_may_be_the_first_of_its_kind_only_if_it_meets_all_its_terms():
    own, other = (near(app, ZONE)["podAffinity"][REQUIRED] for app in ("web", "db"))
    items = *THREE, node("bare"), pod("db", nodeName="x")
    assert Waiting(*items, affinity={"podAffinity": {REQUIRED: own + other}}).allowed() == []
    # One on a node that has no zone sets no precedent.
    waiting = Waiting(*items, web("lost", "bare"), affinity=near("web", ZONE))
    assert waiting.allowed() == ["x", "y", "z"]
    waiting.show(web("first", "y"))
    assert waiting.allowed() == ["y"]
