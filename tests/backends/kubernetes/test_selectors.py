import msgspec
import pytest

from tests.backends.kubernetes.listed import decoded
from tests.kubernetes.objects import node
from tidecell.backends.kubernetes.client.objects import (
    Node,
    NodeSelector,
    PodTerm,
    Requirement,
    Taint,
    Toleration,
)
from tidecell.backends.kubernetes.client.selectors import matches, selects_node, term_of, tolerates


@pytest.mark.parametrize(
    ("operator", "values", "met_by"),
    [
        ("In", ("3",), ["3"]),
        ("NotIn", ("3",), [None, "x"]),
        ("Exists", (), ["3", "x"]),
        ("DoesNotExist", (), [None]),
        ("Gt", ("2",), ["3"]),
        ("Lt", ("two",), []),
        ("Newer", (), []),
    ],
)
def test_operators(operator, values, met_by):
    selector = (Requirement("k", operator, values),)
    assert [v for v in (None, "3", "x") if matches(selector, {"k": v} if v else {})] == met_by


def test_any_term_selects_a_node_but_an_empty_one_does_not():
    def selects(*terms):
        selector = msgspec.convert({"nodeSelectorTerms": terms}, NodeSelector)
        return selects_node(selector, msgspec.convert(node("n1"), Node))

    assert not selects({})
    assert selects(
        {}, {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["n1"]}]}
    )


def test_tolerations():
    taint = Taint("spot", "yes", "NoSchedule")
    assert tolerates(Toleration(operator="Exists"), taint)
    assert tolerates(Toleration("spot", "yes"), taint)
    assert not tolerates(Toleration("spot"), taint)
    assert not tolerates(Toleration("spot", "yes", "NoExecute"), taint)


def test_a_term_keeps_to_its_namespace_and_its_pods_labels_unless_it_says_otherwise():
    def selected(**fields):
        stated = msgspec.convert({"topologyKey": "zone", "labelSelector": {}} | fields, PodTerm)
        term = term_of(stated, decoded("own"))
        others = [decoded("own"), decoded("other"), decoded("far", namespace="b")]
        return [each.metadata.name for each in others if term.selects(each, {})]

    assert selected() == ["own", "other"]
    assert selected(labelSelector=None) == []
    assert selected(namespaces=["b"]) == ["far"]
    assert selected(namespaceSelector={}, mismatchLabelKeys=["app"]) == ["other", "far"]
    assert selected(matchLabelKeys=["app", "absent"]) == ["own"]
