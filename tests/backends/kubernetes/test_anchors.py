"""Which pods a claimant spares for the sake of its own affinity."""

from tests.backends.kubernetes.listed import Listed, decoded
from tests.kubernetes.objects import ZONE, near, node, pod
from tidecell.backends.kubernetes.placement.anchors import anchors_of
from tidecell.backends.kubernetes.placement.constraints import candidates_of


def anchors(*pods, app="client"):
    cache = Listed(
        *(node(name, labels={ZONE: name[0]}) for name in ("x1", "x2", "y1")), *pods
    ).cache
    claimant = decoded(app=app, affinity=near("cache", ZONE))
    [candidate] = candidates_of([(claimant, None)], cache.selects)
    return anchors_of(candidate.constraints, cache)


def cache(name, where, **fields):
    return pod(name, app="cache", nodeName=where, **fields)


def test_the_highest_is_spared_where_one_node_has_all_of_a_domains_pods():
    spread = cache("a", "x1"), cache("b", "x2")
    assert anchors(*spread, cache("high", "y1", priority=9), cache("low", "y1")) == {"high"}


def test_a_gang_on_several_nodes_goes_all_at_once_and_so_is_spared():
    own, gang = {"tidecell.io/workload": "7"}, {"tidecell.io/pod-group": "pair"}
    assert anchors(cache("a", "x1", labels=own), cache("b", "x2", labels=own)) == {7}
    assert anchors(cache("a", "x1", labels=gang), cache("b", "x2", labels=gang)) == {"b"}


def test_a_pod_that_could_be_the_first_of_its_kind_needs_none():
    assert anchors(cache("a", "x1"), app="cache") == set()
    assert anchors(cache("a", "x1"), cache("b", "y1"), app="cache") == {"a", "b"}
