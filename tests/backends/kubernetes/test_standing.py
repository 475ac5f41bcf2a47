"""A pod's priority and tenant, and whether a loan to it could be called back."""

import time
from datetime import UTC, datetime

import msgspec
import pytest

from tests.backends.kubernetes.listed import Listed, decoded
from tests.kubernetes import objects
from tidecell.backends.kubernetes.client.objects import Budget, Deployment, Pod, PodGroup
from tidecell.backends.kubernetes.cluster.cache import VOLCANO
from tidecell.backends.kubernetes.external.disruption import DO_NOT_DISRUPT, undisturbed_until
from tidecell.backends.kubernetes.external.priorities import (
    class_of,
    remarks_on,
    remarks_on_adopted,
)
from tidecell.backends.kubernetes.external.standing import standing_of, was_guessed
from tidecell.backends.kubernetes.placement.disruption_budgets import Budgets
from tidecell.messages.records import WorkloadRecord
from tidecell.specs import Configuration, Job, Tenant

LABEL = "tidecell.io/priority"


def put(informer, made, kind):
    found = msgspec.convert(made, kind)
    informer._put(found.key, found)


def of_web(**fields):
    """A pod of the Deployment `web`."""
    made = objects.pod("web", **fields)
    made["metadata"]["labels"]["pod-template-hash"] = "5d9"
    made["metadata"]["ownerReferences"] = [
        {"kind": "ReplicaSet", "name": "web-5d9", "controller": True}
    ]
    return msgspec.convert(made, Pod)


@pytest.fixture
def cache():
    cache = Listed().cache
    names = ("lab/vision", "lab/audio/eval", "lab/vision/eval", "studio")
    tenants = (Tenant(name="lab", namespaces=["default"]), *(Tenant(name=n) for n in names))
    cache.configuration = Configuration().applying(tenants)
    return cache


def test_values_map_onto_priorities_in_order():
    values = [-(2**31), -10, -1, 0, 100, 2999, 3000, 3999, 4000, 10**6, 2_000_001_000]
    classes = [class_of(decoded(priority=value)) for value in values]
    assert "".join(each.priority[1] for each in classes) == "33322211000"
    order = [(-int(each.priority[1]), each.rank) for each in classes]
    assert order == sorted(set(order))


def test_tidecells_own_classes_stand_for_their_priorities_and_preempt():
    for number, value in enumerate((4000, 3000, 2000, 1000)):
        fields = {"priority": value, "preemptionPolicy": "Never"}
        own = class_of(decoded(priorityClassName=f"tidecell-p{number}", **fields))
        assert (own.priority, own.preempts, own.is_plain) == (f"P{number}", True, True)
        assert not class_of(decoded(priorityClassName="other", **fields)).preempts


@pytest.mark.parametrize(
    ("label", "value", "has", "events"),
    [
        ("P0", 0, "P2", ["PriorityLowered"]),
        ("P2", -10, "P3", ["PriorityLowered"]),
        ("P3", 0, "P3", []),
        ("P3", 100, "P2", ["PriorityLabelIgnored"]),
        ("P0", 10**6, "P0", []),
    ],
)
def test_a_label_never_takes_a_pod_past_another_class(label, value, has, events):
    pod = decoded(labels={LABEL: label}, priority=value)
    assert (class_of(pod).priority, [kind for kind, _ in remarks_on(pod, "P0", "")]) == (
        has,
        events,
    )


def test_a_gold_service_is_told_if_its_pods_class_does_not_protect_them():
    assert "tidecell-p0" in dict(remarks_on_adopted(decoded(), "P0"))["PriorityUnprotected"]
    assert not dict(remarks_on_adopted(decoded(priority=4000), "P0"))
    assert not dict(remarks_on_adopted(decoded(priority=-5), "P2"))


def test_a_gang_has_its_lowest_class(cache):
    pods = [decoded(priority=5000), decoded(priority=100)]
    assert standing_of(pods, cache, Budgets(cache, list)).priority_class == class_of(pods[1])


@pytest.mark.parametrize(
    ("queue", "tenant"),
    [
        ("vision", "lab/vision"),
        ("lab.audio.eval", "lab/audio/eval"),
        ("lab-vision-eval", "lab/vision/eval"),
        ("eval", "lab"),
        ("studio", "lab"),
        ("user-queue", "lab"),
    ],
)
def test_a_queue_names_a_tenant_that_the_namespace_may_use(cache, queue, tenant):
    web = objects.deployment("web", 1)
    web["metadata"]["labels"] = {"kai.scheduler/queue": queue}
    put(cache.deployments, web, Deployment)
    group = objects.an(VOLCANO, "PodGroup", "group", "default", spec={"queue": queue})
    put(cache.groups[VOLCANO], group, PodGroup)
    for pod in (
        of_web(),
        decoded(labels={"kueue.x-k8s.io/queue-name": queue}),
        decoded(annotations={"scheduling.volcano.sh/queue-name": queue}),
        decoded(annotations={"scheduling.k8s.io/group-name": "group"}),
    ):
        assert standing_of([decoded(), pod], cache, Budgets(cache, list)).tenant == tenant
    stated = of_web(labels={"tidecell.io/tenant": "lab/audio"})
    assert standing_of([stated], cache, Budgets(cache, list)).tenant == "lab/audio"


@pytest.mark.parametrize(
    ("specs", "never"),
    [
        ([{"maxUnavailable": 0}], True),
        ([{"maxUnavailable": "10%"}], False),
        ([{"minAvailable": 3}], True),
        ([{"minAvailable": 2}], False),
        ([{"minAvailable": "70%"}], True),
        ([{"minAvailable": "66%"}], False),
        ([{"minAvailable": 1}, {"minAvailable": 1}], True),
    ],
)
def test_which_budgets_could_never_spare_one_of_three_replicas(cache, specs, never):
    budgets = Budgets(cache, list)
    put(cache.deployments, objects.deployment("web", 3), Deployment)
    for number, spec in enumerate(specs):
        spec = spec | {"selector": objects.selecting("web")}
        put(cache.budgets, objects.an("", "", f"b{number}", "default", spec=spec), Budget)
    assert bool(standing_of([of_web()], cache, budgets).unrecallable) == never


def test_do_not_disrupt_may_end_some_time_after_the_start():
    def until(value):
        made = objects.pod("pod", annotations={DO_NOT_DISRUPT: value})
        status = {"startTime": datetime.fromtimestamp(1000, UTC)}
        return undisturbed_until(msgspec.convert(made | {"status": status}, Pod))

    assert (until("1h30m"), until("false")) == (6400, 0)
    assert until("true") > time.time()


@pytest.mark.parametrize(
    ("priority", "online", "fields", "anew"),
    [
        ("P1", True, {}, True),
        ("P1", True, {"labels": {"tidecell.io/online": "true"}}, True),
        ("P2", False, {"priority": 10**6}, True),
        ("P2", False, {}, False),
        ("P0", False, {"labels": {LABEL: "P0"}}, False),
        ("P1", False, {"priority": 3000, "priorityClassName": "tidecell-p1"}, False),
    ],
)
def test_which_guests_of_the_last_release_are_taken_in_anew(priority, online, fields, anew):
    record = WorkloadRecord(1, Job(name="old", priority=priority), "default", 0.0, online=online)
    assert was_guessed(record, decoded(**fields)) == anew
